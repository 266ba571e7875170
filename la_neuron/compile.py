"""`compile_model`: a checkpoint in, an artifact out."""

import shutil
import sys
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from la_neuron.backends.loading import holds_artifact, open_source, read_model_config
from la_neuron.backends.neuron import sdk
from la_neuron.checkpoint.source import LICENCE_NOTICE, PathLike
from la_neuron.compiler.artifact import GRAPHS, Artifact, finish_artifact
from la_neuron.compiler.manifest import Build
from la_neuron.compiler.memory import check_fits
from la_neuron.compiler.options import CompilerOptions, choose_build
from la_neuron.compiler.profile import Profile
from la_neuron.compiler.staging import staged
from la_neuron.demo import is_demo_model
from la_neuron.errors import CompileError, SettingsError
from la_neuron.extras import require
from la_neuron.validation import validated
from la_neuron.version import __version__


def compile_model(
    checkpoint: PathLike,
    out: PathLike,
    target: str | None = None,
    buckets: PathLike | Profile | None = None,
    dtype: str | None = None,
    *,
    tp: int | None = None,
    quantize: str | None = None,
    layers: int | None = None,
    lora: PathLike | None = None,
    reuse_graphs: PathLike | None = None,
    **options: Any,
) -> Path:
    """Compiles a checkpoint (a folder or a hub id) or an earlier artifact into the folder `out`, and returns it.

    `target` is `cpu`, `inf2` or `trn1`; left out, it is an earlier artifact's, or else `cpu`. `buckets` is a
    profile's name or path. docs/compiling.md describes the rest.
    """
    compiler = validated(CompilerOptions, options, SettingsError, "options")
    donor = None if reuse_graphs is None else Artifact(reuse_graphs)
    # Everything that can be refused is, before any weights are downloaded.
    build = resolve_build(
        checkpoint, target, donor, buckets=buckets, dtype=dtype, tp=tp, quantize=quantize, layers=layers
    )
    check_fits(build)
    versions = _tool_versions(build)
    if donor:
        _check_reusable(donor, build)
        versions = donor.manifest.versions
    if compiler.progress and not is_demo_model(build.model):
        print(LICENCE_NOTICE, file=sys.stderr)
    with staged(Path(out)) as stage:
        source = open_source(checkpoint, lora)
        source.tokenizer  # noqa: B018  # a damaged one should not come to light after an hour of compiling
        if build.target == "cpu":
            from la_neuron.backends.xla.export import export_graphs, export_weights
        else:
            from la_neuron.backends.neuron.export import export_graphs
            from la_neuron.backends.neuron.sharding import export_weights
        export_weights(source, build, stage.folder, compiler.progress)
        if donor:
            (stage.folder / GRAPHS).mkdir()
            for path in donor.files(f"{GRAPHS}/"):
                shutil.copyfile(path, stage.folder / GRAPHS / path.name)
        else:
            export_graphs(build, stage, compiler)
        finish_artifact(stage.folder, source, build, versions)
    return Path(out)


def resolve_build(model: PathLike, target: str | None, donor: Artifact | None = None, **asked: Any) -> Build:
    """An artifact's own choices are the defaults for what is built from it, or on its graphs."""
    choices: dict[str, Any] = {}
    if earlier := donor or (Artifact(model) if holds_artifact(model) else None):
        manifest = earlier.manifest
        target = target or manifest.target
        choices = {"buckets": manifest.buckets, "quantize": manifest.quantize}
        if (manifest.target == "cpu") == (target == "cpu"):
            choices |= {"dtype": manifest.dtype, "tp": manifest.tensor_parallel}
    choices |= {name: value for name, value in asked.items() if value is not None}
    return choose_build(read_model_config(model), target, **choices)


def _tool_versions(build: Build) -> dict[str, str]:
    versions = {"la-neuron": __version__, **({} if build.target == "cpu" else sdk.require_sdk())}
    if find_spec("torch_xla") is None:
        require("torch_xla", "xla", "Compiling")
    return versions | {name: version(name) for name in ("torch", "torch-xla")}


def _check_reusable(donor: Artifact, build: Build) -> None:
    theirs = donor.manifest.build
    differing = [name for name in Build.model_fields if getattr(theirs, name) != getattr(build, name)]
    if differing:
        what = ", ".join("the model's sizes or token ids" if name == "model" else name for name in differing)
        raise CompileError(f"the graphs of {donor.folder} cannot be reused: they differ in {what}. Compile anew")
