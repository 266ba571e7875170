"""Answers as the official code gives them: one prompt each, no guards, the official image size, and every step."""

import time
import warnings
from collections import deque
from collections.abc import Generator, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from la_neuron.backends.loading import holds_artifact
from la_neuron.checkpoint.config import Markup
from la_neuron.checkpoint.source import PathLike
from la_neuron.compat.requests import OfficialRequest
from la_neuron.compiler.profile import MAX_PATCHES
from la_neuron.decoding.sequence import Sequence
from la_neuron.decoding.settings import DecodeSettings
from la_neuron.detector import NeuronDetector
from la_neuron.engine.engine import Engine
from la_neuron.engine.job import Job
from la_neuron.errors import DeviceError, LaNeuronError, LaNeuronWarning, SettingsError
from la_neuron.inputs.prompts import PromptBuilder
from la_neuron.inputs.resizing import official_sizes
from la_neuron.validation import validated

AHEAD_PER_SLOT = 2


@dataclass(frozen=True)
class Generation:
    answer: str
    history: list[tuple[str, str]]  # each step: "mtp" for a window or "ar" for one token, and its text
    tokens: int
    boxes: int  # None included, as the official counter has it
    fallbacks: int
    prefill_seconds: float
    started: float
    ended: float


def counters(generations: list[Generation]) -> dict[str, int | float]:
    """The official statistics, under their official names, of answers that ran together."""
    seconds = max(each.ended for each in generations) - min(each.started for each in generations)
    tokens, boxes = sum(each.tokens for each in generations), sum(each.boxes for each in generations)
    return {
        "num_tokens": tokens,
        "generate_time(s)": round(seconds, 4),
        "tps": round(tokens / seconds, 4),
        "forward_step": sum(len(each.history) for each in generations),
        "num_boxes": boxes,
        "bps": round(boxes / seconds, 4),
        "prefill_time": round(sum(each.prefill_seconds for each in generations), 4),
        "switch_to_ar": sum(each.fallbacks for each in generations),
    }


def notice_unused(**options: object) -> None:
    if given := [f"{name}={value!r}" for name, value in options.items() if value]:
        warnings.warn(
            f"ignoring {', '.join(given)}: la-neuron has one attention and one scheduler, which batches by itself",
            LaNeuronWarning,
            stacklevel=3,
        )


def open_model(model: PathLike, device: object, dtype: object) -> NeuronDetector:
    """An artifact has its own device and dtype. A checkpoint is never scaled below its own patch limit."""
    if holds_artifact(model):
        return NeuronDetector(model)

    import torch

    if str(device).startswith("cuda") and not torch.cuda.is_available():
        warnings.warn(
            "there is no CUDA device, so the model runs on the CPU in float32. For Neuron, give a compiled artifact",
            LaNeuronWarning,
            stacklevel=3,
        )
        device, dtype = "cpu", "float32"
    return NeuronDetector.from_checkpoint(model, str(device), dtype=dtype, max_patches=MAX_PATCHES)


def official_settings(given: Mapping[str, Any]) -> DecodeSettings:
    return validated(DecodeSettings, {**given, "guards": False}, SettingsError, "settings")


class _Steps:
    """Sorts an answer's tokens into the official loop's steps, of which a pass that speculates takes several."""

    def __init__(self, markup: Markup, slow: bool) -> None:
        self.taken: list[tuple[str, list[int]]] = []
        self.started = self.ended = time.perf_counter()
        self._box_end = markup.box_end
        self._slow = self._causal = slow
        self._tokens = self._fallbacks = 0

    def after_pass(self, sequence: Sequence) -> None:
        new = deque(each.token for each in sequence.answer[self._tokens :])
        while new and self._causal:
            self._causal = self._slow or new[0] != self._box_end
            self.taken.append(("ar", [new.popleft()]))
        if new:
            self.taken.append(("mtp", list(new)))
            self._causal = sequence.stats.fallbacks > self._fallbacks
        self._tokens, self._fallbacks = len(sequence.answer), sequence.stats.fallbacks
        self.ended = time.perf_counter()


class OfficialGenerator:
    def __init__(self, engine: Engine) -> None:
        source, profile = engine.backend.source, engine.backend.plan.profile
        self._engine = engine
        self._source = source
        self._markup = Markup(source.config)
        self._prompts = PromptBuilder(source.config, source.tokenizer, profile.patches[-1], profile.prompt_room)

    def generate(
        self, requests: Iterable[OfficialRequest | LaNeuronError], settings: DecodeSettings
    ) -> Generator[Generation | LaNeuronError, None, None]:
        """In order, each request's answer or its own error. Only a dead device raises."""
        line: deque[tuple[Job, _Steps] | LaNeuronError] = deque()
        try:
            for request in requests:
                line.append(request if isinstance(request, LaNeuronError) else self._start(request, settings))
                if len(line) >= AHEAD_PER_SLOT * self._engine.slots:
                    yield self._outcome(line[0])
                    line.popleft()
            while line:
                yield self._outcome(line[0])
                line.popleft()
        finally:
            if unfinished := [each[0] for each in line if isinstance(each, tuple)]:
                self._engine.cancel(unfinished)

    def _start(self, request: OfficialRequest, settings: DecodeSettings) -> tuple[Job, _Steps] | LaNeuronError:
        steps = _Steps(self._markup, settings.generation_mode == "slow")
        try:
            prompt = self._prompts.build(request.picture, request.wording)
        except LaNeuronError as error:
            return error
        config, seen = self._source.config, prompt.images[0][1].pixels.shape[1::-1]
        official = official_sizes(
            request.picture.size, config.preprocessor.in_token_limit, config.vision_config.patch_size
        )
        if official and official[1] != seen:
            warnings.warn(
                "an image was scaled below its official size to fit the buckets. Compile with larger ones to avoid it",
                LaNeuronWarning,
                stacklevel=2,
            )
        job = Job(prompt, self._engine.new_sequence(prompt, settings), id(self), on_progress=steps.after_pass)
        self._engine.submit([job])
        return job, steps

    def _outcome(self, started: tuple[Job, _Steps] | LaNeuronError) -> Generation | LaNeuronError:
        if isinstance(started, LaNeuronError):
            return started
        job, steps = started
        try:
            sequence = job.done.result()
        except DeviceError:
            raise
        except LaNeuronError as error:
            return error
        if sequence.stop_reason == "cache_full":
            warnings.warn(
                "an answer was cut off by a full cache. Compile with a longer cache_length",
                LaNeuronWarning,
                stacklevel=2,
            )
        tokens, seconds = [each.token for each in sequence.answer], sequence.stats.seconds
        decode = self._source.tokenizer.decode
        return Generation(
            decode(tokens),
            [(kind, decode(step)) for kind, step in steps.taken],
            tokens=len(tokens),
            boxes=tokens.count(self._markup.box),
            fallbacks=sequence.stats.fallbacks,
            prefill_seconds=seconds.get("vision", 0.0) + seconds.get("context", 0.0),
            started=steps.started + seconds.get("queue", 0.0),
            ended=steps.ended,
        )
