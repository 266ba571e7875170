"""Turns the model's modules into XLA graphs whose weights and cache are arguments."""

import torch
from torch import Tensor, nn

from la_neuron.backends.xla import calls
from la_neuron.compiler.manifest import Build
from la_neuron.shapes import Graph


def input_specs(graph: Graph, build: Build) -> dict[str, calls.TensorSpec]:
    specs = graph.inputs(build.model, build.dtype, build.logit_summary)
    return {name: (shape, getattr(torch, dtype)) for name, (shape, dtype) in specs.items()}


def trace_module(module: nn.Module, inputs: dict[str, calls.TensorSpec]) -> calls.Traced:
    """The graph returns what `forward` does, and then every buffer's new value, in the module's order."""
    buffers = dict(module.named_buffers())
    held = dict(module.named_parameters()) | buffers

    def forward(tensors: dict[str, Tensor]) -> list[Tensor]:
        arguments = {name: tensors.pop(name) for name in inputs}
        results = torch.func.functional_call(module, tensors, (), arguments)  # leaves rebound buffers in `tensors`
        return [*(results if isinstance(results, tuple) else [results]), *(tensors[name] for name in buffers)]

    return calls.trace(forward, {name: (tensor.shape, tensor.dtype) for name, tensor in held.items()} | inputs)
