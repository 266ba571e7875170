"""The jobs that have no slot yet."""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator

from la_neuron.engine.job import Job


class WaitingJobs:
    """First come, first served, except that a caller with many jobs cannot keep the others waiting."""

    def __init__(self) -> None:
        self._by_caller: OrderedDict[object, OrderedDict[Job, None]] = OrderedDict()

    def __bool__(self) -> bool:
        return bool(self._by_caller)

    def __iter__(self) -> Iterator[Job]:
        return (job for jobs in self._by_caller.values() for job in jobs)

    def add(self, job: Job, first: bool = False) -> None:
        jobs = self._by_caller.setdefault(job.caller, OrderedDict())
        jobs[job] = None
        if first:
            jobs.move_to_end(job, last=False)
            self._by_caller.move_to_end(job.caller, last=False)

    def discard(self, job: Job) -> None:
        jobs = self._by_caller.get(job.caller)
        if jobs is not None:
            jobs.pop(job, None)
            if not jobs:
                del self._by_caller[job.caller]

    def next_up(self, running: Iterable[Job]) -> Job:
        """The oldest job of the caller that holds the fewest slots."""
        held = Counter(job.caller for job in running)
        caller = next((caller for caller in self._by_caller if caller not in held), None)
        if caller is None:
            caller = min(self._by_caller, key=held.__getitem__)
        return next(iter(self._by_caller[caller]))
