"""All that the engine knows of a device."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from la_neuron.checkpoint.source import ModelSource
from la_neuron.errors import PassError
from la_neuron.graphs import Graph, GraphPlan
from la_neuron.hardware import PassCost

Inputs = dict[str, np.ndarray]  # as `Graph.inputs` lists them for float32


@dataclass(frozen=True)
class DecoderOutput:
    """Of a pass that may still be running, so that the host can work meanwhile."""

    wait: Callable[[], np.ndarray | None]  # gives the summary, [batch, rows, summary], if the graphs make one
    fetch_logits: Callable[[int], np.ndarray]  # one request's [rows, vocabulary], which stay on the device until then


class Backend(ABC):
    """Called from one thread at a time. A `PassError` fails one pass; any other exception means a dead device."""

    survives_fork = False  # whether a process that is forked before the first pass can use it
    quantize: str | None = None  # as it is loaded; an artifact's weights may be stored so besides
    pass_cost = PassCost(free_rows=200)  # of an accelerator whose rates are not known

    def __init__(self, name: str, source: ModelSource, plan: GraphPlan, dtype: str = "float32") -> None:
        self.name = name
        self.source = source
        self.plan = plan
        self.dtype = dtype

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
                raise PassError(
                    f"{graph.name} was given an index in {name} that is outside 0 to {limit - 1}. This is a bug in "
                    "la-neuron: please report it"
                )

    @abstractmethod
    def _decode(self, graph: Graph, inputs: Inputs) -> DecoderOutput: ...

    @abstractmethod
    def _copy(self, graph: Graph, inputs: Inputs) -> None: ...

    @abstractmethod
    def clear_cache(self) -> None:
        """Zeroes the KV cache: a NaN spreads even from an entry that is masked."""
