"""A request's body, with its photo shrunk if it would not fit, and the way back to the original's pixels."""

import base64
import io
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from PIL import Image

from la_neuron.inputs.images import opened
from la_neuron.inputs.picture import ImageLike, Picture, as_picture
from la_neuron.inputs.resizing import Size
from la_neuron.results.detection import Detection
from la_neuron.results.result import Result
from la_neuron.serving.bodies import QUERY_KEYS
from la_neuron.serving.refusals import Record, TooLargeError
from la_neuron.tasks.question import read_question
from la_neuron.tasks.settings import read_settings

JPEG_QUALITY = 92
JPEG_SIDE = 65_500  # the longest that the format holds
SMALLEST_TILE = 28
EXAMPLES_SHARE = 0.25  # of the payload


@dataclass(frozen=True)
class Payload:
    body: bytes
    picture: Picture
    shrunk_to: Size | None

    def detection(self, record: Record) -> Detection:
        return self._restored(replace(Detection(**record), coordinates=tuple(record["coordinates"])))

    def result(self, record: Record) -> Result:
        result = replace(Result.from_dict(record), preview=self.picture.preview())
        if self.shrunk_to is None:
            return result
        notice = "the image was sent as {}×{} to fit the payload limit. Boxes are still in its own {}×{} pixels"
        return replace(
            result,
            detections=tuple(map(self._restored, result)),
            image_size=self.picture.size,
            notices=[notice.format(*self.shrunk_to, *self.picture.size), *result.notices],
        )

    def _restored(self, found: Detection) -> Detection:
        if self.shrunk_to is None:
            return found
        sent, own = self.shrunk_to, self.picture.size
        places = (at / sent[index % 2] * own[index % 2] for index, at in enumerate(found.coordinates))
        return replace(found, coordinates=tuple(places))


def build_payload(
    image: ImageLike, asked: Sequence[tuple[str, Any, Mapping[str, Any]]], limit: int, stream: bool = False
) -> Payload:
    """`asked` is (task, query, settings). Whatever a detector would refuse is refused here, before anything is sent."""
    queries = [_fields(*each, room=int(limit * EXAMPLES_SHARE / len(asked))) for each in asked]
    request = {"queries": queries, "stream": stream, "image": ""}
    picture = as_picture(image)
    request["image"], shrunk_to = _fitted(picture, limit - len(json.dumps(request)))
    for query in queries:
        if shrunk_to and query.get("tile"):  # so that a tile still covers the same part of the scene
            query["tile"] = max(SMALLEST_TILE, round(query["tile"] * max(shrunk_to) / max(picture.size)))
    return Payload(json.dumps(request).encode(), picture, shrunk_to)


def _fields(task: str, query: Any, settings: Mapping[str, Any], room: int) -> Record:
    question, checked = read_question(task, query), read_settings(task, settings)
    if task == "detect":
        query = {label.name: label.phrase for label in question.labels}
    elif task == "visual_prompt":
        examples = [part for part in question.wording([]) if isinstance(part, Picture)]
        query = [_fitted(example, room // len(examples))[0] for example in examples]
    key = QUERY_KEYS.get(task, "phrase")
    return {"task": task, **({key: query} if key else {}), **{name: getattr(checked, name) for name in settings}}


def _fitted(picture: Picture, characters: int) -> tuple[str, Size | None]:
    """In base64. Untouched if that fits, else as a JPEG, and only then with fewer pixels."""
    room = characters // 4 * 3
    data, size = _lossless(picture), None
    scale = min(1.0, JPEG_SIDE / max(picture.size)) if len(data) > room else 1.0
    while len(data) > room:
        if room <= 0 or size == (1, 1):
            raise TooLargeError("the queries leave no room for the image in the payload. Ask for fewer at a time")
        size = (max(1, round(picture.size[0] * scale)), max(1, round(picture.size[1] * scale)))
        data = _saved(picture.upright.resize(size, Image.Resampling.LANCZOS), "JPEG", quality=JPEG_QUALITY)
        scale *= 0.95 * math.sqrt(room / len(data))
    return base64.b64encode(data).decode(), size if size and size != picture.size else None


def _lossless(picture: Picture) -> bytes:
    """The file itself, if there is one. Not a TIFF: the server would read all its pages, and a detector reads one."""
    if (data := picture.file_bytes()) is not None:
        with opened(data, picture.name) as header:
            if header.format != "TIFF":
                return data
    return _saved(picture.upright, "PNG", compress_level=1)


def _saved(image: Image.Image, kind: str, **options: int) -> bytes:
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()
