import argparse
from collections.abc import Callable, Iterable
from importlib.util import find_spec

from la_neuron.checkpoint.config import PATCHES_PER_TOKEN
from la_neuron.checkpoint.release import RELEASE, RELEASE_NAME
from la_neuron.cli.options import add_build_flags, given_build, image_size
from la_neuron.cli.tables import table
from la_neuron.compile import resolve_build
from la_neuron.compiler.manifest import Build
from la_neuron.compiler.memory import check_fits, memory_per_core
from la_neuron.compiler.options import choose_build
from la_neuron.compiler.profile import SHORTEST_PROMPT
from la_neuron.demo import CHECKPOINT
from la_neuron.hardware import INSTANCES
from la_neuron.inputs.resizing import fitted_sizes, patch_count
from la_neuron.performance.cost import Cost, LeastCost, hlo_cost, traced_modules
from la_neuron.performance.estimate import AWS_PORT_EFFICIENCY, pass_seconds, request_seconds
from la_neuron.shapes import Graph


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", nargs="?", help=f"a checkpoint or an artifact (default {RELEASE_NAME})"
    )
    add_build_flags(parser)
    parser.add_argument("--image-size", type=image_size, default=(640, 480), help="for the estimate (default 640x480)")
    parser.add_argument("--steps", type=int, default=8, help="window passes an answer takes, for the estimate (8)")
    parser.add_argument("--quick", action="store_true", help="do not trace the graphs: use the least possible costs")


def run(arguments: argparse.Namespace) -> None:
    choices = given_build(arguments)
    model = arguments.model or (CHECKPOINT if arguments.buckets == "demo" else RELEASE_NAME)
    build = choose_build(RELEASE, **choices) if model == RELEASE_NAME else resolve_build(model, **choices)
    graphs, least = build.plan.graphs(), LeastCost(build).of
    weights = "int8 and " * bool(build.quantize) + build.dtype
    print(f"{model} for {build.target}, {weights}, tp {build.tensor_parallel}. {build.buckets.description}\n")
    cost_of: Callable[[Graph], Cost] = least
    if arguments.quick or find_spec("torch_xla") is None:
        print(
            table(["graph", "least GFLOP", "least MB read"], [[each.name, *_figures(least(each))] for each in graphs])
        )
    else:
        costs = {graph: hlo_cost(module) for graph, module in traced_modules(build).items()}
        cost_of = costs.__getitem__
        rows = [[each.name, *_figures(costs[each]), *_ratios(costs[each], least(each))] for each in graphs]
        print(table(["graph", "GFLOP", "MB read", "GFLOP/least", "MB/least"], rows))
    print(f"\n{len(graphs)} graphs.\n")
    _print_memory(build)
    if build.chip:
        _print_estimate(build, cost_of, arguments.image_size, max(0, arguments.steps))
    check_fits(build)


def _figures(cost: Cost) -> list[str]:
    return [f"{cost.operations / 1e9:,.2f}", f"{cost.bytes / 1e6:,.1f}"]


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


def _print_estimate(build: Build, cost_of: Callable[[Graph], Cost], size: tuple[int, int], steps: int) -> None:
    profile, patch = build.buckets, build.model.vision_config.patch_size
    room = profile.prompt_room - SHORTEST_PROMPT + 1
    limit = min(profile.patches[-1], PATCHES_PER_TOKEN * room)
    patches = patch_count(fitted_sizes(size, build.model.preprocessor.in_token_limit, limit, patch)[1], patch)
    vision = build.plan.vision(patches)

    def estimate(efficiency: float) -> tuple[float, float]:
        def seconds(graph: Graph) -> float:
            return pass_seconds(graph, cost_of(graph), build, efficiency)

        return request_seconds(build.plan, seconds, patches, patches // PATCHES_PER_TOKEN + SHORTEST_PROMPT, steps)

    latencies, shares = zip(estimate(1), estimate(AWS_PORT_EFFICIENCY), strict=True)
    print(
        f"\nEstimate, not measured on a device: a {size[0]}×{size[1]} image and {steps} window passes, at on-demand "
        f"prices.\nVision takes {1000 * pass_seconds(vision, cost_of(vision), build):,.0f} ms, going by encoders that "
        f"were measured on a trn2. The decoder runs from\nthe chip's limit down to the {AWS_PORT_EFFICIENCY:.0%} of it "
        "that AWS's own Qwen port reaches.\n"
    )
    rows = []
    for name, instance in INSTANCES.items():
        if instance.chip == build.target and (replicas := instance.cores // build.tensor_parallel):
            hourly, price = [3600 * replicas / share for share in shares], instance.dollars_per_hour
            per_dollar = _range(each / price for each in hourly) if price else "no known price"
            rows.append([name, str(replicas), _range(1000 * each for each in latencies), _range(hourly), per_dollar])
    print(table(["instance", "replicas", "latency, ms", "images per hour", "images per dollar"], rows))


def _range(ends: Iterable[float]) -> str:
    return " to ".join(f"{end:,.0f}" for end in ends)
