"""The workloads of `bench`, and their timing on a detector and on the code that a checkpoint carries."""

import contextlib
import resource
import sys
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import psutil
from PIL import Image

from la_neuron.artifact.manifest import checked_dtype
from la_neuron.artifact.options import choose_build
from la_neuron.backends.registry import open_source
from la_neuron.checkpoint.config import RELEASE
from la_neuron.checkpoint.source import MODEL_FILES, locate
from la_neuron.demo import LABELS, SAMPLE_PICTURE
from la_neuron.detector import NeuronDetector
from la_neuron.errors import CheckpointError, LaNeuronWarning, SettingsError
from la_neuron.inputs.picture import Picture
from la_neuron.results.result import Result
from la_neuron.s3 import s3_address
from la_neuron.stats import Stats
from la_neuron.tasks.spec import TASKS, parse_settings
from la_neuron.tools.cost import inf2_seconds

COLOURED = ("red circle", "green square", "blue triangle", "yellow diamond")
PHOTO_SIZES = ((640, 480), (448, 448), (500, 375), (320, 240), (427, 640), (640, 360), (224, 224), (800, 600))
ABSENT = (
    ("apple", "bottle", "bridge", "camera", "chair", "cloud", "door", "guitar", "hammer", "horse"),
    ("kettle", "ladder", "lamp", "pencil", "shoe", "spoon", "tent", "violin", "window"),
)

FIRST_CALL: dict[str, Any] = {"temperature": 0, "max_new_tokens": 96}  # it also pages in the code and the weights

Request = tuple[Image.Image, list[str]]


@dataclass(frozen=True)
class Workload:
    requests: list[Request]  # all arrive at once
    earlier: list[Request] = field(default_factory=list)  # answered before the clock starts


def _picture() -> Image.Image:
    return Picture(SAMPLE_PICTURE).upright


def _screen() -> Image.Image:
    screen = Image.new("RGB", (1920, 1080), "white")
    screen.paste(_picture().resize((1080, 1080)), (420, 0))
    return screen


def _prompts() -> Workload:
    picture = _picture()
    return Workload([(picture, [label]) for label in LABELS + COLOURED])


def _queue() -> Workload:
    turns = (Image.Transpose.FLIP_LEFT_RIGHT, Image.Transpose.TRANSPOSE)
    return Workload([(_picture().transpose(turn).resize(size), list(LABELS)) for turn in turns for size in PHOTO_SIZES])


def _labels() -> Workload:
    absent = [f"{kind}{name}" for kind in ("", "toy ", "broken ", "wooden ") for names in ABSENT for name in names]
    return Workload([(_picture(), [*LABELS, *absent])])


WORKLOADS: dict[str, Callable[[], Workload]] = {
    "picture": lambda: Workload([(_picture(), list(LABELS))]),
    "prompts": _prompts,
    "queue": _queue,
    "screen": lambda: Workload([(_screen(), ["circle"])]),
    "screen-again": lambda: Workload([(_screen(), ["square"])], earlier=[(_screen(), ["circle"])]),
    "labels": _labels,
}


@dataclass(frozen=True)
class Trial:
    workload: str
    settings: dict[str, Any]
    repeats: int

    @property
    def name(self) -> str:
        return f"{self.workload}:{self.settings['generation_mode']}"


@dataclass
class Timing:
    """Over all the repeats of a trial. A request's times count from when the whole workload arrived."""

    seconds: list[float] = field(default_factory=list)  # of each repeat
    latencies: list[float] = field(default_factory=list)
    first_boxes: list[float] = field(default_factory=list)
    answers: list[str] = field(default_factory=list)
    boxes: int = 0
    stats: Stats = field(default_factory=Stats)
    inf2_seconds: float = 0.0  # an estimate, for the passes that were run


@dataclass(frozen=True)
class Run:
    description: str
    timings: list[Timing]
    peak_bytes: int
    first_answer: float  # seconds from the start of its process to the answer for `picture`


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _process_age() -> float:
    return time.time() - psutil.Process().create_time()


def time_model(model: str, options: dict[str, Any], trials: list[Trial], rehearsed: str | None = None) -> Run:
    opened = partial(_rehearsal, rehearsed) if rehearsed else partial(NeuronDetector.open, progress=True)
    with opened(model, **options) as detector, warnings.catch_warnings():
        warnings.simplefilter("ignore", LaNeuronWarning)
        detector.detect(*WORKLOADS["picture"]().requests[0], **FIRST_CALL, guards=False, ask_again=False)
        first_answer, timings = _process_age(), [time_trial(detector, trial) for trial in trials]
        return Run(repr(detector), timings, peak_bytes(), first_answer)


def _rehearsal(profile: str, model: str, **options: Any) -> NeuronDetector:
    """It runs the very passes that an inf2 would: that profile's padded graphs, with lookahead at the chip's cost."""
    from la_neuron.backends.cpu import CpuBackend

    if stray := sorted(options.keys() & {"cores", "device", "max_patches"}):
        raise SettingsError(f"--rehearse runs on the CPU with the profile's sizes, so leave out {stray[0]}")
    source, build = open_source(model, options.pop("lora", None)), choose_build(RELEASE, "inf2", profile)
    dtype = checked_dtype(options.pop("dtype")) if "dtype" in options else None
    backend = CpuBackend(source, dtype, build.buckets, options.pop("quantize", None))
    backend.name += f" as an inf2 with the profile {profile}"
    backend.plan, backend.pass_cost = build.plan, build.pass_cost
    return NeuronDetector(backend, **options)


def time_trial(detector: NeuronDetector, trial: Trial) -> Timing:
    workload, timing = WORKLOADS[trial.workload](), Timing()

    def follow(request: Request, started: float) -> Result:
        first_box = None
        for event in detector.stream(*request, **trial.settings):
            if first_box is None and not isinstance(event, Result):
                first_box = time.perf_counter() - started
        timing.latencies.append(time.perf_counter() - started)
        timing.first_boxes += [] if first_box is None else [first_box]
        assert isinstance(event, Result)
        return event

    for _ in range(trial.repeats):
        detector.clear_caches()
        detector.detect_batch(workload.earlier, progress=False, **trial.settings)
        before, count = detector.stats, len(workload.requests)
        with ThreadPoolExecutor(count) as callers:
            started = time.perf_counter()
            results = list(callers.map(follow, workload.requests, [started] * count))
            timing.seconds.append(time.perf_counter() - started)
        timing.answers += [result.answer for result in results]
        timing.boxes += sum(map(len, results))
        timing.stats += detector.stats - before
    timing.inf2_seconds = inf2_seconds(detector.engine.backend.plan, timing.stats.passes)
    return timing


class OwnCode:
    """The only place in the package that runs a checkpoint's code, and only `bench --baseline` leads here."""

    def __init__(self, checkpoint: str, dtype: str, device: str) -> None:
        import torch
        from transformers import AutoModel, AutoProcessor

        self._dtype, self._device = getattr(torch, dtype), device
        if s3_address(checkpoint):
            checkpoint = str(locate(checkpoint, [*MODEL_FILES, "*.py", "*.jinja"]))
        try:
            self._processor = AutoProcessor.from_pretrained(checkpoint, trust_remote_code=True)
            model = AutoModel.from_pretrained(checkpoint, dtype=self._dtype, trust_remote_code=True)
        except (OSError, ImportError, ValueError) as cause:
            raise CheckpointError(
                "the baseline needs a checkpoint that includes its Python model code, and the packages which that "
                f"code imports: {cause}"
            ) from None
        self._model = model.to(device).eval()

    def answer(self, request: Request, given: dict[str, Any]) -> str:
        import torch

        image, labels = request
        text = f"{TASKS['detect'].opening}{'</c>'.join(labels)}."
        turn = {"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": text}]}
        prompt = self._processor.py_apply_chat_template([turn], tokenize=False, add_generation_prompt=True)
        inputs = dict(self._processor(text=[prompt], images=[image], return_tensors="pt").to(self._device))
        inputs["pixel_values"] = inputs["pixel_values"].to(self._dtype)
        names = {"generation_mode", "temperature", "top_p", "top_k", "repetition_penalty", "max_new_tokens"}
        settings = parse_settings("detect", given).model_dump(include=names)
        with torch.no_grad():
            return self._model.generate(**inputs, **settings, tokenizer=self._processor.tokenizer, use_cache=True)


def time_baseline(checkpoint: str, dtype: str, device: str, trials: list[Trial]) -> Run:
    with contextlib.redirect_stdout(sys.stderr):
        code = OwnCode(checkpoint, dtype, device)
        code.answer(WORKLOADS["picture"]().requests[0], FIRST_CALL)
        first_answer, timings = _process_age(), [_time_trial(code, trial) for trial in trials]
        return Run(f"baseline, {dtype}", timings, peak_bytes(), first_answer)


def _time_trial(code: OwnCode, trial: Trial) -> Timing:
    workload, timing = WORKLOADS[trial.workload](), Timing()
    for _ in range(trial.repeats):
        started = time.perf_counter()
        timing.answers += [code.answer(request, trial.settings) for request in workload.requests]
        timing.seconds.append(time.perf_counter() - started)
    return timing
