"""Runs one batch: picks its graph, builds the graph's inputs, and calls the back end. It changes no request."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from la_neuron.backends.base import Backend, DecoderOutput, Inputs
from la_neuron.checkpoint.config import WINDOW, TextConfig
from la_neuron.checkpoint.tensors import POSITION_TABLE
from la_neuron.decoding.sampling import LogitRow, Vocabulary
from la_neuron.decoding.sequence import Step
from la_neuron.engine.scheduler import Batch, DecodeBatch, EngineRequest, PrefillBatch, VisionBatch
from la_neuron.errors import DeviceError, NumericalError, PassError
from la_neuron.graphs import CacheShape, Graph
from la_neuron.inputs.patches import PatchMaker
from la_neuron.inputs.picture import ModelImage

DAMAGED_WEIGHTS = "The weights may be damaged; `la-neuron verify` compares them with their checkpoint"


class Logits:
    """One request's rows of a pass. The full logits stay on the device unless a row's summary is not enough."""

    def __init__(self, vocabulary: Vocabulary, output: DecoderOutput, summary: np.ndarray | None, index: int) -> None:
        self.summary = None if summary is None else summary[index]
        self.fetched: np.ndarray | None = None
        self._vocabulary, self._output, self._index = vocabulary, output, index

    def full(self) -> np.ndarray:
        if self.fetched is None:
            with _on_device():
                self.fetched = self._output.fetch_logits(self._index)
        return self.fetched

    def row(self, index: int) -> LogitRow:
        summary = None if self.summary is None else self.summary[index]
        return LogitRow(self._vocabulary, summary, lambda: self.full()[index])


@dataclass
class PassOutput:
    graph: Graph
    seconds: dict[Graph, float]  # on the device: of that graph, and of a slot copy before it
    features: np.ndarray | None = None
    logits: dict[EngineRequest, Logits] = field(default_factory=dict)


@dataclass
class PassFailure:
    error: Exception
    culprits: list[EngineRequest]  # empty if it could have been any of several


@contextmanager
def _on_device() -> Iterator[None]:
    """Only what a back end raises can mean a dead device. An error of the host's own fails one request."""
    try:
        yield
    except PassError:
        raise
    except Exception as cause:
        raise DeviceError(str(cause)) from cause


class ModelRunner:
    def __init__(self, backend: Backend) -> None:
        config = backend.source.config
        self.vocabulary = Vocabulary(config)
        self._backend = backend
        self._patches = PatchMaker(config, backend.source.read(POSITION_TABLE).float().numpy().copy())
        self._inputs = InputBuilder(config.text_config, backend.plan.cache)
        self._prepared: tuple[bytes, Inputs] | None = None

    def run(self, batch: Batch, next_image: ModelImage | None = None) -> PassOutput | PassFailure:
        """Raises only if the device has failed. `next_image` is cut into patches while a decoder pass runs."""
        try:
            if isinstance(batch, VisionBatch):
                return self._encode(batch.image)
            return self._decode(batch, next_image)
        except DeviceError:
            raise
        except Exception as error:
            return PassFailure(error, batch.requests if len(batch.requests) == 1 else [])

    def _vision_inputs(self, image: ModelImage) -> Inputs:
        if self._prepared is None or self._prepared[0] != image.key:
            self._prepared = image.key, self._patches.inputs(image, self._backend.plan.vision(image.patches).rows)
        return self._prepared[1]

    def _encode(self, image: ModelImage) -> PassOutput:
        graph = self._backend.plan.vision(image.patches)
        inputs, self._prepared = self._vision_inputs(image), None
        started = time.monotonic()
        with _on_device():
            features = self._backend.encode(graph, inputs)[: image.tokens].copy()
        seconds = time.monotonic() - started
        if not np.isfinite(features).all():
            raise NumericalError(f"{graph.name} gave non-finite image features (NaN or infinity). {DAMAGED_WEIGHTS}")
        features.flags.writeable = False
        return PassOutput(graph, {graph: seconds}, features)

    def _decode(self, batch: PrefillBatch | DecodeBatch, next_image: ModelImage | None) -> PassOutput | PassFailure:
        plan, seconds = self._backend.plan, {}
        entries = [_entry(request, step) for request, step in batch.steps.items()]
        rows, cached = max(each.step.rows for each in entries), max(each.step.start for each in entries)
        if isinstance(batch, PrefillBatch):
            if batch.copy_from is not None:
                seconds[plan.copy(cached)] = self._copy_slot(plan.copy(cached), batch.copy_from, entries[0].slot)
            graph = plan.prefill(rows, cached)
            inputs = self._inputs.inputs(graph, entries) | self._inputs.image_inputs(graph, batch.step, batch.features)
        else:
            graph = plan.decode([each.slot for each in entries], rows, cached)
            inputs = self._inputs.inputs(graph, entries)

        started = time.monotonic()
        with _on_device():
            output = self._backend.decode(graph, inputs)
            launched = time.monotonic()
            if next_image:
                with suppress(Exception):  # it will fail again in its own batch, and for the right request
                    self._vision_inputs(next_image)
            prepared = time.monotonic()
            summary = output.wait()
        indices = dict(zip(batch.steps, batch_rows(graph, entries), strict=True))
        logits = {request: Logits(self.vocabulary, output, summary, index) for request, index in indices.items()}
        # Any NaN or infinity shows in the summary's log-sum-exp.
        spoiled = [
            request
            for request, each in logits.items()
            if not np.isfinite(each.full() if each.summary is None else each.summary[:, -1]).all()
        ]
        seconds[graph] = time.monotonic() - prepared + launched - started
        if spoiled:
            error = NumericalError(f"{graph.name} gave non-finite logits (NaN or infinity). {DAMAGED_WEIGHTS}")
            return PassFailure(error, spoiled)
        return PassOutput(graph, seconds, logits=logits)

    def _copy_slot(self, graph: Graph, source: int, slot: int) -> float:
        started = time.monotonic()
        with _on_device():
            self._backend.copy(graph, {"source": np.array([source], np.int32), "slot": np.array([slot], np.int32)})
        return time.monotonic() - started


class BatchEntry(NamedTuple):
    """One request's part in a pass."""

    slot: int
    step: Step
    temperature: float


def _entry(request: EngineRequest, step: Step) -> BatchEntry:
    assert request.slot is not None
    return BatchEntry(request.slot, step, request.sequence.settings.sampling_temperature)


_IDLE = BatchEntry(0, Step(0, [], window=False), 1.0)
_NOT_KEPT = -1


def batch_rows(graph: Graph, entries: list[BatchEntry]) -> list[int]:
    return list(range(len(entries))) if graph.takes_slots else [entry.slot for entry in entries]


@lru_cache(64)
def _row_mask(rows: int, causal: int, window: bool) -> np.ndarray:
    """Which of an entry's rows each one sees. They are padding, then the causal rows, and then perhaps a window."""
    end = rows - WINDOW * window
    start, mask = end - causal, np.zeros((rows, rows), np.int32)
    mask[start:end, start:end] = np.tri(causal)
    if window:  # its first row stands in for the last token, which the window therefore does not see
        mask[end:, start : end - 1] = mask[end:, end:] = 1
    return mask


class InputBuilder:
    """The host makes the decoder graphs' masks and indices, so the graphs know no decoding rule."""

    def __init__(self, config: TextConfig, cache: CacheShape) -> None:
        self._config = config
        self._cache = cache
        exponents = np.arange(0, config.head_size, 2, dtype=np.float32) / config.head_size
        angles = np.arange(cache.length, dtype=np.float32)[:, None] * (1 / np.float32(config.rope_theta) ** exponents)
        self._cos, self._sin = np.cos(angles), np.sin(angles)
        self._masks = [config.text_mask_token_id] * (WINDOW - 1)

    def inputs(self, graph: Graph, entries: list[BatchEntry]) -> Inputs:
        """Each entry is padded on the left. Only causal rows are kept in its slot; the rest go to spare positions."""
        by_row = dict(zip(batch_rows(graph, entries), entries, strict=True))
        batch, shape = [by_row.get(row, _IDLE) for row in range(graph.batch)], (graph.batch, graph.rows)
        # Lists, turned into arrays once: a numpy call for each slice of each entry would cost several times as much.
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
            "temperature": np.array([[entry.temperature] * graph.logit_rows for entry in batch], np.float32),
        }
        if graph.logit_rows < graph.rows:
            inputs["logit_rows"] = np.arange(len(token), dtype=np.int32).reshape(shape)[:, -graph.logit_rows :].copy()
        if graph.takes_slots:
            inputs["slot"] = np.array([entry.slot for entry in entries], np.int32)
        return inputs

    def image_inputs(self, graph: Graph, step: Step, images: Iterable[tuple[int, np.ndarray]]) -> Inputs:
        """`images` are the start and the features of each image that this chunk touches."""
        features = np.zeros((1, graph.rows, self._config.hidden_size), np.float32)
        is_image = np.zeros((1, graph.rows), np.int32)
        shift = graph.rows - step.keys  # from a position to its row
        for start, image in images:
            first, end = max(start, step.start), min(start + len(image), step.start + len(step.tokens))
            features[0, first + shift : end + shift] = image[first - start : end - start]
            is_image[0, first + shift : end + shift] = 1
        return {"features": features, "is_image": is_image}
