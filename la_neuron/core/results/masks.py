"""An object's mask: polygons as they were drawn, or pixels in COCO's run-length encoding (RLE)."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

DEFAULT_SAM = "facebook/sam2.1-hiera-tiny"
LONGEST_RUN_BITS = 60

Corners = tuple[float, ...]  # x1, y1, x2, y2, ...


@dataclass(frozen=True)
class Mask:
    """It has `counts` or `polygons`. Only `pixels` makes an array of the whole image."""

    size: tuple[int, int]  # width and height of the image
    counts: str = field(default="", repr=False)
    polygons: tuple[Corners, ...] = field(default=(), repr=False)
    made_from: tuple[str, int] | None = None  # in a result: the model, and a checksum of the image

    @classmethod
    def from_coco(cls, coco: dict[str, Any]) -> "Mask":
        size, counts = coco.get("size"), coco.get("counts")
        if not (_are_counts(size) and len(size or []) == 2 and (isinstance(counts, str) or _are_counts(counts))):
            raise ValueError('a mask should be COCO RLE: {"size": [height, width], "counts": ...}')
        runs, (height, width) = _decoded(counts) if isinstance(counts, str) else coco["counts"], coco["size"]
        if not _are_counts(runs) or sum(runs) != height * width:
            raise ValueError("the mask's counts do not add up to its size")
        return cls((width, height), counts if isinstance(counts, str) else _encoded(runs))

    @classmethod
    def from_patch(cls, patch: np.ndarray, left: int, top: int, size: tuple[int, int]) -> "Mask":
        """From the pixels of a part of the image. What juts out of the image is cut off."""
        inside = patch[max(0, -top) : max(0, size[1] - top), max(0, -left) : max(0, size[0] - left)].astype(bool)
        columns, rows = np.nonzero(np.diff(inside.T, axis=1, prepend=False, append=False))
        edges, times = np.unique((columns + max(0, left)) * size[1] + rows + max(0, top), return_counts=True)
        runs = np.diff([0, *edges[times == 1].tolist(), size[0] * size[1]]).tolist()  # a run may go on in a new column
        return cls(size, _encoded(runs if runs[-1] else runs[:-1]))

    @classmethod
    def from_pixels(cls, pixels: np.ndarray) -> "Mask":
        return cls.from_patch(pixels, 0, 0, (pixels.shape[1], pixels.shape[0]))

    @classmethod
    def from_box(cls, box: Sequence[float], size: tuple[int, int]) -> "Mask":
        """At least a pixel, as a crop is."""
        corners, sides = np.reshape(box, (2, 2)), np.array(size)
        start = corners.min(axis=0).round().clip(0, sides - 1).astype(int)
        width, height = corners.max(axis=0).round().clip(start + 1, sides).astype(int) - start
        return cls.from_patch(np.ones((height, width), bool), start[0], start[1], size)

    def to_coco(self) -> dict[str, Any] | list[list[float]]:
        if self.polygons:
            return [list(each) for each in self.polygons]
        return {"size": list(self.size[::-1]), "counts": self.counts}

    @property
    def area(self) -> float:
        return self.shape().area if self.polygons else sum(_decoded(self.counts)[1::2])

    def bounds(self) -> Corners | None:
        """None if it is empty."""
        corners = [at for each in self.polygons for at in each]
        height, ends = self.size[1], list(accumulate(_decoded(self.counts)))
        for start, end in zip(ends[0::2], ends[1::2], strict=False):
            if end > start:
                (left, top), (right, bottom) = divmod(start, height), divmod(end - 1, height)
                corners += (left, top, left + 1, bottom + 1) if left == right else (left, 0, right + 1, height)
        xs, ys = corners[0::2], corners[1::2]
        return (min(xs), min(ys), max(xs), max(ys)) if corners else None

    def contains(self, x: float, y: float) -> bool:
        (width, height), column, row = self.size, int(x), int(y)
        if not (0 <= column < width and 0 <= row < height):
            return False
        if self.polygons:
            return bool(self.pixels()[row, column])
        return bisect_right(list(accumulate(_decoded(self.counts))), column * height + row) % 2 == 1

    def patch(self) -> tuple[np.ndarray, int, int]:
        """The pixels within its bounds, and their left and top."""
        box = np.clip(self.bounds() or (0, 0, 0, 0), 0, self.size * 2)
        left, top, right, bottom = map(int, (*np.floor(box[:2]), *np.ceil(box[2:])))
        if self.polygons:
            canvas = Image.new("1", (right - left, bottom - top))
            for each in self.polygons:
                ImageDraw.Draw(canvas).polygon((np.reshape(each, (-1, 2)) - (left, top)).ravel().tolist(), fill=1)
            return np.asarray(canvas, np.uint8).reshape(canvas.size[::-1]) > 0, left, top
        height = self.size[1]
        runs = np.diff(np.cumsum([0, *_decoded(self.counts)]).clip(left * height, right * height))
        return np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(-1, height).T[top:bottom], left, top

    def pixels(self) -> np.ndarray:
        """Booleans, [height, width]."""
        whole, (patch, left, top) = np.zeros(self.size[::-1], bool), self.patch()
        whole[top : top + patch.shape[0], left : left + patch.shape[1]] = patch
        return whole

    def shape(self) -> Any:
        """A shapely MultiPolygon, with its holes. Around pixels it follows their edges."""
        import shapely

        if self.polygons:
            pieces = [shapely.make_valid(shapely.Polygon(np.reshape(each, (-1, 2)))) for each in self.polygons]
        else:
            patch, left, top = self.patch()
            rows, columns = np.nonzero(np.diff(patch, axis=1, prepend=False, append=False))
            pieces = shapely.box(columns[0::2] + left, rows[0::2] + top, columns[1::2] + left, rows[0::2] + top + 1)
        parts = shapely.get_parts(shapely.union_all(pieces))
        return shapely.MultiPolygon([each for each in parts if each.area])

    def resized(self, size: tuple[int, int]) -> "Mask":
        """For a copy of the image that has this size."""
        if size == self.size:
            return self
        if self.polygons:
            scaled = (np.reshape(each, (-1, 2)) * np.divide(size, self.size) for each in self.polygons)
            return replace(self, size=size, polygons=tuple(tuple(each.ravel().tolist()) for each in scaled))
        patch, *corner = self.patch()
        starts, nearest = [], []
        for new, old, start, length in zip(size, self.size, corner, patch.shape[::-1], strict=True):
            sources = ((np.arange(new) + 0.5) * old / new).astype(int) - start
            starts.append(int((sources < 0).sum()))
            nearest.append(sources[(sources >= 0) & (sources < length)])
        return Mask.from_patch(patch[np.ix_(nearest[1], nearest[0])], starts[0], starts[1], size)


def united(first: Mask, second: Mask) -> Mask:
    """Of two pieces of one object. Polygons stay polygons, unless the other piece is pixels."""
    if first.polygons and second.polygons:
        return replace(first, polygons=first.polygons + second.polygons)
    size = second.size if first.polygons else first.size
    return Mask.from_pixels(replace(first, size=size).pixels() | replace(second, size=size).pixels())


def _encoded(runs: Sequence[int]) -> str:
    letters = []
    for index, run in enumerate(runs):
        value, has_more = run - (runs[index - 2] if index > 2 else 0), True
        while has_more:
            value, code = value >> 5, value & 31
            has_more = value != (-1 if code & 16 else 0)
            letters.append(48 + code + 32 * has_more)
    return bytes(letters).decode()


def _decoded(counts: Iterable[str]) -> list[int]:
    """Down each column in turn, outside and inside by turns."""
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
