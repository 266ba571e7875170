"""Several images in one vision pass. They go up as bytes, and all that depends on their shapes is made on the card."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from la_neuron.core.images.sizing import MERGE, PATCHES_PER_TOKEN, ModelImage
from la_neuron.engine.backends.cuda import kernels
from la_neuron.engine.backends.cuda.layout import PACKED_IMAGES
from la_neuron.engine.backends.eager import attend_in_blocks
from la_neuron.engine.backends.patches import pixel_scaling, rotary_frequencies
from la_neuron.engine.checkpoint.config import ModelConfig
from la_neuron.engine.model.vision import Attention, VisionBlock

TABLE_BYTES = 256  # room for three rows of PACKED_IMAGES + 1 int32: each image's first patch, and its rows and columns


class PackedImages:
    """One buffer of bytes holds a pass: a table of the images, and then their pixels one after another."""

    def __init__(self, config: ModelConfig, position_table: Tensor, patches: int, dtype: torch.dtype) -> None:
        self._vision, self._dtype, device = config.vision_config, dtype, position_table.device
        self.buffer = torch.zeros(self.size(patches), dtype=torch.uint8, device=device)
        self._table = position_table.float().permute(2, 0, 1)[:, None].contiguous()  # each channel is one picture
        constants = (*pixel_scaling(config), rotary_frequencies(self._vision))
        self._scale, self._offset, self._frequencies = (torch.from_numpy(each).to(device) for each in constants)

    def size(self, patches: int) -> int:
        return TABLE_BYTES + patches * self._vision.patch_values

    def fill(self, buffer: np.ndarray, images: Sequence[ModelImage]) -> None:
        unused, starts = PACKED_IMAGES - len(images), list(accumulate((image.patches for image in images), initial=0))
        table = buffer[:TABLE_BYTES].view(np.int32)[: 3 * (PACKED_IMAGES + 1)].reshape(3, -1)
        table[0] = starts + starts[-1:] * unused
        table[1:].T[:] = [image.grid for image in images] + [(MERGE, MERGE)] * (unused + 1)
        for start, image in zip(starts, images, strict=False):
            buffer[self.size(start) : self.size(start + image.patches)] = image.pixels.ravel()

    def inputs(self, patches: int) -> tuple[Tensor, Tensor, Attention]:
        """The arguments of `VisionEncoder.features`, from the buffer. Padding belongs to no image."""
        side, device = self._vision.patch_size, self.buffer.device
        starts, heights, widths = self.buffer[:TABLE_BYTES].view(torch.int32)[: 3 * (PACKED_IMAGES + 1)].reshape(3, -1)
        number = torch.arange(patches, dtype=torch.int32, device=device)
        image = (number[:, None] >= starts[1:]).sum(dim=1)
        start, height, width = starts[image], heights[image], widths[image]
        is_patch = image < PACKED_IMAGES
        block, corner = (number - start) * is_patch // PATCHES_PER_TOKEN, number % PATCHES_PER_TOKEN
        row = block // (width // MERGE) * MERGE + corner // MERGE
        column = block % (width // MERGE) * MERGE + corner % MERGE

        lines = self.buffer[TABLE_BYTES:].reshape(-1, side * 3)  # each is one line of one patch
        first_line = (start * side + row * side * width + column) * is_patch
        line = first_line[:, None] + torch.arange(side, device=device) * width[:, None]
        pixels = lines[line].reshape(patches, side, side, 3).permute(0, 3, 1, 2)
        values = (pixels * self._scale - self._offset).reshape(patches, -1).to(self._dtype)

        # Sampling at each patch's centre is the bicubic resizing of the table, for a grid that only the card knows.
        centres = torch.stack([(2 * column + 1) / width, (2 * row + 1) / height], dim=-1) - 1
        grid = centres.expand(len(self._table), 1, -1, -1)
        positions = F.grid_sample(self._table, grid, "bicubic", "border", align_corners=False).flatten(1).T
        angles = (torch.stack([column, row], dim=-1)[:, None] * self._frequencies[:, None]).flatten(1)
        cos, sin, places = angles.cos(), angles.sin(), number * self._vision.num_attention_heads

        def attention(layer: VisionBlock, fused: Tensor) -> Tensor:
            keys, values = (fused.new_empty(patches, layer.heads, self._vision.head_size) for _ in range(2))
            queries = kernels.rotate(fused, cos, sin, places, keys, values, 1)
            return attend_in_images(queries, keys, values, starts, image).flatten(1)

        return values, positions.to(self._dtype), attention


def attend_in_images(queries: Tensor, keys: Tensor, values: Tensor, starts: Tensor, image: Tensor) -> Tensor:
    """[patches, heads, d]. Flash attention takes the images' `starts`, but no float32. `image` is each patch's."""
    if queries.dtype == torch.float32:
        queries, keys, values = (each.transpose(0, 1) for each in (queries, keys, values))
        return attend_in_blocks(queries, keys, values, lambda rows: (image[rows, None] == image)[None]).transpose(0, 1)
    longest = len(queries)
    return torch.ops.aten._flash_attention_forward(
        queries, keys, values, starts, starts, longest, longest, 0.0, False, False, scale=1.0
    )[0]
