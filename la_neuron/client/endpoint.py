"""A request's way to a SageMaker endpoint, real-time or asynchronous."""

import time
import uuid
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

from la_neuron.client.transport import Transport, UrlTransport, refusal
from la_neuron.errors import SettingsError
from la_neuron.sagemaker.aws import Aws, AwsError, worded
from la_neuron.sagemaker.names import S3Place, checked_name
from la_neuron.serving.refusals import BusyError, DeadlineError

REAL_TIME_PAYLOAD = 6_291_456
THROTTLED = ("ThrottlingException", "ModelNotReadyException", "ServiceUnavailable")
QUEUE_SECONDS = RUN_SECONDS = 3600  # of an asynchronous call; an endpoint at zero takes minutes to wake
POLL_SECONDS = 2.0

# botocore would send a request again after a timeout or a 500, though it may be what brought the endpoint down.
ONE_ATTEMPT = {"retries": {"total_max_attempts": 1}, "max_pool_connections": 64}


def endpoint_transport(name: str, region: str | None, profile: str | None, s3: str | None) -> Transport:
    if ":" in name:
        raise SettingsError(f"{name!r:.80} is neither an endpoint's name nor a URL. A URL starts with http://")
    name, aws = checked_name(name), Aws(region, profile)
    return AsynchronousTransport(aws, name, S3Place.parse(s3)) if s3 else RealTimeTransport(aws, name)


@contextmanager
def _unwrapped(name: str) -> Iterator[None]:
    """SageMaker wraps every refusal of the container in a 424."""
    try:
        with worded(f"invoking {name}"):
            yield
    except AwsError as error:
        if "OriginalStatusCode" in error.response:
            said = error.response.get("OriginalMessage") or str(error)
            raise refusal(error.response["OriginalStatusCode"], said) from None
        if error.code in THROTTLED:
            raise BusyError(str(error)) from None
        raise


class RealTimeTransport:
    payload_limit = REAL_TIME_PAYLOAD

    def __init__(self, aws: Aws, name: str) -> None:
        self._name = name
        self._runtime = aws.new_client("sagemaker-runtime", read_timeout=70, **ONE_ATTEMPT)
        self._streaming = aws.new_client("sagemaker-runtime", read_timeout=490, **ONE_ATTEMPT)

    def send(self, body: bytes, stream: bool) -> Generator[bytes, None, None]:
        invoke = self._streaming.invoke_endpoint_with_response_stream if stream else self._runtime.invoke_endpoint
        with _unwrapped(self._name):
            return self._parts(
                invoke(EndpointName=self._name, ContentType="application/json", Body=body)["Body"], stream
            )

    def _parts(self, reply: Any, stream: bool) -> Generator[bytes, None, None]:
        with _unwrapped(self._name), closing(reply):
            yield from (event["PayloadPart"]["Bytes"] for event in reply) if stream else [reply.read()]


class AsynchronousTransport:
    """The request and its reply pass through S3, and both are removed once the reply is read."""

    payload_limit = UrlTransport.payload_limit

    def __init__(self, aws: Aws, name: str, requests: S3Place) -> None:
        self._aws = aws
        self._name = name
        self._requests = requests
        self._runtime = aws.new_client("sagemaker-runtime", **ONE_ATTEMPT)

    def send(self, body: bytes, stream: bool) -> Generator[bytes, None, None]:
        if stream:
            raise SettingsError("an asynchronous endpoint cannot stream. Use run or a task method")
        place = self._requests / f"{uuid.uuid4().hex}.json"
        self._aws.call("s3", "put_object", **place.keywords, Body=body, ContentType="application/json")
        try:
            with _unwrapped(self._name):
                call = self._runtime.invoke_endpoint_async(
                    EndpointName=self._name,
                    ContentType="application/json",
                    InputLocation=str(place),
                    RequestTTLSeconds=QUEUE_SECONDS,
                    InvocationTimeoutSeconds=RUN_SECONDS,
                )
            return (reply for reply in [self._await_reply(call)])
        finally:
            self._remove(place)

    def _await_reply(self, call: dict[str, Any]) -> bytes:
        give_up = time.monotonic() + QUEUE_SECONDS + RUN_SECONDS
        while time.monotonic() < give_up:
            if (reply := self._take(call["OutputLocation"])) is not None:
                return reply
            if "FailureLocation" in call and (failure := self._take(call["FailureLocation"])) is not None:
                raise refusal(500, failure)
            time.sleep(POLL_SECONDS)
        raise DeadlineError(f"{self._name} never wrote {call['OutputLocation']}. See `la-neuron sagemaker status`")

    def _take(self, location: str) -> bytes | None:
        place = S3Place.parse(location)
        data = self._aws.read_object(place)
        if data is not None:
            self._remove(place)
        return data

    def _remove(self, place: S3Place) -> None:
        with suppress(AwsError):  # a caller who may not delete should still get the answer
            self._aws.call("s3", "delete_object", **place.keywords)
