"""Draws boxes and points, in strokes that scale with the image and a font that can write their labels."""

import os
import shutil
import subprocess
import warnings
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

from PIL import Image, ImageDraw, ImageFont

from la_neuron.errors import LaNeuronWarning
from la_neuron.inputs.picture import as_picture
from la_neuron.results.boxes import Detection

# Dark enough for white letters.
COLOURS = ("#c2185b", "#1565c0", "#2e7d32", "#bf5f00", "#6a1b9a", "#00838f", "#c62828", "#4e342e", "#37474f", "#827717")
SMALLEST_SIDE = 320  # a smaller image is enlarged, or its captions would hide it
LONGEST_CAPTION = 40
ROOMY_LETTERS = 250  # in all captions: past this they shrink, or they would hide the image and each other
MOST_DECIMALS = 6  # a float32 probability has few more
MOST_COUNTS = 8  # classes in a video's corner

FONT_VARIABLE = "LA_NEURON_FONT"
WIDE_FONTS = (  # Pillow looks for these in the system's font folders
    "DejaVuSans.ttf",
    "NotoSansCJK-Regular.ttc",
    "wqy-microhei.ttc",
    "wqy-zenhei.ttc",
    "Arial Unicode.ttf",
    "Hiragino Sans GB.ttc",
    "msyh.ttc",
    "malgun.ttf",
)
NOT_A_CHARACTER = "\uffff"  # every font draws its "missing" glyph for it

Font = ImageFont.FreeTypeFont | ImageFont.ImageFont


def confidence_text(confidence: float) -> str:
    """Two decimals, or as many as keep it below 1: most boxes are above 0.995, and they differ in their nines."""
    shown = min(confidence, 1 - 10**-MOST_DECIMALS) if confidence < 1 else confidence
    decimals = next((count for count in range(2, MOST_DECIMALS + 1) if round(shown, count) < 1), 2)
    return f"{shown:.{decimals}f}"


def draw(detections: Sequence[Detection], image_size: tuple[int, int], image: Any) -> Image.Image:
    """`image` may be a resized copy of the one that `image_size` and the detections refer to."""
    canvas = as_picture(image).upright
    zoom = -(-SMALLEST_SIDE // max(canvas.size))
    canvas = canvas.resize((canvas.width * zoom, canvas.height * zoom), Image.Resampling.NEAREST)
    scales = (canvas.width / image_size[0], canvas.height / image_size[1]) * 2
    captions = [_caption(each) for each in detections]
    crowding = max(1.0, sum(map(len, captions)) / ROOMY_LETTERS)
    unit = max(1.0, (canvas.width * canvas.height / crowding) ** 0.5 / 600)
    stroke = round(2 * unit)
    pen = ImageDraw.Draw(canvas)
    corners = []
    for each in detections:
        place = [at * scale for at, scale in zip(each.coordinates, scales, strict=False)]
        if each.is_point:
            (x, y), radius = place, 3 * stroke
            place = [x - radius, y - radius, x + radius, y + radius]
            pen.ellipse(place, fill=_colour(each), outline="white", width=stroke)
        else:
            place = [*map(min, place[:2], place[2:]), *map(max, place[:2], place[2:])]
            pen.rectangle([place[0] - 1, place[1] - 1, place[2] + 1, place[3] + 1], outline="white", width=stroke + 2)
            pen.rectangle(place, outline=_colour(each), width=stroke)
        corners.append((place[0], place[1]))
    for each, caption, corner in zip(detections, captions, corners, strict=True):  # last, so that no line crosses one
        if caption:
            _write(pen, caption, _colour(each), corner, canvas.width, unit)
    return canvas


def draw_counts(canvas: Image.Image, counts: Mapping[str, int]) -> None:
    """Lists the largest counts in the bottom left corner, where captions seldom are."""
    ranked = sorted(counts.items(), key=lambda each: (-each[1], each[0]))
    rows = [f"{_short(name)}: {count:,}" for name, count in ranked[:MOST_COUNTS]]
    if others := ranked[MOST_COUNTS:]:
        rows.append(f"others: {sum(count for _, count in others):,}")
    unit = max(1.0, (canvas.width * canvas.height) ** 0.5 / 600)
    _write(ImageDraw.Draw(canvas), "\n".join(rows), "black", (0, canvas.height), canvas.width, unit)


def _colour(detection: Detection) -> str:
    index = detection.class_id if detection.track_id is None else detection.track_id  # so that a swap of ids shows
    if index is None:
        index = zlib.crc32(detection.label.encode(errors="replace"))
    return COLOURS[index % len(COLOURS)]


def _short(label: str) -> str:
    label = " ".join("".join(letter if letter.isprintable() else " " for letter in label).split())
    return label if len(label) <= LONGEST_CAPTION else label[: LONGEST_CAPTION - 3] + "..."


def _caption(each: Detection) -> str:
    track = "" if each.track_id is None else f"#{each.track_id}"
    confidence = "" if each.confidence is None else confidence_text(each.confidence)
    return " ".join(filter(None, (track, _short(each.label), confidence)))


def _write(pen: ImageDraw.ImageDraw, text: str, fill: str, corner: Sequence[float], width: int, unit: float) -> None:
    """On a plate that stands on `corner`."""
    font, margin = font_for(text, round(14 * unit)), 2 * unit
    left, top, right, bottom = pen.textbbox((0, 0), text, font=font)
    box_width, box_height = right - left + 2 * margin, bottom - top + 2 * margin
    x, y = max(0, min(corner[0], width - box_width)), max(0, corner[1] - box_height)
    pen.rectangle([x, y, x + box_width, y + box_height], fill=fill)
    pen.text((x + margin - left, y + margin - top), text, fill="white", font=font)


def font_for(text: str, size: int) -> Font:
    name, complete = _font_name("".join(sorted({letter for letter in text if not letter.isascii()})))
    if not complete:
        warnings.warn(
            "no installed font has every character of a label, so some are drawn as boxes. "
            f"Install one (fonts-noto-cjk on Debian and Ubuntu), or set {FONT_VARIABLE} to a font file",
            LaNeuronWarning,
            stacklevel=4,
        )
    return _load(name, size)


@lru_cache(maxsize=64)
def _load(name: str | None, size: int) -> Font:
    return ImageFont.load_default(size) if name is None else ImageFont.truetype(name, size)


@lru_cache(maxsize=1024)
def _font_name(letters: str) -> tuple[str | None, bool]:
    for name in _candidates(letters):
        with suppress(OSError):
            font = _load(name, 16)
            missing = bytes(font.getmask(NOT_A_CHARACTER))
            if all(bytes(font.getmask(letter)) != missing for letter in letters):
                return name, True
    return None, False


def _candidates(letters: str) -> Iterator[str | None]:
    if FONT_VARIABLE in os.environ:
        yield os.environ[FONT_VARIABLE]
    yield None  # Pillow's own, which has little beyond ASCII
    yield from WIDE_FONTS
    if shutil.which("fc-list"):
        charset = " ".join(f"{ord(letter):x}" for letter in letters)
        listed = subprocess.run(["fc-list", "-f", "%{file}\n", f":charset={charset}"], capture_output=True, text=True)
        yield from sorted(listed.stdout.splitlines())
