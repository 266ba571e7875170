"""Scores a saved run against ground truth, class by class. See docs/reference/scoring-and-review.md."""

import heapq
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import filterfalse
from typing import NamedTuple

import numpy as np

from la_neuron.core.errors import InputError
from la_neuron.core.results.boxes import UNMATCHED_LABEL, Detection
from la_neuron.core.validation import listed
from la_neuron.datasets.export.corrections import paired
from la_neuron.datasets.formats.truth import TrueBox, TrueImage, TruthSet, class_finder
from la_neuron.datasets.saved.account import UNMATCHED, Account
from la_neuron.datasets.saved.dataset import Dataset
from la_neuron.datasets.saved.items import TEXT_CLASS, Item, Verdicts, image_id
from la_neuron.datasets.scoring.matching import AP_IOUS, Curve, Matches, Rates, Tally, overlapping, tally_image

IMAGES_SHOWN = 24
UNASKED = "true boxes of classes that were not asked for"
UNJUDGED = "boxes of classes that the truth says nothing of"
POINTS = "true objects that are marked with points, as only boxes can be truth"
IN_A_REGION = "the run searched only a region, so true boxes outside it count as missed"


@dataclass(frozen=True)
class ClassScores:
    """Shares are from 0 to 1, and None where there is nothing to divide by."""

    name: str | None  # None for all classes together
    true_boxes: int
    detections: int
    precision: float | None
    recall: float | None
    f1: float | None
    ap: float | None
    ap50: float | None
    threshold: float | None
    precision_at_threshold: float | None
    recall_at_threshold: float | None
    f1_at_threshold: float | None

    @classmethod
    def of(cls, name: str | None, rates: Rates, aps: np.ndarray, threshold: float | None, kept: Rates) -> "ClassScores":
        """`aps` has a row for each class with a true box, and a column for each of `AP_IOUS`."""
        ap, ap50 = (float(aps.mean()), float(aps[:, 0].mean())) if len(aps) else (None, None)
        counts = rates.right + rates.missed, rates.right + rates.false
        figures = rates.precision, rates.recall, rates.f1, ap, ap50, threshold, kept.precision, kept.recall, kept.f1
        return cls(name, *counts, *figures)


@dataclass(frozen=True)
class RunScores:
    images: int  # that have both a result and truth
    classes: list[ClassScores]
    total: ClassScores
    account: Account

    @property
    def thresholds(self) -> dict[str, float | None]:
        """For `export_results`."""
        return {str(each.name): each.threshold for each in self.classes}


class Outcome(NamedTuple):
    """On one image, at the chosen IoU."""

    item: Item
    right: list[Detection]
    false: list[Detection]
    missed: list[TrueBox]


class Scoring:
    """One pass over the data set, which keeps what the figures and the report need."""

    def __init__(self, dataset: Dataset, truth: TruthSet, iou: float) -> None:
        self.iou = iou
        self.confusions: Counter[tuple[str | None, str | None]] = Counter()  # by true class and detected class
        self._worst: list[tuple[int, int, Outcome]] = []
        self._ious = sorted({*AP_IOUS, iou})
        self._account = account = Account()
        self._find, self._tallies = _shared_classes(dataset, truth, account)
        pairs = paired(truth, dataset)
        order = {key: number for number, key in enumerate(pairs)}
        for item in dataset.items(account, only={sha256 for sha256, _ in pairs}):
            if not item.failed and (key := image_id(item.origin)) in pairs:
                self._add(item, pairs[key][0], order[key])
        true_boxes = sum(each.true_boxes for each in self._tallies.values())
        if account.left_out[POINTS] and not true_boxes:
            raise InputError(f"{truth.name} marks its objects with points, but only boxes can be truth")
        if not account.images:
            raise InputError(f"no image of {truth.name} can be scored: {'; '.join(account.warnings())}")
        truth_source = f"{truth.name} (the truth)"
        account.images_by_source[truth_source], account.boxes_by_source[truth_source] = account.images, true_boxes
        account.notes += dataset.notes + truth.notes

    def _add(self, item: Item, image: TrueImage, number: int) -> None:
        """A class counts where a run was asked about it and a person looked for it."""
        judged, asked = set(map(self._find, image.judged or ())), item.verdicts.by_class
        verdicts = {name: asked[name] for name in judged & self._tallies.keys() if name and name in asked}
        # A run that names no classes answers for all of the truth's.
        scored = verdicts.keys() | {name for name in judged & self._tallies.keys() if name not in item.verdicts.places}
        renamed = [TrueBox(self._find(box.label) or "", *box[1:]) for box in image.boxes_on(item.size)]
        boxes = [box for box in renamed if box.label in scored]
        truths = [box for box in boxes if len(box.place) == 4]
        self._account.leave_out(UNASKED, count=len(renamed) - len(boxes))
        self._account.leave_out(POINTS, count=len(boxes) - len(truths))
        item = item.keeping([each for each in item.found if each[0]], UNMATCHED)
        item = item.keeping([each for each in item.found if each[0] in scored], UNJUDGED)
        self._account.add(replace(item, verdicts=Verdicts([], verdicts)))
        if item.verdicts.overall.in_region and IN_A_REGION not in self._account.notes:
            self._account.notes.append(IN_A_REGION)
        detections = [replace(each, label=name) for name, each in item.found if name]
        partly_boxed = set(map(self._find, image.not_exhaustive))
        matches = tally_image(self._tallies, number, detections, truths, partly_boxed, self._ious)
        outcome = _outcome(item, detections, truths, matches, self._bit(self.iou))
        self.confusions.update(_confusions(outcome, truths, self.iou))
        if errors := len(outcome.false) + len(outcome.missed):
            keep = heapq.heappush if len(self._worst) < IMAGES_SHOWN else heapq.heappushpop
            keep(self._worst, (errors, -number, outcome))

    def _bit(self, iou: float) -> int:
        return 1 << self._ious.index(iou)

    @property
    def worst(self) -> list[Outcome]:
        return [outcome for *_, outcome in sorted(self._worst, key=lambda each: each[:2], reverse=True)]

    def curve(self, name: str) -> Curve:
        return self._tallies[name].curves([self._bit(self.iou)])[0]

    def scores(self, precision: float | None) -> RunScores:
        aps: list[list[float]] = []
        classes, rates, kept = [], Rates(0, 0, 0), Rates(0, 0, 0)
        for name, tally in self._tallies.items():
            curve, *at_ap_ious = tally.curves(map(self._bit, [self.iou, *AP_IOUS]))
            own_aps = [[each.precisions().mean() for each in at_ap_ious]] if tally.true_boxes else []
            threshold = curve.threshold(precision)
            own_rates, own_kept = curve.rates(), curve.rates(threshold or 0)
            classes.append(ClassScores.of(name, own_rates, np.array(own_aps), threshold, own_kept))
            aps, rates, kept = aps + own_aps, rates + own_rates, kept + own_kept
        reached = {each.name or "": each.precision_at_threshold or 0 for each in classes if each.detections}
        if short := [name for name, share in reached.items() if not share or share < (precision or 0)]:
            goal = f"a precision of {precision:g}" if precision else "a right box"
            remedy = "Each gets the one with the best precision, or if all are wrong one above them, or 1"
            self._account.notes.append(f"no threshold gives {goal} for {listed(short)}. {remedy}")
        total = ClassScores.of(None, rates, np.array(aps), None, kept)
        return RunScores(self._account.images, classes, total, self._account)


def _shared_classes(
    dataset: Dataset, truth: TruthSet, account: Account
) -> tuple[Callable[[str], str | None], dict[str, Tally]]:
    """The data set's name for each of the truth's labels, and the classes to score."""
    judged = {label for each in {image.judged for image in truth.images} for label in each or ()}
    labels = [label for label in dict.fromkeys([*truth.all_classes(), *sorted(judged)]) if label != UNMATCHED_LABEL]
    classes = list(dataset.classes)
    if dataset.classes == {TEXT_CLASS: "detect_text"}:  # some sets label a box with what it says
        find = class_finder(classes)
        return find if any(map(find, labels)) else lambda _: TEXT_CLASS, {TEXT_CLASS: Tally()}
    if not any(each.classes for each in dataset.questions):
        classes += filterfalse(class_finder(classes), labels)
    find = class_finder(classes)
    known = set(map(find, labels))
    if labels and known == {None}:
        raise InputError(
            f"{truth.name} has the classes {listed(labels)}, and {dataset.name} has {listed(classes)}. To ask for a "
            "class in other words than its name, detect with --labels name=phrase"
        )
    boxed = dict.fromkeys(box.label for image in truth.images for box in image.boxes)
    if unasked := [label for label in labels if label in boxed and find(label) is None]:
        account.advice[UNASKED] = f"{dataset.name} did not look for {listed(unasked)}"
    if unknown := [name for name in classes if name not in known]:
        account.advice[UNJUDGED] = f"{truth.name} has no class {listed(unknown)}"
    return find, {name: Tally() for name in classes if name in known}


def _outcome(item: Item, detections: list[Detection], truths: list[TrueBox], matches: Matches, bit: int) -> Outcome:
    outcomes = list(zip(detections, matches.right, matches.ignored, strict=True))
    right = [each for each, is_right, _ in outcomes if is_right & bit]
    false = [each for each, is_right, is_ignored in outcomes if not (is_right | is_ignored) & bit]
    missed = [box for box, found in zip(truths, matches.found, strict=True) if not (box.is_crowd or found & bit)]
    return Outcome(item, right, false, missed)


def _confusions(outcome: Outcome, truths: list[TrueBox], iou: float) -> list[tuple[str | None, str | None]]:
    """A false box on an object of another class is a confusion, even if that object has its right box too."""
    mistaken: dict[int, TrueBox] = {}
    for at, rival, _ in overlapping(outcome.false, truths, iou):
        if truths[rival].label != outcome.false[at].label and not truths[rival].is_crowd:
            mistaken.setdefault(at, truths[rival])
    return [
        *((each.label, each.label) for each in outcome.right),
        *((mistaken[at].label if at in mistaken else None, each.label) for at, each in enumerate(outcome.false)),
        *((box.label, None) for box in (Counter(outcome.missed) - Counter(mistaken.values())).elements()),
    ]
