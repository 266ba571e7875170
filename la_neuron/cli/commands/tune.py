"""`la-neuron tune`."""

import argparse
from pathlib import Path

from la_neuron.cli.options import add_flags, given
from la_neuron.cli.tools.tune import Tuner, sample_sizes, sampled_requests
from la_neuron.core.errors import InputError, SettingsError
from la_neuron.core.images.sizing import PATCHES_PER_TOKEN
from la_neuron.core.queries.tasks import parse_query
from la_neuron.core.settings import Paging
from la_neuron.core.storage.s3 import refuse_remote
from la_neuron.core.validation import validated
from la_neuron.engine.artifact.options import choose_build
from la_neuron.engine.backends.registry import read_model_config, read_model_tokenizer
from la_neuron.engine.checkpoint.config import MAX_SEQUENCE
from la_neuron.engine.graphs import TILE, GraphPlan
from la_neuron.engine.hardware import CHIPS
from la_neuron.engine.profiles import Profile, load_profile, profile_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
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


def run(arguments: argparse.Namespace) -> None:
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
