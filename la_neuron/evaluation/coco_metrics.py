"""COCO's AP, and the official F1 of COCO and LVIS. pycocotools does the matching for both."""

import io
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from typing import Any

import numpy as np

from la_neuron.evaluation.cases import Case
from la_neuron.evaluation.image_f1 import harmonic_mean, label_key
from la_neuron.extras import require

CONSTANT_SCORE = 0.2  # the official model has no confidence, so its evaluation gives every box this
COCO_BOX_LIMIT = 100  # for an image and a class

Annotation = dict[str, Any]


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
