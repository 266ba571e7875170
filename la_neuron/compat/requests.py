"""Parses the requests of the official worker, and the JSON Lines of the official batch_infer.py."""

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from la_neuron.core.errors import InputError, LaNeuronError, LaNeuronWarning, PromptError
from la_neuron.core.images.picture import Picture
from la_neuron.core.images.reading import decoding, opened, orientation, refuse_oversized
from la_neuron.core.queries.tasks import TASKS
from la_neuron.core.queries.wording import Wording, own_wording, raw_wording
from la_neuron.core.storage.text import json_lines, text_lines
from la_neuron.core.validation import suggestion

PLACEHOLDER = "<visual_prompt>"
MARKERS = (PLACEHOLDER, "{visual_prompt}")
# The number that stands for a whole side. The official code lacks "normalized".
BOX_FORMATS = {"normalized_1000": 1000, "normalized_1": 1, "normalized": 1, "pixel": None}
_OPTIONAL_KEYS = ("visual_prompt", "visual_prompt_box", "visual_prompt_box_format", "replace_text")

LONGEST_SIDE = 1024  # that script shrinks images to this, which the worker does not


@dataclass(frozen=True)
class OfficialRequest:
    picture: Picture
    wording: Wording

    @property
    def has_examples(self) -> bool:
        return any(isinstance(part, Picture) for part in self.wording)


class TaskPrompt(str):
    """A question made from labels or a phrase, in which `<image-1>` is only text."""


def task_prompt(task: str, text: object = "") -> TaskPrompt:
    """Unlike `NeuronDetector`, the official code neither tidies nor splits what it is given."""
    parts: list[Any] = list(text) if isinstance(text, Iterable) and not isinstance(text, str) else [text]
    if not all(isinstance(part, str) for part in parts):
        raise PromptError(f"{task} needs text or a list of texts, not {text!r:.60}")
    return TaskPrompt(f"{TASKS[task].opening}{'</c>'.join(parts)}.")


def read_batch_entry(entry: object) -> OfficialRequest:
    if isinstance(entry, Mapping):
        given = {key: entry[key] for key in _OPTIONAL_KEYS if entry.get(key) is not None}
        given.setdefault("visual_prompt", entry.get("visual_prompt_image"))
        return read_request(entry.get("image"), entry.get("question") or entry.get("prompt"), **given)
    if not isinstance(entry, tuple | list) or len(entry) not in (2, 3):
        raise InputError(
            f"a request should be (image, question), (image, question, visual_prompt) or a dict, not {entry!r:.80}"
        )
    return read_request(*entry)


def read_request(
    image: Any,
    question: object,
    visual_prompt: Any = None,
    visual_prompt_box: Sequence[float] | None = None,
    visual_prompt_box_format: str = "normalized_1000",
    replace_text: str | None = None,
) -> OfficialRequest:
    if not isinstance(question, str):
        raise PromptError(f"a request needs a question, as text, not {question!r:.60}")
    picture, worded = as_stored(image), raw_wording if isinstance(question, TaskPrompt) else own_wording
    given = visual_prompt if isinstance(visual_prompt, list | tuple) else [visual_prompt]
    examples = [as_stored(each, on_white=False) for each in given if each is not None]
    if visual_prompt_box is not None:
        # A PIL image may be transparent, and its crop loses that as any example does.
        whole = as_stored(image, on_white=False) if isinstance(image, Image.Image) else picture
        examples.insert(0, _crop(whole, visual_prompt_box, _whole_side(visual_prompt_box_format)))
    if not examples:
        if PLACEHOLDER in question:
            raise PromptError("a visual prompt needs an example: give visual_prompt or visual_prompt_box")
        return OfficialRequest(picture, worded(question))
    if replace_text and replace_text not in question:
        raise PromptError(f"replace_text is {replace_text!r:.60}, which does not occur in the question")
    marker = replace_text or next((each for each in MARKERS if each in question), None)
    before, _, after = question.partition(marker) if marker else (f"{question}\nVisual prompt: ", "", "")
    # Only the first example takes the marker's place. The official chat template puts the others after the question.
    return OfficialRequest(picture, [*worded(before), examples[0], *worded(after), *examples[1:]])


def _crop(picture: Picture, box: Sequence[float], whole_side: int | None) -> Picture:
    """Never empty: a box that is too thin, or outside the image, gives the nearest row or column of pixels."""
    width, height = picture.size
    try:
        x1, y1, x2, y2 = (
            round(float(value) / whole_side * side if whole_side else float(value))
            for value, side in zip(box, (width, height) * 2, strict=True)
        )
    except (TypeError, ValueError, OverflowError):
        raise PromptError(f"visual_prompt_box should be four numbers, x1, y1, x2, y2, not {box!r:.60}") from None
    x1, y1 = min(max(x1, 0), width - 1), min(max(y1, 0), height - 1)
    return picture.crop((x1, y1, min(max(x2, x1 + 1), width), min(max(y2, y1 + 1), height)))


def _whole_side(box_format: str) -> int | None:
    if box_format not in BOX_FORMATS:
        hint = suggestion(str(box_format), list(BOX_FORMATS))
        raise PromptError(f"unknown visual_prompt_box_format {box_format!r:.40}: {hint}")
    return BOX_FORMATS[box_format]


def as_stored(image: Any, on_white: bool = True) -> Picture:
    """The official code ignores EXIF orientation, and its callers scale answers by the stored size. So this does."""
    if isinstance(image, str | os.PathLike | bytes):
        name = "the image" if isinstance(image, bytes) else str(image)
        with opened(image, name) as file:
            return Picture(_official_pixels(file, on_white), name)
    if isinstance(image, Image.Image):
        refuse_oversized(image.size, "the image")
        with decoding("the image"):
            return Picture(_official_pixels(image, on_white))
    return Picture(image)


def _official_pixels(image: Image.Image, on_white: bool) -> Image.Image:
    """Only RGBA goes on white, and not in a visual prompt's example. Anything else is converted as it is."""
    pixels = image.convert("RGBA" if on_white and image.mode == "RGBA" else "RGB")
    if orientation(pixels) is not None:
        warnings.warn(
            "an image has an EXIF orientation, which is ignored here as in the official code. "
            "NeuronDetector and `la-neuron detect` turn images upright",
            LaNeuronWarning,
            stacklevel=2,
        )
    return Image.frombytes(pixels.mode, pixels.size, pixels.tobytes())  # without its metadata


@dataclass(frozen=True)
class Row:
    image: str
    query: str | list[str]  # categories: joined by </c>, or a list

    def request(self) -> OfficialRequest | LaNeuronError:
        try:
            return OfficialRequest(_shrunk(as_stored(self.image)), raw_wording(task_prompt("detect", self.query)))
        except LaNeuronError as error:
            return error


def _shrunk(picture: Picture) -> Picture:
    scale = LONGEST_SIDE / max(picture.size)
    if scale >= 1:
        return picture
    width, height = (max(1, round(side * scale)) for side in picture.size)
    return Picture(picture.upright.resize((width, height), Image.Resampling.LANCZOS), picture.name)


def read_rows(path: Path) -> list[Row]:
    """All of them, so that a fault on the last line shows before the model is loaded."""
    if not path.exists():
        raise InputError(f"cannot read {path}: No such file or directory")
    return [_row(record, where) for where, record in json_lines(text_lines(path, str(path)), str(path))]


def _row(record: dict[str, Any], where: str) -> Row:
    image, query = record.get("image"), record.get("query")
    for key, texts in (("image", [image]), ("query", query if isinstance(query, list) and query else [query])):
        if not all(isinstance(text, str) and text.strip() for text in texts):
            example = '{"image": "a.jpg", "query": "person</c>car"}'
            raise InputError(f"{where} has no text under {key!r}. Each line should read like {example}")
    return Row(record["image"], record["query"])
