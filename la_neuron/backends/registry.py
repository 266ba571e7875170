"""The back ends that compile. Each is a folder here, and a manifest names the one that made it."""

from importlib import import_module
from pathlib import Path
from typing import Protocol, cast

from la_neuron.backends.protocol import Backend
from la_neuron.checkpoint.source import ModelSource
from la_neuron.compiler.artifact import Artifact
from la_neuron.compiler.manifest import Build
from la_neuron.compiler.options import CompilerOptions
from la_neuron.compiler.staging import Stage
from la_neuron.errors import ArtifactError

BACKENDS = {"xla": ("cpu",), "neuron": ("inf2", "trn1", "trn2")}  # with the targets that each serves


class Toolchain(Protocol):
    """What the `toolchain` module of a back end's folder has. Importing that module brings no torch."""

    def require_tools(self, build: Build, out: Path) -> dict[str, str]:
        """The versions of the packages that compile. Refuses if they are missing, or cannot work beside `out`."""

    def export_weights(self, source: ModelSource, build: Build, folder: Path, progress: bool) -> None: ...

    def export_graphs(self, build: Build, stage: Stage, options: CompilerOptions) -> Build:
        """Returns the build as it came out: a graph that the engine can do without may be left out."""

    def load(self, artifact: Artifact, cores: object, progress: bool) -> Backend: ...


def toolchain(build: Build) -> Toolchain:
    if build.target not in BACKENDS.get(build.backend, ()):
        raise ArtifactError(
            f"this release has no back end {build.backend!r:.40} for {build.target}. "
            "Upgrade la-neuron, or rebuild the artifact with `la-neuron compile ARTIFACT --out NEW`"
        )
    return cast(Toolchain, import_module(f"la_neuron.backends.{build.backend}.toolchain"))
