"""Traces the model's modules into XLA graphs whose weights and KV cache are arguments, and stores them."""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

from la_neuron.core.progress import progress_bar
from la_neuron.engine.artifact.hlo import check_graph
from la_neuron.engine.artifact.manifest import Build
from la_neuron.engine.artifact.options import CompilerOptions
from la_neuron.engine.artifact.store import GRAPHS
from la_neuron.engine.backends.xla import Held, Signature, calls, hlo_file, signature_file
from la_neuron.engine.backends.xla.calls import hlo_text
from la_neuron.engine.graphs import PARTS, Graph, Part
from la_neuron.engine.model import build_empty_part
from la_neuron.engine.model.layers import Int8Linear, Layers, TransposedLinear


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
