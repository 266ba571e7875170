"""One self-contained HTML page about a run. report.html lays it out, and escapes every text."""

import base64
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from importlib import resources
from typing import Any, NamedTuple

import numpy as np

from la_neuron.core.errors import ImageError
from la_neuron.core.results.boxes import Detection
from la_neuron.core.results.drawing import confidence_text, label_text, percent_text
from la_neuron.core.storage.locations import Location, encoded
from la_neuron.core.storage.publishing import publishing
from la_neuron.core.validation import counted
from la_neuron.datasets.saved.account import Account
from la_neuron.datasets.saved.doubt import certainty_of, faults_of, least_certainty
from la_neuron.datasets.saved.images import with_sources
from la_neuron.datasets.saved.items import Item
from la_neuron.datasets.saved.result_file import part_number
from la_neuron.datasets.scoring.class_counts import Counting, RunCounts
from la_neuron.datasets.scoring.class_scores import Outcome, RunScores, Scoring
from la_neuron.datasets.scoring.matching import RECALL_LEVELS

PICTURE_SIDE = 900
MOST_CURVES = 48
MOST_CONFUSED = 20
MOST_CAPTIONS = 16  # on one picture. Every shape still has its tooltip
CONFIDENCE_STEPS = (0, 0.5, 0.9, 0.99, 0.999, 0.9999, 1)  # by nines, as most confidences are close to 1


class Shape(NamedTuple):
    kind: str  # right, false, missed, plain or doubtful
    place: Sequence[float]
    caption: str


@dataclass
class Figure:
    item: Item
    shapes: list[Shape]
    remark: str
    picture: str = ""  # a data URL, unless the image is gone


def write_scores_report(
    out: Location, title: str, scoring: Scoring, scores: RunScores, precision: float | None, images: Location | None
) -> None:
    curves = {each: scoring.curve(str(each.name)) for each in scores.classes}
    commonest = sorted((each for each in curves if each.true_boxes), key=lambda each: -each.true_boxes)
    shown = set(commonest[:MOST_CURVES])
    spread = {
        kind: _histogram(curve.scores[curve.is_right == is_right] for curve in curves.values())
        for kind, is_right in (("right", True), ("false", False))
    }
    _write(
        out,
        [_outcome_figure(each) for each in scoring.worst],
        images,
        scores.account,
        title=title,
        scores=scores,
        iou=scoring.iou,
        precision=precision,
        curves=[(each, zip(RECALL_LEVELS, curves[each].precisions(), strict=True)) for each in curves if each in shown],
        has_more_curves=len(commonest) > MOST_CURVES,
        confusions=scoring.confusions,
        confused=_most_confused(scores, scoring.confusions),
        spread=spread,
    )


def write_counts_report(
    out: Location, title: str, counting: Counting, counts: RunCounts, images: Location | None
) -> None:
    figures, spread = list(map(_doubtful_figure, counting.doubtful)), _histogram(counting.confidences.values())
    _write(out, figures, images, counts.account, title=title, counts=counts, spread={"plain": spread})


def _histogram(confidences_by_class: Iterable[Any]) -> np.ndarray:
    counts = (np.histogram(each, CONFIDENCE_STEPS)[0] for each in confidences_by_class)
    return sum(counts, np.zeros(len(CONFIDENCE_STEPS) - 1, int))


def _most_confused(scores: RunScores, confusions: Counter[tuple[str | None, str | None]]) -> list[str | None]:
    errors: Counter[str | None] = Counter()
    for (true, detected), count in confusions.items():
        errors.update({} if true == detected else {true: count, detected: count})
    names = [each.name for each in scores.classes]
    shown = set(sorted(names, key=lambda name: -errors[name])[:MOST_CONFUSED])
    return [name for name in names if name in shown]


def _shape(kind: str, each: Detection, classes: Sequence[str] = ()) -> Shape:
    confidence = "" if each.confidence is None else confidence_text(each.confidence)
    return Shape(kind, each.coordinates, f"{label_text(each, classes)} {confidence}")


def _outcome_figure(outcome: Outcome) -> Figure:
    shapes = [_shape("right", each) for each in outcome.right] + [_shape("false", each) for each in outcome.false]
    shapes += [Shape("missed", box.place, box.label) for box in outcome.missed]
    remark = f"{len(outcome.missed):,} missed, {len(outcome.false):,} false, {len(outcome.right):,} right"
    return Figure(outcome.item, shapes, remark)


def _doubtful_figure(item: Item) -> Figure:
    result = item.result
    least = least_certainty(result)
    shapes = [
        _shape("doubtful" if least is not None and certainty_of(each) == least else "plain", each, result.classes)
        for each in result
    ]
    shapes.sort(key=lambda each: each.kind == "doubtful")  # on top, and sure of a caption
    remarks = faults_of(result) + ([] if least is None else [f"lowest certainty {confidence_text(least)}"])
    return Figure(item, shapes, ", ".join(remarks) or "nothing found")


def _add_pictures(figures: list[Figure], images: Location | None, account: Account) -> None:
    errors: list[ImageError] = []
    by_item = {id(each.item): each for each in figures}
    items = sorted((each.item for each in figures), key=lambda each: (each.origin.path, part_number(each.origin.place)))
    for source in with_sources(items, images, errors.append):
        picture = source.part.render()
        picture.thumbnail((PICTURE_SIDE, PICTURE_SIDE))
        by_item[
            id(source.item)
        ].picture = f"data:image/jpeg;base64,{base64.b64encode(encoded(picture, 'JPEG')).decode()}"
    if errors:
        account.notes.append(f"the report draws {len(errors):,} results without their images. The first: {errors[0]}")


def _write(out: Location, figures: list[Figure], images: Location | None, account: Account, **values: Any) -> None:
    import jinja2

    _add_pictures(figures, images, account)
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters.update(confidence=confidence_text, percent=percent_text, counted=counted)
    template = environment.from_string(resources.files(__package__).joinpath("report.html").read_text("utf-8"))
    values |= {"figures": figures, "account": account, "steps": CONFIDENCE_STEPS, "most_captions": MOST_CAPTIONS}
    with publishing(out) as draft:
        draft.path.write_text(template.render(values), encoding="utf-8", errors="backslashreplace")
