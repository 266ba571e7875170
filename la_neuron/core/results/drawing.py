"""Draws boxes, points and masks, in strokes that scale with the image and with captions that keep apart."""

import math
import re
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from decimal import ROUND_DOWN, Decimal
from typing import Annotated, Any

import numpy as np
from PIL import Image, ImageColor, ImageDraw
from pydantic import AfterValidator, Field, ValidationError, ValidatorFunctionWrapHandler, WrapValidator

from la_neuron.core.images.picture import as_picture
from la_neuron.core.images.sizing import Size
from la_neuron.core.results.boxes import UNMATCHED_LABEL, Detection, is_unmatched
from la_neuron.core.results.fonts import font_for
from la_neuron.core.results.masks import Mask
from la_neuron.core.validation import Schema

# Dark enough for white letters.
COLOURS = ("#c2185b", "#1565c0", "#2e7d32", "#bf5f00", "#6a1b9a", "#00838f", "#c62828", "#4e342e", "#37474f", "#827717")
UNMATCHED_COLOUR = "#757575"
SMALLEST_SIDE = 320  # a smaller image is enlarged, or its captions would hide it
LONGEST_CAPTION = 40
ROOMY_LETTERS = 250  # in all captions: past this they shrink, or they would hide the image and each other
SMALLEST_UNIT = 0.75  # letters of 10 pixels
MOST_DECIMALS = 6  # a float32 probability has few more
MOST_COUNTS = 8  # classes in a video's corner
CELL = 4  # pixels a side: captions keep apart on a grid this fine
BRIGHT = 150  # of 255: a plate brighter than this gets black letters
MASK_OPACITY = 128  # of 255

_TOKENS = re.compile(r"<(?:\d{1,4}|/?(?:box|ref|c|img)|null|text_mask|switch|IMG_CONTEXT|\|\w+\|)>")

Place = Sequence[float]  # left, top, right, bottom


def _colour_name(name: str) -> str:
    ImageColor.getrgb(name)  # raises ValueError
    return name


_Channel = Annotated[int, Field(ge=0, le=255)]
Colour = Annotated[str, AfterValidator(_colour_name)] | tuple[_Channel, _Channel, _Channel]


def _colours(given: object, validate: ValidatorFunctionWrapHandler) -> object:
    """One fault, where pydantic would list one for each form."""
    try:
        return validate(given)
    except ValidationError:
        forms = "a name, #rrggbb, (red, green, blue) from 0 to 255, or a dictionary of those by label"
        raise ValueError(f"give {forms}, not {given!r:.200}") from None


class DrawOptions(Schema):
    labels: bool = Field(default=True, description="write each detection's label")
    confidence: bool = Field(default=True, description="write each detection's confidence")
    line_width: Annotated[int, Field(ge=1, le=1000)] | None = Field(
        default=None, description="in pixels (default: follows the image's size)"
    )
    font_size: Annotated[int, Field(ge=4, le=1000)] | None = Field(
        default=None, description="in pixels (default: follows the image's size and the number of captions)"
    )
    colours: Annotated[Colour | Mapping[str, Colour] | None, WrapValidator(_colours)] = Field(
        default=None, description="one for all, or one for each label: a name, #rrggbb or (red, green, blue)"
    )


def confidence_text(confidence: float) -> str:
    """Rounded down, so that a box passes a threshold of what it shows. Above 0.995, boxes differ in their nines."""
    decimals = next((count for count in range(2, MOST_DECIMALS) if round(confidence, count) < 1), MOST_DECIMALS)
    last_place = Decimal(10) ** -(decimals if confidence < 1 else 2)
    return str(Decimal(str(confidence)).quantize(last_place, ROUND_DOWN))


def percent_text(share: float) -> str:
    """One decimal, never rounded up to a whole number: 99.96 is not perfect, and 89.96 misses a goal of 90."""
    percent = round(100 * share, 9)  # 100 * 0.29 is just under 29
    return f"{min(percent, math.floor(percent) + 0.9):.1f}"


def label_text(detection: Detection, classes: Sequence[str]) -> str:
    return f"{detection.label} {UNMATCHED_LABEL}".lstrip() if is_unmatched(detection, classes) else detection.label


def draw(
    detections: Sequence[Detection], classes: Sequence[str], image_size: Size, image: Any, options: DrawOptions
) -> Image.Image:
    """`image` may be a resized copy of the one that `image_size` and the detections refer to."""
    canvas = as_picture(image).upright
    zoom = -(-SMALLEST_SIDE // max(canvas.size))
    canvas = canvas.resize((canvas.width * zoom, canvas.height * zoom), Image.Resampling.NEAREST)
    scales = (canvas.width / image_size[0], canvas.height / image_size[1]) * 2
    captions = [_captions(each, is_unmatched(each, classes), options) for each in detections]
    colours = [_colour(each, is_unmatched(each, classes), options) for each in detections]
    crowding = max(1.0, sum(len(whole) for whole, _ in captions) / ROOMY_LETTERS)
    unit = max(SMALLEST_UNIT, _unit(canvas) / crowding**0.5)
    stroke = options.line_width or round(2 * unit)
    for each, colour in zip(detections, colours, strict=True):
        if each.mask:
            _tint(canvas, each.mask, colour)
    pen = ImageDraw.Draw(canvas)
    places = []
    for each, colour in zip(detections, colours, strict=True):
        place = [at * scale for at, scale in zip(each.coordinates, scales, strict=False)]
        if each.is_point:
            (x, y), radius = place, 3 * stroke
            place = [x - radius, y - radius, x + radius, y + radius]
            pen.ellipse(place, fill=colour, outline="white", width=stroke)
        else:
            place = [*map(min, place[:2], place[2:]), *map(max, place[:2], place[2:])]
            pen.rectangle([place[0] - 1, place[1] - 1, place[2] + 1, place[3] + 1], outline="white", width=stroke + 2)
            pen.rectangle(place, outline=colour, width=stroke)
        places.append(place)
    plates = _Plates(canvas, options.font_size or round(14 * unit))  # last, so that no line crosses one
    for index in _by_need(detections):
        for text in filter(None, captions[index]):
            if plates.write(text, colours[index], places[index]):
                break
    return canvas


def _tint(canvas: Image.Image, mask: Mask, colour: Colour) -> None:
    patch, left, top = mask.resized(canvas.size).patch()
    if patch.size:
        canvas.paste(colour, (left, top), Image.fromarray(patch * np.uint8(MASK_OPACITY)))


def draw_counts(canvas: Image.Image, counts: Mapping[str, int]) -> None:
    """Lists the largest counts in the bottom left corner, where captions seldom are."""
    ranked = sorted(counts.items(), key=lambda each: (-each[1], each[0]))
    rows = [f"{_short(name)}: {count:,}" for name, count in ranked[:MOST_COUNTS]]
    if others := ranked[MOST_COUNTS:]:
        rows.append(f"others: {sum(count for _, count in others):,}")
    _Plates(canvas, round(14 * _unit(canvas))).write("\n".join(rows), "black", (0, canvas.height) * 2)


def _unit(canvas: Image.Image) -> float:
    """Strokes and letters grow with the image by this factor."""
    return max(1.0, (canvas.width * canvas.height) ** 0.5 / 600)


class _Plates:
    """Captions on coloured plates, each beside its box where no other plate is."""

    def __init__(self, canvas: Image.Image, font_size: int) -> None:
        self._pen, self._size, self._font_size = ImageDraw.Draw(canvas), canvas.size, font_size
        self._taken = np.zeros((canvas.height // CELL + 1, canvas.width // CELL + 1), bool)

    def write(self, text: str, fill: Colour, box: Place) -> bool:
        """False if there is no room."""
        font, margin = font_for(text, self._font_size), self._font_size / 7
        left, top, right, bottom = self._pen.textbbox((0, 0), text, font=font)
        width, height = right - left + 2 * margin, bottom - top + 2 * margin
        corners = [
            (max(0, min(x, self._size[0] - width)), max(0, min(y, self._size[1] - height)))
            for y in (box[1] - height, box[1], box[3] - height, box[3])  # above, inside its top or bottom, or below
            for x in (box[0], box[2] - width)
        ]
        middle = (box[1] + box[3]) / 2  # a plate across it would hide a point or a small box, so that comes last
        for x, y in sorted(corners, key=lambda corner: corner[1] <= middle <= corner[1] + height):
            cells = self._taken[_cells(y, height), _cells(x, width)]
            if not cells.any():
                cells.fill(True)
                self._pen.rectangle([x, y, x + width, y + height], fill=fill)
                self._pen.text((x + margin - left, y + margin - top), text, fill=_ink_on(fill), font=font)
                return True
        return False


def _cells(start: float, length: float) -> slice:
    return slice(int(start // CELL), math.ceil((start + length + 1) / CELL))


def _ink_on(fill: Colour) -> str:
    return "black" if np.asarray(Image.new("RGB", (1, 1), fill).convert("L")).item() > BRIGHT else "white"


def _by_need(detections: Sequence[Detection]) -> list[int]:
    """The order in which captions get their room. Labels take turns, so that each colour is named somewhere."""
    seen: Counter[str] = Counter()
    turns = {}
    for index in sorted(range(len(detections)), key=lambda index: -(detections[index].confidence or 0)):
        seen[detections[index].label] += 1
        turns[index] = seen[detections[index].label]
    return sorted(turns, key=turns.__getitem__)


def _colour(detection: Detection, unmatched: bool, options: DrawOptions) -> Colour:
    if chosen := options.colours.get(detection.label) if isinstance(options.colours, Mapping) else options.colours:
        return chosen
    if unmatched:
        return UNMATCHED_COLOUR
    index = detection.class_id if detection.track_id is None else detection.track_id  # so that a swap of ids shows
    if index is None:
        index = zlib.crc32(detection.label.encode(errors="replace"))
    return COLOURS[index % len(COLOURS)]


def _short(label: str) -> str:
    label = " ".join("".join(letter if letter.isprintable() else " " for letter in label).split())
    return label if len(label) <= LONGEST_CAPTION else label[: LONGEST_CAPTION - 3] + "..."


def _captions(each: Detection, unmatched: bool, options: DrawOptions) -> list[str]:
    """The whole one, and one for a tight spot."""
    track = "" if each.track_id is None else f"#{each.track_id}"
    label = each.label if each.class_id is not None else _TOKENS.sub(" ", each.label)  # an answer that strayed
    label = f"{_short(label)} {UNMATCHED_LABEL if unmatched else ''}".strip() if options.labels else ""
    confidence = confidence_text(each.confidence) if options.confidence and each.confidence is not None else ""
    return [" ".join(filter(None, (track, label, confidence))), track or label]
