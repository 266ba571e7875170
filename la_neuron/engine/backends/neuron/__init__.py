"""The `inf2`, `trn1` and `trn2` targets, as a `registry.Toolchain`. No other folder imports the Neuron SDK."""

import re
from importlib.metadata import version
from pathlib import Path

from la_neuron.core.errors import ArtifactError, SettingsError
from la_neuron.engine.artifact.manifest import Build
from la_neuron.engine.artifact.options import CompilerOptions
from la_neuron.engine.artifact.store import Artifact, Stage
from la_neuron.engine.backends.neuron import device, sdk
from la_neuron.engine.backends.static import StaticBackend
from la_neuron.engine.checkpoint.source import ModelSource


def require_tools(build: Build, out: Path) -> dict[str, str]:
    if re.search(r"""[\s'"\\]""", path := str(out.expanduser().resolve())):  # the SDK puts it among the flags, unquoted
        raise SettingsError(
            f"the Neuron SDK cannot compile in a path with a space or a quote: {path}. Choose another output folder"
        )
    versions = sdk.require_sdk()
    sdk.aim_at(build.target)
    sdk.import_nxd()  # a broken install should not come to light after the weights' download
    return versions | {name: version(name) for name in ("torch", "torch-xla")}


def export_weights(source: ModelSource, build: Build, folder: Path, progress: bool) -> None:
    from la_neuron.engine.backends.neuron.layers import write_shards

    write_shards(source, build, folder, progress)


def export_graphs(build: Build, stage: Stage, options: CompilerOptions) -> Build:
    from la_neuron.engine.backends.neuron.export import write_graphs

    return write_graphs(build, stage, options)


def load(artifact: Artifact, cores: object, progress: bool) -> StaticBackend:
    if fault := device.format_fault(artifact):
        raise ArtifactError(fault)
    device.check_device(artifact.manifest)
    device.claim_cores(artifact.manifest, cores)
    from la_neuron.engine.backends.neuron.runtime import NeuronBackend

    return NeuronBackend(artifact, progress)
