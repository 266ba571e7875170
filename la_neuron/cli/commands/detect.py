"""`la-neuron detect`."""

import argparse
import sys
import warnings
from collections import Counter
from contextlib import ExitStack, closing, suppress
from itertools import islice
from typing import Any, TextIO

from tqdm.auto import tqdm

from la_neuron.cli.options import (
    add_flags,
    add_model_flags,
    add_query_flags,
    add_server_flags,
    add_settings_flags,
    dataset_runner,
    given,
    given_query,
    given_settings,
    open_client,
    open_detector,
    refuse_flags,
    refuse_server_flags,
)
from la_neuron.cli.tables import printable, result_table
from la_neuron.client.client import is_server
from la_neuron.core.errors import InputError, NoticeWarning, SettingsError
from la_neuron.core.live.sources import is_live, parse_source
from la_neuron.core.live.watching import Pace
from la_neuron.core.progress import is_interactive
from la_neuron.core.results.element import element_in
from la_neuron.core.results.result import Result
from la_neuron.core.settings import Paging
from la_neuron.core.validation import counted, listed, validated
from la_neuron.datasets.runs.recording import recorded
from la_neuron.datasets.runs.run import Summary, check_limit, detect_dataset
from la_neuron.datasets.runs.runner import parse_run
from la_neuron.datasets.saved.result_file import STANDARD_OUTPUT, Line

SOME_FILES_FAILED = 3
TABLES_BESIDE_A_FILE = 20
NOTICES_OF_A_KIND = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser)
    parser.add_argument(
        "images",
        metavar="IMAGE",
        nargs="+",
        help="an image, PDF, video, folder, glob, manifest or S3 Inventory, local or s3://; "
        "or one live source: an rtsp:// or http:// stream, or a camera's number",
    )
    add_query_flags(parser)
    group = parser.add_argument_group("input and output")
    group.add_argument(
        "--out",
        metavar="PATH",
        help="save results to a JSON Lines file or a FOLDER/, local or s3://, and resume what it has; - prints them",
    )
    group.add_argument(
        "--limit", type=int, metavar="N", help="process only the first N files, for a trial; or N frames of a stream"
    )
    group.add_argument(
        "--shard",
        metavar="I/N",
        help="process only shard I of N, counting from 0; all the shards may write to one FOLDER/",
    )
    group.add_argument("--draw", metavar="DIR", help="save a drawing of each result here")
    add_flags(group, Paging)
    group = parser.add_argument_group("several detectors, on Ray")
    group.add_argument(
        "--ray",
        nargs="?",
        const="",
        metavar="ADDRESS",
        help="spread the work with Ray, on this machine or on the cluster at ADDRESS (such as auto)",
    )
    group.add_argument(
        "--workers",
        type=int,
        help="how many detectors to run; implies --ray (default: as many as the NeuronCores or GPUs hold)",
    )
    add_server_flags(parser)
    add_settings_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    task, query = given_query(arguments)
    report = _Report(arguments.out, task)
    # The report gives each result's notices with its file's name.
    warnings.filterwarnings("ignore", category=NoticeWarning)
    if any(map(is_live, arguments.images)):
        report.finish(
            _watch(arguments, task, query, report), arguments.draw, "frame", "Stopped before the first result"
        )
        return 0
    with ExitStack() as stack:
        summary = detect_dataset(
            dataset_runner(arguments, stack),
            arguments.images,
            query,
            out=arguments.out,
            task=task,
            draw=arguments.draw,
            limit=arguments.limit,
            shard=arguments.shard,
            progress=is_interactive() or arguments.out is not None,
            on_line=report.show,
            **given_settings(arguments) | given(arguments, *Paging.model_fields),
        )
    report.finish(summary, arguments.draw, "image", "The wider range adds no page or frame")
    return SOME_FILES_FAILED if summary.errors else 0


def _watch(arguments: argparse.Namespace, task: str, query: Any, report: "_Report") -> Summary:
    source = parse_source(next(filter(is_live, arguments.images)))
    if len(arguments.images) > 1:
        raise InputError(f"{source.name} is a live source, which must be the only input. If it is a file, download it")
    for_files = ["shard", "ray", "workers", *(name for name in Paging.model_fields if name not in Pace.model_fields)]
    refuse_flags(arguments, [*for_files, "concurrency"], f"is for files, and {source.name} is a live source")
    if not is_server(arguments.model):
        refuse_server_flags(arguments)
    check_limit(arguments.limit)
    spec = parse_run(task, query, given_settings(arguments) | given(arguments, *Pace.model_fields), arguments.draw)
    pace = validated(Pace, spec.paging.model_dump(include={*Pace.model_fields}), SettingsError, "settings")
    opened = open_client if is_server(arguments.model) else open_detector
    summary = Summary(files=1, already_done=0)
    lines = recorded(lambda: opened(arguments), source, spec, pace, arguments.out)
    with suppress(KeyboardInterrupt), closing(lines):  # Ctrl-C is how a stream usually ends
        for line in islice(lines, arguments.limit):
            summary.add(line)
            report.show(line)
    return summary


class _Report:
    def __init__(self, out: str | None, task: str) -> None:
        self._out, self._task = out, task
        self._tables = 0
        self._notices: Counter[str] = Counter()

    def show(self, line: Line) -> None:
        if line.result is None:
            error, image = line.origin.error or "", line.origin.image
            kind = "warning" if line.origin.is_out_of_range else "error"
            self._aside(f"{kind}: {error if image.rpartition('/')[2] in error else f'{line.origin.title}: {error}'}")
            return
        for notice in line.result.notices:
            kind = " ".join(notice.split()[:5])
            self._notices[kind] += 1
            if self._notices[kind] <= NOTICES_OF_A_KIND:
                self._aside(f"warning: {line.origin.title}: {notice}")
        self._tables += 1
        if self._out is None or (self._out != STANDARD_OUTPUT and self._tables <= TABLES_BESIDE_A_FILE):
            title = line.origin.title + (_verdict(line.result) if self._task == "find_element" else "")
            _say(f"{printable(title)}\n{result_table(line.result)}\n", sys.stdout)

    def finish(self, summary: Summary, draw: str | None, unit: str, if_nothing: str) -> None:
        for kind, count in self._notices.items():
            if count > NOTICES_OF_A_KIND:
                self._aside(f"warning: {count:,} results in all have the notice '{kind} ...'")
        found = summary.detections - summary.unmatched
        parts = [f"{found:,} found in {counted(summary.results, unit)}"] if summary.results else []
        parts += [f"{summary.unmatched:,} unmatched and not counted"] if summary.unmatched else []
        parts += [f"{counted(summary.already_done, 'file')} already done"] if summary.already_done else []
        parts += [f"{summary.errors:,} failed"] if summary.errors else []
        parts += [f"{counted(summary.out_of_range, 'file')} with nothing in the range"] if summary.out_of_range else []
        parts += [] if summary.files else ["None of the files falls to this shard"]
        places = [f" Results: {self._out}"] if self._out not in (None, STANDARD_OUTPUT) else []
        places += [f" Drawings: {draw}"] if draw else []
        if self._out not in (None, STANDARD_OUTPUT) and self._tables > TABLES_BESIDE_A_FILE:
            self._aside(f"Only the first {TABLES_BESIDE_A_FILE} results are printed above.")
        if summary.added_classes:
            self._aside(f"Finished images were asked only about {listed(summary.added_classes)}.")
        self._aside(f"{', '.join(parts) or if_nothing}.{'.'.join(places)}")

    def _aside(self, text: str) -> None:
        _say(printable(text), sys.stderr)


def _verdict(result: Result) -> str:
    element = element_in(result)
    detail = f" at {element.point}" if element else element.reason and f", as {element.reason}"
    return f": {element.status}{detail}"


def _say(text: str, stream: TextIO) -> None:
    """On a terminal, above the bar. A log would get a copy of the bar with every line."""
    if is_interactive():
        tqdm.write(text, stream)
    else:
        print(text, file=stream, flush=True)
