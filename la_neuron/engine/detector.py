"""`NeuronDetector`, the public face of the package."""

from __future__ import annotations

import copy
import logging
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from typing_extensions import Unpack

from la_neuron.core.base_detector import BaseDetector
from la_neuron.core.errors import DeviceError, SettingsError
from la_neuron.core.images.picture import EncodedImage, ImageLike, Picture, as_picture
from la_neuron.core.keywords import EngineKeywords
from la_neuron.core.queries.tasks import TaskSpec, parse_settings
from la_neuron.core.results.record import Variant
from la_neuron.core.settings import AUTO, EngineOptions, Settings
from la_neuron.core.signatures import takes
from la_neuron.core.stats import Stats
from la_neuron.core.storage.s3 import s3_address
from la_neuron.core.task_methods import OnDetection
from la_neuron.core.validation import validated
from la_neuron.engine.backends.base import Backend
from la_neuron.engine.backends.registry import (
    holds_artifact,
    load_checkpoint,
    load_compiled,
    patch_limit_of,
    refuse_adapter,
    variant_of,
)
from la_neuron.engine.calls.call import Call
from la_neuron.engine.checkpoint.hub import PathLike
from la_neuron.engine.decoding.stops import Stops
from la_neuron.engine.loop.engine import Engine
from la_neuron.engine.profiles import MAX_PATCHES, SHORTEST_PROMPT
from la_neuron.engine.prompts import PromptBuilder

CALLS_AHEAD_PER_SLOT = 4  # enough that one long answer at the head of the line does not leave slots idle
# They resize images, parse answers and run callbacks. More than there are cores would starve the engine's threads.
HOST_THREADS = min(max(2, len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1), 16)

_log = logging.getLogger("la_neuron")


class ModelKeywords(EngineKeywords, total=False):
    """`cores` is for an artifact, and the others are those of `from_checkpoint`."""

    cores: str | Iterable[int] | None
    device: str
    dtype: object
    max_patches: int | None
    quantize: str | None
    lora: PathLike | None


class NeuronDetector(BaseDetector[Call]):
    """Finds things in images. Safe to call from many threads, whose requests then share passes.

    docs/reference/detecting.md lists the settings that every call takes, and docs/reference/engine.md the options here.
    """

    @takes(EngineOptions)
    def __init__(
        self,
        artifact: PathLike | Backend,
        *,
        cores: str | Iterable[int] | None = None,
        progress: bool = False,
        **options: Unpack[EngineKeywords],
    ) -> None:
        """Loads what `compile_model` wrote, and prepares every graph. After that nothing compiles."""
        given: dict[str, Any] = dict(options)
        if not isinstance(artifact, Backend) and holds_artifact(artifact):
            refuse_adapter(artifact, given.pop("lora", None))
        engine_options = validated(EngineOptions, given, SettingsError, "options")
        backend = artifact if isinstance(artifact, Backend) else load_compiled(artifact, cores, progress)
        self._engine = Engine(backend, engine_options)
        self._limit_images(backend.profile.patches[-1])
        self._owns_backend = False  # only a checkpoint's can hold a shared device's memory
        self._most_patches: int | None = None  # that a resumed run may ask for, if the user has left the size open
        self._pool = ThreadPoolExecutor(HOST_THREADS, self._thread_name)
        self._process = None if backend.survives_fork else os.getpid()

    def _limit_images(self, max_patches: int) -> None:
        backend = self.engine.backend
        source, profile = backend.source, backend.profile.model_copy(update={"patches": (max_patches,)})
        self._prompt_builder = PromptBuilder(source.config, source.tokenizer, max_patches, backend.prompt_room)
        self.variant = variant_of(source, profile, backend.dtype, backend.quantize)

    @classmethod
    @takes(EngineOptions)
    def from_checkpoint(
        cls,
        checkpoint: PathLike,
        device: str = "cpu",
        *,
        dtype: object = None,
        max_patches: int | None = None,
        quantize: str | None = None,
        lora: PathLike | None = None,
        **options: Unpack[EngineKeywords],
    ) -> NeuronDetector:
        """Runs a checkpoint (a folder or a hub id) with nothing compiled, on a torch device or on "auto".

        `lora` is a PEFT adapter (a folder or a hub id), which is merged into the weights as they load.
        """
        checked = validated(EngineOptions, options, SettingsError, "options")
        wishes = dict(checked, dtype=dtype, max_patches=max_patches, quantize=quantize)
        backend = load_checkpoint(checkpoint, device, wishes, lora)
        detector = cls(backend, **options)
        detector._owns_backend = True
        if max_patches is None:
            detector._most_patches = MAX_PATCHES if backend.takes_any_image else backend.profile.patches[-1]
        return detector

    @classmethod
    @takes(EngineOptions)
    def open(cls, model: PathLike, *, progress: bool = False, **options: Unpack[ModelKeywords]) -> NeuronDetector:
        """An artifact or a checkpoint, with the options of `NeuronDetector` or `from_checkpoint`.

        A checkpoint runs on an NVIDIA card if there is one. The choice is logged, and with `progress` also printed.
        """
        given: dict[str, Any] = {
            name: value for name, value in options.items() if name != "device" or value not in (AUTO, None)
        }
        if holds_artifact(model):
            if eager_only := sorted(given.keys() & {"device", "dtype", "max_patches", "quantize"}):
                raise SettingsError(f"{eager_only[0]} is for a checkpoint, and {model} is compiled. Leave it out")
            return cls(model, progress=progress, **given)
        detector = cls.from_checkpoint(model, given.pop("device", AUTO), **given)
        backend, patches = detector.engine.backend, detector.variant.max_patches
        choice = (
            f"Running on {backend.name}, with {detector.engine.slots} slots and images of up to {patches:,} patches"
        )
        _log.info(choice)
        if progress:
            print(choice, file=sys.stderr)
        return detector

    @classmethod
    @takes(EngineOptions)
    def from_pretrained(
        cls,
        model: PathLike,
        *,
        revision: str | None = None,
        torch_dtype: object = None,
        device_map: object = None,
        trust_remote_code: bool = False,
        progress: bool = False,
        **options: Unpack[ModelKeywords],
    ) -> NeuronDetector:
        """`open`, with the keywords of transformers too. No code from the checkpoint runs, whatever is trusted."""
        if isinstance(device_map, Mapping) or device_map in ("balanced", "balanced_low_0", "sequential"):
            raise SettingsError("a checkpoint runs on one device. Give device_map as 'auto', 'cpu' or 'cuda:0'")
        if (dtype := options.pop("dtype", torch_dtype)) not in (None, "auto"):
            options["dtype"] = dtype
        if device_map not in (None, AUTO):
            options.setdefault("device", f"cuda:{device_map}" if isinstance(device_map, int) else str(device_map))
        if revision is not None and not (s3_address(model) or Path(model).expanduser().exists()):
            model = f"{model}@{revision}"  # a folder has no revisions, and transformers ignores one there too
        return cls.open(model, progress=progress, **options)

    @property
    def engine(self) -> Engine:
        return self._engine

    @property
    def stats(self) -> Stats:
        """Of everything run so far. A pass that requests shared counts once."""
        return self.engine.stats

    def _new_call(self, picture: Picture, spec: TaskSpec, settings: Settings, on_detection: OnDetection | None) -> Call:
        self._refuse_forked()
        return Call(self.engine, self._prompt_builder, self._pool, picture, spec, settings, on_detection)

    def _start_together(self, calls: list[Call]) -> None:
        Call.start_together(calls, self.engine, self._pool)

    @property
    def _calls_ahead(self) -> int:
        return CALLS_AHEAD_PER_SLOT * self.engine.slots

    def _refuse_forked(self) -> None:
        """A fork copies no thread, so a call would wait for ever."""
        self._process = self._process or os.getpid()
        if self._process != os.getpid():
            raise DeviceError(
                "this detector was started in another process, and does not survive a fork. Call it from threads, "
                "or load one in each worker of multiprocessing.get_context('spawn')"
            )

    def encode(self, image: ImageLike) -> EncodedImage:
        """Runs the vision encoder now. Any call takes what this returns in place of the image."""
        self._refuse_forked()
        picture = as_picture(image)
        [(_, seen)] = self._prompt_builder.build(picture, [], exact=False, reserved=SHORTEST_PROMPT).images
        return EncodedImage(picture, self.engine.encode(seen))

    def clear_caches(self) -> None:
        """Forgets the features and prefixes of earlier images, as a benchmark must."""
        self._refuse_forked()
        self.engine.clear_caches()

    def close(self) -> None:
        """Cancels what is running, and frees a GPU's memory. A detector that is simply dropped needs no closing."""
        self.engine.close()
        if self._owns_backend:
            self.engine.backend.release()
        self._pool.shutdown(wait=not self._in_callback())

    def __repr__(self) -> str:
        backend = self.engine.backend
        return f"NeuronDetector({backend.source.name}, {backend.name}, {self.engine.slots} slots)"


def resuming(detector: NeuronDetector, recorded: Variant) -> NeuronDetector:
    """The same engine, with the image size of a run that began elsewhere, as far as this device allows."""
    resumed = copy.copy(detector)
    if detector._most_patches:
        resumed._limit_images(min(detector._most_patches, patch_limit_of(recorded, detector.engine.source.config)))
    return resumed


def submit_for_text(
    detector: NeuronDetector,
    picture: Picture,
    spec: TaskSpec,
    settings: Mapping[str, Any],
    on_text: Callable[[str], object] | None,
    stops: Stops | None = None,
) -> Call:
    """As `submit`, for one prompt. `on_text` gets pieces that add up to a beginning of the result's `answer`."""
    call = detector._new_call(picture, spec, parse_settings(spec.task, settings), None)
    call.on_text, call.stops = on_text, stops
    return call.start()
