"""The `cpu` target, as a `registry.Toolchain`: graphs traced and run by torch-xla, which Neuron traces with too."""

from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from la_neuron.core.errors import SettingsError, require
from la_neuron.core.progress import progress_bar
from la_neuron.core.validation import Schema
from la_neuron.engine.artifact.manifest import Build
from la_neuron.engine.artifact.options import CompilerOptions
from la_neuron.engine.artifact.store import GRAPHS, Artifact, Stage, write_weights
from la_neuron.engine.artifact.weights import stored_form
from la_neuron.engine.backends.static import StaticBackend
from la_neuron.engine.checkpoint.source import ModelSource
from la_neuron.engine.checkpoint.tensors import POSITION_TABLE, tensor_shapes
from la_neuron.engine.graphs import Graph


class Held(Schema):
    """A tensor that stays on the device between passes."""

    shape: tuple[int, ...]
    dtype: str
    transposed: bool = False  # the graph takes it as [in, out]; the weight files have [out, in]


class Signature(Schema):
    parameters: list[str]
    weights: dict[str, Held]
    state: dict[str, Held]  # in the order that the graph returns them


def hlo_file(graph: Graph) -> str:
    return f"{GRAPHS}/{graph.name}.hlo"


def signature_file(graph: Graph) -> str:
    return f"{GRAPHS}/{graph.name}.json"


def require_tools(build: Build, out: Path) -> dict[str, str]:
    if find_spec("torch_xla") is None:
        require("torch_xla", "xla", "Compiling")
    return {name: version(name) for name in ("torch", "torch-xla")}


def export_weights(source: ModelSource, build: Build, folder: Path, progress: bool) -> None:
    """In the checkpoint's form, as loading copies them anyway."""
    names = [name for name in tensor_shapes(build.model) if name != POSITION_TABLE]
    write_weights(folder, stored_form(source.read, progress_bar(names, "Writing weights", progress), build), "model")


def export_graphs(build: Build, stage: Stage, options: CompilerOptions) -> Build:
    from la_neuron.engine.backends.xla.export import write_graphs

    write_graphs(build, stage.folder, options)
    return build


def load(artifact: Artifact, cores: object, progress: bool) -> StaticBackend:
    if cores is not None:
        raise SettingsError(
            f"the option cores chooses NeuronCores, but {artifact.location} was compiled for the cpu target. Leave it "
            "out"
        )
    from la_neuron.engine.backends.xla.runtime import XlaBackend

    return XlaBackend(artifact, progress)
