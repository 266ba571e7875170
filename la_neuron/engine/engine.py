"""The one thread that talks to the device, and the thread-safe way to give it work."""

import atexit
import hashlib
import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

import numpy as np

from la_neuron.backends.protocol import Backend
from la_neuron.decoding.sequence import Sequence
from la_neuron.decoding.settings import DecodeSettings
from la_neuron.engine.job import Job
from la_neuron.engine.passes import PassRunner
from la_neuron.engine.scheduler import Scheduler
from la_neuron.errors import DeviceError, LaNeuronError, PassError, RequestCancelledError
from la_neuron.inputs.picture import ModelImage
from la_neuron.inputs.prompts import Prompt
from la_neuron.records import Stats

IDLE_SECONDS = 1.0  # then the thread ends, so that a detector that nobody holds can be freed

T = TypeVar("T")

_log = logging.getLogger("la_neuron")
_awake: set["Engine"] = set()


class Engine:
    def __init__(self, backend: Backend, slots: int, prompt_budget: int, feature_cache_bytes: int) -> None:
        self.backend = backend
        self.slots = slots
        self.failure: LaNeuronError | None = None  # once set, no more work is taken
        self._runner = PassRunner(backend, feature_cache_bytes)
        self._scheduler = Scheduler(self._runner, slots, prompt_budget)
        self._inbox: deque[Callable[[], None]] = deque()
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._busy_since: float | None = None

    @property
    def stats(self) -> Stats:
        return self._runner.totals + Stats()

    @property
    def free_slots(self) -> int:
        return self._scheduler.slots.free

    @property
    def seconds_in_pass(self) -> float:
        since = self._busy_since
        return 0.0 if since is None else time.monotonic() - since

    def new_sequence(self, prompt: Prompt, settings: DecodeSettings) -> Sequence:
        identity = hashlib.sha256(prompt.identity.astype("<i8").data).digest()
        return Sequence(prompt.token_ids, identity, settings, self._runner.vocabulary, self.backend.plan.cache.length)

    def submit(self, jobs: list[Job]) -> None:
        """They arrive together, so they start in the same passes."""
        self._post(partial(self._add, jobs))

    def _add(self, jobs: list[Job]) -> None:
        for job in jobs:
            if self.failure:
                self._scheduler.finish(job, self.failure)
            elif not job.done.done():
                self._scheduler.add(job)

    def cancel(self, jobs: list[Job]) -> None:
        def drop() -> None:
            for job in jobs:
                self._scheduler.finish(job, RequestCancelledError("the request was cancelled"))

        self._post(drop)

    def encode(self, image: ModelImage) -> np.ndarray:
        return self._between_passes(lambda: self._runner.features.pin(image, [self._runner.totals]))

    def clear_caches(self) -> None:
        self._between_passes(self._scheduler.forget_images)

    def _between_passes(self, action: Callable[[], T]) -> T:
        done: Future[T] = Future()

        def run() -> None:
            try:
                if self.failure:
                    raise self.failure
                done.set_result(action())
            except Exception as cause:
                done.set_exception(cause if isinstance(cause, PassError) else self._fail(cause))

        self._post(run)
        return done.result()

    def close(self) -> None:
        with self._changed:
            self.failure = self.failure or RequestCancelledError("the detector has been closed")
            thread = self._thread
            self._changed.notify()
        if thread and thread is not threading.current_thread():
            thread.join()

    def _post(self, action: Callable[[], None]) -> None:
        with self._changed:
            self._inbox.append(action)
            self._changed.notify()
            if self._thread is None:
                _awake.add(self)
                self._thread = threading.Thread(target=self._work, name="la-neuron-engine", daemon=True)
                self._thread.start()

    def _work(self) -> None:
        while self._await_work():
            self._busy_since = time.monotonic()
            try:
                while self._inbox:
                    self._inbox.popleft()()
                if not self.failure:
                    self._scheduler.turn()
            except BaseException as cause:  # whatever happened, no caller may be left waiting
                self._fail(cause)
            if self.failure:
                self._scheduler.fail_all(self.failure)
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


@atexit.register
def _close_all() -> None:
    """Python aborts if it exits while a thread is inside torch."""
    for engine in list(_awake):
        engine.close()
