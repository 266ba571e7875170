"""How sharply the model placed a box, judged by the box's own size. Certainty is confidence times this."""

import math
from collections import deque

import numpy as np

from la_neuron.checkpoint.config import SpecialTokens
from la_neuron.decoding.sampling import LogitRow

SIDE_SHARE = 0.25  # moving two opposite edges inwards by this much of the side leaves an IoU of 0.5
POINT_TOLERANCE = 50  # thousandths, as a point has no size


class SharpnessMeter:
    """Keeps the open box's distributions, since its size is known only when it closes."""

    def __init__(self, markup: SpecialTokens) -> None:
        self._markup = markup
        self._open: deque[tuple[int, np.ndarray]] = deque(maxlen=4)  # not rows, which keep a pass's logits alive

    def add(self, token: int, row: LogitRow) -> float | None:
        """For the token that closes a box or a point: the probability that every coordinate is within tolerance."""
        markup, sharpness = self._markup, None
        if token in markup.coordinates:
            self._open.append((token - markup.coordinates.start, row.coordinate_probabilities()))
        elif token in (markup.box, markup.box_end):
            if token == markup.box_end and len(self._open) in (2, 4):
                sharpness = math.prod(map(self._within_tolerance, range(len(self._open))))
            self._open.clear()
        return sharpness

    def _within_tolerance(self, index: int) -> float:
        (value, probabilities), (opposite, _) = self._open[index], self._open[index - 2]
        tolerance = int(SIDE_SHARE * abs(value - opposite)) if len(self._open) == 4 else POINT_TOLERANCE
        return min(1.0, float(probabilities[max(0, value - tolerance) : value + tolerance + 1].sum(dtype=float)))
