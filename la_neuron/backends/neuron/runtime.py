"""Runs an `inf2` or `trn1` artifact. One process drives every rank."""

from typing import Any

import numpy as np
import torch

from la_neuron.backends.examples import example_inputs
from la_neuron.backends.neuron.failures import on_device
from la_neuron.backends.neuron.sdk import import_nxd
from la_neuron.backends.protocol import Backend, DecoderOutput, Inputs
from la_neuron.compiler.artifact import Artifact, neuron_graphs_file
from la_neuron.compiler.plan import GraphPlan
from la_neuron.errors import ArtifactError
from la_neuron.progress import progress_bar
from la_neuron.shapes import PARTS, Graph, Part


class NeuronBackend(Backend):
    def __init__(self, artifact: Artifact, progress: bool) -> None:
        manifest = artifact.manifest
        self._ranks = manifest.tensor_parallel
        name = f"neuron ({manifest.target}, {manifest.dtype}, tp {self._ranks})"
        super().__init__(name, artifact, GraphPlan(manifest.buckets))
        artifact.files()
        self._models = {part: self._load(artifact, part) for part in progress_bar(PARTS, "Loading weights", progress)}
        for graph in progress_bar(self.plan.graphs(), "Warming graphs", progress):
            inputs = example_inputs(graph, artifact.config, self.plan.cache)
            if graph.part == "vision":
                self.encode(graph, inputs)
            else:
                self.decode(graph, inputs).wait()

    def _load(self, artifact: Artifact, part: Part) -> Any:
        """The weights are mapped from their files, and leave the host's memory again before the next part's come."""
        model_class = import_nxd().NxDModel
        with on_device(f"loading the {part} graphs"):
            try:
                model = model_class.load(str(artifact.file(neuron_graphs_file(part))))
            except ValueError:
                model = None
            if not isinstance(model, model_class):  # when it cannot rebuild the model, `load` only warns
                raise ArtifactError(
                    f"neuronx-distributed cannot read the {part} graphs of {artifact.folder}. Compile it again"
                )
            model.set_weights([artifact.shard(part, rank) for rank in range(self._ranks)])
            model.to_neuron()
        return model

    def encode(self, graph: Graph, inputs: Inputs) -> np.ndarray:
        tensors = {name: torch.from_numpy(array) for name, array in inputs.items()}
        with on_device(graph.name), torch.inference_mode():
            return self._models["vision"](**tensors, model_name=graph.name).numpy()

    def _decode(self, graph: Graph, inputs: Inputs) -> DecoderOutput:
        ranked = {name: [torch.from_numpy(array)] * self._ranks for name, array in inputs.items()}
        with on_device(graph.name), torch.inference_mode():
            # "async" returns at once and leaves the outputs on the device, where "default" would copy all the logits.
            outputs = self._models["text"](**ranked, model_name=graph.name, forward_mode="async")

        def fetch(output: int) -> np.ndarray:
            nonlocal ranked  # the device may read its inputs until the pass has ended
            with on_device(graph.name):
                array = outputs[output][0].cpu().numpy()
            ranked = {}
            return array

        return DecoderOutput(lambda: fetch(0), lambda row: fetch(1 + row))

    def clear_cache(self) -> None:
        model = self._models["text"]
        with on_device("clearing the cache"):
            for rank, state in enumerate(model.states):
                for key, held in state.items():
                    model.write_to_neuron_buffer(torch.zeros(held.shape, dtype=held.dtype), key, rank)
