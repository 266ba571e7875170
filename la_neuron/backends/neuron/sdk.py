"""The Neuron SDK's packages: which versions belong together, which are installed, and importing them."""

import importlib
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from types import ModuleType

from la_neuron.backends.neuron.failures import explain_import_failure
from la_neuron.errors import MissingPackageError
from la_neuron.hardware import CHIPS, DEFAULT_NEURON_TARGET

PACKAGES = ("torch-neuronx", "neuronx-cc", "neuronx-distributed", "libneuronxla")
PINNED = "2.28.0"
SDKS = {
    "2.28.0": dict(zip(PACKAGES, ("2.9.0.2.12.22436", "2.23.6484.0", "0.17.26814", "2.2.15515.0"), strict=True)),
    "2.31.1": dict(zip(PACKAGES, ("2.9.0.2.15.32035", "2.26.6360.0", "0.19.28492", "2.2.17544.0"), strict=True)),
}
DRIVERS = {"2.28.0": "2.26.5.0", "2.31.1": "2.29.0.0"}
RUNTIMES = {"2.28.0": "2.30.51.0", "2.31.1": "2.33.10.0"}
# What neuronx-distributed imports without declaring it. It needs transformers.utils.fx, which version 5 removed, and
# AWS names no numpy past 2.3.
UNDECLARED = ("transformers>=4.57,<5", "numpy<2.4", "boto3", "requests")
MODULES = ("parallel_layers.layers", "quantization.quantize", "trace.functions", "utils.model_utils")  # that we use
_REFUSAL = f"{MissingPackageError.__name__}: "  # in a traceback
IMPORT_SECONDS = 300  # a new instance reads its disk slowly at first


def install_command(versions: Mapping[str, str] | None = None) -> str:
    versions = versions or SDKS[PINNED]
    pins = shlex.join([*(f"{name}=={versions[name]}" for name in PACKAGES if name in versions), *UNDECLARED])
    return f"pip install --extra-index-url https://pip.repos.neuron.amazonaws.com {pins}"


def installed_versions() -> dict[str, str]:
    """Without the build tag after a plus sign."""
    versions = {}
    for name in PACKAGES:
        try:
            versions[name] = metadata.version(name).partition("+")[0]
        except metadata.PackageNotFoundError:
            continue
    return versions


def sdk_release(versions: Mapping[str, str]) -> str | None:
    """The release that has exactly these versions of its packages."""
    return next((release for release, pins in SDKS.items() if pins.items() <= versions.items()), None)


def placeholders(versions: Mapping[str, str]) -> list[str]:
    """A real package's version ends in, or holds, a build number of four digits or more."""
    return [name for name, version in versions.items() if not re.search(r"\d{4}", version)]


def installation_fault() -> str | None:
    versions = installed_versions()
    if fakes := placeholders(versions):
        found = ", ".join(f"{name} {versions[name]}" for name in fakes)
        return f"what is installed as {found} is PyPI's placeholder, not the Neuron SDK"
    if missing := [name for name in PACKAGES if name not in versions]:
        return f"the Neuron SDK is not installed (missing: {', '.join(missing)})"
    return None


def require_sdk() -> dict[str, str]:
    """Its versions. Imports nothing."""
    if fault := installation_fault():
        raise MissingPackageError(f"{fault}. On Ubuntu 24.04: {install_command()}. Or use compile/Dockerfile")
    return installed_versions()


def aim_at(target: str) -> None:
    """Call it before the import. The SDK then asks no device what it is, and so a host without one can compile."""
    os.environ["NEURON_PLATFORM_TARGET_OVERRIDE"] = CHIPS[target].platform
    os.environ["NEURON_LOGICAL_NC_CONFIG"] = str(CHIPS[target].physical_per_logical_core)


def import_nxd(submodule: str = "") -> ModuleType:
    os.environ.setdefault("NEURON_PLATFORM_TARGET_OVERRIDE", CHIPS[DEFAULT_NEURON_TARGET].platform)
    os.environ.setdefault("NXD_LOG_LEVEL", "warning")  # it logs its every step to standard output
    os.environ["XLA_DISABLE_FUNCTIONALIZATION"] = "1"
    scripts = str(Path(sys.executable).parent)  # the SDK starts its programs by name, even from an inactive venv
    if scripts not in os.environ.get("PATH", "").split(os.pathsep):
        os.environ["PATH"] = os.environ.get("PATH", "") + os.pathsep + scripts
    try:
        return importlib.import_module(f"neuronx_distributed.{submodule}".rstrip("."))
    except Exception as cause:  # a package of the wrong version can raise anything
        text = f"{type(cause).__name__}: {cause}"
        raise MissingPackageError(explain_import_failure(text, install_command(installed_versions()))) from cause


def import_fault(target: str) -> str | None:
    """Imports the SDK in a child process, as a mismatched native library can crash or hang instead of raising."""
    program = f"from {__name__} import _import_all; _import_all({target!r})"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    try:
        child = subprocess.run(
            [sys.executable, "-c", program], capture_output=True, env=environment, timeout=IMPORT_SECONDS
        )
    except subprocess.TimeoutExpired:
        return f"importing the Neuron SDK did not end within {IMPORT_SECONDS} seconds"
    if child.returncode == 0:
        return None
    said = child.stderr.decode(errors="replace").strip()
    if _REFUSAL in said:
        return said.rpartition(_REFUSAL)[2]
    crash = f"the process ended with status {child.returncode}: {said.rpartition(chr(10))[2]}"
    return explain_import_failure(crash, install_command(installed_versions()))


def _import_all(target: str) -> None:
    aim_at(target)
    for name in MODULES:
        import_nxd(name)
