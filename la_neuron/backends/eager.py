"""The model's modules in plain PyTorch, on any torch device. Nothing is compiled, and nothing is padded."""

import math
import mmap

import psutil
import torch
from torch import Tensor, nn

from la_neuron.artifact.weights import graph_tensor
from la_neuron.backends.base import Inputs
from la_neuron.backends.tensors import Fetch, TensorBackend
from la_neuron.checkpoint.config import MAX_SEQUENCE, PATCHES_PER_TOKEN
from la_neuron.checkpoint.source import ModelSource
from la_neuron.checkpoint.tensors import parameter_count
from la_neuron.errors import DeviceError, PassError, SettingsError
from la_neuron.graphs import PARTS, Graph, Part, UnpaddedPlan
from la_neuron.model import build_empty_part
from la_neuron.model.attention import LayerCache
from la_neuron.model.layers import Layers
from la_neuron.profiles import MAX_PATCHES, Profile
from la_neuron.validation import validated

CPU_PATCHES = 4096  # the checkpoint's own limit would keep a laptop busy for many minutes a photo
CHUNK_ROWS = 512
WIDENED_SHARE_OF_MEMORY = 0.4


class EagerLayers(Layers):
    writes_in_place = True


def eager_profile(device: str, max_patches: int | None, slots: int | None) -> Profile:
    on_cpu = _usable_device(device).type == "cpu"
    if max_patches is None:
        max_patches = CPU_PATCHES if on_cpu else MAX_PATCHES
    limits = {
        "patches": [max_patches - max_patches % PATCHES_PER_TOKEN if isinstance(max_patches, int) else max_patches],
        "context_rows": [CHUNK_ROWS],
        "cache_length": [MAX_SEQUENCE],
        "slots": slots or (8 if on_cpu else 4),  # only the CPU leaves unused slots unpaid for
        "answer_tokens": 2048,
    }
    return validated(Profile, limits, SettingsError, "max_patches or slots")


class EagerBackend(TensorBackend):
    def __init__(self, source: ModelSource, device: str, dtype: str | None, limits: Profile) -> None:
        self.device = _usable_device(device)
        self.survives_fork = self.device.type == "cpu"
        dtype = dtype or ("float32" if self.device.type == "cpu" else "bfloat16")
        self._dtype = getattr(torch, dtype)
        super().__init__(f"eager ({self.device}, {dtype})", source, UnpaddedPlan(limits), dtype)
        try:
            self.parts = {part: self._load(part) for part in PARTS}
            self.clear_cache()
        except torch.OutOfMemoryError:
            raise DeviceError(f"the model does not fit in the memory of {self.device}. Try slots=1") from None

    def _load(self, part: Part) -> nn.Module:
        config = self.source.config
        module = build_empty_part(part, config, self.plan.cache, EagerLayers(self._dtype))
        # Matrices that would crowd the host once widened stay as stored, and are widened piecewise when used.
        crowded = 4 * parameter_count(config) > WIDENED_SHARE_OF_MEMORY * psutil.virtual_memory().total
        keep_narrow = crowded and self.device.type == "cpu" and self._dtype == torch.float32
        weights = {}
        for name, _ in module.named_parameters():
            stored = graph_tensor(f"{part}.{name}", self.source.read, config)
            dtype = stored.dtype if keep_narrow and stored.ndim == 2 else self._dtype
            weights[name] = stored.to(self.device, dtype, copy=True)  # a copy, as the file may be deleted or replaced
        module.load_state_dict(weights, assign=True)
        return module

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
        raise DeviceError(f"PyTorch cannot use the device {name!r}: {reason}. 'cpu' works everywhere") from None
    return device
