"""Runs files through one detector, and gives a line for each image, page or frame, in order."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from la_neuron.datasets.catalogue import Pending
from la_neuron.datasets.job import Job
from la_neuron.datasets.lines import Line, Origin, part_number
from la_neuron.datasets.naming import save_drawing
from la_neuron.datasets.storage import local_copy, sha256_of
from la_neuron.detector import NeuronDetector
from la_neuron.errors import ImageError, LaNeuronError, MissingPackageError, PromptError, RequestCancelledError
from la_neuron.inputs.pages import Paging, Part, open_parts
from la_neuron.inputs.picture import Picture
from la_neuron.tasks.question import read_question

PICTURES_PER_SLOT = 2  # each may be held decoded, and a phone photo takes 190 MB
FAULTS_OF_THE_RUN = (PromptError, RequestCancelledError)  # every other file would meet them too


@dataclass(frozen=True)
class _Work:
    name: str
    origin: dict[str, Any]
    picture: Picture | LaNeuronError


def detect_files(detector: NeuronDetector, job: Job, files: Iterable[Pending]) -> Generator[Line, None, None]:
    question = read_question(job.task, job.query)
    in_flight: deque[_Work] = deque()

    def requests() -> Iterator[Any]:
        for file in files:
            for work in _work_in(file, job.paging):
                in_flight.append(work)
                # `iterate` answers None with an error, which keeps an unreadable file's place in the line.
                yield (work.picture, question) if isinstance(work.picture, Picture) else None

    ahead = PICTURES_PER_SLOT * detector.engine.slots
    with closing(detector.iterate(requests(), job.task, return_errors=True, ahead=ahead, **job.settings)) as outcomes:
        for outcome in outcomes:
            work = in_flight.popleft()
            if isinstance(outcome, FAULTS_OF_THE_RUN):
                raise outcome
            if isinstance(outcome, LaNeuronError):
                error = outcome if isinstance(work.picture, Picture) else work.picture
                yield Line(Origin(**work.origin, error=str(error)), None)
                continue
            if job.draw:  # before the line, so that whatever has a line has its drawing
                save_drawing(outcome.draw(work.picture), job.draw, work.name, work.origin)
            yield Line(Origin(**work.origin), outcome)


def _work_in(pending: Pending, paging: Paging) -> Iterator[_Work]:
    origin = pending.file._asdict()
    try:
        with local_copy(pending.file.path) as copy:
            origin["sha256"] = sha256_of(copy)
            with open_parts(copy, paging, pending.file.image) as parts:
                for count, (part, is_last) in enumerate(_marking_last(parts), 1):
                    if part_number(part.place) not in pending.done:
                        total = {"parts": count} if is_last and part.place else {}
                        yield _Work(pending.name, origin | part.place | total, _picture(part, pending.file.image))
    except (ImageError, MissingPackageError) as error:
        yield _Work(pending.name, origin, error)


def _marking_last(parts: Iterator[Part]) -> Iterator[tuple[Part, bool]]:
    part = next(parts, None)
    while part:
        try:
            following = next(parts, None)
        except ImageError:  # a video that breaks off keeps the frames before the break
            yield part, False
            raise
        yield part, following is None
        part = following


def _picture(part: Part, name: str) -> Picture | LaNeuronError:
    try:
        return part.picture(name)
    except ImageError as error:
        return error
