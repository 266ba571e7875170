"""A whole run over a data set: list the files, resume, detect, and write a line for each image, page or frame."""

import os
from collections.abc import Callable, Iterable
from contextlib import closing, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from la_neuron.datasets.drawings import draw_missing, refuse_drawing_over
from la_neuron.datasets.result_file import Line, ResultFile, open_output
from la_neuron.datasets.resume import ResumeIndex, open_index, resume
from la_neuron.datasets.runner import Runner, as_runner, parse_run
from la_neuron.datasets.sources import is_manifest, list_files
from la_neuron.datasets.storage import Location, absolute
from la_neuron.detector import NeuronDetector
from la_neuron.errors import (
    InputError,
)
from la_neuron.files import failing_as, same_file
from la_neuron.progress import is_interactive, progress_bar


@dataclass
class Summary:
    files: int  # that the inputs stand for
    already_done: int  # files
    results: int = 0  # lines written by this run
    errors: int = 0
    detections: int = 0


def detect_dataset(
    detector: NeuronDetector | Runner,
    inputs: Location | Iterable[Location],
    query: Any = None,
    *,
    out: Location | None,
    task: str = "detect",
    draw: Location | None = None,
    progress: bool | None = None,
    on_line: Callable[[Line], None] | None = None,
    **settings: Any,
) -> Summary:
    """Asks one question of every image, page and frame in `inputs`, and appends a line for each to `out`.

    `inputs` are files, folders, globs and manifests, local or s3://. What `out` already has is not done again. A bad
    file gets an error line. `settings` are those of any call, with `dpi` for PDFs and `stride` for frames.
    """
    spec = parse_run(task, query, settings, draw)
    runner = as_runner(detector)
    locations = [os.fspath(each) for each in ([inputs] if isinstance(inputs, str | os.PathLike) else inputs)]
    shown = is_interactive() if progress is None else progress
    with open_index() as index:
        _list_inputs(index, locations)
        _refuse_overwriting(index, locations, out, spec.draw)
        with nullcontext() if out is None else open_output(os.fspath(out)) as output:
            run = spec.as_run(runner.weights(), runner.variant()) if output else None
            _prepare_folder(spec.draw)
            if run and isinstance(output, ResultFile):
                resume(output, index, run, shown)
                if spec.draw:
                    draw_missing((line for _, line in output.saved_lines()), index.name_of, spec.draw)
            files, left = index.counts()
            summary = Summary(files, already_done=files - left)
            if not left:
                return summary
            runner.start()
            lines = runner.lines(spec, index.pending(), left)
            with closing(lines), _file_bar(shown, left) as bar:
                for line in lines:
                    if output and run:
                        output.append(run.stamped(line))
                    _count(line, summary)
                    bar.set_postfix_str(f"{summary.results} results, {summary.errors} errors", refresh=False)
                    bar.update(line.origin.ends_file)
                    if on_line:
                        on_line(line)
    return summary


def _list_inputs(index: ResumeIndex, locations: list[str]) -> None:
    if not locations:
        raise InputError("no input was given. Name a file, a folder, a glob or a manifest")
    for location in locations:
        if not index.add_input(list_files(location), keep_order=is_manifest(location)):
            raise InputError(f"found no image, PDF or video in {location}")


def _refuse_overwriting(index: ResumeIndex, locations: list[str], out: Location | None, draw: Path | None) -> None:
    target = None if out is None else absolute(out)
    for paths in (map(absolute, locations), index.paths()):
        for path in paths:
            if target and same_file(target, path):
                raise InputError(f"{out} is one of the inputs. Choose another output file")
            if draw:
                refuse_drawing_over(path, draw)


def _prepare_folder(folder: Path | None) -> None:
    if folder:
        with failing_as(f"write drawings to {folder}"):
            folder.mkdir(parents=True, exist_ok=True)


def _file_bar(shown: bool, total: int) -> Any:
    bar = progress_bar(None, "Detecting", shown, total)
    bar.miniters, bar.dynamic_miniters = 0, False  # or it would stand still through a long video
    return bar


def _count(line: Line, summary: Summary) -> None:
    if line.result is None:
        summary.errors += 1
    else:
        summary.results += 1
        summary.detections += len(line.result)
