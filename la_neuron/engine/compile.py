"""`compile_model`: a checkpoint in, an artifact out."""

import shutil
import sys
import warnings
from pathlib import Path
from typing import Any

from typing_extensions import Unpack

from la_neuron.core.errors import CompileError, LaNeuronWarning, SettingsError, require_engine
from la_neuron.core.keywords import CompilerKeywords
from la_neuron.core.signatures import takes
from la_neuron.core.storage.s3 import s3_address
from la_neuron.core.validation import validated
from la_neuron.engine.artifact.manifest import Build
from la_neuron.engine.artifact.options import CompilerOptions, check_fits, choose_build
from la_neuron.engine.artifact.store import GRAPHS, Artifact, finish_artifact, staged
from la_neuron.engine.artifact.upload import build_folder, staged_for_s3
from la_neuron.engine.backends.registry import holds_artifact, open_source, read_model_config, toolchain
from la_neuron.engine.checkpoint.demo import is_demo_model
from la_neuron.engine.checkpoint.source import LICENCE_NOTICE, PathLike
from la_neuron.engine.hardware import TARGETS
from la_neuron.engine.profiles import Profile
from la_neuron.version import __version__


@takes(CompilerOptions)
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
    logit_summary: bool | None = None,
    slot_copy: bool | None = None,
    lora: PathLike | None = None,
    reuse_graphs: PathLike | None = None,
    **options: Unpack[CompilerKeywords],
) -> Path | str:
    """Compiles a checkpoint (a folder or a hub id) or an earlier artifact into the folder `out`, and returns it.

    Any of the folders may be an s3:// address. Such an `out` is returned as a string, and any other as a `Path`.
    `target` is `cpu`, `inf2`, `trn1` or `trn2`; left out, it is an earlier artifact's, or else `cpu`. `buckets` is a
    profile's name or path. docs/reference/compiling.md describes the rest.
    """
    require_engine()
    compiler = validated(CompilerOptions, options, SettingsError, "options")
    donor = None if reuse_graphs is None else Artifact(reuse_graphs)
    # Everything that can be refused is, before any weights are downloaded.
    asked = {"buckets": buckets, "dtype": dtype, "tp": tp, "quantize": quantize, "layers": layers}
    build = resolve_build(checkpoint, target, donor, **asked, logit_summary=logit_summary, slot_copy=slot_copy)
    check_fits(build)
    tools = toolchain(build)
    address = s3_address(out)
    versions = {"la-neuron": __version__, **tools.require_tools(build, build_folder(address) if address else Path(out))}
    if donor and not donor.manifest.has_current_graphs:
        message = (
            f"the graphs of {donor.location} are of an earlier format and cannot be reused, so new ones are compiled "
            "with the same options"
        )
        warnings.warn(message, LaNeuronWarning, stacklevel=2)
        donor = None
    if donor:
        check_reusable(donor, build)
    if compiler.progress and not is_demo_model(build.model):
        print(LICENCE_NOTICE, file=sys.stderr)
    with staged_for_s3(address) if address else staged(Path(out)) as stage:
        source = open_source(checkpoint, lora)
        source.tokenizer  # noqa: B018  # a damaged one should not come to light after an hour of compiling
        tools.export_weights(source, build, stage.folder, compiler.progress)
        if donor:
            versions = donor.manifest.versions
            (stage.folder / GRAPHS).mkdir()
            for path in donor.files(f"{GRAPHS}/"):
                shutil.copyfile(path, stage.folder / GRAPHS / path.name)
        else:
            build = tools.export_graphs(build, stage, compiler)
        finish_artifact(stage.folder, source, build, versions)
    return address or Path(out)


def resolve_build(model: PathLike, target: str | None = None, donor: Artifact | None = None, **asked: Any) -> Build:
    """An artifact's own choices are the defaults for what is built from it, or on its graphs."""
    choices: dict[str, Any] = {}
    if earlier := donor or (Artifact(model) if holds_artifact(model) else None):
        manifest = earlier.manifest
        target = target or manifest.target
        choices = {name: getattr(manifest, name) for name in ("buckets", "quantize", "logit_summary", "slot_copy")}
        if target in TARGETS and TARGETS[target].chip == manifest.chip:
            choices |= {"dtype": manifest.dtype, "tp": manifest.tensor_parallel}
    choices |= {name: value for name, value in asked.items() if value is not None}
    config = read_model_config(model)
    return choose_build(config.with_none_token_of(donor.config) if donor else config, target, **choices)


def check_reusable(donor: Artifact, build: Build) -> None:
    theirs = donor.manifest.build
    differing = [name for name in Build.model_fields if getattr(theirs, name) != getattr(build, name)]
    if differing:
        what = ", ".join("the model's sizes or token ids" if name == "model" else name for name in differing)
        raise CompileError(
            f"the graphs of {donor.location} cannot be reused: they differ in {what}. Use the options that they were "
            "compiled with, or leave out --reuse-graphs"
        )
