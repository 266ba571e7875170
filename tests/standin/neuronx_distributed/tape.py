"""One trace of a module as a list of operations, which replays without the module on any number of ranks."""

from dataclasses import dataclass, field
from functools import cache, partial
from operator import attrgetter

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from neuronx_distributed.collectives import ACROSS_RANKS

VALUE_DEPENDENT = ("aten._local_scalar_dense", "aten.nonzero", "aten.masked_select", "aten.equal")
PRODUCTS = ("aten.mm.default", "aten.bmm.default", "aten.addmm.default")


@dataclass(frozen=True)
class Value:
    number: int


@dataclass
class Tape:
    inputs: dict  # name -> (Value, shape, dtype), and likewise the next two
    weights: dict = field(default_factory=dict)
    state: dict = field(default_factory=dict)
    operations: list = field(default_factory=list)
    outputs: list = field(default_factory=list)
    output_specs: list = field(default_factory=list)
    new_state: dict = field(default_factory=dict)
    returns_tuple: bool = True

    def replay(self, inputs, weights, states):
        """Each argument is a list by rank. Updates `states`, and returns each rank's outputs."""
        ranks = [{} for _ in inputs]
        for specs, given in ((self.inputs, inputs), (self.weights, weights), (self.state, states)):
            for values, tensors in zip(ranks, given, strict=True):
                values.update({value: tensors[name] for name, (value, _, _) in specs.items()})
        for name, args, kwargs, results in self.operations:
            if name in ACROSS_RANKS:
                shared = ACROSS_RANKS[name]([values[args[0]] for values in ranks])
                for values in ranks:
                    values[results[0]] = shared
                continue
            operation = _operation(name)
            for values in ranks:
                try:
                    made = operation(*[_filled(each, values) for each in args], **kwargs)
                except (IndexError, RuntimeError) as cause:
                    raise RuntimeError(f"Failed to execute the model status=1006 message={cause}") from None
                values.update(zip(results, [made] if len(results) == 1 else made, strict=True))
        for values, state in zip(ranks, states, strict=True):
            state.update({name: values[value] for name, value in self.new_state.items()})
        outputs = [[values[value] for value in self.outputs] for values in ranks]
        if any(tensor.isnan().any() for tensor in outputs[0]):
            raise RuntimeError("Failed to execute the model status=1003 message=Execution completed with NaN")
        return outputs


@cache
def _operation(name):
    operation = attrgetter(name)(torch.ops)
    return partial(_in_float32, operation) if name in PRODUCTS else operation


def _in_float32(product, *factors, **options):
    """As a NeuronCore sums it. Many processors are also far slower in bfloat16."""
    if {each.dtype for each in factors} != {torch.bfloat16}:
        return product(*factors, **options)
    return product(*(each.float() for each in factors), **options).bfloat16()


def _filled(argument, values):
    if isinstance(argument, list):
        return [_filled(each, values) for each in argument]
    return values[argument] if isinstance(argument, Value) else argument


class _Recorder(TorchDispatchMode):
    def __init__(self, held):
        super().__init__()
        self.held = {id(tensor) for tensor in held}
        self.values, self.kept, self.operations, self.sources = {}, [], [], {}

    def name(self, tensor):
        self.kept.append(tensor)  # so that no id is used twice
        self.values[id(tensor)] = Value(len(self.kept))
        return self.values[id(tensor)]

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if str(func).startswith(VALUE_DEPENDENT):
            raise RuntimeError(f"{func} makes the graph depend on its inputs' values")
        if func._schema.is_mutable and id(args[0]) in self.held:
            raise RuntimeError(f"{func} changes a buffer or a parameter in place")
        recorded = tree_map_only(torch.Tensor, lambda tensor: self.values.get(id(tensor), tensor), list(args))
        made = _operation(str(func))(*args, **(kwargs or {}))
        results = [self.name(tensor) for tensor in tree_leaves(made)]
        self.operations.append((str(func), recorded, kwargs or {}, results))
        self.sources.update(
            dict.fromkeys(results, tuple(each for each in tree_leaves(recorded) if isinstance(each, Value)))
        )
        return made

    def ancestors(self, values):
        found, pending = set(), list(values)
        while pending:
            if (value := pending.pop()) not in found:
                found.add(value)
                pending += self.sources.get(value, [])
        return found


def record(module, inputs):
    """Leaves the module's buffers as they were."""
    buffers = dict(module.named_buffers())
    held = dict(module.named_parameters()) | buffers
    recorder = _Recorder(held.values())
    specs = {name: (recorder.name(tensor), tensor.shape, tensor.dtype) for name, tensor in held.items()}
    tape = Tape({name: (recorder.name(tensor), tensor.shape, tensor.dtype) for name, tensor in inputs.items()})
    with torch.no_grad(), recorder:
        returned = torch.func.functional_call(module, held, (), inputs)
    tape.returns_tuple = not isinstance(returned, torch.Tensor)
    if tape.returns_tuple and not (type(returned) is tuple and returned and all(map(torch.is_tensor, returned))):
        raise RuntimeError("forward must return a tensor or a flat tuple of tensors")
    tape.operations = recorder.operations
    tape.outputs = [recorder.values[id(tensor)] for tensor in tree_leaves(returned)]
    tape.output_specs = [(tensor.shape, tensor.dtype) for tensor in tree_leaves(returned)]
    for name, old in buffers.items():
        new = held[name]
        if new is not old:
            if (new.shape, new.dtype) != (old.shape, old.dtype):
                raise RuntimeError(f"the buffer {name} changes its shape or dtype")
            if specs[name][0] not in recorder.ancestors([recorder.values[id(new)]]):
                raise RuntimeError(f"parameter not found in lowering context: {name}")
            tape.state[name], tape.new_state[name] = specs.pop(name), recorder.values[id(new)]
    read = {value for sources in recorder.sources.values() for value in sources}
    tape.weights = {name: spec for name, spec in specs.items() if spec[0] in read}  # a buffer that is only read, too
    return tape
