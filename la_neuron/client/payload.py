"""The body of a request, and the reading of its results. A photo is shrunk if it would not fit."""

import base64
import io
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from PIL import Image

from la_neuron.errors import ImageError, LaNeuronError
from la_neuron.inputs.images import opened
from la_neuron.inputs.picture import Picture, Size
from la_neuron.protocol import (
    Record,
    TooLargeError,
    detection_from,
)
from la_neuron.results.boxes import Detection
from la_neuron.results.result import Result
from la_neuron.settings import SMALLEST_TILE, Settings
from la_neuron.tasks.base_detector import Asked
from la_neuron.tasks.spec import TASKS, TaskSpec, written

JPEG_QUALITY = 92
JPEG_SIDE = 65_500  # the longest that the format holds
EXAMPLES_SHARE = 0.25  # of the payload


@dataclass(frozen=True)
class Payload:
    body: bytes
    picture: Picture
    shrunk_to: Size | None
    notices: list[str]  # of reading the image here, where the server gets its pixels and not its file

    def detection(self, record: Record) -> Detection:
        return self._restored(detection_from(record))

    def error(self, error: LaNeuronError) -> LaNeuronError:
        """Worded as a detector would: the server does not know the image's name."""
        if isinstance(error, ImageError) and str(error).startswith("the image "):
            return ImageError(self.picture.name + str(error).removeprefix("the image"))
        return error

    def result(self, record: Record) -> Result:
        result = Result.from_dict(record)
        result = replace(result, preview=self.picture.preview(), notices=self.notices + result.notices)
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


def build_payload(picture: Picture, asked: Sequence[Asked], limit: int, stream: bool) -> Payload:
    queries = [_fields(*each, room=int(limit * EXAMPLES_SHARE / len(asked))) for each in asked]
    request = {"queries": queries, "stream": stream, "image": ""}
    request["image"], shrunk_to, notices = _fitted(picture, limit - len(json.dumps(request)))
    for query in queries:
        if shrunk_to and query.get("tile"):  # so that a tile still covers the same part of the scene
            query["tile"] = max(SMALLEST_TILE, round(query["tile"] * max(shrunk_to) / max(picture.size)))
    return Payload(json.dumps(request).encode(), picture, shrunk_to, notices)


def _fields(spec: TaskSpec, settings: Settings, room: int) -> Record:
    key, fields = TASKS[spec.task].query, settings.model_dump(exclude_unset=True)
    if key == "labels":
        fields[key] = spec.labels_as_json
    elif key == "examples":
        fields[key] = [_fitted(example, room // len(spec.examples))[0] for example in spec.examples]
    elif key == "phrase":
        fields[key] = spec.labels[0].phrase
    elif key == "prompt":
        fields[key] = written(spec.wording([]))
    return {"task": spec.task, **fields}


def _fitted(picture: Picture, characters: int) -> tuple[str, Size | None, list[str]]:
    """In base64, with the notices that the server cannot give. Untouched if that fits, else a JPEG, else smaller."""
    room = characters // 4 * 3
    file = _own_file(picture)
    data, size = file or _saved(picture.upright, "PNG", compress_level=1), None
    scale = min(1.0, JPEG_SIDE / max(picture.size)) if len(data) > room else 1.0
    while len(data) > room:
        if room <= 0 or size == (1, 1):
            raise TooLargeError("the queries leave no room for the image in the payload. Ask for fewer at a time")
        size = (max(1, round(picture.size[0] * scale)), max(1, round(picture.size[1] * scale)))
        data = _saved(picture.upright.resize(size, Image.Resampling.LANCZOS), "JPEG", quality=JPEG_QUALITY)
        scale *= 0.95 * math.sqrt(room / len(data))
    shrunk_to = size if size != picture.size else None
    return base64.b64encode(data).decode(), shrunk_to, [] if data is file else picture.notices


def _own_file(picture: Picture) -> bytes | None:
    """Not a TIFF: the server would read all its pages, and a detector reads one."""
    if (data := picture.file_bytes()) is not None:
        with opened(data, picture.name) as header:
            if header.format != "TIFF":
                return data
    return None


def _saved(image: Image.Image, kind: str, **options: int) -> bytes:
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()
