"""The static key/value cache."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from la_neuron.model.layers import Layers
from la_neuron.shapes import CacheShape


@dataclass(frozen=True)
class CacheAccess:
    """Where one pass writes and reads, the same for every layer. Indices count along the flat cache."""

    batch: int
    length: int
    write_at: Tensor
    read_at: Tensor | None  # None: row i of the batch reads slot i
    copy_from: Tensor | None  # these entries go to `read_at` before anything is written


class LayerCache(nn.Module):
    """One layer's keys or values: [heads, slots · length + spare, head size]."""

    entries: Tensor

    def __init__(self, shape: CacheShape, heads: int, head_size: int, layers: Layers) -> None:
        super().__init__()
        self.slot_length = shape.length
        self.in_place = layers.writes_in_place
        self.register_buffer("entries", torch.zeros(heads, shape.size, head_size, dtype=layers.dtype), persistent=False)

    def forward(self, new: Tensor, access: CacheAccess) -> Tensor:
        """Stores `new` [heads, batch · rows, d], and returns what attention reads: [heads · batch, length, d]."""
        if access.copy_from is not None and access.read_at is not None:
            self._write(access.read_at, self.entries.index_select(1, access.copy_from))
        self._write(access.write_at, new)
        heads, _, head_size = self.entries.shape
        if access.read_at is None:
            starts = range(0, access.batch * self.slot_length, self.slot_length)
            seen = torch.cat([self.entries[:, start : start + access.length] for start in starts], dim=1)
        else:
            seen = self.entries.index_select(1, access.read_at)
        return seen.reshape(heads * access.batch, access.length, head_size)

    def _write(self, at: Tensor, new: Tensor) -> None:
        index = at.long().reshape(1, -1, 1).expand(new.shape)
        if self.in_place:
            self.entries.scatter_(1, index, new)
        else:  # rebinding the buffer is the form that Neuron aliases, and XLA updates in place once it is donated
            self.entries = torch.scatter(self.entries, 1, index, new)
