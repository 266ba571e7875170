"""From what a user asked for to a `Build`, refusing at once what cannot work."""

from typing import Annotated

from pydantic import Field

from la_neuron.checkpoint.config import ModelConfig
from la_neuron.checkpoint.source import PathLike
from la_neuron.compiler.manifest import Build, checked_dtype
from la_neuron.compiler.profile import Profile, load_profile
from la_neuron.demo import is_demo_model
from la_neuron.errors import SettingsError
from la_neuron.hardware import DEFAULT_TARGET, TARGETS
from la_neuron.validation import Schema, suggestion, validated


class CompilerOptions(Schema):
    """How the graphs are compiled. They compute the same whatever these are."""

    compiler_args: str = ""
    workers: Annotated[int, Field(ge=1)] | None = None
    optimize_layouts: bool = True
    check: bool = True
    progress: bool = True


def choose_build(
    config: ModelConfig,
    target: str | None = None,
    buckets: PathLike | Profile | None = None,
    dtype: object = None,
    tp: int | None = None,
    quantize: str | None = None,
    layers: int | None = None,
    logit_summary: bool = True,
    slot_copy: bool = True,
) -> Build:
    """What is left out follows the model and the target."""
    target = target or DEFAULT_TARGET
    if target not in TARGETS:
        raise SettingsError(f"unknown target {target!r}: {suggestion(str(target), list(TARGETS))}")
    if layers is not None and (not isinstance(layers, int) or layers < 1):
        raise SettingsError(f"layers should be a whole number of at least 1, not {layers!r}")
    choices = {
        "target": target,
        "dtype": checked_dtype(dtype or TARGETS[target].dtype),
        "tensor_parallel": _checked_degree(config, target, tp),
        "quantize": quantize,
        "logit_summary": logit_summary,
        "slot_copy": slot_copy,
        "buckets": load_profile(buckets or ("demo" if is_demo_model(config) else "default")),
        "model": config.with_layers(layers) if layers else config,
    }
    return validated(Build, choices, SettingsError, "options")


def _checked_degree(config: ModelConfig, target: str, tp: int | None) -> int:
    chip, allowed = TARGETS[target].chip, TARGETS[target].degrees
    degree = (chip.cores if chip else 1) if tp is None else tp
    if degree not in allowed:
        raise SettingsError(f"tp = {degree!r} is not possible on {target}. Choose from {', '.join(map(str, allowed))}")
    vision, text = config.vision_config, config.text_config
    shared_out = {
        "vision heads": vision.num_attention_heads,
        "decoder heads": text.num_attention_heads,
        "vision MLP channels": vision.intermediate_size,
        "decoder MLP channels": text.intermediate_size,
    }
    if degree % text.num_key_value_heads:
        shared_out["key/value heads"] = text.num_key_value_heads
    for what, count in shared_out.items():
        if count % degree:
            raise SettingsError(f"tp = {degree} cannot share out this model's {count} {what}. Use a lower degree")
    return degree
