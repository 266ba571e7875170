"""Sizes and regions of images, and the official rule that gives the size at which the model sees one."""

import hashlib
import math
import re
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from la_neuron.core.errors import ImageError

MERGE = 2  # an image token stands for MERGE × MERGE patches
PATCHES_PER_TOKEN = MERGE * MERGE
MAX_SIDE_PATCHES = 510  # the official code refuses 512 or more, and sides are even

Size = tuple[int, int]  # width, height
Region = tuple[int, int, int, int]  # left, top, right, bottom


class Patching(NamedTuple):
    side: int  # of a patch, in pixels
    limit: int  # the checkpoint's own, past which the official code scales an image down


def written_size(text: str) -> Size | None:
    """From a spelling such as 640x480. None if it is not one."""
    sides = re.fullmatch(r"([1-9]\d{0,4})[x×]([1-9]\d{0,4})", text)
    return (int(sides[1]), int(sides[2])) if sides else None


def official_sizes(size: Size, patch_limit: int, patch: int) -> tuple[Size, Size] | None:
    """The official two steps: down to about the limit, then up to whole blocks. None where that code refuses."""
    width, height = size
    patches = (width // patch) * (height // patch)
    if patches > patch_limit:
        scale = math.sqrt(patch_limit / patches)
        width, height = int(width * scale), int(height * scale)
    block = MERGE * patch
    rounded = (-(-width // block) * block, -(-height // block) * block)
    if min(rounded) == 0 or max(rounded) // patch > MAX_SIDE_PATCHES:
        return None
    return (width, height), rounded


@lru_cache(maxsize=1024)
def fitted_sizes(size: Size, patching: Patching, max_patches: int) -> tuple[Size, Size]:
    """The official sizes if they give at most `max_patches`. Otherwise the limit is lowered until they do."""
    patch, patch_limit = patching
    for limit in (patch_limit, *range(min(patch_limit, max_patches), 0, -1)):
        sizes = official_sizes(size, limit, patch)
        if sizes and patch_count(sizes[1], patch) <= max_patches:
            return sizes
    # A strip too thin for that rule to shrink: it becomes one block thick.
    length = min(MAX_SIDE_PATCHES, max_patches // (MERGE * MERGE) * MERGE) * patch
    strip = (length, MERGE * patch) if size[0] > size[1] else (MERGE * patch, length)
    return strip, strip


def patch_count(size: Size, patch: int) -> int:
    return (size[0] // patch) * (size[1] // patch)


def fitted_patches(size: Size, patching: Patching, max_patches: int) -> int:
    return patch_count(fitted_sizes(size, patching, max_patches)[1], patching.side)


@dataclass(eq=False)
class ModelImage:
    """The pixels as the model sees them."""

    pixels: np.ndarray  # uint8 [height, width, 3]
    grid: tuple[int, int]  # rows and columns of patches
    shrunk: bool
    key: bytes = field(init=False)
    pinned_features: WeakKeyDictionary[object, np.ndarray] = field(default_factory=WeakKeyDictionary)  # by encoder

    def __post_init__(self) -> None:
        digest = hashlib.sha256(repr(self.grid).encode())
        digest.update(self.pixels.data)
        self.key = digest.digest()

    @property
    def patches(self) -> int:
        return self.grid[0] * self.grid[1]

    @property
    def tokens(self) -> int:
        return self.patches // PATCHES_PER_TOKEN


def window_in(size: Size, region: Region | None, name: str = "the image") -> Region:
    """The part of an image that a call with this `region` searches."""
    left, top, right, bottom = region or (0, 0, *size)
    window = max(0, left), max(0, top), min(size[0], right), min(size[1], bottom)
    if min(size_of(window)) < 1:
        raise ImageError(f"{name} has {size[0]}×{size[1]} pixels, so the region {region} lies outside it")
    return window


def size_of(region: Region) -> Size:
    return region[2] - region[0], region[3] - region[1]


def moved(region: Region, right: int, down: int) -> Region:
    return region[0] + right, region[1] + down, region[2] + right, region[3] + down
