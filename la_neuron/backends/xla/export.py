"""Writes the graphs and weights of a `cpu` artifact."""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

from la_neuron.backends.xla.stored import Held, Signature, hlo_file, signature_file
from la_neuron.backends.xla.tracing import input_specs, trace_module
from la_neuron.checkpoint.source import ModelSource
from la_neuron.checkpoint.tensors import POSITION_TABLE, tensor_shapes
from la_neuron.compiler.artifact import GRAPHS, write_weights
from la_neuron.compiler.manifest import Build
from la_neuron.compiler.plan import GraphPlan
from la_neuron.model.layers import Layers, TransposedLinear
from la_neuron.model.parts import build_empty_part
from la_neuron.progress import progress_bar
from la_neuron.shapes import PARTS


def export_graphs(build: Build, folder: Path, progress: bool) -> None:
    plan = GraphPlan(build.buckets)
    layers = Layers(getattr(torch, build.dtype), TransposedLinear)
    modules = {part: build_empty_part(part, build.model, plan.cache, layers) for part in PARTS}
    (folder / GRAPHS).mkdir()
    for graph in progress_bar(plan.graphs(), "Tracing graphs", progress):
        module = modules[graph.part]
        traced = trace_module(module, input_specs(graph, build.model))
        (folder / hlo_file(graph)).write_bytes(traced.hlo)
        (folder / signature_file(graph)).write_text(_signature(module, traced.parameters).model_dump_json())


def _signature(module: nn.Module, parameters: list[str]) -> Signature:
    transposed = {f"{name}.weight" for name, layer in module.named_modules() if isinstance(layer, TransposedLinear)}

    def describe(tensors: Iterator[tuple[str, Tensor]]) -> dict[str, Held]:
        return {
            name: Held(
                shape=tensor.shape, dtype=str(tensor.dtype).removeprefix("torch."), transposed=name in transposed
            )
            for name, tensor in tensors
        }

    return Signature(
        parameters=parameters, weights=describe(module.named_parameters()), state=describe(module.named_buffers())
    )


def export_weights(source: ModelSource, build: Build, folder: Path, progress: bool) -> None:
    """Weights are never stored wider than they came: loading widens them."""
    names = [name for name in tensor_shapes(build.model) if name != POSITION_TABLE]
    tensors = ((name, source.read(name)) for name in progress_bar(names, "Writing weights", progress))
    if build.dtype == "bfloat16":
        tensors = ((name, tensor.bfloat16()) for name, tensor in tensors)
    write_weights(folder, tensors, "model")
