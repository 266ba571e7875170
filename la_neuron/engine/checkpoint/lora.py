"""LoRA, from a PEFT adapter or from within a checkpoint, merged one tensor at a time as it is read."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from pydantic import BaseModel, ConfigDict, Field

from la_neuron.core.errors import CheckpointError
from la_neuron.core.validation import read_json_object, validated
from la_neuron.engine.checkpoint.hub import PathLike, locate
from la_neuron.engine.checkpoint.tensors import StoredTensor, list_tensors

if TYPE_CHECKING:
    import torch

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
OFFICIAL_SCALE = 2.0  # the official trainer sets alpha to twice the rank

_FACTOR = re.compile(r"(.+)\.(lora_(?:embedding_)?[AB]|lora_magnitude_vector)(?:\.default)?(?:\.(weight|bias))?")
_ROLES = {
    "lora_A": "down",
    "lora_B": "up",
    "lora_B.bias": "bias",
    "lora_embedding_A": "down",
    "lora_embedding_B": "up",
    "lora_magnitude_vector": "magnitude",
}
_ROOTS = ("", "language_model.", "language_model.model.", "vision_model.")  # what PEFT may have been given to wrap
_STARTS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")
# These say what was trained or how, and leave the arithmetic alone. Any other option that is set is refused.
_HARMLESS_OPTIONS = {
    *("auto_mapping", "base_model_name_or_path", "bias", "eva_config", "exclude_modules", "fan_in_fan_out"),
    *("inference_mode", "layers_pattern", "layers_to_transform", "lora_bias", "lora_dropout", "megatron_core"),
    *("modules_to_save", "peft_version", "qalora_group_size", "revision", "runtime_config", "target_modules"),
    "task_type",
}

_Rank = Annotated[int, Field(gt=0, le=2**20)]


@dataclass(frozen=True)
class Update:
    """What LoRA does to one tensor: it adds scale · up · down, and DoRA then sets the length of each row."""

    up: StoredTensor
    down: StoredTensor | None  # None for a bias, which `up` is added to as it is
    scale: float
    transposed: bool = False  # an embedding's factors are
    magnitude: StoredTensor | None = None

    def applied_to(self, base: torch.Tensor) -> torch.Tensor:
        change = self.up.read().float()
        if self.down:
            change = change.flatten(1) @ self.down.read().float().flatten(1)
        merged = base.float() + self.scale * (change.T if self.transposed else change)
        if self.magnitude:
            merged *= self.magnitude.read().float().reshape(-1, 1) / merged.norm(dim=1, keepdim=True)
        return merged


@dataclass(frozen=True)
class Weights:
    """Both by the release's names."""

    tensors: dict[str, StoredTensor]
    updates: dict[str, list[Update]]


class AdapterConfig(BaseModel):
    model_config = ConfigDict(frozen=True, extra="allow", allow_inf_nan=False)

    peft_type: str
    r: _Rank = 8
    lora_alpha: float = 8
    rank_pattern: dict[str, _Rank] | None = None
    alpha_pattern: dict[str, float] | None = None
    use_rslora: bool = False
    use_dora: bool = False
    init_lora_weights: bool | str = True

    def scale(self, module: str, rank: int) -> float:
        expected = _by_pattern(self.rank_pattern, module, self.r)
        if rank != expected:
            raise CheckpointError(
                f"the adapter's {module} has rank {rank}, but {ADAPTER_CONFIG} says {expected}. Use the config that "
                "was saved with these weights"
            )
        return _by_pattern(self.alpha_pattern, module, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)


def _by_pattern(patterns: dict[str, int] | dict[str, float] | None, module: str, default: float) -> float:
    try:
        return next(
            (value for key, value in (patterns or {}).items() if re.match(rf"(.*\.)?({key})$", module)), default
        )
    except (re.error, OverflowError, RecursionError) as cause:
        raise CheckpointError(
            f"{ADAPTER_CONFIG} has a key in rank_pattern or alpha_pattern that is not a valid regular expression: "
            f"{cause}"
        ) from None


def unwrapped(stored: dict[str, StoredTensor]) -> Weights:
    """A checkpoint's weights. The official LoRA training saves them inside PEFT's wrappers, beside their factors."""
    tensors, factors = _sorted_out(stored)
    return Weights(tensors, _updates(factors, tensors, lambda module, rank: OFFICIAL_SCALE))


def with_adapter(base: Weights, folder: Path, config: AdapterConfig) -> Weights:
    """An adapter may also hold whole tensors (`modules_to_save`, trained biases), which replace the base's."""
    replacements, factors = _sorted_out(list_tensors([folder / ADAPTER_WEIGHTS]))
    if not factors:
        raise CheckpointError(
            f"{folder / ADAPTER_WEIGHTS} holds no LoRA factors (lora_A and lora_B), so there is nothing to merge. "
            "Save the adapter again with PEFT's save_pretrained()"
        )
    if any(("magnitude" in roles) != config.use_dora for roles in factors.values()):
        raise CheckpointError(
            f"the weights in {folder} disagree with use_dora in its {ADAPTER_CONFIG}. Use the config that was saved "
            "with these weights"
        )
    tensors, updates = dict(base.tensors), dict(base.updates)
    for key, tensor in replacements.items():
        name = _placed(key, tensor, base.tensors)
        tensors[name], updates[name] = tensor, []
    for name, added in _updates(factors, tensors, config.scale).items():
        updates[name] = [*updates.get(name, []), *added]
    return Weights(tensors, updates)


def open_adapter(location: PathLike) -> tuple[Path, AdapterConfig]:
    folder = locate(location, [ADAPTER_CONFIG, ADAPTER_WEIGHTS, "config.json"])  # the last tells a whole model
    return folder, _read_config(folder)


def _read_config(folder: Path) -> AdapterConfig:
    path = folder / ADAPTER_CONFIG
    if not path.is_file() and (folder / "config.json").is_file():
        raise CheckpointError(
            f"{folder} is a whole model, not a PEFT adapter. The official trainer saves one even for LoRA. "
            "Give it in place of the base model, and leave out --lora"
        )
    if not path.is_file():
        raise CheckpointError(
            f"{folder} has no {ADAPTER_CONFIG}, so it is not a PEFT adapter. Give the folder that PEFT's "
            "save_pretrained() wrote"
        )
    if not (folder / ADAPTER_WEIGHTS).exists():
        raise CheckpointError(f"{folder} has no {ADAPTER_WEIGHTS}. Save the adapter with safe_serialization=True")
    config = validated(AdapterConfig, read_json_object(path, CheckpointError), CheckpointError, str(path))
    refused = {
        key: value for key, value in (config.model_extra or {}).items() if value and key not in _HARMLESS_OPTIONS
    }
    if config.init_lora_weights not in _STARTS_THAT_KEEP_THE_BASE:
        refused = {"init_lora_weights": config.init_lora_weights}
    if config.peft_type != "LORA":
        refused = {"peft_type": config.peft_type}
    if refused:
        key, value = refused.popitem()
        raise _cannot_merge(f"{path} sets {key:.60} to {value!r:.60}")
    return config


def _cannot_merge(reason: str) -> CheckpointError:
    return CheckpointError(
        f"{reason}, which la-neuron cannot merge exactly. Merge the adapter with PEFT's merge_and_unload(), save the "
        "whole model, and give that as the checkpoint"
    )


def _sorted_out(
    stored: dict[str, StoredTensor],
) -> tuple[dict[str, StoredTensor], dict[str, dict[str, StoredTensor]]]:
    """The whole tensors by name, and each module's factors by role. No name keeps a trace of PEFT's wrappers."""
    tensors: dict[str, StoredTensor] = {}
    factors: dict[str, dict[str, StoredTensor]] = {}
    for key, tensor in stored.items():
        name = key.replace("base_model.model.", "").replace(".base_layer.", ".")
        match = _FACTOR.fullmatch(name)
        if match and (role := _ROLES.get(f"{match[2]}.bias" if match[3] == "bias" else match[2])):
            factors.setdefault(match[1], {})[role] = tensor
        elif ".lora_" in name:
            raise _cannot_merge(f"{tensor.path} holds the tensor {key}")
        else:
            tensors[name] = tensor
    return tensors, factors


def _placed(key: str, tensor: StoredTensor, tensors: dict[str, StoredTensor]) -> str:
    for root in _ROOTS:
        if root + key in tensors:
            return root + key
    raise CheckpointError(
        f"{tensor.path} changes {key}, which this model does not have. The adapter was made for another model: give "
        "the base model that it was trained on"
    )


def _updates(
    factors: dict[str, dict[str, StoredTensor]], tensors: dict[str, StoredTensor], scale_of: Callable[[str, int], float]
) -> dict[str, list[Update]]:
    updates = {}
    for module, roles in factors.items():
        path = next(iter(roles.values())).path
        if not {"up", "down"} <= roles.keys():
            raise CheckpointError(f"{path} has only one of the two LoRA factors of {module}. Save it again")
        up, down, bias, magnitude = roles["up"], roles["down"], roles.get("bias"), roles.get("magnitude")
        name, transposed = _placed(f"{module}.weight", up, tensors), ".lora_embedding_" in up.key
        if magnitude and (transposed or bias):
            raise _cannot_merge(f"{path} uses DoRA on {module}")
        _check_shapes(module, roles, tensors[name].shape[:: -1 if transposed else 1])
        scale = scale_of(module, down.shape[0])
        updates[name] = [Update(up, down, scale, transposed, magnitude)]
        if bias:
            bias_name = name.removesuffix("weight") + "bias"
            if bias_name not in tensors:
                raise CheckpointError(f"{path} adds a bias to {module}, which has none. Train without lora_bias")
            updates[bias_name] = [Update(bias, None, scale)]
    return updates


def _check_shapes(module: str, roles: dict[str, StoredTensor], shape: tuple[int, ...]) -> None:
    """Sizes of 1 are left out, as a convolution's factors have some."""
    rank = roles["down"].shape[:1]
    expected = {"down": (*rank, *shape[1:]), "up": (*shape[:1], *rank), "bias": shape[:1], "magnitude": shape[:1]}
    for role, tensor in roles.items():
        fits = [size for size in tensor.shape if size != 1] == [size for size in expected[role] if size != 1]
        if not fits or len(shape) < 2 or (role in ("down", "up") and len(tensor.shape) < 2):
            raise CheckpointError(
                f"the tensor {tensor.key} in {tensor.path} has shape {list(tensor.shape)}, but {module} needs "
                f"{list(expected[role])}. The adapter was made for another model: give the base model that it was "
                "trained on"
            )
        if tensor.dtype not in ("F32", "BF16", "F16"):
            raise _cannot_merge(f"the tensor {tensor.key} in {tensor.path} is {tensor.dtype}")
