import os
from types import SimpleNamespace

current = SimpleNamespace(degree=None, clipped=False)


class NxDParallelState:
    def __init__(
        self,
        world_size=1,
        rank=0,
        tensor_model_parallel_size=1,
        pipeline_model_parallel_size=1,
        context_parallel_size=1,
        expert_model_parallel_size=1,
        lnc_size=None,
    ):
        if lnc_size is None and "NEURON_PLATFORM_TARGET_OVERRIDE" not in os.environ:
            raise RuntimeError("Unsupported platform: no device, and no NEURON_PLATFORM_TARGET_OVERRIDE")
        self.world_size, self.degree = world_size, tensor_model_parallel_size

    def __enter__(self):
        if self.world_size % self.degree:
            raise RuntimeError(f"world_size {self.world_size} is not divisible by {self.degree}")
        current.degree = 1 if current.clipped else self.degree
        return self

    def __exit__(self, *_):
        current.degree = None


def degree_for_layer():
    """A layer made outside the context starts a one-rank group, to which every later context is clipped."""
    current.clipped |= current.degree is None
    return current.degree or 1
