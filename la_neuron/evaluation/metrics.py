"""The official evaluation's figures for one set of images: F1 by image, F1 by class, and COCO's AP."""

import io
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import Any

import numpy as np

from la_neuron.datasets.storage import Location
from la_neuron.errors import require
from la_neuron.evaluation.cases import Box, Case, Mask, read_cases

THRESHOLDS = np.arange(50, 100, 5) / 100
LETTERS_ONLY_TASKS = ("common_object_detection", "long_tailed_object_detection", "dense_object_detection")

CONSTANT_SCORE = 0.2  # the official model has no confidence, so its evaluation gives every box this
COCO_BOX_LIMIT = 100  # for an image and a class

Annotation = dict[str, Any]


@dataclass(frozen=True)
class Scores:
    """Shares from 0 to 1. None where a figure does not apply."""

    dataset: str
    task: str
    images: int
    f1: float
    coco_f1: float | None = None
    ap: float | None = None
    ap50: float | None = None
    mode: str | None = None
    skipped: int = 0
    images_per_second: float | None = None
    boxes_per_second: float | None = None


def score(cases: Sequence[Case]) -> Scores:
    pointing = any(case.is_pointing for case in cases)
    head = (cases[0].dataset_name, cases[0].task_name, len(cases), image_f1(cases, pointing))
    precision = None if pointing or cases[0].ignores_labels else average_precision(cases)
    return Scores(*head, class_f1(cases), *precision) if precision else Scores(*head)


def by_set(cases: Sequence[Case]) -> list[list[Case]]:
    sets: dict[tuple[str, str], list[Case]] = defaultdict(list)
    for case in cases:
        sets[case.dataset_name, case.task_name].append(case)
    return list(sets.values())


def score_predictions(predictions: Location) -> list[Scores]:
    """The scores of each data set in a file of saved predictions, ours or the official code's. It needs no model."""
    return [score(cases) for cases in by_set(read_cases(predictions, "extracted_predictions"))]


def label_key(label: str, task_name: str = "") -> str:
    if task_name in LETTERS_ONLY_TASKS:
        return "".join(filter(str.isalpha, label.lower()))
    return label.lower().replace(" ", "").replace("_", "")


def harmonic_mean(precision: float, recall: float) -> float:
    return 2 * precision * recall / (precision + recall) if precision + recall else 0.0


def image_f1(cases: Sequence[Case], pointing: bool) -> float:
    precision, recall = np.mean([_precision_and_recall(case, pointing) for case in cases], axis=0)
    return float(np.mean([harmonic_mean(*pair) for pair in zip(precision, recall, strict=True)]))


def _precision_and_recall(case: Case, pointing: bool) -> np.ndarray:
    """[2, thresholds]"""

    def key(label: str) -> str:
        return "" if case.ignores_labels else label_key(label, case.task_name)

    truths = [(key(label), shape) for label, shapes in case.gt.items() for shape in shapes]
    predictions = [
        (key(label), place)
        for label, places in case.predictions.items()
        for place in places
        if len(place) == (2 if pointing else 4)
    ]
    if not truths or not predictions:
        return np.full((2, len(THRESHOLDS)), float(not truths and not predictions))
    if pointing:
        fit = np.array(
            [[label == other and _holds(shape, *at) for other, at in predictions] for label, shape in truths]
        )
    else:
        # A prediction with any label of the truth may match a true box of any label.
        known = set(map(key, case.gt))
        fit = _iou([shape for _, shape in truths], [place for _, place in predictions])
        fit *= [label in known for label, _ in predictions]
    hits = np.array([_matches(fit, threshold) for threshold in THRESHOLDS])
    return np.stack([hits / len(predictions), hits / len(truths)])


def _matches(fit: np.ndarray, threshold: float) -> int:
    """Each true shape in turn takes the unused prediction that fits it best."""
    unused = np.ones(fit.shape[1], bool)
    for row in fit:
        offers = row * unused
        if offers.max() >= threshold:
            unused[offers.argmax()] = False
    return int((~unused).sum())


def _holds(shape: Box | Mask, x: float, y: float) -> bool:
    if isinstance(shape, Mask):
        return shape.contains(x, y)
    return shape[0] <= x <= shape[2] and shape[1] <= y <= shape[3]


def _iou(truths: list[Box], predictions: list[tuple[float, ...]]) -> np.ndarray:
    first, second = np.array(truths, float)[:, None], np.array(predictions, float)[None]
    sides = np.minimum(first[..., 2:], second[..., 2:]) - np.maximum(first[..., :2], second[..., :2])
    shared = sides.clip(0).prod(-1)
    union = (first[..., 2:] - first[..., :2]).prod(-1) + (second[..., 2:] - second[..., :2]).prod(-1) - shared
    return np.divide(shared, union, out=np.zeros_like(shared), where=union > 0)


def require_pycocotools() -> tuple[Any, Any]:
    purpose = "Evaluation"
    return require("pycocotools.coco", "eval", purpose).COCO, require("pycocotools.cocoeval", "eval", purpose).COCOeval


def average_precision(cases: Sequence[Case]) -> tuple[float, float] | None:
    """Over IoU 0.50 to 0.95, and at 0.50. None without a true box."""
    curves = [_match(truths, found, COCO_BOX_LIMIT)[0] for truths, found in _by_class(cases, official=False)]
    return (float(np.mean(curves)), float(np.mean([curve[0] for curve in curves]))) if curves else None


def class_f1(cases: Sequence[Case]) -> float:
    is_lvis = "lvis" in cases[0].dataset_name.lower()
    precisions, recalls = [], []
    for truths, found in _by_class(cases, official=True):
        curves, recall = _match(truths, found, max(1, len(found)) if is_lvis else COCO_BOX_LIMIT)
        last = [0.0]
        for curve in curves:  # a threshold with no hit reuses the precision before it
            last.append(curve[curve > 0][-1] if curve.any() else last[-1])
        precisions.append(np.mean(last[1:]))
        recalls.append(recall.mean())
    return harmonic_mean(_mean_above_zero(precisions), _mean_above_zero(recalls))


def _mean_above_zero(values: list[Any]) -> float:
    return float(np.mean([value for value in values if value > 0] or [0]))


def _by_class(cases: Sequence[Case], official: bool) -> Iterator[tuple[list[Annotation], list[Annotation]]]:
    """The true and the predicted boxes of each class that has a true box."""
    truths: dict[str, list[Annotation]] = defaultdict(list)
    found: dict[str, list[Annotation]] = defaultdict(list)
    for image_id, case in enumerate(cases, 1):
        present = {label_key(label) for label, boxes in case.gt.items() if boxes}
        for label, boxes in case.gt.items():
            truths[label_key(label)] += [_annotation(image_id, box, 1.0) for box in boxes]
        for label, places in case.predictions.items():
            if official and present and label_key(label) not in present:  # dropped, not penalised
                continue
            scores = [CONSTANT_SCORE] * len(places) if official or not case.confidence else case.confidence[label]
            pairs = zip(places, scores, strict=True)
            found[label_key(label)] += [_annotation(image_id, box, score) for box, score in pairs if len(box) == 4]
    return ((boxes, found[label]) for label, boxes in truths.items() if boxes)


def _annotation(image_id: int, box: Sequence[float], score: float) -> Annotation:
    width, height = max(0, box[2] - box[0]), max(0, box[3] - box[1])
    place = {"bbox": [box[0], box[1], width, height], "area": width * height}
    return {"image_id": image_id, "category_id": 1, "iscrowd": 0, "score": score, **place}


def _match(truths: list[Annotation], found: list[Annotation], limit: int) -> tuple[np.ndarray, np.ndarray]:
    """One class's interpolated precision [thresholds, 101 recalls], and its final recall [thresholds].

    A class at a time, on the images that have it: all at once, pycocotools keeps a record for every pair.
    """
    coco, evaluator = require_pycocotools()
    images = [{"id": image_id} for image_id in {each["image_id"] for each in truths + found}]
    sets = [coco(), coco()]
    with redirect_stdout(io.StringIO()):
        for each, boxes in zip(sets, (truths, found), strict=True):
            annotations = [box | {"id": number} for number, box in enumerate(boxes, 1)]
            each.dataset = {"images": images, "categories": [{"id": 1}], "annotations": annotations}
            each.createIndex()
        evaluation = evaluator(*sets, "bbox")
        evaluation.params.maxDets, evaluation.params.areaRng = [limit], [[0, np.inf]]
        evaluation.evaluate()
        evaluation.accumulate()
    return evaluation.eval["precision"][:, :, 0, 0, 0], evaluation.eval["recall"][:, 0, 0, 0]
