"""The decoder graphs' inputs. The host makes every index, as Neuron gets integer arithmetic wrong."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from la_neuron.backends.protocol import Inputs
from la_neuron.checkpoint.config import WINDOW, TextConfig
from la_neuron.decoding.sequence import Step
from la_neuron.shapes import CacheShape, Graph

NO_KEY = -1


@dataclass(frozen=True)
class Lane:
    """One request's part in a pass."""

    slot: int
    step: Step
    temperature: float


def batch_rows(graph: Graph, lanes: list[Lane]) -> list[int]:
    return list(range(len(lanes))) if graph.takes_slots else [lane.slot for lane in lanes]


class FeedMaker:
    def __init__(self, config: TextConfig, cache: CacheShape) -> None:
        self._config = config
        self._cache = cache
        exponents = np.arange(0, config.head_size, 2, dtype=np.float32) / config.head_size
        angles = np.arange(cache.length, dtype=np.float32)[:, None] * (1 / np.float32(config.rope_theta) ** exponents)
        self._cos, self._sin = np.cos(angles), np.sin(angles)
        self._counting = np.arange(max(cache.length, cache.spare) + 1, dtype=np.int32)

    def inputs(self, graph: Graph, lanes: list[Lane]) -> Inputs:
        """Each lane is padded on the left. A padded row sees nothing, and writes to a spare entry of its own."""
        shape, counting, cache = (graph.batch, graph.rows), self._counting, self._cache
        tokens, positions, visible_to = (np.zeros(shape, np.int32) for _ in range(3))
        hidden_key = np.full(shape, NO_KEY, np.int32)
        write_at = (counting[: graph.batch * graph.rows] + cache.slots * cache.length).reshape(shape)
        temperature = np.ones(graph.batch, np.float32)
        for row, lane in zip(batch_rows(graph, lanes), lanes, strict=True):
            step, first = lane.step, graph.rows - lane.step.rows
            end = step.start + len(step.tokens)
            causal = slice(first, first + len(step.tokens))
            tokens[row, causal] = step.tokens
            positions[row, causal] = counting[step.start : end]
            visible_to[row, causal] = counting[step.start + 1 : end + 1]
            write_at[row, first:] = counting[step.start : step.keys] + lane.slot * cache.length
            temperature[row] = lane.temperature
            if step.window:  # its first row stands in for the last token, which the window therefore does not see
                tokens[row, -WINDOW] = step.tokens[-1]
                tokens[row, 1 - WINDOW :] = self._config.text_mask_token_id
                positions[row, -WINDOW:] = counting[end - 1 : end - 1 + WINDOW]
                visible_to[row, -WINDOW:] = step.keys
                hidden_key[row, -WINDOW:] = end - 1
        inputs = {
            "tokens": tokens,
            "cos": self._cos[positions],
            "sin": self._sin[positions],
            "write_at": write_at,
            "visible_to": visible_to,
            "hidden_key": hidden_key,
            "key_index": counting[: graph.length],
            "temperature": temperature,
        }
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
