import argparse
import shlex

from la_neuron.cli.options import add_build_flags, given_build
from la_neuron.compile import compile_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", metavar="CHECKPOINT", help="a folder, a hub id, or an earlier artifact")
    parser.add_argument("--out", required=True, help="the artifact's folder: new, empty, or an earlier artifact")
    add_build_flags(parser)
    parser.add_argument("--lora", metavar="ADAPTER", help="merge this PEFT adapter into the weights")
    parser.add_argument("--reuse-graphs", metavar="ARTIFACT", help="take that artifact's graphs, and compile nothing")
    group = parser.add_argument_group("the Neuron compiler")
    group.add_argument("--compiler-args", default="", help='more flags for neuronx-cc, as --compiler-args="-O1"')
    group.add_argument("--workers", type=int, help="compiler processes at once (default: what memory allows)")
    group.add_argument(
        "--no-optimize-layouts", dest="optimize_layouts", action="store_false", help="keep the weights' plain layout"
    )
    group.add_argument("--no-check", dest="check", action="store_false", help="skip the check of each graph's HLO")


def run(arguments: argparse.Namespace) -> None:
    names = ("lora", "reuse_graphs", "compiler_args", "workers", "optimize_layouts", "check")
    options = {name: getattr(arguments, name) for name in names}
    out = compile_model(arguments.checkpoint, arguments.out, **given_build(arguments), **options)
    print(f"Wrote {out}. Try it: la-neuron detect {shlex.quote(str(out))} IMAGE --labels LABEL,LABEL")
