"""Latency and throughput from the graphs' costs. These are estimates: none has been checked on a device."""

from collections.abc import Callable, Iterator

from la_neuron.checkpoint.config import WINDOW
from la_neuron.compiler.manifest import Build
from la_neuron.compiler.plan import GraphPlan
from la_neuron.hardware import TRAINIUM2, Chip
from la_neuron.performance.cost import Cost
from la_neuron.shapes import STEP_ROWS, Graph

AWS_PORT_EFFICIENCY = 0.29  # of the memory bandwidth, in AWS's port of Qwen2.5-VL-3B; assumed of arithmetic too
# A vision encoder is far from the chip's limit, and bound by its softmax. The two rates fit both encoders that have
# been measured on one Trainium2 core, in neuronx-distributed-inference's community ports: MoonViT, 35.5 ms for 1,024
# patches, and Qwen3.5-2B's, 308 ms for 4,096. On two and four cores the second keeps 77% of a core's rate.
VISION_OPERATIONS_PER_SECOND = 50e12
VISION_SCORES_PER_SECOND = 28.5e9
VISION_PARALLEL_EFFICIENCY = 0.77
CPU_OPERATIONS_PER_SECOND = 150e9  # two x86 cores; only the ratio of these two matters to `tune`
CPU_BYTES_PER_SECOND = 20e9


def seconds_at_limit(cost: Cost, build: Build) -> float:
    if (chip := build.chip) is None:
        return max(cost.operations / CPU_OPERATIONS_PER_SECOND, cost.bytes / CPU_BYTES_PER_SECOND)
    on_one_core = max(cost.operations / chip.operations_per_second[build.dtype], cost.bytes / chip.bytes_per_second)
    return on_one_core / build.tensor_parallel


def pass_seconds(graph: Graph, cost: Cost, build: Build, decoder_efficiency: float = AWS_PORT_EFFICIENCY) -> float:
    if build.chip is None:
        return seconds_at_limit(cost, build)
    if graph.part == "vision":
        return _vision_seconds(graph.rows, cost, build, build.chip)
    return seconds_at_limit(cost, build) / decoder_efficiency


def _vision_seconds(patches: int, cost: Cost, build: Build, chip: Chip) -> float:
    """Another chip or dtype is taken to be slower by the ratio of its peak rate."""
    vision, degree = build.model.vision_config, build.tensor_parallel
    scores = vision.num_hidden_layers * vision.num_attention_heads * patches**2
    measured = cost.operations / VISION_OPERATIONS_PER_SECOND + scores / VISION_SCORES_PER_SECOND
    slower = TRAINIUM2.operations_per_second["bfloat16"] / chip.operations_per_second[build.dtype]
    return measured * slower / max(1, degree * VISION_PARALLEL_EFFICIENCY)


def prompt_graphs(plan: GraphPlan, tokens: int, reused: int = 0) -> Iterator[Graph]:
    """The graphs that the engine runs for a prompt whose first `reused` tokens another slot holds."""
    done, most = reused, plan.profile.context_rows[-1]
    if reused and plan.slot_copy:
        yield plan.copy(reused)
    while tokens - done + WINDOW > most:
        chunk = min(most, tokens - 1 - done)
        yield plan.context(chunk, done)
        done += chunk
    yield plan.context(tokens - done + WINDOW, done)


def request_seconds(
    plan: GraphPlan, seconds: Callable[[Graph], float], patches: int, tokens: int, steps: int
) -> tuple[float, float]:
    """One request's latency alone, and its share of the time when every slot is busy."""
    slots, cached = plan.profile.slots, tokens + WINDOW * steps
    before = seconds(plan.vision(patches)) + sum(map(seconds, prompt_graphs(plan, tokens)))
    alone, together = plan.step([0], STEP_ROWS, cached), plan.step(range(slots), STEP_ROWS, cached)
    return before + steps * seconds(alone), before + steps * seconds(together) / slots
