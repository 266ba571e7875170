"""The requests of the official batch_infer.py: JSON Lines with `image` and `query`."""

import json
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from la_neuron.compat.requests import OfficialRequest, as_stored, task_prompt
from la_neuron.errors import InputError, LaNeuronError
from la_neuron.inputs.picture import Picture
from la_neuron.inputs.prompts import raw_wording
from la_neuron.validation import decode_text

LONGEST_SIDE = 1024  # that script shrinks images to this, which the worker does not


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
    try:
        lines = decode_text(path.read_bytes()).split("\n")
    except (OSError, ValueError) as cause:
        raise InputError(f"cannot read the requests in {path}: {getattr(cause, 'strerror', cause)}") from None
    return [_row(line, f"{path}, line {number}") for number, line in enumerate(lines, 1) if line.strip()]


def _row(line: str, place: str) -> Row:
    example = 'Each line should read like {"image": "a.jpg", "query": "person</c>car"}'
    try:
        record = json.loads(line.strip().removeprefix("\ufeff"))  # files that were joined keep their marks
    except (ValueError, RecursionError) as cause:
        raise InputError(f"{place} is not valid JSON ({getattr(cause, 'msg', cause)}). {example}") from None
    fields = record if isinstance(record, dict) else {}
    image, query = fields.get("image"), fields.get("query")
    for key, texts in (("image", [image]), ("query", query if isinstance(query, list) and query else [query])):
        if not all(isinstance(text, str) and text.strip() for text in texts):
            raise InputError(f"{place} has no text under {key!r}. {example}")
    return Row(fields["image"], fields["query"])
