"""The one thread that owns every request, its loop of schedule, launch and record, and the way to give it work."""

import atexit
import hashlib
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np

from la_neuron.core.errors import (
    DeviceError,
    LaNeuronError,
    NumericalError,
    PromptError,
    RequestCancelledError,
    SettingsError,
)
from la_neuron.core.images.sizing import ModelImage
from la_neuron.core.settings import DecodeSettings, EngineOptions
from la_neuron.core.stats import Stats
from la_neuron.engine.backends.base import Backend, DecoderOutput, VisionOutput
from la_neuron.engine.checkpoint.config import STEP_ROWS
from la_neuron.engine.decoding.logits import Vocabulary
from la_neuron.engine.decoding.sampling import Sampler
from la_neuron.engine.decoding.sequence import Sequence
from la_neuron.engine.loop import accounts
from la_neuron.engine.loop.accounts import TRACE
from la_neuron.engine.loop.encoder_cache import EncoderCache
from la_neuron.engine.loop.kv_cache import KVCacheManager
from la_neuron.engine.loop.lookahead import Lookahead
from la_neuron.engine.loop.model_runner import THREAD_NAME as PASS_THREAD_NAME, ModelRunner, PassOutput
from la_neuron.engine.loop.request import EngineRequest
from la_neuron.engine.loop.scheduler import Batch, DecoderBatch, Scheduler, VisionBatch
from la_neuron.engine.prompts import Prompt

IDLE_SECONDS = 1.0  # then the thread ends, so that a detector that nobody holds can be freed
THREAD_NAME = "la-neuron-engine"
SHORTEST_ANSWER = 256  # tokens that a slot must have left. Only on a GPU can a prompt be built that leaves fewer
DAMAGED_WEIGHTS = "The weights may be damaged; `la-neuron verify` compares them with their checkpoint"

T = TypeVar("T")

_log = logging.getLogger("la_neuron")
_awake: set["Engine"] = set()


class _Pass(NamedTuple):
    batch: Batch
    output: Future[PassOutput]
    launch_seconds: float


class Engine:
    """Its public methods may be called from any thread. They post to the engine's own, which alone has the state."""

    def __init__(self, backend: Backend, options: EngineOptions) -> None:
        self.backend, self.source = backend, backend.source
        self.slots = options.slots or backend.profile.slots
        if self.slots > backend.profile.slots:
            raise SettingsError(
                f"slots = {self.slots}, but this artifact was compiled with {backend.profile.slots}. Ask for fewer, "
                "or compile with a bucket profile that has more slots"
            )
        self.failure: LaNeuronError | None = None  # once set, no more work is taken
        self._kv_cache = KVCacheManager(self.slots, backend.batch_widths, backend.copies_slots)
        self._encoder_cache = EncoderCache(options.feature_cache_bytes)
        lookahead = Lookahead(backend, options.draft_rows)
        self._scheduler = Scheduler(backend, self._kv_cache, self._encoder_cache, lookahead, options.prompt_budget)
        self._vocabulary = Vocabulary(self.source.config)
        self._runner = ModelRunner(backend, self._vocabulary)
        self._in_flight: deque[_Pass] = deque()
        self._totals = Stats()
        self._inbox: deque[Callable[[], None]] = deque()
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._busy_since: float | None = None

    @property
    def stats(self) -> Stats:
        return self._totals + Stats()

    @property
    def free_slots(self) -> int:
        return self._kv_cache.free

    @property
    def seconds_in_pass(self) -> float:
        since = self._busy_since
        return 0.0 if since is None else time.monotonic() - since

    def new_sequence(self, prompt: Prompt, settings: DecodeSettings, labels: Iterable[str] = ()) -> Sequence:
        """`labels` are those that the answer is expected to repeat."""
        identity = hashlib.sha256(prompt.identity.astype("<i8").data).digest()
        vocabulary, length = self._vocabulary, self.backend.profile.cache_length[-1]
        if len(prompt.token_ids) + STEP_ROWS + min(SHORTEST_ANSWER, self.backend.profile.answer_tokens) > length:
            raise PromptError(
                f"the prompt and its images take {len(prompt.token_ids):,} tokens, which leaves no room for an answer "
                f"in a slot of {length:,}. Load the model with fewer slots, which makes each longer"
            )
        return Sequence(
            prompt.token_ids, identity, settings, vocabulary, length, map(self.source.tokenizer.encode, labels)
        )

    def add(self, requests: list[EngineRequest]) -> None:
        """They arrive together, so they start in the same passes."""

        def arrive() -> None:
            for request in requests:
                self._scheduler.add(request)

        self._post(arrive)

    def abort(self, owner: object) -> None:
        self._post(partial(self._finish_all, RequestCancelledError("the request was cancelled"), owner))

    def encode(self, image: ModelImage) -> np.ndarray:
        """The image's features, which are then pinned to it."""

        def pin() -> np.ndarray:
            if image not in self._encoder_cache:
                self._launch(VisionBatch([image]), time.monotonic())
                if error := self._record(self._in_flight.popleft()):
                    raise error
            features = self.backend.read_features(self._encoder_cache.get(image))
            self._encoder_cache.pin(image, features)
            return features

        return self._between_passes(pin)

    def clear_caches(self) -> None:
        def clear() -> None:
            self._kv_cache.forget_free()
            self._encoder_cache.clear()

        self._between_passes(clear)

    def close(self) -> None:
        with self._changed:
            self.failure = self.failure or RequestCancelledError("the detector has been closed")
            thread = self._thread
            self._changed.notify()
        if thread and thread is not threading.current_thread():
            thread.join()
        self._encoder_cache.clear()

    def _step(self) -> None:
        """Launches a pass if the device has room for one, or else records the oldest if it has ended."""
        now = time.monotonic()
        for request in self._scheduler.overdue(now):
            request.sequence.stop_reason = "deadline"
            self._finish(request)
        if len(self._in_flight) < self.backend.passes_in_flight and (batch := self._scheduler.schedule(now)):
            self._launch(batch, now)
        elif self._in_flight:
            with self._changed:  # a request that arrives meanwhile may fill the device's queue
                self._changed.wait_for(lambda: self._inbox or self._in_flight[0].output.done())
        if self._in_flight and self._in_flight[0].output.done():
            self._record(self._in_flight.popleft())

    def _launch(self, batch: Batch, started: float) -> None:
        launched = self._runner.launch(batch)
        launched.add_done_callback(partial(_notify, self._changed))
        self._in_flight.append(_Pass(batch, launched, time.monotonic() - started))

    def _record(self, launched: _Pass) -> BaseException | None:
        """All that a pass changes: caches, sequences, statistics, and which requests have ended. Returns its error."""
        batch, error = launched.batch, launched.output.exception()
        self._busy_since = started = time.monotonic()
        if error is not None and (isinstance(error, DeviceError) or not isinstance(error, Exception)):
            raise error
        if error is not None:
            return self._record_failure(batch, error, batch.requests)
        output, sampler = launched.output.result()
        if output.non_finite:
            what = "image features" if isinstance(batch, VisionBatch) else "logits"
            error = NumericalError(
                f"{output.ran.graph.name} gave non-finite {what} (NaN or infinity). {DAMAGED_WEIGHTS}"
            )
            return self._record_failure(
                batch, error, [r for at, r in enumerate(batch.requests) if at in output.non_finite]
            )
        ran, errors = [output.ran], {}
        if isinstance(batch, VisionBatch):
            assert isinstance(output, VisionOutput)
            self._scheduler.record_features(batch, output.features, started)
            accounts.add_vision(self._totals, batch, output.ran.graph)
        else:
            assert isinstance(output, DecoderOutput) and sampler
            ran, errors = [*output.copies, output.ran], self._record_tokens(batch, output, sampler)
        waited = sum(seconds for _, seconds in ran) if self.backend.passes_in_flight == 1 else 0
        requests = [each for each in dict.fromkeys(batch.requests) if each.ended_at is None]
        on_host = launched.launch_seconds - waited + time.monotonic() - started
        accounts.add_times([self._totals, *(each.sequence.stats for each in requests)], ran, on_host)
        for request in requests if sampler else ():
            if request.sequence.stop_reason or request in errors:
                self._finish(request, errors.get(request))
            elif request.streams:
                request.on_update(request)
        return None

    def _record_tokens(
        self, batch: DecoderBatch, output: DecoderOutput, sampler: Sampler
    ) -> dict[EngineRequest, Exception]:
        """Advances each sequence, and returns the errors of those for which the host's own work failed."""
        errors, first = {}, 0
        known = [len(each.sequence.tokens) for each in batch.requests] if TRACE.isEnabledFor(logging.INFO) else None
        for request, entry in zip(batch.requests, batch.entries, strict=True):
            try:
                if request.ended_at is None:
                    request.sequence.advance(entry.step, sampler, first)
            except DeviceError:
                raise
            except Exception as error:
                errors[request] = error
            first += entry.step.logit_rows
        self._scheduler.record_steps(batch)
        accounts.add_decoder(self._totals, batch, output, sampler.logits, self.backend.dtype)
        if known:
            accounts.trace_decoder(batch, output, known, self.source.tokenizer)
        return errors

    def _record_failure(self, batch: Batch, error: Exception, suspects: list[EngineRequest]) -> Exception:
        """Among several suspects the fault may have spread from one, so each then runs alone."""
        if isinstance(batch, VisionBatch):
            self._scheduler.record_features(batch, [], time.monotonic())
        else:  # a NaN spreads even from masked entries of the KV cache, and so to the passes behind this one
            wait([each.output for each in self._in_flight])
            self._in_flight = deque(each for each in self._in_flight if isinstance(each.batch, VisionBatch))
            self.backend.clear_cache()
            self._scheduler.preempt_all(time.monotonic())
        for request in suspects:
            if isinstance(batch, VisionBatch):
                request.encodes_alone = True
            else:
                request.suspect = True
        if len(set(suspects)) == 1 and suspects[0].ended_at is None:
            self._finish(suspects[0], error)
        return error

    def _finish(self, request: EngineRequest, error: Exception | None = None) -> None:
        self._scheduler.remove(request)
        request.error, request.ended_at = error, time.monotonic()
        request.sequence.stats.answer_tokens = len(request.sequence.answer)
        self._totals.add_request(request.sequence.stats)
        request.on_update(request)

    def _finish_all(self, error: Exception, owner: object = None) -> None:
        for request in self._scheduler.requests(owner):
            self._finish(request, error)

    def _between_passes(self, action: Callable[[], T]) -> T:
        done: Future[T] = Future()

        def run() -> None:
            try:
                while self._in_flight and not self.failure:
                    self._record(self._in_flight.popleft())
            except BaseException as cause:
                self._fail(cause)
            try:
                if self.failure:
                    raise self.failure
                done.set_result(action())
            except Exception as cause:
                done.set_exception(self._fail(cause) if isinstance(cause, DeviceError) else cause)

        self._post(run)
        return done.result()

    def _post(self, action: Callable[[], None]) -> None:
        with self._changed:
            self._inbox.append(action)
            self._changed.notify()
            if self._thread is None:
                _awake.add(self)
                self._thread = threading.Thread(target=self._work, name=THREAD_NAME, daemon=True)
                self._thread.start()

    def _work(self) -> None:
        while self._await_work():
            self._busy_since = self._busy_since or time.monotonic()
            try:
                while self._inbox:
                    self._inbox.popleft()()
                if not self.failure:
                    self._step()
            except BaseException as cause:  # whatever happened, no caller may be left waiting
                self._fail(cause)
            if self.failure:
                self._finish_all(self.failure)
                wait([each.output for each in self._in_flight])  # the back end may outlive this engine
                self._in_flight.clear()
            if not self._in_flight:
                self._busy_since = None

    def _await_work(self) -> bool:
        with self._changed:
            if not (self._inbox or self._in_flight or self._scheduler.has_work or self.failure):
                self._changed.wait(IDLE_SECONDS)
            if self._inbox or self._in_flight or self._scheduler.has_work:
                return True
            self._thread = None
            _awake.discard(self)
            return False

    def _fail(self, cause: BaseException) -> LaNeuronError:
        if self.failure is None:
            _log.debug("the engine has stopped", exc_info=cause)
            failure = DeviceError(f"the device failed, and the detector must be loaded again: {cause}")
            failure.__cause__ = cause
            self.failure = failure
        return self.failure


def _notify(changed: threading.Condition, _: object) -> None:
    with changed:
        changed.notify()


@atexit.register
def _close_all() -> None:
    """Python aborts if it exits while a thread is inside torch."""
    for engine in list(_awake):
        engine.close()
    for thread in threading.enumerate():
        if thread.name in (THREAD_NAME, PASS_THREAD_NAME):  # one that has just gone idle may still be freeing its model
            thread.join()
