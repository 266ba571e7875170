"""`NeuronDetector`, the public face of the package."""

from __future__ import annotations

import os
import queue
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import chain, islice
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from la_neuron.backends.base import Backend
from la_neuron.backends.registry import holds_artifact, load_compiled, load_eager, refuse_adapter
from la_neuron.checkpoint.source import PathLike
from la_neuron.engine.engine import Engine
from la_neuron.errors import DeviceError, InputError, LaNeuronError, SettingsError
from la_neuron.inputs.labels import LabelsLike
from la_neuron.inputs.picture import EncodedImage, ImageLike, Picture, as_picture
from la_neuron.inputs.prompts import PromptBuilder
from la_neuron.profiles import SHORTEST_PROMPT
from la_neuron.results.boxes import Detection
from la_neuron.results.result import Result
from la_neuron.settings import EngineOptions
from la_neuron.stats import Stats
from la_neuron.tasks.call import Call, announced, in_order
from la_neuron.tasks.methods import TaskMethods, collect
from la_neuron.tasks.spec import TaskSpec, parse_query, parse_settings
from la_neuron.validation import validated

CALLS_AHEAD_PER_SLOT = 4  # enough that one long answer at the head of the line does not leave slots idle
HOST_THREADS = 4  # they prepare prompts, parse answers and run callbacks


class NeuronDetector(TaskMethods):
    """Finds things in images. Safe to call from many threads, whose requests then share passes.

    docs/detecting.md lists the settings that every call takes, and docs/engine.md the options here.
    """

    def __init__(
        self,
        artifact: PathLike | Backend,
        *,
        cores: str | Iterable[int] | None = None,
        progress: bool = False,
        **options: Any,
    ) -> None:
        """Loads what `compile_model` wrote, and prepares every graph. After that nothing compiles."""
        if not isinstance(artifact, Backend) and holds_artifact(artifact):
            refuse_adapter(artifact, options.pop("lora", None))
        engine_options = validated(EngineOptions, options, SettingsError, "options")
        backend = artifact if isinstance(artifact, Backend) else load_compiled(artifact, cores, progress)
        source, profile = backend.source, backend.plan.profile
        self._engine = Engine(backend, engine_options)
        self._prompt_builder = PromptBuilder(source.config, source.tokenizer, profile.patches[-1], profile.prompt_room)
        self._thread_name = f"la-neuron-host-{id(self):x}"
        self._pool = ThreadPoolExecutor(HOST_THREADS, self._thread_name)
        self._process = None if backend.survives_fork else os.getpid()

    @classmethod
    def from_checkpoint(
        cls,
        checkpoint: PathLike,
        device: str = "cpu",
        *,
        dtype: object = None,
        max_patches: int | None = None,
        slots: int | None = None,
        quantize: str | None = None,
        lora: PathLike | None = None,
        **options: Any,
    ) -> NeuronDetector:
        """Runs a checkpoint (a folder or a hub id) with nothing compiled: tuned on a CPU, and plainly elsewhere.

        `lora` is a PEFT adapter (a folder or a hub id), which is merged into the weights as they load.
        """
        validated(EngineOptions, options | {"slots": slots}, SettingsError, "options")
        return cls(load_eager(checkpoint, device, dtype, max_patches, slots, quantize, lora), **options)

    @classmethod
    def open(cls, model: PathLike, *, progress: bool = False, **options: Any) -> NeuronDetector:
        """An artifact or a checkpoint, whichever `model` is, with that kind's options."""
        if holds_artifact(model):
            if eager_only := sorted(options.keys() & {"device", "dtype", "max_patches", "quantize"}):
                raise SettingsError(f"{eager_only[0]} is for a checkpoint: {model} had it fixed when it was compiled")
            return cls(model, progress=progress, **options)
        return cls.from_checkpoint(model, **options)

    @property
    def engine(self) -> Engine:
        return self._engine

    @property
    def stats(self) -> Stats:
        """Of everything run so far. A pass that requests shared counts once."""
        return self.engine.stats

    def run(self, image: ImageLike, query: Any = None, task: str = "detect", **settings: Any) -> Result:
        self._refuse_waiting_in_callback()
        return self.submit(image, query, task, **settings).result()

    def submit(
        self,
        image: ImageLike,
        query: Any = None,
        task: str = "detect",
        *,
        on_detection: Callable[[Detection], object] | None = None,
        **settings: Any,
    ) -> Call:
        """Starts a call and returns at once.

        `on_detection` gets each detection as it is decoded, on one of the detector's host threads. If it raises, this
        call fails with that error, and no other does.
        """
        return self._call(image, query, task, settings, on_detection).start()

    def _call(
        self,
        image: ImageLike,
        query: Any,
        task: str,
        settings: Mapping[str, Any],
        on_detection: Callable[[Detection], object] | None = None,
    ) -> Call:
        self._refuse_forked()
        spec = parse_query(task, query)
        picture, checked = as_picture(image), parse_settings(spec.task, settings)
        return Call(self.engine, self._prompt_builder, self._pool, picture, spec, checked, on_detection)

    def _refuse_forked(self) -> None:
        """A fork copies no thread, so a call would wait for ever."""
        self._process = self._process or os.getpid()
        if self._process != os.getpid():
            raise DeviceError(
                "this detector was started in another process, and does not survive a fork. Call it from threads, "
                "or load one in each worker of multiprocessing.get_context('spawn')"
            )

    def _in_callback(self) -> bool:
        return threading.current_thread().name.startswith(self._thread_name)

    def _refuse_waiting_in_callback(self) -> None:
        """Callbacks that waited on every host thread would leave none to finish what they wait for."""
        if self._in_callback():
            raise InputError("a callback must not wait for its own detector. Use submit there, and wait elsewhere")

    async def detect_async(self, image: ImageLike, labels: LabelsLike, **settings: Any) -> Result:
        return await self.submit(image, labels, "detect", **settings)

    async def predict_async(self, image: ImageLike, prompt: str, **settings: Any) -> Result:
        return await self.submit(image, prompt, "predict", **settings)

    def stream(
        self, image: ImageLike, query: Any = None, task: str = "detect", **settings: Any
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
        call = self.submit(picture, spec, on_detection=events.put, **settings)
        call.future.add_done_callback(lambda _: events.put(None))
        try:
            while detection := events.get():
                yield detection
            yield call.result()
        finally:
            call.cancel()

    def encode(self, image: ImageLike) -> EncodedImage:
        """Runs the vision encoder now. Any call takes what this returns in place of the image."""
        self._refuse_forked()
        picture = as_picture(image)
        [(_, seen)] = self._prompt_builder.build(picture, [], exact=False, reserved=SHORTEST_PROMPT).images
        return EncodedImage(picture, self.engine.encode(seen))

    def iterate(
        self,
        requests: Iterable[Any],
        task: str = "detect",
        *,
        return_errors: bool = False,
        ahead: int | None = None,
        **settings: Any,
    ) -> Generator[Any, None, None]:
        """Lazily and in order, the results of any number of `(image, query)` or `(image, query, settings)`."""
        self._refuse_waiting_in_callback()
        calls, ahead = self._calls(requests, task, settings), ahead or CALLS_AHEAD_PER_SLOT * self.engine.slots
        first = list(islice(calls, ahead))
        Call.start_together([each for each in first if isinstance(each, Call)], self.engine, self._pool)
        started = chain(first, (each.start() if isinstance(each, Call) else each for each in calls))
        del first
        with closing(in_order(enumerate(started), ahead)) as outcomes:
            for _, outcome in outcomes:
                if isinstance(outcome, LaNeuronError) and not return_errors:
                    raise outcome
                yield announced(outcome) if isinstance(outcome, Result) else outcome

    def _calls(self, entries: Iterable[Any], task: str, settings: Mapping[str, Any]) -> Iterator[Call | InputError]:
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

    def predict_batch(
        self, requests: Iterable[Any], *, progress: bool | None = None, return_errors: bool = False, **settings: Any
    ) -> list[Any]:
        """In order, the results of `(image, prompt)` or `(image, prompt, settings)`.

        A bad request does not stop the others. Its error is raised once they are done, with every outcome in its
        `results`; with `return_errors`, it is returned in that request's place.
        """
        outcomes = self.iterate(requests, "predict", return_errors=True, **settings)
        return collect(outcomes, requests, progress, return_errors)

    def detect_batch(
        self,
        requests: Iterable[Any],
        labels: LabelsLike | None = None,
        *,
        progress: bool | None = None,
        return_errors: bool = False,
        **settings: Any,
    ) -> list[Any]:
        """As `predict_batch`, for `(image, labels)` pairs, or for images that share `labels`."""
        if labels is not None:
            requests = _paired(requests, parse_query("detect", labels))
        outcomes = self.iterate(requests, "detect", return_errors=True, **settings)
        return collect(outcomes, requests, progress, return_errors)

    def clear_caches(self) -> None:
        """Forgets the features and prefixes of earlier images, as a benchmark must."""
        self._refuse_forked()
        self.engine.clear_caches()

    def close(self) -> None:
        """Cancels what is running. A detector that is simply dropped needs no closing."""
        self.engine.close()
        self._pool.shutdown(wait=not self._in_callback())

    def __enter__(self) -> NeuronDetector:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        backend = self.engine.backend
        return f"NeuronDetector({backend.source.name}, {backend.name}, {self.engine.slots} slots)"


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
    else:
        is_one = isinstance(batch, str | bytes | bytearray | memoryview) or hasattr(batch, "read")
    if is_one or not isinstance(batch, Iterable):
        raise InputError("a batch takes a list of images, not one image. Put it in a list, or call detect or predict")


def _paired(images: Iterable[Any], query: object) -> Iterable[tuple[Any, object]]:
    _refuse_one_image(images)
    pairs = ((image, query) for image in images)
    return list(pairs) if isinstance(images, list | tuple) else pairs
