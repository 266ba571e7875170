"""The one thread that talks to the device, its loop of schedule, run and record, and the way to give it work."""

import atexit
import hashlib
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

import numpy as np

from la_neuron.backends.base import Backend
from la_neuron.decoding.sequence import Sequence, Step
from la_neuron.engine.encoder_cache import EncoderCache
from la_neuron.engine.kv_cache import KVCacheManager
from la_neuron.engine.lookahead import Lookahead
from la_neuron.engine.model_runner import Logits, ModelRunner, PassFailure, PassOutput
from la_neuron.engine.scheduler import Batch, DecodeBatch, EngineRequest, PrefillBatch, Scheduler, VisionBatch
from la_neuron.errors import DeviceError, LaNeuronError, RequestCancelledError, SettingsError
from la_neuron.graphs import DTYPE_BYTES, PHASES, Graph
from la_neuron.inputs.picture import ModelImage
from la_neuron.inputs.prompts import Prompt
from la_neuron.settings import DecodeSettings, EngineOptions
from la_neuron.stats import Stats

IDLE_SECONDS = 1.0  # then the thread ends, so that a detector that nobody holds can be freed
THREAD_NAME = "la-neuron-engine"

TRACE = logging.getLogger("la_neuron.trace")  # every pass, which `--trace` turns on
if TRACE.level == logging.NOTSET:
    TRACE.setLevel(logging.WARNING)  # an application that logs at INFO has not asked for every pass

T = TypeVar("T")

_log = logging.getLogger("la_neuron")
_awake: set["Engine"] = set()


class Engine:
    """Its public methods may be called from any thread. They post to the engine's own, which alone has the state."""

    def __init__(self, backend: Backend, options: EngineOptions) -> None:
        plan = backend.plan
        self.backend, self.source = backend, backend.source
        self.slots = options.slots or plan.profile.slots
        if self.slots > plan.profile.slots:
            raise SettingsError(
                f"slots = {self.slots}, but this artifact was compiled with {plan.profile.slots}. Ask for fewer, or "
                "compile with a bucket profile that has more slots"
            )
        self.failure: LaNeuronError | None = None  # once set, no more work is taken
        self._kv_cache = KVCacheManager(self.slots, plan.window_batches, plan.slot_copy)
        self._encoder_cache = EncoderCache(options.feature_cache_bytes)
        lookahead = Lookahead(plan, backend.pass_cost, options.draft_rows)
        self._scheduler = Scheduler(plan, self._kv_cache, self._encoder_cache, lookahead, options.prompt_budget)
        self._runner = ModelRunner(backend)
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
        vocabulary, length = self._runner.vocabulary, self.backend.plan.cache.length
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
                batch, started = VisionBatch(image, []), time.monotonic()
                output = self._runner.run(batch)
                if isinstance(output, PassFailure):
                    raise output.error
                self._record(batch, output, started)
            return self._encoder_cache.pin(image)

        return self._between_passes(pin)

    def clear_caches(self) -> None:
        self._between_passes(self._kv_cache.forget_free)
        self._between_passes(self._encoder_cache.clear)

    def close(self) -> None:
        with self._changed:
            self.failure = self.failure or RequestCancelledError("the detector has been closed")
            thread = self._thread
            self._changed.notify()
        if thread and thread is not threading.current_thread():
            thread.join()

    def _step(self) -> None:
        now = time.monotonic()
        for request in self._scheduler.overdue(now):
            request.sequence.stop_reason = "deadline"
            self._finish(request)
        if batch := self._scheduler.schedule(now):
            self._record(batch, self._runner.run(batch, self._scheduler.next_image()), now)

    def _record(self, batch: Batch, output: PassOutput | PassFailure, started: float) -> None:
        """All that a pass changes: caches, sequences, statistics, and which requests have ended."""
        if isinstance(output, PassFailure):
            self._record_failure(batch, output)
            return
        accounts = [self._totals, *(request.sequence.stats for request in batch.requests)]
        if isinstance(batch, VisionBatch):
            self._record_features(batch.image, output, accounts)
            errors = {}
        else:
            errors = self._record_tokens(batch, output)
        on_host = time.monotonic() - started - sum(seconds for _, seconds in output.seconds)
        for stats in accounts:
            stats.add_time("host", on_host)
            for graph, seconds in output.seconds:
                stats.add_pass(graph.name, PHASES[graph.family], seconds)
        for request in output.logits:
            if request in errors or request.sequence.stop_reason:
                self._finish(request, errors.get(request))
            elif request.streams:
                request.on_update(request)

    def _record_features(self, image: ModelImage, output: PassOutput, accounts: list[Stats]) -> None:
        assert output.features is not None
        self._encoder_cache.put(image, output.features)
        TRACE.info("%s: %d×%d patches", output.graph.name, *image.grid)
        for stats in accounts:
            stats.patches_used += image.patches
            stats.patches_padded += output.graph.rows

    def _record_tokens(self, batch: PrefillBatch | DecodeBatch, output: PassOutput) -> dict[EngineRequest, Exception]:
        """Advances each sequence, and returns the errors of those for which the host's own work failed."""
        errors, graph, dtype = {}, output.graph, self.backend.dtype
        for request, step in batch.steps.items():
            if request.copy_from is not None:
                copy = output.seconds[0][0].name
                TRACE.info(
                    "%s: request %d, slot %s from slot %s", copy, request.number, request.slot, request.copy_from
                )
            sequence, known = request.sequence, len(request.sequence.tokens)
            try:
                sequence.advance(step, output.logits[request].row)
            except DeviceError:
                raise
            except Exception as error:
                errors[request] = error
            _count(sequence.stats, graph, 1, [step], [output.logits[request].logits], dtype)
            if TRACE.isEnabledFor(logging.INFO):
                self._trace(graph, request, step, sequence.tokens[known:])
        entries = list({each.logits for each in output.logits.values()})
        _count(self._totals, graph, graph.batch, list(batch.steps.values()), entries, dtype)
        self._scheduler.update(batch)
        return errors

    def _record_failure(self, batch: Batch, failure: PassFailure) -> None:
        if not isinstance(batch, VisionBatch):  # a NaN spreads even from masked entries of the KV cache
            self.backend.clear_cache()
            self._scheduler.preempt_all([] if failure.culprits else batch.requests, time.monotonic())
        for request in failure.culprits:
            self._finish(request, failure.error)

    def _trace(self, graph: Graph, request: EngineRequest, step: Step, committed: list[int]) -> None:
        positions = f"{step.start}-{step.end - 1}{' + window' * len(step.windows)}"
        where = f"{graph.name}: request {request.number}, slot {request.slot}, positions {positions}"
        TRACE.info("%s -> %r %s", where, self.source.tokenizer.decode(committed), committed)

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
            self._busy_since = time.monotonic()
            try:
                while self._inbox:
                    self._inbox.popleft()()
                if not self.failure:
                    self._step()
            except BaseException as cause:  # whatever happened, no caller may be left waiting
                self._fail(cause)
            if self.failure:
                self._finish_all(self.failure)
            self._busy_since = None

    def _await_work(self) -> bool:
        with self._changed:
            if not (self._inbox or self._scheduler.has_work or self.failure):
                self._changed.wait(IDLE_SECONDS)
            if self._inbox or self._scheduler.has_work:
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


def _count(stats: Stats, graph: Graph, batch: int, steps: list[Step], logits: list[Logits], dtype: str) -> None:
    """What a decoder pass needed and what it computed, for these steps in `batch` of the graph's batch rows."""
    stats.forward_passes += 1
    stats.rows_padded += batch * graph.rows
    stats.cache_padded += batch * graph.length
    stats.bytes_fetched += 0 if logits[0].summary is None else batch * logits[0].summary.nbytes
    stats.rows_used += sum(step.rows for step in steps)
    stats.cache_used += sum(step.start for step in steps[: len(logits)])  # prompts in one entry share their prefix
    for each in logits:
        if each.fetched is not None:
            stats.full_logit_fetches += 1
            stats.bytes_fetched += each.fetched.size * DTYPE_BYTES[dtype]


@atexit.register
def _close_all() -> None:
    """Python aborts if it exits while a thread is inside torch."""
    for engine in list(_awake):
        engine.close()
    for thread in threading.enumerate():
        if thread.name == THREAD_NAME:  # one that has just gone idle may still be freeing its model
            thread.join()
