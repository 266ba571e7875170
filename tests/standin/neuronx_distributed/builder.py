import inspect
import itertools
from pathlib import Path
from types import SimpleNamespace

import torch

from la_neuron.backends.xla.calls import hlo_text
from la_neuron.backends.xla.tracing import trace_module
from la_neuron.compiler.hlo import parse_hlo
from la_neuron.compiler.lint import faults
from neuronx_distributed.model import NxDModel
from neuronx_distributed.state import current
from neuronx_distributed.tape import record

_runs = itertools.count()


def neuronx_cc(tag, flags, optimizes_layouts):
    """Returns the compiler's complaint, if it has one. Tests replace it to watch it, or to make it fail."""


class ModelBuilder:
    def __init__(self, model, weights_to_skip_layout_optimization=None):
        self.model, self.skipped = model, weights_to_skip_layout_optimization or set()
        self.world_size = current.degree or 1
        self.trace_artifacts_collection = {}

    def trace(self, args=None, kwargs=None, tag=None, spmd=True):
        if not spmd:
            raise NotImplementedError("MPMD tracing is not currently supported")
        parameters = _parameters(self.model)
        inputs = _named_inputs(parameters, args, kwargs)
        try:
            if len({id(tensor) for tensor in inputs.values()}) < len(inputs):
                raise RuntimeError("one tensor was passed twice")
            tape = record(self.model, inputs)
            hlo = trace_module(self.model, {name: (each.shape, each.dtype) for name, each in inputs.items()}).hlo
        except Exception as cause:
            raise RuntimeError(f"HLO generation failed: {cause}") from cause
        self.trace_artifacts_collection[tag or f"model_{len(self.trace_artifacts_collection)}"] = SimpleNamespace(
            tape=tape, parameters=list(parameters), hlo=SimpleNamespace(SerializeToString=lambda: hlo)
        )
        return self

    def compile(self, priority_model_key=None, compiler_workdir=None, compiler_args=None, max_workers=None):
        traces = self.trace_artifacts_collection
        if not traces:
            raise ValueError("No traces available for compilation. Call trace() first.")
        if priority_model_key and priority_model_key not in traces:
            raise ValueError(f"Invalid priority_model_key: {priority_model_key}")
        if isinstance(compiler_args, dict) and traces.keys() - compiler_args.keys():
            raise ValueError(f"Missing compiler args for buckets: {traces.keys() - compiler_args.keys()}")
        try:
            if priority_model_key:
                self._check_priority(traces[priority_model_key].tape)
            for tag in traces:
                flags = compiler_args[tag] if isinstance(compiler_args, dict) else compiler_args or ""
                self._compile_one(tag, flags, compiler_workdir, bool(priority_model_key))
        except Exception as cause:
            raise RuntimeError("Compilation process failed") from cause
        parameters = [trace.parameters for trace in traces.values()]
        states = [{name: spec[1:] for name, spec in trace.tape.state.items()} for trace in traces.values()]
        bad_tags = [
            tag for tag in traces if "." in tag or hasattr(torch.nn.ModuleDict(), tag) or tag == "layout_transformer"
        ]
        if bad_tags or any(each != parameters[0] for each in parameters) or any(each != states[0] for each in states):
            raise RuntimeError("Failed to build NxDModel: a bad tag, or graphs that differ in signature or state")
        tapes = {tag: trace.tape for tag, trace in traces.items()}
        return NxDModel(
            self.world_size, tapes, parameters[0], {tag: each.hlo.SerializeToString() for tag, each in traces.items()}
        )

    def _check_priority(self, tape):
        wanted = {name.replace("->", ".") for name in self.skipped}
        wanted.update(name for trace in self.trace_artifacts_collection.values() for name in trace.tape.weights)
        if not tape.weights or wanted - tape.weights.keys():
            raise RuntimeError(f"the priority graph lacks weights: {wanted - tape.weights.keys()}")

    def _compile_one(self, tag, flags, workdir, optimizes_layouts):
        if not isinstance(flags, str):
            raise TypeError("compiler_args must be a string")
        hlo = self.trace_artifacts_collection[tag].hlo.SerializeToString()
        complaint = next(faults(parse_hlo(hlo_text(hlo))), None) or neuronx_cc(tag, flags, optimizes_layouts)
        if workdir:
            folder = Path(workdir) / tag / f"{next(_runs):06}"
            folder.mkdir(parents=True)
            (folder / "log-neuron-cc.txt").write_text(f"neuronx-cc {flags}\n{complaint or 'PASS'}\n")
        if complaint:
            raise RuntimeError(f"Compilation failed for {tag}") from OSError("neuronx-cc returned non-zero exit status")


def _parameters(model):
    if model is None:
        raise ValueError("Model cannot be None")
    parameters = inspect.signature(model.forward).parameters
    if not parameters:
        raise ValueError("Model must have at least one parameter")
    if any(each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in parameters.values()):
        raise NotImplementedError("Methods with *args or **kwargs are not supported")
    if any(each.default is not None and each.default is not each.empty for each in parameters.values()):
        raise ValueError("Only None is allowed as a default value")
    return parameters


def _named_inputs(parameters, args, kwargs):
    args = () if args is None else (args,) if torch.is_tensor(args) else args
    if not isinstance(args, tuple) or not all(map(torch.is_tensor, args)):
        raise ValueError("args must be either None, a single tensor, or a tuple of tensors")
    if len(args) > len(parameters):
        raise ValueError("Too many positional arguments")
    kwargs = {} if kwargs is None else kwargs
    if not isinstance(kwargs, dict):
        raise ValueError("kwargs must be a dictionary")
    inputs = dict(zip(parameters, args, strict=False))
    if kwargs.keys() - parameters.keys() or kwargs.keys() & inputs.keys():
        raise ValueError("Found unexpected keys in kwargs, or ones already given by position")
    if not all(map(torch.is_tensor, kwargs.values())):
        raise ValueError("Every value must be a tensor")
    inputs |= kwargs
    if any(each.default is each.empty and name not in inputs for name, each in parameters.items()):
        raise ValueError("Missing required parameters")
    if not inputs:
        raise ValueError("At least one input tensor must be provided")
    return inputs
