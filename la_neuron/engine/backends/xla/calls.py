"""Every call into torch-xla. Most are private to it, which is why its version is pinned."""

import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec

import torch
from torch import Tensor

from la_neuron.core.errors import CompileError, require

# XLA hands some of the decoder's products to XNNPACK, which runs them at a third of Eigen's rate.
CPU_FLAGS = "--xla_cpu_use_xnnpack=false"

os.environ.setdefault("PJRT_DEVICE", "CPU")
os.environ["XLA_DISABLE_FUNCTIONALIZATION"] = "1"  # as on Neuron, so that both trace the same operations
if find_spec("torch_neuronx") is None:  # Neuron's compiler would inherit these, and may not know them
    os.environ["XLA_FLAGS"] = f"{CPU_FLAGS} {os.environ.get('XLA_FLAGS', '').replace(CPU_FLAGS, '')}".strip()

torch_xla = require("torch_xla", "xla", "Compiling, and running a compiled artifact,")
builder = require("torch_xla.core.xla_builder", "xla", "Compiling")
metrics = require("torch_xla.debug.metrics", "xla", "Compiling")
native = torch_xla._XLAC

_lock = threading.RLock()  # torch-xla's record of lazy operations is shared by the whole process

TensorSpec = tuple[Sequence[int], torch.dtype]


@dataclass(frozen=True)
class Traced:
    hlo: bytes
    parameters: list[str]  # in the order that the graph takes them


@contextmanager
def _numbers_as_constants() -> Iterator[None]:
    """Otherwise each Python number is one more parameter. The setting is process-wide, and AWS's tracer shares it."""
    before = native._get_xla_all_numbers_special_scalars()
    native._set_xla_all_numbers_special_scalars(True)
    try:
        yield
    finally:
        native._set_xla_all_numbers_special_scalars(before)


def trace(function: Callable[[dict[str, Tensor]], Sequence[Tensor]], specs: Mapping[str, TensorSpec]) -> Traced:
    """Traces on placeholders, so no weight is needed."""
    with _lock, torch.no_grad(), _numbers_as_constants():
        tensors = {
            name: builder.create_placeholder_tensor(tuple(shape), dtype) for name, (shape, dtype) in specs.items()
        }
        before = _fallback_counts()
        outputs = function(dict(tensors))
        fallbacks = [name for name, count in _fallback_counts().items() if count != before.get(name)]
        if fallbacks:
            raise CompileError(f"torch-xla ran {', '.join(fallbacks)} on the host instead of tracing it")
        context = native.lowering.LoweringContext()
        context.build(list(outputs))
        order = {name: context.tensor_parameter_id(tensor) for name, tensor in tensors.items()}
        return Traced(context.hlo(), sorted((name for name in order if order[name] >= 0), key=order.__getitem__))


def _fallback_counts() -> dict[str, int]:
    return {name: metrics.counter_value(name) for name in metrics.counter_names() if name.startswith("aten::")}


def hlo_text(hlo: bytes) -> str:
    return native._xla_computation_text(builder.computation_from_module_proto("graph", hlo))


def to_device(tensor: Tensor) -> Tensor:
    with _lock:
        return tensor.to(torch_xla.device())


def compile_count() -> int:
    data = metrics.metric_data("CompileTime")
    return data[0] if data else 0


def buffer_address(tensor: Tensor) -> int:
    return native._unsafe_buffer_pointer(tensor)


class Executable:
    """A stored graph, compiled for this processor without being run.

    The graph returns its results and then the new value of each tensor named in `state`, which reuses the old one's
    memory. Native code cannot be stored: torch-xla's persistent cache fails to read the CPU's back.
    """

    def __init__(self, name: str, traced: Traced, examples: Mapping[str, Tensor], state: Sequence[str]) -> None:
        with _lock:
            for key in state:
                native._set_buffer_donation(examples[key], True)
            computation = builder.computation_from_module_proto(name, traced.hlo)
            arguments = [examples[key] for key in traced.parameters]
            outputs = native._xla_user_computation(f"xla::{name}", arguments, computation)
            names = {native._xla_get_tensor_id(examples[key]): key for key in traced.parameters}
            self._parameters = [names[id_] for id_ in native._get_tensors_xla_device_data_node(outputs)[0]]
            # XLA pairs donated buffers with outputs of their size in order. In any other order it copies them.
            self._state = [key for key in self._parameters if key in state]
            self._results = len(outputs) - len(state)
            updated = dict(zip(state, outputs[self._results :], strict=True))
            outputs = [*outputs[: self._results], *(updated[key] for key in self._state)]
            native._xla_set_enable_alias_with_buffer_donor_config(True)
            try:
                self._key = native._get_graph_hash(outputs)
                native._xla_warm_up_cache(outputs, [])
            finally:
                native._xla_set_enable_alias_with_buffer_donor_config(False)

    def run(self, held: dict[str, Tensor], inputs: Mapping[str, Tensor]) -> list[Tensor]:
        """`held` has the weights and the state, which is replaced there. The results stay on the device."""
        with _lock:
            arguments = [inputs[key] if key in inputs else held[key] for key in self._parameters]
            outputs = native._run_cached_graph(self._key, arguments)
            held.update(zip(self._state, outputs[self._results :], strict=True))
            return outputs[: self._results]
