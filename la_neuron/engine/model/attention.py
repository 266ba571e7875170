"""Rotary embedding, attention and the static KV cache, in the plain forms that AWS's own ports compile.

One index picks a slot, and a bucket is a static slice of it. Nothing is gathered by position, which on a NeuronCore
would be one small indirect transfer for each.
"""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor, nn

from la_neuron.engine.graphs import MAX_SCORE_BYTES, TILE, CacheShape

PADDING_SCORE = -1e20  # far below any real one, and finite in bfloat16


class Segment(NamedTuple):
    """Some of the positions that queries read."""

    keys: Tensor  # [heads, length, d]
    values: Tensor
    mask: Tensor | None = None  # [heads or 1, queries or 1, length]; without one, every query sees every key

    def for_rows(self, rows: slice) -> "Segment":
        return self if self.mask is None or self.mask.shape[1] == 1 else self._replace(mask=self.mask[:, rows])


def rotate(x: Tensor, cos: Tensor, sin: Tensor, scale: float = 1.0) -> Tensor:
    """Turns channel i with channel i + d / 2. Queries are scaled here, which costs far less than scaling scores."""
    half = x.shape[-1] // 2
    first, second = x[..., :half].float(), x[..., half:].float()
    turned = torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)
    return (turned if scale == 1 else turned * scale).to(x.dtype)


def attend(queries: Tensor, *segments: Segment) -> Tensor:
    """Scaled queries [heads, rows, d] read all the segments through one softmax, in blocks of whole tiles."""
    heads, rows, _ = queries.shape
    row_bytes = 4 * heads * sum(segment.keys.shape[1] for segment in segments)
    step = max(1, MAX_SCORE_BYTES // (row_bytes * TILE)) * TILE
    if rows <= step:
        return _attend_block(queries, segments)
    blocks = (slice(start, start + step) for start in range(0, rows, step))
    return torch.cat([_attend_block(queries[:, at], [each.for_rows(at) for each in segments]) for at in blocks], dim=1)


def attend_past_padding(queries: Tensor, keys: Tensor, values: Tensor, is_real: Tensor) -> Tensor:
    """The mask [length] rides in one more channel of the keys, which spares a pass over all the scores.

    That channel is free on a NeuronCore, whose products take 128 at once.
    """
    offsets = torch.where(is_real, keys.new_zeros(()), keys.new_full((), PADDING_SCORE))
    keys = torch.cat([keys, offsets[None, :, None].expand(len(keys), -1, -1)], dim=-1)
    return attend(torch.cat([queries, torch.ones_like(queries[..., :1])], dim=-1), Segment(keys, values))


def _attend_block(queries: Tensor, segments: Sequence[Segment]) -> Tensor:
    scores = [_scores(queries, segment) for segment in segments]
    if len(segments) == 1:
        return torch.bmm(torch.softmax(scores[0], dim=-1).to(queries.dtype), segments[0].values)
    # The softmax is written out, so that neither the keys nor the scores have to be joined.
    peak = reduce(torch.maximum, (each.amax(dim=-1, keepdim=True) for each in scores))
    weights = [torch.exp(each - peak) for each in scores]
    total = reduce(torch.add, (each.sum(dim=-1, keepdim=True) for each in weights))
    reads = (torch.bmm(each.to(queries.dtype), of.values).float() for each, of in zip(weights, segments, strict=True))
    return (reduce(torch.add, reads) / total).to(queries.dtype)


def _scores(queries: Tensor, segment: Segment) -> Tensor:
    scores = torch.bmm(queries, segment.keys.transpose(1, 2)).float()
    if segment.mask is None:
        return scores
    # Not -inf: a padded row sees no key, and would turn to NaN.
    return torch.where(segment.mask, scores, scores.new_full((), torch.finfo(torch.float32).min))


class LayerCache(nn.Module):
    """One layer's keys or values: [slots, heads, positions, head size].

    A write rebinds the buffer. That is the form that Neuron aliases, and that XLA updates in place once it is donated.
    """

    entries: Tensor

    def __init__(self, shape: CacheShape, heads: int, head_size: int, dtype: torch.dtype, in_place: bool) -> None:
        super().__init__()
        self.in_place = in_place
        entries = torch.zeros(shape.slots, heads, shape.positions, head_size, dtype=dtype)
        self.register_buffer("entries", entries, persistent=False)

    def read(self, slot: Tensor | None, batch: int, length: int) -> Tensor:
        """[batch · heads, length, d]. Without `slot`, row i of the batch reads slot i."""
        bucket = self.entries[:, :, :length]
        return (bucket[:batch] if slot is None else bucket.index_select(0, slot)).flatten(0, 1)

    def places(self, slot: Tensor, position: Tensor) -> Tensor:
        """For `write`: where each head of the rows [batch, rows] goes, counted along the flattened cache."""
        _, heads, positions, _ = self.entries.shape
        head = torch.arange(heads, dtype=torch.int32, device=slot.device)[:, None]
        return ((slot[:, None] * heads + head) * positions + position[:, None]).flatten()

    def write(self, places: Tensor, new: Tensor) -> None:
        """`new` is [batch · heads, rows, d]."""
        flat, new = self.entries.flatten(0, 2), new.flatten(0, 1)
        if self.in_place:  # not `scatter_`, which on a CPU widens a whole bfloat16 cache and narrows it again
            flat.index_copy_(0, places.long(), new)
        else:
            index = places.long()[:, None].expand(new.shape)
            self.entries = torch.scatter(flat, 0, index, new).reshape(self.entries.shape)

    def copy(self, source: Tensor, slot: Tensor) -> None:
        self.entries = torch.index_put(self.entries, (slot.long(),), self.entries.index_select(0, source))
