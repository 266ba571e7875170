"""The wire protocol of `/invocations`, which the client and the server share: its requests and its errors."""

from typing import Annotated, Any, Literal

from pydantic import Field, StrictInt, StrictStr

from la_neuron.core import errors
from la_neuron.core.errors import ImageError, InputError, LaNeuronError, NumericalError
from la_neuron.core.queries.tasks import TASKS
from la_neuron.core.results.boxes import Detection
from la_neuron.core.settings import DEFAULT_DPI, Settings
from la_neuron.core.validation import Schema

SAGEMAKER = "sagemaker://"  # begins an endpoint's address

MESSAGE_CHARACTERS = 1000  # SageMaker passes on 2,048 characters of an error's body

Record = dict[str, Any]

MAX_QUERIES = 1000
MAX_EXAMPLES = 64

# Released clients fail on any other key inside `detection`, so newer fields go beside it.
_DETECTION_KEYS = ("label", "coordinates", "confidence", "class_id", "spelling", "whole_image")


class ServerError(LaNeuronError):
    """The server could not be reached, or could not answer."""

    retry_after = 0.0  # seconds, if the server said how long to wait


class UnauthorizedError(ServerError):
    """The API key is missing or wrong."""


class BusyError(ServerError):
    """The server is full. Nothing was run, so the request may be sent again."""


class UnavailableError(ServerError):
    """No replica is ready, or no connection could be made. Nothing was run, so the request may be sent again."""


class ReplicaLostError(ServerError):
    """The replica died with this request in it. The request may be the cause, so nothing sends it again."""


class DeadlineError(ServerError):
    """Time ran out, and there are no boxes to give or no way to mark them as cut off."""


class TooLargeError(InputError):
    """The request would be past a limit even on an idle server."""


class MediaTypeError(InputError):
    """The body is of a kind that the server does not read."""


# Other images would not meet these, and this one would meet them again.
FAULTS_OF_ONE_IMAGE = (ImageError, TooLargeError, NumericalError)

_STATUSES = {
    UnauthorizedError: 401,
    TooLargeError: 413,
    MediaTypeError: 415,
    BusyError: 429,
    UnavailableError: 503,
    DeadlineError: 504,
    ReplicaLostError: 500,
    InputError: 400,
}
_BY_NAME = {
    kind.__name__: kind
    for kind in (*vars(errors).values(), *_STATUSES, ServerError)
    if isinstance(kind, type) and issubclass(kind, LaNeuronError)
}


def error_record(error: Exception) -> Record:
    if not isinstance(error, LaNeuronError):
        error = ServerError(f"the server failed with {type(error).__name__}. Its log has the details")
    status = next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 500)
    return {"error": str(error)[:MESSAGE_CHARACTERS], "type": type(error).__name__, "status": status}


def error_from(record: Record) -> LaNeuronError:
    """A proxy's refusal names no type, so its status decides."""
    by_status = {429: BusyError, 503: UnavailableError, 413: TooLargeError}.get(record.get("status", 0), ServerError)
    return _BY_NAME.get(str(record.get("type")), by_status)(record["error"])


def detection_record(detection: Detection) -> Record:
    """A line of a stream."""
    return {"detection": {key: getattr(detection, key) for key in _DETECTION_KEYS}, "certainty": detection.certainty}


def detection_from(record: Record) -> Detection:
    fields = {key: record["detection"][key] for key in _DETECTION_KEYS}
    fields["coordinates"] = tuple(fields["coordinates"])
    return Detection(**fields, certainty=record.get("certainty"))


class QueryFields(Settings):
    """What to find, and any of the settings."""

    task: str | None = Field(
        default=None, description=f"One of {', '.join(TASKS)}. Left out, it follows from the other keys."
    )
    labels: Any = Field(
        default=None,
        description="For detect: a list, a comma-separated string, {class: phrases}, or a list of {id, name, phrases}.",
    )
    phrase: str | None = Field(
        default=None, description="For point and the ground tasks. Alone, it means ground_multi."
    )
    output_type: Literal["box", "point"] | None = Field(
        default=None, description="For ground_gui: answer with the element's box, or with a point on it."
    )
    prompt: str | None = Field(default=None, description="For predict: a prompt in your own words.")
    examples: Annotated[list[str], Field(max_length=MAX_EXAMPLES)] | None = Field(
        default=None, description="For visual_prompt: example images, in base64."
    )
    box: tuple[float, float, float, float] | None = Field(
        default=None, description="For visual_prompt: an example on the image itself, as x1, y1, x2, y2 in pixels."
    )


class RequestFields(QueryFields):
    """One query, or several under `queries`. Beside a raw image, these keys go in the query string."""

    queries: Annotated[list[QueryFields], Field(min_length=1, max_length=MAX_QUERIES)] | None = Field(
        default=None, description="Many queries about the one image. Each starts from the request's own settings."
    )
    dpi: float = Field(DEFAULT_DPI, ge=1, le=2400, description="How finely a PDF's pages are rendered.")
    stream: bool = Field(False, description="Answer in JSON Lines, each box as it is decoded.")
    id: StrictInt | Annotated[StrictStr, Field(max_length=1000)] | None = Field(
        default=None, description="Echoed in the reply."
    )


class Invocation(RequestFields):
    """An image and what to find in it."""

    image: str = Field(description="An image or a PDF, in base64 or as a data: URI. Never a path or a URL.")


class HuggingFaceParameters(Schema):
    candidate_labels: Any = Field(description="A list, or a comma-separated string.")
    threshold: float = Field(0, ge=0, le=1, description="Drop boxes that score less.")
    top_k: Annotated[int, Field(ge=1)] | None = Field(
        default=None, description="Keep only this many of the best boxes."
    )


class HuggingFaceInvocation(Schema):
    """Hugging Face's zero-shot-object-detection request, which is answered in that task's shape."""

    inputs: str = Field(description="The image, in base64.")
    parameters: HuggingFaceParameters = Field(description="What to find, and which boxes to keep.")
    options: Any = Field(default=None, description="Ignored. Some of Hugging Face's clients send it.")
