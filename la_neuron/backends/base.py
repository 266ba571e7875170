"""All that the engine knows of a device."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from la_neuron.checkpoint.source import ModelSource
from la_neuron.errors import PassError
from la_neuron.graphs import Graph, GraphPlan

Inputs = dict[str, np.ndarray]  # as `Graph.inputs` lists them for float32

CPU_WEIGHT_ROWS = 16  # reading the weights takes a CPU as long as this many rows of arithmetic, in any dtype


@dataclass(frozen=True)
class DecoderOutput:
    """Of a pass that may still be running, so that the host can work meanwhile."""

    wait: Callable[[], np.ndarray | None]  # gives the summary, [batch, rows, summary], if the graphs make one
    fetch_logits: Callable[[int], np.ndarray]  # one request's [rows, vocabulary], which stay on the device until then


class Backend(ABC):
    """Called from one thread at a time. A `PassError` fails one pass; any other exception means a dead device."""

    survives_fork = False  # whether a process that is forked before the first pass can use it
    quantize: str | None = None  # as it is loaded; an artifact's weights may be stored so besides
    free_rows: float | None = 200  # that an accelerator computes while it reads the weights; None on a CPU

    def __init__(self, name: str, source: ModelSource, plan: GraphPlan, dtype: str = "float32") -> None:
        self.name = name
        self.source = source
        self.plan = plan
        self.dtype = dtype

    def pass_cost(self, rows: float) -> float:
        """Roughly, the time of a decoder pass, in the time that the arithmetic of one row takes."""
        return CPU_WEIGHT_ROWS + rows if self.free_rows is None else max(self.free_rows, rows)

    @abstractmethod
    def encode(self, graph: Graph, inputs: Inputs) -> np.ndarray:
        """Runs a vision graph, and returns its features, padding included."""

    def decode(self, graph: Graph, inputs: Inputs) -> DecoderOutput:
        self._check_indices(graph, inputs)
        return self._decode(graph, inputs)

    def copy(self, graph: Graph, inputs: Inputs) -> None:
        """Copies the first `graph.length` positions of the slot `source` to `slot`."""
        self._check_indices(graph, inputs)
        self._copy(graph, inputs)

    def _check_indices(self, graph: Graph, inputs: Inputs) -> None:
        """An index out of range is fatal on Neuron and silently dropped by XLA's CPU, so neither may see one."""
        limits = {
            "tokens": self.source.config.text_config.vocab_size,
            "write_position": self.plan.cache.positions,
            "logit_rows": graph.batch * graph.rows,
            **dict.fromkeys(("write_slot", "slot", "source"), self.plan.cache.slots),
        }
        for name, limit in limits.items():
            if name in inputs and inputs[name].view(np.uint32).max() >= limit:  # unsigned, to catch negatives too
                raise PassError(f"{graph.name} was given an index in {name} that is outside 0 to {limit - 1}")

    @abstractmethod
    def _decode(self, graph: Graph, inputs: Inputs) -> DecoderOutput: ...

    @abstractmethod
    def _copy(self, graph: Graph, inputs: Inputs) -> None: ...

    @abstractmethod
    def clear_cache(self) -> None:
        """Zeroes the KV cache: a NaN spreads even from an entry that is masked."""
