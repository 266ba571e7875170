"""The official evaluation's JSON Lines: labelled images, and the same with predictions."""

import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Annotated, Any

from pydantic import AfterValidator, ConfigDict, Field, StringConstraints, model_validator

from la_neuron.core.errors import InputError, LaNeuronWarning
from la_neuron.core.results.masks import Mask
from la_neuron.core.results.record import Pixel
from la_neuron.core.storage.locations import Location, absolute, first_line, local_copy
from la_neuron.core.storage.text import json_lines, text_lines
from la_neuron.core.validation import Schema, validated
from la_neuron.datasets.formats.truth import Place, TrueBox, TrueImage, TruthSet, bounds, outline
from la_neuron.datasets.saved.result_folder import holds_results
from la_neuron.datasets.sources.listing import JSON_LINES

SCREENSPOT = "ScreenSpot-Pro"  # its lines name no data set
GUI = "gui"
REFERRING = "referring_object_detection"
NO_LABEL = "default"  # the official name for truth that comes as a bare list
SOURCE_BY_PREFIX = {"pc": "Desktop", "mobile": "Mobile", "web": "Web"}  # of a screenshot's name

_Name = Annotated[str, StringConstraints(strip_whitespace=True)]
OFFICIAL_KEY = re.compile(r'"(gt|gt_mask|instruction)"\s*:')


def _true_shape(shape: Any) -> Place | Mask:
    if isinstance(shape, dict):
        if "keypoints" in shape:
            raise ValueError("cannot be scored: the model gives no keypoints")
        return Mask.from_coco(shape)
    is_numbers = isinstance(shape, list | tuple) and all(type(at) in (int, float) and abs(at) < 2**31 for at in shape)
    if not is_numbers or len(shape) < 4 or len(shape) % 2:
        raise ValueError(
            "should be a box of four numbers, [x1, y1, x2, y2], a polygon, [x1, y1, x2, y2, x3, y3, ...], "
            f"or a COCO RLE mask, not {shape!r:.60}"
        )
    return tuple(shape)


def _predicted_place(place: Place) -> Place:
    if not place or len(place) % 2:
        raise ValueError(f"should be [x1, y1, x2, y2], [x, y] or a polygon's corners, not {len(place)} numbers")
    return place


class Case(Schema):
    model_config = ConfigDict(extra="ignore")

    image_path: Annotated[_Name, Field(min_length=1)]
    dataset_name: _Name
    task_name: _Name
    gt: dict[str, list[Annotated[Any, AfterValidator(_true_shape)]]]
    categories: list[str] | None = None  # the official output leaves them out
    extracted_predictions: dict[str, list[Annotated[tuple[Pixel, ...], AfterValidator(_predicted_place)]]] | None = None
    confidence: dict[str, list[float]] | None = None  # beside each prediction; the official output has none
    # Only ScreenSpot-Pro's lines have these.
    data_type: str | None = None
    data_source: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _official_variations(cls, record: dict[str, Any]) -> dict[str, Any]:
        if "dataset_name" not in record and record.keys() & {"instruction", "file_name", "image_name"}:
            record = _from_screenspot(record)
        elif "extracted_predictions" in record:
            record = {"task_name": REFERRING} | record
        if record.get("dataset_name") != SCREENSPOT:  # in other lines these keys are the user's own
            record = record | {"data_type": None, "data_source": None}
        truth, categories = record.get("gt"), record.get("categories")
        masks = (truth if isinstance(truth, dict) and "gt_mask" in truth else record).get("gt_mask")
        if isinstance(masks, dict):
            record = record | {"gt": masks}
        elif isinstance(truth, list):
            record = record | {"gt": {NO_LABEL: [truth] if truth and record.get("task_name") == GUI else truth}}
        if isinstance(categories, str):
            record = record | {"categories": [each.strip() for each in categories.split(",")]}
        if isinstance(predictions := record.get("extracted_predictions"), dict):
            record = record | {"extracted_predictions": {key: _without_none(at) for key, at in predictions.items()}}
        return record

    @model_validator(mode="after")
    def _confidence_fits(self) -> "Case":
        if self.confidence is not None and _lengths(self.confidence) != _lengths(self.predictions):
            raise ValueError("confidence should hold one number for each of extracted_predictions")
        return self

    @property
    def predictions(self) -> dict[str, list[Place]]:
        return self.extracted_predictions or {}

    @property
    def true_shapes(self) -> list[Any]:
        return [shape for shapes in self.gt.values() for shape in shapes]

    @property
    def predicted_places(self) -> list[Place]:
        return [place for places in self.predictions.values() for place in places]

    @property
    def group(self) -> str | None:
        """What ScreenSpot-Pro's accuracy is broken down by, such as CAD-icon."""
        if self.dataset_name != SCREENSPOT:
            return None
        prefix, underscore, _ = self.image_path.partition("_")
        source = SOURCE_BY_PREFIX.get(prefix) if underscore else None
        return f"{source or self.data_source or 'Unknown'}-{self.data_type or 'Unknown'}"

    def as_official_line(self) -> dict[str, Any]:
        """The keys that a line of predictions repeats, as the official metric scripts read them."""
        truth: Any = {
            label: [shape.to_coco() if isinstance(shape, Mask) else list(shape) for shape in shapes]
            for label, shapes in self.gt.items()
        }
        if self.task_name == GUI and len(self.true_shapes) == 1 and isinstance(self.true_shapes[0], tuple):
            truth = list(self.true_shapes[0])
        line = self.model_dump(include={"image_path", "dataset_name", "task_name"}) | {"gt": truth}
        if self.dataset_name == SCREENSPOT:
            line |= {"image_name": self.image_path, "instruction": ", ".join(self.categories or [])}
            line |= {"data_type": self.data_type or "Unknown", "data_source": self.data_source or "Unknown"}
        return line


def _from_screenspot(record: dict[str, Any]) -> dict[str, Any]:
    """A labelled line has `file_name` and `answer`, and a line of predictions `image_name` and `gt`."""
    if "extracted_predictions" in record:
        image, truth = "image_name" if "image_name" in record else "image_path", "gt"
    else:
        image, truth = "file_name", "answer"
    if missing := [key for key in (image, truth) if key not in record]:
        raise ValueError(f"it looks like a line of {SCREENSPOT}, but {missing[0]!r} is missing")
    return record | {
        "image_path": record[image],
        "dataset_name": SCREENSPOT,
        "task_name": GUI,
        "gt": record[truth],
        "categories": [record.get("instruction", "")],
        "data_type": record.get("data_type") or record.get("ui_type"),
        "data_source": record.get("data_source") or record.get("group"),
    }


def _without_none(places: object) -> object:
    """The official metrics allow for a None that stands for "no object"."""
    return [place for place in places if place not in (None, "None")] if isinstance(places, list) else places


def _lengths(lists: dict[str, list[Any]]) -> dict[str, int]:
    return {label: len(values) for label, values in lists.items()}


def is_pointing(cases: Sequence[Case]) -> bool:
    """Whether a data set is about points: by its task's name, its masks, or predictions that are all points."""
    has_masks = any(isinstance(shape, Mask) for case in cases for shape in case.true_shapes)
    lengths = {len(place) for case in cases for place in case.predicted_places}
    return "point" in cases[0].task_name.lower() or has_masks or lengths == {2}


def by_set(cases: Sequence[Case]) -> list[list[Case]]:
    sets: dict[tuple[str, str], list[Case]] = defaultdict(list)
    for case in cases:
        sets[case.dataset_name, case.task_name].append(case)
    return list(sets.values())


def _warn(message: str) -> None:
    warnings.warn(message, LaNeuronWarning, stacklevel=3)


def read_cases(location: Location, needed: str | None = None, tell: Callable[[str], None] = _warn) -> list[Case]:
    """`needed` is the key that every line must have: `categories` to run a model, or `extracted_predictions`."""
    cases, inverted = [], None
    with local_copy(absolute(location), InputError) as copy:
        for where, record in json_lines(text_lines(copy, str(location)), str(location)):
            case = validated(Case, record, InputError, where)
            if needed and getattr(case, needed) is None:
                way_out = (
                    "Add them, as a list of what to find"
                    if needed == "categories"
                    else "To make predictions, name a model before the file"
                )
                raise InputError(f"{where} has no {needed!r}. {way_out}")
            boxes = (shape for shape in case.true_shapes if isinstance(shape, tuple) and len(shape) == 4)
            if inverted is None and any(x2 < x1 or y2 < y1 for x1, y1, x2, y2 in boxes):
                inverted = where
            cases.append(case)
    if not cases:
        raise InputError(f"{location} is empty. It should hold one JSON object for each labelled image")
    if inverted:
        tell(f"{inverted} has a true box that ends before it starts. Boxes are x1, y1, x2, y2, not x, y, w, h")
    return cases


def is_official(location: Location) -> bool:
    """Whether it is the official JSON Lines, which some people name .json."""
    start = first_line(location)
    return str(location).lower().endswith(JSON_LINES) or bool(start.startswith("{") and OFFICIAL_KEY.search(start))


def official_truth(location: Location, with_masks: bool = False) -> TruthSet:
    if holds_results(location):
        raise InputError(f"{location} holds the model's results. To use them as truth, export them as COCO")
    images: dict[str, TrueImage] = {}
    classes: dict[str, None] = {}
    notes: list[str] = []
    for case in read_cases(location, tell=notes.append):
        if any(isinstance(shape, Mask) for shape in case.true_shapes):
            raise InputError(f"{location} has masks, which only `la-neuron eval MODEL {location}` scores")
        image = images.setdefault(case.image_path, TrueImage(case.image_path, [], judged=frozenset()))
        image.boxes += [
            TrueBox(label, bounds(shape), mask=outline(shape) if with_masks else None)
            for label, shapes in case.gt.items()
            for shape in shapes
        ]
        asked = [*(case.categories or []), *case.gt]
        is_listed = case.categories is not None and image.judged is not None
        image.judged = frozenset([*(image.judged or []), *asked]) if is_listed else None
        classes |= dict.fromkeys(asked)
    return TruthSet(list(images.values()), list(classes), notes=notes)
