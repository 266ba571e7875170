"""Pairs detections with true boxes as COCO does, and gives a class's precision and recall at every confidence."""

import math
from array import array
from bisect import bisect_right
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from la_neuron.core.results.boxes import Detection, areas, as_boxes, intersections
from la_neuron.datasets.formats.truth import TrueBox

ROWS_AT_ONCE = 256  # a tiled page has thousands of boxes, and all their pairs would not fit in memory
HIGHEST_IOU = 1 - 1e-10  # equal boxes should meet a threshold of 1, whatever the rounding

AP_IOUS = np.linspace(0.5, 0.95, 10).tolist()
RECALL_LEVELS = np.linspace(0, 1, 101)


class Matches(NamedTuple):
    """Each entry has a bit for each threshold."""

    right: list[int]  # by detection: it has a true box of its own
    ignored: list[int]  # by detection: it lies in a crowd, so it is neither right nor false
    found: list[int]  # by true box


def score_of(detection: Detection) -> float:
    """No threshold drops a detection that has no confidence."""
    return 1.0 if detection.confidence is None else detection.confidence


def match(detections: Sequence[Detection], truths: Sequence[TrueBox], thresholds: Sequence[float]) -> Matches:
    """The most confident detection chooses first. `thresholds` ascend."""
    matches = Matches([0] * len(detections), [0] * len(detections), [0] * len(truths))
    for at, rival, overlap in overlapping(detections, truths, thresholds[0]):
        if detections[at].label == truths[rival].label:
            reached = (1 << bisect_right(thresholds, overlap)) - 1
            free = reached & ~matches.right[at]
            if truths[rival].is_crowd:
                matches.ignored[at] |= free
            else:
                matches.right[at] |= free & ~matches.found[rival]
                matches.found[rival] |= free
    return matches


def overlapping(
    detections: Sequence[Detection], truths: Sequence[TrueBox], least: float
) -> Iterator[tuple[int, int, float]]:
    """Both indices and the overlap: by falling confidence, and for each detection from its first choice to its last."""
    if not detections or not truths:
        return
    order = sorted(range(len(detections)), key=lambda at: -score_of(detections[at]))
    true_boxes, is_crowd = np.array([each.place for each in truths]), np.array([each.is_crowd for each in truths])
    true_areas = areas(true_boxes) if truths[0].area is None else np.array([each.area for each in truths])
    for start in range(0, len(order), ROWS_AT_ONCE):
        block = order[start : start + ROWS_AT_ONCE]
        overlaps, fits = _overlaps([detections[at] for at in block], true_boxes, true_areas, is_crowd)
        rows, columns = np.nonzero(overlaps >= least)
        for at in np.lexsort((-columns, -fits[rows, columns], is_crowd[columns], rows)).tolist():
            yield block[rows[at]], int(columns[at]), float(overlaps[rows[at], columns[at]])


def _overlaps(
    detections: list[Detection], truths: np.ndarray, true_areas: np.ndarray, is_crowd: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """And what a detection chooses by. A point overlaps every box that holds it fully, and chooses the smallest."""
    boxes = as_boxes(detections)
    shared, own = intersections(boxes, truths), areas(boxes)[:, None]
    overlaps = shared / np.maximum(np.where(is_crowd, own, own + true_areas - shared), 1e-12)
    overlaps[overlaps >= HIGHEST_IOU] = 1
    is_point = np.array([each.is_point for each in detections])[:, None]
    if not is_point.any():
        return overlaps, overlaps
    is_inside = ((truths[:, :2] <= boxes[:, None, :2]) & (boxes[:, None, :2] <= truths[:, 2:])).all(axis=-1)
    return np.where(is_point, is_inside, overlaps), np.where(is_point, -true_areas, overlaps)


@dataclass(frozen=True)
class Rates:
    """Precision is None where nothing was detected, and recall where there is nothing to find."""

    right: int
    false: int
    missed: int

    @property
    def precision(self) -> float | None:
        return _share(self.right, self.false)

    @property
    def recall(self) -> float | None:
        return _share(self.right, self.missed)

    @property
    def f1(self) -> float | None:
        return _share(2 * self.right, self.false + self.missed)

    def __add__(self, other: "Rates") -> "Rates":
        return Rates(self.right + other.right, self.false + other.false, self.missed + other.missed)


def _share(part: int, rest: int) -> float | None:
    return part / (part + rest) if part + rest else None


class Curve:
    def __init__(self, scores: np.ndarray, is_right: np.ndarray, true_boxes: int) -> None:
        """Of the detections in order of falling confidence."""
        self.scores, self.is_right, self.true_boxes = scores, is_right, true_boxes

    def rates(self, threshold: float = 0) -> Rates:
        kept = self.is_right[self.scores >= threshold]
        right = int(kept.sum())
        return Rates(right, len(kept) - right, self.true_boxes - right)

    def precisions(self, levels: np.ndarray = RECALL_LEVELS) -> np.ndarray:
        """At each level, the best precision with at least that recall. Their mean is the AP."""
        right = self.is_right.cumsum()
        best_from_here = np.maximum.accumulate((right / np.arange(1, len(right) + 1))[::-1])[::-1]
        return np.append(best_from_here, 0)[np.searchsorted(right / self.true_boxes, levels)]

    def threshold(self, precision: float | None = None) -> float | None:
        """That of the best F1, or of the best recall at this precision or the nearest. None with no detection."""
        if not len(self.scores):
            return None
        if not self.is_right.any():  # not 1, as nothing is known against a box that is surer than these
            return _shortest_between(self.scores[0], (self.scores[0] + 1) / 2)
        kept = np.flatnonzero(np.diff(self.scores, append=-1)) + 1  # a threshold cannot part equal scores
        right = self.is_right.cumsum()[kept - 1]
        if precision is None:
            merit = right / (kept + self.true_boxes)
        else:
            merit = right * (right / kept >= min(precision, (right / kept).max()))
        cut = kept[merit.argmax()]
        return 0.0 if cut == len(self.scores) else _shortest_between(self.scores[cut], self.scores[cut - 1])


@dataclass
class Tally:
    """One class's detections, in arrays, as there may be millions."""

    true_boxes: int = 0
    scores: "array[float]" = field(default_factory=lambda: array("d"))
    images: "array[int]" = field(default_factory=lambda: array("I"))  # the truth's order, which ranks equal scores
    right: "array[int]" = field(default_factory=lambda: array("H"))
    ignored: "array[int]" = field(default_factory=lambda: array("H"))

    def curves(self, bits: Iterable[int]) -> list[Curve]:
        order = np.lexsort((np.array(self.images), np.negative(self.scores)))
        scores, right, ignored = (np.array(column)[order] for column in (self.scores, self.right, self.ignored))
        counted = ((bit, ignored & bit == 0) for bit in bits)
        return [Curve(scores[kept], right[kept] & bit > 0, self.true_boxes) for bit, kept in counted]


def tally_image(
    tallies: Mapping[str, Tally],
    number: int,
    detections: Sequence[Detection],
    truths: Sequence[TrueBox],
    partly_boxed: Container[str | None],
    thresholds: Sequence[float],
) -> Matches:
    """Matches one image's boxes, and adds them to their classes. In a partly boxed class, no detection is false."""
    matches = match(detections, truths, thresholds)
    for at, each in enumerate(detections):
        if each.label in partly_boxed:
            matches.ignored[at] = ~matches.right[at] & 0xFFFF
        tally = tallies[each.label]
        tally.scores.append(score_of(each))
        tally.images.append(number)
        tally.right.append(matches.right[at])
        tally.ignored.append(matches.ignored[at])
    for box in truths:
        tallies[box.label].true_boxes += not box.is_crowd
    return matches


def _shortest_between(dropped: float, kept: float) -> float:
    """The decimal with the fewest digits that parts the two, so that the printed threshold is the one to type."""
    rounded = (math.floor(kept * 10**digits) / 10**digits for digits in range(1, 16))
    return next((each for each in rounded if dropped < each <= kept), float(kept))
