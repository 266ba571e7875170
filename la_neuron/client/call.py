"""A call of a `Client`, and the threads that send such calls."""

import threading
from collections.abc import Callable
from concurrent.futures import InvalidStateError
from contextlib import suppress
from dataclasses import dataclass

from la_neuron.core.base_call import BaseCall, Outcome
from la_neuron.core.errors import LaNeuronError, RequestCancelledError
from la_neuron.core.protocol import Record
from la_neuron.core.results.boxes import Detection
from la_neuron.core.results.result import Result
from la_neuron.core.stats import Stats
from la_neuron.core.task_methods import OnDetection
from la_neuron.core.threads import DaemonPool


@dataclass(frozen=True)
class Reply:
    outcomes: list[Outcome]  # one for each query
    model: Record  # the name and fingerprint of the weights
    variant: Record


class RemoteCall(BaseCall):
    """Cancelled, it is not sent or tried again, and its stream is closed. A whole reply under way is dropped."""

    def __init__(
        self, senders: "Senders", exchange: Callable[["RemoteCall"], Reply], on_detection: OnDetection | None
    ) -> None:
        super().__init__()
        self.reply: Reply | None = None
        self.refusal: str | None = None  # why it was last put off
        self.streams = on_detection is not None
        self._senders, self._on_detection = senders, on_detection
        self._exchange: Callable[[RemoteCall], Reply] | None = exchange
        self._ended = ended = threading.Event()
        self.future.add_done_callback(lambda _: ended.set())

    def start(self) -> "RemoteCall":
        self._senders.add(self)
        self._senders.pool.submit(self._send)
        return self

    def send_here(self) -> "RemoteCall":
        """On the caller's own thread, so it does not wait for one of the client's."""
        self._senders.add(self)
        self._send()
        return self

    def _send(self) -> None:
        exchange, self._exchange = self._exchange, None  # a call that its caller keeps should not keep the image
        try:
            if exchange and not self.done():
                self.reply = exchange(self)
                self._senders.count(self.reply)
                if isinstance(outcome := self.reply.outcomes[0], LaNeuronError):
                    raise outcome
                with suppress(InvalidStateError):
                    self.future.set_result(outcome)
        except BaseException as error:  # a callback may raise anything, and its caller must not be left waiting
            self._fail(error)
        finally:
            self._senders.remove(self)

    def pause(self, seconds: float) -> None:
        """Raises as soon as the call is cancelled."""
        if self._ended.wait(seconds):
            raise RequestCancelledError("the request was cancelled")

    def report(self, detection: Detection) -> None:
        self.pause(0)
        if self._on_detection is not None:
            self._on_detection(detection)


class Senders:
    """What a client has in one process: its threads, its calls under way, and the sum of their statistics."""

    def __init__(self, limit: int, thread_name: str) -> None:
        self.pool = DaemonPool(limit, thread_name)
        self.stats = Stats()
        self._calls: set[RemoteCall] = set()
        self._is_closed = False
        self._changed = threading.Condition()

    def add(self, call: RemoteCall) -> None:
        with self._changed:
            self._calls.add(call)
        if self._is_closed:
            call._fail(RequestCancelledError("the client has been closed"))

    def remove(self, call: RemoteCall) -> None:
        with self._changed:
            self._calls.remove(call)
            self._changed.notify_all()

    def count(self, reply: Reply) -> None:
        with self._changed:
            self.stats = sum((each.stats for each in reply.outcomes if isinstance(each, Result)), self.stats)

    def close(self, patience: float) -> None:
        """Cancels every call, and gives them so many seconds to clear up."""
        with self._changed:
            self._is_closed, calls = True, list(self._calls)
        for call in calls:
            call.cancel()
        with self._changed:
            self._changed.wait_for(lambda: not self._calls, patience)
