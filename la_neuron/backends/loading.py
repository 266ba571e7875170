"""Opens the back end that a model asks for. Each is imported late, as all of them bring torch."""

from pathlib import Path

from la_neuron.backends.protocol import Backend
from la_neuron.checkpoint.source import Checkpoint, ModelSource, PathLike
from la_neuron.compiler.artifact import Artifact
from la_neuron.compiler.manifest import MANIFEST, checked_dtype
from la_neuron.errors import SettingsError


def holds_artifact(location: PathLike) -> bool:
    folder = Path(location).expanduser()
    return (folder / MANIFEST).is_file() and not (folder / "config.json").exists()


def open_source(location: PathLike) -> ModelSource:
    return Artifact(location) if holds_artifact(location) else Checkpoint(location)


def load_compiled(location: PathLike, cores: str | None, progress: bool) -> Backend:
    artifact = Artifact(location)
    if cores is not None:
        raise SettingsError(f"cores names NeuronCores, but {location} was compiled for the cpu target")

    from la_neuron.backends.xla.runtime import XlaBackend

    return XlaBackend(artifact, progress)


def load_eager(location: PathLike, device: str, dtype: object, max_patches: int | None, slots: int | None) -> Backend:
    dtype = None if dtype is None else checked_dtype(dtype)
    source = open_source(location)

    from la_neuron.backends.eager import EagerBackend

    return EagerBackend(source, device, dtype, max_patches, slots)
