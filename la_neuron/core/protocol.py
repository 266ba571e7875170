"""What the client and the server share of the wire protocol: its errors and its streamed detections."""

from typing import Any

from la_neuron.core import errors
from la_neuron.core.errors import ImageError, InputError, LaNeuronError, NumericalError
from la_neuron.core.results.boxes import Detection

SAGEMAKER = "sagemaker://"  # begins an endpoint's address

MESSAGE_CHARACTERS = 1000  # SageMaker passes on 2,048 characters of an error's body

Record = dict[str, Any]

# Released clients fail on any other key inside `detection`, so newer fields go beside it.
_DETECTION_KEYS = ("label", "coordinates", "confidence", "class_id", "spelling", "whole_image")


class ServerError(LaNeuronError):
    """The server could not be reached, or could not answer."""

    retry_after = 0.0  # seconds, if the server said how long to wait


class UnauthorizedError(ServerError):
    """The API key is missing or wrong."""


class ForbiddenError(UnauthorizedError):
    """The server has no key, and the request may come from another site's page."""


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


class CutOffError(InputError):
    """The answer was cut off or left a label unanswered, and the reply's form has no way to say so."""


# Other images would not meet these, and this one would meet them again.
FAULTS_OF_ONE_IMAGE = (ImageError, TooLargeError, CutOffError, NumericalError)

_STATUSES = {
    ForbiddenError: 403,
    UnauthorizedError: 401,
    TooLargeError: 413,
    CutOffError: 422,
    BusyError: 429,
    UnavailableError: 503,
    DeadlineError: 504,
    ReplicaLostError: 500,
    InputError: 400,
}
ERROR_STATUSES = sorted(_STATUSES.values())
_BY_STATUS = {401: UnauthorizedError, 403: UnauthorizedError, 413: TooLargeError, 429: BusyError, 503: UnavailableError}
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
    by_status = _BY_STATUS.get(record.get("status", 0), ServerError)
    return _BY_NAME.get(str(record.get("type")), by_status)(record["error"])


def detection_record(detection: Detection) -> Record:
    """A line of a stream."""
    inside = {key: getattr(detection, key) for key in _DETECTION_KEYS}
    return {"detection": inside, "certainty": detection.certainty, "guessed": detection.guessed}


def detection_from(record: Record) -> Detection:
    fields = {key: record["detection"][key] for key in _DETECTION_KEYS}
    fields["coordinates"] = tuple(fields["coordinates"])
    return Detection(**fields, certainty=record.get("certainty"), guessed=record.get("guessed", False))
