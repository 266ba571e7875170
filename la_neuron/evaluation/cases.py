"""The official evaluation's JSON Lines: labelled images going in, and the same with predictions coming out."""

import warnings
from typing import Annotated, Any

from pydantic import AfterValidator, ConfigDict, Field, model_validator

from la_neuron.datasets.storage import Location, absolute, local_copy
from la_neuron.datasets.text_files import json_objects
from la_neuron.errors import InputError, LaNeuronWarning
from la_neuron.evaluation.masks import Mask
from la_neuron.validation import Schema, validated

Box = tuple[float, float, float, float]
_Pixel = Annotated[float, Field(gt=-(2**31), lt=2**31)]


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
        for where, record in json_objects(copy, str(location)):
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
