"""The OpenAPI document. The routes read their own bodies, so FastAPI cannot infer it."""

from collections.abc import Iterable, Mapping

from fastapi import FastAPI
from pydantic import TypeAdapter

from la_neuron.core.errors import InputError
from la_neuron.core.protocol import (
    BusyError,
    CutOffError,
    DeadlineError,
    ForbiddenError,
    Record,
    ReplicaLostError,
    TooLargeError,
    UnauthorizedError,
    UnavailableError,
    error_record,
)
from la_neuron.core.queries.tasks import TASKS
from la_neuron.serving import openapi_examples as examples
from la_neuron.serving.forms import FORM_TYPE
from la_neuron.serving.openai_chat import (
    EVENT_STREAM_TYPE,
    ChatCompletion,
    ChatRefusal,
    ChatRequest,
    ModelCard,
    ModelList,
    chat_error,
)
from la_neuron.serving.replies import STREAM_TYPE, ExecutionParameters, HuggingFaceDetection, ListReply, Refusal, Reply
from la_neuron.serving.request_schemas import HuggingFaceInvocation, Invocation

REFERENCE = "#/components/schemas/{model}"
MODELS: tuple[type, ...] = (
    *(Invocation, HuggingFaceInvocation, Reply, ListReply, HuggingFaceDetection, Refusal),
    *(ChatRequest, ChatCompletion, ChatRefusal, ModelList, ExecutionParameters),
)
JSON, JSON_LINES = "application/json", "application/jsonlines"
KEY_SCHEME = {"type": "http", "scheme": "bearer", "description": "The server's `--api-key`, if it has one."}
KEY_IF_SET: list[Record] = [{"apiKey": []}, {}]
INTRODUCTION = """Send an image and name things, and NVIDIA's LocateAnything gives their boxes.

Each example holds a small picture of shapes, so **Try it out** runs it as it is. If the server has an API key, give it
under **Authorize** first. The server never opens a path or a URL that a request names."""

ERRORS = {
    record["status"]: record
    for record in map(
        error_record,
        (
            InputError("the request cannot be used"),
            UnauthorizedError("the API key is missing or wrong"),
            ForbiddenError("the server has no key, and the Origin or the Host is another site's"),
            TooLargeError("the request is past a limit"),
            CutOffError("the answer to a Hugging Face request was cut off, or leaves a label unanswered"),
            BusyError("the server is full. Nothing was run, so send it again after Retry-After"),
            ReplicaLostError("the replica died, or a pass failed. The request may be the cause"),
            UnavailableError("the model is loading, stalled or dead. Nothing was run, so send it again"),
            DeadlineError("the deadline passed, with nothing to give"),
        ),
    )
}


def _named(model: type) -> Record:
    return {"$ref": REFERENCE.format(model=model.__name__)}


def _json(*schemas: Record, shown: Mapping[str, object]) -> Record:
    schema = {"anyOf": list(schemas)} if len(schemas) > 1 else schemas[0]
    return {JSON: {"schema": schema, "examples": {name: {"value": value} for name, value in shown.items()}}}


def _text(description: str, example: bytes) -> Record:
    return {"schema": {"type": "string", "description": description}, "example": example.decode()}


def _responses(description: str, content: Record, errors: Iterable[int], is_chat: bool = False) -> Record:
    responses = {"200": {"description": description, "content": content}}
    for status in errors:
        record, cause = ERRORS[status], ERRORS[status]["error"]
        model, example = (ChatRefusal, chat_error(record)) if is_chat else (Refusal, record)
        body = {JSON: {"schema": _named(model), "example": example}}
        responses[str(status)] = {"description": f"{cause[0].upper()}{cause[1:]}.", "content": body}
    return responses


def _parameter(name: str, description: str, **schema: object) -> Record:
    return {"name": name, "in": "query", "description": description, "schema": {"type": "string"} | schema}


_FILE = {"schema": {"type": "string", "format": "binary"}}
_FORM = {
    "type": "object",
    "description": "The image as a file, and any other key of `Invocation` as a field.",
    "required": ["image"],
    "properties": {"image": _FILE["schema"], "labels": {"type": "string", "examples": ["circle,square"]}},
}
_STREAM = (
    "With `stream`, a line for each `detection` as it is decoded and for each `result` or `error`, and last `done`."
)
_CHAT_STREAM = _text("With `stream`, OpenAI's chunks as server-sent events, and last `[DONE]`.", examples.CHAT_STREAM)

OPERATIONS: dict[str, Record] = {
    "/invocations": {
        "tags": ["Detection"],
        "description": (
            "Send JSON with the image in base64, or a form, or the image's own bytes with the other keys in the "
            "query string. Any key of `Invocation` may go there. Boxes and points come back "
            "in pixels of the upright image. Hugging Face's and OpenAI's requests are answered in their own shapes."
        ),
        "security": KEY_IF_SET,
        "parameters": [
            _parameter("labels", "If the body does not say: what to find, such as `circle,square`."),
            _parameter("phrase", "A description, in place of labels."),
            _parameter("task", "Left out, it follows from the other keys.", enum=list(TASKS)),
        ],
        "requestBody": {
            "required": True,
            "content": {
                **_json(
                    _named(Invocation), _named(HuggingFaceInvocation), _named(ChatRequest), shown=examples.REQUESTS
                ),
                "image/*": _FILE,
                "application/pdf": _FILE,
                FORM_TYPE: {"schema": _FORM},
                JSON_LINES: _text("One JSON request a line.", examples.REQUEST_LINES),
            },
        },
        "responses": _responses(
            f"What was found. {_STREAM}",
            {
                **_json(
                    _named(Reply),
                    _named(ListReply),
                    {"type": "array", "items": _named(HuggingFaceDetection)},
                    _named(ChatCompletion),
                    shown=examples.REPLIES,
                ),
                STREAM_TYPE: _text(_STREAM, examples.STREAM),
                JSON_LINES: {"schema": {"type": "string", "description": "A reply or an error for each line."}},
            },
            ERRORS,
        ),
    },
    "/v1/chat/completions": {
        "tags": ["OpenAI"],
        "description": (
            "Send one user message, with one image as a data URL and the prompt. The reply's text holds box tokens, "
            "whose coordinates are thousandths of the image's width and height."
        ),
        "security": KEY_IF_SET,
        "requestBody": {"required": True, "content": _json(_named(ChatRequest), shown=examples.CHAT_REQUESTS)},
        "responses": _responses(
            "The model's answer. With `stream`, it comes as server-sent events.",
            _json(_named(ChatCompletion), shown={"Chat": examples.REPLIES["Chat"]}) | {EVENT_STREAM_TYPE: _CHAT_STREAM},
            [status for status in ERRORS if status != 422],
            is_chat=True,
        ),
    },
    "/v1/models": {
        "tags": ["OpenAI"],
        "security": KEY_IF_SET,
        "responses": _responses(
            "The list.", _json(_named(ModelList), shown={"Models": examples.MODEL_LIST}), (401, 503), is_chat=True
        ),
    },
    "/v1/models/{model}": {
        "tags": ["OpenAI"],
        "security": KEY_IF_SET,
        "responses": _responses("The model.", {JSON: {"schema": _named(ModelCard)}}, (401, 503), is_chat=True),
    },
    "/health": {"tags": ["Operations"], "responses": _responses("The server is ready.", {}, [503])},
    "/ping": {"tags": ["Operations"], "responses": _responses("The server is ready.", {}, [503])},
    "/execution-parameters": {
        "tags": ["Operations"],
        "responses": _responses("The job's parameters.", {JSON: {"schema": _named(ExecutionParameters)}}, [503]),
    },
    "/metrics": {
        "tags": ["Operations"],
        "security": KEY_IF_SET,
        "responses": _responses(
            "Counters, gauges and histograms.",
            {"text/plain": _text("Prometheus's text format.", b'la_neuron_requests_total{status="200"} 3.0\n')},
            [401],
        ),
    },
}


def describe(app: FastAPI) -> None:
    document = app.openapi()  # it is built once, and kept
    for path, methods in document["paths"].items():
        for operation in methods.values():
            operation |= OPERATIONS.get(path, {})
    _, schemas = TypeAdapter.json_schemas(
        [(each, "validation", TypeAdapter(each)) for each in MODELS], ref_template=REFERENCE
    )
    document["components"] = {"schemas": schemas["$defs"], "securitySchemes": {"apiKey": KEY_SCHEME}}
    document["info"]["description"] = INTRODUCTION
    document["servers"] = [{"url": ".", "description": "This server"}]  # relative, so that it holds behind a prefix
