"""The workloads of `bench`, and their timing on a detector and on the code that a checkpoint carries."""

import contextlib
import queue
import resource
import sys
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import psutil
from PIL import Image

from la_neuron.cli.tools.cost import inf2_seconds
from la_neuron.core.errors import CheckpointError, LaNeuronWarning, SettingsError
from la_neuron.core.images.picture import Picture
from la_neuron.core.queries.tasks import TASKS, parse_settings
from la_neuron.core.stats import Stats
from la_neuron.core.storage.s3 import s3_address
from la_neuron.demo import LABELS, SAMPLE_PICTURE
from la_neuron.engine.artifact.manifest import checked_dtype
from la_neuron.engine.artifact.options import choose_build
from la_neuron.engine.backends.registry import open_source
from la_neuron.engine.backends.static import StaticBackend
from la_neuron.engine.calls.call import Call
from la_neuron.engine.checkpoint.config import RELEASE
from la_neuron.engine.checkpoint.source import MODEL_FILES, locate
from la_neuron.engine.detector import NeuronDetector

if TYPE_CHECKING:
    from torch import Tensor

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


def _scenes() -> Workload:
    """Each is another crop, so that no cache helps."""
    picture = _picture()
    crops = [(left, top, *picture.size) for left in range(16) for top in range(16)]
    return Workload([(picture.resize((640, 480), box=crop), list(LABELS)) for crop in crops])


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
    "scenes": _scenes,
}
USUAL_WORKLOADS = [name for name in WORKLOADS if name != "scenes"]  # which would take the real model hours on a CPU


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
    inf2_seconds: float | None = None  # an estimate, for the passes that were run, if an inf2 has their like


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
    from la_neuron.engine.backends.cpu import CpuBackend

    if stray := sorted(options.keys() & {"cores", "device", "max_patches"}):
        raise SettingsError(f"--rehearse runs on the CPU with the profile's sizes, so leave out {stray[0]}")
    source, build = open_source(model, options.pop("lora", None)), choose_build(RELEASE, "inf2", profile)
    dtype = checked_dtype(options.pop("dtype")) if "dtype" in options else None
    backend = CpuBackend(source, dtype, build.buckets, options.pop("quantize", None))
    backend.name += f" as an inf2 with the profile {profile}"
    backend.plan, backend.pass_cost = build.plan, build.pass_cost
    return NeuronDetector(backend, **options)


def time_trial(detector: NeuronDetector, trial: Trial, before_each: Callable[[], object] = lambda: None) -> Timing:
    workload, timing = WORKLOADS[trial.workload](), Timing()

    def follow(request: Request, started: float) -> tuple[Call, list[float], queue.SimpleQueue[float]]:
        boxes: list[float] = []
        ended: queue.SimpleQueue[float] = queue.SimpleQueue()
        call = detector.submit(
            *request, on_detection=lambda _: boxes.append(time.perf_counter() - started), **trial.settings
        )
        call.future.add_done_callback(lambda _: ended.put(time.perf_counter() - started))
        return call, boxes, ended

    for _ in range(trial.repeats):
        detector.clear_caches()
        detector.detect_batch(workload.earlier, progress=False, **trial.settings)
        before_each()
        before, started = detector.stats, time.perf_counter()
        followed = [follow(request, started) for request in workload.requests]
        results = [call.result() for call, _, _ in followed]
        timing.seconds.append(time.perf_counter() - started)
        timing.latencies += [ended.get() for _, _, ended in followed]
        timing.first_boxes += [boxes[0] for _, boxes, _ in followed if boxes]
        timing.answers += [result.answer for result in results]
        timing.boxes += sum(map(len, results))
        timing.stats += detector.stats - before
    if isinstance(backend := detector.engine.backend, StaticBackend):
        timing.inf2_seconds = inf2_seconds(backend.plan, timing.stats.passes)
    return timing


class OwnCode:
    """The only place in the package that runs a checkpoint's code, and only `bench --baseline` leads here."""

    def __init__(self, checkpoint: str, dtype: str, device: str) -> None:
        import torch
        from transformers import AutoModel, AutoProcessor

        self._dtype, self._device = getattr(torch, dtype), device
        on_gpu = {"attn_implementation": "sdpa"} if is_gpu(device) else {}
        if s3_address(checkpoint):
            checkpoint = str(locate(checkpoint, [*MODEL_FILES, "*.py", "*.jinja"]))
        try:
            self._processor = AutoProcessor.from_pretrained(checkpoint, trust_remote_code=True)
            model = AutoModel.from_pretrained(checkpoint, dtype=self._dtype, trust_remote_code=True, **on_gpu)
        except (OSError, ImportError, ValueError) as cause:
            raise CheckpointError(
                "the baseline needs a checkpoint that includes its Python model code, and the packages which that "
                f"code imports: {cause}"
            ) from None
        self._model = model.to(device).eval()
        if on_gpu:
            fuse_vision_attention(model)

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


def is_gpu(device: str) -> bool:
    return device.startswith("cuda")


def fuse_vision_attention(model: Any) -> None:
    """The official call of SDPA has a dense mask and 3-D inputs, which keep it from every fused kernel."""
    import torch

    def fused(queries: "Tensor", keys: "Tensor", values: "Tensor", **_: object) -> "Tensor":
        """For one image, which is all that a workload's prompt has."""
        queries, keys, values = (each.transpose(0, 1)[None] for each in (queries, keys, values))
        return torch.nn.functional.scaled_dot_product_attention(queries, keys, values)[0].transpose(0, 1).flatten(1)

    try:
        sys.modules[type(model.vision_model).__module__].VL_VISION_ATTENTION_FUNCTIONS["sdpa"] = fused
    except AttributeError as cause:
        raise CheckpointError(
            f"the baseline's vision encoder is not the official one, so it cannot be fused: {cause}"
        ) from None


def time_baseline(checkpoint: str, dtype: str, device: str, trials: list[Trial]) -> Run:
    with contextlib.redirect_stdout(sys.stderr):
        code = OwnCode(checkpoint, dtype, device)
        code.answer(WORKLOADS["picture"]().requests[0], FIRST_CALL)
        first_answer, timings = _process_age(), [_time_trial(code, trial) for trial in trials]
        return Run(f"baseline, {dtype}{', fused' * is_gpu(device)}", timings, peak_bytes(), first_answer)


def _time_trial(code: OwnCode, trial: Trial) -> Timing:
    workload, timing = WORKLOADS[trial.workload](), Timing()
    for _ in range(trial.repeats):
        started = time.perf_counter()
        timing.answers += [code.answer(request, trial.settings) for request in workload.requests]
        timing.seconds.append(time.perf_counter() - started)
    return timing
