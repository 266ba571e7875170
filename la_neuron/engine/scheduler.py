"""Decides what the device does next. It runs on one thread, and holds no tensors."""

import heapq
import time
import weakref

from la_neuron.engine.job import Job
from la_neuron.engine.passes import NonFiniteLogitsError, PassRunner
from la_neuron.engine.slots import Slots
from la_neuron.engine.waiting import WaitingJobs
from la_neuron.errors import PassError


class Scheduler:
    def __init__(self, runner: PassRunner, slots: int, prompt_budget: int) -> None:
        self.slots = Slots(slots, runner.backend.plan.window_batches, runner.backend.plan.slot_copy)
        self._runner = runner
        self._prompt_budget = prompt_budget
        self._prompt_tokens_since_step = 0
        self._waiting = WaitingJobs()
        self._loading: Job | None = None  # one prompt at a time, so that the next can copy its prefix
        self._running: list[Job] = []
        self._deadlines: list[tuple[float, int, weakref.ref[Job]]] = []

    @property
    def has_work(self) -> bool:
        return bool(self._running or self._loading or self._waiting)

    def add(self, job: Job) -> None:
        self._waiting.add(job)
        if job.deadline is not None:
            heapq.heappush(self._deadlines, (job.deadline, job.number, weakref.ref(job)))

    def turn(self) -> None:
        """Runs at most one decoder pass, so that arrivals, cancellations and deadlines are seen between any two."""
        self._end_overdue()
        may_load = not self._running or self._prompt_tokens_since_step < self._prompt_budget
        while may_load and self._loading is None and self._waiting and self.slots.free:
            self._admit(self._waiting.next_up(self._running))
        if may_load and self._loading:
            self._load_piece(self._loading)
        elif self._running:
            self._step()

    def _admit(self, job: Job) -> None:
        self._waiting.discard(job)
        placement = self.slots.take(job.prompt, alone=not self._running and not self._waiting)
        job.slot, job.copy_from, job.sequence.cached = placement.slot, placement.copy_from, placement.reused
        job.sequence.stats.prefix_tokens_saved += placement.reused
        job.sequence.stats.add_time("queue", time.monotonic() - job.queued_at)
        if self._runner.needs_context(job):
            self._loading = job
        else:
            self._running.append(job)

    def _load_piece(self, job: Job) -> None:
        try:
            length = self._runner.context(job, self._prepare_next_image)
        except PassError as error:
            self._recover(error, [job])
            return
        self._prompt_tokens_since_step = self._prompt_tokens_since_step + length if self._running else 0
        if not self._runner.needs_context(job):
            self._loading = None
            self._running.append(job)
        self._after_pass(job)

    def _step(self) -> None:
        jobs = [job for job in self._running if job.suspect][:1] or list(self._running)
        self._prompt_tokens_since_step = 0
        try:
            self._runner.step(jobs, self._prepare_next_image)
        except PassError as error:
            self._recover(error, jobs)
            return
        for job in jobs:
            self._after_pass(job)

    def _prepare_next_image(self) -> None:
        if self._waiting:
            self._runner.features.prepare(self._waiting.next_up(self._running).prompt.images[0][1])

    def _after_pass(self, job: Job) -> None:
        assert job.slot is not None
        self.slots.record(job.slot, job.prompt, job.sequence.cached)
        if job.on_progress:
            job.on_progress(job.sequence)
        if job.sequence.stop_reason:
            self.finish(job)

    def _recover(self, error: PassError, jobs: list[Job]) -> None:
        """A NaN spreads even from masked entries, so the cache is zeroed and every other job computes its part anew."""
        culprits = error.jobs if isinstance(error, NonFiniteLogitsError) else jobs if len(jobs) == 1 else []
        for job in jobs:
            job.suspect = job.suspect or not culprits
        self._runner.backend.clear_cache()
        others = [job for job in self._placed() if job not in culprits]
        for job in reversed(others):
            self._unplace(job)
            job.queued_at = time.monotonic()
            self._waiting.add(job, first=True)
        for job in culprits:
            self._unplace(job)
        self.slots.forget_free()
        for job in culprits:
            self.finish(job, error)

    def _end_overdue(self) -> None:
        while self._deadlines and (self._deadlines[0][0] <= time.monotonic() or self._deadlines[0][2]() is None):
            job = heapq.heappop(self._deadlines)[2]()
            if job and not job.done.done():
                job.sequence.stop_reason = "deadline"
                self.finish(job)

    def finish(self, job: Job, error: Exception | None = None) -> None:
        if job.done.done():
            return
        self._waiting.discard(job)
        self._unplace(job)
        job.sequence.stats.answer_tokens = len(job.sequence.answer)
        self._runner.totals.add_request(job.sequence.stats)
        if error:
            job.done.set_exception(error)
        else:
            job.done.set_result(job.sequence)

    def forget_images(self) -> None:
        self.slots.forget_free()
        self._runner.features.forget_all()

    def fail_all(self, error: Exception) -> None:
        for job in [*self._placed(), *self._waiting]:
            self.finish(job, error)

    def _placed(self) -> list[Job]:
        return [*self._running, *([self._loading] if self._loading else [])]

    def _unplace(self, job: Job) -> None:
        if job.slot is None:
            return
        self.slots.release(job.slot)
        job.slot = None
        if job is self._loading:
            self._loading = None
        else:
            self._running.remove(job)
