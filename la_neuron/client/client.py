"""`Client`: the calls of `NeuronDetector`, answered by a server."""

import os
import threading
import warnings
from collections.abc import Generator
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from typing_extensions import Unpack

from la_neuron.client.call import RemoteCall, Reply, Senders
from la_neuron.client.payload import Payload, build_payload
from la_neuron.core.base_call import Outcome
from la_neuron.core.base_detector import Asked, BaseDetector
from la_neuron.core.errors import InputError, LaNeuronError, LaNeuronWarning, SettingsError
from la_neuron.core.images.picture import EncodedImage, ImageLike, Picture, as_picture
from la_neuron.core.protocol import (
    SAGEMAKER,
    BusyError,
    Record,
    ServerError,
    TooLargeError,
    UnavailableError,
    error_from,
)
from la_neuron.core.queries.tasks import TaskSpec
from la_neuron.core.results.result import Result
from la_neuron.core.settings import Settings
from la_neuron.core.signatures import takes
from la_neuron.core.stats import Stats
from la_neuron.core.storage.text import json_object
from la_neuron.core.task_methods import CallKeywords, OnDetection
from la_neuron.core.urls import without_secrets

if TYPE_CHECKING:
    from tenacity import RetryCallState

    from la_neuron.client.transports import Transport

FIRST_PAUSE, LONGEST_PAUSE = 0.25, 8.0  # seconds

ASSUMED_SLOTS = 8  # until the server has said
MOST_BY_DEFAULT = 256  # requests in flight
CALLS_AHEAD_PER_REQUEST = 2


def is_server(location: object) -> bool:
    """Whether it is a server's address, where a model's could stand too."""
    return isinstance(location, str) and location.startswith(("http://", "https://", SAGEMAKER))


class Client(BaseDetector[RemoteCall]):
    """Safe to call from many threads, whose requests the server then batches. See docs/reference/serving.md."""

    def __init__(
        self,
        target: str,
        *,
        api_key: str | None = None,
        region: str | None = None,
        profile: str | None = None,
        s3: str | None = None,
        retry_seconds: float = 60,
        payload_limit: int | None = None,
        concurrency: int | None = None,
    ) -> None:
        """`target` is a URL, sagemaker://NAME or just that name. `s3` is where an asynchronous endpoint's requests go.

        `concurrency` is how many requests `submit` and the batches keep in flight.
        """
        from la_neuron.client.endpoints import endpoint_transport  # late, as httpx is slow to import
        from la_neuron.client.transports import UrlTransport

        if concurrency is not None and not (isinstance(concurrency, int) and concurrency >= 1):
            raise SettingsError(f"concurrency should be a whole number of at least 1, not {concurrency!r:.40}")
        if not retry_seconds >= 0:
            raise SettingsError(f"retry_seconds should be 0 or more, not {retry_seconds}")
        self.target, self.retry_seconds = without_secrets(target), retry_seconds
        self.model: Record | None = None  # the name and fingerprint of the weights that answered last
        if "://" in target and not target.startswith(SAGEMAKER):
            if region or profile or s3:
                raise SettingsError("region, profile and s3 are for an endpoint's name, not for a URL")
            self._transport: Transport = UrlTransport(target, api_key or os.environ.get("LA_NEURON_API_KEY"))
        elif api_key:
            raise SettingsError("api_key is for a URL. An endpoint takes your AWS credentials")
        else:
            self._transport = endpoint_transport(target, region, profile, s3)
        self._payload_limit, self._concurrency, self._slots = payload_limit, concurrency, ASSUMED_SLOTS
        self._senders_by_process: dict[int, Senders] = {}  # threads survive neither a fork nor pickling

    @property
    def concurrency(self) -> int:
        """As given, or else enough to keep one server or instance busy."""
        return self._concurrency or min(MOST_BY_DEFAULT, self._transport.requests_per_slot * self._slots)

    @property
    def stats(self) -> Stats:
        """The sum over this client's results. A pass that requests shared counts once for each."""
        return self._senders.stats

    @takes(Settings)
    def run(
        self, image: ImageLike, query: Any = None, task: str = "detect", **settings: Unpack[CallKeywords]
    ) -> Result:
        """Any task, by name."""
        on_detection = settings.pop("on_detection", None)
        return self._call(image, query, task, settings, on_detection).send_here().result()

    def encode(self, image: ImageLike) -> EncodedImage:
        """Reads the image now, and sends nothing. The features stay on the server, which caches them by itself."""
        picture = as_picture(image)
        _ = picture.size  # so that a bad image is refused here
        return EncodedImage(picture, np.empty((0, 0), np.float32))

    def clear_caches(self) -> None:
        """Only warns: a server's caches are shared by all its clients."""
        message = f"a client cannot clear the caches of {self.target}, because all its clients share them"
        warnings.warn(message, LaNeuronWarning, stacklevel=2)

    def close(self) -> None:
        """Cancels what is running. A client that is simply dropped needs no closing."""
        self._senders.close(0 if self._in_callback() else self._transport.clearing_seconds)

    @property
    def _senders(self) -> Senders:
        known, process = self._senders_by_process, os.getpid()
        return known.get(process) or known.setdefault(process, Senders(self.concurrency, self._thread_name))

    @property
    def _calls_ahead(self) -> int:
        return CALLS_AHEAD_PER_REQUEST * self.concurrency

    def _new_call(
        self, picture: Picture, spec: TaskSpec, settings: Settings, on_detection: OnDetection | None
    ) -> RemoteCall:
        return RemoteCall(self._senders, partial(self._exchange, picture, [(spec, settings)]), on_detection)

    def _start_together(self, calls: list[RemoteCall]) -> None:
        for call in calls:
            call.start()

    def _start_stream(self, call: RemoteCall) -> None:
        threading.Thread(target=call.send_here, daemon=True).start()

    def _answer_many(self, picture: Picture, asked: list[Asked]) -> list[Outcome]:
        call = RemoteCall(self._senders, partial(self._exchange, picture, asked), None).send_here()
        return call.reply.outcomes if call.reply else [call.result()]  # which raises why there is no reply

    def _exchange(self, picture: Picture, asked: list[Asked], call: RemoteCall, was_too_large: bool = False) -> Reply:
        transport = self._transport
        stream = call.streams and transport.can_stream
        limit = self._payload_limit or transport.payload_limit
        is_untouched = transport.may_take_more and not (self._payload_limit or was_too_large)
        payload = build_payload(picture, asked, limit, stream, is_untouched)
        try:
            with closing(self._records(transport, payload.body, stream, call)) as records:
                outcomes, envelope = self._streamed(records, payload, call) if stream else self._whole(records, payload)
        except LaNeuronError as error:
            if isinstance(error, TooLargeError) and is_untouched and len(payload.body) > limit:
                return self._exchange(picture, asked, call, was_too_large=True)
            if (successor := transport.successor(error) if transport is self._transport else self._transport) is None:
                raise payload.error(error) from None
            self._transport = successor
            return self._exchange(picture, asked, call)
        if "model_variant" not in envelope:
            raise ServerError(
                f"{self.target} runs la-neuron 0.1, which this client does not speak to. Upgrade the server"
            )
        self.model, self._slots = envelope["model"], envelope["slots"]
        self._senders.pool.limit = self.concurrency
        if call.streams and not stream and isinstance(outcomes[0], Result):
            for detection in outcomes[0]:
                call.report(detection)
        return Reply(outcomes, envelope["model"], envelope["model_variant"])

    def _whole(self, records: Generator[Record, None, None], payload: Payload) -> tuple[list[Outcome], Record]:
        replies = list(records)
        if len(replies) != 1 or not {"results", "model"} <= replies[0].keys():
            raise self._strange_reply()
        results = replies[0]["results"]
        return [payload.error(error_from(e)) if "error" in e else payload.result(e) for e in results], replies[0]

    def _streamed(
        self, records: Generator[Record, None, None], payload: Payload, call: RemoteCall
    ) -> tuple[list[Outcome], Record]:
        result, envelope = None, None
        for record in records:
            if "error" in record:
                raise error_from(record)
            if "detection" in record:
                call.report(payload.detection(record))
            elif "result" in record:
                result = payload.result(record["result"])
            elif record.get("done"):
                envelope = record
        if result is None or envelope is None:
            raise ServerError(f"the stream from {self.target} broke off before its end")
        return [result], envelope

    def _records(
        self, transport: "Transport", body: bytes, stream: bool, call: RemoteCall
    ) -> Generator[Record, None, None]:
        from tenacity import Retrying, retry_if_exception_type, stop_after_delay

        # Only these are sent again: both come before anything has run.
        retrying = Retrying(
            retry=retry_if_exception_type((BusyError, UnavailableError)),
            wait=partial(self._pause, call),
            sleep=call.pause,
            stop=stop_after_delay(self.retry_seconds),
            reraise=True,
        )
        with closing(retrying(transport.send, body, stream, call.pause)) as lines:
            for number, line in enumerate(lines):
                try:
                    yield json_object(line, "the reply")
                except InputError:
                    if number or (stream and line.startswith("{")):  # it ends in mid-line, which `_streamed` reports
                        return
                    raise self._strange_reply() from None

    def _pause(self, call: RemoteCall, attempt: "RetryCallState") -> float:
        """At least as long as the server's `Retry-After` asks, and never past `retry_seconds`."""
        from tenacity import wait_random_exponential

        refusal = attempt.outcome and attempt.outcome.exception()
        call.refusal = str(refusal)
        seconds = getattr(refusal, "retry_after", 0) + wait_random_exponential(FIRST_PAUSE, LONGEST_PAUSE)(attempt)
        return max(0, min(seconds, self.retry_seconds - (attempt.seconds_since_start or 0)))

    def _strange_reply(self) -> ServerError:
        return ServerError(f"the reply from {self.target} is not la-neuron's. Check the address or the endpoint's name")

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_senders_by_process": {}}

    def __repr__(self) -> str:
        return f"Client({self.target!r})"
