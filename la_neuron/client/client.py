"""`Client`: the task methods of `NeuronDetector`, answered by a server. A photo is shrunk if it would not fit."""

import base64
import io
import json
import math
import os
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

from PIL import Image
from tenacity import RetryCallState, Retrying, retry_if_exception_type, stop_after_delay, wait_random_exponential

from la_neuron.client.transports import Transport, UrlTransport, endpoint_transport
from la_neuron.errors import InputError, LaNeuronError, SettingsError
from la_neuron.inputs.images import opened
from la_neuron.inputs.picture import ImageLike, Picture, Size, as_picture
from la_neuron.protocol import (
    BusyError,
    Record,
    ServerError,
    TooLargeError,
    UnavailableError,
    detection_from,
    error_from,
)
from la_neuron.results.boxes import Detection
from la_neuron.results.result import Result
from la_neuron.settings import SMALLEST_TILE
from la_neuron.tasks.call import announced
from la_neuron.tasks.methods import TaskMethods, collect
from la_neuron.tasks.spec import TASKS, parse_query, parse_settings
from la_neuron.text_files import json_object

FIRST_PAUSE, LONGEST_PAUSE = 0.25, 8.0  # seconds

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


class Client(TaskMethods):
    """Safe to call from many threads, whose requests the server then batches."""

    def __init__(
        self,
        target: str,
        *,
        api_key: str | None = None,
        region: str | None = None,
        profile: str | None = None,
        s3: str | None = None,
        retry_seconds: float = 60,
        payload_limit: int | None = None,
    ) -> None:
        """`target` is a URL or an endpoint's name. An asynchronous endpoint also needs `s3`, a prefix for requests."""
        self.target = target
        self.model: Record | None = None  # the name and fingerprint of the weights that answered last
        self._retry_seconds = retry_seconds
        if "://" in target:
            if region or profile or s3:
                raise SettingsError("region, profile and s3 are for an endpoint's name, not for a URL")
            self._transport: Transport = UrlTransport(target, api_key or os.environ.get("LA_NEURON_API_KEY"))
        elif api_key:
            raise SettingsError("api_key is for a URL. An endpoint takes your AWS credentials")
        else:
            self._transport = endpoint_transport(target, region, profile, s3)
        self._payload_limit = payload_limit or self._transport.payload_limit

    def run(self, image: ImageLike, query: Any = None, task: str = "detect", **settings: Any) -> Result:
        [outcome] = self._outcomes(build_payload(image, [(task, query, settings)], self._payload_limit))
        if isinstance(outcome, LaNeuronError):
            raise outcome
        return announced(outcome)

    def run_many(
        self, image: ImageLike, queries: Iterable[Sequence[Any]], *, return_errors: bool = False, **settings: Any
    ) -> list[Any]:
        """In order, the results of `(task, query)` or `(task, query, settings)`. The image travels once."""
        asked = []
        for each in queries:
            if not isinstance(each, tuple | list) or len(each) not in (2, 3):
                raise SettingsError(f"a query should be (task, query) or (task, query, settings), not {each!r:.80}")
            asked.append((each[0], each[1], settings | dict(each[2] if len(each) == 3 else {})))
        payload = build_payload(image, asked, self._payload_limit)
        outcomes = (each if isinstance(each, LaNeuronError) else announced(each) for each in self._outcomes(payload))
        return collect(outcomes, asked, False, return_errors)

    def stream(
        self, image: ImageLike, query: Any = None, task: str = "detect", **settings: Any
    ) -> Generator[Detection | Result, None, None]:
        """Each detection as it is decoded, then the `Result`, which is the authority: it may drop or merge some."""
        payload = build_payload(image, [(task, query, settings)], self._payload_limit, stream=True)
        result, done = None, False
        with closing(self._records(payload.body, stream=True)) as records:
            for record in records:
                if "error" in record:
                    raise error_from(record)
                if "detection" in record:
                    yield payload.detection(record)
                elif "result" in record:
                    result = payload.result(record["result"])
                elif record.get("done"):
                    self.model, done = record["model"], True
        if result is None or not done:
            raise ServerError(f"the stream from {self.target} broke off before its end")
        yield announced(result)

    def _outcomes(self, payload: Payload) -> list[Result | LaNeuronError]:
        records = list(self._records(payload.body, stream=False))
        if len(records) != 1 or "results" not in records[0]:
            raise self._strange_reply()
        self.model = records[0]["model"]
        return [error_from(each) if "error" in each else payload.result(each) for each in records[0]["results"]]

    def _records(self, body: bytes, stream: bool) -> Generator[Record, None, None]:
        # Only a 429 or a 503 is sent again: both come before anything has run.
        retrying = Retrying(
            retry=retry_if_exception_type((BusyError, UnavailableError)),
            wait=self._pause,
            stop=stop_after_delay(self._retry_seconds),
            reraise=True,
        )
        with closing(retrying(self._transport.send, body, stream)) as lines:
            for number, line in enumerate(lines):
                try:
                    yield json_object(line, "the reply")
                except InputError:
                    if number or (stream and line.startswith("{")):  # it ends in mid-line, which `stream` reports
                        return
                    raise self._strange_reply() from None

    def _pause(self, attempt: RetryCallState) -> float:
        """At least as long as the server's `Retry-After` asks, and never past `retry_seconds`."""
        asked = getattr(attempt.outcome and attempt.outcome.exception(), "retry_after", 0)
        backoff = wait_random_exponential(FIRST_PAUSE, LONGEST_PAUSE)(attempt)
        return max(0, min(asked + backoff, self._retry_seconds - (attempt.seconds_since_start or 0)))

    def _strange_reply(self) -> ServerError:
        return ServerError(f"the reply from {self.target} is not la-neuron's. Check the address or the endpoint's name")

    def __repr__(self) -> str:
        return f"Client({self.target!r})"


def build_payload(
    image: ImageLike, asked: Sequence[tuple[str, Any, Mapping[str, Any]]], limit: int, stream: bool = False
) -> Payload:
    """`asked` is (task, query, settings). Whatever a detector would refuse is refused here, before anything is sent."""
    queries = [_fields(*each, room=int(limit * EXAMPLES_SHARE / len(asked))) for each in asked]
    request = {"queries": queries, "stream": stream, "image": ""}
    picture = as_picture(image)
    request["image"], shrunk_to, notices = _fitted(picture, limit - len(json.dumps(request)))
    for query in queries:
        if shrunk_to and query.get("tile"):  # so that a tile still covers the same part of the scene
            query["tile"] = max(SMALLEST_TILE, round(query["tile"] * max(shrunk_to) / max(picture.size)))
    return Payload(json.dumps(request).encode(), picture, shrunk_to, notices)


def _fields(task: str, query: Any, settings: Mapping[str, Any], room: int) -> Record:
    spec, checked, key = parse_query(task, query), parse_settings(task, settings), TASKS[task].query
    if key == "labels":
        query = spec.labels_as_json
    elif key == "examples":
        query = [_fitted(example, room // len(spec.examples))[0] for example in spec.examples]
    return {"task": task, **({key: query} if key else {}), **{name: getattr(checked, name) for name in settings}}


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
