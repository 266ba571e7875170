"""`NeuronDetector`, the public face of the package."""

from __future__ import annotations

from collections.abc import Generator, Iterable
from typing import Any

from la_neuron.backends.loading import holds_artifact, load_compiled, load_eager
from la_neuron.backends.protocol import Backend
from la_neuron.checkpoint.source import PathLike
from la_neuron.engine.engine import Engine
from la_neuron.errors import SettingsError
from la_neuron.inputs.labels import LabelsLike, read_labels
from la_neuron.inputs.picture import EncodedImage, ImageLike
from la_neuron.records import Stats
from la_neuron.results.detection import Detection
from la_neuron.results.result import Result
from la_neuron.tasks.batches import collect, paired, read_requests, results_or_raise
from la_neuron.tasks.call import Call
from la_neuron.tasks.dispatch import Dispatcher, EngineOptions, read_request
from la_neuron.tasks.methods import TaskMethods
from la_neuron.validation import validated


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
        engine_options = validated(EngineOptions, options, SettingsError, "options")
        backend = artifact if isinstance(artifact, Backend) else load_compiled(artifact, cores, progress)
        self._dispatcher = Dispatcher(backend, engine_options)

    @classmethod
    def from_checkpoint(
        cls,
        checkpoint: PathLike,
        device: str = "cpu",
        *,
        dtype: object = None,
        max_patches: int | None = None,
        slots: int | None = None,
        **options: Any,
    ) -> NeuronDetector:
        """Runs a checkpoint (a folder or a hub id) in plain PyTorch, with nothing compiled."""
        validated(EngineOptions, options | {"slots": slots}, SettingsError, "options")
        return cls(load_eager(checkpoint, device, dtype, max_patches, slots), **options)

    @classmethod
    def open(cls, model: PathLike, *, progress: bool = False, **options: Any) -> NeuronDetector:
        """An artifact or a checkpoint, whichever `model` is, with that kind's options."""
        if holds_artifact(model):
            if eager_only := sorted(options.keys() & {"device", "dtype", "max_patches"}):
                raise SettingsError(f"{eager_only[0]} is for a checkpoint: {model} had it fixed when it was compiled")
            return cls(model, progress=progress, **options)
        return cls.from_checkpoint(model, **options)

    @property
    def engine(self) -> Engine:
        return self._dispatcher.engine

    @property
    def stats(self) -> Stats:
        """Of everything run so far. A pass that requests shared counts once."""
        return self.engine.stats

    def run(self, image: ImageLike, query: Any = None, task: str = "detect", **settings: Any) -> Result:
        return self.submit(image, query, task, **settings).result()

    def submit(self, image: ImageLike, query: Any = None, task: str = "detect", **settings: Any) -> Call:
        """Starts a call and returns at once."""
        return self._dispatcher.submit(read_request(image, query, task, settings))

    async def detect_async(self, image: ImageLike, labels: LabelsLike, **settings: Any) -> Result:
        return await self.submit(image, labels, "detect", **settings)

    async def predict_async(self, image: ImageLike, prompt: str, **settings: Any) -> Result:
        return await self.submit(image, prompt, "predict", **settings)

    def stream(
        self, image: ImageLike, query: Any = None, task: str = "detect", **settings: Any
    ) -> Generator[Detection | Result, None, None]:
        """Each detection as it is decoded, then the `Result`, which is the authority: it may drop or merge some."""
        return self._dispatcher.stream(read_request(image, query, task, settings))

    def encode(self, image: ImageLike) -> EncodedImage:
        """Runs the vision encoder now. Any call takes what this returns in place of the image."""
        return self._dispatcher.encode(image)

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
        outcomes = self._dispatcher.in_order(read_requests(requests, task, settings), ahead)
        return outcomes if return_errors else results_or_raise(outcomes)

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
            requests = paired(requests, {label.name: label.phrase for label in read_labels(labels)})
        outcomes = self.iterate(requests, "detect", return_errors=True, **settings)
        return collect(outcomes, requests, progress, return_errors)

    def clear_caches(self) -> None:
        """Forgets the features and prefixes of earlier images, as a benchmark must."""
        self.engine.clear_caches()

    def close(self) -> None:
        """Cancels what is running. A detector that is simply dropped needs no closing."""
        self._dispatcher.close()

    def __enter__(self) -> NeuronDetector:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        backend = self.engine.backend
        return f"NeuronDetector({backend.source.name}, {backend.name}, {self.engine.slots} slots)"
