"""Records every pass of a back end, so that another can be given the very same inputs."""

from dataclasses import dataclass

import numpy as np

from la_neuron.backends.protocol import Backend, DecoderOutput, Inputs
from la_neuron.shapes import Graph


@dataclass(frozen=True)
class Pass:
    graph: Graph
    inputs: Inputs
    rows: np.ndarray | None  # features or logits, without the padding; a copy has neither


def real_features(inputs: Inputs, features: np.ndarray) -> np.ndarray:
    return features[inputs["is_patch"][:: len(inputs["is_patch"]) // len(features)] > 0]


def real_logits(inputs: Inputs, output: DecoderOutput) -> np.ndarray:
    is_real = inputs["row_mask"].sum(axis=-1) > 0
    if "logit_rows" in inputs:
        is_real = is_real.take(inputs["logit_rows"])
    return np.concatenate([output.fetch_logits(lane)[rows] for lane, rows in enumerate(is_real) if rows.any()])


class Recorder(Backend):
    def __init__(self, backend: Backend) -> None:
        super().__init__(backend.name, backend.source, backend.plan, backend.dtype)
        self.passes: list[Pass] = []
        self._backend = backend

    def encode(self, graph: Graph, inputs: Inputs) -> np.ndarray:
        features = self._backend.encode(graph, inputs)
        self.passes.append(Pass(graph, inputs, real_features(inputs, features)))
        return features

    def _decode(self, graph: Graph, inputs: Inputs) -> DecoderOutput:
        output = self._backend.decode(graph, inputs)
        self.passes.append(Pass(graph, inputs, real_logits(inputs, output)))
        return output

    def _copy(self, graph: Graph, inputs: Inputs) -> None:
        self._backend.copy(graph, inputs)
        self.passes.append(Pass(graph, inputs, None))

    def clear_cache(self) -> None:
        self._backend.clear_cache()


def replay(recorded: Pass, backend: Backend) -> np.ndarray | None:
    """Passes must be replayed in their order, as each reads the cache that the earlier ones wrote."""
    if recorded.graph.family == "copy":
        backend.copy(recorded.graph, recorded.inputs)
        return None
    if recorded.graph.family == "vision":
        return real_features(recorded.inputs, backend.encode(recorded.graph, recorded.inputs))
    return real_logits(recorded.inputs, backend.decode(recorded.graph, recorded.inputs))
