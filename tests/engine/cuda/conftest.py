from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from la_neuron.engine.backends import placement
from la_neuron.engine.backends.cuda.memory import GIB


@pytest.fixture(scope="module")
def kernels():
    pytest.importorskip("triton")
    from tests.engine.cuda.simulated import simulated_kernels

    with simulated_kernels():
        yield


@pytest.fixture
def cards(kernels, monkeypatch):
    """A machine with simulated cards. Set `free` to the GiB of each, and `capability` to their generation."""
    from tests.engine.cuda.simulated import SimulatedCard

    machine = SimpleNamespace(free=[24], capability=(8, 9), shares={})

    def index(device):
        return int(str(device).partition(":")[2] or 0)

    def usable_device(name):
        if index(name) >= len(machine.free):
            raise placement.DeviceError(f"PyTorch cannot use the device {name!r}")
        return f"cuda:{index(name)}"

    calls = {
        "is_available": lambda: bool(machine.free),
        "device_count": lambda: len(machine.free),
        "get_device_name": lambda _: "simulated card",
        "get_device_capability": lambda _: machine.capability,
        "mem_get_info": lambda device: (int(machine.free[index(device)] * GIB), 80 * GIB),
        "device": lambda _: nullcontext(),
        "memory_reserved": lambda _: 0,
        "get_per_process_memory_fraction": lambda number: machine.shares.get(number, 1.0),
        "set_per_process_memory_fraction": lambda share, number: machine.shares.update({number: share}),
    }
    for name, call in calls.items():
        monkeypatch.setattr(torch.cuda, name, call)
    monkeypatch.setattr(placement, "_try_triton", lambda _: None)
    monkeypatch.setattr("la_neuron.engine.backends.placement.Card", SimulatedCard)
    for module in ("engine.backends.placement", "cli.tools.doctor_gpu"):
        monkeypatch.setattr(f"la_neuron.{module}.usable_device", usable_device)
    monkeypatch.setattr("la_neuron.cli.commands.doctor.has_nvidia_driver", lambda: True)
    for module in ("serving.replicas", "cli.commands.bench"):
        monkeypatch.setattr(f"la_neuron.{module}.has_nvidia_driver", lambda: True)
        monkeypatch.setattr(f"la_neuron.{module}.in_own_process", lambda work, *given: work(*given))
    # The largest graphs would take a CPU minutes.
    monkeypatch.setattr("la_neuron.engine.backends.cuda.backend.CudaBackend._capture_first", lambda _: None)
    monkeypatch.setattr("la_neuron.engine.backends.cuda.memory.MOST_SLOTS", 12)
    return machine
