"""The decoder graphs' inputs. The host makes the masks and the indices, so the graphs know no decoding rule."""

from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from la_neuron.backends.protocol import Inputs
from la_neuron.checkpoint.config import WINDOW, TextConfig
from la_neuron.decoding.sequence import Step
from la_neuron.shapes import CacheShape, Graph


class Lane(NamedTuple):
    """One request's part in a pass."""

    slot: int
    step: Step
    temperature: float


_IDLE = Lane(0, Step(0, [], window=False), 1.0)
_NOT_KEPT = -1


def batch_rows(graph: Graph, lanes: list[Lane]) -> list[int]:
    return list(range(len(lanes))) if graph.takes_slots else [lane.slot for lane in lanes]


@lru_cache(64)
def _row_mask(rows: int, causal: int, window: bool) -> np.ndarray:
    """Which of a lane's rows each one sees. They are padding, then the causal rows, and then perhaps a window."""
    end = rows - WINDOW * window
    start, mask = end - causal, np.zeros((rows, rows), np.int32)
    mask[start:end, start:end] = np.tri(causal)
    if window:  # its first row stands in for the last token, which the window therefore does not see
        mask[end:, start : end - 1] = mask[end:, end:] = 1
    return mask


class FeedMaker:
    def __init__(self, config: TextConfig, cache: CacheShape) -> None:
        self._config = config
        self._cache = cache
        exponents = np.arange(0, config.head_size, 2, dtype=np.float32) / config.head_size
        angles = np.arange(cache.length, dtype=np.float32)[:, None] * (1 / np.float32(config.rope_theta) ** exponents)
        self._cos, self._sin = np.cos(angles), np.sin(angles)
        self._masks = [config.text_mask_token_id] * (WINDOW - 1)

    def inputs(self, graph: Graph, lanes: list[Lane]) -> Inputs:
        """Each lane is padded on the left. Only causal rows are kept in its slot; the rest go to spare positions."""
        by_row = dict(zip(batch_rows(graph, lanes), lanes, strict=True))
        batch, shape = [by_row.get(row, _IDLE) for row in range(graph.batch)], (graph.batch, graph.rows)
        # Lists, turned into arrays once: a numpy call for each slice of each lane would cost several times as much.
        columns: list[list[int]] = [[], [], []]
        tokens, positions, slots = columns
        cache_mask = np.zeros((graph.batch, graph.length), np.int32)
        for row, (slot, step, _) in enumerate(batch):
            cache_mask[row, : step.start] = 1
            padding, end = graph.rows - step.rows, step.start + len(step.tokens)
            tokens += [0] * padding + step.tokens
            positions += (*[0] * padding, *range(step.start, end))
            slots += [_NOT_KEPT] * padding + [slot] * len(step.tokens)
            if step.window:
                tokens += [step.tokens[-1], *self._masks]
                positions += range(end - 1, end - 1 + WINDOW)
                slots += [_NOT_KEPT] * WINDOW
        token, position, slot_of = np.array(columns, np.int32)
        spare_slot, spare_position = self._cache.spare_places(len(token))
        kept, at = slot_of != _NOT_KEPT, position.reshape(shape)
        inputs = {
            "tokens": token.reshape(shape),
            "cos": self._cos.take(at, axis=0),
            "sin": self._sin.take(at, axis=0),
            "cache_mask": cache_mask,
            "row_mask": np.array([_row_mask(graph.rows, len(step.tokens), step.window) for _, step, _ in batch]),
            "write_slot": np.where(kept, slot_of, spare_slot).reshape(shape),
            "write_position": np.where(kept, position, spare_position).reshape(shape),
            "temperature": np.array([[lane.temperature] * graph.logit_rows for lane in batch], np.float32),
        }
        if graph.logit_rows < graph.rows:
            inputs["logit_rows"] = np.arange(len(token), dtype=np.int32).reshape(shape)[:, -graph.logit_rows :].copy()
        if graph.takes_slots:
            inputs["slot"] = np.array([lane.slot for lane in lanes], np.int32)
        return inputs

    def image_inputs(self, graph: Graph, step: Step, images: Iterable[tuple[int, np.ndarray]]) -> Inputs:
        """`images` are the start and the features of each image that this piece of a prompt touches."""
        features = np.zeros((1, graph.rows, self._config.hidden_size), np.float32)
        is_image = np.zeros((1, graph.rows), np.int32)
        shift = graph.rows - step.keys  # from a position to its row
        for start, image in images:
            first, end = max(start, step.start), min(start + len(image), step.start + len(step.tokens))
            features[0, first + shift : end + shift] = image[first - start : end - start]
            is_image[0, first + shift : end + shift] = 1
        return {"features": features, "is_image": is_image}
