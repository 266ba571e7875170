"""Decides what the device does next. It runs nothing and is told the time, so it can be tested with no back end."""

import heapq
import itertools
import time
import weakref
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from la_neuron.checkpoint.config import WINDOW
from la_neuron.decoding.sequence import Sequence, Step
from la_neuron.engine.encoder_cache import EncoderCache
from la_neuron.engine.kv_cache import KVCacheManager
from la_neuron.inputs.picture import ModelImage
from la_neuron.inputs.prompts import Prompt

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
    copy_from: int | None = None  # the slot that holds its prefix, until its first prefill chunk has run
    features: dict[ModelImage, np.ndarray] = field(default_factory=dict)  # held through its prefill, against eviction
    suspect: bool = False  # it shared a pass that failed, so it runs alone from now on


@dataclass
class VisionBatch:
    image: ModelImage
    requests: list[EngineRequest]  # the one that waits for it, or none for `Engine.encode`


@dataclass
class DecodeBatch:
    """One decode step of each of these requests."""

    steps: dict[EngineRequest, Step]

    @property
    def requests(self) -> list[EngineRequest]:
        return list(self.steps)


@dataclass
class PrefillBatch:
    """The next chunk of one prompt. The last chunk also takes the first decode step."""

    request: EngineRequest
    step: Step
    features: list[tuple[int, np.ndarray]]  # of each image that the chunk touches, with the image's position
    copy_from: int | None

    @property
    def steps(self) -> dict[EngineRequest, Step]:
        return {self.request: self.step}

    @property
    def requests(self) -> list[EngineRequest]:
        return [self.request]


Batch = VisionBatch | PrefillBatch | DecodeBatch


class Scheduler:
    """A request waits for a slot, is prefilled, and then runs. Prefill comes first, up to `prefill_budget` tokens."""

    def __init__(
        self, kv_cache: KVCacheManager, encoder_cache: EncoderCache, chunk_rows: int, prefill_budget: int
    ) -> None:
        self._kv_cache = kv_cache
        self._encoder_cache = encoder_cache
        self._chunk_rows = chunk_rows
        self._prefill_budget = prefill_budget
        self._prefilled_since_decode = 0
        self._waiting = _FairQueue()
        self._prefilling: EngineRequest | None = None  # one at a time, so that the next can reuse its prefix
        self._running: list[EngineRequest] = []
        self._deadlines: list[tuple[float, int, weakref.ref[EngineRequest]]] = []

    @property
    def has_work(self) -> bool:
        return bool(self._running or self._prefilling or self._waiting)

    def requests(self, owner: object = None) -> list[EngineRequest]:
        """All that have not ended, or those of one owner."""
        return [*(each for each in self._placed() if owner in (None, each.owner)), *self._waiting.of(owner)]

    def add(self, request: EngineRequest) -> None:
        self._waiting.add(request)
        if request.deadline is not None:
            heapq.heappush(self._deadlines, (request.deadline, request.number, weakref.ref(request)))

    def remove(self, request: EngineRequest) -> None:
        self._waiting.discard(request)
        if request.slot is not None:
            self._kv_cache.release(request.slot)
            request.slot, request.features = None, {}
            if request is self._prefilling:
                self._prefilling = None
            else:
                self._running.remove(request)

    def overdue(self, now: float) -> Iterator[EngineRequest]:
        while self._deadlines and (self._deadlines[0][0] <= now or self._deadlines[0][2]() is None):
            request = heapq.heappop(self._deadlines)[2]()
            if request and (request.slot is not None or request in self._waiting):
                yield request

    def schedule(self, now: float) -> Batch | None:
        """One pass, so that arrivals, cancellations and deadlines are seen between any two."""
        may_prefill = not self._running or self._prefilled_since_decode < self._prefill_budget
        while may_prefill and self._prefilling is None and self._waiting and self._kv_cache.free:
            self._admit(self._waiting.next_up(self._running), now)
        if may_prefill and self._prefilling:
            return self._prefill(self._prefilling)
        requests = [each for each in self._running if each.suspect][:1] or self._running
        return DecodeBatch({each: each.sequence.next_step() for each in requests}) if requests else None

    def next_image(self) -> ModelImage | None:
        """The image that is likely to be encoded next, which the host can prepare during a pass."""
        image = self._waiting.next_up(self._running).prompt.images[0][1] if self._waiting else None
        return None if image is None or image in self._encoder_cache else image

    def update(self, batch: PrefillBatch | DecodeBatch) -> None:
        """After the batch has run, and its sequences have advanced."""
        for request in batch.requests:
            assert request.slot is not None
            self._kv_cache.record(request.slot, request.prompt, request.sequence.cached)
        if isinstance(batch, DecodeBatch):
            self._prefilled_since_decode = 0
            return
        self._prefilled_since_decode = self._prefilled_since_decode + len(batch.step.tokens) if self._running else 0
        batch.request.copy_from = None
        if not _needs_prefill(batch.request):
            self._prefilling, batch.request.features = None, {}
            self._running.append(batch.request)

    def preempt_all(self, suspects: Iterable[EngineRequest], now: float) -> None:
        """For when the KV cache is lost. Every placed request goes to the head of the queue, and keeps its tokens."""
        for request in suspects:
            request.suspect = True
        for request in reversed(self._placed()):
            self.remove(request)
            request.queued_at = now
            self._waiting.add(request, first=True)
        self._kv_cache.forget_free()

    def _admit(self, request: EngineRequest, now: float) -> None:
        self._waiting.take(request)
        placement = self._kv_cache.allocate(request.prompt, alone=not self._running and not self._waiting)
        request.slot, request.copy_from = placement.slot, placement.copy_from
        request.started_at = request.started_at or now
        request.sequence.start(placement.reused, waited=now - request.queued_at)
        if _needs_prefill(request):
            self._prefilling = request
        else:
            self._running.append(request)

    def _prefill(self, request: EngineRequest) -> VisionBatch | PrefillBatch:
        step, features = request.sequence.next_chunk(self._chunk_rows), []
        for start, image in request.prompt.images:
            if start < step.start + len(step.tokens) and step.start < start + image.tokens:
                if image not in request.features:
                    if image not in self._encoder_cache:
                        return VisionBatch(image, [request])
                    request.features[image] = self._encoder_cache.get(image)
                features.append((start, request.features[image]))
        return PrefillBatch(request, step, features, request.copy_from)

    def _placed(self) -> list[EngineRequest]:
        return [*self._running, *([self._prefilling] if self._prefilling else [])]


def _needs_prefill(request: EngineRequest) -> bool:
    """Whether more is pending than a decode step carries."""
    sequence, (start, image) = request.sequence, request.prompt.images[-1]
    in_image = sequence.cached < start + image.tokens
    return request.copy_from is not None or in_image or len(sequence.next_step().tokens) > WINDOW


class _FairQueue:
    """First come, first served, except that an owner with many requests cannot keep the others waiting."""

    def __init__(self) -> None:
        self._by_owner: OrderedDict[object, OrderedDict[EngineRequest, None]] = OrderedDict()

    def __bool__(self) -> bool:
        return bool(self._by_owner)

    def __contains__(self, request: EngineRequest) -> bool:
        return request in self._by_owner.get(request.owner, ())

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
        """Its owner goes to the back, or calls that keep adding prompts could hold every slot for ever."""
        self._by_owner.move_to_end(request.owner)
        self.discard(request)

    def next_up(self, running: Iterable[EngineRequest]) -> EngineRequest:
        """The oldest request of the owner that holds the fewest slots."""
        held = Counter(request.owner for request in running)
        owner = next((owner for owner in self._by_owner if owner not in held), None)
        if owner is None:
            owner = min(self._by_owner, key=held.__getitem__)
        return next(iter(self._by_owner[owner]))
