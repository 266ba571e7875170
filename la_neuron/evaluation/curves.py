"""A class's precision and recall at every confidence threshold, and the figures that are read from them."""

import math
from dataclasses import dataclass

import numpy as np

RECALL_LEVELS = np.linspace(0, 1, 101)  # COCO's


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

    def precisions(self) -> np.ndarray:
        """At each of `RECALL_LEVELS`, the best precision with at least that recall. Their mean is the AP."""
        right = self.is_right.cumsum()
        best_from_here = np.maximum.accumulate((right / np.arange(1, len(right) + 1))[::-1])[::-1]
        return np.append(best_from_here, 0)[np.searchsorted(right / self.true_boxes, RECALL_LEVELS)]

    def threshold(self, precision: float | None = None) -> float | None:
        """That of the best F1, or of the best recall at this precision. None if no threshold gives it."""
        if not self.is_right.any():
            return None
        kept = np.flatnonzero(np.diff(self.scores, append=-1)) + 1  # a threshold cannot part equal scores
        right = self.is_right.cumsum()[kept - 1]
        merit = right / (kept + self.true_boxes) if precision is None else right * (right / kept >= precision)
        if not merit.any():
            return None
        cut = kept[merit.argmax()]
        return 0.0 if cut == len(self.scores) else _shortest_between(self.scores[cut], self.scores[cut - 1])


def _shortest_between(dropped: float, kept: float) -> float:
    """The decimal with the fewest digits that parts the two, so that the printed threshold is the one to type."""
    rounded = (math.floor(kept * 10**digits) / 10**digits for digits in range(1, 16))
    return next((each for each in rounded if dropped < each <= kept), float(kept))
