"""A pass as flat rows and a table that says whose each is. A bucket is then only a number of rows.

A step's rows are stored side by side in its slot, from the step's start on, before attention reads them there. Window
rows thus lie past the step's end, where the next step overwrites them. A row sees the positions below `sees_below`,
and the six from `window_start`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from la_neuron.engine.backends.base import Entry
from la_neuron.engine.checkpoint.config import WINDOW, TextConfig
from la_neuron.engine.graphs import CacheShape, Graph, round_up

FEATURE = -1  # in place of the token of a row that an image's features fill
NOT_STORED = -1
NO_WINDOW = -WINDOW
FEW_ROWS = 128  # with no more, attention takes small tiles, so that there are enough of them to occupy the card
PACKED_IMAGES = 16  # in a vision pass

Array = TypeVar("Array", np.ndarray, Tensor)


@dataclass(frozen=True)
class FlatGraph(Graph):
    """Prefill and decode share their graphs. A pass counts as `context` if it holds any prefill."""

    @cached_property
    def name(self) -> str:
        return f"{self.family}_r{self.rows}"


def bucket(size: int, step: int = 64) -> int:
    """Eight to an octave, so padding adds 6% on average, but no closer than `step`. The smallest go in steps of 16."""
    return round_up(size, 16 if size <= 64 else max(step, 2 ** (size.bit_length() - 4)))


@dataclass(frozen=True)
class RowTable(Generic[Array]):
    token: Array
    position: Array
    place: Array  # of its first key head in the cache, counted in vectors
    sees_below: Array
    window_start: Array
    tiles: (
        Array  # [tiles, 4]: some rows of one entry, as the first of them, their count, their slot and their keys' end
    )


class TextLayout:
    """One buffer of int32 holds a pass: the logit rows, their temperatures as float32, and then the `RowTable`."""

    def __init__(self, config: TextConfig, cache: CacheShape, logit_rows: int) -> None:
        self._group = config.num_attention_heads // config.num_key_value_heads
        self._slots, self._slot_step = cache.slots, config.num_key_value_heads * cache.positions
        self._masks = [config.text_mask_token_id] * (WINDOW - 1)
        self._logit_rows = logit_rows

    def tile_rows(self, rows: int) -> int:
        return max(1, (16 if rows <= FEW_ROWS else 64) // self._group)

    def size(self, rows: int) -> int:
        tiles = min(rows, rows // self.tile_rows(rows) + self._slots)
        return 2 * self._logit_rows + 5 * rows + 4 * tiles

    def head_table(self, buffer: Array) -> tuple[Array, Array]:
        return buffer[: self._logit_rows], buffer[self._logit_rows : 2 * self._logit_rows]

    def row_table(self, buffer: Array, rows: int) -> RowTable[Array]:
        table = buffer[2 * self._logit_rows : self.size(rows)]
        token, position, place, sees_below, window_start = table[: 5 * rows].reshape(5, rows)
        return RowTable(token, position, place, sees_below, window_start, table[5 * rows :].reshape(-1, 4))

    def fill(self, buffer: np.ndarray, rows: int, entries: Sequence[Entry]) -> None:
        """Runs of rows are listed, and then spread out at once: a numpy call for each would cost far more."""
        tokens: list[int] = []
        read: list[int] = []
        temperatures: list[float] = []
        runs: list[int] = []  # causal rows or a window: their count, and what to add to a row's number for each column
        spans: list[int] = []  # of each entry
        for slot, step, temperature, _, _ in entries:
            first, start = len(tokens), step.start
            shift, place = start - first, slot * self._slot_step + start - first
            tokens += step.tokens
            runs += (len(step.tokens), shift, place, 0, NO_WINDOW)
            read += range(step.reads.start - shift, step.reads.stop - shift)
            read += range(len(tokens), first + step.rows)
            for at in step.windows:  # its first row stands in for the token before it
                runs += (WINDOW, at - 1 - len(tokens), place, at - 1, len(tokens) + shift)
                tokens.append(step.tokens[at - 1 - start])
                tokens += self._masks
            temperatures += [temperature] * step.logit_rows
            spans += (first, step.rows, slot, start)

        buffer[:] = 0
        table, used, by_run = self.row_table(buffer, rows), len(tokens), np.array(runs, np.int32).reshape(-1, 5)
        position, place, below, window = by_run[:, 1:].repeat(by_run[:, 0], axis=0).T
        numbers = np.arange(used, dtype=np.int32)
        table.token[:used], table.position[:used], table.window_start[:used] = tokens, position + numbers, window
        table.place[:used], table.place[used:] = place + numbers, NOT_STORED
        table.sees_below[:used] = np.where(window == NO_WINDOW, table.position[:used] + 1, below)
        for row, _, count, _ in feature_runs(entries):
            table.token[row : row + count] = FEATURE
        self._fill_tiles(table.tiles, np.array(spans, np.int32).reshape(-1, 4), self.tile_rows(rows))
        logit_rows, heat = self.head_table(buffer)
        logit_rows[: len(read)] = read
        heat.view(np.float32)[:] = temperatures + [1.0] * (len(heat) - len(read))

    def _fill_tiles(self, tiles: np.ndarray, spans: np.ndarray, tile_rows: int) -> None:
        counts = -(-spans[:, 1] // tile_rows)
        first, rows, slot, start = spans.repeat(counts, axis=0).T
        offset = tile_rows * (np.arange(len(first)) - (counts.cumsum() - counts).repeat(counts))
        end = start + np.minimum(rows, offset + tile_rows + WINDOW - 1)  # no row sees past its own window
        tiles[: len(first)].T[:] = first + offset, np.minimum(tile_rows, rows - offset), slot, end


class FeatureRun(NamedTuple):
    row: int
    first_feature: int
    length: int
    features: Tensor | np.ndarray


def feature_runs(entries: Sequence[Entry]) -> list[FeatureRun]:
    runs, row = [], 0
    for entry in entries:
        for start, features in entry.images:
            assert isinstance(features, Tensor | np.ndarray)
            first, end = max(start, entry.step.start), min(start + features.shape[0], entry.step.end)
            runs.append(FeatureRun(row + first - entry.step.start, first - start, end - first, features))
        row += entry.step.rows
    return runs
