"""Errors as they cross HTTP: the server writes them as JSON, and the client raises them again."""

from typing import Any

from la_neuron import errors
from la_neuron.errors import InputError, LaNeuronError

MESSAGE_CHARACTERS = 1000  # SageMaker passes on 2,048 characters of an error's body

Record = dict[str, Any]


class ServerError(LaNeuronError):
    """The server could not be reached, or could not answer."""


class UnauthorizedError(ServerError):
    """The API key is missing or wrong."""


class BusyError(ServerError):
    """The server is full. Nothing was run, so the request may be sent again."""


class UnavailableError(ServerError):
    """No replica is ready. Nothing was run, so the request may be sent again."""


class ReplicaLostError(ServerError):
    """The replica died with this request in it. The request may be the cause, so nothing sends it again."""


class DeadlineError(ServerError):
    """Time ran out, and there are no boxes to give or no way to mark them as cut off."""


class TooLargeError(InputError):
    """The request would be past a limit even on an idle server."""


class MediaTypeError(InputError):
    """The body is of a kind that the server does not read."""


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
