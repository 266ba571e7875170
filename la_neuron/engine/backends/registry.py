"""Finds and opens a model's back end. Each is imported late, as all of them bring torch."""

import os
from collections.abc import Mapping
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, Protocol, cast

from la_neuron.core.errors import ArtifactError, DeviceError, SettingsError, require_engine
from la_neuron.core.images.sizing import PATCHES_PER_TOKEN
from la_neuron.core.results.record import Variant
from la_neuron.core.settings import AUTO
from la_neuron.core.storage.cache import S3Folder, naming_addresses
from la_neuron.core.storage.s3 import s3_address
from la_neuron.engine.artifact.manifest import MANIFEST, UPLOADING, Build
from la_neuron.engine.artifact.options import CompilerOptions
from la_neuron.engine.artifact.store import Artifact, Stage
from la_neuron.engine.backends.base import Backend
from la_neuron.engine.backends.static import StaticBackend
from la_neuron.engine.checkpoint.config import ModelConfig, read_config
from la_neuron.engine.checkpoint.source import CONFIG_FILES, Checkpoint, ModelSource, PathLike, locate
from la_neuron.engine.checkpoint.tokenizer import Tokenizer, read_tokenizer
from la_neuron.engine.profiles import MAX_PATCHES, Profile

BACKENDS = {"xla": ("cpu",), "neuron": ("inf2", "trn1", "trn2")}  # with the targets that each serves


class Toolchain(Protocol):
    """What the package of a back end that compiles has, in its `__init__.py`. Importing it brings no torch."""

    def require_tools(self, build: Build, out: Path) -> dict[str, str]:
        """The versions of the packages that compile. Refuses if they are missing, or cannot work beside `out`."""

    def export_weights(self, source: ModelSource, build: Build, folder: Path, progress: bool) -> None: ...

    def export_graphs(self, build: Build, stage: Stage, options: CompilerOptions) -> Build:
        """Returns the build as it came out: a graph that the engine can do without may be left out."""

    def load(self, artifact: Artifact, cores: object, progress: bool) -> StaticBackend: ...


def variant_of(source: ModelSource, profile: Profile, dtype: str, quantize: str | None) -> Variant:
    config = source.config
    return Variant(
        layers=(config.vision_config.num_hidden_layers, config.text_config.num_hidden_layers),
        dtype=dtype,
        quantize=quantize or (source.manifest.quantize if isinstance(source, Artifact) else None),
        max_patches=min(profile.patches[-1], PATCHES_PER_TOKEN * profile.prompt_room, config.patching.limit),
    )


def patch_limit_of(variant: Variant, config: ModelConfig) -> int:
    """The `max_patches` that gives its size. The official rounding takes an image past the checkpoint's limit."""
    return variant.max_patches if variant.max_patches < config.patching.limit else MAX_PATCHES


def plan_variant(
    location: PathLike, options: Mapping[str, Any], recorded: Variant | None = None, is_here: bool = True
) -> tuple[Variant, dict[str, Any]]:
    """Of `NeuronDetector.open(location, **options)`, with no model loaded, and the options that then give it for sure.

    The dtype, the quantization and the image size follow `recorded`, unless the options name them. `is_here` is false
    for a device that is on another machine.
    """
    source = open_source(location, options.get("lora"))
    if isinstance(source, Artifact):
        return variant_of(source, source.manifest.buckets, source.manifest.dtype, None), dict(options)

    from la_neuron.engine.backends.placement import Wishes, place

    resumed = dict(recorded, max_patches=patch_limit_of(recorded, source.config)) if recorded else {}
    given = {name: value for name, value in options.items() if value is not None}
    wishes, device = Wishes.of(resumed | given), given.get("device", AUTO)
    try:
        placed = place(source.config, device, wishes) if is_here else wishes.placed_unseen(str(device), source.config)
    except DeviceError as error:
        if recorded is None:
            raise
        fixed = "The run that is being resumed must keep its dtype, quantization and image size, which a CPU can do"
        raise DeviceError(f"{error}. {fixed}") from None
    return variant_of(source, placed.limits, placed.dtype, placed.quantize), {**options, **placed.options}


def toolchain(build: Build) -> Toolchain:
    if build.target not in BACKENDS.get(build.backend, ()):
        raise ArtifactError(
            f"this release has no back end {build.backend!r:.40} for {build.target}. "
            "Upgrade la-neuron, or rebuild the artifact with `la-neuron compile ARTIFACT --out NEW`"
        )
    return cast(Toolchain, import_module(f"la_neuron.engine.backends.{build.backend}"))


def holds_artifact(location: PathLike) -> bool:
    if address := s3_address(location):
        names = S3Folder(address).names
        return (MANIFEST in names or UPLOADING in names) and "config.json" not in names
    folder = Path(location).expanduser()
    return (folder / MANIFEST).is_file() and not (folder / "config.json").exists()


@naming_addresses()
def read_model_config(location: PathLike) -> ModelConfig:
    """Reads, and downloads, no weights."""
    return Artifact(location).config if holds_artifact(location) else read_config(locate(location, CONFIG_FILES))


@naming_addresses()
def read_model_tokenizer(location: PathLike) -> Tokenizer:
    if holds_artifact(location):
        return Artifact(location).tokenizer
    return read_tokenizer(locate(location, ["*.json", "merges.txt"]))


def open_source(location: PathLike, lora: PathLike | None = None) -> ModelSource:
    require_engine()
    if not holds_artifact(location):
        return Checkpoint(location, lora)
    refuse_adapter(location, lora)
    return Artifact(location)


def refuse_adapter(artifact: PathLike, lora: PathLike | None) -> None:
    if lora is not None:
        raise SettingsError(
            f"an adapter can only be merged into a checkpoint, and {artifact} is an artifact. Give the checkpoint, or "
            f"make a new artifact: la-neuron compile CHECKPOINT --lora {lora} --reuse-graphs {artifact} --out NEW"
        )


def load_compiled(location: PathLike, cores: object, progress: bool) -> StaticBackend:
    require_engine()
    artifact = Artifact(location)
    _refuse_after_fork(artifact.manifest.backend)
    return toolchain(artifact.manifest).load(artifact, cores, progress)


def load_checkpoint(location: PathLike, device: object, options: Mapping[str, Any], lora: PathLike | None) -> Backend:
    require_engine()
    from la_neuron.engine.backends.placement import Wishes, load

    wishes = Wishes.of(options)
    return load(open_source(location, lora), device, wishes)


@cache
def _first_process(runtime: str) -> int:
    return os.getpid()


def _refuse_after_fork(runtime: str) -> None:
    """A fork copies none of a runtime's threads, so loading another model would hang or crash."""
    if _first_process(runtime) != os.getpid():
        raise DeviceError(
            "this process was forked from one that had loaded a model, so it cannot load another. "
            "Start the workers with multiprocessing.get_context('spawn')"
        )
