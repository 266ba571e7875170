"""Turns the SDK's terse errors into a cause and a cure."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from la_neuron.errors import DeviceError, NumericalError, PassError

LOG_LINES_SHOWN = 5
_COMPILE_CURES = {
    r"F137|forcibly killed|failed with -9": "The host ran out of memory: use --workers 1, or a larger host",
    r"EOOM00[12]|EVRF009|EXSP001": "The graph does not fit a core: use a smaller bucket or a higher --tp",
    r"EBVF030|EVRF007|EXTP004": "The graph has too many instructions: use a smaller bucket or a higher --tp",
    r"libarchive": "The compiler needs a system library: sudo apt-get install libarchive13",
}
_OTHER_COMPILE_CURE = "Such failures depend on shapes: change that bucket's size or --tp, or try --no-logit-summary"
_IMPORT_CURES = {
    r"transformers\.utils\.fx": "It needs transformers 4, as version 5 removed that module: {install}",
    r"No module named '(nki|nkilib)\b": "SDKs after 2.28 need AWS's kernel library too: {install} nki",
    r"libpython": "torch-xla needs Python's shared library: sudo apt-get install libpython{python}",
    r"libnrt": "It needs the Neuron runtime, even on a host that only compiles: run scripts/install_neuron.sh",
    r"GLIBC_": "This system's glibc is too old: use Ubuntu 24.04",
    r"undefined symbol": "torch, torch-xla and torch-neuronx are not of one release. In a new environment: {install}",
}
_OTHER_IMPORT_CURE = "A package is missing, or of a version that the SDK does not take: {install}"
_DEVICE_CURES = {
    r"not available|could not be initialized|status=(9|1005)\b": (
        "Another process holds the cores: stop it, or choose others"  # often a notebook
    ),
    r"NEFF version|not compatible|Unsupported hardware operator|status=10\b": (
        "The driver or the runtime is older than the compiler: upgrade the aws-neuronx packages"
    ),
    r"libnccom": "Install aws-neuronx-collectives, which tp > 1 needs",
    r"Could not open the nd": "This instance has fewer cores than were asked for",
    r"status=4\b|[Aa]llocat": "The cores are out of memory: compile with fewer slots, or with --no-optimize-layouts",
    r"status=5\b|[Tt]imed? ?out": "A pass took too long: raise NEURON_RT_EXEC_TIMEOUT (seconds)",
}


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
