"""`Client`: the task methods of `NeuronDetector`, answered by a server."""

import json
import os
import random
import time
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from typing import Any

from la_neuron.client.payload import Payload, build_payload
from la_neuron.client.transport import Transport, UrlTransport
from la_neuron.errors import LaNeuronError, SettingsError
from la_neuron.inputs.picture import ImageLike
from la_neuron.results.detection import Detection
from la_neuron.results.result import Result
from la_neuron.serving.refusals import BusyError, Record, ServerError, UnavailableError, error_from
from la_neuron.tasks.batches import collect
from la_neuron.tasks.call import announced
from la_neuron.tasks.methods import TaskMethods

FIRST_PAUSE, LONGEST_PAUSE = 0.25, 8.0  # seconds


class Client(TaskMethods):
    """Safe to call from many threads, whose requests the server then batches."""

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
    ) -> None:
        """`target` is a URL or an endpoint's name. An asynchronous endpoint also needs `s3`, a prefix for requests."""
        self.target = target
        self.model: Record | None = None  # the name and fingerprint of the weights that answered last
        self._retry_seconds = retry_seconds
        if "://" in target:
            if region or profile or s3:
                raise SettingsError("region, profile and s3 are for an endpoint's name, not for a URL")
            self._transport: Transport = UrlTransport(target, api_key or os.environ.get("LA_NEURON_API_KEY"))
        elif api_key:
            raise SettingsError("api_key is for a URL. An endpoint takes your AWS credentials")
        else:
            from la_neuron.client.endpoint import endpoint_transport

            self._transport = endpoint_transport(target, region, profile, s3)
        self._payload_limit = payload_limit or self._transport.payload_limit

    def run(self, image: ImageLike, query: Any = None, task: str = "detect", **settings: Any) -> Result:
        [outcome] = self._outcomes(build_payload(image, [(task, query, settings)], self._payload_limit))
        if isinstance(outcome, LaNeuronError):
            raise outcome
        return announced(outcome)

    def run_many(
        self, image: ImageLike, queries: Iterable[Sequence[Any]], *, return_errors: bool = False, **settings: Any
    ) -> list[Any]:
        """In order, the results of `(task, query)` or `(task, query, settings)`. The image travels once."""
        asked = []
        for each in queries:
            if not isinstance(each, tuple | list) or len(each) not in (2, 3):
                raise SettingsError(f"a query should be (task, query) or (task, query, settings), not {each!r:.80}")
            asked.append((each[0], each[1], settings | dict(each[2] if len(each) == 3 else {})))
        payload = build_payload(image, asked, self._payload_limit)
        outcomes = (each if isinstance(each, LaNeuronError) else announced(each) for each in self._outcomes(payload))
        return collect(outcomes, asked, False, return_errors)

    def stream(
        self, image: ImageLike, query: Any = None, task: str = "detect", **settings: Any
    ) -> Generator[Detection | Result, None, None]:
        """Each detection as it is decoded, then the `Result`, which is the authority: it may drop or merge some."""
        payload = build_payload(image, [(task, query, settings)], self._payload_limit, stream=True)
        result = None
        with closing(self._records(payload.body, stream=True)) as records:
            for record in records:
                if "error" in record:
                    raise error_from(record)
                if "detection" in record:
                    yield payload.detection(record["detection"])
                elif "result" in record:
                    result = payload.result(record["result"])
                elif record.get("done") and result is not None:
                    self.model = record["model"]
                    yield announced(result)
                    return
        raise ServerError(f"the stream from {self.target} broke off before its end")

    def _outcomes(self, payload: Payload) -> list[Result | LaNeuronError]:
        records = list(self._records(payload.body, stream=False))
        if len(records) != 1 or "results" not in records[0]:
            raise self._strange_reply()
        self.model = records[0]["model"]
        return [error_from(each) if "error" in each else payload.result(each) for each in records[0]["results"]]

    def _records(self, body: bytes, stream: bool) -> Generator[Record, None, None]:
        """A part of a stream may end anywhere, so bytes are held until their line is whole."""
        rest = b""
        with closing(self._parts(body, stream)) as parts:
            for part in parts:
                *lines, rest = (rest + part).split(b"\n")
                yield from self._parsed(lines)
        if rest and not stream:
            yield from self._parsed([rest])

    def _parsed(self, lines: list[bytes]) -> Iterator[Record]:
        for line in lines:
            try:
                record = json.loads(line)
            except (ValueError, RecursionError):
                record = None
            if not isinstance(record, dict):
                raise self._strange_reply()
            yield record

    def _parts(self, body: bytes, stream: bool) -> Generator[bytes, None, None]:
        """Only a 429 or a 503 is sent again: both come before anything has run."""
        give_up, pause = time.monotonic() + self._retry_seconds, FIRST_PAUSE
        while True:
            try:
                return self._transport.send(body, stream)
            except (BusyError, UnavailableError):
                if time.monotonic() >= give_up:
                    raise
            time.sleep(max(0, min(random.uniform(pause / 2, pause), give_up - time.monotonic())))
            pause = min(2 * pause, LONGEST_PAUSE)

    def _strange_reply(self) -> ServerError:
        return ServerError(f"the reply from {self.target} is not la-neuron's. Check the address or the endpoint's name")

    def __repr__(self) -> str:
        return f"Client({self.target!r})"
