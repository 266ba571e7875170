"""Writes the graphs and weights of a `cpu` artifact."""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

from la_neuron.backends.xla.calls import hlo_text
from la_neuron.backends.xla.stored import Held, Signature, hlo_file, signature_file
from la_neuron.backends.xla.tracing import input_specs, trace_module
from la_neuron.checkpoint.source import ModelSource
from la_neuron.checkpoint.tensors import POSITION_TABLE, tensor_shapes
from la_neuron.compiler.artifact import GRAPHS, write_weights
from la_neuron.compiler.hlo import parse_hlo
from la_neuron.compiler.lint import check_graph
from la_neuron.compiler.manifest import Build
from la_neuron.compiler.options import CompilerOptions
from la_neuron.compiler.plan import GraphPlan
from la_neuron.compiler.staging import Stage
from la_neuron.compiler.weights import stored_form
from la_neuron.model.layers import Int8Linear, Layers, TransposedLinear
from la_neuron.model.parts import build_empty_part
from la_neuron.progress import progress_bar
from la_neuron.shapes import PARTS, Part


def cpu_part(part: Part, build: Build) -> nn.Module:
    layers = Layers(getattr(torch, build.dtype), Int8Linear if build.quantize and part == "text" else TransposedLinear)
    return build_empty_part(part, build.model, GraphPlan(build.buckets).cache, layers)


def export_graphs(build: Build, stage: Stage, options: CompilerOptions) -> None:
    modules = {part: cpu_part(part, build) for part in PARTS}
    (stage.folder / GRAPHS).mkdir()
    for graph in progress_bar(GraphPlan(build.buckets).graphs(), "Tracing graphs", options.progress):
        module = modules[graph.part]
        traced = trace_module(module, input_specs(graph, build.model))
        if options.check:
            check_graph(graph.name, parse_hlo(hlo_text(traced.hlo)))
        (stage.folder / hlo_file(graph)).write_bytes(traced.hlo)
        (stage.folder / signature_file(graph)).write_text(_signature(module, traced.parameters).model_dump_json())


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
    names = [name for name in tensor_shapes(build.model) if name != POSITION_TABLE]
    write_weights(folder, stored_form(source, progress_bar(names, "Writing weights", progress), build), "model")
