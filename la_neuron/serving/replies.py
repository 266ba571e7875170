"""The replies of `/invocations`. The models that build them also describe them in the OpenAPI document.

A result is large, so it stays the record that `Result.to_dict` wrote, and no model checks or copies it on its way.
"""

import json
from typing import Annotated, Any, Literal
from urllib.parse import urlencode

from pydantic import BaseModel, ConfigDict, Field
from typing_extensions import TypedDict

from la_neuron.core.protocol import CutOffError, DeadlineError, Record, error_record
from la_neuron.core.results.element import element_in
from la_neuron.core.results.record import ResultRecord
from la_neuron.core.results.result import Result
from la_neuron.core.validation import listed
from la_neuron.serving.openai_chat import completion
from la_neuron.serving.request_schemas import HuggingFaceParameters
from la_neuron.serving.requests import InferenceRequest

STREAM_TYPE = "application/x-ndjson"
CUSTOM_ATTRIBUTES = "x-amzn-sagemaker-custom-attributes"  # the one header that SageMaker carries, both ways
CORNERS = ("xmin", "ymin", "xmax", "ymax")


class Refusal(BaseModel):  # what `error_record` writes
    error: str = Field(description="The cause, and what to do about it.")
    type: str = Field(description="The name of the error that the Python client raises.")
    status: int = Field(description="The HTTP status of this error.")


class Envelope(BaseModel):
    """What a reply says besides its results."""

    model_config = ConfigDict(protected_namespaces=())  # or pydantic before 2.10 warns of `model_variant`

    model: dict[str, str] = Field(description="The `name` and the `fingerprint` of the weights that answered.")
    model_variant: dict[str, Any] = Field(description="How they ran: `dtype`, `quantize`, `layers` and `max_patches`.")
    slots: int = Field(description="How many prompts the server decodes at once.")
    id: int | str | None = Field(default=None, description="The request's `id`, if it had one.")


class _Place(BaseModel):
    query: int = Field(description="The query's index in the request, from 0.")
    page: int | None = Field(default=None, description="The page of a PDF or a TIFF, from 1.")


class ServedResult(ResultRecord):
    """What was found, as parallel lists."""

    cut_off: bool = Field(description="Whether the answer ended early, so that boxes may be missing.")
    element: dict[str, Any] | None = Field(
        default=None, description="For the task `find_element`: its `status`, `point` and `reason`."
    )


class Reply(Envelope, ServedResult):
    """The reply to one query about one image."""


class ListedResult(ServedResult, _Place):
    """The result of one query on one page."""


class ListedRefusal(Refusal, _Place):
    """The failure of one query on one page."""


class ListReply(Envelope):
    """The reply to a request with `queries`, or with a PDF or a TIFF."""

    results: list[ListedResult | ListedRefusal] = Field(description="By page, and then by query.")


class HuggingFaceDetection(TypedDict):  # a model for each box would double the time that a reply takes
    label: Annotated[str, Field(description="One of the candidate labels.")]
    score: Annotated[float, Field(description="The confidence. The list is sorted by it, best first.")]
    box: Annotated[dict[str, int], Field(description="`xmin`, `ymin`, `xmax` and `ymax`, in pixels.")]


WholeReply = Record | list[HuggingFaceDetection]


class ExecutionParameters(BaseModel):
    MaxConcurrentTransforms: int = Field(description="How many requests to send at once.")
    BatchStrategy: Literal["SINGLE_RECORD"] = Field(description="One record a request.")
    MaxPayloadInMB: int = Field(description="The largest request.")


def served_result(result: Result, task: str = "detect") -> Record:
    """The record of a `ServedResult`."""
    record = result.to_dict() | {"cut_off": result.cut_off}
    if task == "find_element":
        element = element_in(result)
        record["element"] = {"status": element.status, "point": element.point, "reason": element.reason}
    return record


def stream_end(envelope: Record) -> bytes:
    return ascii_line({"done": True} | envelope)


def ascii_line(record: object) -> bytes:
    """Of JSON Lines. It is ASCII, so that no label can break a line or an encoding."""
    return json.dumps(record, separators=(",", ":")).encode() + b"\n"


def model_attributes(model: Record) -> str:
    return urlencode({"model": model["name"][:60], "fingerprint": model["fingerprint"]})


def error_headers(status: int) -> dict[str, str]:
    if status in (500, 504):  # OpenAI's clients would send it twice more, and it may be what killed the replica
        return {"x-should-retry": "false"}
    return {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}, 503: {"retry-after": "5"}}.get(status, {})


def whole_reply(request: InferenceRequest, events: list[Record], envelope: Record) -> WholeReply:
    """An error's record if the request failed as a whole. Among many results, an error takes only its own place."""
    outcomes = [{key: event[key] for key in event if key != "result"} | event.get("result", {}) for event in events]
    if failure := next((each for each in outcomes if "query" not in each or (request.chat and "error" in each)), None):
        return failure | envelope
    if request.chat:
        return completion(request.chat, sorted(outcomes, key=lambda each: each["query"]), envelope)
    if request.listed or "page" in outcomes[0]:
        return {"results": sorted(outcomes, key=lambda each: (each.get("page"), each["query"]))} | envelope
    [outcome] = outcomes
    del outcome["query"]
    if request.hugging_face and "error" not in outcome:
        return _hugging_face(outcome, request.hugging_face)
    return outcome | envelope


def _hugging_face(result: Record, wanted: HuggingFaceParameters) -> WholeReply:
    if result["cut_off"]:  # a header would not pass through JSON Lines, a batch job or Hugging Face's clients
        message = (
            f"the answer was cut off ({result['stop_reason']}), which the Hugging Face reply has no way to say. "
            'Ask for fewer labels, or send {"image": ..., "labels": ...} to get the boxes so far'
        )
        return error_record((DeadlineError if result["stop_reason"] == "deadline" else CutOffError)(message))
    if result["unanswered"]:
        message = (
            f"the model gave no answer for {listed(result['unanswered'])}, which the Hugging Face reply has no way to "
            'say. Reword those labels, or send {"image": ..., "labels": ...} to get the boxes that were found'
        )
        return error_record(CutOffError(message))
    found = [
        HuggingFaceDetection(label=label, score=score, box=dict(zip(CORNERS, map(round, box), strict=True)))
        for label, score, box in zip(result["labels"], result["confidence"], result["xyxy"], strict=True)
        if label in result["classes"]
    ]
    return sorted(found, key=lambda each: -each["score"])[: wanted.top_k]
