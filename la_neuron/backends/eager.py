"""The model's modules in plain PyTorch, on any torch device. Nothing is compiled, and nothing is padded."""

import math
import mmap
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor, nn

from la_neuron.artifact.weights import graph_tensor
from la_neuron.backends.base import Inputs
from la_neuron.backends.tensors import Fetch, TensorBackend
from la_neuron.checkpoint.config import MAX_SEQUENCE, PATCHES_PER_TOKEN, ModelConfig
from la_neuron.checkpoint.source import ModelSource
from la_neuron.checkpoint.tensors import parameter_count
from la_neuron.errors import DeviceError, PassError, SettingsError
from la_neuron.graphs import PARTS, Graph, Part, UnpaddedPlan
from la_neuron.hardware import CPU_PASS_COST
from la_neuron.model import build_empty_part
from la_neuron.model.attention import LayerCache
from la_neuron.model.layers import Layers
from la_neuron.profiles import MAX_PATCHES, MAX_WINDOW_ROWS, Profile
from la_neuron.validation import validated

CPU_PATCHES = 4096  # the checkpoint's own limit would keep a laptop busy for many minutes a photo
CHUNK_ROWS = 512
LARGE_MODEL = 10**8  # parameters
LOADING_THREADS = 2


def is_large(config: ModelConfig) -> bool:
    return parameter_count(config) > LARGE_MODEL


def is_cpu(device: object) -> bool:
    """By its name alone: the device may be on another machine."""
    return str(device).partition(":")[0] == "cpu"


class EagerLayers(Layers):
    writes_in_place = True


def eager_profile(device: str, max_patches: int | None, slots: int | None) -> Profile:
    on_cpu = is_cpu(device)
    if max_patches is None:
        max_patches = CPU_PATCHES if on_cpu else MAX_PATCHES
    limits = {
        "patches": [max_patches - max_patches % PATCHES_PER_TOKEN if isinstance(max_patches, int) else max_patches],
        "context_rows": [CHUNK_ROWS],
        "window_rows": [MAX_WINDOW_ROWS],
        "cache_length": [MAX_SEQUENCE],
        "slots": slots or (8 if on_cpu else 4),  # only the CPU leaves unused slots unpaid for
        "answer_tokens": 2048,
    }
    return validated(Profile, limits, SettingsError, "max_patches or slots")


class EagerBackend(TensorBackend):
    def __init__(self, source: ModelSource, device: str, dtype: str | None, limits: Profile) -> None:
        self.device = _usable_device(device)
        self.survives_fork = self.device.type == "cpu"
        if self.device.type == "cpu":
            self.pass_cost = CPU_PASS_COST
        dtype = dtype or ("float32" if self.device.type == "cpu" else "bfloat16")
        self._dtype = getattr(torch, dtype)
        # On a CPU, a large model's matrices stay as stored, and are widened piecewise when used.
        self._keeps_narrow = is_large(source.config) and self.device.type == "cpu" and dtype == "float32"
        super().__init__(f"eager ({self.device}, {dtype})", source, UnpaddedPlan(limits), dtype)
        try:
            self.parts = self._load()
            self.clear_cache()
        except torch.OutOfMemoryError:
            raise DeviceError(f"the model does not fit in the memory of {self.device}. Try slots=1") from None

    def _layers(self) -> EagerLayers:
        return EagerLayers(self._dtype)

    def _load(self) -> dict[Part, nn.Module]:
        """On threads that then end, and take their OpenMP teams with them.

        A team left on the caller's thread would make the engine's own sleep between operations, and would hang a fork.
        """
        config = self.source.config
        parts = {part: build_empty_part(part, config, self.plan.cache, self._layers()) for part in PARTS}

        def fill(part: Part, name: str, layer: nn.Module) -> None:
            if keys := [key for key, _ in layer.named_parameters(recurse=False)]:
                stored = {key: graph_tensor(f"{part}.{name}.{key}", self.source.read, config) for key in keys}
                parts[part].set_submodule(name, self._filled(f"{part}.{name}", layer, stored))

        # From the head backwards: a matrix is held twice for a moment, so the largest should come first.
        layers = [(part, *each) for part in PARTS for each in parts[part].named_modules()][::-1]
        with ThreadPoolExecutor(LOADING_THREADS) as pool:
            tokenizer = pool.submit(lambda: self.source.tokenizer)  # its import is slow, so it overlaps with the rest
            list(pool.map(fill, *zip(*layers, strict=True)))
            tokenizer.result()
        return parts

    def _filled(self, name: str, layer: nn.Module, stored: dict[str, Tensor]) -> nn.Module:
        for key, given in stored.items():
            dtype = given.dtype if self._keeps_narrow and given.ndim == 2 else self._dtype
            # A large model's tensors stay mapped from their file if they can: copying them slows the start.
            tensor = given.to(self.device, dtype, copy=not is_large(self.source.config))
            setattr(layer, key, nn.Parameter(tensor, requires_grad=False))
        return layer

    def clear_cache(self) -> None:
        for cache in self._caches():
            cache.entries = self._zeros(cache.entries.shape)

    def _caches(self) -> list[LayerCache]:
        return [each for each in self.parts["text"].modules() if isinstance(each, LayerCache)]

    def _zeros(self, shape: torch.Size) -> Tensor:
        if self.device.type != "cpu":
            return torch.zeros(shape, dtype=self._dtype, device=self.device)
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
            with torch.no_grad():
                outputs = self.parts[graph.part](**{name: tensor.to(self.device) for name, tensor in tensors.items()})
            return lambda output: outputs[output].cpu()
        except torch.OutOfMemoryError:
            raise PassError(f"{self.device} ran out of memory in {graph.name}. Lower max_patches or slots") from None


def _usable_device(name: str) -> torch.device:
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).cpu()
    except (RuntimeError, AssertionError, ImportError, TypeError) as cause:
        reason = str(cause).partition("\n")[0][:200]
        raise DeviceError(
            f"PyTorch cannot use the device {name!r}: {reason}. Use the device 'cpu', which works everywhere"
        ) from None
    return device
