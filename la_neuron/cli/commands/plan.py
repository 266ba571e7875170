"""`la-neuron plan`."""

import argparse
from collections.abc import Callable, Iterable
from importlib.util import find_spec

from la_neuron.cli.options import add_build_flags, given_build, image_size
from la_neuron.cli.tables import table
from la_neuron.cli.tools.cost import (
    AT_BEST,
    CAUTIOUS,
    LOOKAHEAD_SHARE,
    Cost,
    Efficiency,
    LeastCost,
    hlo_cost,
    pass_seconds,
    request_seconds,
    traced_modules,
)
from la_neuron.cli.tools.sizing import add_sizing_flags, given_workloads, print_sizing
from la_neuron.core.errors import SettingsError
from la_neuron.core.images.sizing import PATCHES_PER_TOKEN, fitted_patches
from la_neuron.demo import CHECKPOINT
from la_neuron.engine.artifact.manifest import Build
from la_neuron.engine.artifact.options import check_fits, choose_build, memory_per_core
from la_neuron.engine.backends.registry import holds_artifact
from la_neuron.engine.checkpoint.config import RELEASE, RELEASE_NAME, STEP_ROWS
from la_neuron.engine.compile import resolve_build
from la_neuron.engine.graphs import Graph
from la_neuron.engine.hardware import DEFAULT_NEURON_TARGET, INSTANCES
from la_neuron.engine.profiles import SHORTEST_PROMPT


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", nargs="?", help=f"a checkpoint or an artifact (default {RELEASE_NAME})"
    )
    add_build_flags(parser, default_target=f"cpu; with --images or --rate, {DEFAULT_NEURON_TARGET}")
    parser.add_argument(
        "--image-size",
        type=image_size,
        default=(640, 480),
        help="the image size that the estimate assumes (default 640x480)",
    )
    parser.add_argument(
        "--steps",
        type=int,
        default=8,
        help="the decode steps that the estimate assumes: about one for each box or label (default 8)",
    )
    parser.add_argument(
        "--quick",
        action="store_true",
        help="skip tracing the graphs, and estimate from the least work that each shape needs",
    )
    add_sizing_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    choices = given_build(arguments)
    model = arguments.model or (CHECKPOINT if arguments.buckets == "demo" else RELEASE_NAME)
    if (is_sizing := bool(given_workloads(arguments))) and not holds_artifact(model):
        choices.setdefault("target", DEFAULT_NEURON_TARGET)
    build = choose_build(RELEASE, **choices) if model == RELEASE_NAME else resolve_build(model, **choices)
    if is_sizing and build.chip is None:
        raise SettingsError("--images and --rate size Neuron instances, so give --target inf2, trn1 or trn2")
    graphs, least = build.plan.graphs(), LeastCost(build).of
    weights = "int8 and " * bool(build.quantize) + build.dtype
    print(f"{model} for {build.target}, {weights}, tp {build.tensor_parallel}. {build.buckets.description}\n")
    cost_of: Callable[[Graph], Cost] = least
    if arguments.quick or find_spec("torch_xla") is None:
        rows = [[each.name, *_figures(least(each))] for each in graphs]
        print(table(["graph", "least GFLOP", "least MB read", "summary, M elements"], rows))
    else:
        costs = {graph: hlo_cost(module, graph, build) for graph, module in traced_modules(build).items()}
        cost_of = costs.__getitem__
        rows = [[each.name, *_figures(costs[each]), *_ratios(costs[each], least(each))] for each in graphs]
        print(table(["graph", "GFLOP", "MB read", "summary, M elements", "GFLOP/least", "MB/least"], rows))
    print(f"\n{len(graphs)} graphs.\n")
    _print_memory(build)
    rate = _print_estimate(build, cost_of, arguments.image_size, max(0, arguments.steps)) if build.chip else 0
    check_fits(build)
    if is_sizing:
        print_sizing(arguments, build, rate)


def _figures(cost: Cost) -> list[str]:
    return [f"{cost.operations / 1e9:,.2f}", f"{cost.bytes / 1e6:,.1f}", f"{cost.swept_logits / 1e6:,.1f}"]


def _ratios(cost: Cost, least: Cost) -> list[str]:
    return [f"{cost.operations / least.operations:.3f}" if least.operations else "", f"{cost.bytes / least.bytes:.3f}"]


def _print_memory(build: Build) -> None:
    memory = memory_per_core(build)
    where = f"memory on each core (of {build.chip.core_memory_bytes // 2**30} GiB)" if build.chip else "host memory"
    parts = {
        "weights": memory.weights,
        "cache": memory.cache,
        "working (estimate)": memory.working,
        "total": memory.total,
    }
    print(table([where, "GiB"], [[name, f"{size / 2**30:.3f}"] for name, size in parts.items()]))


def _print_estimate(build: Build, cost_of: Callable[[Graph], Cost], size: tuple[int, int], steps: int) -> float:
    """Returns one replica's images a second, at the slow end."""
    profile = build.buckets
    room = profile.prompt_room - SHORTEST_PROMPT + 1
    limit = min(profile.patches[-1], PATCHES_PER_TOKEN * room)
    patches = fitted_patches(size, build.model.patching, limit)
    vision = build.plan.vision(patches)

    def estimate(efficiency: Efficiency) -> tuple[float, float]:
        def seconds(graph: Graph) -> float:
            return pass_seconds(graph, cost_of(graph), build, efficiency)

        return request_seconds(build.plan, seconds, patches, patches // PATCHES_PER_TOKEN + SHORTEST_PROMPT, steps)

    lookahead = "The profile has no window_rows, so each step takes a pass."
    if build.plan.widest_window([0]) > STEP_ROWS:
        lookahead = f"Speculative decoding is assumed to save {1 - LOOKAHEAD_SHARE:.0%} of the decoder's passes."
    latencies, shares = zip(estimate(AT_BEST), estimate(CAUTIOUS), strict=True)
    encoding = _range(1000 * pass_seconds(vision, cost_of(vision), build, each) for each in (AT_BEST, CAUTIOUS))
    print(
        f"\nEstimate, not measured on a device: a {size[0]}×{size[1]} image and {steps} decode steps, at on-demand "
        f"prices.\n{lookahead}\nVision takes {encoding} ms, going by "
        "encoders that were measured on a trn2. The decoder runs from\nthe chip's limit down to the "
        f"{CAUTIOUS.decoder:.0%} of it that AWS's own Qwen port reaches.\n"
    )
    rows = []
    for name, instance in INSTANCES.items():
        if instance.chip == build.target and (replicas := instance.cores // build.tensor_parallel):
            hourly, price = [3600 * replicas / share for share in shares], instance.dollars_per_hour
            per_dollar = _range(each / price for each in hourly) if price else "no known price"
            rows.append([name, str(replicas), _range(1000 * each for each in latencies), _range(hourly), per_dollar])
    print(table(["instance", "replicas", "latency, ms", "images per hour", "images per dollar"], rows))
    return 1 / shares[-1]


def _range(ends: Iterable[float]) -> str:
    return " to ".join(f"{end:,.0f}" for end in ends)
