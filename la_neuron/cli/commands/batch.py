"""`la-neuron batch`."""

import argparse
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing
from itertools import islice
from pathlib import Path
from typing import IO, Any

from la_neuron.cli.options import add_flags, add_lora_flag, given
from la_neuron.cli.tables import printable
from la_neuron.compat.generation import Generation, counters, generate, notice_unused, official_settings, open_model
from la_neuron.compat.requests import Row, read_rows
from la_neuron.core.errors import InputError, LaNeuronError
from la_neuron.core.progress import is_interactive, progress_bar
from la_neuron.core.settings import DecodeSettings
from la_neuron.core.storage.s3 import refuse_remote
from la_neuron.core.storage.text import json_line, json_object

UNUSED_FLAGS = {  # each with the variable that the official script takes its default from
    "attn": "LA_FLASH_ATTN",
    "vision_attn": "LA_FLASH_VISION_ATTN",
    "scheduler": "LA_FLASH_HYBRID_SCHEDULER",
    "group_size": "LA_FLASH_HYBRID_GROUP_SIZE",
}
OUTPUT_KEYS = {"image", "query", "raw_response", "stats"}  # the official script's too
LONGEST_LINE = 2**24  # bytes; another kind of file may be one huge line


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--requests",
        type=Path,
        metavar="FILE",
        help='a JSON Lines file, with the keys "image" and "query" in each line',
    )
    parser.add_argument("--image", action="append", default=[], help="one more image; may be repeated")
    parser.add_argument("--query", action="append", default=[], help="that image's categories, as person</c>car")
    parser.add_argument(
        "--model",
        default=os.environ.get("LA_FLASH_MODEL", "nvidia/LocateAnything-3B"),
        help="an artifact, a checkpoint's folder or a hub id (default $LA_FLASH_MODEL, or nvidia/LocateAnything-3B)",
    )
    parser.add_argument("--device", default="cuda", help="for a checkpoint: a torch device (default cuda, or else cpu)")
    add_lora_flag(parser)
    parser.add_argument(
        "--out",
        type=Path,
        metavar="FILE",
        help="the file to write; only an earlier batch's output is overwritten (default: standard output)",
    )
    parser.add_argument(
        "--batch-size",
        type=int,
        default=1,
        help="how many lines report one shared set of statistics; it does not change speed (default 1)",
    )
    sampling = parser.add_argument_group("sampling", "A negative --top-p or --top-k turns it off.")
    add_flags(sampling, DecodeSettings, "max_new_tokens", "temperature", "top_p", "top_k", "repetition_penalty", "seed")
    unused = parser.add_argument_group("flags of the official script that change nothing here")
    for name, variable in UNUSED_FLAGS.items():
        unused.add_argument(f"--{name.replace('_', '-')}", default=os.environ.get(variable))
    unused.add_argument("--strict-attn", action="store_true")


def run(arguments: argparse.Namespace) -> int:
    refuse_remote(arguments.requests, "--requests")
    refuse_remote(arguments.out, "--out")
    rows = _rows(arguments)
    if arguments.batch_size < 1:
        raise InputError(f"--batch-size should be at least 1, not {arguments.batch_size}")
    chosen = given(arguments, *DecodeSettings.model_fields)
    turned_off = {name: None for name in ("top_p", "top_k") if chosen.get(name, 0) < 0}  # as the official script has it
    settings = official_settings(chosen | turned_off)
    notice_unused(**{name: getattr(arguments, name) for name in (*UNUSED_FLAGS, "strict_attn")})
    if arguments.out:
        _refuse_overwriting(arguments.out, [arguments.requests, *(row.image for row in rows)])
    failed = 0
    with ExitStack() as stack:
        detector = stack.enter_context(open_model(arguments.model, arguments.device, None, arguments.lora))
        out = stack.enter_context(_opened(arguments.out)) if arguments.out else sys.stdout.buffer
        outcomes = stack.enter_context(closing(generate(detector, map(Row.request, rows), settings)))
        records = _records(zip(rows, outcomes, strict=True), arguments.batch_size)
        for record in progress_bar(records, "Detecting", bool(arguments.out) and is_interactive(), len(rows)):
            out.write(json_line(record))
            out.flush()
            if "error" in record:
                failed += 1
                print(f"error: {printable(record['error'])}", file=sys.stderr)
    if failed:
        print(f'{failed} of {len(rows)} requests failed. Their lines have an "error"', file=sys.stderr)
    return 1 if failed else 0


def _rows(arguments: argparse.Namespace) -> list[Row]:
    if len(arguments.image) != len(arguments.query):
        raise InputError(
            f"each --image needs its --query, but there are {len(arguments.image)} and {len(arguments.query)}"
        )
    rows = read_rows(arguments.requests) if arguments.requests else []
    rows += map(Row, arguments.image, arguments.query)
    if not rows:
        raise InputError("there are no requests. Give --requests FILE, or --image and --query")
    return rows


def _refuse_overwriting(out: Path, inputs: list[Any]) -> None:
    if not out.is_file():
        return
    if any(each and os.path.isfile(each) and out.samefile(each) for each in inputs):  # noqa: PTH113
        raise InputError(f"--out would overwrite the input {out}. Name another file")
    if not _is_batch_output(out):
        raise InputError(f"--out would overwrite {out}, which is not a batch's output. Name another file, or delete it")


def _is_batch_output(path: Path) -> bool:
    """By its first line, as a run that was stopped may leave half of its last line, or nothing."""
    with path.open("rb") as file:
        line = file.readline(LONGEST_LINE).decode(errors="replace")
    try:
        return not line or json_object(line, str(path)).keys() - {"error"} == OUTPUT_KEYS
    except InputError:
        return False


def _opened(out: Path) -> IO[bytes]:
    out.parent.mkdir(parents=True, exist_ok=True)
    return out.open("wb")


def _records(answered: Iterator[tuple[Row, Generation | LaNeuronError]], batch_size: int) -> Iterator[dict[str, Any]]:
    while batch := list(islice(answered, min(batch_size, sys.maxsize))):
        generations = [outcome for _, outcome in batch if isinstance(outcome, Generation)]
        stats = counters(generations) if generations else None
        for row, outcome in batch:
            answer = outcome.answer if isinstance(outcome, Generation) else None
            record = {"image": row.image, "query": row.query, "raw_response": answer, "stats": stats}
            yield record | ({"error": str(outcome)} if answer is None else {})
