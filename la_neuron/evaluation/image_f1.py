"""The official F1 of most sets: precision and recall are found for each image, then averaged."""

from collections.abc import Sequence

import numpy as np

from la_neuron.evaluation.cases import Box, Case
from la_neuron.evaluation.masks import Mask

THRESHOLDS = np.arange(50, 100, 5) / 100
LETTERS_ONLY_TASKS = ("common_object_detection", "long_tailed_object_detection", "dense_object_detection")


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
