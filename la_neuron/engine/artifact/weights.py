"""The forms that weights take in the graphs and in an artifact, and the way back to a checkpoint's."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from la_neuron.engine.artifact.manifest import Build
from la_neuron.engine.checkpoint.config import ModelConfig
from la_neuron.engine.checkpoint.tensors import Shape, is_quantized
from la_neuron.engine.graphs import head_token_ids

if TYPE_CHECKING:
    from torch import Tensor

    Read = Callable[[str], Tensor]


INT8_LIMIT = 127
FUSED, SEPARATE = ".qkv_proj.", (".q_proj.", ".k_proj.", ".v_proj.")


@dataclass(frozen=True)
class Arrangement:
    """A graph's tensor, as rows of the checkpoint's."""

    sources: dict[str, int]  # the checkpoint's tensors, one above the other, with the rows that each has
    rows: np.ndarray


def graph_name(name: str) -> str:
    return next((name.replace(each, FUSED) for each in SEPARATE if each in name), name)


def arrangement(name: str, config: ModelConfig, ranks: int) -> Arrangement | None:
    """For a graph's weight, bias or scale. None where it is as the checkpoint has it."""
    text, vision = config.text_config, config.vision_config
    if FUSED in name:  # each rank's share is its query heads, then its key heads, then its value heads
        heads, key_heads = text.num_attention_heads, text.num_key_value_heads
        queries = np.arange(heads).reshape(ranks, -1)
        keys = heads + np.arange(key_heads).repeat(max(1, ranks // key_heads)).reshape(ranks, -1)
        order = np.hstack([queries, keys, keys + key_heads]).reshape(-1, 1)
        sizes = zip(SEPARATE, (heads, key_heads, key_heads), strict=True)
        sources = {name.replace(FUSED, each): count * text.head_size for each, count in sizes}
        return Arrangement(sources, (order * text.head_size + np.arange(text.head_size)).ravel())
    if ".wqkv." in name:
        # MoonViT turns adjacent channels. With the even ones first in both q and k, turning halves gives the same
        # scores, and spares the compiler a concatenation of single elements.
        rows = np.arange(3 * vision.hidden_size).reshape(3, -1, vision.head_size)
        rows[:2] = np.concatenate([rows[:2, :, 0::2], rows[:2, :, 1::2]], axis=-1)
        return Arrangement({name: rows.size}, rows.ravel())
    if ".lm_head." in name:  # the padding repeats the last token, and is masked
        return Arrangement(
            {name: text.vocab_size}, head_token_ids(text.vocab_size).ravel().clip(max=text.vocab_size - 1)
        )
    return None


def graph_tensor(name: str, read: Read, config: ModelConfig, ranks: int = 1) -> Tensor:
    """`read` gives a checkpoint's tensors. The result is whole, and ready to be shared out among that many ranks."""
    import torch

    if (arranged := arrangement(name, config, ranks)) is None:
        return read(name)
    sources = [read(source) for source in arranged.sources]
    return (torch.cat(sources) if len(sources) > 1 else sources[0]).index_select(0, torch.from_numpy(arranged.rows))


def checkpoint_tensor(name: str, read: Read, config: ModelConfig, ranks: int = 1) -> Tensor:
    """The inverse of `graph_tensor`: `read` gives the graphs' tensors."""
    import torch

    if (arranged := arrangement(graph_name(name), config, ranks)) is None:
        return read(name)
    _, places = np.unique(arranged.rows, return_index=True)
    by_source = dict(
        zip(arranged.sources, torch.from_numpy(places).split(list(arranged.sources.values())), strict=True)
    )
    return read(graph_name(name)).index_select(0, by_source[name])


def scale_name(weight_name: str) -> str:
    return weight_name.removesuffix("weight") + "scale"


def rank_name(name: str, rank: int) -> str:
    return f"rank{rank}.{name}"


def stored_form(read: Read, names: Iterable[str], build: Build) -> Iterator[tuple[str, Tensor]]:
    """Never wider than they came. An int8 matrix is followed by its scale."""
    for name in names:
        tensor = read(name)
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
    return any(each in name for each in SEPARATE[1:])


def joined(name: str, shards: list[Tensor], shape: Shape) -> Tensor:
    """The whole tensor of that shape, from every rank's share of it."""
    import torch

    split = [axis for axis, size in enumerate(shape) if shards[0].shape[axis] != size]
    if not split:
        return shards[0]
    if ".wqkv." in name:
        return torch.cat([shard.unflatten(0, (3, -1)) for shard in shards], dim=1).flatten(0, 1)
    return torch.cat(shards, dim=split[0])
