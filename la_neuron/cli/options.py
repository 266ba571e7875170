"""The flags that several commands share."""

import argparse
import logging
from typing import Any

from la_neuron.detector import NeuronDetector
from la_neuron.engine.trace import TRACE
from la_neuron.hardware import DEFAULT_TARGET, TARGETS
from la_neuron.inputs.resizing import written_size
from la_neuron.tasks.settings import Settings

SWITCH: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
SETTING_FLAGS: dict[str, dict[str, Any]] = {
    "generation_mode": {"metavar": "MODE", "help": "hybrid (the default), fast, or slow (the default for text)"},
    "temperature": {"type": float, "help": "0 takes the best token (default 0.7)"},
    "top_p": {"type": float, "help": "1 is off (default 0.9)"},
    "top_k": {"type": int, "help": "0 is off (the default)"},
    "repetition_penalty": {"type": float, "help": "1 is off (default 1.1)"},
    "max_new_tokens": {"type": int, "help": "default 2048"},
    "seed": {"type": int, "help": "default 0"},
    "guards": {**SWITCH, "help": "stop loops; --no-guards gives the official token stream"},
    "speculate": {**SWITCH, "help": "the same tokens in fewer passes (on by default)"},
    "accept_above": {"type": float, "help": "keep a guess unchecked from this probability up"},
    "alternatives": {"type": int, "help": "record each token's probability and this many rivals"},
    "deadline": {"type": float, "help": "seconds, after which the boxes so far are returned"},
    "labels_per_prompt": {"type": int, "help": "default 10"},
    "ask_again": {**SWITCH, "help": "ask again for labels that an answer never reached (on by default)"},
    "tile": {"type": int, "help": "also look at overlapping tiles of this many pixels a side"},
    "tile_overlap": {"type": float, "help": "share of a tile (default 0.25)"},
    "refine": {**SWITCH, "help": "for ground_gui and point: look again at full resolution"},
    "min_confidence": {"type": float, "help": "drop what scores less"},
    "dedupe_iou": {"type": float, "help": "drop a box that overlaps a better one of its label this much"},
    "drop_whole_image": {**SWITCH, "help": "drop boxes that cover the whole image"},
}


def add_settings_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("settings")
    for name, details in SETTING_FLAGS.items():
        aliases = ["--mode"] if name == "generation_mode" else []
        group.add_argument(f"--{name.replace('_', '-')}", *aliases, **details)


def given_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    return _given(arguments, *Settings.model_fields)


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="an artifact, a checkpoint's folder or a hub id")
    group = parser.add_argument_group("running the model")
    group.add_argument("--slots", type=int, help="requests at once, at most the profile's")
    group.add_argument("--cores", help="for a Neuron artifact: the NeuronCores to use, such as 2-3")
    group.add_argument("--device", help="for a checkpoint: a torch device (default cpu)")
    group.add_argument("--dtype", help="for a checkpoint: float32 or bfloat16")
    group.add_argument("--max-patches", type=int, help="for a checkpoint: scale images down to this many patches")
    group.add_argument("--trace", action="store_true", help="log each pass: graph, bucket, positions and tokens")


def model_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """The keywords of `NeuronDetector.open`."""
    return _given(arguments, "slots", "cores", "device", "dtype", "max_patches")


def start_trace(arguments: argparse.Namespace) -> None:
    if arguments.trace:
        TRACE.setLevel(logging.INFO)
        TRACE.handlers = [logging.StreamHandler()]


def open_detector(arguments: argparse.Namespace) -> NeuronDetector:
    start_trace(arguments)
    return NeuronDetector.open(arguments.model, progress=True, **model_options(arguments))


def add_build_flags(parser: argparse.ArgumentParser, default_target: str = DEFAULT_TARGET) -> None:
    parser.add_argument("--target", help=f"{', '.join(TARGETS)} (default: {default_target})")
    parser.add_argument("--buckets", help="a profile's name or path (default: follows the model)")
    parser.add_argument("--dtype", help="float32 or bfloat16 (default: float32 for cpu, bfloat16 for Neuron)")
    parser.add_argument("--tp", type=int, help="NeuronCores that share one copy of the model (default: one chip's)")
    parser.add_argument("--quantize", choices=["int8"], help="store the decoder's matrices as int8")
    parser.add_argument("--layers", type=int, help="keep this many layers of each tower, to find where numbers stray")
    parser.add_argument("--logit-summary", **SWITCH, help="shrink the logits on the device (on by default)")
    parser.add_argument("--slot-copy", **SWITCH, help="copy a shared prefix between KV cache slots (on by default)")


def given_build(arguments: argparse.Namespace) -> dict[str, Any]:
    return _given(arguments, "target", "buckets", "dtype", "tp", "quantize", "layers", "logit_summary", "slot_copy")


def add_compiler_flags(parser: argparse.ArgumentParser) -> None:
    off: dict[str, Any] = {"action": "store_false", "default": None}
    group = parser.add_argument_group("the Neuron compiler")
    group.add_argument("--compiler-args", help='more flags for neuronx-cc, as --compiler-args="-O1"')
    group.add_argument("--workers", type=int, help="compiler processes at once (default: what memory allows)")
    group.add_argument("--no-optimize-layouts", dest="optimize_layouts", **off, help="keep the weights' plain layout")
    group.add_argument("--no-check", dest="check", **off, help="skip the check of each graph's HLO")


def given_compiler_options(arguments: argparse.Namespace) -> dict[str, Any]:
    return _given(arguments, "compiler_args", "workers", "optimize_layouts", "check")


def _given(arguments: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(arguments, name, None)) is not None}


def image_size(text: str) -> tuple[int, int]:
    size = written_size(text)
    if size is None:
        raise argparse.ArgumentTypeError(f"a size is written like 640x480, not {text!r}")
    return size
