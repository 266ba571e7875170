"""The arithmetic and the memory traffic of one pass: as its HLO has them, and the least that the model needs."""

import math
from collections import defaultdict
from dataclasses import dataclass
from functools import lru_cache

from la_neuron.checkpoint.config import PATCHES_PER_TOKEN, WINDOW
from la_neuron.checkpoint.tensors import EMBEDDING, HEAD, is_quantized, tensor_shapes
from la_neuron.compiler.hlo import Instruction, Module, parse_hlo
from la_neuron.compiler.manifest import Build
from la_neuron.shapes import DTYPE_BYTES, PARTS, Graph, Part


@dataclass(frozen=True)
class Cost:
    operations: float  # of matrix products, two for each multiply-add; the rest is small beside them
    bytes: float  # read from weights, cache and inputs; what lives only inside the pass is left out


def hlo_cost(module: Module) -> Cost:
    instructions = module.entry.instructions
    readers: dict[str, list[Instruction]] = defaultdict(list)
    for instruction in instructions.values():
        for operand in instruction.operands:
            readers[operand].append(instruction)

    def bytes_read(held: Instruction) -> int:
        """A gather reads only what it returns, a slice only what is read of it, and a scatter writes in place."""
        total = 0
        for reader in readers[held.name]:
            if reader.operands[0] != held.name or reader.opcode not in ("gather", "reshape", "scatter", "slice"):
                return held.bytes
            if reader.opcode != "scatter":
                total += reader.bytes if reader.opcode == "gather" else bytes_read(reader)
        return total

    def operations(dot: Instruction) -> int:
        left = instructions[dot.operands[0]].results[0].shape
        summed = math.prod(left[int(axis)] for axis in dot.attribute("lhs_contracting_dims").split(","))
        return 2 * summed * math.prod(dot.results[0].shape)

    return Cost(
        sum(operations(each) for each in instructions.values() if each.opcode == "dot"),
        sum(bytes_read(each) for each in instructions.values() if each.opcode == "parameter"),
    )


def traced_modules(build: Build, graphs: list[Graph] | None = None) -> dict[Graph, Module]:
    """The HLO of the whole model on one rank, traced without weights."""
    from la_neuron.backends.xla.calls import hlo_text
    from la_neuron.backends.xla.export import cpu_part
    from la_neuron.backends.xla.tracing import input_specs, trace_module

    parts = {part: cpu_part(part, build) for part in PARTS}
    return {
        graph: parse_hlo(hlo_text(trace_module(parts[graph.part], input_specs(graph, build)).hlo))
        for graph in graphs or build.plan.graphs()
    }


class LeastCost:
    """What a pass of a graph's shape must cost, from the model's sizes alone."""

    def __init__(self, build: Build) -> None:
        self._config = build.model
        self._width = DTYPE_BYTES[build.dtype]
        sizes = {name: math.prod(shape) for name, shape in tensor_shapes(build.model).items() if name != EMBEDDING}
        self._weight_bytes: dict[Part, int] = {
            part: sum(
                size * (1 if build.quantize and is_quantized(name) else self._width)
                for name, size in sizes.items()
                if name.startswith(f"{part}.")
            )
            for part in PARTS
        }
        self._head = sizes.pop(HEAD)
        self._text = sum(size for name, size in sizes.items() if name.startswith("text."))
        self._per_patch = sum(
            size // (PATCHES_PER_TOKEN if ".projector." in name else 1)
            for name, size in sizes.items()
            if name.startswith("vision.")
        )
        self.of = lru_cache(maxsize=None)(self._of)

    def _of(self, graph: Graph) -> Cost:
        vision, text, rows = self._config.vision_config, self._config.text_config, graph.rows
        if graph.part == "vision":
            attention = 4 * rows * rows * vision.hidden_size * vision.num_hidden_layers
            return Cost(2 * rows * self._per_patch + attention, self._weight_bytes["vision"])
        cache = 2 * text.num_hidden_layers * text.num_key_value_heads * text.head_size * graph.length * self._width
        if graph.family == "copy":
            return Cost(0, cache)
        attention = 2 * rows * (2 * graph.length + rows) * text.hidden_size * text.num_hidden_layers  # causal
        predicted = WINDOW if graph.family == "context" else rows
        return Cost(
            graph.batch * (2 * rows * self._text + 2 * predicted * self._head + attention),
            self._weight_bytes["text"] + graph.batch * cache,
        )
