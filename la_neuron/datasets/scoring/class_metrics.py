"""The figures that rest on COCO's matching by class: the official F1 for COCO and LVIS, and AP."""

import io
from collections import defaultdict
from contextlib import redirect_stdout
from typing import Any

import numpy as np

from la_neuron.core.errors import require
from la_neuron.datasets.scoring.annotations import ImageTruth, Truth, class_key, xywh
from la_neuron.datasets.scoring.image_metrics import THRESHOLDS, harmonic_mean

CONSTANT_SCORE = 0.2  # the official model has no confidence, so its evaluation gives every box this
BOX_LIMIT = 100  # for an image and a class
# The official code reads precision just above each recall level, and pycocotools at it.
OFFICIAL_GRID = {"iouThrs": THRESHOLDS, "recThrs": np.nextafter(np.arange(101) * 0.01, np.inf)}
IGNORED_AREA = -1  # pycocotools ignores an unmatched box whose area is out of range, which is how LVIS forgives one

Annotation = dict[str, Any]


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
