"""Parses a body into inference requests, and estimates their cost. No path or URL in a request is ever opened."""

import base64
import json
import math
import re
from dataclasses import dataclass, field, replace
from typing import Any

from la_neuron.core.errors import ImageError, InputError, LaNeuronError, PromptError
from la_neuron.core.images.originals import BYTES_PER_PIXEL
from la_neuron.core.images.pages import SNIFFED_BYTES, kind_of
from la_neuron.core.images.reading import opened
from la_neuron.core.images.sizing import Size, size_of
from la_neuron.core.protocol import TooLargeError
from la_neuron.core.queries.tasks import (
    TASKS,
    TaskSpec,
    implied_task,
    parse_query,
    parse_settings,
    task_named,
    with_output_type,
)
from la_neuron.core.settings import DEFAULT_DPI, Settings
from la_neuron.core.validation import Schema, listed, validated
from la_neuron.engine.calls.call import PROMPTS_AHEAD_PER_SLOT
from la_neuron.engine.calls.pipeline import prompt_count
from la_neuron.engine.calls.tiling import tile_count
from la_neuron.serving.forms import FORM_TYPE, read_form, read_query_string
from la_neuron.serving.openai_chat import ChatOptions, ChatRequest
from la_neuron.serving.request_schemas import (
    HuggingFaceInvocation,
    HuggingFaceParameters,
    Invocation,
    QueryFields,
    RequestFields,
)

USUAL_TILE = 896  # what the default profile sees unscaled
TILE_BYTES_PER_PIXEL = 7  # the crop, and the model's copy of it
MAX_CALLS_AT_ONCE = 4

JSON_LINES_TYPES = ("application/jsonlines", "application/jsonl", "application/x-jsonlines", "application/x-ndjson")
MAX_LINES = 10_000
MAX_JSON_VALUES = 500_000  # parsing holds the interpreter, and /ping with it
MAX_KEYS = 100  # each unknown one costs a search for what was meant
MAX_LABEL_TEXT = 500_000
MAX_REPEATED_TEXT = 10_000_000  # of a query string's keys, over all the lines

QUERY_KEYS = ("labels", "prompt", "phrase", "examples", "box")
# Any other key is a proxy's or a gateway's, such as a token or api-version. Some of them route by `model`.
_KEYS_BESIDE_JSON = {
    key for schema in (RequestFields, HuggingFaceParameters, ChatRequest) for key in schema.model_fields
} - {"model"}
_LOCATION = re.compile(r"\w+://|[^\n]{0,4096}\.\w{2,5}\Z")
_JSON_START = re.compile(rb"(\xef\xbb\xbf)?\s*[{\[]")


@dataclass(frozen=True)
class Body:
    """Read but not yet checked, so that a chat's faults can be answered in OpenAI's shape."""

    content: dict[str, Any] | bytes = field(repr=False)  # a JSON object, or a raw image
    is_chat: bool = False
    form: dict[str, Any] = field(default_factory=dict, repr=False)  # the keys that came beside the image


@dataclass(frozen=True)
class Query:
    spec: TaskSpec  # a visual prompt's is made in the replica, as its examples need decoding
    settings: Settings
    examples: list[bytes] = field(default_factory=list, repr=False)
    box: tuple[float, float, float, float] | None = None


@dataclass(frozen=True)
class InferenceRequest:
    image: bytes = field(repr=False)
    queries: list[Query]
    listed: bool = False  # the request had `queries`, so its reply is a list however short
    stream: bool = False
    id: int | str | None = None
    dpi: float = DEFAULT_DPI
    hugging_face: HuggingFaceParameters | None = None
    chat: ChatOptions | None = None  # its queries are its choices

    @property
    def is_document(self) -> bool:
        """A TIFF may have pages too. Hugging Face's and OpenAI's replies have none, so there it is one image."""
        return kind_of(self.image[:SNIFFED_BYTES]) in ("pdf", "tiff") and not (self.hugging_face or self.chat)


@dataclass(frozen=True)
class Cost:
    prompts: int
    decoded_bytes: int


def image_size(image: bytes, name: str = "the image") -> Size:
    with opened(image, name) as header:
        return header.size  # as stored: to find a PNG's orientation, Pillow decodes all of it


def cost_of(request: InferenceRequest, size: Size, slots: int, pages: int = 1) -> Cost:
    """From headers alone. `size` is the image's, or the largest page's."""
    prompts = pages * sum(prompt_count(_searched(size, each), each.spec, _tiled(each)) for each in request.queries)
    pictures = BYTES_PER_PIXEL * size[0] * size[1] * min(pages, MAX_CALLS_AT_ONCE)
    calls = sorted([_own_bytes(query, size, slots) for query in request.queries] * min(pages, MAX_CALLS_AT_ONCE))
    return Cost(prompts, pictures + sum(calls[-MAX_CALLS_AT_ONCE:]))


def _tiled(query: Query) -> Settings:
    """A task that looks closer chooses its tile only as it runs."""
    chooses = TASKS[query.spec.task].looks_closer and not query.settings.tile
    return query.settings.model_copy(update={"tile": USUAL_TILE}) if chooses else query.settings


def _searched(size: Size, query: Query) -> Size:
    """At most, however the image is turned. A region may lie outside one page and inside another."""
    if query.settings.region is None:
        return size
    width, height = size_of(query.settings.region)
    return max(((min(width, across), min(height, down)) for across, down in (size, size[::-1])), key=math.prod)


def _own_bytes(query: Query, size: Size, slots: int) -> int:
    sizes = [image_size(example, "an example") for example in query.examples] + ([size] if query.box else [])
    held = BYTES_PER_PIXEL * sum(width * height for width, height in sizes)
    if query.settings.region:
        size = _searched(size, query)
        held += TILE_BYTES_PER_PIXEL * size[0] * size[1]
    if tile := _tiled(query).tile:
        tiles = min(tile_count(size, tile, query.settings.tile_overlap), PROMPTS_AHEAD_PER_SLOT * slots)
        held += TILE_BYTES_PER_PIXEL * tiles * min(tile, size[0]) * min(tile, size[1])
    return held


def calls_at_once(slots: int) -> int:
    """For one request. The engine shares slots fairly between calls, so this keeps it fair between requests."""
    return min(max(1, slots // 2), MAX_CALLS_AT_ONCE)


def media_type(content_type: str) -> str:
    return content_type.partition(";")[0].strip().lower()


def read_body(body: bytes, content_type: str, is_chat: bool = False) -> Body:
    """The bytes decide, as callers label images in many ways. `is_chat` is for a route that takes only chats."""
    if is_chat:
        _refuse_intricate(body)
        return Body(_parsed(body, '{"messages": [...]}'), is_chat=True)
    if not body:
        raise InputError("the request has no body. Send JSON, or an image's bytes")
    if media_type(content_type) == FORM_TYPE and body.lstrip().startswith(b"--"):
        image, form = read_form(body, content_type)
        return Body(image, form=form)
    if media_type(content_type) == "application/json" or _JSON_START.match(body):
        _refuse_intricate(body)
        data = _parsed(body)
        return Body(data, is_chat="messages" in data)
    return Body(body)


def parse_request(body: Body, parameters: str | bytes = "", stream: bool = False) -> InferenceRequest:
    """`parameters` is a query string, whose keys count as the body's own."""
    if isinstance(body.content, bytes):
        keys = _joined(body.form, read_query_string(parameters))
        request = _request(body.content, validated(RequestFields, keys, InputError, "the parameters"))
    else:
        request = _object_request(body.content, body.is_chat, read_query_string(parameters, _KEYS_BESIDE_JSON))
    return replace(request, stream=True) if stream and not (request.hugging_face or request.chat) else request


def parse_lines(body: bytes, parameters: str | bytes = "") -> list[InferenceRequest | LaNeuronError]:
    """A bad line gives its error in its place. The keys of the query string go to every line."""
    if body.count(b"\n") > MAX_LINES:
        raise TooLargeError(f"the request has over {MAX_LINES:,} lines. Split it")
    _refuse_intricate(body)
    beside = read_query_string(parameters, _KEYS_BESIDE_JSON)
    if len(str(beside)) * body.count(b"\n") > MAX_REPEATED_TEXT:
        raise TooLargeError("the query string is too long to repeat for so many lines. Split the request")
    requests: list[InferenceRequest | LaNeuronError] = []
    for line in filter(bytes.strip, body.split(b"\n")):
        try:
            data = _parsed(line)
            request = _object_request(data, "messages" in data, beside)
            if request.stream:
                raise InputError("a line of JSON Lines cannot be streamed. Send it as a request of its own")
            requests.append(request)
        except LaNeuronError as error:
            requests.append(error)
    if not requests:
        raise InputError("the request has no lines. Send one JSON request a line")
    return requests


def _refuse_intricate(body: bytes) -> None:
    if body.count(b",") + body.count(b"[") > MAX_JSON_VALUES:
        raise TooLargeError(f"the request holds over {MAX_JSON_VALUES:,} JSON values. Split it")


def _parsed(text: bytes, example: str = '{"image": "<base64>", "labels": ["cat"]}') -> dict[str, Any]:
    try:
        data = json.loads(text)
    except (ValueError, RecursionError) as cause:
        hint = ". For one request a line, use the content type application/jsonlines" if "Extra" in str(cause) else ""
        raise InputError(f"the request is not valid JSON: {cause!s:.200}{hint}") from None
    if not isinstance(data, dict):
        raise InputError(f"the request should be a JSON object, such as {example}")
    if len(data) > MAX_KEYS:
        raise InputError(f"the request has {len(data):,} keys, far more than are known. GET /docs lists them")
    return data


def _joined(own: dict[str, Any], beside: dict[str, Any]) -> dict[str, Any]:
    if twice := [key for key in beside if key in own]:
        raise InputError(f"the body and the query string both give {listed(twice)}. Give each key once")
    return own | beside


def _object_request(data: dict[str, Any], is_chat: bool, beside: dict[str, Any]) -> InferenceRequest:
    """A key of `RequestFields` that this kind of request cannot take is refused, as it would be in the body."""

    def joined(own: dict[str, Any], schema: type[Schema]) -> dict[str, Any]:
        known = RequestFields.model_fields | schema.model_fields
        return _joined(own, {key: value for key, value in beside.items() if key in known})

    if is_chat:
        return _chat_request(joined(data, ChatRequest))
    if "inputs" not in data:
        fields = validated(Invocation, joined(data, Invocation), InputError, "the request")
        return _request(_decoded(fields.image, "image"), fields)
    if beside and isinstance(own := data.get("parameters", {}), dict):
        data = data | {"parameters": joined(own, HuggingFaceParameters)}
    return _hugging_face_request(data)


def _hugging_face_request(data: dict[str, Any]) -> InferenceRequest:
    asked = validated(HuggingFaceInvocation, data, InputError, "the Hugging Face request")
    wanted = asked.parameters
    query = _query(QueryFields(task="detect", labels=wanted.candidate_labels, min_confidence=wanted.threshold), {})
    image = _decoded(asked.inputs, "inputs")
    if image.startswith(b"%PDF"):
        raise ImageError('a Hugging Face request takes one image, not a PDF. Send it as {"image": ..., "labels": ...}')
    return InferenceRequest(image, [query], hugging_face=wanted)


def _chat_request(data: dict[str, Any]) -> InferenceRequest:
    asked = validated(ChatRequest, data, InputError, "the chat request")
    url, prompt = asked.image_and_prompt()
    image, spec = _decoded(url, "image_url"), parse_query("predict", prompt)
    if image.startswith(b"%PDF"):
        raise ImageError('a chat takes one image, not a PDF. Send it to /invocations as {"image": ..., "prompt": ...}')
    queries = [Query(spec, parse_settings(spec.task, each)) for each in asked.settings()]
    options = ChatOptions(asked.stop, asked.stream_options.include_usage, asked.stop_token_ids)
    return InferenceRequest(image, queries, stream=asked.stream, chat=options)


def _request(image: bytes, fields: RequestFields) -> InferenceRequest:
    if fields.queries is None:
        return InferenceRequest(image, [_query(fields, {})], stream=fields.stream, id=fields.id, dpi=fields.dpi)
    if stray := [key for key in ("task", "output_type", *QUERY_KEYS) if getattr(fields, key) is not None]:
        raise PromptError(f"with queries, {stray[0]!r} belongs inside each query")
    queries, shared = [], _given_settings(fields)
    for index, each in enumerate(fields.queries):
        try:
            queries.append(_query(each, shared))
        except InputError as error:
            raise type(error)(f"query {index}: {error}") from None
    return InferenceRequest(image, queries, listed=True, stream=fields.stream, id=fields.id, dpi=fields.dpi)


def _query(fields: QueryFields, shared: dict[str, Any]) -> Query:
    given = [key for key in QUERY_KEYS if getattr(fields, key) is not None]
    if fields.task is None and not given:
        raise PromptError(
            "the request does not say what to find. Give labels, a phrase or a prompt: in the JSON or the form, or "
            "beside a raw image as labels=cat,dog in the query string or in SageMaker's custom attributes"
        )
    task = implied_task(given[0].replace("box", "examples"), fields.output_type) if fields.task is None else fields.task
    key = task_named(task).query
    if stray := [other for other in given if other != key and (other, key) != ("box", "examples")]:
        raise PromptError(f"{task} takes {key or 'no query'}, not {stray[0]}")
    task = with_output_type(task, fields.output_type)
    settings = parse_settings(task, shared | _given_settings(fields))
    if key == "examples" and (fields.examples or fields.box):
        return Query(
            TaskSpec(task), settings, [_decoded(each, "examples") for each in fields.examples or []], fields.box
        )
    query = getattr(fields, key) if key else None
    return Query(parse_query(task, _label_text(query) if key == "labels" else query), settings)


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
