"""COCO's run-length masks. pycocotools decodes them in C that trusts its input, and a point needs no decoded mask."""

from bisect import bisect_right
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

LONGEST_RUN_BITS = 60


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
        if not (0 <= x < width and 0 <= y < height):
            return False
        return bisect_right(list(accumulate(self._runs())), int(x) * height + int(y)) % 2 == 1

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
