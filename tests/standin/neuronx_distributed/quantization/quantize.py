import copy

import torch
from torch import nn

from neuronx_distributed.parallel_layers.layers import ColumnParallelLinear, RowParallelLinear


def convert(module, q_config=None, inplace=False, modules_to_not_convert=None):
    assert q_config == {"quantization_type": "per_channel_symmetric"}, "the stand-in knows no other scheme"
    module = module if inplace else copy.deepcopy(module)
    for name, layer in module.named_modules():
        skipped = any(part in name for part in modules_to_not_convert or ())
        if isinstance(layer, ColumnParallelLinear | RowParallelLinear) and not skipped:
            del layer.scale
            layer.weight = nn.Parameter(torch.zeros_like(layer.weight, dtype=torch.int8), requires_grad=False)
            layer.scale = nn.Parameter(torch.ones(len(layer.weight), 1), requires_grad=False)
    return module
