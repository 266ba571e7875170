"""Writes each rank's share of the weights, so that loading only has to read them."""

import warnings
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from la_neuron.backends.neuron.layers import empty_parallel_part, parallel_state
from la_neuron.backends.neuron.sdk import import_nxd
from la_neuron.checkpoint.source import ModelSource
from la_neuron.checkpoint.tensors import tensor_shapes
from la_neuron.compiler.artifact import write_weights
from la_neuron.compiler.manifest import Build
from la_neuron.compiler.weights import graph_name, graph_tensor, rank_name, stored_form
from la_neuron.errors import CompileError
from la_neuron.progress import progress_bar
from la_neuron.shapes import PARTS, Part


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
    return weights


def _check(shard: dict[str, Tensor], module: nn.Module) -> None:
    """The SDK ignores missing keys and casts nothing, and the device would only say so after a long compile."""
    for name, wanted in module.named_parameters():
        found = shard.get(name)
        if found is None or (found.shape, found.dtype) != (wanted.shape, wanted.dtype):
            got = "nothing" if found is None else f"{found.dtype} {list(found.shape)}"
            raise CompileError(f"sharding gave {got} for {name}, which should be {wanted.dtype} {list(wanted.shape)}")
