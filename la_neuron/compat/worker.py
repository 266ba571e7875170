"""`LocateAnythingWorker`: the official worker's methods, arguments, defaults and return shapes."""

import re
from collections.abc import Iterable, Sequence
from contextlib import closing
from typing import Any

from la_neuron.compat.generation import Generation, counters, generate, notice_unused, official_settings, open_model
from la_neuron.compat.requests import PLACEHOLDER, OfficialRequest, read_batch_entry, read_request, task_prompt
from la_neuron.core.errors import InputError, LaNeuronError, SettingsError
from la_neuron.core.results.boxes import MAX_COORDINATE
from la_neuron.engine.checkpoint.source import PathLike
from la_neuron.engine.detector import NeuronDetector

Reply = dict[str, Any]


class LocateAnythingWorker:
    """`model_path` is a checkpoint, a hub id, a compiled artifact or a `NeuronDetector`.

    The same call gives the same answer. For another draw, set `worker.seed`.
    """

    def __init__(
        self,
        model_path: PathLike | NeuronDetector,
        device: object = "cuda",
        dtype: object = "bfloat16",
        use_batch_runtime: bool = False,
        attn: str = "la_flash",
        vision_attn: str = "auto",
        scheduler: str = "pipeline",
        group_size: int = 0,
        strict_attn: bool = False,
    ) -> None:
        notice_unused(
            attn=attn != "la_flash" and attn,
            vision_attn=vision_attn != "auto" and vision_attn,
            scheduler=scheduler != "pipeline" and scheduler,
            group_size=group_size,
            strict_attn=strict_attn,
        )
        self.detector = model_path if isinstance(model_path, NeuronDetector) else open_model(model_path, device, dtype)
        self.use_batch_runtime = use_batch_runtime
        self.seed = 0

    def predict(
        self,
        image: Any,
        question: str,
        generation_mode: str = "hybrid",
        max_new_tokens: int = 2048,
        temperature: float = 0.7,
        top_p: float | None = 0.9,
        top_k: int | None = 0,
        repetition_penalty: float = 1.1,
        verbose: bool = True,
        visual_prompt: Any = None,
        visual_prompt_box: Sequence[float] | None = None,
        visual_prompt_box_format: str = "normalized_1000",
        replace_text: str | None = None,
    ) -> Reply:
        """`{"answer": text}`. With `verbose` it also has `history` and `stats`, which is printed too."""
        request = read_request(
            image, question, visual_prompt, visual_prompt_box, visual_prompt_box_format, replace_text
        )
        settings = (generation_mode, max_new_tokens, temperature, top_p, top_k, repetition_penalty)
        return self._replies([request], settings, verbose)[0]

    def predict_batch(
        self,
        requests: Iterable[Any],
        generation_mode: str = "hybrid",
        max_new_tokens: int = 2048,
        temperature: float = 0.7,
        top_p: float | None = 0.9,
        top_k: int | None = 0,
        repetition_penalty: float = 1.1,
        scheduler: str | None = None,
        group_size: int | None = None,
        verbose: bool = True,
    ) -> list[Reply]:
        """A reply for each `(image, question)`, `(image, question, visual_prompt)` or dict, in order."""
        notice_unused(scheduler=scheduler, group_size=group_size)
        settings = (generation_mode, max_new_tokens, temperature, top_p, top_k, repetition_penalty)
        return self._replies(map(read_batch_entry, requests), settings, verbose)

    def _replies(self, requests: Iterable[OfficialRequest], values: tuple[Any, ...], verbose: bool) -> list[Reply]:
        names = ("generation_mode", "max_new_tokens", "temperature", "top_p", "top_k", "repetition_penalty")
        settings = official_settings(dict(zip(names, values, strict=True), seed=self.seed))
        in_batch_runtime = self.use_batch_runtime
        if in_batch_runtime:  # it takes no visual prompts, so the official worker runs a batch that has one without it
            requests = list(requests)
            in_batch_runtime = not any(request.has_examples for request in requests)
        if in_batch_runtime and settings.generation_mode != "hybrid":
            raise SettingsError(
                "use_batch_runtime is for hybrid mode only. Leave it off: batches run just as fast without it"
            )
        generations = []
        with closing(generate(self.detector, requests, settings)) as outcomes:
            for outcome in outcomes:
                if isinstance(outcome, LaNeuronError):
                    raise outcome
                generations.append(outcome)
        if not (verbose and generations):
            return [{"answer": each.answer} for each in generations]
        if in_batch_runtime:
            stats = _printed_stats(generations)
            return [{"answer": each.answer, "stats": stats} for each in generations]
        return [
            {"answer": each.answer, "history": each.history, "stats": _printed_stats([each])} for each in generations
        ]

    def detect(self, image: Any, categories: Iterable[str], **kwargs: Any) -> Reply:
        return self.predict(image, task_prompt("detect", categories), **kwargs)

    def detect_batch(self, requests: Iterable[Any], **kwargs: Any) -> list[Reply]:
        """For pairs of an image and its categories: a list, or a string joined by `</c>`."""
        return self.predict_batch(map(_with_detect_prompt, requests), **kwargs)

    def ground_single(self, image: Any, phrase: str, **kwargs: Any) -> Reply:
        return self.predict(image, task_prompt("ground_single", phrase), **kwargs)

    def ground_multi(self, image: Any, phrase: str, **kwargs: Any) -> Reply:
        return self.predict(image, task_prompt("ground_multi", phrase), **kwargs)

    def ground_text(self, image: Any, phrase: str, **kwargs: Any) -> Reply:
        return self.predict(image, task_prompt("ground_text", phrase), **kwargs)

    def detect_text(self, image: Any, **kwargs: Any) -> Reply:
        return self.predict(image, task_prompt("detect_text"), **kwargs)

    def ground_gui(self, image: Any, phrase: str, output_type: str = "box", **kwargs: Any) -> Reply:
        return self.predict(image, task_prompt("point" if output_type == "point" else "ground_gui", phrase), **kwargs)

    def point(self, image: Any, phrase: str, **kwargs: Any) -> Reply:
        return self.predict(image, task_prompt("point", phrase), **kwargs)

    def detect_visual_prompt(
        self,
        image: Any,
        visual_prompt: Any = None,
        visual_prompt_box: Sequence[float] | None = None,
        visual_prompt_box_format: str = "normalized_1000",
        **kwargs: Any,
    ) -> Reply:
        """The public weights are not trained for this; fine-tunes can be."""
        return self.predict(
            image,
            task_prompt("visual_prompt", PLACEHOLDER),
            visual_prompt=visual_prompt,
            visual_prompt_box=visual_prompt_box,
            visual_prompt_box_format=visual_prompt_box_format,
            **kwargs,
        )

    @staticmethod
    def parse_boxes(answer: str, image_width: float, image_height: float) -> list[dict[str, float]]:
        """In pixels, exactly as written: no labels, no ordering of corners. `la_neuron.parse_answer` has both."""
        return _scaled(answer, ("x1", "y1", "x2", "y2"), (image_width, image_height) * 2)

    @staticmethod
    def parse_points(answer: str, image_width: float, image_height: float) -> list[dict[str, float]]:
        return _scaled(answer, ("x", "y"), (image_width, image_height))


def _with_detect_prompt(request: object) -> tuple[Any, str]:
    if not isinstance(request, tuple | list) or len(request) != 2:
        raise InputError(f"a request should be (image, categories), not {request!r:.80}")
    return request[0], task_prompt("detect", request[1])


def _printed_stats(generations: list[Generation]) -> str:
    stats = "\nStatistic Info, " + "; ".join(f"{name}={value}" for name, value in counters(generations).items()) + "\n"
    print(stats)
    return stats


def _scaled(answer: str, keys: tuple[str, ...], sides: tuple[float, ...]) -> list[dict[str, float]]:
    return [
        {key: int(value) / MAX_COORDINATE * side for key, value, side in zip(keys, values, sides, strict=True)}
        for values in re.findall("<box>" + "<([0-9]{1,9})>" * len(keys) + "</box>", answer)
    ]
