"""The truth that COCO's figures are scored against: a COCO or LVIS annotation file, or the lines' own boxes."""

import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from la_neuron.core.errors import InputError, LaNeuronWarning
from la_neuron.core.storage.locations import Location, absolute, local_copy
from la_neuron.datasets.formats.coco import Id, coco_document, read_json
from la_neuron.datasets.formats.official_evaluation import Case
from la_neuron.datasets.formats.truth import Place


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


class AnnotationFile:
    def __init__(self, location: Location) -> None:
        self._name = str(location)
        with local_copy(absolute(location), InputError) as copy:
            document = coco_document(read_json(copy, self._name), self._name)
        self._is_lvis = document.is_lvis
        self._classes = {category.id: class_key(category.name) for category in document.categories}
        self._images: dict[Id, ImageTruth] = {}
        self._paths: dict[str, list[tuple[PurePosixPath, Id]]] = defaultdict(list)  # by their last part
        for image in document.images:
            absent = self._named(image.neg_category_ids or []) if self._is_lvis else None
            self._images[image.id] = ImageTruth({}, absent, self._named(image.not_exhaustive_category_ids))
            path = _path(image.file_name)
            self._paths[path.name].append((path, image.id))
        for each in document.annotations:
            boxes = self._images[each.image_id].boxes.setdefault(self._classes[each.category_id], [])
            boxes.append((each.bbox, each.iscrowd and not self._is_lvis))

    def _named(self, category_ids: Sequence[Id]) -> frozenset[str]:
        return frozenset(self._classes[each] for each in category_ids)

    def image_id(self, case: Case) -> Id:
        """By the file's name, as in the official code. Where several images have that name, by its folders too."""
        path = _path(case.image_path)
        named = self._paths.get(path.name, [])
        if not named:
            raise InputError(f"{self._name} has no image named {path.name}. Give the annotations of these images")
        fitting = named if len(named) == 1 else [each for each in named if _ends_alike(each[0], path)]
        if len(fitting) != 1:
            raise InputError(
                f"{self._name} has {len(named)} images named {path.name}, and {path} could be any of them. "
                "Include the image's folders in its image_path"
            )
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
