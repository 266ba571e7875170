"""The Triton kernels, and their launches. tests/engine/cuda/plain_kernels.py says what each computes in plain PyTorch.

Sums are in float32. Every tile fits the 99 KB of shared memory that a consumer card allows.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from la_neuron.engine.checkpoint.config import WINDOW

GATED_AT_ONCE = 2048
NARROW_PRODUCT_ROWS = 64  # an int8 product of no more is bound by reading the weights, and needs many narrow tiles


def _precision(x: Tensor) -> str:
    """Unless told otherwise, Triton multiplies float32 in TensorFloat-32."""
    return "ieee" if x.dtype == torch.float32 else "tf32"


@triton.jit
def _rotate(
    fused: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    places: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    scale: tl.tensor,
    head_step: tl.tensor,
    QUERY_HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    HEADS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    head, channel = tl.arange(0, HEADS)[:, None], tl.arange(0, CHANNELS)[None, :]
    cosine = tl.load(cos + row * HALF + channel, mask=channel < HALF)
    sine = tl.load(sin + row * HALF + channel, mask=channel < HALF)

    source = fused + (row * (QUERY_HEADS + 2 * KEY_HEADS) + head) * 2 * HALF + channel
    is_query = (head < QUERY_HEADS) & (channel < HALF)
    first, second = tl.load(source, mask=is_query).to(tl.float32), tl.load(source + HALF, mask=is_query).to(tl.float32)
    query = queries + (row * QUERY_HEADS + head) * 2 * HALF + channel
    tl.store(query, (first * cosine - second * sine) * scale, mask=is_query)
    tl.store(query + HALF, (second * cosine + first * sine) * scale, mask=is_query)

    place = tl.load(places + row)
    is_kept = (head < KEY_HEADS) & (channel < HALF) & (place >= 0)
    at = (place.to(tl.int64) + head * head_step) * 2 * HALF + channel
    source += QUERY_HEADS * 2 * HALF
    first, second = tl.load(source, mask=is_kept).to(tl.float32), tl.load(source + HALF, mask=is_kept).to(tl.float32)
    tl.store(keys + at, first * cosine - second * sine, mask=is_kept)
    tl.store(keys + at + HALF, second * cosine + first * sine, mask=is_kept)
    source += KEY_HEADS * 2 * HALF
    tl.store(values + at, tl.load(source, mask=is_kept), mask=is_kept)
    tl.store(values + at + HALF, tl.load(source + HALF, mask=is_kept), mask=is_kept)


def rotate(
    fused: Tensor, cos: Tensor, sin: Tensor, places: Tensor, keys: Tensor, values: Tensor, head_step: int
) -> Tensor:
    """Splits a fused projection. Returns the rotated, scaled queries [rows, heads, d], and stores the keys and values.

    `keys` and `values` have their heads on the second axis. Counted in vectors of d, a row's first head goes to its
    place, and each further head `head_step` later. A row with a negative place is not stored.
    """
    key_heads, size = keys.shape[1], keys.shape[-1]
    query_heads = fused.shape[1] // size - 2 * key_heads
    queries = fused.new_empty(len(fused), query_heads, size)
    _rotate[(len(fused),)](
        *(fused, cos, sin, places, queries, keys, values, size**-0.5, head_step, query_heads, key_heads, size // 2),
        *(triton.next_power_of_2(query_heads), triton.next_power_of_2(size // 2)),
    )
    return queries


@triton.jit
def _attend(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    tiles: tl.tensor,
    sees_below: tl.tensor,
    window_start: tl.tensor,
    out: tl.tensor,
    positions: tl.tensor,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    WINDOW_ROWS: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    CHANNELS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    tile, head = tiles + 4 * tl.program_id(0), tl.program_id(1)
    first_row, rows, slot, end = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2), tl.load(tile + 3)
    # The query heads that share a key head are rows of one product, which fills a tile even with one window.
    folded, channel = tl.arange(0, QUERIES), tl.arange(0, CHANNELS)[None, :]
    row, is_row = first_row + folded // GROUP, folded // GROUP < rows
    at = ((row * KEY_HEADS + head) * GROUP + folded % GROUP)[:, None] * SIZE + channel
    is_query = is_row[:, None] & (channel < SIZE)
    query = tl.load(queries + at, mask=is_query, other=0.0)
    below = tl.load(sees_below + row, mask=is_row, other=0)[:, None]
    window = tl.load(window_start + row, mask=is_row, other=0)[:, None]

    base = (slot * KEY_HEADS + head).to(tl.int64) * positions * SIZE
    peak, total = tl.full([QUERIES], -1e30, tl.float32), tl.zeros([QUERIES], tl.float32)
    read = tl.zeros([QUERIES, CHANNELS], tl.float32)
    for start in range(0, end, KEYS):
        position = start + tl.arange(0, KEYS)
        place, is_key = base + position[:, None] * SIZE + channel, (position < end)[:, None] & (channel < SIZE)
        key, value = tl.load(keys + place, mask=is_key, other=0.0), tl.load(values + place, mask=is_key, other=0.0)
        seen = position[None, :]
        is_seen = (seen < below) | ((seen >= window) & (seen < window + WINDOW_ROWS))
        scores = tl.where(is_seen, tl.dot(query, tl.trans(key), input_precision=PRECISION), -1e30)
        top = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.where(is_seen, tl.exp(scores - top[:, None]), 0.0), tl.exp(peak - top)
        peak, total = top, total * fade + tl.sum(weights, 1)
        read = read * fade[:, None] + tl.dot(weights.to(value.dtype), value, input_precision=PRECISION)
    tl.store(out + at, (read / tl.maximum(total, 1e-30)[:, None]).to(query.dtype), mask=is_query)


def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    tiles: Tensor,
    tile_rows: int,
    sees_below: Tensor,
    window_start: Tensor,
) -> Tensor:
    """Queries [rows, heads, d] read the cache [slots, key heads, positions, d] in place, as `layout.py` describes.

    A row that no tile holds is left unwritten.
    """
    _, key_heads, positions, size = keys.shape
    group, out = queries.shape[1] // key_heads, torch.empty_like(queries)
    folded, channels = (max(16, triton.next_power_of_2(each)) for each in (tile_rows * group, size))
    _attend[(len(tiles), key_heads)](
        *(queries, keys, values, tiles, sees_below, window_start, out, positions, key_heads, group, size, WINDOW),
        *(folded, 128 // queries.element_size(), channels, _precision(queries)),
        num_warps=8 if queries.dtype == torch.float32 else 4,  # with four, float32 spills its registers
        num_stages=2,
    )
    return out


@triton.jit
def _gate(gate: tl.tensor, up: tl.tensor, out: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(gate + at, mask=at < count).to(tl.float32)
    tl.store(out + at, x * tl.sigmoid(x) * tl.load(up + at, mask=at < count).to(tl.float32), mask=at < count)


def gate(gate: Tensor, up: Tensor) -> Tensor:
    out = torch.empty_like(gate)
    _gate[(triton.cdiv(gate.numel(), GATED_AT_ONCE),)](gate, up, out, gate.numel(), GATED_AT_ONCE)
    return out


@triton.jit
def _int8_product(
    x: tl.tensor,
    weight: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TERMS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(0, INPUTS, TERMS):
        across, down = start + tl.arange(0, TERMS)[None, :], start + tl.arange(0, TERMS)[:, None]
        left = tl.load(x + row * INPUTS + across, mask=(row < rows) & (across < INPUTS), other=0.0)
        right = tl.load(weight + down * OUTPUTS + column, mask=(down < INPUTS) & (column < OUTPUTS), other=0)
        total = tl.dot(left, right.to(left.dtype), total, input_precision=PRECISION)
    total *= tl.load(scale + column, mask=column < OUTPUTS)
    tl.store(out + row * OUTPUTS + column, total, mask=(row < rows) & (column < OUTPUTS))


def int8_product(x: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
    """x times the int8 weights [in, out], which are widened tile by tile, times each output's scale."""
    rows, (inputs, outputs), narrowness = len(x), weight.shape, 4 // x.element_size()
    if rows <= NARROW_PRODUCT_ROWS:
        tile = (max(16, triton.next_power_of_2(rows)), 32, 64 * narrowness)
    else:
        tile = (64 * narrowness, 128, 32 * narrowness)
    out = x.new_empty(rows, outputs)
    _int8_product[(triton.cdiv(rows, tile[0]), triton.cdiv(outputs, tile[1]))](
        *(x, weight, scale, out, rows, inputs, outputs, *tile, _precision(x)),
        num_warps=4 if rows <= NARROW_PRODUCT_ROWS else 8,
    )
    return out
