"""`compile_model`: a checkpoint in, an artifact out."""

import sys
from importlib.metadata import version
from pathlib import Path
from typing import cast, get_args

from la_neuron.backends.loading import open_source
from la_neuron.checkpoint.config import ModelConfig
from la_neuron.checkpoint.source import LICENCE_NOTICE, PathLike
from la_neuron.compiler.artifact import Artifact, finish_artifact
from la_neuron.compiler.manifest import Build, Target, checked_dtype
from la_neuron.compiler.profile import Profile, load_profile
from la_neuron.compiler.staging import staged
from la_neuron.demo import is_demo_model
from la_neuron.errors import SettingsError
from la_neuron.validation import suggestion
from la_neuron.version import __version__


def compile_model(
    checkpoint: PathLike,
    out: PathLike,
    target: str = "cpu",
    buckets: PathLike | Profile | None = None,
    dtype: str | None = None,
    *,
    progress: bool = True,
) -> Path:
    """Compiles a checkpoint (a folder or a hub id) or an earlier artifact into the folder `out`, and returns it.

    `buckets` is a profile's name or path. `docs/compiling.md` describes the options.
    """
    source = open_source(checkpoint)
    if buckets is None and isinstance(source, Artifact):
        buckets = source.manifest.buckets
    build = choose_build(source.config, target, buckets, dtype)
    if progress and not is_demo_model(source.config):
        print(LICENCE_NOTICE, file=sys.stderr)
    with staged(Path(out)) as stage:
        from la_neuron.backends.xla.export import export_graphs, export_weights

        export_graphs(build, stage.folder, progress)
        export_weights(source, build, stage.folder, progress)
        versions = {"la-neuron": __version__, "torch": version("torch"), "torch-xla": version("torch-xla")}
        finish_artifact(stage.folder, source, build, versions)
    return Path(out)


def choose_build(config: ModelConfig, target: str, buckets: PathLike | Profile | None, dtype: str | None) -> Build:
    """Fills in what was left out from the model and the target."""
    if target not in get_args(Target):
        raise SettingsError(f"unknown target {target!r}: {suggestion(str(target), list(get_args(Target)))}")
    return Build(
        target=cast(Target, target),
        dtype=checked_dtype(dtype or ("float32" if target == "cpu" else "bfloat16")),
        buckets=load_profile(buckets or ("demo" if is_demo_model(config) else "default")),
        model=config,
    )
