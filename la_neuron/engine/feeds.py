"""The decoder graphs' inputs. The host makes every index, as Neuron gets integer arithmetic wrong."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from la_neuron.backends.protocol import Inputs
from la_neuron.checkpoint.config import WINDOW, TextConfig
from la_neuron.decoding.sequence import Step
from la_neuron.shapes import CacheShape, Graph

NO_KEY = -1


class Lane(NamedTuple):
    """One request's part in a pass."""

    slot: int
    step: Step
    temperature: float


_IDLE = Lane(0, Step(0, [], window=False), 1.0)


def batch_rows(graph: Graph, lanes: list[Lane]) -> list[int]:
    return list(range(len(lanes))) if graph.takes_slots else [lane.slot for lane in lanes]


class FeedMaker:
    def __init__(self, config: TextConfig, cache: CacheShape) -> None:
        self._config = config
        self._cache = cache
        exponents = np.arange(0, config.head_size, 2, dtype=np.float32) / config.head_size
        angles = np.arange(cache.length, dtype=np.float32)[:, None] * (1 / np.float32(config.rope_theta) ** exponents)
        self._cos, self._sin = np.cos(angles), np.sin(angles)
        self._key_index = np.arange(cache.length, dtype=np.int32)
        self._masks = [config.text_mask_token_id] * (WINDOW - 1)

    def inputs(self, graph: Graph, lanes: list[Lane]) -> Inputs:
        """Each lane is padded on the left. A padded row sees nothing, and writes to a spare entry of its own."""
        cache, by_row = self._cache, dict(zip(batch_rows(graph, lanes), lanes, strict=True))
        # Lists, turned into arrays once: a numpy call for each slice of each lane would cost several times as much.
        columns: list[list[int]] = [[], [], [], [], []]
        tokens, positions, write_at, visible_to, hidden_key = columns
        for row in range(graph.batch):
            lane = by_row.get(row, _IDLE)
            step, spare, home = lane.step, cache.slots * cache.length + row * graph.rows, lane.slot * cache.length
            padding, end = [0] * (graph.rows - step.rows), step.start + len(step.tokens)
            tokens += padding + step.tokens
            positions += (*padding, *range(step.start, end))
            write_at += (*range(spare, spare + len(padding)), *range(home + step.start, home + step.keys))
            visible_to += (*padding, *range(step.start + 1, end + 1))
            hidden_key += [NO_KEY] * (len(padding) + len(step.tokens))
            if step.window:  # its first row stands in for the last token, which the window therefore does not see
                tokens += [step.tokens[-1], *self._masks]
                positions += range(end - 1, end - 1 + WINDOW)
                visible_to += [step.keys] * WINDOW
                hidden_key += [end - 1] * WINDOW
        names = ("tokens", "positions", "write_at", "visible_to", "hidden_key")
        inputs = dict(zip(names, np.array(columns, np.int32).reshape(-1, graph.batch, graph.rows), strict=True))
        at = inputs.pop("positions")
        inputs["cos"], inputs["sin"] = self._cos.take(at, axis=0), self._sin.take(at, axis=0)
        inputs["key_index"] = self._key_index[: graph.length]
        inputs["temperature"] = np.array([by_row.get(row, _IDLE).temperature for row in range(graph.batch)], np.float32)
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
