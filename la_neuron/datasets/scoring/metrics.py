"""The scores of a data set: which figures apply to it, and against which truth."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from la_neuron.core.errors import InputError
from la_neuron.core.storage.locations import Location
from la_neuron.datasets.formats.official_evaluation import REFERRING, Case, by_set, is_pointing, read_cases
from la_neuron.datasets.formats.shapes import is_polygon
from la_neuron.datasets.scoring.annotations import AnnotationFile, Truth
from la_neuron.datasets.scoring.class_metrics import average_precision, class_f1
from la_neuron.datasets.scoring.image_metrics import ACCURACY_TASKS, accuracy, image_f1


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
    scores = Scores(*head, image_f1(cases, is_pointing(cases)))
    if not _has_boxes_by_class(cases):
        return scores
    truth = annotations.truth(cases, whole) if annotations else Truth.of_lines(cases)
    precision = average_precision(truth)
    return replace(scores, coco_f1=class_f1(truth), ap=precision[0], ap50=precision[1]) if precision else scores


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
