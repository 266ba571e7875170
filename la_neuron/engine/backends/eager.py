"""The model's modules in plain PyTorch, on any torch device. Nothing is compiled, and nothing is padded."""

import math
import mmap
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from la_neuron.core.errors import PassError
from la_neuron.engine.artifact.weights import graph_tensor, quantized
from la_neuron.engine.backends.input_builder import Inputs
from la_neuron.engine.backends.tensors import Fetch, TensorBackend
from la_neuron.engine.checkpoint.config import ModelConfig
from la_neuron.engine.checkpoint.source import ModelSource
from la_neuron.engine.checkpoint.tensors import is_quantized, parameter_count
from la_neuron.engine.graphs import MAX_SCORE_BYTES, PARTS, CacheShape, Graph, Part, UnpaddedPlan
from la_neuron.engine.hardware import CPU_PASS_COST
from la_neuron.engine.model import build_empty_part
from la_neuron.engine.model.attention import LayerCache, Segment
from la_neuron.engine.model.layers import NORM_EPSILON, Int8Linear, Layers
from la_neuron.engine.profiles import Profile

LARGE_MODEL = 10**8  # parameters
LOADING_THREADS = 2
QUANTIZED_BLOCK = 2**22  # weights at a time, so that a small card never holds a whole matrix in float32

# Takes a layer's name, the empty layer and its stored tensors, and returns the layer to use.
Fill = Callable[[str, nn.Module, dict[str, Tensor]], nn.Module]


def is_large(config: ModelConfig) -> bool:
    return parameter_count(config) > LARGE_MODEL


class EagerLayers(Layers):
    writes_in_place = True


class FusedLayers(EagerLayers):
    """PyTorch's own fused operations, which it has for every device."""

    int8_linear = Int8Linear

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return F.layer_norm(x, weight.shape, weight, bias, NORM_EPSILON)

    def gelu(self, x: Tensor) -> Tensor:
        return F.gelu(x, approximate="tanh")

    def attend_in_image(self, queries: Tensor, keys: Tensor, values: Tensor, is_patch: Tensor) -> Tensor:
        """An unpadded image needs no mask, and a dense one would keep SDPA from its fastest kernels."""
        return attend_in_blocks(queries, keys, values)

    def attend_in_text(self, queries: Tensor, *segments: Segment) -> Tensor:
        keys, values, masks = zip(*segments, strict=True)
        mask = torch.cat([each.expand(-1, queries.shape[1], -1) for each in masks], dim=-1)
        mask[..., 0] |= ~mask.any(dim=-1)  # a padded row sees no key, and on some devices would turn to NaN
        return attend_in_blocks(queries, torch.cat(keys, dim=1), torch.cat(values, dim=1), lambda rows: mask[:, rows])


def attend_in_blocks(
    queries: Tensor, keys: Tensor, values: Tensor, mask_of: Callable[[slice], Tensor] | None = None
) -> Tensor:
    """SDPA on [heads, rows, d], with scaled queries. Where it has no fused kernel, only a block's scores are held."""
    step = max(1, MAX_SCORE_BYTES // (4 * len(keys) * keys.shape[1]))
    blocks = [
        F.scaled_dot_product_attention(
            queries[None, :, rows], keys[None], values[None], mask_of(rows)[None] if mask_of else None, scale=1
        )[0]
        for rows in (slice(start, start + step) for start in range(0, queries.shape[1], step))
    ]
    return torch.cat(blocks, dim=1)


def load_parts(source: ModelSource, cache: CacheShape, layers: Layers, filled: Fill) -> dict[Part, nn.Module]:
    """All but the KV cache. It loads on threads that then end, and take their OpenMP teams with them.

    A team left on the caller's thread would make the engine's own sleep between operations, and would hang a fork.
    """
    config = source.config
    parts = {part: build_empty_part(part, config, cache, layers) for part in PARTS}

    def fill(part: Part, name: str, layer: nn.Module) -> None:
        if keys := [key for key, _ in layer.named_parameters(recurse=False)]:
            stored = {key: graph_tensor(f"{part}.{name}.{key}", source.read, config) for key in keys}
            parts[part].set_submodule(name, filled(f"{part}.{name}", layer, stored))

    # From the head backwards: a matrix is held twice for a moment, so the largest should come first.
    modules = [(part, *each) for part in PARTS for each in parts[part].named_modules()][::-1]
    with ThreadPoolExecutor(LOADING_THREADS) as pool:
        tokenizer = pool.submit(lambda: source.tokenizer)  # built beside the weights, as that takes a while
        list(pool.map(fill, *zip(*modules, strict=True)))
        tokenizer.result()
    return parts


def filled_on(
    device: torch.device,
    layers: FusedLayers,
    quantize: str | None,
    name: str,
    layer: nn.Module,
    stored: dict[str, Tensor],
) -> nn.Module:
    """A `Fill` for an accelerator. With `quantize`, the decoder's matrices are stored as int8."""
    tensors = {key: given.to(device, layers.dtype) for key, given in stored.items() if key != "weight"}
    if quantize and is_quantized(f"{name}.weight"):
        outputs, inputs = stored["weight"].shape
        with torch.device("meta"):
            layer = layers.int8_linear(inputs, outputs, "bias" in stored, layers.dtype)
        weight, scale = (torch.empty_like(each, device=device) for each in (layer.weight, layer.scale))
        step = max(1, QUANTIZED_BLOCK // inputs)
        for rows in (slice(start, start + step) for start in range(0, outputs, step)):
            weight.T[rows], scale[rows] = quantized(stored["weight"][rows].to(device))
        tensors |= {"weight": weight, "scale": scale}
    else:
        tensors["weight"] = stored["weight"].to(device, layers.dtype)
    for key, tensor in tensors.items():
        setattr(layer, key, nn.Parameter(tensor, requires_grad=False))
    return layer


class EagerBackend(TensorBackend):
    """On a CPU and with nothing fused, it is the reference that the other back ends are compared with."""

    device = torch.device("cpu")
    survives_fork = True
    pass_cost = CPU_PASS_COST

    def __init__(self, source: ModelSource, dtype: str, limits: Profile) -> None:
        self._dtype = getattr(torch, dtype)
        # On a CPU, a large model's matrices stay as stored, and are widened piecewise when used.
        self._keeps_narrow = is_large(source.config) and dtype == "float32"
        super().__init__(f"eager ({self.device}, {dtype})", source, UnpaddedPlan(limits), dtype)
        self.parts = self._load()
        self.clear_cache()

    def _load(self) -> dict[Part, nn.Module]:
        return load_parts(self.source, self.plan.cache, EagerLayers(self._dtype), self._filled)

    def _filled(self, name: str, layer: nn.Module, stored: dict[str, Tensor]) -> nn.Module:
        for key, given in stored.items():
            dtype = given.dtype if self._keeps_narrow and given.ndim == 2 else self._dtype
            # A large model's tensors stay mapped from their file if they can: copying them slows the start.
            tensor = given.to(dtype, copy=not is_large(self.source.config))
            setattr(layer, key, nn.Parameter(tensor, requires_grad=False))
        return layer

    def clear_cache(self) -> None:
        for cache in self._caches():
            cache.entries = self._zeros(cache.entries.shape)

    def read_cache(self, name: str) -> Tensor:
        return self.parts["text"].get_buffer(name).cpu()[None]

    def write_cache(self, name: str, entries: Tensor) -> None:
        self.parts["text"].get_buffer(name).copy_(entries)

    def _caches(self) -> list[LayerCache]:
        return [each for each in self.parts["text"].modules() if isinstance(each, LayerCache)]

    def _zeros(self, shape: torch.Size) -> Tensor:
        # A fresh mapping is zero already, and takes memory only where it is written.
        pages = mmap.mmap(-1, math.prod(shape) * self._dtype.itemsize, access=mmap.ACCESS_COPY)
        return torch.frombuffer(pages, dtype=self._dtype).reshape(shape)

    def _copy(self, graph: Graph, inputs: Inputs) -> None:
        """Only the prefix, as the rest of a slot takes no memory until it is written."""
        for cache in self._caches():
            prefixes = cache.entries[:, :, : graph.length]
            prefixes[inputs["slot"].item()] = prefixes[inputs["source"].item()]

    def _start(self, graph: Graph, tensors: dict[str, Tensor]) -> Fetch:
        try:
            with torch.inference_mode():
                outputs = self.parts[graph.part](**{name: tensor.to(self.device) for name, tensor in tensors.items()})
            return lambda output: outputs[output].cpu()
        except torch.OutOfMemoryError:
            raise PassError(f"{self.device} ran out of memory in {graph.name}. Lower max_patches or slots") from None


class PlainBackend(EagerBackend):
    """For any other torch device, and for an NVIDIA card that the CUDA back end cannot use."""

    survives_fork = False
    pass_cost = TensorBackend.pass_cost
    passes_in_flight = 2

    def __init__(self, source: ModelSource, device: str, dtype: str, limits: Profile, quantize: str | None) -> None:
        self.device, self.quantize = torch.device(device), quantize
        super().__init__(source, dtype, limits)
        self.name = f"eager ({self.device}, {dtype}{', int8' * bool(quantize)})"

    def _load(self) -> dict[Part, nn.Module]:
        layers = FusedLayers(self._dtype)
        return load_parts(self.source, self.plan.cache, layers, partial(filled_on, self.device, layers, self.quantize))

    def release(self) -> None:
        self.parts.clear()

    def _zeros(self, shape: torch.Size) -> Tensor:
        return torch.zeros(shape, dtype=self._dtype, device=self.device)
