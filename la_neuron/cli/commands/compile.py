"""`la-neuron compile`."""

import argparse
import shlex

from la_neuron.cli.options import (
    add_build_flags,
    add_compiler_flags,
    add_lora_flag,
    add_reuse_flag,
    given_build,
    given_compiler_options,
)
from la_neuron.engine.compile import compile_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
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


def run(arguments: argparse.Namespace) -> None:
    options = {"lora": arguments.lora, "reuse_graphs": arguments.reuse_graphs, **given_compiler_options(arguments)}
    out = compile_model(arguments.checkpoint, arguments.out, **given_build(arguments), **options)
    print(f"Wrote {out}. Try it: la-neuron detect {shlex.quote(str(out))} IMAGE --labels LABEL,LABEL")
