"""The truth that COCO's figures are scored against: a COCO or LVIS annotation file, or the lines' own boxes."""

import json
import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Annotated, Any

from pydantic import AliasChoices, ConfigDict, Field

from la_neuron.datasets.storage import Location, absolute, local_copy
from la_neuron.errors import InputError, LaNeuronWarning
from la_neuron.files import failing_as
from la_neuron.text_files import decode_text
from la_neuron.truth.cases import Case
from la_neuron.truth.shapes import Place
from la_neuron.validation import Schema, validated


def class_key(label: str) -> str:
    return label.lower().replace("_", " ")


def xywh(box: Place) -> Place:
    return box[0], box[1], box[2] - box[0], box[3] - box[1]


@dataclass
class ImageTruth:
    """Classes are given by `class_key`."""

    boxes: dict[str, list[tuple[Place, bool]]] = field(default_factory=dict)  # x, y, w, h, and whether it is a crowd
    absent: frozenset[str] | None = None  # LVIS says nothing of a class that is neither boxed nor listed here
    not_exhaustive: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Truth:
    images: list[tuple[ImageTruth, Case | None]]  # each with the line that holds its predictions
    classes: list[str] | None  # in an annotation file's order
    is_lvis: bool

    @classmethod
    def of_lines(cls, cases: Sequence[Case]) -> "Truth":
        images = [ImageTruth() for _ in cases]
        for image, case in zip(images, cases, strict=True):
            for label, boxes in case.gt.items():
                for box in boxes:
                    image.boxes.setdefault(class_key(label.strip()), []).append((xywh(box), False))
        return cls(list(zip(images, cases, strict=True)), None, "lvis" in cases[0].dataset_name.lower())


_Id = int | str
_Pixel = Annotated[float, Field(gt=-(2**31), lt=2**31)]


class _Record(Schema):
    model_config = ConfigDict(extra="ignore")


class _Image(_Record):
    id: _Id
    file_name: str = Field(validation_alias=AliasChoices("file_name", "coco_url"))  # LVIS has only the address
    neg_category_ids: list[_Id] | None = None
    not_exhaustive_category_ids: list[_Id] = Field(default_factory=list)


class _Annotation(_Record):
    image_id: _Id
    category_id: _Id
    bbox: tuple[_Pixel, _Pixel, _Pixel, _Pixel]
    iscrowd: bool = False


class _Category(_Record):
    id: _Id
    name: str


class _Document(_Record):
    images: list[_Image]
    annotations: list[_Annotation]
    categories: list[_Category]


class AnnotationFile:
    def __init__(self, location: Location) -> None:
        self._name = str(location)
        document = validated(_Document, _read_json(location), InputError, f"{location} is no COCO or LVIS annotations")
        self._is_lvis = any(image.neg_category_ids is not None for image in document.images)
        self._classes = {category.id: class_key(category.name) for category in document.categories}
        self._images = {image.id: self._unboxed(image) for image in document.images}
        if len(self._images) < len(document.images) or len(self._classes) < len(document.categories):
            raise InputError(f"{location} gives two images, or two categories, the same id")
        self._paths: dict[str, list[tuple[PurePosixPath, _Id]]] = defaultdict(list)  # by their last part
        for image in document.images:
            path = _path(image.file_name)
            self._paths[path.name].append((path, image.id))
        for each in document.annotations:
            if each.image_id not in self._images:
                raise InputError(f"{location} has a box for the image id {each.image_id!r:.40}, but no such image")
            boxes = self._images[each.image_id].boxes.setdefault(self._class(each.category_id), [])
            boxes.append((each.bbox, each.iscrowd and not self._is_lvis))

    def _unboxed(self, image: _Image) -> ImageTruth:
        absent = frozenset(map(self._class, image.neg_category_ids or [])) if self._is_lvis else None
        return ImageTruth({}, absent, frozenset(map(self._class, image.not_exhaustive_category_ids)))

    def _class(self, category_id: _Id) -> str:
        if category_id not in self._classes:
            raise InputError(f"{self._name} uses the category id {category_id!r:.40}, but has no such category")
        return self._classes[category_id]

    def image_id(self, case: Case) -> _Id:
        """By the file's name, as in the official code. Where several images have that name, by its folders too."""
        path = _path(case.image_path)
        named = self._paths.get(path.name, [])
        if not named:
            raise InputError(f"{self._name} has no image named {path.name}. Give the annotations of these images")
        fitting = named if len(named) == 1 else [each for each in named if _ends_alike(each[0], path)]
        if len(fitting) != 1:
            raise InputError(f"{self._name} has {len(named)} images named {path.name}, and {path} could be any of them")
        return fitting[0][1]

    def truth(self, cases: Sequence[Case], whole: bool = True) -> Truth:
        """Unless `whole`, only of these lines' images. Of two lines for an image the last counts, as officially."""
        lines = {self.image_id(case): case for case in cases}
        if whole and len(lines) < len(self._images):
            message = (
                f"{len(self._images) - len(lines):,} of the {len(self._images):,} images in {self._name} have no "
                "predictions. Their boxes count as missed, as in the official code"
            )
            warnings.warn(message, LaNeuronWarning, stacklevel=2)
        classes = dict.fromkeys(self._classes.values())
        if unknown := sorted({label for case in cases for label in case.gt if class_key(label) not in classes}):
            message = f"{self._name} has no category {', '.join(map(repr, unknown)):.200}, so those boxes are dropped"
            warnings.warn(message, LaNeuronWarning, stacklevel=2)
        images = [(image, lines.get(key)) for key, image in self._images.items() if whole or key in lines]
        return Truth(images, list(classes), self._is_lvis)


def _path(name: str) -> PurePosixPath:
    return PurePosixPath(name.replace("\\", "/"))


def _ends_alike(first: PurePosixPath, second: PurePosixPath) -> bool:
    return all(one == other for one, other in zip(first.parts[::-1], second.parts[::-1], strict=False))


def _read_json(location: Location) -> object:
    def without_outlines(record: dict[str, Any]) -> dict[str, Any]:  # they are most of the file
        record.pop("segmentation", None)
        return record

    with local_copy(absolute(location), InputError) as copy, failing_as(f"read {location}"):
        try:
            return json.loads(decode_text(copy.read_bytes()), object_hook=without_outlines)
        except (ValueError, RecursionError) as cause:
            raise InputError(f"{location} is no COCO or LVIS annotations: it is not valid JSON ({cause})") from None
