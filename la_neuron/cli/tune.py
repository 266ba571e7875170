import argparse
from pathlib import Path

from la_neuron.backends.loading import read_model_config, read_model_tokenizer
from la_neuron.checkpoint.config import MAX_SEQUENCE, PATCHES_PER_TOKEN
from la_neuron.compiler.options import choose_build
from la_neuron.compiler.plan import GraphPlan
from la_neuron.compiler.profile import Profile, load_profile, profile_text
from la_neuron.errors import InputError, SettingsError
from la_neuron.hardware import CHIPS
from la_neuron.performance.sampling import sample_sizes, sampled_requests
from la_neuron.performance.tuning import Tuner
from la_neuron.shapes import TILE
from la_neuron.tasks.question import read_question
from la_neuron.validation import validated


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a checkpoint or an artifact; no weights are read")
    parser.add_argument("images", metavar="IMAGE", nargs="+", help="files, folders, globs, or sizes such as 640x480")
    asked = "repeat it for each prompt that every image is asked"
    parser.add_argument("--labels", action="append", default=[], help=f"separated by commas; {asked}")
    parser.add_argument("--prompt", action="append", default=[], help=f"a whole prompt; {asked}")
    parser.add_argument("--out", type=Path, required=True, help="the profile to write, a .toml file")
    parser.add_argument("--graphs", type=int, default=20, help="the most graphs to compile (default 20)")
    parser.add_argument("--target", default="inf2", help="inf2 (the default), trn1, trn2 or cpu")
    parser.add_argument("--slots", type=int, default=8, help="requests at once (default 8)")
    parser.add_argument("--answer-tokens", type=int, default=2048, help="room kept for an answer (default 2048)")
    parser.add_argument("--max-patches", type=int, default=4096, help="larger images are scaled down (default 4096)")


def run(arguments: argparse.Namespace) -> None:
    if arguments.out.suffix != ".toml":
        raise InputError(f"--out should name a .toml file, not {arguments.out}")
    questions = [read_question("detect", labels) for labels in arguments.labels]
    questions += [read_question("predict", prompt) for prompt in arguments.prompt]
    if not questions:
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
    sizes = sample_sizes(arguments.images)
    tuner = Tuner(build, sampled_requests(build, read_model_tokenizer(arguments.model), sizes, questions))
    profile = tuner.best_profile(arguments.graphs, widest.slots, widest.answer_tokens)
    profile = profile.model_copy(update={"description": f"Tuned for {build.target} on {len(sizes)} images"})
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    arguments.out.write_text(profile_text(profile), encoding="utf-8")
    print(profile_text(profile))
    print(
        f"Wrote {arguments.out}: {len(GraphPlan(profile).graphs())} graphs. Padding adds {tuner.padding(profile):.1%}",
        end="",
    )
    default = load_profile("default")
    print(
        f" to the operations ({tuner.padding(default):.1%} with the default profile)." if tuner.fits(default) else "."
    )
