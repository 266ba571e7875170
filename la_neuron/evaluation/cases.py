"""The official evaluation's JSON Lines: images labelled with boxes or masks, and the same with predictions."""

import warnings
from bisect import bisect_right
from dataclasses import dataclass
from itertools import accumulate
from typing import Annotated, Any

from pydantic import AfterValidator, ConfigDict, Field, model_validator

from la_neuron.datasets.storage import Location, absolute, local_copy
from la_neuron.errors import InputError, LaNeuronWarning
from la_neuron.text_files import json_lines, text_lines
from la_neuron.validation import Schema, validated

LONGEST_RUN_BITS = 60

Box = tuple[float, float, float, float]
_Pixel = Annotated[float, Field(gt=-(2**31), lt=2**31)]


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


def _true_shape(shape: Any) -> "Box | Mask":
    if isinstance(shape, dict):
        return Mask.from_coco(shape)
    is_numbers = isinstance(shape, list | tuple) and all(type(at) in (int, float) and abs(at) < 2**31 for at in shape)
    if not is_numbers or len(shape) != 4:
        raise ValueError(f"should be a box of four numbers, [x1, y1, x2, y2], or a COCO RLE mask, not {shape!r:.60}")
    return tuple(shape)


def _box_or_point(place: tuple[float, ...]) -> tuple[float, ...]:
    if len(place) not in (2, 4):
        raise ValueError(f"should be [x1, y1, x2, y2] or [x, y], not {len(place)} numbers")
    return place


class Case(Schema):
    model_config = ConfigDict(extra="ignore", str_strip_whitespace=True)

    image_path: Annotated[str, Field(min_length=1)]
    dataset_name: str
    task_name: str
    gt: dict[str, list[Annotated[Any, AfterValidator(_true_shape)]]]
    categories: list[str] | None = None  # the official output leaves them out
    extracted_predictions: dict[str, list[Annotated[tuple[_Pixel, ...], AfterValidator(_box_or_point)]]] | None = None
    confidence: dict[str, list[float]] | None = None  # beside each prediction; the official output has none

    @model_validator(mode="before")
    @classmethod
    def _official_variations(cls, record: dict[str, Any]) -> dict[str, Any]:
        truth, categories = record.get("gt"), record.get("categories")
        masks = (truth if isinstance(truth, dict) and "gt_mask" in truth else record).get("gt_mask")
        if isinstance(masks, dict):
            record = record | {"gt": masks}
        if isinstance(categories, str):
            record = record | {"categories": categories.split(",")}
        return record

    @model_validator(mode="after")
    def _confidence_fits(self) -> "Case":
        if self.confidence is not None and _lengths(self.confidence) != _lengths(self.predictions):
            raise ValueError("confidence should hold one number for each of extracted_predictions")
        return self

    @property
    def predictions(self) -> dict[str, list[tuple[float, ...]]]:
        return self.extracted_predictions or {}

    @property
    def ignores_labels(self) -> bool:
        return "referring" in self.task_name.lower()

    @property
    def is_pointing(self) -> bool:
        has_masks = any(isinstance(shape, Mask) for shapes in self.gt.values() for shape in shapes)
        has_points = any(len(place) == 2 for places in self.predictions.values() for place in places)
        has_boxes = any(len(place) == 4 for places in self.predictions.values() for place in places)
        return "point" in self.task_name.lower() or has_masks or (has_points and not has_boxes)

    def truth_as_json(self) -> dict[str, list[Any]]:
        return {
            label: [shape.coco if isinstance(shape, Mask) else list(shape) for shape in shapes]
            for label, shapes in self.gt.items()
        }


def _lengths(lists: dict[str, list[Any]]) -> dict[str, int]:
    return {label: len(values) for label, values in lists.items()}


def read_cases(location: Location, needed: str) -> list[Case]:
    """`needed` is the key that every line must have: `categories` to run a model, or `extracted_predictions`."""
    cases, inverted = [], None
    with local_copy(absolute(location), InputError) as copy:
        for where, record in json_lines(text_lines(copy, str(location)), str(location)):
            case = validated(Case, record, InputError, where)
            if getattr(case, needed) is None:
                way_out = "Add them" if needed == "categories" else "To make predictions, name a model before the file"
                raise InputError(f"{where} has no {needed!r}. {way_out}")
            boxes = (shape for shapes in case.gt.values() for shape in shapes if not isinstance(shape, Mask))
            if inverted is None and any(x2 < x1 or y2 < y1 for x1, y1, x2, y2 in boxes):
                inverted = where
            cases.append(case)
    if not cases:
        raise InputError(f"{location} is empty. It should hold one JSON object for each labelled image")
    if inverted:
        message = f"{inverted} has a true box that ends before it starts. Boxes are x1, y1, x2, y2, not x, y, w, h"
        warnings.warn(message, LaNeuronWarning, stacklevel=2)
    return cases
