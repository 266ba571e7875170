"""Reads XLA's text form of a graph, as far as the checks and the cost model need.

Refuses a graph that neuronx-cc is known to refuse, and warns of what it may refuse or get wrong.

A clean graph has only legal operations. The compiler can still fail on its shapes.
"""

import math
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from la_neuron.core.errors import CompileError, LaNeuronWarning

_HEADER = re.compile(r"(ENTRY )?%?([\w.-]+) .*\{$")
_INSTRUCTION = re.compile(r"\s*(ROOT )?%?([\w.-]+) = (.+?) ([a-z][a-z0-9-]*)\((.*?)\)(?:, ([a-z_-]+=.*))?$")
# Lines that hold no operation: the module's header, a computation's end, and the tables of source locations.
_OTHER = re.compile(r"$|HloModule |\}(, \w+=.*)?$|(FileNames|FunctionNames|FileLocations|StackFrames)$|\d+ [\"{]")
_ARRAY = re.compile(r"\b([a-z]+\d*[a-z0-9]*)\[([^\]]*)\]")

MAX_TENSOR_BYTES = 2**32
FAULTS_SHOWN = 5
REFUSED_OPCODES = ("sort", "triangular-solve", "replica-id")
# From AWS's table of operators, and from its own graphs. Stock `erf` stands where Neuron emits its GELU call.
_KNOWN_OPCODES = """
    abs add all-gather all-reduce and atan2 batch-norm-grad batch-norm-inference batch-norm-training bitcast-convert
    broadcast call ceil clamp compare concatenate constant convert convolution cosine custom-call divide dot
    dynamic-update-slice erf exponential floor gather get-tuple-element iota log logistic maximum minimum multiply
    negate not or pad parameter power reduce reduce-scatter reduce-window reshape rsqrt scatter select
    select-and-scatter shift-right-logical sign sine slice sqrt subtract tanh transpose tuple
"""
KNOWN_OPCODES = frozenset(_KNOWN_OPCODES.split())
# Every custom call that the compiler recognises (its error NCC_EHCA005 lists them) starts with one of these.
CUSTOM_CALL_PREFIXES = ("AwsNeuron", "NeuronBoundaryMarker", "ResizeNearest", "ResizeBilinear")
REDUCERS = ("minimum", "maximum", "add", "multiply")
_KEEPS_CONSTANT = ("broadcast", "convert", "reshape")


@dataclass(frozen=True)
class Array:
    dtype: str  # f32, bf16, s32, pred...
    shape: tuple[int, ...]
    is_dynamic: bool

    @property
    def bytes(self) -> int:
        bits = re.search(r"\d+", self.dtype)
        return math.prod(self.shape) * (int(bits[0]) // 8 if bits else 1)

    @property
    def is_integer(self) -> bool:
        return self.dtype[0] in "su"


@dataclass(frozen=True)
class Instruction:
    name: str
    opcode: str
    results: tuple[Array, ...]  # several for a tuple
    operands: tuple[str, ...]
    attributes: str

    @property
    def bytes(self) -> int:
        return sum(array.bytes for array in self.results)

    def attribute(self, key: str) -> str:
        found = re.search(rf'\b{key}=[{{"%]?([\w.,-]*)', self.attributes)
        return found[1].rstrip(",") if found else ""


@dataclass
class Computation:
    instructions: dict[str, Instruction]
    root: Instruction


@dataclass
class Module:
    computations: dict[str, Computation]
    entry: Computation


def parse_hlo(text: str) -> Module:
    """Skips no line that it does not know, as a check would then pass what it has not seen."""
    computations: dict[str, Computation] = {}
    name = entry = ""
    instructions: dict[str, Instruction] = {}
    for line in text.splitlines():
        if found := _INSTRUCTION.match(line):
            is_root, result, types, opcode, operands, attributes = found.groups()
            arrays = tuple(_array(*each) for each in _ARRAY.findall(types))
            names = tuple(re.findall(r"%([\w.-]+)", operands))
            instructions[result] = Instruction(result, opcode, arrays, names, attributes or "")
            if is_root:
                computations[name] = Computation(instructions, instructions[result])
        elif header := _HEADER.match(line):
            name, instructions = header[2], {}
            entry = name if header[1] else entry
        elif not _OTHER.match(line):
            raise CompileError(f"this line of its HLO cannot be parsed: {line.strip()[:200]!r}")
    if entry not in computations:
        raise CompileError("its HLO has no entry computation")
    return Module(computations, computations[entry])


def _array(dtype: str, sizes: str) -> Array:
    return Array(dtype, tuple(int(size) for size in re.findall(r"\d+", sizes)), "<=" in sizes or "?" in sizes)


class Fault(NamedTuple):
    what: str
    is_refused: bool


def check_graph(name: str, hlo_text: str) -> None:
    try:
        found = list(dict.fromkeys(faults(parse_hlo(hlo_text))))
    except CompileError as cause:
        raise CompileError(f"the graph {name} cannot be checked: {cause}. --no-check compiles it anyway") from None
    if refused := [fault.what for fault in found if fault.is_refused]:
        raise CompileError(
            f"the graph {name} contains something that neuronx-cc cannot compile: "
            f"{'; '.join(refused[:FAULTS_SHOWN])}. Use smaller buckets if a tensor is too large; --no-check tries the "
            "compiler anyway"
        )
    if found:
        doubts = "; ".join(fault.what for fault in found[:FAULTS_SHOWN])
        message = (
            f"the graph {name} contains something that neuronx-cc may refuse or compile wrongly: {doubts}. Check the "
            "artifact with `la-neuron verify`"
        )
        warnings.warn(message, LaNeuronWarning, stacklevel=2)


def faults(module: Module) -> Iterator[Fault]:
    edges = [each for each in module.entry.instructions.values() if each.opcode == "parameter"] + [module.entry.root]
    # A scalar is a Python number that the tracer has not inlined.
    if any(array.dtype in ("s64", "u64") and array.shape for each in edges for array in each.results):
        yield Fault("a 64-bit integer input or output", is_refused=False)  # it is cut to 32 bits
    for computation in module.computations.values():
        for instruction in computation.instructions.values():
            if refusals := list(_refusals(instruction, module)):
                yield from (Fault(what, is_refused=True) for what in refusals)
            elif doubt := _doubt(instruction, computation, module):
                yield Fault(doubt, is_refused=False)


def _refusals(instruction: Instruction, module: Module) -> Iterator[str]:
    opcode = instruction.opcode
    for array in instruction.results:
        if array.dtype in ("f64", "c64", "c128"):
            yield f"the type {array.dtype}"
        if array.is_dynamic:
            yield "a dynamic dimension"
        if array.bytes > MAX_TENSOR_BYTES:
            yield f"a tensor of {array.bytes / 2**30:.1f} GiB"
    if opcode in REFUSED_OPCODES:
        yield f"the operation {opcode}"
    if opcode == "custom-call" and not instruction.attribute("custom_call_target").startswith(CUSTOM_CALL_PREFIXES):
        yield f"the custom call {instruction.attribute('custom_call_target')}"
    if opcode in ("dot", "all-reduce", "reduce-scatter") and instruction.results[0].is_integer:
        yield f"an integer {opcode}"
    if opcode == "scatter" and instruction.results[0].is_integer and _combiner(instruction, module) == "add":
        yield "an integer scatter-add"


def _doubt(instruction: Instruction, computation: Computation, module: Module) -> str | None:
    opcode, operands = instruction.opcode, instruction.operands
    if opcode not in KNOWN_OPCODES:
        return f"the operation {opcode}"
    if opcode == "divide" and instruction.results[0].is_integer:
        return "an integer divide"
    varying = {"power": operands[1:], "reduce": operands[len(operands) // 2 :]}
    if not all(_is_constant(operand, computation) for operand in varying.get(opcode, ())):
        return f"{opcode} with an exponent or start that is not a constant"
    if opcode == "reduce" and len(instruction.results) == 1 and _combiner(instruction, module) not in REDUCERS:
        return f"a reduce by {_combiner(instruction, module)}"
    return None


def _combiner(instruction: Instruction, module: Module) -> str:
    return module.computations[instruction.attribute("to_apply")].root.opcode


def _is_constant(name: str, computation: Computation) -> bool:
    instruction = computation.instructions[name]
    if instruction.opcode in _KEEPS_CONSTANT:
        return _is_constant(instruction.operands[0], computation)
    return instruction.opcode == "constant"
