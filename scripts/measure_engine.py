"""Measures how well the host feeds an accelerator, with none at hand. docs/reference/performance.md has the figures.

The CUDA back end's own host code runs, on a card that computes nothing: a graph only takes time, and its logits are
recalled from an earlier run of the model on the CPU. So the cost of CUDA's own calls is not counted.

python -m scripts.measure_engine [--scenes N] [--slots N] [--model CHECKPOINT]
"""

import argparse
import random
import statistics
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from la_neuron import LaNeuronWarning, NeuronDetector, demo
from la_neuron.core.images.sizing import ModelImage
from la_neuron.engine.backends.base import ANY_TIME, DecoderOutput, Entry, SlotCopy, Turn, VisionOutput
from la_neuron.engine.backends.cpu import CpuBackend
from la_neuron.engine.backends.cuda.backend import CudaBackend
from la_neuron.engine.backends.cuda.memory import CHUNK_ROWS
from la_neuron.engine.checkpoint.config import WINDOW
from la_neuron.engine.checkpoint.source import Checkpoint
from la_neuron.engine.hardware import HEAD_SHARE
from la_neuron.engine.profiles import MAX_WINDOW_ROWS, Profile
from scripts.scenes import KINDS, make_scene

# They add up to about 15 ms for a 640×480 scene, a third of it in the vision encoder.
PATCH_SECONDS, ROW_SECONDS = 3e-6, 16e-6
REPEATS = 5
KEYED_TOKENS = 30  # a row is known by its position, and by this many tokens before it
SETTINGS: dict[str, Any] = {"ask_again": False, "max_new_tokens": 96, "progress": False}

Row = tuple[np.ndarray, Callable[[], np.ndarray]]  # its summary, and the way to fetch it in full


class IdleCard:
    """Its marks are the times at which the work before them will have ended."""

    name, device = "simulated", torch.device("meta")
    _ends_at = 0.0

    def spend(self, seconds: float) -> None:
        self._ends_at = self.mark() + seconds

    def queueing(self) -> AbstractContextManager[None]:
        return nullcontext()

    def settle(self) -> None:
        """Nothing was loaded."""

    def pinned(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype)

    def mark(self) -> float:
        self._ends_at = max(self._ends_at, time.monotonic())
        return self._ends_at

    def seconds_between(self, start: float, end: float) -> float:
        time.sleep(max(0.0, end - time.monotonic()))
        return end - start


class Recall:
    """The logits that lead to each image's answer. Rows that follow a wrong draft decide nothing, so any will do."""

    def __init__(self) -> None:
        self._rows: dict[object, list[Row]] = {}
        self._any: dict[bool, list[Row]] = {}  # a window, and a causal row
        self._images: dict[int, bytes] = {}  # by the id of their features
        self._held: dict[int, tuple[bytes, list[int]]] = {}  # by slot: its image and its tokens

    def note_images(self, images: Sequence[ModelImage], output: VisionOutput) -> VisionOutput:
        self._images.update((id(features), image.key) for features, image in zip(output.features, images, strict=True))
        return replace(output, non_finite=[])

    def record(self, entries: Sequence[Entry], output: DecoderOutput) -> DecoderOutput:
        assert output.fetch_row
        rows = ((summary, partial(output.fetch_row, row)) for row, summary in enumerate(output.logits))
        for key in self._keys(entries):
            self._rows[key] = self._any[key[-1]] = list(islice(rows, WINDOW if key[-1] else 1))
        return output

    def rows(self, entries: Sequence[Entry]) -> list[Row]:
        return [row for key in self._keys(entries) for row in self._rows.get(key) or self._any[key[-1]]]

    def _keys(self, entries: Sequence[Entry]) -> Iterator[tuple[bytes, tuple[int, ...], bool]]:
        """Of each causal row that is read, and of each window. Every prompt has its own image, in one chunk."""
        for slot, step, _, _, images in entries:
            image, held = (self._images[id(images[0][1])], [0] * step.start) if images else self._held[slot]
            tokens = held[: step.start] + step.tokens
            self._held[slot] = image, tokens
            ends = [*((at + 1, False) for at in step.reads), *((at, True) for at in step.windows)]
            yield from ((image, (end, *tokens[end - KEYED_TOKENS : end]), is_window) for end, is_window in ends)


class RecordingBackend(CpuBackend):
    recall: Recall

    def run_vision(self, images: Sequence[ModelImage], turn: Turn = ANY_TIME) -> VisionOutput:
        return self.recall.note_images(images, super().run_vision(images, turn))

    def run_decoder(
        self, entries: Sequence[Entry], copies: Sequence[SlotCopy] = (), turn: Turn = ANY_TIME
    ) -> DecoderOutput:
        return self.recall.record(entries, super().run_decoder(entries, copies, turn))


class SimulatedBackend(CudaBackend):
    def __init__(self, source: Checkpoint, limits: Profile, recall: Recall) -> None:
        self._recall, self._idle = recall, IdleCard()
        super().__init__(source, self._idle, "float32", limits)  # type: ignore[arg-type]

    def _graph(self, run: Callable[[int], None], rows: int) -> Callable[[], None]:
        seconds = {
            self._run_vision: PATCH_SECONDS * rows,
            self._run_layers: ROW_SECONDS * self.pass_cost(rows),
            self._run_head: ROW_SECONDS * HEAD_SHARE * rows,
        }
        return lambda: self._idle.spend(seconds[run])

    def _download(self, tensor: Tensor) -> Tensor:
        return torch.empty(tensor.shape, dtype=tensor.dtype)

    def run_vision(self, images: Sequence[ModelImage], turn: Turn = ANY_TIME) -> VisionOutput:
        return self._recall.note_images(images, super().run_vision(images, turn))

    def run_decoder(
        self, entries: Sequence[Entry], copies: Sequence[SlotCopy] = (), turn: Turn = ANY_TIME
    ) -> DecoderOutput:
        rows: list[Row] = []

        @contextmanager
        def recalling() -> Iterator[None]:
            with turn:
                yield
                rows.extend(self._recall.rows(entries))

        output = super().run_decoder(entries, copies, recalling())
        output.logits[:] = [summary for summary, _ in rows]
        return replace(output, fetch_row=lambda row: rows[row][1](), non_finite=[])


class Figures(NamedTuple):
    """Times are in milliseconds an image."""

    images_a_second: float
    device: float
    busy_share: float
    engine_thread: float
    all_threads: float


def scenes(count: int) -> list[Image.Image]:
    rng = random.Random(0)
    return [make_scene(rng, (640, 480), 5).image for _ in range(count)]


def simulated(model: str, slots: int, images: list[Image.Image]) -> tuple[NeuronDetector, list[str]]:
    """A detector that can answer for those images, and the answers that the model gave."""
    sizes = {"patches": 8192, "context_rows": CHUNK_ROWS, "window_rows": MAX_WINDOW_ROWS, "cache_length": 4096}
    source, limits = Checkpoint(model), Profile.model_validate(sizes | {"slots": slots})
    recorder = RecordingBackend(source, "float32", limits)
    recorder.recall = Recall()
    with NeuronDetector(recorder, slots=1) as detector:
        answers = [result.answer for result in detector.detect_batch(images, KINDS, speculate=False, **SETTINGS)]
    # With no encoder cache, a scene that comes again is encoded again.
    return NeuronDetector(SimulatedBackend(source, limits, recorder.recall), feature_cache_bytes=0), answers


def timed_run(detector: NeuronDetector, images: list[Image.Image], answers: list[str]) -> Figures:
    def clocks() -> np.ndarray:
        on_device = sum(detector.stats.seconds.get(phase, 0) for phase in ("vision", "context", "decode"))
        return np.array(
            [time.monotonic(), on_device, detector.engine._between_passes(time.thread_time), time.process_time()]
        )

    detector.clear_caches()
    before = clocks()
    results = detector.detect_batch(images, KINDS, **SETTINGS)
    wall, device, engine, everything = (1000 * (clocks() - before) / len(images)).tolist()
    if [result.answer for result in results] != answers:
        raise SystemExit("the answers are not the model's, so the times mean nothing")
    return Figures(1000 / wall, device, device / wall, engine, everything)


def main() -> None:
    parser = argparse.ArgumentParser(description="Measures how well the host feeds a simulated accelerator.")
    parser.add_argument("--model", default=demo.CHECKPOINT, help="a checkpoint (default: the demo model)")
    parser.add_argument("--scenes", type=int, default=256)
    parser.add_argument("--slots", type=int, default=32)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", LaNeuronWarning)
    torch.set_num_threads(1)
    images = scenes(arguments.scenes)
    detector, answers = simulated(arguments.model, arguments.slots, images)
    with detector:
        for times, repeats in ((1, REPEATS), (10, 1)):
            runs = [timed_run(detector, times * images, times * answers) for _ in range(repeats)]
            found = Figures(*map(statistics.median, zip(*runs, strict=True)))
            print(
                f"{times * len(images):,} scenes: {found.images_a_second:.1f} a second. The device needs "
                f"{found.device:.1f} ms an image, and is busy {found.busy_share:.0%} of the time. The engine's thread "
                f"takes {found.engine_thread:.2f} ms an image, and all threads {found.all_threads:.1f}"
            )


if __name__ == "__main__":
    main()
