"""A model's tensors: their names and shapes, and the safetensors files that they are read from one at a time."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from la_neuron.core.errors import CheckpointError
from la_neuron.core.images.sizing import PATCHES_PER_TOKEN
from la_neuron.engine.checkpoint.config import ModelConfig

if TYPE_CHECKING:
    import torch

Shape = tuple[int, ...]

POSITION_TABLE = "position_table"
EMBEDDING = "text.embed_tokens.weight"
HEAD = "text.lm_head.weight"
PATCH_PROJECTION = "vision.patch_projection.weight"

_RELEASE_PREFIXES = {  # the first match counts
    POSITION_TABLE: "vision_model.patch_embed.pos_emb.weight",
    "vision.patch_projection.": "vision_model.patch_embed.proj.",
    "vision.projector.": "mlp1.",
    "vision.": "vision_model.encoder.",
    "text.lm_head.": "language_model.lm_head.",
    "text.": "language_model.model.",
}

LFS_POINTER_START = b"version https://git-lfs"


def release_name(name: str) -> str:
    ours = next(prefix for prefix in _RELEASE_PREFIXES if name.startswith(prefix))
    return _RELEASE_PREFIXES[ours] + name.removeprefix(ours)


def tensor_shapes(config: ModelConfig) -> dict[str, Shape]:
    """Matrices are [out, in]. After `vision.` or `text.`, a name is a path in that module, but for q, k and v."""
    vision = config.vision_config
    return {
        POSITION_TABLE: (vision.init_pos_emb_height, vision.init_pos_emb_width, vision.hidden_size),
        **{f"vision.{name}": shape for name, shape in _vision_shapes(config).items()},
        **{f"text.{name}": shape for name, shape in _text_shapes(config).items()},
    }


def is_quantized(name: str) -> bool:
    """Whether int8 applies. It saves memory traffic and no arithmetic, so only the decoder's matrices gain."""
    return name == HEAD or (name.startswith("text.") and name.endswith("_proj.weight"))


def parameter_count(config: ModelConfig) -> int:
    return sum(math.prod(shape) for shape in tensor_shapes(config).values())


def _biased(name: str, *shape: int) -> dict[str, Shape]:
    return {f"{name}.weight": shape, f"{name}.bias": shape[:1]}


def _vision_shapes(config: ModelConfig) -> dict[str, Shape]:
    vision, text_width = config.vision_config, config.text_config.hidden_size
    width, inner = vision.hidden_size, vision.intermediate_size
    shapes = _biased("patch_projection", width, vision.patch_values)
    for index in range(vision.num_hidden_layers):
        block = f"blocks.{index}"
        shapes |= _biased(f"{block}.norm0", width) | _biased(f"{block}.norm1", width)
        shapes |= _biased(f"{block}.wqkv", 3 * width, width) | _biased(f"{block}.wo", width, width)
        shapes |= _biased(f"{block}.mlp.fc0", inner, width) | _biased(f"{block}.mlp.fc1", width, inner)
    merged = PATCHES_PER_TOKEN * width
    shapes |= _biased("final_layernorm", width) | _biased("projector.0", merged)
    return shapes | _biased("projector.1", text_width, merged) | _biased("projector.3", text_width, text_width)


def _text_shapes(config: ModelConfig) -> dict[str, Shape]:
    text = config.text_config
    width, inner, keys = text.hidden_size, text.intermediate_size, text.num_key_value_heads * text.head_size
    shapes: dict[str, Shape] = {"embed_tokens.weight": (text.vocab_size, width)}
    for index in range(text.num_hidden_layers):
        layer = {
            "input_layernorm.weight": (width,),
            **_biased("self_attn.q_proj", width, width),
            **_biased("self_attn.k_proj", keys, width),
            **_biased("self_attn.v_proj", keys, width),
            "self_attn.o_proj.weight": (width, width),
            "post_attention_layernorm.weight": (width,),
            "mlp.gate_proj.weight": (inner, width),
            "mlp.up_proj.weight": (inner, width),
            "mlp.down_proj.weight": (width, inner),
        }
        shapes |= {f"layers.{index}.{name}": shape for name, shape in layer.items()}
    return shapes | {"norm.weight": (width,), "lm_head.weight": (text.vocab_size, width)}


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    key: str
    shape: tuple[int, ...]
    dtype: str

    def read(self) -> torch.Tensor:
        from safetensors import safe_open

        # Opened for each tensor, so that its mapped pages leave this process's memory along with it.
        with safe_open(self.path, "pt") as file:
            return file.get_tensor(self.key)


def list_tensors(paths: Iterable[Path]) -> dict[str, StoredTensor]:
    """Reads only the files' headers."""
    from safetensors import SafetensorError, safe_open

    tensors = {}
    for path in paths:
        refuse_lfs_pointer(path)
        try:
            with safe_open(path, "np") as file:
                for key in file.offset_keys():
                    header = file.get_slice(key)
                    tensors[key] = StoredTensor(path, key, tuple(header.get_shape()), header.get_dtype())
        except (SafetensorError, OSError) as cause:
            raise CheckpointError(f"{path} is damaged or cut short ({cause}). Download or copy it again") from None
    return tensors


def refuse_lfs_pointer(path: Path) -> None:
    try:
        with path.open("rb") as file:
            start = file.read(len(LFS_POINTER_START))
    except (OSError, ValueError) as cause:
        reason = "is missing" if isinstance(cause, FileNotFoundError) else f"cannot be read ({cause})"
        raise CheckpointError(f"{path} {reason}. Download or copy it again") from None
    if start == LFS_POINTER_START:
        raise CheckpointError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in {path.parent}")
