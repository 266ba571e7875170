"""The shapes of the replies, for the OpenAPI document only. A test holds real replies to them."""

from typing import Any, Literal

from pydantic import ConfigDict, Field

from la_neuron.core.results.record import ResultRecord
from la_neuron.core.stats import StopReason
from la_neuron.core.validation import Schema


class _Reply(Schema):
    model_config = ConfigDict(extra="ignore")  # a later release may add keys


class Refusal(_Reply):
    error: str = Field(description="The cause, and what to do about it.")
    type: str = Field(description="The name of the error that the Python client raises.")
    status: int = Field(description="The HTTP status of this error.")


class _Envelope(_Reply):
    model: dict[str, str] = Field(description="The `name` and the `fingerprint` of the weights that answered.")
    model_variant: dict[str, Any] = Field(description="How they ran: `dtype`, `quantize`, `layers` and `max_patches`.")
    slots: int = Field(description="How many prompts the server decodes at once.")
    id: int | str | None = Field(default=None, description="The request's `id`, if it had one.")


class _Place(_Reply):
    query: int = Field(description="The query's index in the request, from 0.")
    page: int | None = Field(default=None, description="The page of a PDF or a TIFF, from 1.")


class ServedResult(ResultRecord):
    """What was found, as parallel lists."""

    cut_off: bool = Field(description="Whether the answer ended early, so that boxes may be missing.")


class Reply(_Envelope, ServedResult):
    """The reply to one query about one image."""


class ListedResult(ServedResult, _Place):
    """The result of one query on one page."""


class ListedRefusal(Refusal, _Place):
    """The failure of one query on one page."""


class ListReply(_Envelope):
    """The reply to a request with `queries`, or with a PDF or a TIFF."""

    results: list[ListedResult | ListedRefusal] = Field(description="By page, and then by query.")


class HuggingFaceDetection(_Reply):
    label: str = Field(description="One of the candidate labels.")
    score: float = Field(description="The confidence. The list is sorted by it, best first.")
    box: dict[str, int] = Field(description="`xmin`, `ymin`, `xmax` and `ymax`, in pixels.")


class ChatChoice(_Reply):
    index: int = Field(description="Which of the `n` answers this is, from 0.")
    message: dict[str, str] = Field(
        description="The `role`, and the `content`: the model's text, whose coordinates are thousandths of the image."
    )
    logprobs: dict[str, Any] | None = Field(description="If asked for, `content` lists each token's `logprob`.")
    finish_reason: Literal["stop", "length"] = Field(description="`length` means that the answer was cut off.")
    stop_reason: StopReason = Field(description="Why the answer ended, more exactly. This key is not OpenAI's.")
    notices: list[str] = Field(description="Warnings about the image or the answer. This key is not OpenAI's.")


class ChatCompletion(_Reply):
    id: str = Field(description="A new one for each reply.")
    object: Literal["chat.completion"] = Field(description="The kind of reply.")
    created: int = Field(description="When it was made, in Unix seconds.")
    model: str = Field(description="The name of the weights that answered.")
    system_fingerprint: str = Field(description="The hash of those weights.")
    choices: list[ChatChoice] = Field(description="The answers.")
    usage: dict[str, int] = Field(description="`prompt_tokens`, `completion_tokens` and `total_tokens`.")


class ChatRefusal(_Reply):
    error: dict[str, str | None] = Field(
        description="The cause as `message`; OpenAI's `type` and `param`; and as `code`, the name of our own error."
    )


class ModelList(_Reply):
    object: Literal["list"] = Field(description="The kind of reply.")
    data: list[dict[str, str | int]] = Field(description="The server's one model, whose `id` is its name.")


class ExecutionParameters(_Reply):
    MaxConcurrentTransforms: int = Field(description="How many requests to send at once.")
    BatchStrategy: Literal["SINGLE_RECORD"] = Field(description="One record a request.")
    MaxPayloadInMB: int = Field(description="The largest request.")
