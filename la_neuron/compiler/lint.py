"""Refuses graphs that neuronx-cc is known, or likely, to refuse or to get wrong.

A clean graph has only legal operations. The compiler can still fail on its shapes.
"""

from collections.abc import Iterator

from la_neuron.compiler.hlo import Computation, Instruction, Module
from la_neuron.errors import CompileError

MAX_TENSOR_BYTES = 2**32
# From AWS's table of operators, and from its own graphs. Stock `erf` stands where Neuron emits its GELU call.
_LEGAL = """
    abs add all-gather all-reduce and atan2 batch-norm-grad batch-norm-inference batch-norm-training bitcast-convert
    broadcast call ceil clamp compare concatenate constant convert convolution cosine custom-call divide dot
    dynamic-update-slice erf exponential floor gather get-tuple-element iota log logistic maximum minimum multiply
    negate not or pad parameter power reduce reduce-scatter reduce-window reshape rsqrt scatter select
    select-and-scatter shift-right-logical sign sine slice sqrt subtract tanh transpose tuple
"""
OPCODES = frozenset(_LEGAL.split())
CUSTOM_CALLS = frozenset(
    f"AwsNeuron{name}" for name in ("TopK", "ArgMax", "Gelu", "GeluApprxTanh", "Erf", "Silu", "Softmax", "RmsNorm")
)
REDUCERS = ("minimum", "maximum", "add", "multiply")
_KEEPS_CONSTANT = ("broadcast", "convert", "reshape")


def check_graph(name: str, module: Module) -> None:
    if found := list(dict.fromkeys(faults(module))):
        raise CompileError(
            f"the graph {name} has what neuronx-cc cannot take: {'; '.join(found[:5])}. "
            "Use smaller buckets if a tensor is too large; --no-check tries the compiler anyway"
        )


def faults(module: Module) -> Iterator[str]:
    edges = [each for each in module.entry.instructions.values() if each.opcode == "parameter"] + [module.entry.root]
    if any(array.dtype in ("s64", "u64") for each in edges for array in each.results):
        yield "a 64-bit integer input or output"
    for computation in module.computations.values():
        for instruction in computation.instructions.values():
            yield from _type_faults(instruction)
            if fault := _operation_fault(instruction, computation, module):
                yield fault


def _type_faults(instruction: Instruction) -> Iterator[str]:
    for array in instruction.results:
        if array.dtype in ("f64", "c64", "c128"):
            yield f"the type {array.dtype}"
        if array.is_dynamic:
            yield "a dynamic dimension"
        if array.bytes > MAX_TENSOR_BYTES:
            yield f"a tensor of {array.bytes / 2**30:.1f} GiB"


def _operation_fault(instruction: Instruction, computation: Computation, module: Module) -> str | None:
    opcode, operands = instruction.opcode, instruction.operands
    if opcode not in OPCODES:
        return f"the operation {opcode}"
    if opcode == "custom-call" and instruction.attribute("custom_call_target") not in CUSTOM_CALLS:
        return f"the custom call {instruction.attribute('custom_call_target')}"
    if opcode in ("divide", "dot", "all-reduce") and instruction.results[0].is_integer:
        return f"an integer {opcode}"
    varying = {"power": operands[1:], "dynamic-update-slice": operands[2:], "reduce": operands[len(operands) // 2 :]}
    if not all(_is_constant(operand, computation) for operand in varying.get(opcode, ())):
        return f"{opcode} with an exponent, index or start that is not a constant"
    if opcode in ("reduce", "scatter") and len(instruction.results) == 1:
        combiner = module.computations[instruction.attribute("to_apply")].root.opcode
        if opcode == "reduce" and combiner not in REDUCERS:
            return f"a reduce by {combiner}"
        if opcode == "scatter" and combiner == "add" and instruction.results[0].is_integer:
            return "an integer scatter-add"
    return None


def _is_constant(name: str, computation: Computation) -> bool:
    instruction = computation.instructions[name]
    if instruction.opcode in _KEEPS_CONSTANT:
        return _is_constant(instruction.operands[0], computation)
    return instruction.opcode == "constant"
