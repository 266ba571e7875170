"""Every call into CUDA's runtime: memory, streams, events and graph capture."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from la_neuron.core.errors import PassError
from la_neuron.engine.backends.base import on_device

_capturing = threading.Lock()  # a process may have one capture under way, and must not wait for the card meanwhile


def free_bytes(device: str) -> int:
    """What this process may still take, which is less than the card has free if it has a share of the card."""
    with _capturing, torch.cuda.device(device):  # asking for the share makes that card the current one
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(device)
        share = torch.cuda.get_per_process_memory_fraction(torch.device(device).index)
        return min(free, int(share * total) - torch.cuda.memory_reserved(device))


def take_share(device: str, share: float) -> None:
    with torch.cuda.device(device):
        torch.cuda.set_per_process_memory_fraction(share, torch.device(device).index)


class Card:
    def __init__(self, device: str) -> None:
        self.device = torch.device(device)
        self.name = torch.cuda.get_device_name(self.device)
        # A fetch must not wait behind the next pass, and other threads wait for the passes' events during a capture.
        self._passes, self._fetches, self._captures = (torch.cuda.Stream(self.device) for _ in range(3))
        self._pool = torch.cuda.graph_pool_handle()

    @contextmanager
    def queueing(self) -> Iterator[None]:
        """Work on tensors in this block joins the queue of passes."""
        with on_device(), torch.no_grad(), torch.cuda.device(self.device), torch.cuda.stream(self._passes):
            try:
                yield
            except torch.OutOfMemoryError:
                raise PassError(
                    f"{self.device} ran out of memory. Stop other programs that use it, or lower max_patches or slots"
                ) from None

    def settle(self) -> None:
        """Waits for all work, and gives back the memory that no tensor holds."""
        with on_device(), _capturing:
            torch.cuda.synchronize(self.device)
            torch.cuda.empty_cache()

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """`work` runs once here, which compiles its kernels, so it must do the same however often it runs.

        All graphs share one pool of memory, so it must leave its results in tensors that were made before.
        """
        work()
        graph = torch.cuda.CUDAGraph()
        with _capturing, torch.cuda.graph(graph, self._pool, self._captures, capture_error_mode="thread_local"):
            work()
        return graph.replay

    def pinned(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Host memory that is copied without waiting. PyTorch reuses it only once such copies have ended."""
        with on_device(), torch.cuda.device(self.device):
            return torch.empty(shape, dtype=dtype, pin_memory=True)

    def mark(self) -> torch.cuda.Event:
        event = torch.cuda.Event(enable_timing=True, blocking=True)
        event.record(self._passes)
        return event

    def seconds_between(self, start: torch.cuda.Event, end: torch.cuda.Event) -> float:
        """Waits for the later mark."""
        with on_device(), torch.cuda.device(self.device):
            end.synchronize()
            return start.elapsed_time(end) / 1000

    def fetch(self, tensor: Tensor) -> np.ndarray:
        """One that a pass which has ended made, as float32."""
        with on_device(), torch.cuda.device(self.device), torch.cuda.stream(self._fetches):
            return tensor.cpu().float().numpy()
