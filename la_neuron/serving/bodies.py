"""Reads a request's body into orders. An image is only ever the request's own bytes: no path or URL is opened."""

import base64
import json
import re
from dataclasses import replace
from typing import Any
from urllib.parse import parse_qsl

from la_neuron.errors import ImageError, InputError, LaNeuronError, PromptError
from la_neuron.serving.orders import Order, Query
from la_neuron.serving.refusals import MediaTypeError, TooLargeError
from la_neuron.serving.schema import HuggingFaceInvocation, Invocation, QueryFields, RequestFields
from la_neuron.tasks.question import TASKS, Question, read_question
from la_neuron.tasks.settings import Settings, read_settings
from la_neuron.validation import suggestion, validated

JSON_LINES_TYPES = ("application/jsonlines", "application/jsonl", "application/x-jsonlines", "application/x-ndjson")
MAX_LINES = 10_000
MAX_JSON_VALUES = 500_000  # parsing holds the interpreter, and /ping with it
MAX_KEYS = 100  # each unknown one costs a search for what was meant
MAX_LABEL_TEXT = 500_000

# The key that holds each task's query, and the task that a key means alone.
QUERY_KEYS = {"detect": "labels", "predict": "prompt", "visual_prompt": "examples", "detect_text": None}
_IMPLIED_TASKS = {
    "labels": "detect",
    "prompt": "predict",
    "phrase": "ground_multi",
    "examples": "visual_prompt",
    "box": "visual_prompt",
}
_LOCATION = re.compile(r"\w+://|[^\n]{0,4096}\.\w{2,5}\Z")
_JSON_START = re.compile(rb"(\xef\xbb\xbf)?\s*[{\[]")


def read_order(body: bytes, content_type: str, parameters: str | bytes = "", stream: bool = False) -> Order:
    """The bytes decide, as callers label images in many ways. `parameters` is a query string, for a raw image."""
    if content_type.startswith("multipart/"):
        raise MediaTypeError("forms are not read. Send JSON, or the image itself as the body (curl --data-binary)")
    if not body:
        raise InputError("the request has no body. Send JSON, or an image's bytes")
    if content_type == "application/json" or _JSON_START.match(body):
        _refuse_intricate(body)
        order = _json_order(_parsed(body))
    else:
        order = _order(body, validated(RequestFields, _read_parameters(parameters), InputError, "the parameters"))
    return replace(order, stream=True) if stream and not order.hugging_face else order


def read_lines(body: bytes) -> list[Order | LaNeuronError]:
    """A bad line gives its error in its place."""
    if body.count(b"\n") > MAX_LINES:
        raise TooLargeError(f"the request has over {MAX_LINES:,} lines. Split it")
    _refuse_intricate(body)
    orders: list[Order | LaNeuronError] = []
    for line in filter(bytes.strip, body.split(b"\n")):
        try:
            order = _json_order(_parsed(line))
            if order.stream:
                raise InputError("a line of JSON Lines cannot be streamed. Send it as a request of its own")
            orders.append(order)
        except LaNeuronError as error:
            orders.append(error)
    if not orders:
        raise InputError("the request has no lines. Send one JSON request a line")
    return orders


def _read_parameters(parameters: str | bytes) -> dict[str, Any]:
    try:
        text = parameters if isinstance(parameters, str) else parameters.decode()
        given: dict[str, Any] = dict(parse_qsl(text, keep_blank_values=True, errors="strict"))
    except ValueError:
        raise InputError("the parameters are not percent-encoded UTF-8. Write them like labels=cat,dog") from None
    return given | ({"box": given["box"].split(",")} if "box" in given else {})


def _refuse_intricate(body: bytes) -> None:
    if body.count(b",") + body.count(b"[") > MAX_JSON_VALUES:
        raise TooLargeError(f"the request holds over {MAX_JSON_VALUES:,} JSON values. Split it")


def _parsed(text: bytes) -> dict[str, Any]:
    try:
        data = json.loads(text)
    except (ValueError, RecursionError) as cause:
        hint = ". For one request a line, use the content type application/jsonlines" if "Extra" in str(cause) else ""
        raise InputError(f"the request is not valid JSON: {cause!s:.200}{hint}") from None
    if not isinstance(data, dict):
        raise InputError('the request should be a JSON object, such as {"image": "<base64>", "labels": ["cat"]}')
    if len(data) > MAX_KEYS:
        raise InputError(f"the request has {len(data):,} keys, far more than are known. GET /docs lists them")
    return data


def _json_order(data: dict[str, Any]) -> Order:
    if "inputs" not in data:
        request = validated(Invocation, data, InputError, "the request")
        return _order(_decoded(request.image, "image"), request)
    asked = validated(HuggingFaceInvocation, data, InputError, "the Hugging Face request")
    wanted = asked.parameters
    query = _query(QueryFields(task="detect", labels=wanted.candidate_labels, min_confidence=wanted.threshold), {})
    image = _decoded(asked.inputs, "inputs")
    if image.startswith(b"%PDF"):
        raise ImageError('the Hugging Face reply has no place for pages. Send a PDF as {"image": ..., "labels": ...}')
    return Order(image, [query], hugging_face=wanted)


def _order(image: bytes, request: RequestFields) -> Order:
    if request.queries is None:
        return Order(image, [_query(request, {})], stream=request.stream, id=request.id, dpi=request.dpi)
    if stray := [key for key in ("task", *_IMPLIED_TASKS) if getattr(request, key) is not None]:
        raise PromptError(f"with queries, {stray[0]!r} belongs inside each query")
    queries, shared = [], _given_settings(request)
    for index, fields in enumerate(request.queries):
        try:
            queries.append(_query(fields, shared))
        except InputError as error:
            raise type(error)(f"query {index}: {error}") from None
    return Order(image, queries, listed=True, stream=request.stream, id=request.id, dpi=request.dpi)


def _query(fields: QueryFields, shared: dict[str, Any]) -> Query:
    given = [key for key in _IMPLIED_TASKS if getattr(fields, key) is not None]
    if fields.task is None and not given:
        raise PromptError(
            "the request does not say what to find. Give labels, a phrase or a prompt: in the JSON, or beside a raw "
            "image as labels=cat,dog in the query string or in SageMaker's custom attributes"
        )
    task = _IMPLIED_TASKS[given[0]] if fields.task is None else fields.task
    if task not in TASKS:
        raise PromptError(f"unknown task {task!r:.60}: {suggestion(task, TASKS)}")
    key = QUERY_KEYS.get(task, "phrase")
    if stray := [other for other in given if other != key and (other, key) != ("box", "examples")]:
        raise PromptError(f"{task} takes {key or 'no query'}, not {stray[0]}")
    settings = read_settings(task, shared | _given_settings(fields))
    if task == "visual_prompt" and (fields.examples or fields.box):
        return Query(
            Question(task), settings, [_decoded(each, "examples") for each in fields.examples or []], fields.box
        )
    query = getattr(fields, key) if key else None
    return Query(read_question(task, _label_text(query) if task == "detect" else query), settings)


def _label_text(labels: Any) -> Any:
    if not isinstance(labels, str):
        return labels
    if len(labels) > MAX_LABEL_TEXT:
        raise TooLargeError(f"the labels take over {MAX_LABEL_TEXT:,} characters. Ask for fewer at a time")
    return "\n".join(filter(str.strip, labels.split("\n")))  # splitting is quadratic in a run of blank lines


def _given_settings(fields: QueryFields) -> dict[str, Any]:
    return {name: getattr(fields, name) for name in fields.model_fields_set if name in Settings.model_fields}


def _decoded(text: str, key: str) -> bytes:
    if _LOCATION.match(text):
        raise ImageError(f"{key!r} looks like a path or a URL, which this server never opens. Send the bytes in base64")
    if text.startswith("data:"):
        text = text.partition(",")[2]
    try:
        plain = text.encode("ascii").translate(bytes.maketrans(b"-_", b"+/"), b" \t\r\n").rstrip(b"=")
        return base64.b64decode(plain + b"=" * (-len(plain) % 4), validate=True)
    except ValueError:
        raise ImageError(f"{key!r} is not valid base64. Encode the image file's bytes") from None
