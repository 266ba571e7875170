"""What a run asks of each file, and the `Runner` that turns files into lines."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

from la_neuron.client.client import Client, is_server
from la_neuron.core.base_call import Outcome, in_order, warn_notices
from la_neuron.core.errors import (
    ImageError,
    InputError,
    LaNeuronError,
    MissingPackageError,
    PromptError,
    RequestCancelledError,
    SettingsError,
)
from la_neuron.core.images.pages import EmptyRangeError, Page, open_pages
from la_neuron.core.images.picture import Picture
from la_neuron.core.protocol import ServerError
from la_neuron.core.queries.tasks import TASKS, TaskSpec, parse_query, parse_settings
from la_neuron.core.results.record import Variant
from la_neuron.core.settings import Paging
from la_neuron.core.storage.locations import Location, absolute, content_hash, etag_of, local_copy
from la_neuron.core.storage.s3 import is_remote
from la_neuron.core.threads import chain_ahead
from la_neuron.core.validation import validated
from la_neuron.datasets.runs.drawings import save_drawing
from la_neuron.datasets.runs.growth import Run, extended, lacking_from
from la_neuron.datasets.runs.resume import RENUMBERED, PendingFile
from la_neuron.datasets.runs.server_job import RETRY_SECONDS, Job
from la_neuron.datasets.saved.result_file import HASH_LETTERS, Line, Origin, RunIdentity, part_number, short_hash
from la_neuron.datasets.sources.listing import VIDEO_SUFFIXES
from la_neuron.engine.backends.registry import open_source, plan_variant
from la_neuron.engine.calls.call import Call
from la_neuron.engine.detector import NeuronDetector, resuming

SAME_TOKENS_EITHER_WAY = {"speculate"}

PICTURES_PER_SLOT = 2  # each may be held decoded, and a phone photo takes 190 MB
FILES_AHEAD, MOST_FILES_AHEAD = 8, 32
VIDEOS = tuple(VIDEO_SUFFIXES.split())
FAULTS_OF_THE_RUN = (PromptError, RequestCancelledError)  # every other file would meet them too
# The error of a line that is never saved. It says that a file ends at a page or frame which has its line.
ALREADY_DONE = "already done"


@dataclass(frozen=True)
class RunSpec:
    """It names no file that holds a part of the query, so it can be sent to another machine."""

    task: str
    query: Any  # parsed labels, text, example images, or None
    settings: dict[str, Any]
    paging: Paging
    draw: Path | None

    def as_run(self, weights: str, variant: Variant) -> Run:
        spec = self.query if isinstance(self.query, TaskSpec) else None
        if isinstance(self.query, list):
            query: Any = [(image.size, hashlib.sha256(image.tobytes()).hexdigest()) for image in self.query]
        else:
            query = spec.phrases if spec else self.query
        identity = RunIdentity(
            task=self.task,
            query=short_hash(query),
            weights=weights[:HASH_LETTERS],
            settings=parse_settings(self.task, self.settings).model_dump(
                mode="json", exclude_defaults=True, exclude=SAME_TOKENS_EITHER_WAY
            ),
            paging=self.paging,
        )
        return Run(identity, variant, spec)

    @cached_property
    def parsed(self) -> TaskSpec:
        return parse_query(self.task, self.query)

    def query_for(self, work: "_Work") -> TaskSpec:
        return self.parsed if work.earlier is None else lacking_from(work.earlier, self.parsed)


def parse_run(task: str, query: Any, settings: Mapping[str, Any], draw: Location | None = None) -> RunSpec:
    """Refuses everything that can be refused without a model. `settings` may hold those of `Paging`."""
    parsed = parse_query(task, query)
    paging = {name: value for name, value in settings.items() if name in Paging.model_fields}
    decoding = {name: value for name, value in settings.items() if name not in paging}
    parse_settings(task, decoding)
    if TASKS[task].query == "labels":
        query = parsed
    elif TASKS[task].query == "examples":
        query = [example.upright for example in parsed.examples]
    if draw is not None and is_remote(str(draw)):
        raise InputError(f"drawings are written to a local folder, not to {draw}")
    folder = None if draw is None else Path(absolute(draw))
    return RunSpec(task, query, decoding, validated(Paging, paging, SettingsError, "settings"), folder)


class Runner(ABC):
    """Where the model runs. It is started only once the inputs are checked, and only if there is work left."""

    @abstractmethod
    def weights(self) -> str:
        """Their fingerprint."""

    @abstractmethod
    def variant(self, recorded: Variant | None) -> Variant:
        """What the user has left open follows the run that is resumed, if it can."""

    @abstractmethod
    def start(self) -> None: ...

    @abstractmethod
    def lines(self, job: RunSpec, files: Iterable[PendingFile], count: int) -> Generator[Line, None, None]: ...


class LazyRunner(Runner):
    """Loads a model only when there is work for it. `options` are those of `NeuronDetector.open`."""

    def __init__(self, model: str, options: dict[str, Any]) -> None:
        self._model, self._options = model, options
        self._detector: NeuronDetector | None = None

    def weights(self) -> str:
        return open_source(self._model, self._options.get("lora")).fingerprint

    def variant(self, recorded: Variant | None) -> Variant:
        variant, self._options = plan_variant(self._model, self._options, recorded)
        return variant

    def start(self) -> None:
        self._detector = NeuronDetector.open(self._model, progress=True, **self._options)

    def lines(self, job: RunSpec, files: Iterable[PendingFile], count: int) -> Generator[Line, None, None]:
        assert self._detector
        return detect_files(self._detector, job, files)

    def close(self) -> None:
        if self._detector:
            self._detector.close()


class DetectorRunner(Runner):
    def __init__(self, detector: NeuronDetector) -> None:
        self._detector = detector

    def weights(self) -> str:
        return self._detector.engine.source.fingerprint

    def variant(self, recorded: Variant | None) -> Variant:
        self._detector = resuming(self._detector, recorded) if recorded else self._detector
        return self._detector.variant

    def start(self) -> None:
        """It is loaded already."""

    def lines(self, job: RunSpec, files: Iterable[PendingFile], count: int) -> Generator[Line, None, None]:
        return detect_files(self._detector, job, files)


class ServerRunner(Runner):
    """The files are read here, and each image, page or frame is a request of its own."""

    def __init__(self, client: Client) -> None:
        self._job = Job(client)

    def weights(self) -> str:
        return self._job.first_reply.model["fingerprint"]

    def variant(self, recorded: Variant | None) -> Variant:
        variant = self._job.first_reply.variant
        known = {name: value for name, value in variant.items() if name in Variant.model_fields}
        return validated(Variant, known, ServerError, "the server's model_variant")

    def start(self) -> None:
        self.weights()

    def lines(self, job: RunSpec, files: Iterable[PendingFile], count: int) -> Generator[Line, None, None]:
        readers = min(max(FILES_AHEAD, self._job.client.concurrency // 2), MOST_FILES_AHEAD)
        with closing(_read_ahead(files, job.paging, readers)) as works:
            pictures = ((work, work.picture) for work in works)
            yield from _lines(self._job.outcomes(pictures, job.query_for, job.settings), job)

    def close(self) -> None:
        self._job.client.close()


DetectorLike = NeuronDetector | Client | Runner | str


def as_runner(detector: DetectorLike) -> Runner:
    if isinstance(detector, Runner):
        return detector
    if isinstance(detector, Client):
        return ServerRunner(detector)
    if isinstance(detector, str) and is_server(detector):
        return ServerRunner(Client(detector, retry_seconds=RETRY_SECONDS))
    if not isinstance(detector, NeuronDetector):
        raise InputError(
            "the first argument should be a NeuronDetector, a RayPool, a Client, a URL or sagemaker://NAME, "
            f"not {repr(detector) if isinstance(detector, str) else type(detector).__name__:.80}"
        )
    return DetectorRunner(detector)


@dataclass(frozen=True)
class _Work:
    name: str
    origin: dict[str, Any]
    picture: Picture | LaNeuronError
    earlier: Line | None = None  # its answer for some of the classes


def detect_files(detector: NeuronDetector, spec: RunSpec, files: Iterable[PendingFile]) -> Generator[Line, None, None]:
    def submit(work: _Work) -> Call | LaNeuronError:
        if isinstance(work.picture, LaNeuronError):
            return work.picture
        return detector.submit(work.picture, spec.query_for(work), **spec.settings)

    with closing(_read_ahead(files, spec.paging, FILES_AHEAD)) as works:
        calls = ((work, submit(work)) for work in works)
        yield from _lines(in_order(calls, PICTURES_PER_SLOT * detector.engine.slots), spec)


def _lines(outcomes: Generator[tuple[_Work, Outcome], None, None], spec: RunSpec) -> Iterator[Line]:
    with closing(outcomes):
        for work, outcome in outcomes:
            if isinstance(outcome, FAULTS_OF_THE_RUN):
                raise outcome
            if isinstance(outcome, LaNeuronError):
                yield Line(Origin(**work.origin, error=str(outcome)), None)
                continue
            origin, result = Origin(**work.origin), warn_notices(outcome)
            line = extended(work.earlier, origin, result, spec.parsed) if work.earlier else Line(origin, result)
            if spec.draw and isinstance(work.picture, Picture):  # first, so that whatever has a line has its drawing
                save_drawing(line, work.picture, spec.draw, work.name)
            yield line


def _read_ahead(files: Iterable[PendingFile], paging: Paging, ahead: int) -> Generator[_Work, None, None]:
    """Files are downloaded and opened `ahead` at a time. A video may fill the disk, so it waits for its turn."""
    for is_video, some in groupby(files, lambda each: each.file.path.lower().endswith(VIDEOS)):
        if is_video:
            for each in some:
                yield from _work_in(each, paging)
        else:
            yield from chain_ahead((_work_in(each, paging) for each in some), ahead)


def _work_in(pending: PendingFile, paging: Paging) -> Generator[_Work, None, None]:
    # A manifest gives no ETag. It is asked first, so that an object replaced meanwhile is found changed on resuming.
    origin = pending.file._replace(etag=pending.file.etag or etag_of(pending.file.path))._asdict()
    try:
        with local_copy(pending.file.path) as copy:
            origin["sha256"] = sha256 = content_hash(copy)
            with open_pages(copy, paging, pending.file.image) as parts:
                for count, (part, is_last) in enumerate(_marking_last(_numbered_as_saved(parts, pending)), 1):
                    total = {"parts": count} if is_last and part.place else {}
                    if part_number(part.place) not in pending.done:
                        work = _Work(pending.name, origin | part.place | total, _picture(part, pending.file.image))
                        earlier = pending.earlier.get(part_number(part.place))
                        yield replace(work, earlier=earlier) if earlier and earlier.origin.sha256 == sha256 else work
                    elif total and not pending.has_end:
                        yield _Work(pending.name, origin | part.place | total, ImageError(ALREADY_DONE))
    except EmptyRangeError as error:
        yield _Work(pending.name, origin | {"parts": 0}, error)
    except (ImageError, MissingPackageError) as error:
        yield _Work(pending.name, origin, error)


def _numbered_as_saved(parts: Iterator[Page], pending: PendingFile) -> Iterator[Page]:
    """A late start also counts the frames that damage has lost, so it may have saved a frame under a higher number."""
    numbers = {seconds: number for number, seconds in pending.seconds.items()}
    for part in parts:
        number, seconds = part_number(part.place), part.place.get("seconds", 0)
        saved = pending.seconds.get(number)
        if numbers.get(seconds, number) > number if saved is None else saved != seconds:
            raise ImageError(f"{pending.file.image} does not match its saved lines at {seconds:g} s, {RENUMBERED}")
        yield part


def _marking_last(parts: Iterator[Page]) -> Iterator[tuple[Page, bool]]:
    part = next(parts, None)
    while part:
        try:
            following = next(parts, None)
        except ImageError:  # a video that breaks off keeps the frames before the break
            yield part, False
            raise
        yield part, following is None
        part = following


def _picture(part: Page, name: str) -> Picture | LaNeuronError:
    try:
        return part.picture(name)
    except ImageError as error:
        return error
