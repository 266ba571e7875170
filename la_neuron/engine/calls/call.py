"""A call in flight: it feeds its pipeline's prompts to the engine a few at a time, and parses their answers."""

import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Executor, InvalidStateError
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from typing import NamedTuple

from la_neuron.core.base_call import BaseCall
from la_neuron.core.images.picture import Picture
from la_neuron.core.queries.tasks import TaskSpec, label_groups, repeated_labels
from la_neuron.core.results.boxes import Detection
from la_neuron.core.results.result import Result
from la_neuron.core.settings import Settings
from la_neuron.engine.calls.completions import AnswerReader, Completion, SubPrompt
from la_neuron.engine.calls.pipeline import run_task
from la_neuron.engine.checkpoint.demo import demo_notices
from la_neuron.engine.decoding.sequence import Committed
from la_neuron.engine.decoding.stops import Stops
from la_neuron.engine.loop.engine import Engine
from la_neuron.engine.loop.request import EngineRequest
from la_neuron.engine.prompts import PromptBuilder

PROMPTS_AHEAD_PER_SLOT = 2  # prepared at once by one call: enough that no slot waits for the host


class _Update(NamedTuple):
    request: EngineRequest
    new_tokens: list[Committed]
    ended: bool
    settled: list[Committed]  # see `Sequence.settled`; only for `on_text`


class Call(BaseCall):
    """A call of a `NeuronDetector`.

    It holds no thread. Each update from the engine gives it one short turn on the detector's pool, in which it parses
    what has come, and prepares as many prompts as have ended. So a call of any size sees its deadline at once.
    """

    def __init__(
        self,
        engine: Engine,
        prompt_builder: PromptBuilder,
        pool: Executor,
        picture: Picture,
        spec: TaskSpec,
        settings: Settings,
        on_detection: Callable[[Detection], object] | None = None,
    ) -> None:
        super().__init__()
        self.completions: list[Completion] = []  # one for each prompt, once the call is done
        self.on_text: Callable[[str], object] | None = None
        self.stops: Stops | None = None
        self._tokens_told = 0
        self._engine, self._prompt_builder, self._pool = engine, prompt_builder, pool
        self._spec, self._settings, self._on_detection = spec, settings, on_detection
        self._deadline = None if settings.deadline is None else time.monotonic() + settings.deadline
        self._turns, self._picture = self._run(picture), weakref.ref(picture)
        self._updates: deque[_Update] = deque()
        self._tokens_sent: dict[int, int] = {}  # by request; only the engine's thread touches it
        self._lock = threading.Lock()
        self._has_turn = False
        self._preparing_seconds = 0.0

    @property
    def held_picture(self) -> Picture | None:
        return self._picture()

    def start(self) -> "Call":
        self._wake()
        return self

    @staticmethod
    def start_together(calls: list["Call"], engine: Engine, pool: Executor) -> None:
        """None starts before each has prepared its first prompts, so they share their passes from the first."""
        if engine.failure:
            raise engine.failure
        engine.add([request for requests in pool.map(Call._advance, calls) for request in requests])

    def _on_update(self, request: EngineRequest) -> None:
        """On the engine's thread, which only hands over the new tokens."""
        answer, ended = request.sequence.answer, request.ended_at is not None
        sent = self._tokens_sent.pop(request.number, 0)
        if not ended:
            self._tokens_sent[request.number] = len(answer)
        self._updates.append(_Update(request, answer[sent:], ended, request.sequence.settled if self.on_text else []))
        self._wake()

    def _wake(self) -> None:
        with self._lock:
            if self._has_turn:
                return
            self._has_turn = True
        try:
            self._pool.submit(self._take_turn)
        except RuntimeError:  # the pool has shut down: on closing, or once Python's main thread has ended
            if self._engine.failure:
                self._fail(self._engine.failure)
            else:
                threading.Thread(target=self._take_turn).start()

    def _take_turn(self) -> None:
        requests = self._advance()
        with self._lock:  # so that a cancellation reaches the engine after these, never before
            if requests and not self.done():
                self._engine.add(requests)
            self._has_turn = False
        if self._updates:
            self._wake()

    def _advance(self) -> list[EngineRequest]:
        started, requests = time.perf_counter(), []
        try:
            if not self.done():
                requests = next(self._turns)
        except StopIteration as end:
            end.value.stats.add_time("prepare", self._preparing_seconds + time.perf_counter() - started)
            with suppress(InvalidStateError):
                self.future.set_result(end.value)
        except BaseException as error:  # a callback may raise anything, and its caller must not be left waiting
            self._fail(error)
        self._preparing_seconds += time.perf_counter() - started
        if self.done():  # a call that its caller keeps should not keep the image
            self._turns.close()
            self._updates.clear()
        return requests

    def _fail(self, error: BaseException) -> bool:
        if not super()._fail(error):
            return False
        with self._lock:
            self._engine.abort(self)
        return True

    def _run(self, picture: Picture) -> Generator[list[EngineRequest], None, Result]:
        """The whole call. Each `yield` ends a turn, and gives the engine the requests that it prepared."""
        spec, builder = self._spec, self._prompt_builder
        groups = label_groups(len(spec.labels), self._settings.labels_per_prompt)
        longest = max(builder.text_tokens(picture, spec.wording(labels)) for labels in groups)
        pipeline = run_task(picture, spec, self._settings, builder.unscaled_side(longest))
        prompts = next(pipeline)
        while True:
            completions = yield from self._complete(picture, prompts, longest)
            self.completions += completions
            try:
                prompts = pipeline.send(completions)
            except StopIteration as end:
                phrases, seen = [label.phrase for label in spec.labels], max(e.patches for e in self.completions)
                notices = demo_notices(self._engine.source.config, phrases, seen)
                return replace(end.value, notices=notices + end.value.notices)

    def _complete(
        self, picture: Picture, prompts: list[SubPrompt], text_tokens: int
    ) -> Generator[list[EngineRequest], None, list[Completion]]:
        """In order, a completion for each prompt. Those that the deadline leaves no time for are never prepared."""
        upcoming, completed = deque(enumerate(prompts)), {}
        in_flight: dict[EngineRequest, tuple[int, AnswerReader | None]] = {}
        crop = lru_cache(1)(picture.crop)  # a tile's label groups come one after another
        while True:
            for _ in range(len(self._updates)):
                request, new_tokens, ended, settled = self._updates.popleft()
                if request.error:
                    raise request.error
                index, reader = in_flight[request]
                if reader and self._on_detection is not None:
                    for detection in reader.read(new_tokens):
                        self._on_detection(detection)
                self._tell_text(settled)
                if ended:
                    completed[index] = self._reader(prompts[index]).completion(request)
                    del in_flight[request]
            prepared = []
            while upcoming and len(in_flight) < PROMPTS_AHEAD_PER_SLOT * self._engine.slots and self._has_time():
                index, prompt = upcoming.popleft()
                view = picture if prompt.size == picture.size else crop(prompt.region)
                prepared.append(self._request(view, prompt, text_tokens))
                in_flight[prepared[-1]] = index, self._reader(prompt) if prepared[-1].streams else None
            if not in_flight:
                return [completed.get(index) or Completion.not_run(each) for index, each in enumerate(prompts)]
            yield prepared

    def _tell_text(self, settled: list[Committed]) -> None:
        if self.on_text and (tokens := [each.token for each in settled[self._tokens_told :]]):
            text = self._engine.source.tokenizer.decode(tokens)
            if not text.endswith("\N{REPLACEMENT CHARACTER}"):  # the next token may complete that character
                self._tokens_told = len(settled)
                self.on_text(text)

    def _has_time(self) -> bool:
        return not self.done() and (self._deadline is None or time.monotonic() < self._deadline)

    def _request(self, view: Picture, sub_prompt: SubPrompt, text_tokens: int) -> EngineRequest:
        exact = not self._settings.guards  # the official tokens need the official pixels, so no reduced JPEG decoding
        wording = self._spec.wording(sub_prompt.labels)
        prompt = self._prompt_builder.build(view, wording, exact, text_tokens)
        sequence = self._engine.new_sequence(prompt, self._settings, repeated_labels(wording))
        if self.stops:
            sequence.find_stop = partial(self.stops.end_in, self._engine.source.tokenizer.decode)
        streams = self._on_detection is not None or self.on_text is not None
        return EngineRequest(prompt, sequence, self, self._on_update, streams, self._deadline)

    def _reader(self, prompt: SubPrompt) -> AnswerReader:
        return AnswerReader(prompt, self._spec, self._engine.source, self._settings.guards)
