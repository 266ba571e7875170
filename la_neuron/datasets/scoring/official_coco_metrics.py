"""COCO F1 and AP as the official code gives them, against a COCO or LVIS annotation file or the lines' own boxes."""

import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath

import numpy as np

from la_neuron.core.errors import InputError, LaNeuronWarning
from la_neuron.core.results.boxes import Detection
from la_neuron.core.storage.locations import Location, absolute, local_copy
from la_neuron.datasets.formats.coco import Id, coco_document, read_json
from la_neuron.datasets.formats.official_evaluation import Case
from la_neuron.datasets.formats.truth import Place, TrueBox, TrueImage
from la_neuron.datasets.scoring.matching import AP_IOUS, Curve, Tally, score_of, tally_image

THRESHOLDS = [percent / 100 for percent in range(50, 100, 5)]  # of F1. `AP_IOUS` has 0.9 a rounding lower
F1_RECALL_LEVELS = np.nextafter(np.arange(101) * 0.01, np.inf)  # the official code reads just above each level
BOX_LIMIT = 100  # for an image and a class

Answered = list[tuple[TrueImage, Case | None]]  # each image, with the line that holds its predictions


def class_key(label: str) -> str:
    return label.lower().replace("_", " ")


class AnnotationFile:
    """Read as the official code reads it, unlike `coco_truth`: in the file's order, with each box as written."""

    def __init__(self, location: Location) -> None:
        self._name = str(location)
        with local_copy(absolute(location), InputError) as copy:
            document = coco_document(read_json(copy, self._name), self._name)
        names = {category.id: class_key(category.name) for category in document.categories}
        self.classes, self.is_lvis = dict.fromkeys(names.values()), document.is_lvis
        self._images = {image.id: TrueImage(image.file_name, []) for image in document.images}
        for image_id, category_id, (x, y, width, height), is_crowd, *_ in document.annotations:
            place, is_crowd = (x, y, x + width, y + height), is_crowd and not self.is_lvis
            self._images[image_id].boxes.append(TrueBox(names[category_id], place, is_crowd, area=width * height))
        self._paths: dict[str, list[tuple[PurePosixPath, Id]]] = defaultdict(list)  # by their last part
        for each in document.images:
            image, path = self._images[each.id], _path(each.file_name)
            image.not_exhaustive = frozenset(names[id_] for id_ in each.not_exhaustive_category_ids)
            if self.is_lvis:
                absent = (names[id_] for id_ in each.neg_category_ids or [])
                image.judged = frozenset([*absent, *(box.label for box in image.boxes)])
            self._paths[path.name].append((path, each.id))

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

    def answered(self, cases: Sequence[Case], whole: bool) -> Answered:
        """Unless `whole`, only of these lines' images. Of two lines for an image the last counts, as officially."""
        lines = {self.image_id(case): case for case in cases}
        if whole and len(lines) < len(self._images):
            message = (
                f"{len(self._images) - len(lines):,} of the {len(self._images):,} images in {self._name} have no "
                "predictions. Their boxes count as missed, as in the official code"
            )
            warnings.warn(message, LaNeuronWarning, stacklevel=2)
        if unknown := sorted({label for case in cases for label in case.gt if class_key(label) not in self.classes}):
            message = f"{self._name} has no category {', '.join(map(repr, unknown)):.200}, so those boxes are dropped"
            warnings.warn(message, LaNeuronWarning, stacklevel=2)
        return [(image, lines.get(key)) for key, image in self._images.items() if whole or key in lines]


def _path(name: str) -> PurePosixPath:
    return PurePosixPath(name.replace("\\", "/"))


def _ends_alike(first: PurePosixPath, second: PurePosixPath) -> bool:
    return all(one == other for one, other in zip(first.parts[::-1], second.parts[::-1], strict=False))


def coco_figures(cases: Sequence[Case], file: AnnotationFile | None, whole: bool) -> dict[str, float]:
    """The fields of `Scores` that go by class. There are none without a true box."""
    images: Answered = file.answered(cases, whole) if file else [(_own_truth(case), case) for case in cases]
    is_lvis = file.is_lvis if file else "lvis" in cases[0].dataset_name.lower()
    ranked: dict[str, Tally] = defaultdict(Tally)
    unranked: dict[str, Tally] = defaultdict(Tally)  # the official model has no confidence, so F1 uses none
    for number, (image, case) in enumerate(images):
        found = list(_detections(case, is_exact=file is not None)) if case else []
        found = [each for each in found if image.judged is None or each.label in image.judged]
        best = _within_limit(sorted(found, key=score_of, reverse=True))
        tally_image(ranked, number, best, image.boxes, image.not_exhaustive, AP_IOUS)
        # Officially, a class that an annotated image lacks is dropped, not penalised.
        boxed = {box.label for box in image.boxes}
        found = [Detection(each.label, each.coordinates) for each in found if each.label in boxed or not boxed]
        found = found if is_lvis else _within_limit(found)
        tally_image(unranked, number, found, image.boxes, image.not_exhaustive, THRESHOLDS)
    aps = np.array(
        [[each.precisions().mean() for each in _curves(tally)] for tally in ranked.values() if tally.true_boxes]
    )
    if not len(aps):
        return {}
    return {"coco_f1": _class_f1(unranked, file), "ap": float(aps.mean()), "ap50": float(aps[:, 0].mean())}


def _own_truth(case: Case) -> TrueImage:
    boxes = [TrueBox(class_key(label.strip()), _rounded(box)) for label, boxes in case.gt.items() for box in boxes]
    return TrueImage(case.image_path, boxes)


def _detections(case: Case, is_exact: bool) -> Iterator[Detection]:
    """Officially, a label with a space around it is none of an annotation file's classes."""
    for label, places in case.predictions.items():
        name = class_key(label if is_exact else label.strip())
        for at, place in enumerate(places):
            if len(place) == 4:
                yield Detection(name, _rounded(place), case.confidence[label][at] if case.confidence else None)


def _rounded(box: Place) -> Place:
    """As by the official code's trip through width and height, which decides an IoU that falls on a threshold."""
    x1, y1, x2, y2 = box
    return x1, y1, x1 + (x2 - x1), y1 + (y2 - y1)


def _within_limit(detections: list[Detection]) -> list[Detection]:
    by_class = defaultdict(list)
    for each in detections:
        by_class[each.label].append(each)
    return [each for own in by_class.values() for each in own[:BOX_LIMIT]]


def _curves(tally: Tally) -> list[Curve]:
    return tally.curves(1 << at for at in range(len(THRESHOLDS)))


def _class_f1(tallies: dict[str, Tally], file: AnnotationFile | None) -> float:
    precisions, recalls, latest = [], [], 0.0
    for name in file.classes if file else tallies:
        curves = _curves(tallies[name])
        # Officially a threshold with no hit reuses the precision before it, even that of the class before it in the
        # annotation file. The published figures include that. Without the file, classes have no order.
        latest, at_thresholds = latest if file else 0.0, []
        for curve in curves:
            if curve.is_right.any():
                latest = min(filter(None, curve.precisions(F1_RECALL_LEVELS)))
            at_thresholds.append(latest)
        precisions.append(float(np.mean(at_thresholds)))
        recalls.append(float(np.mean([curve.rates().recall or 0 for curve in curves])))
    return harmonic_mean(_mean_above_zero(precisions), _mean_above_zero(recalls))


def _mean_above_zero(values: list[float]) -> float:
    return float(np.mean([value for value in values if value > 0] or [0]))


def harmonic_mean(precision: float, recall: float) -> float:
    return 2 * precision * recall / (precision + recall) if precision + recall else 0.0
