"""Opens the back end that a model asks for. Each is imported late, as all of them bring torch."""

from pathlib import Path

from la_neuron.backends.protocol import Backend
from la_neuron.backends.registry import toolchain
from la_neuron.checkpoint.config import ModelConfig, read_config
from la_neuron.checkpoint.source import CONFIG_FILES, Checkpoint, ModelSource, PathLike, locate
from la_neuron.checkpoint.tokenizer import Tokenizer, read_tokenizer
from la_neuron.compiler.artifact import Artifact
from la_neuron.compiler.manifest import MANIFEST, checked_dtype
from la_neuron.errors import SettingsError


def holds_artifact(location: PathLike) -> bool:
    folder = Path(location).expanduser()
    return (folder / MANIFEST).is_file() and not (folder / "config.json").exists()


def read_model_config(location: PathLike) -> ModelConfig:
    """Reads, and downloads, no weights."""
    return Artifact(location).config if holds_artifact(location) else read_config(locate(location, CONFIG_FILES))


def read_model_tokenizer(location: PathLike) -> Tokenizer:
    if holds_artifact(location):
        return Artifact(location).tokenizer
    return read_tokenizer(locate(location, ["*.json", "merges.txt"]))


def open_source(location: PathLike, lora: PathLike | None = None) -> ModelSource:
    if not holds_artifact(location):
        return Checkpoint(location, lora)
    if lora is not None:
        raise SettingsError(f"an adapter is merged into a checkpoint, and {location} is an artifact")
    return Artifact(location)


def load_compiled(location: PathLike, cores: object, progress: bool) -> Backend:
    artifact = Artifact(location)
    return toolchain(artifact.manifest).load(artifact, cores, progress)


def load_eager(location: PathLike, device: str, dtype: object, max_patches: int | None, slots: int | None) -> Backend:
    dtype = None if dtype is None else checked_dtype(dtype)
    source = open_source(location)

    from la_neuron.backends.eager import EagerBackend, eager_profile

    return EagerBackend(source, device, dtype, eager_profile(device, max_patches, slots))
