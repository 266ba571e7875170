"""Where the tiles and crops of an image lie."""

import math

from la_neuron.inputs.resizing import Size

Region = tuple[int, int, int, int]  # left, top, right, bottom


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
