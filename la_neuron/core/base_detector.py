"""The calls that `NeuronDetector` and `Client` share: submitting, streaming, live video, async and batches."""

import os
import queue
import threading
from abc import abstractmethod
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import closing
from itertools import chain, islice
from typing import Any, Generic, Literal, TypeVar, overload
from weakref import WeakValueDictionary

import numpy as np
from typing_extensions import Unpack

from la_neuron.core.base_call import BaseCall, Outcome, in_order, warn_notices
from la_neuron.core.errors import InputError, LaNeuronError, SettingsError
from la_neuron.core.images.picture import EncodedImage, ImageLike, Picture, TensorLike, as_picture
from la_neuron.core.keywords import SettingsKeywords
from la_neuron.core.live.feed import Feed
from la_neuron.core.live.sources import parse_source
from la_neuron.core.live.watching import Pace, watched
from la_neuron.core.progress import is_interactive, progress_bar
from la_neuron.core.queries.labels import LabelsLike
from la_neuron.core.queries.tasks import TaskSpec, parse_query, parse_settings
from la_neuron.core.results.boxes import Detection
from la_neuron.core.results.result import Result
from la_neuron.core.settings import Settings
from la_neuron.core.signatures import takes
from la_neuron.core.stats import Stats
from la_neuron.core.task_methods import CallKeywords, OnDetection, TaskMethods
from la_neuron.core.validation import validated

Asked = tuple[TaskSpec, Settings]

STARTED_TOGETHER = 8  # calls of a batch. More would leave the device idle while their images are resized

CallT = TypeVar("CallT", bound=BaseCall)
DetectorT = TypeVar("DetectorT")


def collect(
    outcomes: Generator[Result | LaNeuronError, None, None], entries: object, progress: bool | None, return_errors: bool
) -> list[Any]:
    """Left out, `progress` shows a bar where a person can see it."""
    total = len(entries) if isinstance(entries, Sized) else None
    with closing(outcomes):
        gathered = list(progress_bar(outcomes, "Detecting", is_interactive() if progress is None else progress, total))
    for index, outcome in enumerate(gathered):
        if isinstance(outcome, LaNeuronError) and not return_errors:
            error = LaNeuronError.__new__(type(outcome), f"request {index}: {outcome}")
            error.results = gathered
            raise error from None
    return gathered


class BaseDetector(TaskMethods, Generic[CallT]):
    @abstractmethod
    def _new_call(
        self, picture: Picture, spec: TaskSpec, settings: Settings, on_detection: OnDetection | None
    ) -> CallT:
        """It is not started yet."""

    @abstractmethod
    def _start_together(self, calls: list[CallT]) -> None: ...

    @property
    @abstractmethod
    def _calls_ahead(self) -> int:
        """How many calls a batch keeps going."""

    @property
    @abstractmethod
    def stats(self) -> Stats: ...

    @abstractmethod
    def encode(self, image: ImageLike) -> EncodedImage: ...

    @abstractmethod
    def clear_caches(self) -> None: ...

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self: DetectorT) -> DetectorT:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @takes(Settings)
    def run(
        self, image: ImageLike, query: Any = None, task: str = "detect", **settings: Unpack[CallKeywords]
    ) -> Result:
        """Any task, by name."""
        self._refuse_waiting_in_callback()
        return self.submit(image, query, task, **settings).result()

    @overload
    def __call__(self, image: ImageLike, labels: LabelsLike, **settings: Unpack[CallKeywords]) -> Result: ...
    @overload
    def __call__(
        self, image: list[Any] | tuple[Any, ...], labels: LabelsLike, **settings: Unpack[SettingsKeywords]
    ) -> list[Result]: ...
    @takes(Settings)
    def __call__(self, image: Any, labels: LabelsLike, **settings: Any) -> Result | list[Result]:
        """`detect` for one image, and `detect_batch` for a list of them."""
        if isinstance(image, list | tuple):
            return self.detect_batch(image, labels, **settings)
        return self.detect(image, labels, **settings)

    @takes(Settings)
    def submit(
        self,
        image: ImageLike,
        query: Any = None,
        task: str = "detect",
        *,
        on_detection: OnDetection | None = None,
        **settings: Unpack[SettingsKeywords],
    ) -> CallT:
        """Starts a call and returns at once.

        `on_detection` gets each detection as it is decoded, on one of the detector's own threads. If it raises, this
        call fails with that error, and no other does.
        """
        call = self._call(image, query, task, settings, on_detection)
        call.start()
        return call

    def _call(
        self,
        image: ImageLike,
        query: Any,
        task: str,
        settings: Mapping[str, Any],
        on_detection: OnDetection | None = None,
    ) -> CallT:
        spec = parse_query(task, query)
        return self._new_call(as_picture(image), spec, parse_settings(spec.task, settings), on_detection)

    @property
    def _thread_name(self) -> str:
        """Of the threads that run callbacks."""
        return f"la-neuron-host-{id(self):x}"

    def _in_callback(self) -> bool:
        return threading.current_thread().name.startswith(self._thread_name)

    def _refuse_waiting_in_callback(self) -> None:
        """Callbacks that waited on every host thread would leave none to finish what they wait for."""
        if self._in_callback():
            raise InputError("a callback must not wait for its own detector. Use submit there, and wait elsewhere")

    @takes(Settings)
    async def detect_async(self, image: ImageLike, labels: LabelsLike, **settings: Unpack[CallKeywords]) -> Result:
        return await self.submit(image, labels, "detect", **settings)

    @takes(Settings)
    async def predict_async(self, image: ImageLike, prompt: str, **settings: Unpack[CallKeywords]) -> Result:
        return await self.submit(image, prompt, "predict", **settings)

    @takes(Settings)
    def stream(
        self, image: ImageLike, query: Any = None, task: str = "detect", **settings: Unpack[SettingsKeywords]
    ) -> Generator[Detection | Result, None, None]:
        """Each detection as it is decoded, then the `Result`, which is the authority: it may drop or merge some."""
        spec = parse_query(task, query)  # now, so that a mistake shows here and the caller may reuse its buffer
        parse_settings(spec.task, settings)
        return self._stream(as_picture(image), spec, settings)

    def _stream(
        self, picture: Picture, spec: TaskSpec, settings: Mapping[str, Any]
    ) -> Generator[Detection | Result, None, None]:
        self._refuse_waiting_in_callback()
        events: queue.SimpleQueue[Detection | None] = queue.SimpleQueue()
        call = self._call(picture, spec, spec.task, settings, events.put)
        call.future.add_done_callback(lambda _: events.put(None))
        self._start_stream(call)
        try:
            while detection := events.get():
                yield detection
            yield call.result()
        finally:
            call.cancel()

    def _start_stream(self, call: CallT) -> None:
        call.start()

    @takes(Settings)
    def watch(
        self,
        source: str | int | os.PathLike[str],
        labels: Any = None,
        task: str = "detect",
        *,
        fps: float | None = None,
        end: float | None = None,
        **settings: Unpack[SettingsKeywords],
    ) -> Generator[Result, None, None]:
        """Results with track ids, each for the newest frame of an RTSP or HTTP stream, or of the camera of that number.

        For another `task`, `labels` is its query. It gives at most `fps` results a second, reconnects after a break,
        and stops `end` seconds after its first frame, or when it is closed.
        """
        spec = parse_query(task, labels)
        parse_settings(spec.task, settings)
        pace = validated(Pace, {"fps": fps, "end": end}, SettingsError, "settings")
        return watched(Feed(parse_source(source)), lambda frame: self.run(frame, spec, spec.task, **settings), pace)

    @overload
    def run_many(
        self,
        image: ImageLike,
        queries: Iterable[Sequence[Any]],
        *,
        return_errors: Literal[False] = ...,
        **settings: Unpack[SettingsKeywords],
    ) -> list[Result]: ...
    @overload
    def run_many(
        self,
        image: ImageLike,
        queries: Iterable[Sequence[Any]],
        *,
        return_errors: bool,
        **settings: Unpack[SettingsKeywords],
    ) -> list[Outcome]: ...
    @takes(Settings)
    def run_many(
        self,
        image: ImageLike,
        queries: Iterable[Sequence[Any]],
        *,
        return_errors: bool = False,
        **settings: Unpack[SettingsKeywords],
    ) -> list[Any]:
        """In order, the results of `(task, query)` or `(task, query, settings)`. The image is read and sent once."""
        asked = []
        for each in queries:
            if not isinstance(each, tuple | list) or len(each) not in (2, 3):
                raise SettingsError(f"a query should be (task, query) or (task, query, settings), not {each!r:.80}")
            spec = parse_query(each[0], each[1])
            asked.append((spec, parse_settings(spec.task, {**settings, **dict(each[2] if len(each) == 3 else {})})))
        outcomes = self._answer_many(as_picture(image), asked) if asked else []
        told = (warn_notices(each) if isinstance(each, Result) else each for each in outcomes)
        return collect(told, asked, False, return_errors)

    def _answer_many(self, picture: Picture, asked: list[Asked]) -> list[Outcome]:
        self._refuse_waiting_in_callback()
        calls = (self._new_call(picture, *each, None).start() for each in asked)
        with closing(in_order(enumerate(calls), self._calls_ahead)) as outcomes:
            return [outcome for _, outcome in outcomes]

    @overload
    def iterate(
        self,
        requests: Iterable[Any],
        task: str = ...,
        *,
        return_errors: Literal[False] = ...,
        ahead: int | None = ...,
        **settings: Unpack[SettingsKeywords],
    ) -> Generator[Result, None, None]: ...
    @overload
    def iterate(
        self,
        requests: Iterable[Any],
        task: str = ...,
        *,
        return_errors: bool,
        ahead: int | None = ...,
        **settings: Unpack[SettingsKeywords],
    ) -> Generator[Outcome, None, None]: ...
    @takes(Settings)
    def iterate(
        self,
        requests: Iterable[Any],
        task: str = "detect",
        *,
        return_errors: bool = False,
        ahead: int | None = None,
        **settings: Unpack[SettingsKeywords],
    ) -> Generator[Any, None, None]:
        """Lazily and in order, the results of any number of `(image, query)` or `(image, query, settings)`."""
        self._refuse_waiting_in_callback()
        if ahead and not (isinstance(ahead, int | np.integer) and ahead >= 1):
            raise SettingsError(f"ahead should be a whole number of at least 1, not {ahead!r:.40}")
        calls, ahead = self._calls(requests, task, settings), ahead or self._calls_ahead
        first = list(islice(calls, min(ahead, STARTED_TOGETHER)))
        self._start_together([each for each in first if not isinstance(each, InputError)])
        started = chain(first, (each if isinstance(each, InputError) else each.start() for each in calls))
        del first
        with closing(in_order(enumerate(started), ahead)) as outcomes:
            for _, outcome in outcomes:
                if isinstance(outcome, LaNeuronError) and not return_errors:
                    raise outcome
                yield warn_notices(outcome) if isinstance(outcome, Result) else outcome

    def _calls(self, entries: Iterable[Any], task: str, settings: Mapping[str, Any]) -> Iterator[CallT | InputError]:
        """A bad entry gives its error in its place."""
        _refuse_one_image(entries)
        parse_settings(task, settings)  # a fault that every entry shares is the batch's own
        # In a list, one object is one image. An iterator may refill one buffer with each frame, so nothing is shared.
        shared: WeakValueDictionary[object, Picture] = WeakValueDictionary()
        for entry in entries:
            try:
                image, query, own = _parts_of(entry)
                if isinstance(entries, list | tuple):
                    key = image if isinstance(image, str | os.PathLike) else id(image)
                    image = shared[key] = shared.get(key) or as_picture(image)
                yield self._call(image, query, task, {**settings, **own})
            except InputError as error:
                yield error

    @overload
    def predict_batch(
        self,
        requests: Iterable[Any],
        *,
        return_errors: Literal[False] = ...,
        progress: bool | None = ...,
        ahead: int | None = ...,
        **settings: Unpack[SettingsKeywords],
    ) -> list[Result]: ...
    @overload
    def predict_batch(
        self,
        requests: Iterable[Any],
        *,
        return_errors: bool,
        progress: bool | None = ...,
        ahead: int | None = ...,
        **settings: Unpack[SettingsKeywords],
    ) -> list[Outcome]: ...
    @takes(Settings)
    def predict_batch(
        self,
        requests: Iterable[Any],
        *,
        progress: bool | None = None,
        return_errors: bool = False,
        ahead: int | None = None,
        **settings: Unpack[SettingsKeywords],
    ) -> list[Any]:
        """In order, the results of `(image, prompt)` or `(image, prompt, settings)`.

        A bad request does not stop the others. Its error is raised once they are done, with every outcome in its
        `results`; with `return_errors`, it is returned in that request's place.
        """
        outcomes = self.iterate(requests, "predict", return_errors=True, ahead=ahead, **settings)
        return collect(outcomes, requests, progress, return_errors)

    @overload
    def detect_batch(
        self,
        requests: Iterable[Any],
        labels: LabelsLike | None = ...,
        *,
        return_errors: Literal[False] = ...,
        progress: bool | None = ...,
        ahead: int | None = ...,
        **settings: Unpack[SettingsKeywords],
    ) -> list[Result]: ...
    @overload
    def detect_batch(
        self,
        requests: Iterable[Any],
        labels: LabelsLike | None = ...,
        *,
        return_errors: bool,
        progress: bool | None = ...,
        ahead: int | None = ...,
        **settings: Unpack[SettingsKeywords],
    ) -> list[Outcome]: ...
    @takes(Settings)
    def detect_batch(
        self,
        requests: Iterable[Any],
        labels: LabelsLike | None = None,
        *,
        progress: bool | None = None,
        return_errors: bool = False,
        ahead: int | None = None,
        **settings: Unpack[SettingsKeywords],
    ) -> list[Any]:
        """As `predict_batch`, for `(image, labels)` pairs, or for images that share `labels`."""
        if labels is not None:
            requests = _paired(requests, parse_query("detect", labels))
        outcomes = self.iterate(requests, "detect", return_errors=True, ahead=ahead, **settings)
        return collect(outcomes, requests, progress, return_errors)


def _parts_of(entry: Any) -> tuple[Any, Any, Mapping[str, Any]]:
    if isinstance(entry, tuple | list) and len(entry) in (2, 3):
        image, query, settings = (*entry, None)[:3]
        if settings is None or isinstance(settings, Mapping):
            return image, query, settings or {}
    raise InputError(f"a request should be (image, query) or (image, query, settings), not {entry!r:.80}")


def _refuse_one_image(batch: object) -> None:
    """Many forms of one image can be iterated over, which would give its rows, lines or letters."""
    if isinstance(batch, np.ndarray):
        is_one = batch.dtype.kind in "biuf" and (batch.ndim < 3 or (batch.ndim == 3 and batch.shape[2] <= 4))
    elif isinstance(batch, TensorLike):
        is_one = batch.detach().ndim < 4
    else:
        is_one = isinstance(batch, str | bytes | bytearray | memoryview) or hasattr(batch, "read")
    if is_one or not isinstance(batch, Iterable):
        raise InputError("a batch takes a list of images, not one image. Put it in a list, or call detect or predict")


def _paired(images: Iterable[Any], query: object) -> Iterable[tuple[Any, object]]:
    _refuse_one_image(images)
    pairs = ((image, query) for image in images)
    return list(pairs) if isinstance(images, list | tuple) else pairs
