"""Runs one batch: picks its graph, has its inputs built, and calls the back end. It changes no request."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from la_neuron.backends.base import Backend, DecoderOutput, Inputs
from la_neuron.checkpoint.tensors import POSITION_TABLE
from la_neuron.decoding.sampling import LogitRow, Vocabulary
from la_neuron.decoding.sequence import Step
from la_neuron.engine.input_builder import BatchEntry, InputBuilder
from la_neuron.engine.scheduler import Batch, DecodeBatch, EngineRequest, PrefillBatch, VisionBatch
from la_neuron.errors import DeviceError, NumericalError, PassError
from la_neuron.graphs import Graph
from la_neuron.inputs.patches import PatchMaker
from la_neuron.inputs.picture import ModelImage

DAMAGED_WEIGHTS = "The weights may be damaged; `la-neuron verify` compares them with their checkpoint"


class Logits:
    """One batch entry's rows of a pass. The full logits stay on the device unless a row's summary is not enough."""

    def __init__(self, vocabulary: Vocabulary, output: DecoderOutput, summary: np.ndarray | None, index: int) -> None:
        self.summary = None if summary is None else summary[index]
        self.fetched: np.ndarray | None = None
        self._vocabulary, self._output, self._index = vocabulary, output, index

    def full(self) -> np.ndarray:
        if self.fetched is None:
            with _on_device():
                self.fetched = self._output.fetch_logits(self._index)
        return self.fetched

    def is_finite(self) -> bool:
        """Any NaN or infinity shows in the summary's log-sum-exp."""
        return bool(np.isfinite(self.full() if self.summary is None else self.summary[:, -1]).all())

    def row(self, index: int) -> LogitRow:
        summary = None if self.summary is None else self.summary[index]
        return LogitRow(self._vocabulary, summary, lambda: self.full()[index])


class RequestLogits(NamedTuple):
    logits: Logits
    rows: list[int]  # where its step's logit rows lie among those

    def row(self, index: int) -> LogitRow:
        return self.logits.row(self.rows[index])


@dataclass
class PassOutput:
    graph: Graph
    seconds: list[tuple[Graph, float]]  # on the device: of any slot copies, and then of that graph
    features: np.ndarray | None = None
    logits: dict[EngineRequest, RequestLogits] = field(default_factory=dict)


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
        with ThreadPoolExecutor(1) as thread:  # so that no OpenMP team is left on the caller's
            table = thread.submit(lambda: backend.source.read(POSITION_TABLE).float().numpy().copy()).result()
        self._patches = PatchMaker(config, table)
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
        return PassOutput(graph, [(graph, seconds)], features)

    def _decode(self, batch: PrefillBatch | DecodeBatch, next_image: ModelImage | None) -> PassOutput | PassFailure:
        plan, steps, seconds = self._backend.plan, list(batch.steps.values()), []
        entries = [_entry(request, step) for request, step in batch.steps.items()]
        cached = max(step.start for step in steps)
        if isinstance(batch, PrefillBatch):
            copy, copies = plan.copy(cached), zip(batch.requests, entries, strict=True)
            seconds = [self._copy_slot(copy, r.copy_from, to.slot) for r, to in copies if r.copy_from is not None]
            graph = plan.prefill(sum(step.rows for step in steps), cached, sum(step.logit_rows for step in steps))
            inputs, places = self._inputs.build(graph, entries)
            inputs |= self._inputs.image_inputs(graph, steps[0], batch.features)
        else:
            rows, logit_rows = max(step.rows for step in steps), max(step.logit_rows for step in steps)
            graph = plan.decode([each.slot for each in entries], rows, cached, logit_rows)
            inputs, places = self._inputs.build(graph, entries)

        started = time.monotonic()
        with _on_device():
            output = self._backend.decode(graph, inputs)
            launched = time.monotonic()
            if next_image:
                with suppress(Exception):  # it will fail again in its own batch, and for the right request
                    self._vision_inputs(next_image)
            prepared = time.monotonic()
            summary = output.wait()
        by_index = {index: Logits(self.vocabulary, output, summary, index) for index, _ in places}
        logits = {each: RequestLogits(by_index[at], rows) for each, (at, rows) in zip(batch.steps, places, strict=True)}
        spoiled = [request for request, each in logits.items() if not each.logits.is_finite()]
        seconds.append((graph, time.monotonic() - prepared + launched - started))
        if spoiled:  # among prompts that share a batch entry, one's NaN spreads to all
            error = NumericalError(f"{graph.name} gave non-finite logits (NaN or infinity). {DAMAGED_WEIGHTS}")
            return PassFailure(error, spoiled if len(by_index) == len(entries) else [])
        return PassOutput(graph, seconds, logits=logits)

    def _copy_slot(self, graph: Graph, source: int, slot: int) -> tuple[Graph, float]:
        started = time.monotonic()
        with _on_device():
            self._backend.copy(graph, {"source": np.array([source], np.int32), "slot": np.array([slot], np.int32)})
        return graph, time.monotonic() - started


def _entry(request: EngineRequest, step: Step) -> BatchEntry:
    assert request.slot is not None
    return BatchEntry(request.slot, step, request.sequence.settings.sampling_temperature)
