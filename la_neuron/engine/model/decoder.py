"""The Qwen2 decoder. One `forward` serves every rectangular graph, with masks from the host."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from la_neuron.engine.checkpoint.config import ModelConfig, SpecialTokens, TextConfig
from la_neuron.engine.graphs import CacheShape, head_token_ids
from la_neuron.engine.model.attention import LayerCache, Segment, rotate
from la_neuron.engine.model.layers import Layers, parameter
from la_neuron.engine.model.summary import summarise

# From a layer's fused projection, [rows, (query heads + 2 · key heads) · d], to what its queries read, [rows, width].
# It alone knows which request each row belongs to, so it is all that depends on a pass's layout.
Attention = Callable[["SelfAttention", Tensor], Tensor]


@dataclass(frozen=True)
class MaskedAttention:
    """Reads the cache as it was before the pass, and the pass's own rows, which `new` keeps to be written later."""

    cos: Tensor  # [batch, 1, rows, head size / 2]
    sin: Tensor
    cache_mask: Tensor  # [batch · key heads, 1, length]
    row_mask: Tensor  # [batch · key heads, query heads a key head · rows, rows]
    slot: Tensor | None
    new: list[Tensor] = field(default_factory=list)  # keys, values, keys...

    def __call__(self, layer: "SelfAttention", qkv: Tensor) -> Tensor:
        batch, length, size = len(self.cos), self.cache_mask.shape[-1], layer.head_size
        heads = qkv.reshape(batch, len(qkv) // batch, -1, size).transpose(1, 2)
        queries = rotate(heads[:, : layer.query_heads], self.cos, self.sin, size**-0.5)
        keys = rotate(heads[:, layer.query_heads : -layer.key_heads], self.cos, self.sin).flatten(0, 1)
        values = heads[:, -layer.key_heads :].flatten(0, 1)
        self.new.extend((keys, values))
        segments = [Segment(keys, values, self.row_mask)]
        if length:
            cached_keys = layer.key_cache.read(self.slot, batch, length)
            segments.append(Segment(cached_keys, layer.value_cache.read(self.slot, batch, length), self.cache_mask))
        # The query heads that share a key head become rows of one product, so no key is repeated.
        read = layer.attend(queries.reshape(len(keys), -1, size), *segments)
        return read.reshape(queries.shape).transpose(1, 2).reshape(len(qkv), -1)


class RmsNorm(nn.Module):
    def __init__(self, config: TextConfig, layers: Layers) -> None:
        super().__init__()
        self.normalize, self.epsilon = layers.rms_norm, config.rms_norm_eps
        self.weight = parameter(config.hidden_size, dtype=layers.dtype)

    def forward(self, x: Tensor) -> Tensor:
        return self.normalize(x, self.weight, self.epsilon)


class SelfAttention(nn.Module):
    def __init__(self, config: TextConfig, cache: CacheShape, layers: Layers) -> None:
        super().__init__()
        width, self.head_size = config.hidden_size, config.head_size
        self.query_heads, self.key_heads = config.heads_per_rank(layers.degree)
        outputs = layers.degree * (self.query_heads + 2 * self.key_heads) * self.head_size
        self.qkv_proj = layers.column(width, outputs, bias=True)
        self.o_proj = layers.row(width, width, bias=False)
        self.attend = layers.attend_in_text
        self.key_cache = LayerCache(cache, self.key_heads, self.head_size, layers.dtype, layers.writes_in_place)
        self.value_cache = LayerCache(cache, self.key_heads, self.head_size, layers.dtype, layers.writes_in_place)

    def forward(self, x: Tensor, attention: Attention) -> Tensor:
        return self.o_proj(attention(self, self.qkv_proj(x)))


class GatedMlp(nn.Module):
    def __init__(self, config: TextConfig, layers: Layers) -> None:
        super().__init__()
        self.gate_proj = layers.column(config.hidden_size, config.intermediate_size, bias=False)
        self.up_proj = layers.column(config.hidden_size, config.intermediate_size, bias=False)
        self.gate = layers.gate
        self.down_proj = layers.row(config.intermediate_size, config.hidden_size, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.gate(self.gate_proj(x), self.up_proj(x)))


class DecoderLayer(nn.Module):
    def __init__(self, config: TextConfig, cache: CacheShape, layers: Layers) -> None:
        super().__init__()
        self.input_layernorm = RmsNorm(config, layers)
        self.self_attn = SelfAttention(config, cache, layers)
        self.post_attention_layernorm = RmsNorm(config, layers)
        self.mlp = GatedMlp(config, layers)

    def forward(self, x: Tensor, attention: Attention) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), attention)
        return x + self.mlp(self.post_attention_layernorm(x))


class Decoder(nn.Module):
    def __init__(self, config: ModelConfig, cache: CacheShape, layers: Layers, logit_summary: bool = True) -> None:
        super().__init__()
        text = config.text_config
        self.markup = SpecialTokens(config)
        self.vocabulary = text.vocab_size
        self.dtype = layers.dtype
        self.query_heads, self.key_heads = text.heads_per_rank(layers.degree)
        self.embed_tokens = layers.embedding(text.vocab_size, text.hidden_size)
        self.layers = nn.ModuleList(DecoderLayer(text, cache, layers) for _ in range(text.num_hidden_layers))
        self.norm = RmsNorm(text, layers)
        self.lm_head = layers.column(text.hidden_size, head_token_ids(text.vocab_size).size, bias=False)
        self.ranks = layers.ranks() if logit_summary else None
        self.caches = [each for each in self.modules() if isinstance(each, LayerCache)]  # keys, values, keys...

    def hidden(self, tokens: Tensor, features: Tensor | None, is_image: Tensor | None, attention: Attention) -> Tensor:
        """The last layer's output, [rows, width]. `features` replace the embeddings where `is_image` is true."""
        x = self.embed_tokens(tokens).to(self.dtype)
        if features is not None and is_image is not None:
            x = torch.where(is_image[..., None] > 0, features, x)
        x = x.flatten(0, -2)
        for layer in self.layers:
            x = layer(x, attention)
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        """This rank's share of them, in the head's order."""
        return self.lm_head(self.norm(hidden))

    def forward(
        self,
        tokens: Tensor | None = None,  # [batch, rows]
        cos: Tensor | None = None,  # [batch, rows, head size / 2]
        sin: Tensor | None = None,
        cache_mask: Tensor | None = None,  # [batch, length]: 1 for the cached positions that the rows see
        row_mask: Tensor | None = None,  # [batch, rows, rows]: 1 for the rows of this pass that each row sees
        write_slot: Tensor | None = None,  # [batch, rows]: where each row's keys and values go
        write_position: Tensor | None = None,
        temperature: Tensor | None = None,  # [batch, logit rows]
        slot: Tensor | None = None,  # [batch]: the slots to read; without it, row i of the batch reads slot i
        logit_rows: Tensor | None = None,  # [batch, logit rows], counted through the whole batch; without it, all
        features: Tensor | None = None,  # [batch, rows, width]: they replace the embeddings
        is_image: Tensor | None = None,  # [batch, rows]: where this is 1
        source: Tensor | None = None,  # [1]: copy this slot to `slot`, and do nothing else
    ) -> tuple[Tensor, ...]:
        """Returns this rank's share of each request's logits, to be fetched only if needed, and the summary of all.

        Graphs that share Neuron's state must share one signature, which is why every argument is optional.
        """
        if source is not None and slot is not None:
            for cache in self.caches:
                cache.copy(source, slot)
            return (self.caches[-1].entries[0, 0, 0],)  # a graph must return something
        assert tokens is not None and write_slot is not None and write_position is not None
        assert cos is not None and sin is not None and cache_mask is not None and row_mask is not None
        attention = self.masked_attention(cos, sin, cache_mask, row_mask, slot)
        x = self.hidden(tokens, features, is_image, attention)
        # Adds 0, but only once the last layer has run. A compiler that is free to write before attention has read
        # must copy the whole cache to be safe, and XLA's CPU does.
        places = self.caches[0].places(write_slot, write_position) + (x[0, 0] * x[0, 0] < 0).int()
        for cache, entries in zip(self.caches, attention.new, strict=True):
            cache.write(places, entries)

        if logit_rows is not None:
            x = x.index_select(0, logit_rows.flatten())
        logits = self.logits(x).unflatten(0, (len(tokens), -1))
        by_request = tuple(logits[index] for index in range(len(tokens)))
        if self.ranks is None:
            return by_request
        assert temperature is not None
        return (*by_request, summarise(logits, temperature, self.markup, self.vocabulary, self.ranks))

    def masked_attention(
        self, cos: Tensor, sin: Tensor, cache_mask: Tensor, row_mask: Tensor, slot: Tensor | None
    ) -> MaskedAttention:
        batch, rows, _ = row_mask.shape
        by_key_head = cache_mask[:, None, None].expand(-1, self.key_heads, -1, -1).flatten(0, 1)
        by_query_head = row_mask[:, None].expand(-1, self.query_heads, -1, -1).reshape(batch * self.key_heads, -1, rows)
        return MaskedAttention(cos[:, None], sin[:, None], by_key_head > 0, by_query_head > 0, slot)
