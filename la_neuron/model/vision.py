"""MoonViT and the projector: patches in, one feature for every four patches out."""

import math

import torch
from torch import Tensor, nn

from la_neuron.checkpoint.config import PATCHES_PER_TOKEN, ModelConfig, VisionConfig
from la_neuron.model.attention import Segment, attend, rotate
from la_neuron.model.layers import Layers, parameter

NORM_EPSILON = 1e-5


class LayerNorm(nn.Module):
    def __init__(self, width: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight = parameter(width, dtype=dtype)
        self.bias = parameter(width, dtype=dtype)

    def forward(self, x: Tensor) -> Tensor:
        centred = x.float() - x.float().mean(-1, keepdim=True)
        normal = centred * torch.rsqrt((centred * centred).mean(-1, keepdim=True) + NORM_EPSILON)
        return (normal * self.weight.float() + self.bias.float()).to(x.dtype)


class VisionMlp(nn.Module):
    def __init__(self, config: VisionConfig, layers: Layers) -> None:
        super().__init__()
        self.fc0 = layers.column(config.hidden_size, config.intermediate_size, bias=True)
        self.fc1 = layers.row(config.intermediate_size, config.hidden_size, bias=True)

    def forward(self, x: Tensor) -> Tensor:
        # GELU's tanh form is written out, because torch-neuronx replaces F.gelu.
        y = self.fc0(x).float()
        y = 0.5 * y * (1 + torch.tanh(math.sqrt(2 / math.pi) * (y + 0.044715 * y * y * y)))
        return self.fc1(y.to(x.dtype))


class VisionBlock(nn.Module):
    def __init__(self, config: VisionConfig, layers: Layers) -> None:
        super().__init__()
        width = config.hidden_size
        self.heads = config.num_attention_heads // layers.degree
        self.norm0 = LayerNorm(width, layers.dtype)
        self.wqkv = layers.column(width, 3 * width, bias=True, stacked=3)
        self.wo = layers.row(width, width, bias=True)
        self.norm1 = LayerNorm(width, layers.dtype)
        self.mlp = VisionMlp(config, layers)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, visible: Tensor) -> Tensor:
        patches = len(x)
        qkv = self.wqkv(self.norm0(x)).reshape(patches, 3, self.heads, -1).permute(1, 2, 0, 3)
        queries, keys = rotate(qkv[0], cos, sin, qkv.shape[-1] ** -0.5), rotate(qkv[1], cos, sin)
        read = attend(queries, Segment(keys, qkv[2], visible))
        x = x + self.wo(read.transpose(0, 1).reshape(patches, -1))
        return x + self.mlp(self.norm1(x))


class VisionEncoder(nn.Module):
    """The grid's shape reaches it only through its inputs, so one graph serves every aspect ratio."""

    def __init__(self, config: ModelConfig, layers: Layers) -> None:
        super().__init__()
        vision, text_width = config.vision_config, config.text_config.hidden_size
        merged = PATCHES_PER_TOKEN * vision.hidden_size
        self.patch_projection = layers.whole(vision.patch_values, vision.hidden_size, bias=True)
        self.blocks = nn.ModuleList(VisionBlock(vision, layers) for _ in range(vision.num_hidden_layers))
        self.final_layernorm = LayerNorm(vision.hidden_size, layers.dtype)
        self.projector = nn.Sequential(
            LayerNorm(merged, layers.dtype),
            layers.column(merged, text_width, bias=True),
            nn.GELU(),
            layers.row(text_width, text_width, bias=True),
        )

    def forward(self, patches: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, is_patch: Tensor) -> tuple[Tensor]:
        """Rows are patches, ordered by 2×2 block so that merging is a reshape; `is_patch` is 0 for padding."""
        x = self.patch_projection(patches) + positions
        visible = (is_patch > 0).reshape(1, 1, -1)
        for block in self.blocks:
            x = block(x, cos, sin, visible)
        return (self.projector(self.final_layernorm(x).reshape(len(x) // PATCHES_PER_TOKEN, -1)),)
