"""Runs a Neuron artifact. One process drives every rank."""

from pathlib import Path

import torch
from torch import Tensor

from la_neuron.core.errors import ArtifactError
from la_neuron.core.progress import progress_bar
from la_neuron.engine.artifact.store import Artifact, neuron_graphs_file
from la_neuron.engine.backends.neuron.device import runs_asynchronously
from la_neuron.engine.backends.neuron.sdk import import_nxd, on_device
from la_neuron.engine.backends.tensors import Fetch, TensorBackend, example_tensors
from la_neuron.engine.graphs import PARTS, Graph


class LoadedPart:
    """Graphs that share weights and state, on their cores."""

    def __init__(self, file: Path, shards: list[dict[str, Tensor]], gathers_logits: bool = False) -> None:
        model_class = import_nxd().NxDModel
        with on_device(f"loading {file}"):
            try:
                self.model = model_class.load(str(file))
            except ValueError:
                self.model = None
            if not isinstance(self.model, model_class):  # when it cannot rebuild the model, `load` only warns
                raise ArtifactError(f"neuronx-distributed cannot read the graphs in {file}. Compile them again")
            self.model.set_weights(shards)
            self.model.to_neuron()
        self._ranks = len(shards)
        self._logit_ranks = 1 if gathers_logits else self._ranks  # those that it takes to have all of them
        # Both leave the outputs on the device, where "default" would copy all the logits. "async" also returns at once.
        self._mode = "async" if runs_asynchronously() else "ranked"

    def start(self, graph: Graph, tensors: dict[str, Tensor]) -> Fetch:
        ranked = {name: [tensor] * self._ranks for name, tensor in tensors.items()}
        with on_device(graph.name), torch.inference_mode():
            outputs = self.model(**ranked, model_name=graph.name, forward_mode=self._mode)

        def fetch(output: int) -> Tensor:
            nonlocal ranked  # the device may read its inputs until the pass has ended
            is_logits = graph.has_logits and output % len(outputs) < graph.batch
            with on_device(graph.name):
                shares = [each.cpu() for each in outputs[output][: self._logit_ranks if is_logits else 1]]
            ranked = {}
            return torch.cat(shares, dim=-1) if len(shares) > 1 else shares[0]

        return fetch


class NeuronBackend(TensorBackend):
    passes_in_flight = 2

    def __init__(self, artifact: Artifact, progress: bool) -> None:
        manifest = artifact.manifest
        name = f"neuron ({manifest.target}, {manifest.dtype}, tp {manifest.tensor_parallel})"
        super().__init__(name, artifact, manifest.plan, manifest.dtype)
        self.logit_summary, self.pass_cost = manifest.logit_summary, manifest.pass_cost
        self._ranks = manifest.tensor_parallel
        self._head_copies = max(1, self._ranks // manifest.model.text_config.num_key_value_heads)
        artifact.files()
        # The weights are mapped from their files, and leave the host's memory again before the next part's come.
        self.parts = {
            part: LoadedPart(
                artifact.file(neuron_graphs_file(part)),
                [artifact.shard(part, rank) for rank in range(manifest.tensor_parallel)],
                gathers_logits=manifest.format_version == 2,
            )
            for part in progress_bar(PARTS, "Loading weights", progress)
        }
        for graph in progress_bar(self.plan.graphs(), "Warming graphs", progress):
            self._start(graph, example_tensors(graph, manifest))(-1)

    def _start(self, graph: Graph, tensors: dict[str, Tensor]) -> Fetch:
        return self.parts[graph.part].start(graph, tensors)

    def clear_cache(self) -> None:
        model = self.parts["text"].model
        with on_device("clearing the cache"):
            for rank, state in enumerate(model.states):
                for key, held in state.items():
                    model.write_to_neuron_buffer(torch.zeros(held.shape, dtype=held.dtype), key, rank)

    def read_cache(self, name: str) -> Tensor:
        with on_device("reading the cache"):
            shares = [self.parts["text"].model.read_from_neuron_buffer(name, rank) for rank in range(self._ranks)]
        return torch.cat(shares, dim=1).unflatten(1, (-1, self._head_copies)).movedim(2, 0)

    def write_cache(self, name: str, entries: Tensor) -> None:
        heads = entries.to(getattr(torch, self.dtype)).repeat_interleave(self._head_copies, dim=1)
        with on_device("writing the cache"):
            for rank, share in enumerate(heads.tensor_split(self._ranks, dim=1)):
                self.parts["text"].model.write_to_neuron_buffer(share.contiguous(), name, rank)
