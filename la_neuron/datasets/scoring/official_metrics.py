"""The official scores of a data set: which figures apply to it, and those that go image by image (F1 and accuracy)."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import shapely

from la_neuron.core.errors import InputError, LaNeuronWarning
from la_neuron.core.results.boxes import iou
from la_neuron.core.results.masks import Mask
from la_neuron.core.storage.locations import Location
from la_neuron.datasets.formats.official_evaluation import GUI, REFERRING, Case, by_set, is_pointing, read_cases
from la_neuron.datasets.formats.truth import Place
from la_neuron.datasets.scoring.official_coco_metrics import THRESHOLDS, AnnotationFile, coco_figures, harmonic_mean

LETTERS_ONLY_TASKS = ("common_object_detection", "long_tailed_object_detection", "dense_object_detection")
POINTING_REFERRING = "pointing_referring"
CASE_ONLY_TASKS = (REFERRING, "pointing", POINTING_REFERRING)
ACCURACY_TASKS = (GUI, "hallucination")


@dataclass(frozen=True)
class Scores:
    """Shares from 0 to 1. None where a figure does not apply."""

    dataset: str
    task: str
    images: int
    f1: float  # where a line is simply right or wrong, it equals the accuracy
    coco_f1: float | None = None
    ap: float | None = None
    ap50: float | None = None
    mode: str | None = None
    skipped: int = 0
    images_per_second: float | None = None
    boxes_per_second: float | None = None
    accuracy: float | None = None
    accuracy_by_group: dict[str, float] | None = None


def score(cases: Sequence[Case], annotations: AnnotationFile | None = None, whole: bool = True) -> Scores:
    """Unless `whole`, the annotations' images that have no line are left out, and not counted as missed."""
    head = (cases[0].dataset_name, cases[0].task_name, len(cases))
    if cases[0].task_name in ACCURACY_TASKS:
        groups = sorted({case.group for case in cases if case.group})
        by_group = {group: accuracy([case for case in cases if case.group == group]) for group in groups}
        overall = accuracy(cases)
        return Scores(*head, f1=overall, accuracy=overall, accuracy_by_group=by_group or None)
    f1 = image_f1(cases, is_pointing(cases))
    by_class: dict[str, Any] = coco_figures(cases, annotations, whole) if _has_boxes_by_class(cases) else {}
    return Scores(*head, f1, **by_class)


def _has_boxes_by_class(cases: Sequence[Case]) -> bool:
    has_polygons = any(is_polygon(shape) for case in cases for shape in case.true_shapes + case.predicted_places)
    return not (cases[0].task_name in (*ACCURACY_TASKS, REFERRING) or has_polygons or is_pointing(cases))


def read_annotations(location: Location | None, sets: Sequence[Sequence[Case]]) -> AnnotationFile | None:
    """Refuses a file that lacks one of the images, or that none of these data sets would use."""
    if location is None:
        return None
    scored = [case for cases in sets if _has_boxes_by_class(cases) for case in cases]
    if not scored:
        raise InputError(
            "an annotation file is only for scoring boxes by class (COCO F1 and AP), and no data set here is scored "
            f"that way. Leave {location} out"
        )
    annotations = AnnotationFile(location)
    for case in scored:
        annotations.image_id(case)
    return annotations


def score_predictions(predictions: Location, *, annotations: Location | None = None) -> list[Scores]:
    """The scores of each data set in a file of saved predictions, ours or the official code's. It needs no model.

    `annotations` is a COCO or LVIS annotation file, which COCO F1 and AP are then scored against.
    """
    sets = by_set(read_cases(predictions, "extracted_predictions"))
    file = read_annotations(annotations, sets)
    return [score(cases, file) for cases in sets]


def accuracy(cases: Sequence[Case]) -> float:
    return float(np.mean([_is_right(case) for case in cases]))


def _is_right(case: Case) -> bool:
    if case.task_name == GUI:
        return any(holds(shape, *centre(place)) for shape in case.true_shapes for place in case.predicted_places)
    return not case.predicted_places  # what was asked for is not there


def image_f1(cases: Sequence[Case], pointing: bool) -> float:
    _warn_of_merged_labels(cases)
    precision, recall = np.mean([_precision_and_recall(case, pointing) for case in cases], axis=0)
    return float(np.mean([harmonic_mean(*pair) for pair in zip(precision, recall, strict=True)]))


def _by_key(shapes: dict[str, list[Any]], task_name: str) -> dict[str, list[Any]]:
    """Under simplified labels. Of labels that become one, the official code keeps only the last one's shapes."""
    shapes = {label.lower(): each for label, each in shapes.items()}
    if task_name in CASE_ONLY_TASKS:
        return shapes
    if task_name in LETTERS_ONLY_TASKS:
        return {"".join(filter(str.isalpha, label)): each for label, each in shapes.items()}
    return {label.replace(" ", "").replace("_", ""): each for label, each in shapes.items()}


def _warn_of_merged_labels(cases: Sequence[Case]) -> None:
    def count_lost(case: Case) -> int:
        kept = (*_by_key(case.gt, case.task_name).values(), *_by_key(case.predictions, case.task_name).values())
        return len(case.true_shapes) + len(case.predicted_places) - sum(map(len, kept))

    if lost := [(case, count) for case in cases if (count := count_lost(case))]:
        warnings.warn(
            f"F1 leaves out {sum(count for _, count in lost):,} true or predicted shapes, first in "
            f"{lost[0][0].image_path}. Where labels differ only in case, spaces or (for some tasks) digits and "
            "signs, the official F1 keeps the last label's shapes alone. Give such labels distinct names",
            LaNeuronWarning,
            stacklevel=2,
        )


def _precision_and_recall(case: Case, pointing: bool) -> np.ndarray:
    """[2, thresholds]"""
    truth, predicted = _by_key(case.gt, case.task_name), _by_key(case.predictions, case.task_name)
    if case.task_name == REFERRING:
        truth, predicted = ({"": [each for shapes in side.values() for each in shapes]} for side in (truth, predicted))
    elif case.task_name == POINTING_REFERRING and predicted:  # the first label's points, however it is spelt
        predicted = {next(iter(truth), ""): next(iter(predicted.values()))}
    truths = [(label, shape) for label, shapes in truth.items() for shape in shapes]
    # Predictions under any other label only lower precision.
    candidates = [(label, place) for label in truth for place in predicted.get(label, [])]
    count = sum(map(len, predicted.values()))
    if not truths or not candidates:
        return np.full((2, len(THRESHOLDS)), float(not truths and not count))
    if pointing:
        fit = np.array(
            [
                [label == other and len(place) == 2 and holds(shape, *place) for other, place in candidates]
                for label, shape in truths
            ]
        )
    else:  # a box may match a true box of any label
        fit = _shape_iou([shape for _, shape in truths], [place for _, place in candidates])
    hits = np.array([_matches(fit, threshold) for threshold in THRESHOLDS])
    return np.stack([hits / count, hits / len(truths)])


def _matches(fit: np.ndarray, threshold: float) -> int:
    """Each true shape in turn takes the unused prediction that fits it best."""
    unused = np.ones(fit.shape[1], bool)
    for row in fit:
        offers = row * unused
        if offers.max() >= threshold:
            unused[offers.argmax()] = False
    return int((~unused).sum())


def is_polygon(shape: Place | Mask) -> bool:
    return isinstance(shape, tuple) and len(shape) > 4


def centre(place: Place) -> Place:
    return sum(place[0::2]) * 2 / len(place), sum(place[1::2]) * 2 / len(place)


def holds(shape: Place | Mask, x: float, y: float) -> bool:
    """The edge counts as inside."""
    if isinstance(shape, Mask):
        return shape.contains(x, y)
    if is_polygon(shape):
        return bool(shapely.intersects_xy(_outline(shape), x, y))
    return min(shape[0::2]) <= x <= max(shape[0::2]) and min(shape[1::2]) <= y <= max(shape[1::2])


def _shape_iou(truths: Sequence[Place], predictions: Sequence[Place]) -> np.ndarray:
    """[truths, predictions]. A point has no area, so it overlaps nothing."""
    if any(map(is_polygon, (*truths, *predictions))):
        return _polygon_iou(truths, predictions)
    boxes = [place * 2 if len(place) == 2 else place for place in predictions]
    return iou(np.array(truths, float), np.array(boxes, float))


def _polygon_iou(truths: Sequence[Place], predictions: Sequence[Place]) -> np.ndarray:
    first, second = (np.array([_outline(place) for place in places]) for places in (truths, predictions))
    rows, columns = shapely.STRtree(second).query(first, "intersects")
    pairs = first[rows], second[columns]
    overlap = np.zeros((len(first), len(second)))
    overlap[rows, columns] = shapely.area(shapely.intersection(*pairs)) / shapely.area(shapely.union(*pairs))
    return overlap


def _outline(place: Place) -> shapely.Polygon:
    """Empty for what has no area or crosses itself, which the official code never matches."""
    if len(place) == 2:
        return shapely.Polygon()
    outline = shapely.Polygon(np.reshape(place, (-1, 2))) if is_polygon(place) else shapely.box(*place)
    return outline if outline.is_valid and outline.area else shapely.Polygon()
