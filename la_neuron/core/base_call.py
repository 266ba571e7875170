"""A call in flight, here or on a server, and a line of such calls whose outcomes come in order."""

import sys
import traceback
import warnings
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import Future, InvalidStateError
from typing import Any, TypeVar

from la_neuron.core.errors import DeviceError, LaNeuronError, NoticeWarning, RequestCancelledError
from la_neuron.core.images.picture import Picture
from la_neuron.core.results.result import Result
from la_neuron.core.threads import lined_up

# A batch keeps this many calls going whatever their images, and more only while those add up to fewer pixels than that.
FEW_CALLS, MOST_PIXELS = 16, 200 * 10**6

Tag = TypeVar("Tag")
Outcome = Result | LaNeuronError
_Tagged = tuple[Tag, "BaseCall | LaNeuronError"]


class BaseCall(ABC):
    """What `submit` returns. Wait for its `result()`, `await` it, or `cancel()` it."""

    def __init__(self) -> None:
        self.future: Future[Result] = Future()
        self.future.set_running_or_notify_cancel()  # only `cancel` below frees the slots, so the future's own is off

    def result(self, timeout: float | None = None) -> Result:
        try:
            return warn_notices(self.future.result(timeout))
        except KeyboardInterrupt:
            self.cancel()
            raise

    def __await__(self) -> Generator[Any, None, Result]:
        import asyncio

        try:
            return warn_notices((yield from asyncio.wrap_future(self.future).__await__()))
        finally:
            self.cancel()

    @property
    def held_picture(self) -> Picture | None:
        """The one that it may keep decoded in this process."""
        return None

    def done(self) -> bool:
        return self.future.done()

    def cancel(self) -> bool:
        """Frees its slots. False if it had already ended."""
        return self._fail(RequestCancelledError("the request was cancelled"))

    @abstractmethod
    def start(self) -> "BaseCall": ...

    def _fail(self, error: BaseException) -> bool:
        try:
            self.future.set_exception(error)
        except InvalidStateError:
            return False
        return True


def warn_notices(result: Result) -> Result:
    """Raises a result's notices as warnings. Call it on the caller's own thread."""
    for notice in result.notices:
        warnings.warn(notice, NoticeWarning, stacklevel=_callers_level())
    return result


def _callers_level() -> int:
    """Of the nearest frame outside this package. Each task's method reaches `warn_notices` at another depth."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return next((level for level, name in enumerate(modules, 1) if not name.startswith(("la_neuron.", "tqdm."))), 1)


def in_order(calls: Iterable[_Tagged[Tag]], ahead: int) -> Generator[tuple[Tag, Outcome], None, None]:
    """Each call's result or its own error, beside its tag. It keeps `ahead` calls going; only a dead device raises."""
    line: deque[_Tagged[Tag]] = deque()
    try:
        for _, first in lined_up(calls, line, lambda: len(line) < ahead and not _fills_memory(line)):
            outcome = _outcome(first)
            yield line.popleft()[0], outcome
    finally:
        for _, call in line:
            if isinstance(call, BaseCall):
                call.cancel()


def _fills_memory(line: deque[_Tagged[Tag]]) -> bool:
    """A GPU's many slots want many calls ahead, but as many large photos would fill the host's memory."""
    if len(line) < FEW_CALLS:
        return False
    held = {call.held_picture for _, call in line if isinstance(call, BaseCall)}
    return sum(picture.pixel_count for picture in held if picture) >= MOST_PIXELS


def _outcome(call: BaseCall | LaNeuronError) -> Outcome:
    try:
        return call.future.result() if isinstance(call, BaseCall) else call
    except DeviceError:
        raise
    except LaNeuronError as error:
        return error
