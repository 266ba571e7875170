import argparse
import shlex

from la_neuron.cli.options import add_build_flags, add_compiler_flags, given_build, given_compiler_options
from la_neuron.compile import compile_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", metavar="CHECKPOINT", help="a folder, a hub id, or an earlier artifact")
    parser.add_argument("--out", required=True, help="the artifact's folder: new, empty, or an earlier artifact")
    add_build_flags(parser)
    parser.add_argument("--lora", metavar="ADAPTER", help="merge this PEFT adapter into the weights")
    parser.add_argument("--reuse-graphs", metavar="ARTIFACT", help="take that artifact's graphs, and compile nothing")
    add_compiler_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    options = {"lora": arguments.lora, "reuse_graphs": arguments.reuse_graphs, **given_compiler_options(arguments)}
    out = compile_model(arguments.checkpoint, arguments.out, **given_build(arguments), **options)
    print(f"Wrote {out}. Try it: la-neuron detect {shlex.quote(str(out))} IMAGE --labels LABEL,LABEL")
