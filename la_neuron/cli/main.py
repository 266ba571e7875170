"""Picks the command, and turns errors and warnings into short lines."""

import argparse
import importlib
import io
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

from la_neuron.core.errors import LaNeuronError, LaNeuronWarning
from la_neuron.core.storage.s3 import using_profile
from la_neuron.core.urls import without_secrets
from la_neuron.version import __version__

# Each has a module of its name in `commands`.
COMMANDS = {
    "demo": "compile the demo model, find shapes in a sample picture and draw them",
    "compile": "compile a checkpoint ahead of time into an artifact, a folder of graphs and weights",
    "plan": "show a bucket profile's graphs, memory and estimated cost, without compiling",
    "tune": "write the bucket profile that suits a sample of your images",
    "detect": "find things in images, folders, PDFs, videos and live streams",
    "batch": "run requests with the flags and JSON Lines of the official batch_infer.py",
    "export": "turn saved results into training sets, tasks for review, tables, text or video",
    "eval": "score saved results or a model against labelled images",
    "serve": "serve the model over HTTP, with a page, OpenAI's routes and SageMaker's",
    "mcp": "give an agent tools to find, point at and read things in images, over MCP",
    "sagemaker": "deploy and manage a SageMaker endpoint",
    "doctor": "check this machine's GPUs, or its Neuron device and SDK, or try the compiler on every graph",
    "verify": "check that an artifact gives the logits and boxes of its checkpoint",
    "bench": "measure latency and throughput",
}
INTERRUPTED = 130


class _Parser(argparse.ArgumentParser):
    """Its errors quote the arguments, which may hold a password."""

    _given: Sequence[str] = ()

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        self._given = args or ()
        return super().parse_known_args(args, namespace)

    def error(self, message: str) -> NoReturn:
        values = (each.partition("=")[2] if each.startswith("-") else each for each in self._given)
        for value in sorted(values, key=len, reverse=True):
            shown = without_secrets(value)
            message = message.replace(repr(value), repr(shown)).replace(value, shown)
        super().error(message)


def build_parser(commands: Sequence[str]) -> argparse.ArgumentParser:
    """Only the named commands are imported and get their arguments."""
    parser = _Parser(
        prog="la-neuron",
        description="Name things, get their boxes: LocateAnything-3B on Inferentia2, Trainium, GPUs and CPUs.",
        epilog="Start with `la-neuron demo`. `la-neuron COMMAND --help` describes a command's flags.",
    )
    parser.add_argument("--version", action="version", version=f"la-neuron {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        # No abbreviations: a flag added later must not change what a script means.
        subparser = subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if name in commands:
            module = importlib.import_module(f"la_neuron.cli.commands.{name}")
            module.add_arguments(subparser)
            subparser.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else list(argv)
    if isinstance(sys.stdout, io.TextIOWrapper) and (sys.stdout.errors == "strict" or sys.stdout.encoding == "ascii"):
        sys.stdout.reconfigure(errors="backslashreplace")  # a label may be in any script, and a terminal may not
    arguments = build_parser(argv[:1]).parse_args(argv)
    with warnings.catch_warnings(), using_profile(*map(vars(arguments).get, ("profile", "aws_region"))):
        warnings.simplefilter("default", LaNeuronWarning)
        warnings.showwarning = _show_warning
        try:
            return arguments.run(arguments) or 0
        except BrokenPipeError:  # the reader, such as `head`, has had enough
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 1
        except (LaNeuronError, OSError) as error:
            print(f"error: {error}", file=sys.stderr)
            return 1
        except KeyboardInterrupt:
            print("interrupted", file=sys.stderr)
            return INTERRUPTED


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"warning: {message}", file=sys.stderr)
