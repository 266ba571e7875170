"""The KV cache's slots. Each keeps its last prompt's keys and values, so together they are the prefix cache."""

import itertools
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from la_neuron.engine.graphs import smallest_holding
from la_neuron.engine.prompts import Prompt, common_length


@dataclass
class _Slot:
    index: int
    busy: bool = False
    used_at: int = 0
    holds: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))  # a prefix of a `Prompt.identity`
    image: bytes = b""  # the key of that prompt's first image


class Prefix(NamedTuple):
    """Tokens that need not be computed again."""

    slot: int  # that holds them
    length: int


class KVCacheManager:
    def __init__(self, count: int, batch_widths: list[int], can_copy: bool) -> None:
        self.free = count
        self._slots = [_Slot(index) for index in range(count)]
        self._batch_widths = batch_widths
        self._can_copy = can_copy
        self._clock = itertools.count(1)

    def find(self, prompt: Prompt) -> Prefix | None:
        """One that reaches into the prompt's first image. A free slot with all of that image comes before a copy."""
        start, image = prompt.images[0]
        known = [slot for slot in self._slots if slot.image == image.key and (self._can_copy or not slot.busy)]
        if not known:
            return None
        shared = [(_shared(slot, prompt), not slot.busy, slot.index) for slot in known]
        in_place = [
            (length, is_free, at) for length, is_free, at in shared if is_free and length >= start + image.tokens
        ]
        length, _, index = max(in_place or shared, key=lambda each: each[:2])
        return Prefix(index, length) if length > start else None

    def allocate(self, prompt: Prompt, found: Prefix | None, alone: bool) -> Prefix:
        """The prompt's slot, and what it holds. If that is not the slot that was `found`, it must first be copied."""
        slot = self._slots[found.slot] if found and not self._slots[found.slot].busy else self._evict_lru(alone)
        reused = found.length if found else _shared(slot, prompt)
        slot.busy, slot.holds, slot.image = True, prompt.identity[:reused], prompt.images[0][1].key
        self.free -= 1
        return Prefix(slot.index, reused)

    def _evict_lru(self, alone: bool) -> _Slot:
        """The least recently used, among those that keep the batch narrowest."""
        free = [slot for slot in self._slots if not slot.busy]
        if not alone and len(self._batch_widths) > 1:
            width = max([2, free[0].index + 1, *(slot.index + 1 for slot in self._slots if slot.busy)])
            bucket = smallest_holding(self._batch_widths, width)
            free = [slot for slot in free if slot.index < bucket]
        return min(free, key=lambda slot: slot.used_at)

    def record(self, index: int, prompt: Prompt, cached: int) -> None:
        self._slots[index].holds = prompt.identity[:cached]

    def release(self, index: int) -> None:
        self._slots[index].busy = False
        self._slots[index].used_at = next(self._clock)
        self.free += 1

    def forget_free(self) -> None:
        self._slots = [slot if slot.busy else _Slot(slot.index) for slot in self._slots]


def _shared(slot: _Slot, prompt: Prompt) -> int:
    return common_length(slot.holds, prompt.identity[:-1])  # the last token is always run
