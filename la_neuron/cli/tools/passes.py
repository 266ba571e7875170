"""Records a back end's passes, and runs one again on another, for `verify`."""

from typing import NamedTuple

import numpy as np
import torch

from la_neuron.engine.artifact.manifest import Build
from la_neuron.engine.backends.input_builder import Inputs
from la_neuron.engine.backends.static import GraphOutput, StaticBackend
from la_neuron.engine.checkpoint.config import ModelConfig, SpecialTokens
from la_neuron.engine.decoding.logits import Listing
from la_neuron.engine.graphs import ABSENT_LOGIT, CANDIDATE_GROUPS, CANDIDATES, Graph, head_token_ids
from la_neuron.engine.model.summary import summarise


class Outputs(NamedTuple):
    values: list[np.ndarray]  # the features, or each batch entry's logits, without padding. A copy has none
    summary_error: float = 0.0


class Pass(NamedTuple):
    graph: Graph
    inputs: Inputs
    outputs: Outputs


class Recorder(StaticBackend):
    """It gives another back end the padded passes that a build's graphs would get."""

    def __init__(self, backend: StaticBackend, build: Build) -> None:
        super().__init__(backend.name, backend.source, build.plan, backend.dtype)
        self.passes: list[Pass] = []
        self._backend = backend

    def encode(self, graph: Graph, inputs: Inputs) -> np.ndarray:
        features = self._backend.encode(graph, inputs)
        self.passes.append(Pass(graph, inputs, _real_features(inputs, features)))
        return features

    def _decode(self, graph: Graph, inputs: Inputs) -> GraphOutput:
        output = self._backend.decode(graph, inputs)
        self.passes.append(Pass(graph, inputs, _real_logits(inputs, output, self.source.config)))
        return output

    def _copy(self, graph: Graph, inputs: Inputs) -> None:
        self.passes.append(Pass(graph, inputs, run_pass(self._backend, graph, inputs)))

    def clear_cache(self) -> None:
        self._backend.clear_cache()


def run_pass(backend: StaticBackend, graph: Graph, inputs: Inputs) -> Outputs:
    if graph.family == "copy":
        backend.copy(graph, inputs)
        return Outputs([])
    if graph.family == "vision":
        return _real_features(inputs, backend.encode(graph, inputs))
    return _real_logits(inputs, backend.decode(graph, inputs), backend.source.config)


def _real_features(inputs: Inputs, features: np.ndarray) -> Outputs:
    return Outputs([features[inputs["is_patch"][:: len(inputs["is_patch"]) // len(features)] > 0]])


def _real_logits(inputs: Inputs, output: GraphOutput, config: ModelConfig) -> Outputs:
    is_real = inputs["row_mask"].sum(axis=-1) > 0
    if "logit_rows" in inputs:
        is_real = is_real.take(inputs["logit_rows"])
    summary, values, errors = output.wait(), [], [0.0]
    for index, rows in enumerate(is_real):
        if rows.any():
            values.append(output.fetch_logits(index)[rows])
            if summary is not None:
                errors.append(
                    _summary_error(summary[index, rows], values[-1], inputs["temperature"][index, rows], config)
                )
    return Outputs(values, float(np.max(errors)))


def _summary_error(summary: np.ndarray, logits: np.ndarray, temperature: np.ndarray, config: ModelConfig) -> float:
    """Against the pass's own logits: the largest error of any figure, as a share of the largest logit.

    A compiler may summarise logits before it rounds them, so an id is judged by its logit.
    """
    size = logits.shape[1]
    in_head_order = torch.from_numpy(logits.take(head_token_ids(size).ravel(), axis=1, mode="clip"))
    expected = summarise(in_head_order, torch.from_numpy(temperature), SpecialTokens(config), size).numpy()

    def as_logits(rows: np.ndarray) -> np.ndarray:
        listing = Listing.of_summary(rows)
        named = np.take_along_axis(logits, listing.text_ids.astype(int).clip(0, size - 1), axis=1)
        named[listing.logits[:, -CANDIDATES:] <= ABSENT_LOGIT] = 0
        named[(listing.text_ids - np.arange(CANDIDATES)) % CANDIDATE_GROUPS != 0] = np.nan  # of another group
        omitted = temperature * np.log(listing.omitted_weight)
        return np.column_stack([listing.logits, named, listing.best_omitted, omitted, rows[:, -1]])

    with np.errstate(all="ignore"):  # a faulty graph may give any numbers
        return float(np.abs(as_logits(summary) - as_logits(expected)).max() / np.abs(logits).max())
