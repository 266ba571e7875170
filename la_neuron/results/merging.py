"""Overlap between boxes, and the removal of duplicates."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from la_neuron.results.detection import Detection


def as_boxes(detections: Iterable[Detection]) -> np.ndarray:
    """[n, 4], with a point as a box of no size."""
    return np.array([(*each.coordinates[:2], *each.coordinates[-2:]) for each in detections], float).reshape(-1, 4)


def areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[..., 2:] - boxes[..., :2]).clip(min=0).prod(axis=-1)


def intersections(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The area that each of the boxes [n, 4] shares with each of [m, 4]."""
    low, high = np.maximum(first[:, None, :2], second[:, :2]), np.minimum(first[:, None, 2:], second[:, 2:])
    return (high - low).clip(min=0).prod(axis=-1)


def iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    shared = intersections(first, second)
    return shared / np.maximum(areas(first)[:, None] + areas(second) - shared, 1e-12)


def coincides(detection: Detection, boxes: np.ndarray, threshold: float) -> np.ndarray:
    """Which of the boxes overlap it by at least this IoU, or equal it, as points must."""
    own = as_boxes([detection])
    return (iou(own, boxes)[0] >= threshold) | (boxes == own).all(axis=1)


def without_duplicates(detections: list[Detection], threshold: float) -> list[Detection]:
    """Of boxes with one label that overlap by at least this IoU, the most confident stays. So does the order.

    One box may rightly carry two labels, so those are not duplicates. Points are duplicates only when equal.
    """
    groups = defaultdict(list)
    for index in sorted(range(len(detections)), key=lambda index: -(detections[index].confidence or 0)):
        groups[detections[index].label, detections[index].is_point].append(index)
    kept = []
    for indices in groups.values():
        boxes = as_boxes(detections[index] for index in indices)
        alive = np.ones(len(indices), bool)
        for at, index in enumerate(indices):
            if alive[at]:
                kept.append(index)
                alive &= ~coincides(detections[index], boxes, threshold)
    return [detections[index] for index in sorted(kept)]
