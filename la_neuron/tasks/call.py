"""One call in flight. It carries its inquiry's rounds to the engine and back without ever blocking a thread."""

import asyncio
import threading
import time
import warnings
from collections.abc import Callable
from concurrent.futures import Executor, Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, replace

from la_neuron.checkpoint.config import Markup
from la_neuron.decoding.sequence import Sequence
from la_neuron.demo import is_demo_model, unknown_label_notice
from la_neuron.engine.engine import Engine
from la_neuron.engine.job import Job
from la_neuron.errors import LaNeuronWarning, RequestCancelledError
from la_neuron.inputs.picture import Picture
from la_neuron.inputs.prompts import PromptBuilder
from la_neuron.results.detection import Detection
from la_neuron.results.result import Result
from la_neuron.tasks.asking import AnswerReader, Ask, Reply
from la_neuron.tasks.inquiry import inquire
from la_neuron.tasks.question import Question
from la_neuron.tasks.settings import Settings


@dataclass(frozen=True)
class Services:
    """What the calls of one detector share."""

    engine: Engine
    prompts: PromptBuilder
    pool: Executor  # decodes images and reads answers, off the engine's thread


@dataclass(frozen=True)
class Request:
    picture: Picture
    question: Question
    settings: Settings


def announced(result: Result) -> Result:
    """Raises a result's notices as warnings. Call it on the caller's own thread."""
    for notice in result.notices:
        warnings.warn(notice, LaNeuronWarning, stacklevel=4)
    return result


class Call:
    """What `NeuronDetector.submit` returns. Wait for its `result()`, `await` it, or `cancel()` it."""

    def __init__(
        self, services: Services, request: Request, on_detection: Callable[[Detection], None] | None = None
    ) -> None:
        self.future: Future[Result] = Future()
        self.future.set_running_or_notify_cancel()  # only `cancel` below frees the slots, so the future's own is off
        self._services = services
        self._settings = request.settings
        self._labels = [label.phrase for label in request.question.labels]
        self._on_detection = on_detection
        self._deadline = None if request.settings.deadline is None else time.monotonic() + request.settings.deadline
        self._inquiry = inquire(request.picture, request.question, request.settings)
        self._lock = threading.Lock()
        self._round: list[tuple[Ask, Job]] = []
        self._unfinished = 0
        self._preparing_seconds = 0.0

    def result(self, timeout: float | None = None) -> Result:
        try:
            return announced(self.future.result(timeout))
        except KeyboardInterrupt:
            self.cancel()
            raise

    def __await__(self):  # type: ignore[no-untyped-def]
        try:
            return announced((yield from asyncio.wrap_future(self.future).__await__()))
        finally:
            self.cancel()

    def done(self) -> bool:
        return self.future.done()

    def cancel(self) -> bool:
        """Frees its slots. False if it had already ended."""
        return self._fail(RequestCancelledError("the request was cancelled"))

    def start(self) -> None:
        try:
            self._services.pool.submit(lambda: self._services.engine.submit(self.next_round()))
        except RuntimeError:  # the pool has shut down
            self._fail(RequestCancelledError("the detector has been closed"))

    def next_round(self) -> list[Job]:
        """Reads the last round's answers, and returns the next one's jobs for the engine. None are left at the end."""
        started = time.perf_counter()
        try:
            if self.done():
                return []
            asks = (
                self._inquiry.send([self._reply(*each) for each in self._round]) if self._round else next(self._inquiry)
            )
            jobs = [self._job(ask) for ask in asks]
        except StopIteration as end:
            self._finish(end.value)
            return []
        except Exception as error:
            self._fail(error)
            return []
        self._preparing_seconds += time.perf_counter() - started
        with self._lock:
            if self.done():
                return []
            self._round, self._unfinished = list(zip(asks, jobs, strict=True)), len(jobs)
        for job in jobs:
            job.done.add_done_callback(self._job_done)
        return jobs

    def _job(self, ask: Ask) -> Job:
        official = not self._settings.guards  # the official tokens need the official pixels
        prompt = self._services.prompts.build(ask.view.picture, ask.question.wording(ask.classes), exact=official)
        job = Job(prompt, self._services.engine.new_sequence(prompt, self._settings), id(self), self._deadline)
        if report := self._on_detection:
            reader = self._reader(ask)

            def on_progress(sequence: Sequence) -> None:
                for detection in reader.read_on(sequence.answer):
                    report(detection)

            job.on_progress = on_progress
        return job

    def _reader(self, ask: Ask) -> AnswerReader:
        source = self._services.engine.backend.source
        return AnswerReader(ask, source.tokenizer, Markup(source.config))

    def _reply(self, ask: Ask, job: Job) -> Reply:
        sequence, image = job.sequence, job.prompt.images[0][1]
        assert sequence.stop_reason
        shrunk_to = (image.pixels.shape[1], image.pixels.shape[0]) if image.shrunk else None
        return self._reader(ask).reply(sequence.answer, sequence.stop_reason, shrunk_to, sequence.stats)

    def _job_done(self, done: Future[Sequence]) -> None:
        if error := done.exception():
            self._fail(error)
            return
        with self._lock:
            self._unfinished -= 1
            last = self._unfinished == 0
        if last:
            self.start()

    def _finish(self, result: Result) -> None:
        result.stats.add_time("prepare", self._preparing_seconds)
        notice = unknown_label_notice(self._labels)
        if notice and is_demo_model(self._services.engine.backend.source.config):
            result = replace(result, notices=[notice, *result.notices])
        with self._lock:
            self._round = []
        with suppress(InvalidStateError):
            self.future.set_result(result)

    def _fail(self, error: BaseException) -> bool:
        try:
            self.future.set_exception(error)
        except InvalidStateError:
            return False
        with self._lock:
            jobs = [job for _, job in self._round]
        if jobs:
            self._services.engine.cancel(jobs)
        return True
