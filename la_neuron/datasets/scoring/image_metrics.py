"""The official figures that are worked out image by image: the F1 of most data sets, and accuracy."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from la_neuron.core.errors import LaNeuronWarning
from la_neuron.datasets.formats.official_evaluation import GUI, REFERRING, Case
from la_neuron.datasets.formats.shapes import centre, holds, iou

THRESHOLDS = np.arange(50, 100, 5) / 100
LETTERS_ONLY_TASKS = ("common_object_detection", "long_tailed_object_detection", "dense_object_detection")
POINTING_REFERRING = "pointing_referring"
CASE_ONLY_TASKS = (REFERRING, "pointing", POINTING_REFERRING)
ACCURACY_TASKS = (GUI, "hallucination")


def harmonic_mean(precision: float, recall: float) -> float:
    return 2 * precision * recall / (precision + recall) if precision + recall else 0.0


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
        fit = iou([shape for _, shape in truths], [place for _, place in candidates])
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
