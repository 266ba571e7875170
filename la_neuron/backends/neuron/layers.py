"""The model's modules, built from neuronx-distributed's parallel layers."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from la_neuron.backends.neuron.sdk import import_nxd
from la_neuron.compiler.manifest import Build
from la_neuron.model.layers import Layers
from la_neuron.model.parts import build_part
from la_neuron.shapes import Part


class ParallelLayers(Layers):
    """Only rank 0 is traced, and every rank runs that graph. The arguments here keep rank 0 from being baked in."""

    def __init__(self, dtype: torch.dtype, degree: int) -> None:
        super().__init__(dtype)
        self.degree = degree
        self._nxd = import_nxd("parallel_layers.layers")

    def column(self, inputs: int, outputs: int, bias: bool, stacked: int = 1) -> nn.Module:
        return self._nxd.ColumnParallelLinear(
            inputs, outputs, bias=bias, gather_output=False, dtype=self.dtype, stride=stacked
        )

    def row(self, inputs: int, outputs: int, bias: bool) -> nn.Module:
        return self._nxd.RowParallelLinear(  # by default it would sum across ranks in float32, sending twice as much
            inputs, outputs, bias=bias, input_is_parallel=True, dtype=self.dtype, reduce_dtype=self.dtype
        )

    def whole(self, inputs: int, outputs: int, bias: bool) -> nn.Module:
        return self._nxd.ColumnParallelLinear(inputs, outputs, bias=bias, gather_output=True, dtype=self.dtype)

    def embedding(self, tokens: int, width: int) -> nn.Module:
        return self._nxd.ParallelEmbedding(tokens, width, dtype=self.dtype, shard_across_embedding=True)


@contextmanager
def parallel_state(build: Build) -> Iterator[None]:
    """Layers and builders must be made inside it: outside, they silently settle on one rank."""
    degree = build.tensor_parallel
    with import_nxd().NxDParallelState(world_size=degree, tensor_model_parallel_size=degree):
        yield


def parallel_part(part: Part, build: Build) -> nn.Module:
    layers = ParallelLayers(getattr(torch, build.dtype), build.tensor_parallel)
    module = build_part(part, build.model, build.plan.cache, layers, build.logit_summary)
    if build.quantize and part == "text":
        config = import_nxd("quantization.quantization_config").get_default_per_channel_custom_qconfig_dict()
        module = import_nxd("quantization.quantize").convert(module, q_config=config, inplace=True).eval()
        for layer in module.modules():
            if getattr(layer, "scale", None) is not None:  # unlike the plain layers, these take only 3-D inputs
                layer.register_forward_pre_hook(lambda _, inputs: inputs[0][None])
                layer.register_forward_hook(lambda _, inputs, output: output[0])
    return module


def empty_parallel_part(part: Part, build: Build) -> nn.Module:
    """Its parameters have one rank's shapes, and take no memory."""
    # The SDK's own variant, as accelerate's turns gradients on, which int8 parameters cannot have.
    with import_nxd("utils.model_utils").init_on_device(torch.device("meta"), force_custom_init_on_device=True):
        return parallel_part(part, build)
