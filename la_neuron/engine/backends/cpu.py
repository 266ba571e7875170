"""The model's modules on a CPU, tuned: oneDNN's kernels on packed weights, which PyTorch ships with.

In bfloat16 and int8, where a rounding is large, a row's result depends on no other row of its pass. oneDNN sums those
products' terms in the same order for any number of rows, int8 activations have a scale for each row, and the decoder's
attention is too precise for its order to show. In float32 only the last bits can move.
"""

import math
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from la_neuron.core.errors import DeviceError
from la_neuron.engine.artifact.weights import INT8_LIMIT, quantized
from la_neuron.engine.backends.eager import EagerBackend, FusedLayers, is_large, load_parts
from la_neuron.engine.checkpoint.config import ModelConfig
from la_neuron.engine.checkpoint.source import ModelSource
from la_neuron.engine.graphs import Part
from la_neuron.engine.model.attention import Segment
from la_neuron.engine.model.layers import Linear
from la_neuron.engine.profiles import Profile

PACKED_FOR_ROWS = 512  # a hint; any number works
ROTATED_CHANNELS = 64
ATTENDING_ROWS = 64  # in a block of a prefill, which skips the keys that none of them sees
CACHED_ELEMENTS = 2**19  # worked on at a time: few enough to stay in the processor's cache


def has_onednn() -> bool:
    return torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")


def can_pack(dtype: str) -> bool:
    return has_onednn() and (dtype == "float32" or torch.ops.mkldnn._is_mkldnn_bf16_supported())


def has_bfloat16() -> bool:
    """Its instructions, that is. Without them oneDNN emulates it, more slowly than float32."""
    return can_pack("bfloat16") and torch.cpu._is_avx512_bf16_supported()


def fastest_dtype(config: ModelConfig) -> str:
    return "bfloat16" if is_large(config) and has_bfloat16() else "float32"


def _product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


class PackedLinear(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self._packed, self._bias = torch.ops.mkldnn._reorder_linear_weight(weight, PACKED_FOR_ROWS), bias

    def forward(self, x: Tensor) -> Tensor:
        return _product(x, self._packed, self._bias)


class PackedInt8Linear(nn.Module):
    """Multiplies int8 by int8, with a scale for each output and for each row of the input.

    A trained decoder has a few channels that are far larger than the rest, and would leave those no precision. So
    both sides are first turned by a Hadamard matrix, which spreads each channel over 64 and cancels in the product.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        super().__init__()
        self._channels = math.gcd(weight.shape[1], ROTATED_CHANNELS)
        self._rotation, self._bias, self._dtype = _hadamard(self._channels, dtype), bias, dtype
        integers, scale = torch.empty(weight.shape, dtype=torch.int8), torch.empty(len(weight), 1)
        step = max(1, CACHED_ELEMENTS // weight.shape[1])
        for rows in (slice(start, start + step) for start in range(0, len(weight), step)):
            integers[rows], scale[rows] = quantized(self._rotated(weight[rows].to(dtype)).float())
        self._packed, self._scale = _pack_int8(integers), scale.flatten() / self._channels

    def _rotated(self, x: Tensor) -> Tensor:
        return self._rotation(x.reshape(-1, self._channels)).reshape(x.shape)

    def forward(self, x: Tensor) -> Tensor:
        given, x, limit = x.dtype, self._rotated(x.to(self._dtype)), _activation_limit()
        scale = (x.abs().amax(dim=1, keepdim=True) / (limit - 1)).clamp(min=1e-20)  # less 1, to leave room for rounding
        shifted = x.mul_(1 / scale).round_().add_(limit + 1).to(torch.uint8)
        y = _int8_product(shifted, limit + 1, self._packed, self._scale, x.dtype).mul_(scale)
        return (y if self._bias is None else y.add_(self._bias)).to(given)


@cache
def _hadamard(channels: int, dtype: torch.dtype) -> PackedLinear:
    matrix = torch.ones(1, 1)
    while len(matrix) < channels:
        matrix = torch.kron(matrix, torch.tensor([[1.0, 1.0], [1.0, -1.0]]))
    return PackedLinear(matrix.to(dtype), None)


def _pack_int8(weight: Tensor) -> Tensor:
    return torch.ops.onednn.qlinear_prepack(weight, [PACKED_FOR_ROWS, weight.shape[1]])


def _int8_product(x: Tensor, zero: int, packed: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    no_zero = torch.zeros(1, dtype=torch.int64)
    return torch.ops.onednn.qlinear_pointwise(x, 1.0, zero, packed, scale, no_zero, None, 1.0, 0, dtype, "none", [], "")


@cache
def _activation_limit() -> int:
    """Without VNNI, pairs of products are summed in 16 bits, which hold them only if activations give up a bit."""
    x, weight = torch.full((16, 64), 255, dtype=torch.uint8), torch.full((16, 64), INT8_LIMIT, dtype=torch.int8)
    is_exact = _int8_product(x, 0, _pack_int8(weight), torch.ones(16), torch.float32)[0, 0] == 64 * 255 * INT8_LIMIT
    return INT8_LIMIT if is_exact else INT8_LIMIT // 2


class CpuLayers(FusedLayers):
    def __init__(self, dtype: torch.dtype, quantize: str | None) -> None:
        super().__init__(dtype)
        self._attention_dtype = torch.float64 if quantize or dtype == torch.bfloat16 else torch.float32

    def attend_in_image(self, queries: Tensor, keys: Tensor, values: Tensor, is_patch: Tensor) -> Tensor:
        keys, values = (each[:, : int(is_patch.sum())].contiguous() for each in (keys, values))
        if self.dtype == torch.float32:
            return F.scaled_dot_product_attention(queries[None], keys[None], values[None], scale=1)[0]
        # In bfloat16, PyTorch's fused kernel is half as fast as oneDNN's products on blocks that stay in the cache.
        step, read = max(1, 2 * CACHED_ELEMENTS // keys.shape[1]), torch.empty_like(queries)
        for head in range(len(queries)):
            for rows in (slice(start, start + step) for start in range(0, queries.shape[1], step)):
                torch.mm(torch.softmax(queries[head, rows] @ keys[head].T, dim=-1), values[head], out=read[head, rows])
        return read

    def attend_in_text(self, queries: Tensor, *segments: Segment) -> Tensor:
        """A row's keys lie differently from one pass to another. In float64, that cannot flip a later rounding."""
        rows, dtype = segments[0].keys.shape[1], self._attention_dtype
        queries = queries.unflatten(1, (-1, rows))  # [batch · key heads, query heads a key head, rows, d]
        # The pass's own rows go last, so that a block of a prefill can stop at the last one that it sees.
        all_keys, all_values, masks = zip(*segments[::-1], strict=True)
        shape = (*queries.shape[:2], -1, -1)
        keys, values = (torch.cat(each, 1).to(dtype)[:, None].expand(shape) for each in (all_keys, all_values))
        mask = torch.cat([each[:, None, :rows].expand(-1, -1, rows, -1) for each in masks], dim=-1)
        read = torch.empty_like(queries)
        for block in (slice(start, start + ATTENDING_ROWS) for start in range(0, rows, ATTENDING_ROWS)):
            seen = slice(max(mask[:, 0, block].any((0, 1)).nonzero().flatten().tolist(), default=0) + 1)
            read[:, :, block] = F.scaled_dot_product_attention(
                queries[:, :, block].to(dtype), keys[:, :, seen], values[:, :, seen], mask[:, :, block, seen], scale=1
            )
        return read.flatten(1, 2)


class CpuBackend(EagerBackend):
    takes_any_image = True

    def __init__(self, source: ModelSource, dtype: str | None, limits: Profile, quantize: str | None = None) -> None:
        dtype = dtype or fastest_dtype(source.config)
        self._packs = can_pack(dtype)
        if quantize and not has_onednn():
            raise DeviceError("on a CPU, int8 needs an x86-64 processor with AVX2. Leave out quantize")
        self.quantize = quantize
        super().__init__(source, dtype, limits)
        self.name = f"eager (cpu, {dtype}{', int8' * bool(quantize)}{', oneDNN' * (self._packs or bool(quantize))})"

    def _load(self) -> dict[Part, nn.Module]:
        return load_parts(self.source, self.plan.cache, CpuLayers(self._dtype, self.quantize), self._filled)

    def _filled(self, name: str, layer: nn.Module, stored: dict[str, Tensor]) -> nn.Module:
        bias = stored["bias"].to(self._dtype, copy=True) if "bias" in stored else None
        if isinstance(layer, Linear) and self.quantize and name.startswith(("text.", "vision.blocks.")):
            return PackedInt8Linear(stored["weight"], bias, self._dtype if self._packs else torch.float32)
        if isinstance(layer, Linear) and self._packs:
            if self._keeps_narrow:
                layer.product = _product
            elif name.startswith("text.") or stored["weight"].dtype != self._dtype:  # an image's many rows gain little
                return PackedLinear(stored["weight"].to(self._dtype), bias)
        return super()._filled(name, layer, stored)
