"""Threads for work that waits on a network, a disk or a device, and a process for work that must leave no trace."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, wait
from contextlib import closing
from functools import partial
from itertools import islice
from typing import Any, TypeVar

from la_neuron.core.errors import DeviceError

Value = TypeVar("Value")


class DaemonPool:
    """Runs jobs in order, on at most `limit` threads. Each ends when it has been idle for `linger` seconds.

    Python waits at exit for a `ThreadPoolExecutor`, so Ctrl-C would hang until every server had answered.
    """

    def __init__(self, limit: int, name: str, linger: float = 0) -> None:
        self.limit = limit  # it may be changed at any time
        self._name, self._linger = name, linger
        self._waiting: deque[Callable[[], None]] = deque()
        self._threads = self._idle = 0
        self._lock = threading.Condition()

    def submit(self, job: Callable[[], Value]) -> Future[Value]:
        future: Future[Value] = Future()

        def run() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(job())
                except BaseException as error:
                    future.set_exception(error)

        with self._lock:
            self._waiting.append(run)
            self._lock.notify()
            for _ in range(min(len(self._waiting) - self._idle, self.limit - self._threads)):
                threading.Thread(target=self._work, name=self._name, daemon=True).start()
                self._threads += 1
        return future

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._waiting:
                    self._idle += 1
                    self._lock.wait(self._linger)
                    self._idle -= 1
                if not self._waiting or self._threads > self.limit:
                    self._threads -= 1
                    return
                run = self._waiting.popleft()
            run()
            del run  # or an idle thread would keep all that its last job held


def in_own_process(work: Callable[..., Value], *arguments: Any) -> Value:
    import multiprocessing
    from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor

    try:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            return process.submit(work, *arguments).result()
    except BrokenProcessPool:
        raise DeviceError("a helping process was killed, most likely for want of memory") from None


def lined_up(items: Iterable[Value], line: deque[Value], has_room: Callable[[], bool]) -> Iterator[Value]:
    """The first in `line`, which is topped up from `items` each time. The caller takes it out once it is settled."""
    items = iter(items)
    while True:
        while has_room() and (taken := _first(items)):
            line.append(taken.pop())
        if not line:
            return
        yield line[0]


def _first(items: Iterator[Value]) -> list[Value]:
    """Empty if there is none."""
    return list(islice(items, 1))


def chain_ahead(generators: Iterable[Generator[Value, None, None]], ahead: int) -> Generator[Value, None, None]:
    """As `itertools.chain`, while threads take the first item of the next `ahead`. An error keeps its place."""
    pool = DaemonPool(ahead, "la-neuron-reader")
    started = ((each, pool.submit(partial(_first, each))) for each in generators)
    line: deque[tuple[Generator[Value, None, None], Future[list[Value]]]] = deque()
    try:
        for _, reading in lined_up(started, line, lambda: len(line) < ahead):
            first = reading.result()
            with closing(line.popleft()[0]) as current:
                while first:
                    yield first.pop()
                yield from current
    finally:
        wait([future for _, future in line if not future.cancel()])  # a generator cannot be closed while it runs
        for each, _ in line:
            each.close()
