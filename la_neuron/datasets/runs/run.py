"""A whole run over a data set: list the files, resume, detect, and write a line for each image, page or frame."""

import os
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from typing_extensions import Unpack

from la_neuron.core.errors import InputError, SettingsError
from la_neuron.core.keywords import PagingKeywords, SettingsKeywords
from la_neuron.core.progress import is_interactive, progress_bar
from la_neuron.core.settings import Paging, Settings
from la_neuron.core.signatures import takes
from la_neuron.core.storage.files import same_file
from la_neuron.core.storage.locations import Location, absolute
from la_neuron.core.storage.s3 import is_remote
from la_neuron.core.urls import without_secrets
from la_neuron.datasets.runs.drawings import draw_missing, prepare_folder, refuse_drawing_over
from la_neuron.datasets.runs.planning import mark_done, new_plan
from la_neuron.datasets.runs.resume import (
    ResumeIndex,
    drop_extended,
    drop_outdated,
    mark_ends,
    recorded_variant,
    resume,
)
from la_neuron.datasets.runs.runner import ALREADY_DONE, DetectorLike, as_runner, parse_run
from la_neuron.datasets.saved.index import temporary_database
from la_neuron.datasets.saved.result_file import STANDARD_OUTPUT, Line, Output, open_result_file
from la_neuron.datasets.saved.result_folder import is_result_folder, open_result_folder
from la_neuron.datasets.sources.listing import is_manifest, list_files
from la_neuron.datasets.sources.shards import Shard, name_hash


class DatasetKeywords(SettingsKeywords, PagingKeywords, total=False):
    pass


@dataclass
class Summary:
    files: int  # that the inputs stand for
    already_done: int  # files
    results: int = 0  # lines written by this run
    errors: int = 0
    detections: int = 0  # in those lines
    unmatched: int = 0  # of those detections
    added_classes: list[str] = field(default_factory=list)  # all that finished images were asked about
    out_of_range: int = 0  # files with none of the chosen pages or frames

    def add(self, line: Line) -> None:
        if line.origin.is_out_of_range:
            self.out_of_range += 1
        elif line.result is None:
            self.errors += 1
        else:
            self.results += 1
            self.detections += len(line.result)
            self.unmatched += line.result.unmatched


def check_limit(limit: object) -> None:
    if limit is not None and not (isinstance(limit, int) and 0 < limit < 2**63):
        raise SettingsError(f"limit should be a whole number of at least 1, not {limit!r}")


@takes(Settings, Paging)
def detect_dataset(
    detector: DetectorLike,
    inputs: Location | Iterable[Location],
    query: Any = None,
    *,
    out: Location | None,
    task: str = "detect",
    draw: Location | None = None,
    limit: int | None = None,
    shard: str | tuple[int, int] | None = None,
    progress: bool | None = None,
    on_line: Callable[[Line], None] | None = None,
    **settings: Unpack[DatasetKeywords],
) -> Summary:
    """Asks one question of every image, page and frame in `inputs`, and appends a line for each to `out`.

    `inputs` are files, folders, globs and manifests, local or s3://. What `out` already has is not done again, and
    if `query` adds classes, finished images are asked only about those. A bad file gets an error line. `settings` are
    those of any call, and those of `pages()`, such as `dpi`, `pages`, `start`, `end` and `fps`. A run that widens
    the range of pages or frames keeps what `out` has.

    `out` is a file, or if it ends in a slash, a folder of parts, which suits large jobs. `shard=(i, n)` does the i-th
    of n shares of the files, counting from 0, and `limit` only the first so many files.
    """
    spec = parse_run(task, query, settings, draw)
    share = Shard.parse(shard)
    check_limit(limit)
    runner = as_runner(detector)
    locations = [os.fspath(each) for each in ([inputs] if isinstance(inputs, str | os.PathLike) else inputs)]
    shown = is_interactive() if progress is None else progress
    with temporary_database() as database:
        index = ResumeIndex(database, share, limit)
        _list_inputs(index, locations)
        _refuse_overwriting(index, locations, out, spec.draw)
        with _open_output(out, share, is_shared=shard is not None) as output:
            variant = runner.variant(recorded_variant(output))
            run = spec.as_run(runner.weights(), variant) if output else None
            prepare_folder(spec.draw)
            can_resume = isinstance(output, Output)
            added = resume(output, index, run, shown) if run and can_resume else []
            plan = new_plan(index, run, locations) if run else None
            if can_resume:
                drop_outdated(output, index, spec.paging)
                if spec.draw:
                    draw_missing((line for _, line in output.saved_lines()), index.name_of, spec.draw)
            files, left = index.counts()
            summary = Summary(files, already_done=files - left, added_classes=added)
            if not left:
                if plan and can_resume:
                    mark_done(output, index, plan)
                return summary
            runner.start()
            lines = runner.lines(spec, index.pending(), left)
            with closing(lines), _file_bar(shown, left) as bar:
                for line in lines:
                    if line.origin.error == ALREADY_DONE:
                        index.add_end(line)
                        bar.update()
                        continue
                    if output and run:
                        output.append(run.stamped(line, plan, output.place if can_resume else None))
                    if added and line.result is not None:
                        index.add_extended(line)
                    summary.add(line)
                    bar.set_postfix_str(f"{summary.results} results, {summary.errors} errors", refresh=False)
                    bar.update(line.origin.ends_file)
                    if on_line:
                        on_line(line)
            if plan and can_resume:
                mark_ends(output, index, plan)
            if run and added:
                drop_extended(output, index, run)
    return summary


def _list_inputs(index: ResumeIndex, locations: list[str]) -> None:
    if not locations:
        raise InputError("no input was given. Name a file, a folder, a glob or a manifest")
    for location in locations:
        files = ((file, name_hash(file, location)) for file in list_files(location))
        keep_order = is_manifest(location)
        if not index.add_input(files, keep_order, is_sorted=keep_order or is_remote(location)):
            raise InputError(f"found no image, PDF or video in {without_secrets(location)}")
    index.keep_wanted()


def _open_output(out: Location | None, shard: Shard, is_shared: bool) -> AbstractContextManager[Any]:
    if out is None:
        return nullcontext()
    name = os.fspath(out)
    if name != STANDARD_OUTPUT and is_result_folder(name, is_shared):
        return open_result_folder(name, shard)
    return open_result_file(name)


def _refuse_overwriting(index: ResumeIndex, locations: list[str], out: Location | None, draw: Path | None) -> None:
    target = None if out is None else absolute(out)
    for paths in (map(absolute, locations), index.paths()):
        for path in paths:
            if target and same_file(target, path):
                raise InputError(f"{out} is one of the inputs. Choose another output file")
            if draw:
                refuse_drawing_over(path, draw)
    if target and any(path.startswith(f"{target.rstrip('/')}/") for path in index.paths()):
        raise InputError(f"{out} is a folder that holds the inputs. Give the results a folder of their own")


def _file_bar(shown: bool, total: int) -> Any:
    bar = progress_bar(None, "Detecting", shown, total)
    bar.miniters, bar.dynamic_miniters = 0, False  # or it would stand still through a long video
    return bar
