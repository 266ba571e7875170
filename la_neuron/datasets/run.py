"""A whole run: list the files, resume, detect, and write."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable
from contextlib import closing, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from la_neuron.datasets.catalogue import Catalogue, Pending, open_catalogue
from la_neuron.datasets.job import Job, read_job
from la_neuron.datasets.lines import Line
from la_neuron.datasets.listing import is_manifest, list_files
from la_neuron.datasets.naming import refuse_drawing_over
from la_neuron.datasets.result_file import ResultFile, open_output
from la_neuron.datasets.resuming import resume
from la_neuron.datasets.storage import Location, absolute, failing_as, same_file
from la_neuron.datasets.working import detect_files
from la_neuron.detector import NeuronDetector
from la_neuron.errors import InputError
from la_neuron.progress import is_interactive, progress_bar


@dataclass
class Summary:
    files: int  # that the inputs stand for
    already_done: int  # files
    results: int = 0  # lines written by this run
    errors: int = 0
    detections: int = 0


class Runner(ABC):
    """Where the model runs. It is started only once the inputs are checked, and only if there is work left."""

    @abstractmethod
    def weights(self) -> str:
        """Their fingerprint."""

    @abstractmethod
    def start(self) -> None: ...

    @abstractmethod
    def lines(self, job: Job, files: Iterable[Pending], count: int) -> Generator[Line, None, None]: ...


class LocalRunner(Runner):
    def __init__(self, weights: Callable[[], str], load: Callable[[], NeuronDetector]) -> None:
        self._weights, self._load = weights, load

    def weights(self) -> str:
        return self._weights()

    def start(self) -> None:
        self._detector = self._load()

    def lines(self, job: Job, files: Iterable[Pending], count: int) -> Generator[Line, None, None]:
        return detect_files(self._detector, job, files)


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
    file gets an error line. `settings` are those of any call, with `dpi` for PDFs and `stride` for videos.
    """
    job = read_job(task, query, settings, draw)
    runner = _as_runner(detector)
    locations = [os.fspath(each) for each in ([inputs] if isinstance(inputs, str | os.PathLike) else inputs)]
    shown = is_interactive() if progress is None else progress
    with open_catalogue() as catalogue:
        _list_inputs(catalogue, locations)
        _refuse_overwriting(catalogue, locations, out, job.draw)
        with nullcontext() if out is None else open_output(os.fspath(out)) as output:
            identity = job.identity(runner.weights()) if output else None
            if identity and isinstance(output, ResultFile):
                resume(output, catalogue, identity, shown)
            files, left = catalogue.counts()
            summary = Summary(files, already_done=files - left)
            if not left:
                return summary
            _prepare_folder(job.draw)
            runner.start()
            lines = runner.lines(job, catalogue.pending(), left)
            with closing(lines), _file_bar(shown, left) as bar:
                for line in lines:
                    if output:
                        output.append(replace(line, origin=line.origin.model_copy(update={"run": identity})))
                    _count(line, summary)
                    bar.set_postfix_str(f"{summary.results} results, {summary.errors} errors", refresh=False)
                    bar.update(line.origin.ends_file)
                    if on_line:
                        on_line(line)
    return summary


def _as_runner(detector: NeuronDetector | Runner) -> Runner:
    if isinstance(detector, Runner):
        return detector
    if not isinstance(detector, NeuronDetector):
        raise InputError(f"the first argument should be a NeuronDetector or a RayPool, not {type(detector).__name__}")
    return LocalRunner(lambda: detector.engine.backend.source.fingerprint, lambda: detector)


def _list_inputs(catalogue: Catalogue, locations: list[str]) -> None:
    if not locations:
        raise InputError("no input was given. Name a file, a folder, a glob or a manifest")
    for location in locations:
        if not catalogue.add_input(list_files(location), keep_order=is_manifest(location)):
            raise InputError(f"found no image, PDF or video in {location}")


def _refuse_overwriting(catalogue: Catalogue, locations: list[str], out: Location | None, draw: Path | None) -> None:
    target = None if out is None else absolute(out)
    for paths in (map(absolute, locations), catalogue.paths()):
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
