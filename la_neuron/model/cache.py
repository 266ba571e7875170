"""The static KV cache, in the form that AWS's own ports compile.

One index picks a slot, and a bucket is a static slice of it. Nothing is gathered by position, which on a NeuronCore
would be one small indirect transfer for each.
"""

import torch
from torch import Tensor, nn

from la_neuron.model.layers import Layers
from la_neuron.shapes import CacheShape


class LayerCache(nn.Module):
    """One layer's keys or values: [slots, heads, positions, head size].

    A write rebinds the buffer. That is the form that Neuron aliases, and that XLA updates in place once it is donated.
    """

    entries: Tensor

    def __init__(self, shape: CacheShape, heads: int, head_size: int, layers: Layers) -> None:
        super().__init__()
        self.in_place = layers.writes_in_place
        entries = torch.zeros(shape.slots, heads, shape.positions, head_size, dtype=layers.dtype)
        self.register_buffer("entries", entries, persistent=False)

    def read(self, slot: Tensor | None, batch: int, length: int) -> Tensor:
        """[batch · heads, length, d]. Without `slot`, row i of the batch reads slot i."""
        bucket = self.entries[:, :, :length]
        return (bucket[:batch] if slot is None else bucket.index_select(0, slot)).flatten(0, 1)

    def places(self, slot: Tensor, position: Tensor) -> Tensor:
        """For `write`: where each head of the rows [batch, rows] goes, counted along the flattened cache."""
        _, heads, positions, _ = self.entries.shape
        head = torch.arange(heads, dtype=torch.int32, device=slot.device)[:, None]
        return ((slot[:, None] * heads + head) * positions + position[:, None]).flatten()

    def write(self, places: Tensor, new: Tensor) -> None:
        """`new` is [batch · heads, rows, d]."""
        flat, new = self.entries.flatten(0, 2), new.flatten(0, 1)
        index = places.long()[:, None].expand(new.shape)
        if self.in_place:
            flat.scatter_(0, index, new)
        else:
            self.entries = torch.scatter(flat, 0, index, new).reshape(self.entries.shape)

    def copy(self, source: Tensor, slot: Tensor) -> None:
        self.entries = torch.index_put(self.entries, (slot.long(),), self.entries.index_select(0, source))
