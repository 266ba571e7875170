"""The one rule that turns deep and floating-point values into 8 bits. docs/reference/images.md states it."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from la_neuron.core.errors import ImageError

MOST_STRAYS = 12  # that touch each other, so a blot of 3×3 pixels is stray and an object of 4×4 is not
PIXELS_PER_STRAY = 16
NARROW_BAND = 1 / 8  # of the scale: it would give fewer than 32 grey levels
OVERSHOOT, OVERSHOOTING_SHARE = 0.2, 0.05  # resizing and sharpening leave a few floats a little outside their range
NO_DATA_BELOW = -9999  # maps mark their gaps with -9999, -32768 or the largest float
NO_DATA_SIZE = 1e30
BLOCK_PIXELS = 2**17  # the work is done in blocks of rows, so that it takes little memory beyond the image

USUAL_WHITES = (1, 255, 65535)
DEPTH_WHITES = tuple(2**bits - 1 for bits in range(8, 65))

Measure = Callable[[np.ndarray], np.ndarray]


def eight_bit(values: np.ndarray, declared_white: int | None = None) -> tuple[np.ndarray, list[str]]:
    """The pixels and any notice, from [height, width, channels], where a second or a fourth channel is alpha."""
    if values.dtype == np.uint8:
        return values, []
    if values.dtype == bool:
        return values * np.uint8(255), []
    colours = 1 if values.shape[2] < 3 else 3
    alpha = values[..., colours:]
    samples = _Samples(values[..., :colours], ignored=alpha[..., 0] == 0 if alpha.size and alpha.any() else None)
    black, white = _black_and_white(samples)
    if black == 0 and declared_white and white in DEPTH_WHITES:
        white = min(white, declared_white)
    pixels = np.empty(values.shape, np.uint8)
    _scale(samples.values, black, white, pixels[..., :colours])
    if alpha.size:
        _scale(alpha, 0, _opaque(_Samples(alpha), white), pixels[..., colours:])
    if black == 0 and white in (*USUAL_WHITES, declared_white):
        return pixels, []
    return pixels, [
        f"the image's values were stretched to 8 bits, with {black:,.7g} as black and {white:,.7g} as white. "
        "To choose the range yourself, pass 8-bit pixels"
    ]


@dataclass(frozen=True)
class _Samples:
    values: np.ndarray  # [height, width, channels]
    ignored: np.ndarray | None = None  # [height, width]: transparent pixels, and gaps in a map

    @property
    def are_floats(self) -> bool:
        return self.values.dtype.kind == "f"

    def highest(self, measure: Measure = np.positive, count_strays: bool = False) -> float:
        """Of `measure` over the channels, leaving out pixels that no neighbour matches and a few more. -inf if none."""
        strays = 0 if count_strays else min(MOST_STRAYS, math.prod(self.values.shape[:2]) // PIXELS_PER_STRAY)
        best = []
        for rows in _row_blocks(self.values):
            above = min(rows.start, 1)
            plane = self._measured(slice(rows.start - above, rows.stop + 1), measure)
            plane = np.minimum(plane, _highest_neighbour(plane)) if strays else plane
            best.append(_largest(plane[above : above + rows.stop - rows.start].ravel(), strays + 1))
        highest = float(_largest(np.concatenate(best), strays + 1).min())
        return self.highest(measure, count_strays=True) if strays and highest == -math.inf else highest

    def lowest(self) -> float:
        return 0 - self.highest(np.negative)

    def _measured(self, rows: slice, measure: Measure) -> np.ndarray:
        block = self.values[rows]
        channels = np.moveaxis(block, 2, 0).astype(np.result_type(block.dtype, np.float32), order="C")
        if self.are_floats:
            channels[np.abs(channels) > NO_DATA_SIZE] = np.nan
        if self.ignored is not None:
            channels[:, self.ignored[rows]] = np.nan
        return np.fmax(reduce(np.fmax, measure(channels)), -np.inf)

    def are_multiples_of(self, step: float) -> bool:
        tolerance = max(1e-6, float(np.finfo(self.values.dtype).eps)) if self.are_floats else 1e-6

        def excess(channels: np.ndarray) -> np.ndarray:
            steps = channels / step
            return np.abs(steps - np.rint(steps)) - tolerance * np.abs(steps)

        return (step == 1 and not self.are_floats) or self.highest(excess) <= 0


def _row_blocks(values: np.ndarray) -> Iterator[slice]:
    rows = max(1, BLOCK_PIXELS // values.shape[1])
    return (slice(top, top + rows) for top in range(0, len(values), rows))


def _highest_neighbour(plane: np.ndarray) -> np.ndarray:
    padded = np.pad(plane, 1, constant_values=-np.inf)
    beside = np.maximum(padded[:, :-2], padded[:, 2:])
    in_row = np.maximum(beside, padded[:, 1:-1])
    return np.maximum(beside[1:-1], np.maximum(in_row[:-2], in_row[2:]))


def _largest(values: np.ndarray, count: int) -> np.ndarray:
    return values if len(values) <= count else np.partition(values, -count)[-count:].copy()


def _black_and_white(samples: _Samples) -> tuple[float, float]:
    low, high = sorted((samples.lowest(), samples.highest()))
    if math.isinf(low):
        raise ImageError("pixel values should be numbers, not nan or infinity throughout")
    if low <= NO_DATA_BELOW and low < high:
        gaps = samples.values.max(axis=2) <= low
        rest = replace(samples, ignored=gaps if samples.ignored is None else gaps | samples.ignored)
        if 0 < high - (rest_low := rest.lowest()) < rest_low - low:
            samples, low = rest, rest_low
    if low == high == 0:  # specks on black are all that there is to go by
        high = samples.highest(count_strays=True)
    whites = USUAL_WHITES if samples.are_floats else USUAL_WHITES[1:]
    for white in whites:
        if low >= 0 and high <= white and samples.are_multiples_of(white / 255):  # 8-bit pixels in another form
            return 0, white
    white = next((each for each in (*whites[:-1], *DEPTH_WHITES[1:]) if _fits(samples, low, high, each)), 0)
    if low == high:
        return (0, white) if white else (low, low + abs(low))
    if high - low >= NARROW_BAND * white > 0 and (white == 1 or high > white / 2):
        return 0, white
    return low, high


def _fits(samples: _Samples, low: float, high: float, white: int) -> bool:
    if low.is_integer() and high.is_integer():
        return low >= 0 and high <= white
    half_level = white / 510
    beyond = max(-low, high - white)
    if beyond <= half_level or white not in USUAL_WHITES or beyond > OVERSHOOT * (high - low):
        return beyond <= half_level
    outside = np.count_nonzero((samples.values < -half_level) | (samples.values > np.float64(white + half_level)))
    return bool(outside <= OVERSHOOTING_SHARE * samples.values.size)


def _opaque(alpha: _Samples, white: float) -> float:
    """Alpha has a scale of its own: 12-bit colours may come with an alpha of 4,095 or of 65,535."""
    high = alpha.highest()
    high = high if high > 0 else alpha.highest(count_strays=True)
    if high in DEPTH_WHITES:
        return high
    if alpha.are_floats and high <= 1 + OVERSHOOT:
        return 1
    return next((each for each in sorted((255, white, 65535)) if high <= each * (1 + OVERSHOOT)), high)


def _scale(values: np.ndarray, black: float, white: float, out: np.ndarray) -> None:
    """In float64 whatever the type, so that equal values round alike. NaN becomes black."""
    for rows in _row_blocks(values):
        levels = np.fmin(np.fmax(values[rows].astype(np.float64), black), white)
        out[rows] = np.rint((levels - black) / (white - black) * 255)
