"""The form that weights take in an artifact, and the way back to a checkpoint's."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from la_neuron.checkpoint.source import ModelSource
from la_neuron.checkpoint.tensors import Shape, is_quantized
from la_neuron.compiler.manifest import Build

if TYPE_CHECKING:
    from torch import Tensor

INT8_LIMIT = 127


def scale_name(weight_name: str) -> str:
    return weight_name.removesuffix("weight") + "scale"


def rank_name(name: str, rank: int) -> str:
    return f"rank{rank}.{name}"


def stored_form(source: ModelSource, names: Iterable[str], build: Build) -> Iterator[tuple[str, Tensor]]:
    """Never wider than they came. An int8 matrix is followed by its scale."""
    for name in names:
        tensor = source.read(name)
        if build.quantize and is_quantized(name):
            yield from zip((name, scale_name(name)), quantized(tensor), strict=True)
        else:
            yield name, tensor.bfloat16() if build.dtype == "bfloat16" else tensor


def quantized(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Symmetric int8 [out, in], and one float32 scale [out, 1] for each output."""
    import torch

    scale = matrix.abs().amax(dim=1, keepdim=True).float().clamp(min=1e-20) / INT8_LIMIT
    return (matrix / scale).round_().to(torch.int8), scale


def is_key_or_value(name: str) -> bool:
    return ".k_proj." in name or ".v_proj." in name


def with_repeated_heads(tensor: Tensor, heads: int, ranks: int) -> Tensor:
    """Past one rank a key head, each head's rows are repeated in place (0, 0, 1, 1), so that every rank gets one."""
    if ranks <= heads:
        return tensor
    return tensor.unflatten(0, (heads, -1)).repeat_interleave(ranks // heads, dim=0).flatten(0, 1)


def joined(name: str, shards: list[Tensor], shape: Shape, key_heads: int) -> Tensor:
    """The whole tensor, from every rank's share of it."""
    import torch

    split = [axis for axis, size in enumerate(shape) if shards[0].shape[axis] != size]
    if not split:
        return shards[0]
    if is_key_or_value(name):
        shards = shards[:: max(1, len(shards) // key_heads)]
    if ".wqkv." in name:
        return torch.cat([shard.unflatten(0, (3, -1)) for shard in shards], dim=1).flatten(0, 1)
    return torch.cat(shards, dim=split[0])[: shape[0]]  # the head's rows were padded to a multiple of the ranks
