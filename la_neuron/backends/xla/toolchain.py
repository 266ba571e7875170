"""The `registry.Toolchain` of the `cpu` target."""

from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from la_neuron.backends.protocol import Backend
from la_neuron.checkpoint.source import ModelSource
from la_neuron.checkpoint.tensors import POSITION_TABLE, tensor_shapes
from la_neuron.compiler.artifact import Artifact, write_weights
from la_neuron.compiler.manifest import Build
from la_neuron.compiler.options import CompilerOptions
from la_neuron.compiler.staging import Stage
from la_neuron.compiler.weights import stored_form
from la_neuron.errors import SettingsError
from la_neuron.extras import require
from la_neuron.progress import progress_bar


def require_tools(build: Build, out: Path) -> dict[str, str]:
    if find_spec("torch_xla") is None:
        require("torch_xla", "xla", "Compiling")
    return {name: version(name) for name in ("torch", "torch-xla")}


def export_weights(source: ModelSource, build: Build, folder: Path, progress: bool) -> None:
    """In the checkpoint's form, as loading copies them anyway."""
    names = [name for name in tensor_shapes(build.model) if name != POSITION_TABLE]
    write_weights(folder, stored_form(source.read, progress_bar(names, "Writing weights", progress), build), "model")


def export_graphs(build: Build, stage: Stage, options: CompilerOptions) -> Build:
    from la_neuron.backends.xla.export import write_graphs

    write_graphs(build, stage.folder, options)
    return build


def load(artifact: Artifact, cores: object, progress: bool) -> Backend:
    if cores is not None:
        raise SettingsError(f"cores names NeuronCores, but {artifact.folder} was compiled for the cpu target")
    from la_neuron.backends.xla.runtime import XlaBackend

    return XlaBackend(artifact, progress)
