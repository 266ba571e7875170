"""Runs a `cpu` artifact's graphs. The model's Python modules are imported only to trace an old artifact again."""

import math

import psutil
import torch
from torch import Tensor

from la_neuron.core.errors import ArtifactError, DeviceError
from la_neuron.core.progress import progress_bar
from la_neuron.engine.artifact.store import Artifact
from la_neuron.engine.artifact.weights import graph_tensor
from la_neuron.engine.backends.tensors import Fetch, TensorBackend, example_tensors
from la_neuron.engine.backends.xla import Held, Signature, calls, hlo_file, signature_file
from la_neuron.engine.graphs import PARTS, Graph, Part

TRANSPOSED_BLOCK = 256  # rows at a time, which stay in the processor's cache


class XlaBackend(TensorBackend):
    passes_in_flight = 2

    def __init__(self, artifact: Artifact, progress: bool) -> None:
        manifest = artifact.manifest
        super().__init__(f"xla (cpu, {manifest.dtype})", artifact, manifest.plan, manifest.dtype)
        self.logit_summary, self.pass_cost = manifest.logit_summary, manifest.pass_cost
        artifact.files()
        traces = _traces(artifact, progress)
        self._parts = {graph.part: signature for graph, (_, signature) in traces.items()}
        self._refuse_if_too_large()
        self.held: dict[Part, dict[str, Tensor]] = {part: {} for part in PARTS}
        weights = [(part, name, held) for part in PARTS for name, held in self._parts[part].weights.items()]
        weights.sort(key=lambda weight: -_bytes(weight[2]))  # each is held twice for a moment, so large ones first
        for part, name, held in progress_bar(weights, "Loading weights", progress):
            stored = graph_tensor(f"{part}.{name}", artifact.stored, artifact.config)
            self.held[part][name] = calls.to_device(_arranged(stored, held))
        self.clear_cache()
        self._executables = {
            graph: self._compile(artifact, graph, *traces[graph])
            for graph in progress_bar(traces, "Preparing graphs for this CPU", progress)
        }

    def _refuse_if_too_large(self) -> None:
        needed = sum(_bytes(held) for part in self._parts.values() for held in (part.weights | part.state).values())
        if needed > psutil.virtual_memory().total:
            raise DeviceError(
                f"this artifact needs {needed / 2**30:.1f} GiB, and this machine has "
                f"{psutil.virtual_memory().total / 2**30:.1f} GiB. Use a larger machine, or run the checkpoint "
                "uncompiled, which needs about half as much"
            )

    def _compile(self, artifact: Artifact, graph: Graph, hlo: bytes, signature: Signature) -> calls.Executable:
        examples = _on_device(example_tensors(graph, artifact.manifest))
        traced = calls.Traced(hlo, signature.parameters)
        try:
            return calls.Executable(graph.name, traced, self.held[graph.part] | examples, list(signature.state))
        except RuntimeError as cause:
            raise ArtifactError(
                f"torch-xla {calls.torch_xla.__version__} cannot load the graph {graph.name}, which was traced with "
                f"{artifact.manifest.versions.get('torch-xla')}: {str(cause)[:200]}. "
                f"Rebuild it with `la-neuron compile {artifact.location} --out NEW`"
            ) from None

    def clear_cache(self) -> None:
        for name, held in self._parts["text"].state.items():
            self.write_cache(name, torch.zeros(held.shape))

    def read_cache(self, name: str) -> Tensor:
        return self.held["text"][name].cpu()[None]

    def write_cache(self, name: str, entries: Tensor) -> None:
        self.held["text"][name] = calls.to_device(entries.to(getattr(torch, self.dtype)))

    def _start(self, graph: Graph, tensors: dict[str, Tensor]) -> Fetch:
        outputs = self._executables[graph].run(self.held[graph.part], _on_device(tensors))
        return lambda output: outputs[output].cpu()


def _traces(artifact: Artifact, progress: bool) -> dict[Graph, tuple[bytes, Signature]]:
    if not artifact.manifest.has_runnable_graphs:
        from la_neuron.engine.backends.xla.export import trace_graphs

        return trace_graphs(artifact.manifest, progress)
    return {
        graph: (
            artifact.file(hlo_file(graph)).read_bytes(),
            Signature.model_validate_json(artifact.file(signature_file(graph)).read_bytes()),
        )
        for graph in artifact.manifest.plan.graphs()
    }


def _on_device(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: calls.to_device(tensor) for name, tensor in tensors.items()}


def _bytes(held: Held) -> int:
    return math.prod(held.shape) * getattr(torch, held.dtype).itemsize


def _arranged(stored: Tensor, held: Held) -> Tensor:
    if not held.transposed:
        return stored.to(getattr(torch, held.dtype))
    arranged = torch.empty(held.shape, dtype=getattr(torch, held.dtype))
    for start in range(0, len(stored), TRANSPOSED_BLOCK):
        arranged[:, start : start + TRANSPOSED_BLOCK] = stored[start : start + TRANSPOSED_BLOCK].T
    return arranged
