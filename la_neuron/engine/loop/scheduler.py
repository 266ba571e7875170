"""Decides what the device does next. It runs nothing and is told the time, so it can be tested with no device.

A request is in at most one pass at a time, because only the host can tell how many tokens a step commits. So the device
is kept busy with other requests: the images of those that wait, or the other half of a large batch.
"""

import heapq
import itertools
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from la_neuron.core.images.sizing import ModelImage
from la_neuron.engine.backends.base import Backend, Entry, Features, SlotCopy
from la_neuron.engine.checkpoint.config import WINDOW
from la_neuron.engine.decoding.sequence import Step
from la_neuron.engine.loop.encoder_cache import EncoderCache
from la_neuron.engine.loop.kv_cache import KVCacheManager
from la_neuron.engine.loop.lookahead import Lookahead
from la_neuron.engine.loop.request import EngineRequest, FairQueue
from la_neuron.engine.prompts import common_length

VISION_PASSES_AHEAD = 2  # images are encoded less than this far ahead of the slots, as each delays those that run
SPLIT_COST = 1.15  # two passes may cost this many times as much as one, since the host's work then hides behind them


@dataclass(eq=False)
class VisionBatch:
    images: list[ModelImage] = field(default_factory=list)
    requests: list[EngineRequest] = field(default_factory=list)  # one for each image, but none from `Engine.encode`


@dataclass(eq=False)
class DecoderBatch:
    """Prefill chunks first, and then decode steps. A prompt's last chunk also starts to decode."""

    requests: list[EngineRequest] = field(default_factory=list)
    entries: list[Entry] = field(default_factory=list)  # one for each request
    copies: list[SlotCopy] = field(default_factory=list)


Batch = VisionBatch | DecoderBatch


class Scheduler:
    """A request has its images encoded, gets a slot, is prefilled, and then runs.

    Prefill comes first, up to `prefill_budget` tokens. Passes run in the order in which they are scheduled, so a slot
    may be given away while a pass that uses it is still in flight.
    """

    def __init__(
        self,
        backend: Backend,
        kv_cache: KVCacheManager,
        encoder_cache: EncoderCache,
        lookahead: Lookahead,
        prefill_budget: int,
    ) -> None:
        self._backend = backend
        self._kv_cache = kv_cache
        self._encoder_cache = encoder_cache
        self._lookahead = lookahead
        self._prefill_budget = prefill_budget
        self._prefilled_since_decode = 0
        self._waiting = FairQueue()
        self._prefilling: list[EngineRequest] = []
        self._running: list[EngineRequest] = []
        self._in_pass: dict[EngineRequest, Entry] = {}
        self._encoding: set[bytes] = set()  # the images in flight
        self._copies: list[SlotCopy] = []  # they go with the next decoder pass, so before anything else is written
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
        self._in_pass.pop(request, None)
        request.features = {}
        if request.slot is not None:
            self._kv_cache.release(request.slot)
            self._waiting.release(request)
            request.slot = None
            (self._prefilling if request in self._prefilling else self._running).remove(request)

    def overdue(self, now: float) -> Iterator[EngineRequest]:
        while self._deadlines and (self._deadlines[0][0] <= now or self._deadlines[0][2]() is None):
            request = heapq.heappop(self._deadlines)[2]()
            if request and (request.slot is not None or request in self._waiting):
                yield request

    def schedule(self, now: float) -> Batch | None:
        """The next pass. None if nothing should start before one that is in flight has been recorded."""
        batch = DecoderBatch()
        if not self._running or self._prefilled_since_decode < self._prefill_budget:
            self._add_prefills(batch, now)
            if not batch.requests and (self._prefilling or (self._waiting and self._kv_cache.free)):
                return self._vision(now)  # the next prompt waits for its image, or for a pass in flight
        self._add_decodes(batch)
        is_overlapped = bool(self._in_pass or self._encoding)
        if not batch.requests or not self._pays_apart(batch.entries, self._upcoming_steps()):
            return self._vision(now)
        if self._backend.passes_in_flight > 1 and not (is_overlapped or self._waiting or batch.entries[0].is_prefill):
            half = len(batch.entries) // 2
            if half and self._pays_apart(batch.entries[:half], batch.entries[half:]):
                del batch.requests[half:], batch.entries[half:]
        return self._started(batch)

    def record_features(self, batch: VisionBatch, features: Iterable[Features], now: float) -> None:
        """A pass that failed has no features."""
        self._encoding.difference_update(image.key for image in batch.images)
        encoded = dict(zip(batch.images, features, strict=False))
        for image, own in encoded.items():
            self._encoder_cache.put(image, own)
        for request, image in zip(batch.requests, batch.images, strict=False):
            request.queued_at = now
            if image in encoded and request in self._waiting:
                request.features[image.key] = encoded[image]
            else:  # no prefill will count it, and enough such passes would starve the running requests
                self._prefilled_since_decode += image.tokens

    def record_steps(self, batch: DecoderBatch) -> None:
        """After the batch has run, and its sequences have advanced."""
        for request in batch.requests:
            if entry := self._in_pass.pop(request, None):  # or else it has ended meanwhile
                self._kv_cache.record(entry.slot, request.prompt, request.sequence.cached)
                if entry.is_prefill and not _needs_prefill(request):
                    self._start_running(request)

    def preempt_all(self, now: float) -> None:
        """For when the KV cache is lost. Every placed request goes to the head of the queue, and keeps its tokens."""
        for request in reversed(self._placed()):
            self.remove(request)
            request.queued_at = now
            self._waiting.add(request, first=True)
        self._kv_cache.forget_free()

    def _start_running(self, request: EngineRequest) -> None:
        request.features = {}
        self._prefilling.remove(request)
        self._running.append(request)

    def _add_prefills(self, batch: DecoderBatch, now: float) -> None:
        """Prompts that have slots, and then those that can get one, for as long as the pass holds them."""
        for request in itertools.chain(
            [each for each in self._prefilling if each not in self._in_pass], self._admit(now)
        ):
            if not self._join(batch, request) or request.suspect or not batch.entries[-1].step.logit_rows:
                return

    def _admit(self, now: float) -> Iterator[EngineRequest]:
        """Gives slots to waiting requests, one at a time, and yields each one that needs a prefill."""
        while self._waiting and self._kv_cache.free:
            request = next(iter(self._waiting))
            if self._missing_images(request) or any(_will_share_image(each, request) for each in self._prefilling):
                return
            self._waiting.take(request)
            found = self._kv_cache.find(request.prompt)
            alone = not (self._running or self._prefilling or self._waiting)
            request.slot, reused = self._kv_cache.allocate(request.prompt, found, alone)
            source = found.slot if found else request.slot
            if source != request.slot:
                self._copies.append(SlotCopy(source, request.slot, reused))
            request.stop_waiting(now)
            request.sequence.start(reused)
            self._prefilling.append(request)
            if source != request.slot or _needs_prefill(request):  # so it keeps step with the image's other prompts
                yield request
            else:
                self._start_running(request)

    def _join(self, batch: DecoderBatch, request: EngineRequest) -> bool:
        """The first prompt always joins, if only with a chunk."""
        requests = [*batch.requests, request]
        steps = [*(each.step for each in batch.entries), request.sequence.next_step()]
        if not batch.requests:
            if steps[0].rows > (chunk_rows := self._backend.profile.context_rows[-1]):
                steps = [request.sequence.next_chunk(chunk_rows)]
            batch.requests, batch.entries = requests, [_prefill_entry(request, steps[0])]
            return True
        if not self._backend.is_ragged:  # all start where any two of them part
            start = min(common_length(requests[0].prompt.identity, request.prompt.identity), *(s.start for s in steps))
            if any(start < each.prompt.images_end for each in requests):
                return False
            steps = [each.sequence.next_step(start) for each in requests]
        rows, entries = sum(step.rows for step in steps), list(map(_prefill_entry, requests, steps))
        in_budget = not self._running or self._prefilled_since_decode + rows <= self._prefill_budget
        if request.suspect or not in_budget or self._backend.cost(entries) is None:
            return False
        batch.requests, batch.entries = requests, entries
        return True

    def _add_decodes(self, batch: DecoderBatch) -> None:
        """They ride on a prefill if the back end has a graph for that."""
        ready = [each for each in self._running if each not in self._in_pass]
        if batch.requests and (not self._backend.is_ragged or any(each.suspect for each in batch.requests + ready)):
            return
        ready = [each for each in ready if each.suspect][:1] or ready
        entries = batch.entries + [_entry(each, each.sequence.next_step()) for each in ready]
        if not batch.requests or self._backend.cost(entries) is not None:
            batch.requests, batch.entries = batch.requests + ready, entries

    def _upcoming_steps(self) -> list[Entry]:
        """Roughly, what the requests that are in flight will decode next."""
        return [
            Entry(entry.slot, Step(0, [0], (1,))) if entry.is_prefill else entry
            for entry in self._in_pass.values()
            if entry.step.logit_rows
        ]

    def _pays_apart(self, first: list[Entry], second: list[Entry]) -> bool:
        """Whether two passes are worth it, where one would read the weights only once."""
        together = self._backend.cost(first + second) if second else None
        return (
            together is None or sum(self._backend.cost(each) or 0 for each in (first, second)) <= SPLIT_COST * together
        )

    def _started(self, batch: DecoderBatch) -> DecoderBatch:
        for request, entry in zip(batch.requests, batch.entries, strict=True):
            if entry.step.start < request.sequence.cached:
                request.sequence.rewind(entry.step.start)
        batch.entries = self._lookahead.extend([each.sequence for each in batch.requests], batch.entries)
        batch.copies, self._copies = self._copies, []
        self._in_pass.update(zip(batch.requests, batch.entries, strict=True))
        if self._running and batch.entries[-1].is_prefill:
            self._prefilled_since_decode += sum(len(entry.step.tokens) for entry in batch.entries)
        else:
            self._prefilled_since_decode = 0
        return batch

    def _vision(self, now: float) -> VisionBatch | None:
        """The images that the next requests lack, as many as share a pass. They need no slot for that."""
        batch, ahead, taken, counted = VisionBatch(), 0.0, 0.0, set()
        for request, image in self._upcoming_images():
            share = self._backend.vision_share(image)
            ahead += 0 if image.key in counted else share
            counted.add(image.key)
            if ahead >= VISION_PASSES_AHEAD and request is not next(iter(self._waiting)):
                break
            if image.key in self._encoding or image not in self._missing_images(request):
                continue
            if batch.images and (taken + share > 1 or request.encodes_alone or batch.requests[0].encodes_alone):
                break
            if request not in batch.requests:
                request.stop_waiting(now)
                request.queued_at = now
            batch.images.append(image)
            batch.requests.append(request)
            self._encoding.add(image.key)
            taken += share
        return batch if batch.images else None

    def _upcoming_images(self) -> Iterator[tuple[EngineRequest, ModelImage]]:
        for request in itertools.islice(self._waiting, VISION_PASSES_AHEAD * self._backend.profile.slots):
            for _, image in request.prompt.images:
                yield request, image

    def _missing_images(self, request: EngineRequest) -> list[ModelImage]:
        """Those that neither cache spares it. It takes hold of the features that the encoder cache has."""
        missing = []
        for start, image in request.prompt.images:
            if image.key in request.features:
                continue
            if image in self._encoder_cache:
                request.features[image.key] = self._encoder_cache.get(image)
            elif not (found := self._kv_cache.find(request.prompt)) or found.length < start + image.tokens:
                missing.append(image)
        return missing

    def _placed(self) -> list[EngineRequest]:
        return self._running + self._prefilling


def _entry(request: EngineRequest, step: Step) -> Entry:
    assert request.slot is not None
    return Entry(request.slot, step, request.sequence.sampling.temperature)


def _prefill_entry(request: EngineRequest, step: Step) -> Entry:
    touched = [(at, image) for at, image in request.prompt.images if at < step.end and step.start < at + image.tokens]
    return Entry(*_entry(request, step)[:3], True, [(at, request.features[image.key]) for at, image in touched])


def _needs_prefill(request: EngineRequest) -> bool:
    """Whether more is pending than a decode step carries."""
    return request.sequence.cached < request.prompt.images_end or len(request.sequence.next_step().tokens) > WINDOW


def _will_share_image(placed: EngineRequest, waiting: EngineRequest) -> bool:
    """Whether the one is still prefilling an image that the other can reuse by waiting."""
    is_same = placed.prompt.images[0][1].key == waiting.prompt.images[0][1].key
    return is_same and placed.sequence.cached < placed.prompt.images_end
