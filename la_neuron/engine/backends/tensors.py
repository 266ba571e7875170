"""From the engine's arrays to a graph's tensors and back, for the back ends that run the model through torch."""

from abc import abstractmethod
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from la_neuron.engine.artifact.manifest import Build
from la_neuron.engine.backends.input_builder import Inputs
from la_neuron.engine.backends.static import GraphOutput, StaticBackend
from la_neuron.engine.checkpoint.config import ModelConfig
from la_neuron.engine.graphs import CacheShape, Graph, InputSpecs, in_token_order

Fetch = Callable[[int], Tensor]  # waits for a pass, and brings its output of that number to the host


def example_inputs(graph: Graph, config: ModelConfig, cache: CacheShape) -> Inputs:
    """Valid inputs that mean nothing, for tracing and warming graphs. They change no slot."""
    inputs = {name: np.zeros(shape, dtype) for name, (shape, dtype) in graph.inputs(config).items()}
    if graph.family == "vision":
        inputs["is_patch"] += 1
    elif graph.has_logits:
        inputs["write_slot"].flat[:], inputs["write_position"].flat[:] = cache.spare_places(graph.batch * graph.rows)
        inputs["temperature"] += 1
    return inputs


def example_tensors(graph: Graph, build: Build) -> dict[str, Tensor]:
    inputs = example_inputs(graph, build.model, build.plan.cache)
    return _as_tensors(inputs, graph.inputs(build.model, build.dtype, build.logit_summary))


def cache_names(config: ModelConfig) -> list[str]:
    """The paths of the KV cache's buffers in the decoder."""
    layers = range(config.text_config.num_hidden_layers)
    return [f"layers.{layer}.self_attn.{kind}_cache.entries" for layer in layers for kind in ("key", "value")]


def _as_tensors(inputs: Inputs, specs: InputSpecs) -> dict[str, Tensor]:
    """Activations are narrowed here and not in the graph, which halves what is sent. numpy has no bfloat16."""
    return {name: torch.from_numpy(inputs[name]).to(getattr(torch, dtype)) for name, (_, dtype) in specs.items()}


class TensorBackend(StaticBackend):
    logit_summary = True

    @abstractmethod
    def _start(self, graph: Graph, tensors: dict[str, Tensor]) -> Fetch: ...

    @abstractmethod
    def read_cache(self, name: str) -> Tensor:
        """One buffer, [copies, slots, heads, positions, d]. With more ranks than heads, a head has several copies."""

    @abstractmethod
    def write_cache(self, name: str, entries: Tensor) -> None:
        """Replaces every copy of one buffer with `entries`, of any dtype."""

    def _run(self, graph: Graph, inputs: Inputs) -> Callable[[int], np.ndarray]:
        fetch = self._start(
            graph, _as_tensors(inputs, graph.inputs(self.source.config, self.dtype, self.logit_summary))
        )
        return lambda output: fetch(output).float().numpy()

    def encode(self, graph: Graph, inputs: Inputs) -> np.ndarray:
        return self._run(graph, inputs)(0)

    def _decode(self, graph: Graph, inputs: Inputs) -> GraphOutput:
        fetch, vocabulary = self._run(graph, inputs), self.source.config.text_config.vocab_size
        return GraphOutput(
            lambda: fetch(graph.batch) if self.logit_summary else None,
            lambda row: in_token_order(fetch(row), vocabulary),
        )

    def _copy(self, graph: Graph, inputs: Inputs) -> None:
        self._run(graph, inputs)(0)
