"""MoonViT and the projector: patches in, one feature for every four patches out."""

from collections.abc import Callable

from torch import Tensor, nn

from la_neuron.core.images.sizing import PATCHES_PER_TOKEN
from la_neuron.engine.checkpoint.config import ModelConfig, VisionConfig
from la_neuron.engine.model.attention import rotate
from la_neuron.engine.model.layers import Layers, parameter

# From a block's fused projection, [patches, 3 · width], to what its queries read, [patches, width].
Attention = Callable[["VisionBlock", Tensor], Tensor]


class LayerNorm(nn.Module):
    def __init__(self, width: int, layers: Layers) -> None:
        super().__init__()
        self.normalize = layers.layer_norm
        self.weight = parameter(width, dtype=layers.dtype)
        self.bias = parameter(width, dtype=layers.dtype)

    def forward(self, x: Tensor) -> Tensor:
        return self.normalize(x, self.weight, self.bias)


class VisionMlp(nn.Module):
    def __init__(self, config: VisionConfig, layers: Layers) -> None:
        super().__init__()
        self.fc0 = layers.column(config.hidden_size, config.intermediate_size, bias=True)
        self.gelu = layers.gelu
        self.fc1 = layers.row(config.intermediate_size, config.hidden_size, bias=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc1(self.gelu(self.fc0(x)))


class VisionBlock(nn.Module):
    def __init__(self, config: VisionConfig, layers: Layers) -> None:
        super().__init__()
        width = config.hidden_size
        self.heads = config.num_attention_heads // layers.degree
        self.norm0 = LayerNorm(width, layers)
        self.wqkv = layers.column(width, 3 * width, bias=True, stacked=3)
        self.attend = layers.attend_in_image
        self.wo = layers.row(width, width, bias=True)
        self.norm1 = LayerNorm(width, layers)
        self.mlp = VisionMlp(config, layers)

    def forward(self, x: Tensor, attention: Attention) -> Tensor:
        x = x + self.wo(attention(self, self.wqkv(self.norm0(x))))
        return x + self.mlp(self.norm1(x))


class VisionEncoder(nn.Module):
    """The grid's shape reaches it only through its inputs, so one graph serves every aspect ratio."""

    def __init__(self, config: ModelConfig, layers: Layers) -> None:
        super().__init__()
        vision, text_width = config.vision_config, config.text_config.hidden_size
        merged = PATCHES_PER_TOKEN * vision.hidden_size
        self.patch_projection = layers.whole(vision.patch_values, vision.hidden_size, bias=True)
        self.blocks = nn.ModuleList(VisionBlock(vision, layers) for _ in range(vision.num_hidden_layers))
        self.final_layernorm = LayerNorm(vision.hidden_size, layers)
        self.projector = nn.Sequential(
            LayerNorm(merged, layers),
            layers.column(merged, text_width, bias=True),
            nn.GELU(),
            layers.row(text_width, text_width, bias=True),
        )

    def features(self, patches: Tensor, positions: Tensor, attention: Attention) -> Tensor:
        """Rows are patches, ordered by 2×2 block so that merging is a reshape."""
        x = self.patch_projection(patches) + positions
        for block in self.blocks:
            x = block(x, attention)
        return self.projector(self.final_layernorm(x).reshape(len(x) // PATCHES_PER_TOKEN, -1))

    def forward(self, patches: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, is_patch: Tensor) -> tuple[Tensor]:
        """Of one image. `is_patch` is 0 for padding."""
        visible = is_patch > 0

        def attention(block: VisionBlock, fused: Tensor) -> Tensor:
            qkv = fused.reshape(len(patches), 3, block.heads, -1).permute(1, 2, 0, 3)
            queries, keys = rotate(qkv[0], cos, sin, qkv.shape[-1] ** -0.5), rotate(qkv[1], cos, sin)
            return block.attend(queries, keys, qkv[2], visible).transpose(0, 1).reshape(len(patches), -1)

        return (self.features(patches, positions, attention),)
