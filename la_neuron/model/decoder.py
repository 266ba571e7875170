"""The Qwen2 decoder. One `forward` serves the context, window and token graphs; the host makes every index."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from la_neuron.checkpoint.config import Markup, ModelConfig, TextConfig
from la_neuron.model.attention import attend
from la_neuron.model.cache import CacheAccess, LayerCache
from la_neuron.model.layers import Layers, parameter
from la_neuron.model.summary import summarise
from la_neuron.shapes import STEP_ROWS, CacheShape


class RmsNorm(nn.Module):
    def __init__(self, config: TextConfig, dtype: torch.dtype) -> None:
        super().__init__()
        self.epsilon = config.rms_norm_eps
        self.weight = parameter(config.hidden_size, dtype=dtype)

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        normal = wide * torch.rsqrt((wide * wide).mean(-1, keepdim=True) + self.epsilon)
        return (normal * self.weight.float()).to(x.dtype)


def rotate_halves(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turns channel i with channel i + d / 2 of x [rows, heads, d] by the angles [rows, 1, d / 2]."""
    half = x.shape[-1] // 2
    first, second = x[..., :half].float(), x[..., half:].float()
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(x.dtype)


class SelfAttention(nn.Module):
    def __init__(self, config: TextConfig, cache: CacheShape, layers: Layers) -> None:
        super().__init__()
        width, self.head_size = config.hidden_size, config.head_size
        # With more ranks than key heads, each rank holds a copy of the one that its queries read.
        key_heads = max(config.num_key_value_heads, layers.degree)
        self.key_heads = key_heads // layers.degree
        self.q_proj = layers.column(width, width, bias=True)
        self.k_proj = layers.column(width, key_heads * self.head_size, bias=True)
        self.v_proj = layers.column(width, key_heads * self.head_size, bias=True)
        self.o_proj = layers.row(width, width, bias=False)
        self.key_cache = LayerCache(cache, self.key_heads, self.head_size, layers)
        self.value_cache = LayerCache(cache, self.key_heads, self.head_size, layers)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, visible: Tensor, access: CacheAccess) -> Tensor:
        by_head = (len(x), -1, self.head_size)
        queries = rotate_halves(self.q_proj(x).reshape(by_head), cos, sin)
        keys = self.key_cache(rotate_halves(self.k_proj(x).reshape(by_head), cos, sin).transpose(0, 1), access)
        values = self.value_cache(self.v_proj(x).reshape(by_head).transpose(0, 1), access)
        # The query heads that share a key head become rows of one product, so no key is repeated.
        grouped = queries.reshape(len(x), self.key_heads, -1).transpose(0, 1).reshape(len(keys), -1, self.head_size)
        read = attend(grouped, keys, values, visible)
        return self.o_proj(read.reshape(self.key_heads, len(x), -1).transpose(0, 1).reshape(len(x), -1))


class GatedMlp(nn.Module):
    def __init__(self, config: TextConfig, layers: Layers) -> None:
        super().__init__()
        self.gate_proj = layers.column(config.hidden_size, config.intermediate_size, bias=False)
        self.up_proj = layers.column(config.hidden_size, config.intermediate_size, bias=False)
        self.down_proj = layers.row(config.intermediate_size, config.hidden_size, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class DecoderLayer(nn.Module):
    def __init__(self, config: TextConfig, cache: CacheShape, layers: Layers) -> None:
        super().__init__()
        self.input_layernorm = RmsNorm(config, layers.dtype)
        self.self_attn = SelfAttention(config, cache, layers)
        self.post_attention_layernorm = RmsNorm(config, layers.dtype)
        self.mlp = GatedMlp(config, layers)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, visible: Tensor, access: CacheAccess) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), cos, sin, visible, access)
        return x + self.mlp(self.post_attention_layernorm(x))


class Decoder(nn.Module):
    def __init__(self, config: ModelConfig, cache: CacheShape, layers: Layers) -> None:
        super().__init__()
        text = config.text_config
        self.markup = Markup(config)
        self.vocabulary = text.vocab_size
        self.dtype = layers.dtype
        self.slot_length = cache.length
        self.key_heads = max(1, text.num_key_value_heads // layers.degree)
        self.group = text.num_attention_heads // layers.degree // self.key_heads
        self.embed_tokens = layers.embedding(text.vocab_size, text.hidden_size)
        self.layers = nn.ModuleList(DecoderLayer(text, cache, layers) for _ in range(text.num_hidden_layers))
        self.norm = RmsNorm(text, layers.dtype)
        self.lm_head = layers.whole(text.hidden_size, text.vocab_size, bias=False)

    def forward(
        self,
        tokens: Tensor,  # [batch, rows]
        cos: Tensor,  # [batch, rows, head size / 2]
        sin: Tensor,
        write_at: Tensor,  # [batch, rows]: each row's index in the flat cache
        visible_to: Tensor,  # [batch, rows]: a row sees the keys below this position,
        hidden_key: Tensor,  # [batch, rows]: except this one
        key_index: Tensor,  # [length]: 0, 1, 2...; its size is the cache bucket
        temperature: Tensor,  # [batch]
        slot: Tensor | None = None,  # [batch]; without it, row i of the batch is slot i
        source: Tensor | None = None,  # [1]: a slot to copy into `slot` first
        features: Tensor | None = None,  # [batch, rows, width]: they replace the embeddings
        is_image: Tensor | None = None,  # [batch, rows]: where this is 1
    ) -> tuple[Tensor, ...]:
        """Returns the last rows' logit summary, then each request's full logits, to be fetched only if needed."""
        batch, rows = tokens.shape
        x = self.embed_tokens(tokens).to(self.dtype)
        if features is not None and is_image is not None:
            x = torch.where(is_image[..., None] > 0, features.to(self.dtype), x)
        x = x.reshape(batch * rows, -1)
        cos, sin = cos.reshape(batch * rows, 1, -1), sin.reshape(batch * rows, 1, -1)
        visible = self._visible(visible_to, hidden_key, key_index)
        access = CacheAccess(
            batch, len(key_index), write_at, self._indices(slot, key_index), self._indices(source, key_index)
        )
        for layer in self.layers:
            x = layer(x, cos, sin, visible, access)
        read = min(rows, STEP_ROWS)
        last = x.reshape(batch, rows, -1)[:, rows - read :].reshape(batch * read, -1)
        # Neuron's int8 head leaves its padding on, where a logit of 0 could win.
        logits = self.lm_head(self.norm(last))[:, : self.vocabulary].float().reshape(batch, read, -1)
        return (summarise(logits, temperature, self.markup), *(logits[index] for index in range(batch)))

    def _visible(self, visible_to: Tensor, hidden_key: Tensor, key_index: Tensor) -> Tensor:
        """The mask in attention's layout: [key heads · batch, rows · group, length]."""
        batch, rows = visible_to.shape
        visible = (key_index < visible_to[..., None]) & (key_index != hidden_key[..., None])
        spread = visible[None, :, :, None].expand(self.key_heads, batch, rows, self.group, -1)
        return spread.reshape(self.key_heads * batch, rows * self.group, -1)

    def _indices(self, slot: Tensor | None, key_index: Tensor) -> Tensor | None:
        return None if slot is None else (slot[:, None] * self.slot_length + key_index).reshape(-1)
