"""A card on the CPU, which freezes what a CUDA graph would: every tensor's address, and every choice made in Python."""

import time
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves

from la_neuron import NeuronDetector
from la_neuron.engine.backends.base import on_device
from la_neuron.engine.backends.cuda import images, kernels
from la_neuron.engine.backends.cuda.backend import CudaBackend
from la_neuron.engine.checkpoint.source import Checkpoint
from la_neuron.engine.profiles import Profile
from tests.engine.cuda import plain_kernels
from tests.support.recorded import TINY

aten = torch.ops.aten
# Each of these waits for the card, or reads the host's memory, which a capture refuses.
NOT_CAPTURED = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal, aten.lift_fresh}


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []  # each with the tensors that it made, which stand for the graph's pool

    def __torch_dispatch__(self, operation, _, arguments=(), keywords=None):
        assert operation.overloadpacket not in NOT_CAPTURED, f"{operation} cannot be captured"
        if operation.overloadpacket is aten.index:
            assert all(each is None or each.dtype != torch.bool for each in arguments[1]), "a mask's count is unknown"
        call = partial(operation, *arguments, **(keywords or {}))
        if operation.is_view:
            return call()
        return self.record(call, makes_tensors=not operation._schema.is_mutable)

    def record(self, call, makes_tensors=True):
        made = call()
        self.calls.append((call, tree_leaves(made) if makes_tensors else []))
        return made

    def replay(self):
        for call, made in self.calls:
            for fixed, new in zip(made, tree_leaves(call()), strict=False):
                fixed.copy_(new)
        for fixed in (fixed for _, made in self.calls for fixed in made):  # the next graph takes the pool over
            poison(fixed)


def poison(tensor):
    tensor.fill_(torch.nan if tensor.is_floating_point() else 113)


def as_kernel(function):
    """One launch, whatever it does inside."""

    def launch(*arguments):
        assert all(each.is_contiguous() for each in arguments if isinstance(each, torch.Tensor))
        recording = _get_current_dispatch_mode()
        with _disable_current_modes():
            return recording.record(partial(function, *arguments)) if recording else function(*arguments)

    return launch


class SimulatedCard:
    name = "simulated"

    def __init__(self, device="cpu"):
        self.device = torch.device("cpu")
        self.captures = 0

    @contextmanager
    def queueing(self):
        with on_device(), torch.no_grad():
            yield

    def settle(self):
        pass

    def capture(self, work):
        self.captures += 1
        with Recording() as recording:
            work()
        return recording.replay

    def pinned(self, shape, dtype):
        return torch.full(shape, 113, dtype=dtype)

    def mark(self):
        return time.monotonic()

    def seconds_between(self, start, end):
        return end - start

    def fetch(self, tensor):
        return tensor.float().numpy().copy()


@contextmanager
def simulated_kernels():
    attend_in_images, flash = images.attend_in_images, as_kernel(plain_kernels.flash_attention)
    with pytest.MonkeyPatch.context() as patch:
        for name in ("rotate", "attend", "gate", "int8_product"):
            patch.setattr(kernels, name, as_kernel(getattr(plain_kernels, name)))
        patch.setattr(
            images,
            "attend_in_images",
            lambda q, *rest: (attend_in_images if q.dtype == torch.float32 else flash)(q, *rest),
        )
        yield


class PoisonedBackend(CudaBackend):
    """Before each pass, it spoils all that the passes before it left in the graphs' own buffers."""

    def _send_images(self, staged):
        for each in (self._images.buffer, self._encoded, self._is_finite):
            poison(each)
        super()._send_images(staged)

    def _send_entries(self, staged, entries):
        for each in (self._table, self._features, self._hidden, self._logits, self._summary, self._encoded):
            poison(each)
        for slot, step, *_ in entries:
            poison(self._cache[:, slot, :, step.start :])
        super()._send_entries(staged, entries)


def on_a_card(checkpoint=TINY, dtype="float32", quantize=None, options=None, **profile):
    """Use it within `simulated_kernels`."""
    sizes = {"patches": [1024], "context_rows": [512], "cache_length": [512], "window_rows": [256], "slots": 32}
    limits = Profile(**sizes | {"answer_tokens": 128} | profile)
    return NeuronDetector(
        PoisonedBackend(Checkpoint(checkpoint), SimulatedCard(), dtype, limits, quantize), **(options or {})
    )
