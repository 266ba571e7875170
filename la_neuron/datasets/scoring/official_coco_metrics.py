"""The figures that rest on COCO's matching by class: the official F1 for COCO and LVIS, and AP."""

import io
import warnings
from collections import defaultdict
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from la_neuron.core.errors import InputError, LaNeuronWarning, require
from la_neuron.core.storage.locations import Location, absolute, local_copy
from la_neuron.datasets.formats.coco import Id, coco_document, read_json
from la_neuron.datasets.formats.official_evaluation import Case
from la_neuron.datasets.formats.truth import Place

THRESHOLDS = np.arange(50, 100, 5) / 100


CONSTANT_SCORE = 0.2  # the official model has no confidence, so its evaluation gives every box this
BOX_LIMIT = 100  # for an image and a class
# The official code reads precision just above each recall level, and pycocotools at it.
OFFICIAL_GRID = {"iouThrs": THRESHOLDS, "recThrs": np.nextafter(np.arange(101) * 0.01, np.inf)}
IGNORED_AREA = -1  # pycocotools ignores an unmatched box whose area is out of range, which is how LVIS forgives one

Annotation = dict[str, Any]


def harmonic_mean(precision: float, recall: float) -> float:
    return 2 * precision * recall / (precision + recall) if precision + recall else 0.0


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


def require_pycocotools() -> tuple[Any, Any]:
    purpose = "Evaluation"
    return require("pycocotools.coco", "eval", purpose).COCO, require("pycocotools.cocoeval", "eval", purpose).COCOeval


def average_precision(truth: Truth) -> tuple[float, float] | None:
    """Over IoU 0.50 to 0.95, and at 0.50. None without a true box."""
    classes = _by_class(truth, official=False).values()
    curves = [_match(boxes, found, BOX_LIMIT)[0] for boxes, found in classes]
    return (float(np.mean(curves)), float(np.mean([curve[0] for curve in curves]))) if curves else None


def class_f1(truth: Truth) -> float:
    classes = _by_class(truth, official=True)
    precisions, recalls, latest = [], [], 0.0
    for name in truth.classes or classes:
        curves = np.zeros((len(THRESHOLDS), 1))
        if name in classes:
            boxes, found = classes[name]
            curves, recall = _match(boxes, found, max(1, len(found)) if truth.is_lvis else BOX_LIMIT, **OFFICIAL_GRID)
            recalls.append(recall.mean())
        # Officially a threshold with no hit reuses the precision before it, even that of the class before it in the
        # annotation file. The published figures include that. Without the file, classes have no order.
        latest, at_thresholds = latest if truth.classes else 0.0, []
        for curve in curves:
            latest = curve[curve > 0][-1] if curve.any() else latest
            at_thresholds.append(latest)
        precisions.append(np.mean(at_thresholds))
    return harmonic_mean(_mean_above_zero(precisions), _mean_above_zero(recalls))


def _mean_above_zero(values: list[Any]) -> float:
    return float(np.mean([value for value in values if value > 0] or [0]))


def _by_class(truth: Truth, official: bool) -> dict[str, tuple[list[Annotation], list[Annotation]]]:
    """The true and the predicted boxes of each class that has a true box which is no crowd."""
    truths: dict[str, list[Annotation]] = defaultdict(list)
    found: dict[str, list[Annotation]] = defaultdict(list)
    for image_id, (image, case) in enumerate(truth.images, 1):
        for name, boxes in image.boxes.items():
            truths[name] += [{"image_id": image_id, "bbox": box, "area": 0, "iscrowd": crowd} for box, crowd in boxes]
        if case is None:
            continue
        for label, places in case.predictions.items():
            name = class_key(label if truth.classes else label.strip())  # officially, a file's names are exact
            if _is_judged(name, image, official):
                scores = [CONSTANT_SCORE] * len(places) if official or not case.confidence else case.confidence[label]
                area = IGNORED_AREA if name in image.not_exhaustive else 0
                found[name] += [
                    {"image_id": image_id, "bbox": xywh(place), "area": area, "score": score}
                    for place, score in zip(places, scores, strict=True)
                    if len(place) == 4
                ]
    return {name: (boxes, found[name]) for name, boxes in truths.items() if not all(box["iscrowd"] for box in boxes)}


def _is_judged(name: str, image: ImageTruth, official: bool) -> bool:
    """Whether predictions of this class count on this image. The others are dropped, not penalised."""
    if name in image.boxes:
        return True
    if official and image.boxes:
        return False
    return image.absent is None or name in image.absent


def _match(
    truths: list[Annotation], found: list[Annotation], limit: int, **grid: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """One class's interpolated precision [thresholds, 101 recalls], and its final recall [thresholds].

    A class at a time, on the images that have it: all at once, pycocotools keeps a record for every pair.
    """
    coco, evaluator = require_pycocotools()
    images = [{"id": image_id} for image_id in {each["image_id"] for each in truths + found}]
    sets = [coco(), coco()]
    with redirect_stdout(io.StringIO()):
        for each, boxes in zip(sets, (truths, found), strict=True):
            annotations = [
                box | {"id": number, "category_id": 1, "bbox": list(box["bbox"])} for number, box in enumerate(boxes, 1)
            ]
            each.dataset = {"images": images, "categories": [{"id": 1}], "annotations": annotations}
            each.createIndex()
        evaluation = evaluator(*sets, "bbox")
        vars(evaluation.params).update(maxDets=[limit], areaRng=[[0, np.inf]], **grid)
        evaluation.evaluate()
        evaluation.accumulate()
    return evaluation.eval["precision"][:, :, 0, 0, 0], evaluation.eval["recall"][:, 0, 0, 0]
