"""Turns the SDK's terse errors into a cause and a cure."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from la_neuron.errors import DeviceError, NumericalError, PassError
from la_neuron.shapes import Graph

LOG_LINES_SHOWN = 5
_COMPILE_CURES = {
    r"F137|forcibly killed|failed with -9": "The host ran out of memory: use --workers 1, or a larger host",
    r"EOOM00[12]|EVRF009|EXSP001": "The graph does not fit a core: use a smaller bucket or a higher --tp",
    r"EBVF030|EVRF007|EXTP004": (
        "The graph has too many instructions: use a smaller bucket, a higher --tp, "
        "or --compiler-args=--internal-max-instruction-limit=15000000"
    ),
}
_OTHER_COMPILE_CURE = "Such failures depend on shapes: change that bucket's size or --tp, or try --compiler-args=-O2"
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


def explain_compile_failure(error: BaseException, graphs: list[Graph], work: Path) -> str:
    """The SDK says only "Compilation process failed". The graph is named further down its chain of causes."""
    causes = []
    cause: BaseException | None = error
    while cause is not None:
        causes.append(str(cause))
        cause = cause.__cause__
    words = set(re.findall(r"\w+", " ".join(causes)))
    name = next((graph.name for graph in graphs if graph.name in words), None)
    logs = sorted(work.glob(f"{name or 'layout_opt'}/*/log-neuron-cc.txt"))
    tail = logs[-1].read_text(errors="replace").strip().splitlines()[-LOG_LINES_SHOWN:] if logs else []
    details = [causes[-1][:500], *(line[:300] for line in tail)]
    return "\n".join(
        [
            f"neuronx-cc failed on {f'the graph {name}' if name else f'the {graphs[0].part} graphs'}.",
            *(f"  {line}" for line in details),
            f"{_cure(' '.join(causes + tail), _COMPILE_CURES, _OTHER_COMPILE_CURE)}.",
            f"The compiler's log: {logs[-1] if logs else work}. Parts that are finished will be reused.",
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
