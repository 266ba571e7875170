"""How a request travels: by HTTP, or to a SageMaker endpoint that is real-time or asynchronous."""

import os
import re
import ssl
import time
import uuid
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import cache
from http.cookiejar import CookieJar, DefaultCookiePolicy
from typing import Any, Protocol
from urllib.request import getproxies, proxy_bypass

import httpx

from la_neuron.errors import LaNeuronError, SettingsError
from la_neuron.protocol import BusyError, DeadlineError, ServerError, error_from
from la_neuron.sagemaker.aws import Aws, AwsError, S3Place, checked_name, worded
from la_neuron.settings import MIB, ServerOptions, checked_api_key

CONNECT_SECONDS = 30
KEEP_ALIVE_SECONDS = 30  # well under the server's 75 and a load balancer's 60, so neither closes one that is in use
SILENCE_SECONDS = 3600  # the server's deadline is what ends a request; this is for a server that has vanished

REAL_TIME_PAYLOAD = 6_291_456
THROTTLED = ("ThrottlingException", "ModelNotReadyException", "ServiceUnavailable")
QUEUE_SECONDS = RUN_SECONDS = 3600  # of an asynchronous call; an endpoint at zero takes minutes to wake
POLL_SECONDS = 2.0

# botocore would send a request again after a timeout or a 500, though it may be what brought the endpoint down.
ONE_ATTEMPT = {"retries": {"total_max_attempts": 1}, "max_pool_connections": 64}

Lines = Generator[str, None, None]


class Transport(Protocol):
    payload_limit: int

    def send(self, body: bytes, stream: bool) -> Lines:
        """The reply's lines. An error status raises at once, before any of them is asked for."""


def _error_of(reply: httpx.Response) -> LaNeuronError:
    """The server's own error, or else whatever stands in front of it said."""
    record = {"error": f"the server answered {reply.status_code}: {' '.join(reply.text.split()):.500}"}
    with suppress(ValueError, TypeError, KeyError, RecursionError):
        if isinstance(reply.json()["error"], str):
            record = reply.json()
    error = error_from(record | {"status": reply.status_code})
    if isinstance(error, ServerError) and (seconds := reply.headers.get("retry-after", "")).isdecimal():
        error.retry_after = float(seconds)
    return error


def _lines(parts: Iterable[bytes]) -> Lines:
    """A part of a stream may end anywhere, so httpx puts the lines together here too."""
    yield from httpx.Response(200, content=parts).iter_lines()


@cache
def _connections(process: int, proxy: str | None) -> httpx.Client:
    """One pool of kept-alive connections for each process, so that a `Client` can be pickled and forked."""
    return httpx.Client(
        verify=ssl.create_default_context(),
        limits=httpx.Limits(max_connections=None, max_keepalive_connections=None, keepalive_expiry=KEEP_ALIVE_SECONDS),
        timeout=httpx.Timeout(SILENCE_SECONDS, connect=CONNECT_SECONDS),
        cookies=CookieJar(DefaultCookiePolicy(allowed_domains=[])),  # every `Client` would share them
        proxy=proxy,
        trust_env=False,  # httpx cannot parse some common values of NO_PROXY, so urllib reads the variables
    )


def _proxy_for(url: httpx.URL) -> str | None:
    proxy = None if proxy_bypass(url.netloc.decode()) else getproxies().get(url.scheme)
    return proxy and (proxy if "://" in proxy else f"http://{proxy}")


class UrlTransport:
    payload_limit = ServerOptions().max_body_mib * MIB

    def __init__(self, url: str, api_key: str | None) -> None:
        if not re.fullmatch(r"https?://[!-~]+", url):
            raise SettingsError(f"a server's URL should look like http://localhost:8080, not {url!r:.80}")
        self._url = url.rstrip("/").removesuffix("/invocations") + "/invocations"
        self._headers = {"content-type": "application/json"}
        if api_key:
            self._headers["authorization"] = f"Bearer {checked_api_key(api_key)}"

    def send(self, body: bytes, stream: bool) -> Lines:
        try:
            http = _connections(os.getpid(), _proxy_for(httpx.URL(self._url)))
            reply = http.send(http.build_request("POST", self._url, content=body, headers=self._headers), stream=True)
            if reply.is_success:
                return self._lines(reply)
            with closing(reply):
                reply.read()
        except (httpx.HTTPError, httpx.InvalidURL, ValueError) as cause:
            raise ServerError(f"cannot reach {self._url}: {cause}. Is `la-neuron serve` running there?") from None
        raise _error_of(reply)

    def _lines(self, reply: httpx.Response) -> Lines:
        with closing(reply):
            try:
                yield from reply.iter_lines()
            except httpx.HTTPError as cause:
                raise ServerError(f"the reply from {self._url} broke off: {cause}") from None


def endpoint_transport(name: str, region: str | None, profile: str | None, s3: str | None) -> Transport:
    if ":" in name:
        raise SettingsError(f"{name!r:.80} is neither an endpoint's name nor a URL. A URL starts with http://")
    name, aws = checked_name(name), Aws(region, profile)
    return AsynchronousTransport(aws, name, S3Place.parse(s3)) if s3 else RealTimeTransport(aws, name)


@contextmanager
def _unwrapped(name: str) -> Iterator[None]:
    """SageMaker wraps every error of the container in a 424."""
    try:
        with worded(f"invoking {name}"):
            yield
    except AwsError as error:
        if "OriginalStatusCode" in error.response:
            said = error.response.get("OriginalMessage") or str(error)
            raise _error_of(httpx.Response(error.response["OriginalStatusCode"], text=said)) from None
        if error.code in THROTTLED:
            raise BusyError(str(error)) from None
        raise


class RealTimeTransport:
    payload_limit = REAL_TIME_PAYLOAD

    def __init__(self, aws: Aws, name: str) -> None:
        self._name = name
        self._runtime = aws.new_client("sagemaker-runtime", read_timeout=70, **ONE_ATTEMPT)
        self._streaming = aws.new_client("sagemaker-runtime", read_timeout=490, **ONE_ATTEMPT)

    def send(self, body: bytes, stream: bool) -> Lines:
        invoke = self._streaming.invoke_endpoint_with_response_stream if stream else self._runtime.invoke_endpoint
        with _unwrapped(self._name):
            return self._read(
                invoke(EndpointName=self._name, ContentType="application/json", Body=body)["Body"], stream
            )

    def _read(self, reply: Any, stream: bool) -> Lines:
        with _unwrapped(self._name), closing(reply):
            yield from _lines((event["PayloadPart"]["Bytes"] for event in reply) if stream else [reply.read()])


class AsynchronousTransport:
    """The request and its reply pass through S3, and both are removed once the reply is read."""

    payload_limit = UrlTransport.payload_limit

    def __init__(self, aws: Aws, name: str, requests: S3Place) -> None:
        self._aws = aws
        self._name = name
        self._requests = requests
        self._runtime = aws.new_client("sagemaker-runtime", **ONE_ATTEMPT)

    def send(self, body: bytes, stream: bool) -> Lines:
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
            return _lines([self._await_reply(call)])
        finally:
            self._remove(place)

    def _await_reply(self, call: dict[str, Any]) -> bytes:
        give_up = time.monotonic() + QUEUE_SECONDS + RUN_SECONDS
        while time.monotonic() < give_up:
            if (reply := self._take(call["OutputLocation"])) is not None:
                return reply
            if "FailureLocation" in call and (failure := self._take(call["FailureLocation"])) is not None:
                raise _error_of(httpx.Response(500, content=failure))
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
