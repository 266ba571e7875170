import pickle
from pathlib import Path

import torch

from neuronx_distributed.trace.functions import layout_of

MAGIC = b"stand-in NxDModel\n"


class NxDModel:
    def __init__(self, world_size, layout_transformer=None):
        self.world_size, self._layout = world_size, layout_transformer and layout_of(layout_transformer)
        self._tapes, self._hlos, self._layouts, self._parameters = {}, {}, {}, None
        self.weights = self.states = [{}] * world_size
        self.reserved_example_inputs, self.reserved_example_outputs = {}, {}
        self.loaded_on_neuron = False

    def add(self, key, trace_artifacts, compilation_artifacts):
        if "." in key or hasattr(torch.nn.ModuleDict(), key) or key == "layout_transformer":
            raise KeyError(f"a graph cannot be named {key}")
        tape = self._tapes[key] = trace_artifacts.metaneff
        self._parameters = self._parameters or trace_artifacts.model_params
        assert self._parameters == trace_artifacts.model_params, "a different signature"
        first = next(iter(self._tapes.values()))
        assert {n: s[1:] for n, s in first.state.items()} == {n: s[1:] for n, s in tape.state.items()}, "other state"
        self._hlos[key], self._layouts[key] = trace_artifacts.hlo.data, layout_of(compilation_artifacts)
        self.reserved_example_inputs[key] = trace_artifacts.inputs
        self.reserved_example_outputs[key] = [torch.zeros(shape, dtype=dtype) for shape, dtype in tape.output_specs]
        return self

    def save(self, path_to_save, save_weights=False):
        assert isinstance(path_to_save, str)
        Path(path_to_save).write_bytes(MAGIC + pickle.dumps(self))

    @classmethod
    def load(cls, path_to_model, start_rank=None, local_ranks_size=None):
        data = Path(path_to_model).read_bytes()
        if not data.startswith(MAGIC):
            raise ValueError("The Torchscript Model Supplied was not produced with the NxDModel.save method.")
        return pickle.loads(data.removeprefix(MAGIC))

    def get_available_keys(self):
        return set(self._tapes)

    def get_hlo(self, key):
        return self._hlos[key]

    get_neff = get_metaneff = get_hlo

    def set_weights(self, sharded_checkpoint):
        if self.loaded_on_neuron:
            raise ValueError("set_weights() was called when the model was already loaded on neuron")
        if len(sharded_checkpoint) != self.world_size:
            raise RuntimeError(f"expected {self.world_size} shards")
        self.weights = [{key: tensor.clone() for key, tensor in shard.items()} for shard in sharded_checkpoint]

    def to_neuron(self):
        if self.loaded_on_neuron:
            return
        for key, tape in self._tapes.items():
            if tape.weights and self._layouts[key] != self._layout:
                raise RuntimeError(f"{key} takes its weights in another layout than they were loaded in")
            for shard in self.weights:
                _check_tensors(tape.weights, shard, "weight")
        state = next(iter(self._tapes.values())).state  # zeros, whatever the buffers held
        self.states = [
            {key: torch.zeros(shape, dtype=dtype) for key, (_, shape, dtype) in state.items()} for _ in self.weights
        ]
        self.loaded_on_neuron = True

    def replace_weights(self, sharded_checkpoint):
        self.loaded_on_neuron = False
        self.set_weights(sharded_checkpoint)
        self.to_neuron()

    def _holder(self, key, rank):
        assert self.loaded_on_neuron, "Model must be loaded on neuron before calling these methods"
        return self.states[rank] if key in self.states[rank] else self.weights[rank]

    def read_from_neuron_buffer(self, buffer_key, rank):
        return self._holder(buffer_key, rank)[buffer_key].clone()

    def write_to_neuron_buffer(self, tensor, buffer_key, rank):
        holder = self._holder(buffer_key, rank)
        if tensor.shape != holder[buffer_key].shape:
            raise KeyError(f"Cannot write tensor of shape {tensor.shape}")
        holder[buffer_key] = tensor.to(holder[buffer_key].dtype, copy=True)

    def forward(self, *args, model_name=None, forward_mode="default", **kwargs):
        if not self.loaded_on_neuron:
            raise RuntimeError("Model not initialized. Call set_weights() followed by to_neuron()")
        assert forward_mode in ("default", "ranked", "ranked_to_cpu", "async"), f"{forward_mode=} is not supported"
        assert len(args) <= len(self._parameters), "too many positional arguments"
        assert kwargs.keys() <= set(self._parameters), "Not all kwargs were parsed"
        given = dict(zip(self._parameters, args, strict=False)) | kwargs
        by_rank = [
            given if forward_mode == "default" else {name: tensors[rank] for name, tensors in given.items()}
            for rank in range(self.world_size)
        ]
        tape = self._tapes[self._route(by_rank[0], model_name)]
        for inputs in by_rank:
            _check_tensors(tape.inputs, inputs, "input")
            if len(set(map(id, inputs.values()))) < len(inputs) or not all(t.is_contiguous() for t in inputs.values()):
                raise RuntimeError("status=1002: an input is passed twice, or is not contiguous")
        outputs = tape.replay(by_rank, self.weights, self.states)
        if forward_mode == "default":
            return tuple(outputs[0]) if tape.returns_tuple else outputs[0][0]
        on_device = forward_mode != "ranked_to_cpu"
        return [[_OnDevice(each) if on_device else each for each in ranks] for ranks in zip(*outputs, strict=True)]

    __call__ = forward

    def _route(self, inputs, model_name):
        """By names and shapes, and not by dtypes."""
        shapes = {name: tensor.shape for name, tensor in inputs.items()}
        routes = [tag for tag, tape in self._tapes.items() if {n: s[1] for n, s in tape.inputs.items()} == shapes]
        if not routes:
            raise KeyError(str(shapes))
        assert model_name is not None or len(routes) == 1, "several routes, and no model_name"
        assert model_name is None or model_name in routes, f"Found {routes[0]} but got {model_name}"
        return model_name or routes[0]


class _OnDevice:
    """Nothing can be done with a device's tensor but fetch it whole."""

    def __init__(self, tensor):
        self.cpu = tensor.clone


def _check_tensors(specs, tensors, kind):
    for key, (_, shape, dtype) in specs.items():
        if key not in tensors:
            raise RuntimeError(f"Missing {kind} tensor with key {key}")
        if (tensors[key].shape, tensors[key].dtype) != (shape, dtype):
            raise RuntimeError(f"status=1002: the {kind} {key} should be {dtype} {list(shape)}")
