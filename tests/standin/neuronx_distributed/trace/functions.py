"""The units that ModelBuilder is made of. A "NEFF" is a pickle of the layout that the graph takes its weights in."""

import inspect
import itertools
import pickle
import tempfile
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import torch

from la_neuron.engine.artifact.hlo import faults, parse_hlo
from la_neuron.engine.backends.xla.calls import hlo_text
from la_neuron.engine.backends.xla.export import trace_module
from neuronx_distributed.collectives import start_graph
from neuronx_distributed.tape import record

MODULE_ID_FIELD = 5 << 3
_runs, _traces = itertools.count(), itertools.count()


@dataclass
class Hlo:
    data: bytes
    is_marked: bool = False  # the compiler may choose its weights' layouts
    layout: str | None = None

    def SerializeToString(self, deterministic=False):
        return self.data


def neuronx_cc(tag, flags, optimizes_layouts):
    """Returns the compiler's complaint, if it has one. Tests replace it to watch it, or to make it fail."""


def trace(model, args=None, kwargs=None, spmd=True, weights_to_skip_layout_optimization=None):
    if not spmd:
        raise NotImplementedError("MPMD tracing is not currently supported")
    parameters = _parameters(model)
    inputs = _named_inputs(parameters, args, kwargs)
    try:
        if len({id(tensor) for tensor in inputs.values()}) < len(inputs):
            raise RuntimeError("one tensor was passed twice")
        tape = record(model, inputs)
        start_graph()
        hlo = trace_module(model, {name: (each.shape, each.dtype) for name, each in inputs.items()}).hlo
    except Exception as cause:
        raise RuntimeError(f"HLO generation failed: {cause}") from cause
    return SimpleNamespace(
        hlo=Hlo(hlo + bytes([MODULE_ID_FIELD, next(_traces) % 128])),  # the SDK's tracer numbers its modules
        inputs=list(inputs.values()),
        metaneff=tape,
        model_params=list(parameters),
        weight_name_to_idx={name.replace(".", "->"): index for index, name in enumerate(tape.weights)},
        weight_names_to_skip=weights_to_skip_layout_optimization or set(),
    )


def compile(hlo_module, metaneff, compiler_workdir=None, compiler_args=None, key=None):
    return _compiled(hlo_module, compiler_workdir, compiler_args or "", key, hlo_module.layout)


def compile_wlo(hlo_module, metaneff, compiler_workdir=None, compiler_args=None, key=None):
    layout = f"{key} {next(_runs)}" if hlo_module.is_marked else None
    return _compiled(hlo_module, compiler_workdir, compiler_args or "", key, layout)


def compile_layout_transformer(
    wlo_artifacts, priority_model_weight_name_to_idx, compiler_workdir=None, logical_nc_config=1
):
    if not priority_model_weight_name_to_idx:
        raise ValueError("Required compile_layout_transformer arguments missing")
    return _compiled(None, compiler_workdir, f"--lnc={logical_nc_config}", "layout_opt", layout_of(wlo_artifacts))


def layout_of(artifacts):
    return pickle.loads(Path(artifacts.neff_filepath).read_bytes())


def _compiled(hlo, workdir, flags, tag, layout):
    if not isinstance(flags, str):
        raise RuntimeError(f"Compilation failed for {tag}") from TypeError("compiler_args must be a string")
    refusals = [fault.what for fault in faults(parse_hlo(hlo_text(hlo.data))) if fault.is_refused] if hlo else []
    complaint = next(iter(refusals), None) or neuronx_cc(tag, flags, layout is not None)
    folder = Path(workdir or tempfile.mkdtemp(), tag, f"{next(_runs):06}")
    folder.mkdir(parents=True)
    (folder / "log-neuron-cc.txt").write_text(f"neuronx-cc {flags}\n{complaint or 'PASS'}\n")
    if complaint:
        raise RuntimeError(f"Compilation failed for {tag}") from OSError("neuronx-cc returned non-zero exit status")
    (folder / "graph.neff").write_bytes(pickle.dumps(layout))
    return SimpleNamespace(neff_filepath=str(folder / "graph.neff"))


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
