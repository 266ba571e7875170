"""Reads XLA's text form of a graph, as far as the checks and the cost model need."""

import math
import re
from dataclasses import dataclass

from la_neuron.errors import CompileError

_HEADER = re.compile(r"(ENTRY )?%?([\w.-]+) .*\{$")
_INSTRUCTION = re.compile(r"\s*(ROOT )?%?([\w.-]+) = (.+?) ([a-z][a-z0-9-]*)\((.*?)\)(?:, ([a-z_-]+=.*))?$")
# Lines that hold no operation: the module's header, a computation's end, and the tables of source locations.
_OTHER = re.compile(r"$|HloModule |\}(, \w+=.*)?$|(FileNames|FunctionNames|FileLocations|StackFrames)$|\d+ [\"{]")
_ARRAY = re.compile(r"\b([a-z]+\d*[a-z0-9]*)\[([^\]]*)\]")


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
