"""Threads for work that waits on a network or a disk."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, wait
from contextlib import closing
from functools import partial
from itertools import islice
from typing import TypeVar

Value = TypeVar("Value")


class DaemonPool:
    """Runs jobs in order, on at most `limit` threads. It holds none while it is idle, so it needs no closing.

    Python waits at exit for a `ThreadPoolExecutor`, so Ctrl-C would hang until every server had answered.
    """

    def __init__(self, limit: int, name: str) -> None:
        self.limit = limit  # it may be changed at any time
        self._name = name
        self._waiting: deque[Callable[[], None]] = deque()
        self._threads = 0
        self._lock = threading.Lock()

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
            for _ in range(min(len(self._waiting), self.limit - self._threads)):
                threading.Thread(target=self._work, name=self._name, daemon=True).start()
                self._threads += 1
        return future

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._waiting or self._threads > self.limit:
                    self._threads -= 1
                    return
                run = self._waiting.popleft()
            run()


def chain_ahead(generators: Iterable[Generator[Value, None, None]], ahead: int) -> Generator[Value, None, None]:
    """As `itertools.chain`, while threads take the first item of the next `ahead`. An error keeps its place."""
    generators, pool = iter(generators), DaemonPool(ahead, "la-neuron-reader")
    line: deque[tuple[Generator[Value, None, None], Future[list[Value]]]] = deque()
    try:
        while True:
            for each in islice(generators, ahead - len(line)):
                line.append((each, pool.submit(partial(list, islice(each, 1)))))
            if not line:
                return
            first = line[0][1].result()
            with closing(line.popleft()[0]) as current:
                while first:
                    yield first.pop()
                yield from current
    finally:
        wait([future for _, future in line if not future.cancel()])  # a generator cannot be closed while it runs
        for each, _ in line:
            each.close()
