"""The KV cache's slots. Each keeps its last prompt's keys and values, so together they are the prefix cache."""

import itertools
from dataclasses import dataclass, field

import numpy as np

from la_neuron.graphs import smallest_holding
from la_neuron.inputs.prompts import Prompt, common_length


@dataclass
class _Slot:
    index: int
    busy: bool = False
    used_at: int = 0
    holds: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))  # a prefix of a `Prompt.identity`


@dataclass(frozen=True)
class Placement:
    slot: int
    reused: int  # tokens that need not be computed again
    copy_from: int | None


class KVCacheManager:
    def __init__(self, count: int, batch_buckets: list[int], can_copy: bool) -> None:
        self._slots = [_Slot(index) for index in range(count)]
        self._batch_buckets = batch_buckets
        self._can_copy = can_copy
        self._clock = itertools.count(1)

    @property
    def free(self) -> int:
        return sum(not slot.busy for slot in self._slots)

    def allocate(self, prompt: Prompt, alone: bool, wanted: int = 0) -> Placement:
        """A prefix is copied if no free slot holds the prompt's first image, and `wanted` of its tokens."""
        reusable = prompt.identity[:-1]  # the last token is always run
        shared = [common_length(slot.holds, reusable) for slot in self._slots]
        free = [slot for slot in self._slots if not slot.busy]
        image_start, image = prompt.images[0]
        best = max(self._slots if self._can_copy else free, key=lambda slot: shared[slot.index])
        slot, copy_from = max(free, key=lambda slot: shared[slot.index]), None
        knows_image = shared[best.index] > image_start
        if not knows_image or shared[slot.index] < min(shared[best.index], max(wanted, image_start + image.tokens)):
            slot = self._evict_lru(free, alone)
            copy_from = best.index if knows_image else None
        reused = shared[slot.index if copy_from is None else copy_from]
        slot.busy = True
        slot.holds = prompt.identity[: reused if copy_from is None else 0]
        return Placement(slot.index, reused, copy_from)

    def _evict_lru(self, free: list[_Slot], alone: bool) -> _Slot:
        """The least recently used, among those that keep the batch narrowest."""
        width = max([2, *(slot.index + 1 for slot in self._slots if slot.busy)])
        if not alone:
            bucket = smallest_holding(self._batch_buckets, max(width, free[0].index + 1))
            free = [slot for slot in free if slot.index < bucket]
        return min(free, key=lambda slot: slot.used_at)

    def record(self, index: int, prompt: Prompt, cached: int) -> None:
        self._slots[index].holds = prompt.identity[:cached]

    def release(self, index: int) -> None:
        self._slots[index].busy = False
        self._slots[index].used_at = next(self._clock)

    def forget_free(self) -> None:
        self._slots = [slot if slot.busy else _Slot(slot.index) for slot in self._slots]
