"""The commands that choose and build an artifact: `demo`, `compile`, `plan` and `tune`."""

import argparse
import shlex
import tempfile
from collections.abc import Callable, Iterable
from importlib.util import find_spec
from pathlib import Path

from la_neuron import demo
from la_neuron.cli.options import (
    add_build_flags,
    add_compiler_flags,
    add_flags,
    add_lora_flag,
    add_reuse_flag,
    given,
    given_build,
    given_compiler_options,
    image_size,
)
from la_neuron.cli.sizing import add_sizing_flags, given_workloads, print_sizing
from la_neuron.cli.tables import result_table, table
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
from la_neuron.cli.tools.tune import Tuner, sample_sizes, sampled_requests
from la_neuron.core.errors import InputError, SettingsError
from la_neuron.core.images.sizing import PATCHES_PER_TOKEN, fitted_patches
from la_neuron.core.queries.tasks import parse_query
from la_neuron.core.settings import Paging
from la_neuron.core.storage.s3 import refuse_remote
from la_neuron.core.validation import validated
from la_neuron.demo import CHECKPOINT
from la_neuron.engine.artifact.manifest import Build
from la_neuron.engine.artifact.options import check_fits, choose_build, memory_per_core
from la_neuron.engine.backends.registry import holds_artifact, read_model_config, read_model_tokenizer
from la_neuron.engine.checkpoint.config import MAX_SEQUENCE, RELEASE, RELEASE_NAME, STEP_ROWS
from la_neuron.engine.compile import compile_model, resolve_build
from la_neuron.engine.detector import NeuronDetector
from la_neuron.engine.graphs import TILE, Graph, GraphPlan
from la_neuron.engine.hardware import CHIPS, DEFAULT_NEURON_TARGET, INSTANCES
from la_neuron.engine.profiles import SHORTEST_PROMPT, Profile, load_profile, profile_text

# Just the graphs that the sample picture needs: each takes this CPU a second or two to prepare.
DEMO_BUCKETS = Profile(patches=(1024,), context_rows=(320,), cache_length=(512,), answer_tokens=128)


def add_demo_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, default=Path("demo.png"), help="the drawing to write (default demo.png)")


def run_demo(arguments: argparse.Namespace) -> None:
    refuse_remote(arguments.out, "--out")
    if arguments.out.suffix.lower() not in (".png", ".jpg", ".jpeg", ".webp"):
        raise InputError(f"--out should name a .png, .jpg or .webp file, not {arguments.out}")
    with _demo_detector() as detector:
        result = detector.detect(demo.SAMPLE_PICTURE, demo.LABELS)
    print(f"\nAsked for {', '.join(demo.LABELS)}, the only things that the demo model knows:\n")
    print(result_table(result))
    result.save(arguments.out)
    print(f"\n{len(result.token_ids)} tokens in {result.stats.forward_passes} passes. Drawing: {arguments.out}")


def _demo_detector() -> NeuronDetector:
    if find_spec("torch_xla") is None:
        print(
            "torch-xla is not installed (the extra 'xla' brings it, on Linux x86-64 only), "
            "so the demo model runs eagerly, in plain PyTorch."
        )
        return NeuronDetector.from_checkpoint(demo.CHECKPOINT)
    print("Compiling the demo model for this CPU.", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        artifact = compile_model(demo.CHECKPOINT, Path(folder) / "artifact", buckets=DEMO_BUCKETS)
        return NeuronDetector(artifact, progress=True)


def add_compile_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "checkpoint",
        metavar="CHECKPOINT",
        help="the weights, as a folder, an s3:// prefix or a hub id; or an artifact to compile again",
    )
    parser.add_argument(
        "--out",
        required=True,
        help="the folder or s3:// prefix to write. It must be new, empty, or an earlier artifact",
    )
    add_build_flags(parser)
    add_lora_flag(parser)
    add_reuse_flag(parser)
    add_compiler_flags(parser)


def run_compile(arguments: argparse.Namespace) -> None:
    options = {"lora": arguments.lora, "reuse_graphs": arguments.reuse_graphs, **given_compiler_options(arguments)}
    out = compile_model(arguments.checkpoint, arguments.out, **given_build(arguments), **options)
    print(f"Wrote {out}. Try it: la-neuron detect {shlex.quote(str(out))} IMAGE --labels LABEL,LABEL")


def add_plan_arguments(parser: argparse.ArgumentParser) -> None:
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


def run_plan(arguments: argparse.Namespace) -> None:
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


def add_tune_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a checkpoint or an artifact; no weights are read")
    parser.add_argument(
        "images",
        metavar="IMAGE",
        nargs="+",
        help="sample images, folders, PDFs or videos; or only their sizes, such as 640x480",
    )
    asked = "repeat it for each prompt that every image is asked"
    parser.add_argument("--labels", action="append", default=[], help=f"separated by commas; {asked}")
    parser.add_argument("--prompt", action="append", default=[], help=f"a whole prompt; {asked}")
    parser.add_argument("--out", type=Path, required=True, help="the bucket profile to write, as a .toml file")
    parser.add_argument("--graphs", type=int, default=20, help="the most graphs to compile (default 20)")
    parser.add_argument(
        "--target", default="inf2", help="the hardware to tune for: inf2 (the default), trn1, trn2 or cpu"
    )
    parser.add_argument(
        "--slots", type=int, default=8, help="KV cache slots, which is how many requests run at once (default 8)"
    )
    parser.add_argument(
        "--answer-tokens",
        type=int,
        default=2048,
        help="tokens of each KV cache slot that are kept for the answer (default 2048)",
    )
    parser.add_argument(
        "--max-patches",
        type=int,
        default=4096,
        help="scale down images of more than this many 14×14 patches (default 4096)",
    )
    add_flags(parser, Paging)


def run_tune(arguments: argparse.Namespace) -> None:
    refuse_remote(arguments.out, "--out")
    if arguments.out.suffix != ".toml":
        raise InputError(f"--out should name a .toml file, not {arguments.out}")
    specs = [parse_query("detect", labels) for labels in arguments.labels]
    specs += [parse_query("predict", prompt) for prompt in arguments.prompt]
    if not specs:
        raise InputError("give the --labels or the --prompt that these images will be asked")
    multiple = TILE if arguments.target in CHIPS and arguments.max_patches >= TILE else PATCHES_PER_TOKEN
    limits = {
        "patches": arguments.max_patches - arguments.max_patches % multiple,
        "context_rows": 128,
        "cache_length": MAX_SEQUENCE,
        "slots": arguments.slots,
        "answer_tokens": arguments.answer_tokens,
    }
    widest = validated(Profile, limits, SettingsError, "options")
    build = choose_build(read_model_config(arguments.model), arguments.target, widest)
    paging = validated(Paging, given(arguments, *Paging.model_fields), SettingsError, "settings")
    sizes = sample_sizes(arguments.images, paging)
    tuner = Tuner(build, sampled_requests(build, read_model_tokenizer(arguments.model), sizes, specs))
    profile = tuner.best_profile(arguments.graphs, widest.slots, widest.answer_tokens)
    profile = profile.model_copy(update={"description": f"Tuned for {build.target} on {len(sizes)} images"})
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    arguments.out.write_text(profile_text(profile), encoding="utf-8")
    print(profile_text(profile))
    print(f"Wrote {arguments.out}: {len(GraphPlan(profile).graphs())} graphs.")
    if tuner.fits(default := load_profile("default")):
        share, count = tuner.seconds(profile) / tuner.seconds(default), len(GraphPlan(default).graphs())
        print(f"With them the sample takes an estimated {share:.0%} of its time with the default profile's {count}.")
    print(f"Padding adds {tuner.padding(profile):.1%} to the operations.")
