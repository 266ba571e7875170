"""All that the engine knows of a device."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from la_neuron.checkpoint.source import ModelSource
from la_neuron.compiler.plan import GraphPlan
from la_neuron.errors import PassError
from la_neuron.shapes import Graph

Inputs = dict[str, np.ndarray]  # as `Graph.inputs` lists them


@dataclass(frozen=True)
class DecoderOutput:
    """Of a pass that may still be running, so that the host can work meanwhile."""

    wait: Callable[[], np.ndarray]  # gives the summary, [batch, rows, summary]
    fetch_logits: Callable[[int], np.ndarray]  # one request's [rows, vocabulary], which stay on the device until then


class Backend(ABC):
    """Called from one thread at a time. A `PassError` fails one pass; any other exception means a dead device."""

    def __init__(self, name: str, source: ModelSource, plan: GraphPlan) -> None:
        self.name = name
        self.source = source
        self.plan = plan

    @abstractmethod
    def encode(self, graph: Graph, inputs: Inputs) -> np.ndarray:
        """Runs a vision graph, and returns its features, padding included."""

    def decode(self, graph: Graph, inputs: Inputs) -> DecoderOutput:
        # An index out of range is fatal on Neuron and silently dropped by XLA's CPU, so neither may see one.
        cache = self.plan.cache
        limits = {
            "tokens": self.source.config.text_config.vocab_size,
            "write_at": cache.size,
            "slot": cache.slots,
            "source": cache.slots,
        }
        for name, limit in limits.items():
            if name in inputs and inputs[name].view(np.uint32).max() >= limit:  # unsigned, to catch negatives too
                raise PassError(f"{graph.name} was given an index in {name} that is outside 0 to {limit - 1}")
        return self._decode(graph, inputs)

    @abstractmethod
    def _decode(self, graph: Graph, inputs: Inputs) -> DecoderOutput: ...

    @abstractmethod
    def clear_cache(self) -> None:
        """Zeroes the key/value cache: a NaN spreads even from an entry that is masked."""
