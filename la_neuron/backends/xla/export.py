"""Traces the graphs of a `cpu` artifact."""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

from la_neuron.backends.xla.calls import hlo_text
from la_neuron.backends.xla.stored import Held, Signature, hlo_file, signature_file
from la_neuron.backends.xla.tracing import input_specs, trace_module
from la_neuron.compiler.artifact import GRAPHS
from la_neuron.compiler.lint import check_graph
from la_neuron.compiler.manifest import Build
from la_neuron.compiler.options import CompilerOptions
from la_neuron.model.layers import Int8Linear, Layers, TransposedLinear
from la_neuron.model.parts import build_empty_part
from la_neuron.progress import progress_bar
from la_neuron.shapes import PARTS, Graph, Part


def cpu_part(part: Part, build: Build) -> nn.Module:
    layers = Layers(getattr(torch, build.dtype), Int8Linear if build.quantize and part == "text" else TransposedLinear)
    return build_empty_part(part, build.model, build.plan.cache, layers, build.logit_summary)


def trace_graphs(build: Build, progress: bool) -> dict[Graph, tuple[bytes, Signature]]:
    modules, traces = {part: cpu_part(part, build) for part in PARTS}, {}
    for graph in progress_bar(build.plan.graphs(), "Tracing graphs", progress):
        traced = trace_module(modules[graph.part], input_specs(graph, build))
        traces[graph] = traced.hlo, _signature(modules[graph.part], traced.parameters)
    return traces


def write_graphs(build: Build, folder: Path, options: CompilerOptions) -> None:
    (folder / GRAPHS).mkdir()
    for graph, (hlo, signature) in trace_graphs(build, options.progress).items():
        if options.check:
            check_graph(graph.name, hlo_text(hlo))
        (folder / hlo_file(graph)).write_bytes(hlo)
        (folder / signature_file(graph)).write_text(signature.model_dump_json())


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
