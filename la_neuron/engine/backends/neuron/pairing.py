"""Which Neuron runtime starts on which driver, from AWS's release notes. Loading, `doctor` and the installer ask here.

Versions are compared by their series, which is their first two numbers.
"""

import re
import shlex
from dataclasses import dataclass

from la_neuron.engine.backends.neuron.sdk import DRIVERS, PINNED, RUNTIMES

Series = tuple[int, ...]

PACKAGES = {"libnrt.so": "aws-neuronx-runtime-lib", "libnccom.so": "aws-neuronx-collectives"}  # by their libraries
# AWS reports each of these two rules of one release. It lists no later fix, so they are taken to hold from then on.
STRICT_DRIVER, ITS_OLDEST_RUNTIME = (2, 29), (2, 33)
STRICT_RUNTIME, ITS_OLDEST_DRIVER = (2, 32), (2, 27)
# The runtime that AWS released with each driver.
RELEASED_WITH: dict[Series, Series] = {
    (2, 26): (2, 30),
    (2, 27): (2, 31),
    (2, 28): (2, 32),
    (2, 29): (2, 33),
    (2, 30): (2, 34),
}


def series(version: str | None) -> Series:
    """Empty if it is unknown."""
    found = re.match(r"(\d+)\.(\d+)", version or "")
    return (int(found[1]), int(found[2])) if found else ()


def _text(series: Series) -> str:
    return ".".join(map(str, series))


def can_start(driver: Series, runtime: Series) -> bool:
    """True too if either is unknown."""
    is_too_old = driver >= STRICT_DRIVER and runtime < ITS_OLDEST_RUNTIME
    is_too_new = runtime >= STRICT_RUNTIME and driver < ITS_OLDEST_DRIVER
    return not (driver and runtime and (is_too_old or is_too_new))


@dataclass(frozen=True)
class Pairing:
    """Of a host. None stands for what is missing or unknown."""

    driver: str | None
    runtime: str | None
    sdk: str | None

    @property
    def _oldest_for_sdk(self) -> Series:
        return series(RUNTIMES[self.sdk or PINNED])

    @property
    def starts(self) -> bool:
        return can_start(series(self.driver), series(self.runtime))

    def apt_arguments(self) -> list[str] | None:
        """They install a runtime that suits the driver and the SDK. None if there is none.

        One that does so already is kept. Otherwise it is the driver's own, unless the SDK needs a later one.
        """
        driver, installed = series(self.driver), series(self.runtime)
        if self.starts and installed >= self._oldest_for_sdk:
            wanted = installed
        elif driver > max(RELEASED_WITH):
            return list(PACKAGES.values())  # the newest
        else:
            wanted = max(RELEASED_WITH.get(driver, ()), self._oldest_for_sdk)
        if not can_start(driver, wanted):
            return None
        pins = [f"{package}={_text(wanted)}.*" for package in PACKAGES.values()]
        return ["--allow-downgrades"] * (wanted < installed) + pins

    def cure(self) -> str:
        if (arguments := self.apt_arguments()) is None:
            return (
                f"No runtime suits both driver {self.driver} and SDK {self.sdk}. Use SDK {PINNED}, as on SageMaker, or "
                f"upgrade aws-neuronx-dkms to {DRIVERS[self.sdk or PINNED]} or later, reboot, and run "
                "scripts/install_neuron.sh"
            )
        in_image = f". For a container, build its image with --build-arg DRIVER={self.driver}" if self.driver else ""
        return f"Run: sudo apt-get install {shlex.join(arguments)}{in_image}"

    def start_fault(self) -> str | None:
        if self.starts:
            return None
        return f"the Neuron runtime {self.runtime} does not start on this host's driver, {self.driver}. {self.cure()}"

    def sdk_fault(self) -> str | None:
        if not (self.runtime and self.sdk) or series(self.runtime) >= self._oldest_for_sdk:
            return None
        return f"{self.runtime} is older than this SDK's {RUNTIMES[self.sdk]}, and may refuse its graphs. {self.cure()}"
