"""Answers as the official code gives them: one prompt each, no guards, the official image size, and every step."""

import warnings
from collections.abc import Generator, Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from typing import Any

from la_neuron.compat.requests import OfficialRequest
from la_neuron.core.base_call import in_order
from la_neuron.core.errors import LaNeuronError, LaNeuronWarning, SettingsError, require_engine
from la_neuron.core.images.sizing import official_sizes
from la_neuron.core.queries.tasks import TaskSpec
from la_neuron.core.settings import DecodeSettings
from la_neuron.core.stats import Stats
from la_neuron.core.validation import validated
from la_neuron.engine.backends.registry import holds_artifact
from la_neuron.engine.calls.call import Call
from la_neuron.engine.calls.completions import Completion
from la_neuron.engine.checkpoint.source import ModelSource, PathLike
from la_neuron.engine.detector import NeuronDetector
from la_neuron.engine.profiles import MAX_PATCHES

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
            f"ignoring {', '.join(given)}: la-neuron has one attention implementation and one scheduler, and batches "
            "requests automatically",
            LaNeuronWarning,
            stacklevel=3,
        )


def open_model(model: PathLike, device: object, dtype: object, lora: PathLike | None = None) -> NeuronDetector:
    """An artifact has its own device and dtype. A checkpoint is never scaled below its own patch limit."""
    if holds_artifact(model):
        return NeuronDetector.open(model, lora=lora)

    require_engine()
    import torch

    if str(device).startswith("cuda") and not torch.cuda.is_available():
        warnings.warn(
            "there is no CUDA device, so the model runs on the CPU. For Neuron, give a compiled artifact",
            LaNeuronWarning,
            stacklevel=3,
        )
        device, dtype = "cpu", "float32" if str(dtype).endswith("32") else None
    return NeuronDetector.from_checkpoint(model, str(device), dtype=dtype, max_patches=MAX_PATCHES, lora=lora)


def official_settings(given: Mapping[str, Any]) -> DecodeSettings:
    return validated(DecodeSettings, {**given, "guards": False}, SettingsError, "settings")


def generate(
    detector: NeuronDetector, requests: Iterable[OfficialRequest | LaNeuronError], settings: DecodeSettings
) -> Generator[Generation | LaNeuronError, None, None]:
    """In order, each request's answer or its own error. Only a dead device raises."""

    def submit(request: OfficialRequest | LaNeuronError) -> Call | LaNeuronError:
        if isinstance(request, LaNeuronError):
            return request
        return detector.submit(request.picture, TaskSpec("predict", (), request.wording), **dict(settings))

    calls = ((call, call) for call in map(submit, requests))
    with closing(in_order(calls, AHEAD_PER_SLOT * detector.engine.slots)) as outcomes:
        for call, outcome in outcomes:
            if isinstance(outcome, LaNeuronError):
                yield outcome
            elif isinstance(call, Call):
                yield _generation(call.completions[0], outcome.stats, detector.engine.source)


def _generation(completion: Completion, stats: Stats, source: ModelSource) -> Generation:
    config, tokens = source.config, iter(completion.token_ids)
    official = official_sizes(
        completion.prompt.size, config.preprocessor.in_token_limit, config.vision_config.patch_size
    )
    if official and completion.shrunk_to not in (None, official[1]):
        message = (
            "an image was scaled below its official size to fit the largest vision bucket. To avoid that, compile "
            "with larger `patches` in the bucket profile"
        )
        warnings.warn(message, LaNeuronWarning, stacklevel=2)
    if completion.stop_reason == "cache_full":
        message = (
            "an answer was cut off because the KV cache was full. Compile with a longer cache_length in the bucket "
            "profile"
        )
        warnings.warn(message, LaNeuronWarning, stacklevel=2)
    return Generation(
        completion.answer,
        [
            ("mtp" if is_window else "ar", source.tokenizer.decode(list(islice(tokens, count))))
            for is_window, count in completion.steps
        ],
        tokens=len(completion.token_ids),
        boxes=completion.token_ids.count(config.box_start_token_id),
        fallbacks=stats.fallbacks,
        prefill_seconds=stats.seconds.get("vision", 0.0) + stats.seconds.get("context", 0.0),
        started=completion.span[0],
        ended=completion.span[1],
    )
