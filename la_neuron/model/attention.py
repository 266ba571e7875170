"""Attention in the plain operations that Neuron's compiler takes."""

import torch
from torch import Tensor

from la_neuron.shapes import MAX_SCORE_BYTES


def attend(queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor) -> Tensor:
    """Queries [heads, rows, d] read keys and values [heads, length, d]; `visible` broadcasts to the scores."""
    heads, rows, _ = queries.shape
    blocks = -(-4 * heads * rows * keys.shape[1] // MAX_SCORE_BYTES)
    if blocks == 1:
        return _attend_block(queries, keys, values, visible)
    step = -(-rows // blocks)
    parts = [slice(start, start + step) for start in range(0, rows, step)]
    masks = [visible if visible.shape[1] == 1 else visible[:, part] for part in parts]
    return torch.cat(
        [_attend_block(queries[:, part], keys, values, mask) for part, mask in zip(parts, masks, strict=True)], dim=1
    )


def _attend_block(queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor) -> Tensor:
    scores = torch.bmm(queries, keys.transpose(1, 2)).float() * queries.shape[-1] ** -0.5
    # Not -inf: a padded row sees no key, and would turn to NaN.
    scores = torch.where(visible, scores, scores.new_full((), torch.finfo(torch.float32).min))
    return torch.bmm(torch.softmax(scores, dim=-1).to(values.dtype), values)
