"""A prompt in the engine, and the queue in which it waits for a slot."""

import itertools
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from la_neuron.engine.backends.base import Features
from la_neuron.engine.decoding.sequence import Sequence
from la_neuron.engine.prompts import Prompt

_numbers = itertools.count(1)


@dataclass(eq=False)
class EngineRequest:
    """One prompt on its way through the engine. Times are on the clock of `time.monotonic`."""

    prompt: Prompt
    sequence: Sequence
    owner: object  # its call. Slots are shared fairly between owners, however many requests each has
    on_update: Callable[["EngineRequest"], None]  # called on the engine's thread, when it ends
    streams: bool = False  # if so, `on_update` is also called after each pass
    deadline: float | None = None
    number: int = field(default_factory=_numbers.__next__)
    queued_at: float = field(default_factory=time.monotonic)
    started_at: float | None = None
    ended_at: float | None = None
    error: Exception | None = None
    slot: int | None = None
    features: dict[bytes, Features] = field(default_factory=dict)  # by image, held until its prefill, against eviction
    suspect: bool = False  # it shared a decoder pass that failed, so it runs alone from now on
    encodes_alone: bool = False  # the same, of a vision pass

    def stop_waiting(self, now: float) -> None:
        self.started_at = self.started_at or now
        self.sequence.stats.add_time("queue", now - self.queued_at)


class FairQueue:
    """First come, first served, except that an owner with many requests cannot keep the others waiting."""

    def __init__(self) -> None:
        self.held: Counter[object] = Counter()  # the slots of each owner
        self._by_owner: OrderedDict[object, OrderedDict[EngineRequest, None]] = OrderedDict()

    def __bool__(self) -> bool:
        return bool(self._by_owner)

    def __contains__(self, request: EngineRequest) -> bool:
        return request in self._by_owner.get(request.owner, ())

    def __iter__(self) -> Iterator[EngineRequest]:
        """In the order in which they would get slots: the oldest request of the owner that holds the fewest."""
        lines: list[tuple[int, Iterator[EngineRequest]]] = []
        for owner, requests in self._by_owner.items():
            lines.append((self.held.get(owner, 0), iter(requests)))
            if owner not in self.held:
                yield next(lines[-1][1])
        level = 0
        while lines:
            level = max(level + 1, min(held for held, _ in lines))
            for line in [line for line in lines if line[0] <= level]:
                if request := next(line[1], None):
                    yield request
                else:
                    lines.remove(line)

    def of(self, owner: object) -> Iterable[EngineRequest]:
        return itertools.chain(*self._by_owner.values()) if owner is None else self._by_owner.get(owner, ())

    def add(self, request: EngineRequest, first: bool = False) -> None:
        requests = self._by_owner.setdefault(request.owner, OrderedDict())
        requests[request] = None
        if first:
            requests.move_to_end(request, last=False)
            self._by_owner.move_to_end(request.owner, last=False)

    def discard(self, request: EngineRequest) -> None:
        if request in self:
            del self._by_owner[request.owner][request]
            if not self._by_owner[request.owner]:
                del self._by_owner[request.owner]

    def take(self, request: EngineRequest) -> None:
        """For a slot. Its owner goes to the back, or calls that keep adding prompts could hold every slot for ever."""
        self._by_owner.move_to_end(request.owner)
        self.discard(request)
        self.held[request.owner] += 1

    def release(self, request: EngineRequest) -> None:
        """It has given up its slot."""
        self.held[request.owner] -= 1
        if not self.held[request.owner]:
            del self.held[request.owner]
