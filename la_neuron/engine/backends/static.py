"""Passes as rectangular graphs, whose masks and indices the host makes: what Neuron, XLA and plain PyTorch run."""

import threading
import time
from abc import abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from typing import cast

import numpy as np

from la_neuron.core.errors import PassError
from la_neuron.core.images.sizing import ModelImage
from la_neuron.engine.backends.base import (
    ANY_TIME,
    Backend,
    DecoderOutput,
    Entry,
    Features,
    SlotCopy,
    Timed,
    Turn,
    VisionOutput,
    on_device,
)
from la_neuron.engine.backends.input_builder import InputBuilder, Inputs
from la_neuron.engine.backends.patches import PatchMaker
from la_neuron.engine.checkpoint.source import ModelSource
from la_neuron.engine.checkpoint.tensors import POSITION_TABLE
from la_neuron.engine.graphs import Graph, GraphPlan


@dataclass(frozen=True)
class GraphOutput:
    """Of a decoder graph that may still be running."""

    wait: Callable[[], np.ndarray | None]  # gives the summary, [batch, rows, summary], if the graphs make one
    fetch_logits: Callable[[int], np.ndarray]  # a batch entry's [rows, vocabulary], kept on the device till then


class StaticBackend(Backend):
    """Its image features lie on the host."""

    def __init__(self, name: str, source: ModelSource, plan: GraphPlan, dtype: str = "float32") -> None:
        super().__init__(name, source, plan.profile, dtype)
        self.plan = plan
        with ThreadPoolExecutor(1) as thread:  # so that no OpenMP team is left on the caller's
            table = thread.submit(lambda: source.read(POSITION_TABLE).float().numpy().copy()).result()
        self._patches = PatchMaker(source.config, table)
        self._inputs = InputBuilder(source.config.text_config, plan.cache)
        self._device_lock = threading.Lock()  # full logits are fetched out of turn, which not every runtime allows

    @property
    def copies_slots(self) -> bool:
        return self.plan.slot_copy

    @property
    def batch_widths(self) -> list[int]:
        return self.plan.window_batches

    def cost(self, entries: Sequence[Entry]) -> float | None:
        graph = self._graph(entries, cached=0)
        return self.pass_cost(graph.batch * graph.rows, graph.batch * graph.logit_rows) if graph else None

    def _graph(self, entries: Sequence[Entry], cached: int) -> Graph | None:
        rows, logit_rows = [each.step.rows for each in entries], [each.step.logit_rows for each in entries]
        prefills = sum(each.is_prefill for each in entries)
        if prefills == len(entries) and self.plan.prefill_holds(sum(rows), sum(logit_rows)):
            return self.plan.prefill(sum(rows), cached, sum(logit_rows))
        slots = [each.slot for each in entries]
        if not prefills and max(rows) <= self.plan.widest_window(slots):
            return self.plan.decode(slots, max(rows), cached, max(logit_rows))
        return None

    def run_vision(self, images: Sequence[ModelImage], turn: Turn = ANY_TIME) -> VisionOutput:
        [image] = images
        graph = self.plan.vision(image.patches)
        inputs = self._patches.inputs(image, graph.rows)
        with turn, self._device_lock, on_device():
            started = time.monotonic()
            features = self.encode(graph, inputs)[: image.tokens].copy()
            ran = Timed(graph, time.monotonic() - started)
        features.flags.writeable = False
        return VisionOutput(ran, [features], [] if np.isfinite(features).all() else [0])

    def run_decoder(
        self, entries: Sequence[Entry], copies: Sequence[SlotCopy] = (), turn: Turn = ANY_TIME
    ) -> DecoderOutput:
        graph = self._graph(entries, max(each.step.start for each in entries))
        assert graph
        inputs, places = self._inputs.build(graph, entries)
        with turn, self._device_lock, on_device():
            copied, started = [self._run_copy(each) for each in copies], time.monotonic()
            output = self.decode(graph, inputs)
            summary = output.wait()
            fetch = cache(output.fetch_logits)
            by_index = {index: fetch(index) if summary is None else summary[index] for index, _ in places}
            ran = Timed(graph, time.monotonic() - started)
        # Any NaN or infinity shows in the summary's log-sum-exp.
        is_finite = {at: np.isfinite(rows if summary is None else rows[:, -1]).all() for at, rows in by_index.items()}
        wanted = [(index, row) for index, rows in places for row in rows]

        def fetch_row(row: int) -> np.ndarray:
            with self._device_lock, on_device():
                return fetch(wanted[row][0])[wanted[row][1]]

        return DecoderOutput(
            ran,
            copied,
            np.concatenate([by_index[index][rows] for index, rows in places]),
            None if summary is None else fetch_row,
            [number for number, (index, _) in enumerate(places) if not is_finite[index]],
        )

    def _run_copy(self, copy: SlotCopy) -> Timed:
        graph, started = self.plan.copy(copy.length), time.monotonic()
        self.copy(graph, {"source": np.array([copy.source], np.int32), "slot": np.array([copy.slot], np.int32)})
        return Timed(graph, time.monotonic() - started)

    def read_features(self, features: Features) -> np.ndarray:
        return cast(np.ndarray, features)

    @abstractmethod
    def encode(self, graph: Graph, inputs: Inputs) -> np.ndarray:
        """Runs a vision graph, and returns its features, padding included."""

    def decode(self, graph: Graph, inputs: Inputs) -> GraphOutput:
        self._check_indices(graph, inputs)
        return self._decode(graph, inputs)

    def copy(self, graph: Graph, inputs: Inputs) -> None:
        """Copies the first `graph.length` positions of the slot `source` to `slot`."""
        self._check_indices(graph, inputs)
        self._copy(graph, inputs)

    def _check_indices(self, graph: Graph, inputs: Inputs) -> None:
        """An index out of range is fatal on Neuron and silently dropped by XLA's CPU, so neither may see one."""
        limits = {
            "tokens": self.source.config.text_config.vocab_size,
            "write_position": self.plan.cache.positions,
            "logit_rows": graph.batch * graph.rows,
            **dict.fromkeys(("write_slot", "slot", "source"), self.plan.cache.slots),
        }
        for name, limit in limits.items():
            if name in inputs and inputs[name].view(np.uint32).max() >= limit:  # unsigned, to catch negatives too
                raise PassError(
                    f"{graph.name} was given an index in {name} that is outside 0 to {limit - 1}. This is a bug in "
                    "la-neuron: please report it"
                )

    @abstractmethod
    def _decode(self, graph: Graph, inputs: Inputs) -> GraphOutput: ...

    @abstractmethod
    def _copy(self, graph: Graph, inputs: Inputs) -> None: ...
