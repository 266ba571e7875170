"""The shapes that are scored, and how well a predicted one fits a true one."""

from collections.abc import Sequence

import numpy as np
import shapely

from la_neuron.datasets.formats.official_evaluation import Mask
from la_neuron.datasets.formats.truth import Place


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
