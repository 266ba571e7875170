"""Lays a pass's steps out as a decoder graph's inputs. The host makes the masks, so graphs know no decoding rule."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple, cast

import numpy as np

from la_neuron.engine.backends.base import Entry
from la_neuron.engine.checkpoint.config import WINDOW, TextConfig
from la_neuron.engine.graphs import CacheShape, Graph

Inputs = dict[str, np.ndarray]  # as `Graph.inputs` lists them for float32

_NOT_KEPT = -1


class Place(NamedTuple):
    """Where a step's logit rows come out."""

    entry: int  # of the batch
    rows: list[int]


@lru_cache(256)
def _row_mask(causal: int, windows: tuple[int, ...]) -> np.ndarray:
    """Which of a step's rows each one sees. `windows` count the causal rows before each window's start."""
    mask = np.zeros((causal + WINDOW * len(windows),) * 2, np.int8)
    mask[:causal, :causal] = np.tri(causal)
    for number, before in enumerate(windows):
        own = slice(causal + WINDOW * number, causal + WINDOW * (number + 1))
        mask[own, : before - 1] = mask[own, own] = 1  # its first row stands in for the token before it
    return mask


def rotary_tables(config: TextConfig, length: int) -> tuple[np.ndarray, np.ndarray]:
    """The cosines and sines of each position, [length, head size / 2]."""
    exponents = np.arange(0, config.head_size, 2, dtype=np.float32) / config.head_size
    angles = np.arange(length, dtype=np.float32)[:, None] * (1 / np.float32(config.rope_theta) ** exponents)
    return np.cos(angles), np.sin(angles)


class InputBuilder:
    def __init__(self, config: TextConfig, cache: CacheShape) -> None:
        self._config = config
        self._cache = cache
        self._cos, self._sin = rotary_tables(config, cache.length)
        self._masks = [config.text_mask_token_id] * (WINDOW - 1)

    def build(self, graph: Graph, entries: Sequence[Entry]) -> tuple[Inputs, list[Place]]:
        """A prefill graph's one batch entry takes all the steps, one after another, and reads the first one's slot.

        Padding is on the left. Only causal rows are kept in their slots; the rest go to spare positions.
        """
        by_index: list[list[Entry]] = [[] for _ in range(graph.batch)]
        for number, entry in enumerate(entries):
            by_index[graph.batch_index(number, entry.slot)].append(entry)
        shape, gathers = (graph.batch, graph.rows), graph.logit_rows < graph.rows
        cache_mask, row_mask = np.zeros((graph.batch, graph.length), np.int32), np.zeros((*shape, graph.rows), np.int32)
        # Lists, turned into arrays once: a numpy call for each slice of each entry would cost several times as much.
        columns: list[list[int]] = [[], [], []]
        tokens, positions, slots = columns
        temperature = np.ones((graph.batch, graph.logit_rows), np.float32)
        logit_rows = np.full(temperature.shape, graph.rows - 1, np.int32)
        places = {}
        for index, packed in enumerate(by_index):
            row = graph.rows - sum(each.step.rows for each in packed)
            out = graph.logit_rows - sum(each.step.logit_rows for each in packed)
            for column, padding in zip(columns, (0, 0, _NOT_KEPT), strict=True):
                column += [padding] * row
            for slot, step, heat, *_ in packed:
                tokens += step.tokens
                positions += range(step.start, step.end)
                slots += [slot] * len(step.tokens) + [_NOT_KEPT] * (step.rows - len(step.tokens))
                for start in step.windows:
                    tokens += (step.tokens[start - 1 - step.start], *self._masks)
                    positions += range(start - 1, start - 1 + WINDOW)
                own, befores = slice(row, row + step.rows), tuple(start - step.start for start in step.windows)
                cache_mask[index, : step.start], row_mask[index, own, own] = 1, _row_mask(len(step.tokens), befores)
                read = [*(row + at - step.start for at in step.reads), *range(row + len(step.tokens), own.stop)]
                if gathers:
                    logit_rows[index, out : out + len(read)], read = read, list(range(out, out + len(read)))
                temperature[index, read], places[slot] = heat, Place(index, read)
                row, out = own.stop, out + len(read)
        token, position, slot_of = np.array(columns, np.int32)
        spare_slot, spare_position = self._cache.spare_places(len(token))
        kept, at = slot_of != _NOT_KEPT, position.reshape(shape)
        inputs = {
            "tokens": token.reshape(shape),
            "cos": self._cos.take(at, axis=0),
            "sin": self._sin.take(at, axis=0),
            "cache_mask": cache_mask,
            "row_mask": row_mask,
            "write_slot": np.where(kept, slot_of, spare_slot).reshape(shape),
            "write_position": np.where(kept, position, spare_position).reshape(shape),
            "temperature": temperature,
        }
        if gathers:
            inputs["logit_rows"] = logit_rows + graph.rows * np.arange(graph.batch, dtype=np.int32)[:, None]
        if graph.takes_slots:
            inputs["slot"] = np.array([packed[0].slot for packed in by_index], np.int32)
        if graph.family == "context":
            inputs |= self._image_inputs(graph, entries[0])
        return inputs, [places[entry.slot] for entry in entries]

    def _image_inputs(self, graph: Graph, entry: Entry) -> Inputs:
        """A chunk that touches an image has the pass to itself."""
        step, images = entry.step, cast(Sequence[tuple[int, np.ndarray]], entry.images)
        features = np.zeros((1, graph.rows, self._config.hidden_size), np.float32)
        is_image = np.zeros((1, graph.rows), np.int32)
        shift = graph.rows - step.rows - step.start  # from a position to its row
        for start, image in images:
            first, end = max(start, step.start), min(start + len(image), step.end)
            features[0, first + shift : end + shift] = image[first - start : end - start]
            is_image[0, first + shift : end + shift] = 1
        return {"features": features, "is_image": is_image}
