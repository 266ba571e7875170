"""How sharply the model placed a box, judged by the box's own size. Certainty is confidence times this."""

from collections.abc import Sequence

import numpy as np

from la_neuron.engine.decoding.logits import probability_near

SIDE_SHARE = 0.25  # moving two opposite edges inwards by this much of the side leaves an IoU of 0.5
POINT_TOLERANCE = 50  # thousandths, as a point has no size


def sharpness(coordinates: Sequence[tuple[int, np.ndarray]]) -> float | None:
    """The probability that every coordinate of a box or a point is within tolerance. None if they are neither.

    Each is a value, with the cumulative distribution that it was chosen from.
    """
    if len(coordinates) not in (2, 4):
        return None
    product = 1.0
    for index, (value, cumulative) in enumerate(coordinates):
        side = abs(value - coordinates[index - 2][0])
        tolerance = int(SIDE_SHARE * side) if len(coordinates) == 4 else POINT_TOLERANCE
        product *= probability_near(cumulative, value, tolerance)
    return product
