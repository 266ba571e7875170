"""Overlap between boxes, and the removal of duplicates."""

from collections import defaultdict

import numpy as np

from la_neuron.results.detection import Detection


def areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[..., 2:] - boxes[..., :2]).clip(min=0).prod(axis=-1)


def intersections(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The area that each of the boxes [n, 4] shares with each of [m, 4]."""
    low, high = np.maximum(first[:, None, :2], second[:, :2]), np.minimum(first[:, None, 2:], second[:, 2:])
    return (high - low).clip(min=0).prod(axis=-1)


def iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    shared = intersections(first, second)
    return shared / np.maximum(areas(first)[:, None] + areas(second) - shared, 1e-12)


def without_duplicates(detections: list[Detection], threshold: float) -> list[Detection]:
    """Of boxes with one label that overlap by at least this IoU, the most confident stays. So does the order.

    One box may rightly carry two labels, so those are not duplicates. Points are duplicates only when equal.
    """
    groups = defaultdict(list)
    for index in sorted(range(len(detections)), key=lambda index: -(detections[index].confidence or 0)):
        groups[detections[index].label, detections[index].is_point].append(index)
    kept = []
    for (_, is_point), indices in groups.items():
        places = np.array([detections[index].coordinates for index in indices])
        alive = np.ones(len(indices), bool)
        for at, index in enumerate(indices):
            if alive[at]:
                kept.append(index)
                alive &= (places != places[at]).any(axis=1)
                if not is_point:
                    alive &= iou(places[at : at + 1], places)[0] < threshold
    return [detections[index] for index in sorted(kept)]
