"""Latency and price from the graphs' costs. These are estimates: none has been checked on a device."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from la_neuron.checkpoint.config import WINDOW
from la_neuron.compiler.manifest import Build
from la_neuron.compiler.plan import GraphPlan
from la_neuron.hardware import CORE_BYTES_PER_SECOND, CORE_OPERATIONS_PER_SECOND, INSTANCES
from la_neuron.performance.cost import Cost
from la_neuron.shapes import STEP_ROWS, Graph

AWS_PORT_EFFICIENCY = 0.29  # of the memory bandwidth, in AWS's port of Qwen2.5-VL-3B; assumed of arithmetic too
CPU_OPERATIONS_PER_SECOND = 150e9  # two x86 cores; only the ratio of these two matters to `tune`
CPU_BYTES_PER_SECOND = 20e9


@dataclass(frozen=True)
class Price:
    instance: str
    replicas: int
    images_per_dollar: float  # at the chip's limit


def seconds_at_limit(cost: Cost, build: Build) -> float:
    if build.target == "cpu":
        return max(cost.operations / CPU_OPERATIONS_PER_SECOND, cost.bytes / CPU_BYTES_PER_SECOND)
    on_one_core = max(cost.operations / CORE_OPERATIONS_PER_SECOND[build.dtype], cost.bytes / CORE_BYTES_PER_SECOND)
    return on_one_core / build.tensor_parallel


def prompt_graphs(plan: GraphPlan, tokens: int, reused: int = 0) -> Iterator[Graph]:
    """The graphs that the engine runs for a prompt whose first `reused` tokens another slot holds."""
    done, copying = reused, reused > 0 and plan.profile.slots > 1
    while True:
        rows, most = tokens - done + WINDOW, plan.piece_rows(copying)
        piece = rows if rows <= most else min(most, tokens - 1 - done)
        yield (plan.copy if copying else plan.context)(piece, done + piece)
        if rows <= most:
            return
        done, copying = done + piece, False


def request_seconds(
    build: Build, cost_of: Callable[[Graph], Cost], patches: int, tokens: int, steps: int
) -> tuple[float, float]:
    """At the chip's limit: one request's latency alone, and its share of the time when every slot is busy."""
    plan, slots = GraphPlan(build.buckets), build.buckets.slots
    keys = tokens + WINDOW * steps

    def seconds(graph: Graph) -> float:
        return seconds_at_limit(cost_of(graph), build)

    before = seconds(plan.vision(patches)) + sum(map(seconds, prompt_graphs(plan, tokens)))
    alone, together = plan.step([0], STEP_ROWS, keys), plan.step(range(slots), STEP_ROWS, keys)
    return before + steps * seconds(alone), before + steps * seconds(together) / slots


def prices(build: Build, busy_seconds: float) -> list[Price]:
    replicas = {
        name: each.cores // build.tensor_parallel for name, each in INSTANCES.items() if each.chip == build.target
    }
    return [
        Price(name, count, count * 3600 / busy_seconds / INSTANCES[name].dollars_per_hour)
        for name, count in replicas.items()
        if count
    ]
