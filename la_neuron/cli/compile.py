import argparse

from la_neuron.cli.options import add_build_flags
from la_neuron.compile import compile_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", metavar="CHECKPOINT", help="a folder, a hub id, or an earlier artifact")
    parser.add_argument("--out", required=True, help="the artifact's folder: new, empty, or an earlier artifact")
    add_build_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    out = compile_model(arguments.checkpoint, arguments.out, arguments.target, arguments.buckets, arguments.dtype)
    print(f"Wrote {out}. Try it: la-neuron detect {out} IMAGE --labels LABEL,LABEL")
