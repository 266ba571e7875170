"""The body of a request, and the reading of its results. A photo is shrunk if it would not fit."""

import base64
import io
import json
import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from PIL import Image

from la_neuron.core.base_detector import Asked
from la_neuron.core.errors import ImageError, LaNeuronError
from la_neuron.core.images.picture import JPEG_START, Picture
from la_neuron.core.images.reading import opened
from la_neuron.core.images.sizing import Region, Size, moved, size_of, window_in
from la_neuron.core.protocol import Record, TooLargeError, detection_from
from la_neuron.core.queries.tasks import TASKS, TaskSpec
from la_neuron.core.queries.wording import written
from la_neuron.core.results.boxes import Detection
from la_neuron.core.results.result import Result
from la_neuron.core.settings import SMALLEST_TILE, Settings

JPEG_QUALITY = 92
JPEG_SIDE = 65_500  # the longest that the format holds
EXAMPLES_SHARE = 0.25  # of the payload


class _Fitted(NamedTuple):
    text: str  # base64
    is_own_file: bool
    jpeg_size: Size | None  # if its pixels were changed


@dataclass(frozen=True)
class Payload:
    body: bytes
    picture: Picture
    part: Region  # of the picture, which was sent
    shrunk_to: Size | None
    notices: list[str]  # of what was done to the images here, which the server cannot know
    example_notices: list[list[str]]  # for each query

    def detection(self, record: Record) -> Detection:
        return self._restored(detection_from(record))

    def error(self, error: LaNeuronError) -> LaNeuronError:
        """Worded as a detector would: the server does not know the image's name."""
        if isinstance(error, ImageError) and str(error).startswith("the image "):
            return ImageError(self.picture.name + str(error).removeprefix("the image"))
        return error

    def result(self, record: Record) -> Result:
        result = Result.from_dict(record)
        notices = self.notices + self.example_notices[record.get("query", 0)] + result.notices
        found, preview = tuple(map(self._restored, result)), self.picture.preview()
        return replace(result, detections=found, image_size=self.picture.size, notices=notices, preview=preview)

    def _restored(self, found: Detection) -> Detection:
        if sent := self.shrunk_to:
            own = size_of(self.part)
            places = (at / sent[index % 2] * own[index % 2] for index, at in enumerate(found.coordinates))
            found = replace(found, coordinates=tuple(places))
        return found.moved(*self.part[:2])


def build_payload(picture: Picture, asked: Sequence[Asked], limit: int, stream: bool, untouched: bool) -> Payload:
    """With `untouched`, no pixel is changed, even if the body is then over the limit."""
    room = sys.maxsize if untouched else int(limit * EXAMPLES_SHARE / len(asked))
    examples = [[_fitted(each, room // len(spec.examples)) for each in spec.examples] for spec, _ in asked]
    queries = [_fields(*each, own) for each, own in zip(asked, examples, strict=True)]
    request = {"queries": queries, "stream": stream, "image": ""}
    characters = limit - len(json.dumps(request))
    windows = [window_in(picture.size, settings.region, picture.name) for _, settings in asked]
    part = _part_to_send(picture, windows, characters)
    size = size_of(part)
    sent = picture if size == picture.size else picture.crop(part)
    request["image"], is_own_file, jpeg_size = _fitted(sent, sys.maxsize if untouched else characters)
    shrunk_to = None if jpeg_size == size else jpeg_size
    for query, window in zip(queries, windows, strict=True):  # each still covers the same part of the scene
        if shrunk_to and query.get("tile"):
            query["tile"] = max(SMALLEST_TILE, round(query["tile"] * max(shrunk_to) / max(size)))
        query.pop("region", None)
        if window != part:
            query["region"] = _scaled(moved(window, -part[0], -part[1]), size, shrunk_to or size)
    notices = _changed("the image" if sent is picture else "the region", jpeg_size)
    if shrunk_to:
        notices[0] += ". Boxes are still in the image's own {}×{} pixels".format(*picture.size)
    notices += [] if is_own_file else picture.notices
    of_examples = [[notice for each in own for notice in _changed("an example", each.jpeg_size)] for own in examples]
    return Payload(json.dumps(request).encode(), picture, part, shrunk_to, notices, of_examples)


def _changed(subject: str, jpeg_size: Size | None) -> list[str]:
    notice = "{} was sent as a JPEG of {}×{} to fit the payload limit, which can change the result"
    return [notice.format(subject, *jpeg_size)] if jpeg_size else []


def _part_to_send(picture: Picture, windows: list[Region], characters: int) -> Region:
    """What the queries search, unless the file fits as it is. Shrinking all of it would cost a region its detail."""
    lefts, tops, rights, bottoms = zip(*windows, strict=True)
    part, whole = (min(lefts), min(tops), max(rights), max(bottoms)), (0, 0, *picture.size)
    return whole if part == whole or 0 < len(_own_file(picture) or b"") <= characters // 4 * 3 else part


def _scaled(region: Region, size: Size, to: Size) -> list[int]:
    """Rounded outwards."""
    places = [at * new / old for at, new, old in zip(region, to * 2, size * 2, strict=True)]
    return [*map(math.floor, places[:2]), *map(math.ceil, places[2:])]


def _fields(spec: TaskSpec, settings: Settings, examples: list[_Fitted]) -> Record:
    key, fields = TASKS[spec.task].query, settings.model_dump(exclude_unset=True)
    if key == "labels":
        fields[key] = spec.labels_as_json
    elif key == "examples":
        fields[key] = [each.text for each in examples]
    elif key == "phrase":
        fields[key] = spec.labels[0].phrase
    elif key == "prompt":
        fields[key] = written(spec.wording([]))
    return {"task": spec.task, **fields}


def _fitted(picture: Picture, characters: int) -> _Fitted:
    """The first that fits: its own file, its pixels as a PNG, a JPEG, or a smaller JPEG."""
    room = characters // 4 * 3
    file = _own_file(picture)
    if file and len(file) > room and not file.startswith(JPEG_START):  # a JPEG would only grow as a PNG
        file = None
    data, size = file or _saved(picture.upright, "PNG", compress_level=1), None
    scale = min(1.0, JPEG_SIDE / max(picture.size)) if len(data) > room else 1.0
    while len(data) > room:
        if room <= 0 or size == (1, 1):
            raise TooLargeError("the queries leave no room for the image in the payload. Ask for fewer at a time")
        size = (max(1, round(picture.size[0] * scale)), max(1, round(picture.size[1] * scale)))
        data = _saved(picture.upright.resize(size, Image.Resampling.LANCZOS), "JPEG", quality=JPEG_QUALITY)
        scale *= 0.95 * math.sqrt(room / len(data))
    return _Fitted(base64.b64encode(data).decode(), data is file, size)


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
