"""Where the tiles and crops of an image lie."""

import math
from collections.abc import Sequence

import numpy as np

from la_neuron.inputs.resizing import Size

Region = tuple[int, int, int, int]  # left, top, right, bottom
OUTWARD = np.array([-1, -1, 1, 1])  # the direction in which each of those sides moves when a region grows


def tile_starts(length: int, tile: int, overlap: float) -> list[int]:
    """Evenly spread, and overlapping by at least that share of a tile."""
    if length <= tile:
        return [0]
    gaps = math.ceil((length - tile) / max(1, math.floor(tile * (1 - overlap))))
    return [round(index * (length - tile) / gaps) for index in range(gaps + 1)]


def tile_count(size: Size, tile: int, overlap: float) -> int:
    return math.prod(len(tile_starts(length, tile, overlap)) for length in size)


def tile_regions(size: Size, tile: int, overlap: float) -> list[Region]:
    width, height = size
    return [
        (left, top, min(left + tile, width), min(top + tile, height))
        for top in tile_starts(height, tile, overlap)
        for left in tile_starts(width, tile, overlap)
    ]


def region_around(centre: tuple[float, float], extent: Size, size: Size) -> Region:
    """A region of that extent, moved as little as it takes to lie inside the image."""
    width, height = min(extent[0], size[0]), min(extent[1], size[1])
    left = min(max(0, round(centre[0] - width / 2)), size[0] - width)
    top = min(max(0, round(centre[1] - height / 2)), size[1] - height)
    return left, top, left + width, top + height


class Tiling:
    """The tiles of one image, and how good a view each has of a place."""

    def __init__(self, size: Size, tile: int, overlap: float) -> None:
        self.size = size
        self.tile = tile
        self.regions = tile_regions(size, tile, overlap)
        # The image's own border cuts nothing off, so it counts as infinitely far away.
        edges = np.array(self.regions, float)
        self._inner_edges = np.where(edges == (0, 0, *size), OUTWARD * math.inf, edges)

    def clearance(self, coordinates: Sequence[float]) -> np.ndarray:
        """[tiles, 4]: how far each side of a box or a point stays from that edge of each tile. Negative outside."""
        return (self._inner_edges - (*coordinates[:2], *coordinates[-2:])) * OUTWARD
