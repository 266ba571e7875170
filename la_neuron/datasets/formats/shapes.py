"""The shapes that are scored, and how well a predicted one fits a true one."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import shapely

LONGEST_RUN_BITS = 60

Place = tuple[float, ...]  # a point (x, y), a box (x1, y1, x2, y2) or a polygon (x1, y1, x2, y2, x3, y3, ...)


@dataclass(frozen=True)
class Mask:
    coco: dict[str, Any]

    @classmethod
    def from_coco(cls, coco: dict[str, Any]) -> "Mask":
        size, counts = coco.get("size"), coco.get("counts")
        if not (_are_counts(size) and len(size or []) == 2 and (isinstance(counts, str) or _are_counts(counts))):
            raise ValueError('a mask should be COCO RLE: {"size": [height, width], "counts": ...}')
        mask = cls(coco)
        runs, (height, width) = mask._runs(), coco["size"]
        if not _are_counts(runs) or sum(runs) != height * width:
            raise ValueError("the mask's counts do not add up to its size")
        return mask

    def contains(self, x: float, y: float) -> bool:
        height, width = self.coco["size"]
        column, row = int(x), int(y)
        if not (0 <= column < width and 0 <= row < height):
            return False
        return bisect_right(list(accumulate(self._runs())), column * height + row) % 2 == 1

    def _runs(self) -> list[int]:
        """Down each column in turn, outside and inside by turns."""
        counts = self.coco["counts"]
        if not isinstance(counts, str):
            return counts
        runs: list[int] = []
        value = shift = 0
        for code in (ord(letter) - 48 for letter in counts):  # five bits a letter, and one that says "more follows"
            value, shift = value | (code & 31) << shift, shift + 5
            if shift > LONGEST_RUN_BITS:
                raise ValueError("the mask's counts are damaged")
            if not code & 32:
                value -= 1 << shift if code & 16 else 0
                runs.append(value + (runs[-2] if len(runs) > 2 else 0))
                value = shift = 0
        return runs


def _are_counts(values: object) -> bool:
    return isinstance(values, list) and all(type(value) is int and value >= 0 for value in values)


def is_polygon(shape: Place | Mask) -> bool:
    return isinstance(shape, tuple) and len(shape) > 4


def centre(place: Place) -> Place:
    return sum(place[0::2]) * 2 / len(place), sum(place[1::2]) * 2 / len(place)


def holds(shape: Place | Mask, x: float, y: float) -> bool:
    """The edge counts as inside."""
    if isinstance(shape, Mask):
        return shape.contains(x, y)
    if is_polygon(shape):
        return bool(shapely.intersects_xy(_outline(shape), x, y))
    return min(shape[0::2]) <= x <= max(shape[0::2]) and min(shape[1::2]) <= y <= max(shape[1::2])


def iou(truths: Sequence[Place], predictions: Sequence[Place]) -> np.ndarray:
    """[truths, predictions]. A point has no area, so it overlaps nothing."""
    if any(map(is_polygon, (*truths, *predictions))):
        return _polygon_iou(truths, predictions)
    boxes = [place * 2 if len(place) == 2 else place for place in predictions]
    first, second = np.array(truths, float)[:, None], np.array(boxes, float)[None]
    sides = np.minimum(first[..., 2:], second[..., 2:]) - np.maximum(first[..., :2], second[..., :2])
    shared = sides.clip(0).prod(-1)
    union = (first[..., 2:] - first[..., :2]).prod(-1) + (second[..., 2:] - second[..., :2]).prod(-1) - shared
    return np.divide(shared, union, out=np.zeros_like(shared), where=union > 0)


def _polygon_iou(truths: Sequence[Place], predictions: Sequence[Place]) -> np.ndarray:
    first, second = (np.array([_outline(place) for place in places]) for places in (truths, predictions))
    rows, columns = shapely.STRtree(second).query(first, "intersects")
    pairs = first[rows], second[columns]
    overlap = np.zeros((len(first), len(second)))
    overlap[rows, columns] = shapely.area(shapely.intersection(*pairs)) / shapely.area(shapely.union(*pairs))
    return overlap


def _outline(place: Place) -> shapely.Polygon:
    """Empty for what has no area or crosses itself, which the official code never matches."""
    if len(place) == 2:
        return shapely.Polygon()
    outline = shapely.Polygon(np.reshape(place, (-1, 2))) if is_polygon(place) else shapely.box(*place)
    return outline if outline.is_valid and outline.area else shapely.Polygon()
