"""Tensor parallelism: the model built from neuronx-distributed's layers, and each rank's shard of the weights."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from la_neuron.core.errors import CompileError
from la_neuron.core.progress import progress_bar
from la_neuron.engine.artifact.manifest import Build
from la_neuron.engine.artifact.store import write_weights
from la_neuron.engine.artifact.weights import graph_name, graph_tensor, rank_name, stored_form
from la_neuron.engine.backends.neuron.sdk import import_nxd
from la_neuron.engine.checkpoint.source import ModelSource
from la_neuron.engine.checkpoint.tensors import tensor_shapes
from la_neuron.engine.graphs import PARTS, Part
from la_neuron.engine.model import build_part
from la_neuron.engine.model.layers import Layers, Ranks

RANK_WEIGHT = "ranks.own.rank"


class ParallelRanks(Ranks):
    """The compiler has no operation that tells a rank its index, so that is a weight, of which each has its own."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.count = count
        self.own = import_nxd("parallel_layers.layers").SPMDRank(count)

    def index(self) -> Tensor:
        return self.own.get_rank()

    def gather(self, share: Tensor) -> Tensor:
        return import_nxd("parallel_layers.mappings").gather_from_tensor_model_parallel_region(share)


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

    def ranks(self) -> Ranks:
        return ParallelRanks(self.degree)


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


def write_shards(source: ModelSource, build: Build, folder: Path, progress: bool) -> None:
    for part in PARTS:
        whole = _whole_weights(source, build, part, progress)
        with parallel_state(build), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Removing redundant keys")  # said even when there are none
            module = empty_parallel_part(part, build)
            for rank in range(build.tensor_parallel):  # one at a time, to spare the host's memory
                [shard] = import_nxd().shard_checkpoint(dict(whole), module, start_rank=rank, end_rank=rank)
                _check(shard, module)
                named = ((rank_name(f"{part}.{name}", rank), tensor) for name, tensor in shard.items())
                write_weights(folder, named, f"{part}-rank{rank}")


def _whole_weights(source: ModelSource, build: Build, part: Part, progress: bool) -> dict[str, Tensor]:
    names = dict.fromkeys(graph_name(name) for name in tensor_shapes(build.model) if name.startswith(f"{part}."))
    read = partial(graph_tensor, read=source.read, config=build.model, ranks=build.tensor_parallel)
    weights = {}
    for name, tensor in stored_form(read, progress_bar(names, f"Sharding the {part} weights", progress), build):
        keeps_type = tensor.dtype == torch.int8 or name.endswith(".scale")
        dtype = tensor.dtype if keeps_type else getattr(torch, build.dtype)
        weights[name.removeprefix(f"{part}.")] = tensor.to(dtype, copy=True)  # a tied head must not share storage
    if part == "text" and build.logit_summary:
        weights[RANK_WEIGHT] = torch.arange(build.tensor_parallel, dtype=torch.int32)
    return weights


def _check(shard: dict[str, Tensor], module: nn.Module) -> None:
    """The SDK ignores missing keys and casts nothing, and the device would only say so after a long compile."""
    for name, wanted in module.named_parameters():
        found = shard.get(name)
        if found is None or (found.shape, found.dtype) != (wanted.shape, wanted.dtype):
            got = "nothing" if found is None else f"{found.dtype} {list(found.shape)}"
            raise CompileError(
                f"sharding gave {got} for {name}, which should be {wanted.dtype} {list(wanted.shape)}. Check the "
                "Neuron SDK's versions with `la-neuron doctor`"
            )
