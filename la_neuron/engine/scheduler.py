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
from la_neuron.engine.lookahead import Lookahead
from la_neuron.graphs import GraphPlan
from la_neuron.inputs.picture import ModelImage
from la_neuron.inputs.prompts import Prompt, common_length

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
class _DecoderBatch:
    steps: dict[EngineRequest, Step]

    @property
    def requests(self) -> list[EngineRequest]:
        return list(self.steps)


class DecodeBatch(_DecoderBatch):
    """One decode step of each of these requests."""


@dataclass
class PrefillBatch(_DecoderBatch):
    """The next chunk of one prompt, or the text of several that share a prefix. A last chunk also starts to decode."""

    features: list[tuple[int, np.ndarray]]  # of each image that the chunk touches, with the image's position


Batch = VisionBatch | PrefillBatch | DecodeBatch


class Scheduler:
    """A request waits for a slot, is prefilled, and then runs. Prefill comes first, up to `prefill_budget` tokens."""

    def __init__(
        self,
        plan: GraphPlan,
        kv_cache: KVCacheManager,
        encoder_cache: EncoderCache,
        lookahead: Lookahead,
        prefill_budget: int,
    ) -> None:
        self._plan = plan
        self._kv_cache = kv_cache
        self._encoder_cache = encoder_cache
        self._lookahead = lookahead
        self._prefill_budget = prefill_budget
        self._prefilled_since_decode = 0
        self._waiting = _FairQueue()
        self._prefilling: list[EngineRequest] = []  # one alone until its images are in, so that others can reuse them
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
            (self._prefilling if request in self._prefilling else self._running).remove(request)

    def overdue(self, now: float) -> Iterator[EngineRequest]:
        while self._deadlines and (self._deadlines[0][0] <= now or self._deadlines[0][2]() is None):
            request = heapq.heappop(self._deadlines)[2]()
            if request and (request.slot is not None or request in self._waiting):
                yield request

    def schedule(self, now: float) -> Batch | None:
        """One pass, so that arrivals, cancellations and deadlines are seen between any two."""
        may_prefill = not self._running or self._prefilled_since_decode < self._prefill_budget
        while may_prefill and not self._prefilling and self._waiting and self._kv_cache.free:
            request = self._waiting.next_up(self._running)
            self._admit(request, now)
            (self._prefilling if _needs_prefill(request) else self._running).append(request)
        if may_prefill and self._prefilling:
            while self._waiting and self._kv_cache.free and self._join_prefill(now):
                pass
            return self._prefill()
        requests = [each for each in self._running if each.suspect][:1] or self._running
        if not requests:
            return None
        steps = self._lookahead.decode([each.sequence for each in requests], [each.slot or 0 for each in requests])
        return DecodeBatch(dict(zip(requests, steps, strict=True)))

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
        tokens = sum(len(step.tokens) for step in batch.steps.values())
        self._prefilled_since_decode = self._prefilled_since_decode + tokens if self._running else 0
        for request in batch.requests:
            request.copy_from = None
            if not _needs_prefill(request):
                request.features = {}
                self._prefilling.remove(request)
                self._running.append(request)

    def preempt_all(self, suspects: Iterable[EngineRequest], now: float) -> None:
        """For when the KV cache is lost. Every placed request goes to the head of the queue, and keeps its tokens."""
        for request in suspects:
            request.suspect = True
        for request in reversed(self._placed()):
            self.remove(request)
            request.queued_at = now
            self._waiting.add(request, first=True)
        self._kv_cache.forget_free()

    def _admit(self, request: EngineRequest, now: float, wanted: int = 0) -> None:
        self._waiting.take(request)
        placement = self._kv_cache.allocate(request.prompt, not self._placed() and not self._waiting, wanted)
        request.slot, request.copy_from = placement.slot, placement.copy_from
        request.started_at = request.started_at or now
        request.sequence.start(placement.reused, waited=now - request.queued_at)

    def _join_prefill(self, now: float) -> bool:
        """Admits the next request to the coming prefill pass, if it needs only its own text after the same images.

        A pass has one mask for the cache, so all its prompts start where the first two of them part.
        """
        first, request = self._prefilling[0], self._waiting.next_up(self._placed())
        start = min(first.sequence.cached, common_length(first.prompt.identity, request.prompt.identity[:-1]))
        group = [*self._prefilling, request]
        if not self._plan.slot_copy or any(each.suspect or start < each.prompt.images_end for each in group):
            return False
        steps = [each.sequence.next_step() for each in group]
        rows = sum(step.rows + step.start - start for step in steps)
        in_budget = not self._running or self._prefilled_since_decode + rows <= self._prefill_budget
        if not (in_budget and self._plan.prefill_holds(rows, sum(step.logit_rows for step in steps))):
            return False
        self._admit(request, now, start)
        self._prefilling.append(request)
        for each in group:
            each.sequence.rewind(start)
        return True

    def _prefill(self) -> VisionBatch | PrefillBatch:
        request, features = self._prefilling[0], []
        steps = self._lookahead.prefill([each.sequence for each in self._prefilling])
        if steps[0].rows > (chunk_rows := self._plan.profile.context_rows[-1]):
            steps = [request.sequence.next_chunk(chunk_rows)]
        for start, image in request.prompt.images:
            if start < steps[0].end and steps[0].start < start + image.tokens:
                if image not in request.features:
                    if image not in self._encoder_cache:
                        return VisionBatch(image, [request])
                    request.features[image] = self._encoder_cache.get(image)
                features.append((start, request.features[image]))
        return PrefillBatch(dict(zip(self._prefilling, steps, strict=True)), features)

    def _placed(self) -> list[EngineRequest]:
        return self._running + self._prefilling


def _needs_prefill(request: EngineRequest) -> bool:
    """Whether more is pending than a decode step carries."""
    in_image = request.sequence.cached < request.prompt.images_end
    return request.copy_from is not None or in_image or len(request.sequence.next_step().tokens) > WINDOW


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
