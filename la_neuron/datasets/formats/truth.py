"""What every reader returns: ground truth in one form, whichever tool wrote it."""

import base64
import io
import math
import re
import unicodedata
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from la_neuron.core.results.masks import Mask

MOST_MASK_PIXELS = 2**28
ELLIPSE_CORNERS = 64
SOURCES = "sources.jsonl"  # in a folder export: the map from its files back to their originals
NO_LABEL = "have a shape with no label"
NEVER_OPENED = "have no box, which in Label Studio's COCO and YOLO may mean that nobody opened them (its JSON tells)"

Size = tuple[float, float]

Place = tuple[float, ...]  # a point (x, y), a box (x1, y1, x2, y2) or a polygon (x1, y1, x2, y2, x3, y3, ...)


def xml_safe(label: str) -> str:
    """XML cannot hold a control character, even escaped, so it becomes Unicode's symbol for that character."""
    label = re.sub("[\0-\x08\x0b\x0c\x0e-\x1f]", lambda found: chr(0x2400 + ord(found[0])), label)
    return re.sub("[\ud800-\udfff\ufffe\uffff]", "\ufffd", label)


def loose(label: str) -> str:
    """Apart from case, width, underscores, spacing, and what XML cannot hold."""
    return " ".join(unicodedata.normalize("NFKC", xml_safe(label)).casefold().replace("_", " ").split())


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
    mask: Mask | None = None  # read only for corrections. Polygons are in the units of `place`: see `mask_on`


@dataclass(slots=True)
class TrueImage:
    name: str  # a path, as far as the file gives it
    boxes: list[TrueBox]
    size: Size | None = None  # of the image that they were drawn on, if the file says
    is_relative: bool = False  # whether places are shares of the sides, and not pixels
    judged: frozenset[str] | None = None  # the classes that were looked for here. `read_truth` always fills it
    not_exhaustive: frozenset[str] = frozenset()  # LVIS: classes of which only some objects are boxed
    content: tuple[str, str] | None = None  # the source's hash and `part_suffix`, where one of our exports tells them
    folder: str = ""  # where its annotations lie, which a relative name starts from
    file: Path | zipfile.Path | None = None  # the image itself, if it lies with its annotations
    is_upright: bool = False  # whether its boxes follow the EXIF rotation even where `size` does not

    def boxes_on(self, size: tuple[int, int]) -> list[TrueBox]:
        """In the pixels of that image, which may be a resized copy."""
        drawn_on = (1, 1) if self.is_relative else self.size or size
        if drawn_on == size:
            return self.boxes
        scales = (size[0] / drawn_on[0], size[1] / drawn_on[1]) * 2
        return [
            each._replace(place=tuple(map(math.prod, zip(each.place, scales, strict=False)))) for each in self.boxes
        ]

    def mask_on(self, box: TrueBox, size: tuple[int, int]) -> Mask | None:
        if box.mask is None:
            return None
        drawn_on: Any = (1, 1) if self.is_relative else self.size or size
        mask = (replace(box.mask, size=drawn_on) if box.mask.polygons else box.mask).resized(size)
        return replace(mask, size=size) if mask.area else None


@dataclass
class TruthSet:
    images: list[TrueImage] = field(default_factory=list)
    classes: list[str] | None = None  # None where the format has no list of them
    name: str = ""
    notes: list[str] = field(default_factory=list)  # sentences for the user, from reading and from pairing
    left_out: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))  # names, by the reason
    predicted: set[str] = field(default_factory=set)  # labels that the person was shown, and may have deleted

    def note_left_out(self) -> list[str]:
        """Moves `left_out` into the notes, and returns those notes."""
        notes = [
            f"{len(names):,} of the images in {self.name} {reason}, such as {names[0]!r:.200}. They are not used"
            for reason, names in self.left_out.items()
            if names
        ]
        self.left_out.clear()
        self.notes += notes
        return notes

    def all_classes(self) -> list[str]:
        boxed = (box.label for image in self.images for box in image.boxes)
        return list(dict.fromkeys(self.classes or []) | dict.fromkeys(boxed))


def bounds(corners: Sequence[float]) -> Place:
    """Of x1, y1, x2, y2, ... One pair stays a point."""
    if not corners or len(corners) % 2 or not all(abs(at) < 2**31 for at in corners):
        raise ValueError(f"{list(corners)!r:.60} are not the coordinates of a shape")
    xs, ys = corners[0::2], corners[1::2]
    return tuple(corners) if len(corners) == 2 else (min(xs), min(ys), max(xs), max(ys))


def outline(*polygons: Sequence[float]) -> Mask | None:
    """Of those that have three corners or more."""
    drawn = tuple(tuple(map(float, each)) for each in polygons if len(each) >= 6)
    for each in drawn:
        bounds(each)  # which refuses what is no shape
    return Mask((1, 1), polygons=drawn) if drawn else None


def mask_size(size: Size | None) -> tuple[int, int]:
    """Of an image with a mask of pixels, which will be unpacked."""
    if size is None or not 1 <= int(size[0]) * int(size[1]) <= MOST_MASK_PIXELS:
        raise ValueError(f"a mask needs the size of its image, of at most {MOST_MASK_PIXELS:,} pixels")
    return int(size[0]), int(size[1])


def png_pixels(encoded: str, channel: str = "L") -> np.ndarray:
    """Of a mask in base64, alone or in a data URL."""
    try:
        with Image.open(io.BytesIO(base64.b64decode(encoded.rpartition(",")[2])), formats=["PNG"]) as image:
            return np.asarray(image.convert("L") if channel == "L" else image.getchannel(channel))
    except (OSError, SyntaxError, Image.DecompressionBombError):
        raise ValueError("a bitmask is no PNG image") from None


def turned(box: Iterable[float], degrees: float, pivot: Sequence[float] | None = None) -> Place:
    """Its corners, turned about its centre unless a pivot is given. An upright box stays a box, and has no outline."""
    x1, y1, x2, y2 = box
    if not degrees:
        return x1, y1, x2, y2
    return _turned([(x1, y1), (x2, y1), (x2, y2), (x1, y2)], degrees, pivot or ((x1 + x2) / 2, (y1 + y2) / 2))


def ellipse(x: float, y: float, across: float, down: float, degrees: float) -> Place:
    angles = (math.tau * step / ELLIPSE_CORNERS for step in range(ELLIPSE_CORNERS))
    return _turned([(x + across * math.cos(each), y + down * math.sin(each)) for each in angles], degrees, (x, y))


def _turned(corners: list[tuple[float, float]], degrees: float, pivot: Sequence[float]) -> Place:
    turn, centre = complex(math.cos(math.radians(degrees)), math.sin(math.radians(degrees))), complex(*pivot)
    moved = ((complex(*each) - centre) * turn + centre for each in corners)
    return tuple(at for corner in moved for at in (corner.real, corner.imag))


def ellipse_bounds(x: float, y: float, across: float, down: float, degrees: float) -> Place:
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    across, down = math.hypot(across * cos, down * sin), math.hypot(across * sin, down * cos)
    return bounds((x - across, y - down, x + across, y + down))


def stated_size(width: Any, height: Any) -> Size | None:
    size = float(width or 0), float(height or 0)
    return size if all(0 < side < 2**31 for side in size) else None
