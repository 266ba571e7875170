"""The sizes that an image is resized to. Nothing is padded or letterboxed."""

import math
import re
from functools import lru_cache

from la_neuron.checkpoint.config import MERGE

MAX_SIDE_PATCHES = 510  # the official code refuses 512 or more, and sides are even

Size = tuple[int, int]  # width, height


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
def fitted_sizes(size: Size, patch_limit: int, max_patches: int, patch: int) -> tuple[Size, Size]:
    """The official sizes if they give at most `max_patches`. Otherwise the limit is lowered until they do."""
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
