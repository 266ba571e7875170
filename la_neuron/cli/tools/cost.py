"""The cost model: a pass's arithmetic and memory traffic, and the latency and throughput that follow from them.

The times are estimates. None has been checked on a device.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from la_neuron.core.images.sizing import PATCHES_PER_TOKEN
from la_neuron.engine.artifact.hlo import Instruction, Module, parse_hlo
from la_neuron.engine.artifact.manifest import Build
from la_neuron.engine.artifact.options import choose_build
from la_neuron.engine.checkpoint.config import RELEASE, STEP_ROWS, WINDOW
from la_neuron.engine.checkpoint.tensors import EMBEDDING, HEAD, is_quantized, tensor_shapes
from la_neuron.engine.graphs import DTYPE_BYTES, PARTS, Graph, GraphPlan, Part, head_token_ids
from la_neuron.engine.hardware import TRAINIUM2, Chip


class Efficiency(NamedTuple):
    decoder: float  # of the chip's limit
    vision: float  # of the rates below


AT_BEST = Efficiency(1, 1)
# AWS's port of Qwen2.5-VL-3B reaches 29% of the memory bandwidth, which is assumed of arithmetic too. A port of
# V-JEPA 2.1's ViT-L takes 742 ms for 4,608 tokens on a Trainium2 core, where the rates below give about half that.
CAUTIOUS = Efficiency(0.29, 0.5)
SUMMARY_SWEEPS = 22  # the operations of the logit summary that read or write every logit
# A vision encoder is far from the chip's limit, and bound by its softmax. The two rates fit both encoders that have
# been measured on one Trainium2 core, in neuronx-distributed-inference's community ports: MoonViT, 35.5 ms for 1,024
# patches, and Qwen3.5-2B's, 308 ms for 4,096. On two and four cores the second keeps 77% of a core's rate.
VISION_OPERATIONS_PER_SECOND = 50e12
VISION_SCORES_PER_SECOND = 28.5e9
VISION_PARALLEL_EFFICIENCY = 0.77
# Of an answer's passes, those that lookahead leaves. Counted on 111 published answers of the real model: 272 of 437.
LOOKAHEAD_SHARE = 0.62
CPU_OPERATIONS_PER_SECOND = 150e9  # two x86 cores; only the ratio of these two matters to `tune`
CPU_BYTES_PER_SECOND = 20e9


@dataclass(frozen=True)
class Cost:
    operations: float  # of matrix products, two for each multiply-add; the rest is small beside them
    bytes: float  # read from weights, cache and inputs; what lives only inside the pass is left out
    swept_logits: float = 0  # each counts once for every operation of the summary on it, as if none were fused


def hlo_cost(module: Module, graph: Graph, build: Build) -> Cost:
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

    def sweeps_logits(each: Instruction) -> bool:
        is_work = each.opcode not in ("broadcast", "dot", "reshape", "slice", "tuple")
        seen = instructions[each.operands[0]] if each.opcode == "reduce" else each
        return is_work and seen.results[0].shape[:2] == logits[:2] and math.prod(seen.results[0].shape) == size

    logits = (graph.batch, graph.logit_rows, head_token_ids(build.model.text_config.vocab_size).size)
    size = math.prod(logits)
    return Cost(
        sum(operations(each) for each in instructions.values() if each.opcode == "dot"),
        sum(bytes_read(each) for each in instructions.values() if each.opcode == "parameter"),
        size * sum(map(sweeps_logits, instructions.values())),
    )


def traced_modules(build: Build, graphs: list[Graph] | None = None) -> dict[Graph, Module]:
    """The HLO of the whole model on one rank, traced without weights."""
    from la_neuron.engine.backends.xla.calls import hlo_text
    from la_neuron.engine.backends.xla.export import cpu_part, input_specs, trace_module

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
        self._swept = build.logit_summary * SUMMARY_SWEEPS * head_token_ids(build.model.text_config.vocab_size).size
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
        return Cost(
            graph.batch * (2 * rows * self._text + 2 * graph.logit_rows * self._head + attention),
            self._weight_bytes["text"] + graph.batch * cache,
            graph.batch * graph.logit_rows * self._swept,
        )


def seconds_at_limit(cost: Cost, build: Build) -> float:
    if (chip := build.chip) is None:
        return max(cost.operations / CPU_OPERATIONS_PER_SECOND, cost.bytes / CPU_BYTES_PER_SECOND)
    on_one_core = max(cost.operations / chip.operations_per_second[build.dtype], cost.bytes / chip.bytes_per_second)
    # The summary starts when the head has ended, so no reading of weights hides it.
    return (on_one_core + cost.swept_logits / chip.elements_per_second) / build.tensor_parallel


def pass_seconds(graph: Graph, cost: Cost, build: Build, efficiency: Efficiency = CAUTIOUS) -> float:
    if build.chip is None:
        return seconds_at_limit(cost, build)
    if graph.part == "vision":
        return _vision_seconds(graph.rows, cost, build, build.chip) / efficiency.vision
    return seconds_at_limit(cost, build) / efficiency.decoder


def _vision_seconds(patches: int, cost: Cost, build: Build, chip: Chip) -> float:
    """Another chip or dtype is taken to be slower by the ratio of its peak rate."""
    vision, degree = build.model.vision_config, build.tensor_parallel
    scores = vision.num_hidden_layers * vision.num_attention_heads * patches**2
    measured = cost.operations / VISION_OPERATIONS_PER_SECOND + scores / VISION_SCORES_PER_SECOND
    slower = TRAINIUM2.operations_per_second["bfloat16"] / chip.operations_per_second[build.dtype]
    return measured * slower / max(1, degree * VISION_PARALLEL_EFFICIENCY)


def prompt_graphs(plan: GraphPlan, tokens: int, reused: int = 0, prompts: int = 1) -> Iterator[Graph]:
    """The graphs that prefill a prompt, or several whose first `reused` tokens another slot holds."""
    done, most = reused, plan.profile.context_rows[-1]
    if reused and plan.slot_copy:
        yield from [plan.copy(reused)] * prompts
    while (rows := tokens - done + WINDOW) > most:
        chunk = min(most, tokens - 1 - done)
        yield from [plan.prefill(chunk, done)] * prompts
        done += chunk
    for left in range(prompts, 0, -(most // rows)):
        yield plan.prefill(rows * min(left, most // rows), done)


def decode_seconds(plan: GraphPlan, seconds: Callable[[Graph], float], width: int, cached: int, steps: int) -> float:
    """Of that many steps after the prefill's own, for `width` requests. With lookahead, if it is compiled and pays."""
    slots = range(width)
    plain, widest = (seconds(plan.decode(slots, rows, cached)) for rows in (STEP_ROWS, plan.widest_window(slots)))
    passes = max(0, LOOKAHEAD_SHARE * (steps + 1) - 1) if plan.widest_window(slots) > STEP_ROWS else steps
    return min(steps * plain, passes * widest)


def request_seconds(
    plan: GraphPlan, seconds: Callable[[Graph], float], patches: int, tokens: int, steps: int
) -> tuple[float, float]:
    """One request's latency alone, and its share of the time when every slot is busy."""
    slots, cached = plan.profile.slots, tokens + WINDOW * steps
    before = seconds(plan.vision(patches)) + sum(map(seconds, prompt_graphs(plan, tokens)))
    alone, together = (decode_seconds(plan, seconds, width, cached, steps) for width in (1, slots))
    return before + alone, before + together / slots


def graph_named(plan: GraphPlan, name: str) -> Graph:
    """The graph of a name in `Stats.passes`."""
    family, *parts = name.split("_")
    sizes = {"b": 1, "r": 1 if family == "token" else STEP_ROWS} | {part[0]: int(part[1:]) for part in parts}
    if family in ("window", "token"):
        return plan.decode(range(sizes["b"]), sizes["r"], sizes["l"])
    if family == "context":
        return plan.prefill(sizes["r"], sizes["l"])
    return plan.vision(sizes["p"]) if family == "vision" else plan.copy(sizes["l"])


def inf2_seconds(plan: GraphPlan, passes: Mapping[str, int]) -> float:
    """What those passes would take the real model on one inf2 chip, at the cautious end."""
    build = choose_build(RELEASE, "inf2")
    least = LeastCost(build)
    graphs = [(graph_named(plan, name), count) for name, count in passes.items()]
    return sum(count * pass_seconds(graph, least.of(graph), build) for graph, count in graphs)
