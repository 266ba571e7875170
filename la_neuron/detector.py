"""`NeuronDetector`, the public face of the package."""

from __future__ import annotations

import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from la_neuron.backends.base import Backend
from la_neuron.backends.registry import holds_artifact, load_compiled, load_eager, refuse_adapter
from la_neuron.checkpoint.source import PathLike
from la_neuron.engine.engine import Engine
from la_neuron.errors import DeviceError, SettingsError
from la_neuron.inputs.picture import EncodedImage, ImageLike, Picture, as_picture
from la_neuron.inputs.prompts import PromptBuilder
from la_neuron.profiles import SHORTEST_PROMPT
from la_neuron.settings import EngineOptions, Settings
from la_neuron.stats import Stats
from la_neuron.tasks.base_detector import BaseDetector, OnDetection
from la_neuron.tasks.call import Call
from la_neuron.tasks.spec import TaskSpec
from la_neuron.validation import validated

CALLS_AHEAD_PER_SLOT = 4  # enough that one long answer at the head of the line does not leave slots idle
HOST_THREADS = 4  # they prepare prompts, parse answers and run callbacks


class NeuronDetector(BaseDetector[Call]):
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
        """Cancels what is running. A detector that is simply dropped needs no closing."""
        self.engine.close()
        self._pool.shutdown(wait=not self._in_callback())

    def __repr__(self) -> str:
        backend = self.engine.backend
        return f"NeuronDetector({backend.source.name}, {backend.name}, {self.engine.slots} slots)"
