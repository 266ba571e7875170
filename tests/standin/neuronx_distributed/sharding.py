import warnings
from pathlib import Path

import torch
from safetensors.torch import save_file

from neuronx_distributed.parallel_layers.layers import ParallelLayer
from neuronx_distributed.state import current


def shard_checkpoint(checkpoint, model, start_rank=None, end_rank=None, load_on_device=False, serialize_path=None):
    """Changes its argument, drops keys that the model lacks, ignores missing ones and casts nothing."""
    assert current.degree, "NxD parallel state has not been initialized"
    layers = {f"{path}.".lstrip("."): each for path, each in model.named_modules() if isinstance(each, ParallelLayer)}
    for prefix, layer in layers.items():
        _pad(checkpoint, prefix, layer)
    redundant = [key for key in checkpoint if key not in model.state_dict()]
    warnings.warn(f"Removing redundant keys from checkpoint: {redundant}", stacklevel=2)
    for key in redundant:
        del checkpoint[key]
    start_rank, end_rank = start_rank or 0, current.degree - 1 if end_rank is None else end_rank
    assert 0 <= start_rank <= end_rank < current.degree, "ranks out of range"
    shards = []
    for rank in range(start_rank, end_rank + 1):
        shard = dict(checkpoint)
        for prefix, layer in layers.items():
            _take_share(shard, prefix, layer, rank)
        if serialize_path is not None:
            Path(serialize_path).mkdir(parents=True, exist_ok=True)
            save_file(shard, Path(serialize_path) / f"tp{rank}_sharded_checkpoint.safetensors")
        shards.append(shard)
    return shards


def _pad(checkpoint, prefix, layer):
    for name, _ in layer.named_parameters() if layer.pad_size else ():
        if name in layer.split:
            tensor, axis = checkpoint[prefix + name], layer.split[name]
            if tensor.shape[axis] != layer.size:
                raise RuntimeError(f"State dict {prefix}{name} is of an unexpected size {tensor.shape[axis]}")
            checkpoint[prefix + name] = torch.cat(
                [tensor, torch.zeros_like(tensor.narrow(axis, 0, layer.pad_size))], axis
            )


def _take_share(shard, prefix, layer, rank):
    for name, parameter in layer.named_parameters():
        key, axis = prefix + name, layer.split.get(name)
        if key in shard and axis is not None:
            shard[key] = torch.cat(shard[key].tensor_split(layer.ranks * layer.stride, axis)[rank :: layer.ranks], axis)
        if key in shard and shard[key].shape != parameter.shape:
            raise RuntimeError(f"expected shape {parameter.shape} for {key} but found {shard[key].shape}")
