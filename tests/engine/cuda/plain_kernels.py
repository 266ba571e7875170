"""What each Triton kernel computes, in plain PyTorch. What a kernel leaves unwritten is NaN here."""

import torch
import torch.nn.functional as F

from la_neuron.engine.checkpoint.config import WINDOW
from la_neuron.engine.model import attention


def rotate(fused, cos, sin, places, keys, values, head_step):
    key_heads, size = keys.shape[1], keys.shape[-1]
    heads, cos, sin, kept = fused.unflatten(1, (-1, size)), cos[:, None], sin[:, None], places >= 0
    at = places[kept, None] + head_step * torch.arange(key_heads)
    keys.view(-1, size)[at] = attention.rotate(heads[:, -2 * key_heads : -key_heads], cos, sin)[kept]
    values.view(-1, size)[at] = heads[kept, -key_heads:]
    return attention.rotate(heads[:, : -2 * key_heads], cos, sin, size**-0.5)


def attend(queries, keys, values, tiles, tile_rows, sees_below, window_start):
    out = torch.full_like(queries, torch.nan)
    for first, count, slot, end in tiles[tiles[:, 1] > 0].tolist():
        assert count <= tile_rows and end <= keys.shape[2]
        rows, at = slice(first, first + count), torch.arange(end)
        window = window_start[rows, None]
        sees = (at < sees_below[rows, None]) | ((window <= at) & (at < window + WINDOW))
        given = (queries[rows].transpose(0, 1), keys[slot, :, :end], values[slot, :, :end])
        out[rows] = F.scaled_dot_product_attention(*(each[None] for each in given), sees, scale=1, enable_gqa=True)[
            0
        ].transpose(0, 1)
    return out


def gate(gate, up):
    return F.silu(gate) * up


def int8_product(x, weight, scale):
    return (x.float() @ weight.float() * scale.flatten()).to(x.dtype)


def flash_attention(queries, keys, values, starts, image):
    out = torch.full_like(queries, torch.nan)
    for rows in map(slice, starts[:-1].tolist(), starts[1:].tolist()):
        given = (each[rows].transpose(0, 1)[None] for each in (queries, keys, values))
        out[rows] = F.scaled_dot_product_attention(*given, scale=1)[0].transpose(0, 1)
    return out
