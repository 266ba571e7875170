"""The Neuron SDK: which versions belong together, importing them, and the cause and cure of each terse error."""

import importlib
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from types import ModuleType

from la_neuron.core.errors import DeviceError, MissingPackageError, NumericalError, PassError
from la_neuron.engine.hardware import CHIPS, DEFAULT_NEURON_TARGET

PACKAGES = ("torch-neuronx", "neuronx-cc", "neuronx-distributed", "libneuronxla")
PINNED = "2.28.0"
SDKS = {
    "2.28.0": dict(zip(PACKAGES, ("2.9.0.2.12.22436", "2.23.6484.0", "0.17.26814", "2.2.15515.0"), strict=True)),
    "2.31.1": dict(zip(PACKAGES, ("2.9.0.2.15.32035", "2.26.6360.0", "0.19.28492", "2.2.17544.0"), strict=True)),
}
NKI = {"2.28.0": "0.2.0", "2.31.1": "0.5.0"}  # the kernel library. No graph holds a kernel, so no artifact names it
DRIVERS = {"2.28.0": "2.26.5.0", "2.31.1": "2.29.0.0"}
RUNTIMES = {"2.28.0": "2.30.51.0", "2.31.1": "2.33.10.0"}
# What neuronx-distributed imports without declaring it. It needs transformers.utils.fx, which version 5 removed, and
# AWS names no numpy past 2.3.
UNDECLARED = ("transformers>=4.57,<5", "numpy<2.4", "boto3", "requests")
MODULES = (  # that we use
    "parallel_layers.layers",
    "parallel_layers.mappings",
    "quantization.quantize",
    "trace.functions",
    "utils.model_utils",
)
_REFUSAL = f"{MissingPackageError.__name__}: "  # in a traceback
IMPORT_SECONDS = 300  # a new instance reads its disk slowly at first

LOG_LINES_SHOWN = 5
_KILLED = r"F137|forcibly killed|failed with -9"
_COMPILE_CURES = {
    _KILLED: "The host ran out of memory, with this graph alone: use a larger host, a smaller bucket or a higher --tp",
    r"EOOM00[12]|EVRF009|EXSP001": "The graph does not fit a core: use a smaller bucket or a higher --tp",
    r"EBVF030|EVRF007|EXTP004": "The graph has too many instructions: use a smaller bucket or a higher --tp",
    r"libarchive": "The compiler needs a system library: sudo apt-get install libarchive13",
}
_OTHER_COMPILE_CURE = "Such failures depend on shapes: change that bucket's size or --tp, or try --no-logit-summary"
_IMPORT_CURES = {
    r"transformers\.utils\.fx": "It needs transformers 4, as version 5 removed that module: {install}",
    r"'(nki|nkilib)\b": "It needs AWS's kernel library, in its own version: {install}",
    r"libpython": "torch-xla needs Python's shared library: sudo apt-get install libpython{python}",
    r"libnrt": "It needs the Neuron runtime, even on a host that only compiles: run scripts/install_neuron.sh",
    r"GLIBC_": "This system's glibc is too old: use Ubuntu 24.04",
    r"undefined symbol": "torch, torch-xla and torch-neuronx are not of one release. In a new environment: {install}",
}
_OTHER_IMPORT_CURE = "A package is missing, or of a version that the SDK does not take: {install}"
_DEVICE_CURES = {
    r"not available|status=(9|1005)\b": "Another process holds the cores: stop it, or choose others",
    r"could not be initialized": (
        "Either the runtime does not suit the driver, or another process holds the cores. `la-neuron doctor` shows both"
    ),
    r"NEFF version|not compatible|Unsupported hardware operator|status=10\b": (
        "The driver or the runtime is too old. `la-neuron doctor` says which to upgrade"
    ),
    r"libnccom": "Install aws-neuronx-collectives, which tp > 1 needs",
    r"Could not open the nd": "This instance has fewer cores than were asked for",
    r"status=4\b|[Aa]llocat": "The cores are out of memory: compile with fewer slots, or with --no-optimize-layouts",
    r"status=5\b|[Tt]imed? ?out": "A pass took too long: raise NEURON_RT_EXEC_TIMEOUT (seconds)",
}


def install_command(versions: Mapping[str, str] | None = None) -> str:
    versions = versions or SDKS[PINNED]
    pins = [f"{name}=={versions[name]}" for name in PACKAGES if name in versions]
    pins += [f"nki=={NKI[release]}"] if (release := sdk_release(versions)) else []
    return f"pip install --extra-index-url https://pip.repos.neuron.amazonaws.com {shlex.join([*pins, *UNDECLARED])}"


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


def _cure(text: str, cures: dict[str, str], otherwise: str) -> str:
    return next((cure for sign, cure in cures.items() if re.search(sign, text)), otherwise)


def explain_import_failure(text: str, install_command: str) -> str:
    cure = _cure(text, _IMPORT_CURES, _OTHER_IMPORT_CURE)
    cure = cure.format(install=install_command, python="{}.{}".format(*sys.version_info))
    return f"the Neuron SDK is installed but does not import ({text[:300]}). {cure}"


def explain_compile_failure(error: BaseException, name: str, log: Path | None) -> str:
    """The SDK says only that compiling failed. The reason is at the end of its chain of causes, or in the log."""
    while error.__cause__ is not None:
        error = error.__cause__
    tail = log.read_text(errors="replace").strip().splitlines()[-LOG_LINES_SHOWN:] if log else []
    return "\n".join(
        [
            f"neuronx-cc failed on the graph {name}.",
            *(f"  {line[:500]}" for line in (str(error), *tail)),
            f"{_cure(' '.join([str(error), *tail]), _COMPILE_CURES, _OTHER_COMPILE_CURE)}.",
        ]
    )


def ran_out_of_memory(failure: str) -> bool:
    return bool(re.search(_KILLED, failure))


@contextmanager
def on_device(doing: str) -> Iterator[None]:
    """Status 1002, 1003 and 1006 concern one pass's inputs. Any other failure concerns the process."""
    try:
        yield
    except RuntimeError as cause:
        text = str(cause).strip()[-500:]
        if re.search(r"status[=: ]+1003\b|NaN", text):
            raise NumericalError(f"{doing} gave non-finite numbers (NaN): {text}") from None
        if re.search(r"status[=: ]+100[26]\b", text):
            raise PassError(f"the device refused the inputs of {doing}: {text}") from None
        cure = _cure(text, _DEVICE_CURES, "`la-neuron doctor` looks for the cause; NEURON_RT_LOG_LEVEL=INFO says more")
        raise DeviceError(f"Neuron failed in {doing}: {text}. {cure}") from cause
