"""A long job on a server. It keeps many images in flight, outlasts faults, and takes answers from one model only."""

import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable, Mapping
from concurrent.futures import wait
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Generic

from PIL import Image
from tenacity import Retrying, retry_if_exception, stop_after_delay, wait_exponential

from la_neuron.client.call import RemoteCall, Reply
from la_neuron.client.client import LONGEST_PAUSE, Client
from la_neuron.core.base_call import Outcome, Tag
from la_neuron.core.errors import (
    DeviceError,
    LaNeuronError,
    LaNeuronWarning,
    MissingPackageError,
    PassError,
    SettingsError,
)
from la_neuron.core.images.picture import Picture
from la_neuron.core.protocol import (
    FAULTS_OF_ONE_IMAGE,
    BusyError,
    DeadlineError,
    ServerError,
    UnauthorizedError,
    UnavailableError,
)
from la_neuron.core.queries.tasks import TaskSpec
from la_neuron.core.results.result import Result
from la_neuron.core.threads import lined_up

RETRY_SECONDS = 600  # a replica takes minutes to load again
FIRST_PAUSE = 0.5
SILENT_SECONDS = 60  # after which the user is told what the job waits for
WINDOW_PER_REQUEST = 2  # so that one slow answer at the head of the line does not stop the sending

# An image may be in a format that the server cannot read, or so large that its tiles are too many.
FAULTS_OF_A_FILE = (*FAULTS_OF_ONE_IMAGE, MissingPackageError, SettingsError)


@dataclass
class _Entry(Generic[Tag]):
    tag: Tag
    picture: Picture | LaNeuronError
    spec: TaskSpec
    call: RemoteCall | None = None


class Job:
    def __init__(self, client: Client) -> None:
        self.client = client
        self._streams = False  # a streamed request has a longer deadline

    @cached_property
    def first_reply(self) -> Reply:
        """It names the model that every later reply must come from."""
        return self._probe(patience=0)  # a wrong address should show at once

    def outcomes(
        self,
        pictures: Iterable[tuple[Tag, Picture | LaNeuronError]],
        spec_for: Callable[[Tag], TaskSpec],
        settings: Mapping[str, Any],
    ) -> Generator[tuple[Tag, Outcome], None, None]:
        """In order, each picture's result or its own error. A fault that is not one picture's is raised."""
        line: deque[_Entry[Tag]] = deque()
        sent = (self._submit(_Entry(tag, picture, spec_for(tag)), settings) for tag, picture in pictures)
        try:
            for _ in lined_up(sent, line, lambda: len(line) < WINDOW_PER_REQUEST * self.client.concurrency):
                outcome = self._settle(line, settings)
                yield line.popleft().tag, outcome
        finally:
            for entry in line:
                if entry.call:
                    entry.call.cancel()

    def _submit(self, entry: _Entry[Tag], settings: Mapping[str, Any]) -> _Entry[Tag]:
        if isinstance(entry.picture, Picture):
            on_detection = (lambda _: None) if self._streams else None
            entry.call = self.client.submit(entry.picture, entry.spec, on_detection=on_detection, **settings)
        return entry

    def _settle(self, line: deque[_Entry[Tag]], settings: Mapping[str, Any]) -> Outcome:
        """Of the first in line. A replica that dies fails all that it holds, so each of those is tried again alone."""
        first = line[0]
        if isinstance(first.picture, LaNeuronError):
            return first.picture
        assert first.call
        outcome = self._outcome(first.call, settings)
        if _is_in_doubt(outcome):
            self._streams |= isinstance(outcome, DeadlineError)
            for entry in line:
                if entry.call and isinstance(other := self._wait(entry.call), UnavailableError):
                    raise _stopping(other)
            self._check_model(self._probe(self.client.retry_seconds))
            self._submit(first, settings)
            outcome = self._outcome(first.call, settings)
            if _is_in_doubt(outcome) and not isinstance(outcome, BusyError):
                # If it answers others, the fault is this one's.
                self._check_model(self._probe(self.client.retry_seconds))
                return ServerError(f"{first.picture.name} failed twice, the second time when sent alone: {outcome}")
        if isinstance(outcome, (Result, *FAULTS_OF_A_FILE)):
            return outcome
        raise _stopping(outcome)

    def _outcome(self, call: RemoteCall, settings: Mapping[str, Any]) -> Outcome:
        outcome = self._wait(call)
        if call.reply:
            self._check_model(call.reply)
        if isinstance(outcome, Result) and outcome.stop_reason == "deadline" and settings.get("deadline") is None:
            return DeadlineError("the server's deadline cut its answer off. Raise that deadline, or ask for less")
        return outcome

    def _wait(self, call: RemoteCall) -> Outcome:
        if not wait([call.future], SILENT_SECONDS).done:
            reason = call.refusal or "the server may be slow, or the endpoint may be scaling up from zero"
            warnings.warn(f"still waiting for {self.client.target}: {reason}", LaNeuronWarning, stacklevel=2)
        try:
            return call.future.result()
        except LaNeuronError as error:
            return error

    def _probe(self, patience: float) -> Reply:
        retrying = Retrying(
            retry=retry_if_exception(_is_in_doubt),
            stop=stop_after_delay(patience),
            wait=wait_exponential(FIRST_PAUSE, LONGEST_PAUSE),
            reraise=True,
        )
        try:
            return retrying(self._smallest_reply)
        except LaNeuronError as error:
            raise (_stopping(error) if patience else error) from None

    def _smallest_reply(self) -> Reply:
        """SageMaker passes on no route that would only name the model."""
        call = self.client.submit(Image.new("RGB", (28, 28)), "object", "point", max_new_tokens=1)
        try:
            if isinstance(outcome := self._wait(call), LaNeuronError):
                raise outcome
        finally:
            call.cancel()
        assert call.reply
        return call.reply

    def _check_model(self, reply: Reply) -> None:
        first = self.first_reply
        if reply.model["fingerprint"] != first.model["fingerprint"]:
            change = f"other weights ({reply.model['name']}, {reply.model['fingerprint']:.16})"
        elif reply.variant != first.variant:
            change = f"another variant of the model ({reply.variant})"
        else:
            return
        raise ServerError(
            f"{self.client.target} now serves {change}, so the run stopped, and kept none of those answers. "
            "Put the first model back and resume, or choose another output"
        )


def _is_in_doubt(outcome: object) -> bool:
    """Whether the image, the others that ran beside it or chance may be the cause."""
    certain = (UnauthorizedError, UnavailableError, *FAULTS_OF_A_FILE)
    return isinstance(outcome, ServerError | DeviceError | PassError) and not isinstance(outcome, certain)


def _stopping(error: LaNeuronError) -> LaNeuronError:
    if isinstance(error, ServerError):
        said = str(error) if str(error).endswith((".", "?")) else f"{error}."
        error.args = (f"{said} The run has stopped, and the same command resumes it",)
    return error
