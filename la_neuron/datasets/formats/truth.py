"""What every reader returns: ground truth in one form, whichever tool wrote it."""

import math
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

UNMATCHED_LABEL = "(unmatched)"  # what a labelling tool is given for a box of no class

Size = tuple[float, float]

Place = tuple[float, ...]  # a point (x, y), a box (x1, y1, x2, y2) or a polygon (x1, y1, x2, y2, x3, y3, ...)


def loose(label: str) -> str:
    """Apart from case, underscores and spacing."""
    return " ".join(unicodedata.normalize("NFC", label).casefold().replace("_", " ").split())


def class_finder(classes: Iterable[str]) -> Callable[[str], str | None]:
    """Gives the class that a label names: exactly, or else loosely."""
    exact = dict.fromkeys(classes)
    alike = {loose(name): name for name in reversed(exact)}
    return cache(lambda label: label if label in exact else alike.get(loose(label)))


class TrueBox(NamedTuple):
    label: str
    place: Place  # x1, y1, x2, y2, or a point's x, y
    is_crowd: bool = False
    text: str = ""  # what it says, where the class is text
    area: float | None = None  # width times height as written, where IoU must round as it does in the official code


@dataclass(slots=True)
class TrueImage:
    name: str  # a path, as far as the file gives it
    boxes: list[TrueBox]
    size: Size | None = None  # of the image that they were drawn on, if the file says
    is_relative: bool = False  # whether places are shares of the sides, and not pixels
    judged: frozenset[str] | None = None  # the classes that were looked for here. None: all of the set's
    not_exhaustive: frozenset[str] = frozenset()  # LVIS: classes of which only some objects are boxed
    content: tuple[str, str] | None = None  # the source's hash and `part_suffix`, where one of our exports tells them

    def boxes_on(self, size: tuple[int, int]) -> list[TrueBox]:
        """In the pixels of that image, which may be a resized copy."""
        drawn_on = (1, 1) if self.is_relative else self.size or size
        if drawn_on == size:
            return self.boxes
        scales = (size[0] / drawn_on[0], size[1] / drawn_on[1]) * 2
        return [
            each._replace(place=tuple(map(math.prod, zip(each.place, scales, strict=False)))) for each in self.boxes
        ]

    def is_turned(self, size: tuple[int, int]) -> bool:
        """Some tools ignore EXIF orientation. Their boxes then lie elsewhere than ours."""
        return self.size == size[::-1] != size


@dataclass
class TruthSet:
    images: list[TrueImage] = field(default_factory=list)
    classes: list[str] | None = None  # None where the format has no list of them
    unread: Counter[str] = field(default_factory=Counter)  # what was passed over, by kind
    name: str = ""

    def all_classes(self) -> list[str]:
        boxed = (box.label for image in self.images for box in image.boxes)
        return list(dict.fromkeys(self.classes or []) | dict.fromkeys(boxed))


def bounds(corners: Sequence[float]) -> Place:
    """Of x1, y1, x2, y2, ... One pair stays a point."""
    if not corners or len(corners) % 2 or not all(abs(at) < 2**31 for at in corners):
        raise ValueError(f"{list(corners)!r:.60} are not the coordinates of a shape")
    xs, ys = corners[0::2], corners[1::2]
    return tuple(corners) if len(corners) == 2 else (min(xs), min(ys), max(xs), max(ys))


def turned_bounds(box: Iterable[float], degrees: float, pivot: Sequence[float]) -> Place:
    x1, y1, x2, y2 = box
    if not degrees:
        return bounds((x1, y1, x2, y2))
    turn, centre = complex(math.cos(math.radians(degrees)), math.sin(math.radians(degrees))), complex(*pivot)
    corners = [(complex(x, y) - centre) * turn + centre for x in (x1, x2) for y in (y1, y2)]
    return bounds([at for corner in corners for at in (corner.real, corner.imag)])
