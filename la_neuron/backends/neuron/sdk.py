"""The Neuron SDK's packages: which versions belong together, which are installed, and importing them."""

import importlib
import os
import re
import sys
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from types import ModuleType

from la_neuron.errors import MissingPackageError

PACKAGES = ("torch-neuronx", "neuronx-cc", "neuronx-distributed", "libneuronxla")
PINNED = "2.28.0"
SDKS = {
    "2.28.0": dict(zip(PACKAGES, ("2.9.0.2.12.22436", "2.23.6484.0", "0.17.26814", "2.2.15515.0"), strict=True)),
    "2.31.1": dict(zip(PACKAGES, ("2.9.0.2.15.32035", "2.26.6360.0", "0.19.28492", "2.2.17544.0"), strict=True)),
}
DRIVERS = {"2.28.0": "2.26.5.0", "2.31.1": "2.29.0.0"}


def install_command(versions: Mapping[str, str] | None = None) -> str:
    versions = versions or SDKS[PINNED]
    pins = " ".join(f"{name}=={versions[name]}" for name in PACKAGES if name in versions)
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


def import_nxd(submodule: str = "") -> ModuleType:
    # Both must be set before the import. trn1 stands for inf2 too, and lets a host with no device compile.
    os.environ.setdefault("NEURON_PLATFORM_TARGET_OVERRIDE", "trn1")
    os.environ["XLA_DISABLE_FUNCTIONALIZATION"] = "1"
    scripts = str(Path(sys.executable).parent)  # the SDK starts its programs by name, even from an inactive venv
    if scripts not in os.environ.get("PATH", "").split(os.pathsep):
        os.environ["PATH"] = os.environ.get("PATH", "") + os.pathsep + scripts
    try:
        return importlib.import_module(f"neuronx_distributed.{submodule}".rstrip("."))
    except (ImportError, OSError) as cause:
        raise MissingPackageError(
            f"the Neuron SDK is installed but does not import: {cause}. `la-neuron doctor` looks for the cause"
        ) from None
