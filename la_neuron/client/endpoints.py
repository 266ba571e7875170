"""How a request travels to a SageMaker endpoint, real-time or asynchronous, and what SageMaker's errors mean."""

import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

import httpx

from la_neuron.client.transports import Lines, Pause, Transport, UrlTransport, error_of
from la_neuron.core.aws import AwsError, AwsSession, S3Place, checked_name, translating_aws_errors
from la_neuron.core.errors import LaNeuronError, SettingsError
from la_neuron.core.protocol import SAGEMAKER, BusyError, DeadlineError, ServerError, UnavailableError
from la_neuron.core.urls import without_secrets

REAL_TIME_PAYLOAD = 6_291_456
THROTTLED = ("ThrottlingException", "ModelNotReadyException", "ServiceUnavailable")
BROKEN_STREAM = ("ModelStreamError", "InternalStreamFailure")
QUEUE_SECONDS = RUN_SECONDS = 3600  # of an asynchronous call; an endpoint at zero takes minutes to wake
POLL_SECONDS = 2.0
STREAM_SECONDS = 480  # SageMaker's limit

RUNTIME = {
    # botocore would send a request again after a timeout or a 500, though it may be what brought the endpoint down.
    "retries": {"total_max_attempts": 1},
    "max_pool_connections": 256,
    "tcp_keepalive": True,
}


class EndpointError(AwsError, ServerError):
    """AWS or the network failed, and the request may have run. A plain `AwsError` is AWS's refusal."""


def endpoint_transport(target: str, region: str | None, profile: str | None, s3: str | None) -> Transport:
    if set(":?") & set(name := target.removeprefix(SAGEMAKER)):
        shown = without_secrets(target)
        raise SettingsError(f"{shown!r:.80} is neither an endpoint's name nor a URL. A URL starts with http://")
    name, aws = checked_name(name), AwsSession(region, profile)
    return AsynchronousTransport(aws, name, S3Place.parse(s3)) if s3 else RealTimeTransport(aws, name)


@contextmanager
def _translated(doing: str) -> Iterator[None]:
    try:
        with translating_aws_errors(doing):
            yield
    except AwsError as error:
        raise _meaning(error) from None


def _meaning(error: AwsError) -> LaNeuronError:
    from botocore import exceptions
    from urllib3.exceptions import HTTPError

    response, cause = error.response, error.__context__
    if "OriginalStatusCode" in response:  # SageMaker wraps every error of the container in a 424
        status, said = response["OriginalStatusCode"], response.get("OriginalMessage") or str(error)
        if status:
            return error_of(httpx.Response(status, text=said))
        return _own_failure(f"{error}" if said in str(error) else f"{error}: {said}")
    if error.code in THROTTLED:
        return BusyError(str(error))
    if isinstance(cause, exceptions.ConnectionError) and not isinstance(cause, exceptions.SSLError):
        return UnavailableError(str(error))  # nothing was sent
    if isinstance(cause, exceptions.ReadTimeoutError) or "ModelInvocationTimeExceeded" in str(response):
        return DeadlineError(str(error))
    is_lost = isinstance(cause, exceptions.HTTPClientError | exceptions.IncompleteReadError | HTTPError)
    if is_lost or error.code in BROKEN_STREAM or response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0) >= 500:
        return EndpointError(str(error), response)
    return error


def _own_failure(message: str) -> ServerError:
    """Of SageMaker itself, which got no answer from the container and gives that as status 0."""
    return DeadlineError(message) if "timed out" in message else EndpointError(message)


def _lines(parts: Iterable[bytes]) -> Lines:
    """A part of a stream may end anywhere, so httpx puts the lines together here too."""
    yield from httpx.Response(200, content=parts).iter_lines()


class RealTimeTransport(Transport):
    payload_limit = REAL_TIME_PAYLOAD

    def __init__(self, aws: AwsSession, name: str) -> None:
        self._aws, self._name = aws, name
        self._runtime = aws.new_client("sagemaker-runtime", read_timeout=70, **RUNTIME)
        self._streaming = aws.new_client("sagemaker-runtime", read_timeout=STREAM_SECONDS + 10, **RUNTIME)

    def send(self, body: bytes, stream: bool, pause: Pause) -> Lines:
        invoke = self._streaming.invoke_endpoint_with_response_stream if stream else self._runtime.invoke_endpoint
        limit = time.monotonic() + STREAM_SECONDS
        with _translated(f"invoking {self._name}"):
            reply = invoke(EndpointName=self._name, ContentType="application/json", Body=body)
        return self._read(reply["Body"], stream, limit)

    def _read(self, reply: Any, stream: bool, limit: float) -> Lines:
        try:
            with _translated(f"invoking {self._name}"), closing(reply):
                yield from _lines((event["PayloadPart"]["Bytes"] for event in reply) if stream else [reply.read()])
        except EndpointError as error:
            # botocore drops the event's ErrorCode, so only the clock tells ModelInvocationTimeExceeded from a break.
            if error.code == "ModelStreamError" and time.monotonic() >= limit:
                raise DeadlineError(str(error)) from None
            raise

    def successor(self, error: LaNeuronError) -> Transport | None:
        """An asynchronous endpoint refuses these calls. We ask only then, as most callers may invoke and no more."""
        if not isinstance(error, AwsError) or error.code != "ValidationError":
            return None
        queue = None
        with suppress(AwsError):
            queue = self._aws.call("sagemaker", "describe_endpoint", EndpointName=self._name).get(
                "AsyncInferenceConfig"
            )
        replies = queue["OutputConfig"].get("S3OutputPath", "") if queue else ""
        if replies.endswith("/replies/"):  # as `deploy` lays it out, with a role that reads the folder above
            requests = S3Place.parse(replies.removesuffix("replies/")) / "requests"
            return AsynchronousTransport(self._aws, self._name, requests)
        if queue or "does not support this inference type" in str(error):
            raise SettingsError(
                f"{self._name} is asynchronous. Name a prefix in S3 that it may read requests from, "
                "with --requests-s3 or Client(s3=...)"
            )
        return None


class AsynchronousTransport(Transport):
    """The request and its reply pass through S3, and both are removed once the reply is read."""

    payload_limit = UrlTransport.payload_limit
    can_stream = False
    requests_per_slot = 4  # each spends seconds in S3 and between polls
    clearing_seconds = 10

    def __init__(self, aws: AwsSession, name: str, requests: S3Place) -> None:
        self._aws = aws
        self._name = name
        self._requests = requests
        self._runtime = aws.new_client("sagemaker-runtime", **RUNTIME)

    def send(self, body: bytes, stream: bool, pause: Pause) -> Lines:
        place = self._requests / f"{uuid.uuid4().hex}.json"
        with _translated(f"writing {place}"):
            self._aws.call("s3", "put_object", **place.keywords, Body=body, ContentType="application/json")
        try:
            with _translated(f"invoking {self._name}"):
                call = self._runtime.invoke_endpoint_async(
                    EndpointName=self._name,
                    ContentType="application/json",
                    InputLocation=str(place),
                    RequestTTLSeconds=QUEUE_SECONDS,
                    InvocationTimeoutSeconds=RUN_SECONDS,
                )
            return _lines([self._await_reply(call, pause)])
        finally:
            self._remove(place)

    def _await_reply(self, call: dict[str, Any], pause: Pause) -> bytes:
        give_up = time.monotonic() + QUEUE_SECONDS + RUN_SECONDS
        while time.monotonic() < give_up:
            if (reply := self._take(call["OutputLocation"])) is not None:
                return reply
            if "FailureLocation" in call and (failure := self._take(call["FailureLocation"])) is not None:
                if failure.lstrip().startswith(b"{"):
                    raise error_of(httpx.Response(500, content=failure))
                raise _own_failure(f"invoking {self._name} failed: {failure.decode(errors='replace'):.500}")
            pause(POLL_SECONDS)
        raise DeadlineError(f"{self._name} never wrote {call['OutputLocation']}. See `la-neuron sagemaker status`")

    def _take(self, location: str) -> bytes | None:
        place, data = S3Place.parse(location), None
        with suppress(ServerError), _translated(f"reading {place}"):  # the reply will still be there at the next poll
            data = self._aws.read_object(place)
        if data is not None:
            self._remove(place)
        return data

    def _remove(self, place: S3Place) -> None:
        with suppress(AwsError):  # a caller who may not delete should still get the answer
            self._aws.call("s3", "delete_object", **place.keywords)
