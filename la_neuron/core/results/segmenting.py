"""Masks for an image's boxes and points: what SAM is shown, and which of its answers are believed."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np
from PIL import Image

from la_neuron.core.results.boxes import WHOLE_IMAGE_SHARE, iou
from la_neuron.core.results.masks import Corners, Mask
from la_neuron.core.results.sam import load_sam

RULES_VERSION = 1  # a change here that alters masks must raise it, or exports go on using their cached ones
BATCH = 8  # prompts. Each takes some 50 MB while it is decoded

# SAM sees 1,024 pixels a side and answers on a grid of 256, so a small box in a large image gets a closer view.
VIEW_SIDE = 1024
LARGE_IMAGE = 2 * VIEW_SIDE
SMALL_BOX = 1 / 32  # of the image's longer side

REACH = 0.25  # of a box's sides: how far its mask may jut out
ROUNDING = 3 / 256  # of the image's sides: how much further it may get on SAM's grid
SPECK = 0.02  # of the largest piece's area. A stray speck would stretch the mask's bounds
LEAST_IOU = 0.1  # between a box and its mask's bounds

View = tuple[int, int, int, int]


def prompt_for(coordinates: Corners, size: tuple[int, int]) -> Corners:
    """Inside the image, and rounded, so that a box is the same prompt after a trip through another tool."""
    corners = np.sort(np.reshape(coordinates, (-1, 2)), axis=0).clip(0, size)
    return tuple((corners.astype(float).round(1) + 0.0).ravel().tolist())  # adding zero makes -0.0 plain


def segment(
    image: Image.Image, prompts: Iterable[Corners], model: str | os.PathLike[str]
) -> Iterator[dict[Corners, Mask]]:
    """A batch at a time, and each view is encoded once. A mask is empty where SAM found nothing that fits."""
    views: dict[View, list[Corners]] = defaultdict(list)
    for prompt in dict.fromkeys(prompts):
        views[_view(prompt, image.size)].append(prompt)
    for view, inside in views.items():
        sam, corner, sides = load_sam(model), np.array(view[:2]), np.subtract(view[2:], view[:2])
        embeddings = sam.encode(image if view == (0, 0, *image.size) else image.crop(view))
        for alike in ([each for each in inside if len(each) == length] for length in (4, 2)):
            for batch in (alike[start : start + BATCH] for start in range(0, len(alike), BATCH)):
                shares = [((np.reshape(each, (-1, 2)) - corner) / sides).ravel().tolist() for each in batch]
                answers = zip(batch, shares, sam.decode(embeddings, shares), strict=True)
                yield {each: _mask(logits, each, share, view, image.size) for each, share, logits in answers}


def overlap(mask: Mask, box: Corners) -> float:
    """The IoU of its bounds with the box."""
    return float(iou(np.array([mask.bounds() or (0, 0, 0, 0)], float), np.array([box], float))[0, 0])


def fits(mask: Mask, box: Corners) -> bool:
    """Whether it lies as near to the box as those that `segment` gives."""
    corners, bounds = np.reshape(box, (2, 2)), np.reshape(mask.bounds() or box, (2, 2))
    reach = REACH * (corners[1] - corners[0]) + ROUNDING * np.array(mask.size)
    return overlap(mask, box) >= LEAST_IOU and bool(((bounds - corners) * [[-1], [1]] <= reach).all())


def _view(prompt: Corners, size: tuple[int, int]) -> View:
    """It depends on no other prompt, so neither does the mask. Tiles overlap by enough to hold any small box."""
    corners, sides = np.reshape(prompt, (-1, 2)), np.array(size)
    if len(prompt) == 2 or max(size) <= LARGE_IMAGE or np.ptp(corners, axis=0).max() >= SMALL_BOX * max(size):
        return 0, 0, *size
    tile = np.minimum(max(VIEW_SIDE, int(4 * SMALL_BOX * max(size))), sides)
    stride = 0.75 * tile
    start = (((corners.mean(axis=0) - tile / 2) / stride).round() * stride).clip(0, sides - tile).astype(int)
    return tuple(np.concatenate([start, start + tile]).tolist())


def _mask(logits: np.ndarray, prompt: Corners, shares: list[float], view: View, size: tuple[int, int]) -> Mask:
    """Only the cells around the object are scaled up, so a mask costs its own area and not the image's."""
    nothing, grid = Mask.from_patch(np.zeros((0, 0)), 0, 0, size), np.array(logits.shape[::-1])
    kept = found = logits > 0
    if len(prompt) == 4:
        corners = np.reshape(shares, (2, 2)) * grid
        reach = np.maximum(REACH * (corners[1] - corners[0]), 1)
        (left, top), (right, bottom) = np.floor(corners[0] - reach).clip(0), np.ceil(corners[1] + reach)
        kept, window = np.zeros_like(found), np.s_[int(top) : int(bottom), int(left) : int(right)]
        kept[window] = found[window]
    if 2 * kept.sum() <= found.sum():  # it took the background
        return nothing
    kept = _without_specks(kept)
    cells = np.argwhere(kept)[:, ::-1]
    cell = np.subtract(view[2:], view[:2]) / grid  # in pixels
    start = np.floor((cells.min(axis=0) - 1).clip(0) * cell + 1e-6).astype(int)
    end = np.ceil((cells.max(axis=0) + 2).clip(max=grid) * cell - 1e-6).astype(int)
    scaled = Image.fromarray(np.where(found & ~kept, -logits, logits).astype(np.float32)).resize(
        (end - start).tolist(), Image.Resampling.BILINEAR, (*(start / cell), *np.minimum(end / cell, grid))
    )
    mask = Mask.from_patch(np.asarray(scaled) > 0, view[0] + start[0], view[1] + start[1], size)
    if len(prompt) == 2:  # one that misses its object gets the background
        return mask if overlap(mask, (0, 0, *size)) < WHOLE_IMAGE_SHARE else nothing
    return mask if overlap(mask, prompt) >= LEAST_IOU else nothing


def _without_specks(cells: np.ndarray) -> np.ndarray:
    import shapely

    pieces = shapely.get_parts(Mask.from_pixels(cells).shape())
    areas, (rows, columns), kept = shapely.area(pieces), np.nonzero(cells), cells.copy()
    large = shapely.MultiPolygon(list(pieces[areas >= SPECK * areas.max()]))
    kept[rows, columns] = shapely.contains_xy(large, columns + 0.5, rows + 0.5)
    return kept
