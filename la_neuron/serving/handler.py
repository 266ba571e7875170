"""One call of `/invocations` or `/v1/chat/completions`, from its first byte to its last."""

import asyncio
import logging
import re
import secrets
import time
import uuid
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing, suppress

import anyio
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from la_neuron.core.errors import LaNeuronError
from la_neuron.core.protocol import (
    FAULTS_OF_ONE_IMAGE,
    DeadlineError,
    Record,
    TooLargeError,
    UnauthorizedError,
    UnavailableError,
    error_from,
    error_record,
)
from la_neuron.core.settings import MIB
from la_neuron.serving.log import LOG, log
from la_neuron.serving.openai_chat import EVENT_STREAM_TYPE, ChatOptions, ChatStream, chat_error, server_sent
from la_neuron.serving.replies import (
    CUSTOM_ATTRIBUTES,
    STREAM_TYPE,
    ascii_line,
    error_headers,
    model_attributes,
    stream_end,
)
from la_neuron.serving.requests import (
    JSON_LINES_TYPES,
    InferenceRequest,
    media_type,
    parse_lines,
    parse_request,
    read_body,
)
from la_neuron.serving.service import CLIENT_LEFT, Service, Ticket

GRACE_SECONDS = 7  # past the deadline, for the pass under way to end; 50 + 7 is still under SageMaker's 60
DRAIN_SECONDS = 10
STALLED_UPLOAD_SECONDS = 1  # of silence, after which a server that is stopping waits no longer
BODY_COPIES = 3  # as it came, out of base64, and in the replica
REQUEST_ID = re.compile(r"[\w.,:;=/+@|{}-]{1,200}", re.ASCII)  # what is safe to put in a header and in the log


class InvocationHandler(Response):
    """It reads the request as well as answering it, so that one `finally` frees whatever the request held."""

    def __init__(self, service: Service, request: Request, is_chat: bool = False) -> None:
        super().__init__()
        self._is_chat = is_chat  # on /invocations, only the body tells
        self._service = service
        self._request = request
        self._arrived = time.monotonic()
        self._ticket = Ticket()
        given_id = request.headers.get("x-request-id", "")
        self._reply_headers = {"x-request-id": given_id if REQUEST_ID.fullmatch(given_id) else uuid.uuid4().hex}
        self._has_body = self._has_begun = self._has_left = False
        self._outcome: Record = {"status": CLIENT_LEFT}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send = send
        try:
            await self._answer_in_time()
        except ClientDisconnect:
            self._outcome["status"] = CLIENT_LEFT
        except Exception as error:
            await self._refuse(error)
        finally:
            self._service.admission.release(self._ticket)
            self._account()

    async def _answer_in_time(self) -> None:
        service = self._service
        with anyio.move_on_after(service.options.deadline + GRACE_SECONDS) as self._clock:
            check_key(service.options.api_key, self._request.headers)
            service.admission.refuse_if_full(service.prompt_limit)  # before a byte of the body is read
            self._reply_headers[CUSTOM_ATTRIBUTES] = model_attributes(service.pool.serving().model)
            body = await self._receive_body()
            departure = asyncio.create_task(self._stop_when_client_leaves())
            try:
                await self._answer(body)
            finally:
                departure.cancel()
        if self._clock.cancelled_caught and self._has_left:
            raise ClientDisconnect
        if self._clock.cancelled_caught:
            waited_for = "the model's forward pass had not ended" if self._has_body else "the body had not all arrived"
            raise DeadlineError(f"the deadline passed, and {waited_for}. Send a smaller image, or raise --deadline")

    async def _stop_when_client_leaves(self) -> None:
        await self._request.receive()  # after the body, the only message left is the disconnection
        self._has_left = True
        self._clock.cancel()

    async def _receive_body(self) -> bytes:
        limit = self._service.options.max_body_mib
        too_large = f"the request is over the limit of {limit:,} MiB. Send less, or raise --max-body-mib"
        if int(self._request.headers.get("content-length", 0)) > limit * MIB:
            raise TooLargeError(too_large)
        chunks, size = [], 0
        while not self._has_body:
            chunks.append(await self._receive_chunk())
            size += len(chunks[-1])
            if size > limit * MIB:
                raise TooLargeError(too_large)
            self._service.admission.take_bytes(self._ticket, BODY_COPIES * len(chunks[-1]))
        self._outcome["request_bytes"] = size
        return b"".join(chunks)

    async def _receive_chunk(self) -> bytes:
        message = None
        while message is None:
            with anyio.move_on_after(STALLED_UPLOAD_SECONDS):
                message = await self._request.receive()
            if message is None and self._service.is_stopping():
                raise UnavailableError("the server is stopping, and this upload has stalled. Send it again")
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        self._has_body = not message.get("more_body")
        return bytes(message.get("body", b""))

    async def _answer(self, body: bytes) -> None:
        service, content_type = self._service, self._request.headers.get("content-type", "")
        if (kind := media_type(content_type)) in JSON_LINES_TYPES and not self._is_chat:
            requests = await asyncio.to_thread(parse_lines, body, self._request.scope["query_string"])
            replies = await service.reply_to_lines(self._ticket, requests, self._arrived)
            await self._respond(200, kind, await asyncio.to_thread(b"".join, map(ascii_line, replies)))
            return
        request = await asyncio.to_thread(self._parse, body, content_type)
        costed = await service.with_cost(request)
        service.admit(self._ticket, [costed.cost])
        self._outcome["prompts"] = costed.cost.prompts
        if request.stream:
            self._clock.deadline += service.deadline(0, stream=True) - service.deadline(0, stream=False)
            envelope: Record = {}
            async with aclosing(service.events(costed, self._arrived, service.calls_at_once, envelope)) as events:
                if request.chat:
                    last = await self._stream_chat(request.chat, events, envelope)
                else:
                    last = await self._stream(request, events, envelope)
            await self._write(last)
            return
        reply = await service.reply(costed, self._arrived, service.calls_at_once)
        if isinstance(reply, dict) and "error" in reply:
            raise error_from(reply)
        await self._respond(200, "application/json", ascii_line(reply))

    def _parse(self, body: bytes, content_type: str) -> InferenceRequest:
        read = read_body(body, content_type, self._is_chat)
        self._is_chat = read.is_chat
        headers, given = self._request.headers, self._request.scope["query_string"]
        if isinstance(read.content, bytes):  # beside JSON, custom attributes are the caller's own, such as a trace id
            given = given or headers.get(CUSTOM_ATTRIBUTES, "").encode("latin-1")
            given = given if given or read.form else self._service.options.default_query
        stream = any(STREAM_TYPE in headers.get(name, "") for name in ("accept", "x-amzn-sagemaker-accept"))
        return parse_request(read, given, stream)

    async def _stream(self, request: InferenceRequest, events: AsyncGenerator[Record, None], envelope: Record) -> bytes:
        """Sends the events, and returns what ends the stream."""
        async for event in events:
            if "error" in event and not ("query" in event and (request.listed or "page" in event)):
                raise error_from(event)
            await self._write_part(STREAM_TYPE, ascii_line(event))
        return stream_end(envelope)

    async def _stream_chat(self, options: ChatOptions, events: AsyncGenerator[Record, None], envelope: Record) -> bytes:
        stream = None
        async for event in events:
            if "error" in event:
                raise error_from(event)
            stream = stream or ChatStream(options, envelope)  # the envelope is empty until the first event
            await self._write_part(EVENT_STREAM_TYPE, stream.after(event))
        assert stream
        return stream.end()

    async def _write_part(self, content_type: str, data: bytes) -> None:
        """The status waits for the first part, so that a request that fails outright still gets its own."""
        if not self._has_begun:
            await self._begin(200, {"content-type": content_type, "x-accel-buffering": "no"})
        await self._write(data, more=True)

    async def _refuse(self, error: Exception) -> None:
        if not isinstance(error, LaNeuronError):
            LOG.error("request failed", exc_info=error)
        record = error_record(error)
        # A refusal's message may quote the request, so only the server's own faults are logged in full.
        cause = {"error": record["type"]} | ({"message": record["error"]} if record["status"] >= 500 else {})
        self._reply_headers |= error_headers(record["status"])
        shown = chat_error(record) if self._is_chat else record
        with anyio.move_on_after(DRAIN_SECONDS):
            if self._has_begun:
                await self._write(server_sent(shown) if self._is_chat else ascii_line(shown))
            else:
                await self._respond(self._status_of(error), "application/json", ascii_line(shown))
        self._outcome |= {"status": record["status"], **cause}

    def _status_of(self, error: Exception) -> int:
        """Any refusal fails a whole batch transform job, so there one object's fault is that object's output."""
        is_the_objects = isinstance(error, FAULTS_OF_ONE_IMAGE) or self._outcome.get("request_bytes") == 0
        return 200 if self._service.in_batch_job and is_the_objects else error_record(error)["status"]

    async def _respond(self, status: int, content_type: str, body: bytes) -> None:
        await self._begin(status, {"content-type": content_type, "content-length": str(len(body))})
        await self._write(body, more=not self._has_body)
        if not self._has_body:  # closing on a client that is still sending would reset it before it read the refusal
            with anyio.move_on_after(DRAIN_SECONDS - 1), suppress(ClientDisconnect, UnavailableError):
                while not self._has_body:
                    await self._receive_chunk()
            await self._write(b"")

    async def _begin(self, status: int, headers: dict[str, str]) -> None:
        self._has_begun, self._outcome["status"] = True, status
        encoded = [(name.encode(), value.encode()) for name, value in (self._reply_headers | headers).items()]
        await self._send({"type": "http.response.start", "status": status, "headers": encoded})

    async def _write(self, data: bytes, more: bool = False) -> None:
        await self._send({"type": "http.response.body", "body": data, "more_body": more})

    def _account(self) -> None:
        status, seconds = self._outcome["status"], time.monotonic() - self._arrived
        self._service.metrics.requests.labels(status).inc()
        if status == 200:
            self._service.metrics.seconds.observe(seconds)
        level = logging.ERROR if status >= 500 else logging.INFO
        log("request", level, id=self._reply_headers["x-request-id"], seconds=round(seconds, 3), **self._outcome)


def check_key(key: str | None, headers: Mapping[str, str]) -> None:
    scheme, _, given = headers.get("authorization", "").partition(" ")
    if key and not (scheme.lower() == "bearer" and secrets.compare_digest(given.strip().encode(), key.encode())):
        raise UnauthorizedError(
            "the API key is missing or wrong. Send the header Authorization: Bearer <key>, "
            "or set LA_NEURON_API_KEY for la-neuron's commands and its Client"
        )
