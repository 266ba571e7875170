"""The figures of one set of images."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from la_neuron.datasets.storage import Location
from la_neuron.evaluation.cases import Case, read_cases
from la_neuron.evaluation.coco_metrics import average_precision, class_f1
from la_neuron.evaluation.image_f1 import image_f1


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
