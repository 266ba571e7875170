"""Scores a saved run against ground truth, class by class. See docs/reference/scoring-and-review.md."""

import heapq
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import filterfalse
from typing import NamedTuple

import numpy as np

from la_neuron.core.errors import InputError, LaNeuronWarning
from la_neuron.core.results.boxes import Detection
from la_neuron.core.results.result import Result
from la_neuron.core.validation import listed
from la_neuron.datasets.formats.pairing import ImageRef, pair_with_run
from la_neuron.datasets.formats.truth import UNMATCHED_LABEL, TrueBox, TrueImage, TruthSet, class_finder
from la_neuron.datasets.saved.result_file import Origin
from la_neuron.datasets.saved.saved_run import TEXT_CLASS, SavedRun, class_name
from la_neuron.datasets.scoring.matching import AP_IOUS, Curve, Matches, Rates, Tally, overlapping, tally_image

IMAGES_SHOWN = 24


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

    @property
    def thresholds(self) -> dict[str, float | None]:
        """For `export_results`."""
        return {str(each.name): each.threshold for each in self.classes}


class Verdict(NamedTuple):
    """On one image, at the chosen IoU."""

    origin: Origin
    size: tuple[int, int]
    right: list[Detection]
    false: list[Detection]
    missed: list[TrueBox]


class Scoring:
    """One pass over the run, which keeps what the figures and the report need."""

    def __init__(self, run: SavedRun, truth: TruthSet, iou: float) -> None:
        self.iou = iou
        self.confusions: Counter[tuple[str | None, str | None]] = Counter()  # by true class and detected class
        self._worst: list[tuple[int, int, Verdict]] = []
        self._ious = sorted({*AP_IOUS, iou})
        self._find, self._tallies = _shared_classes(run, truth)
        self._points = self._unmatched = 0
        pairs = pair_with_run(truth, run)
        order = {ref: number for number, ref in enumerate(pairs)}
        self.images = len(pairs)
        for line in run.lines():
            if line.result is not None and (ref := ImageRef.of(line.origin)) in pairs:
                if ref not in order:
                    raise InputError(
                        f"{run.name} holds results of several tasks for {line.origin.title}. Score each run separately"
                    )
                self._add(line.origin, line.result, pairs[ref], order.pop(ref))
        if run.has_regions:
            message = f"{run.name} searched only a region, so true boxes outside it count as missed"
            warnings.warn(message, LaNeuronWarning, stacklevel=2)
        if self._unmatched:
            message = f"boxes whose label matches no class that was asked for are not scored: {self._unmatched:,}"
            warnings.warn(message, LaNeuronWarning, stacklevel=2)
        if self._points:
            message = f"{truth.name} marks {self._points:,} objects with points, but only boxes can be truth"
            if not any(each.true_boxes for each in self._tallies.values()):
                raise InputError(message)
            warnings.warn(f"{message}. The points are left out", LaNeuronWarning, stacklevel=2)

    def _add(self, origin: Origin, result: Result, image: TrueImage, number: int) -> None:
        judged = None if image.judged is None else set(map(self._find, image.judged))

        def counts(name: str) -> bool:
            is_asked = not result.classes or name in result.classes
            return name in self._tallies and is_asked and (judged is None or name in judged)

        renamed = (TrueBox(self._find(box.label) or "", *box[1:]) for box in image.boxes_on(result.image_size))
        boxes = [box for box in renamed if counts(box.label)]
        truths = [box for box in boxes if len(box.place) == 4]
        self._unmatched += result.unmatched
        self._points += len(boxes) - len(truths)
        named = (replace(each, label=TEXT_CLASS) if class_name(origin, each) != each.label else each for each in result)
        detections = [
            each for each in named if counts(each.label) and (each.class_id is not None or not result.classes)
        ]
        partly_boxed = set(map(self._find, image.not_exhaustive))
        matches = tally_image(self._tallies, number, detections, truths, partly_boxed, self._ious)
        verdict = _verdict(origin, result.image_size, detections, truths, matches, self._bit(self.iou))
        self.confusions.update(_confusions(verdict, truths, self.iou))
        if errors := len(verdict.false) + len(verdict.missed):
            keep = heapq.heappush if len(self._worst) < IMAGES_SHOWN else heapq.heappushpop
            keep(self._worst, (errors, -number, verdict))

    def _bit(self, iou: float) -> int:
        return 1 << self._ious.index(iou)

    @property
    def worst(self) -> list[Verdict]:
        return [verdict for *_, verdict in sorted(self._worst, key=lambda each: each[:2], reverse=True)]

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
        if short := [each.name or "" for each in classes if each.detections and each.threshold is None]:
            goal = f"a precision of {precision:g}" if precision else "a right box"
            warnings.warn(
                f"no threshold gives {goal} for {listed(short)}, so none is chosen", LaNeuronWarning, stacklevel=2
            )
        return RunScores(self.images, classes, ClassScores.of(None, rates, np.array(aps), None, kept))


def _shared_classes(run: SavedRun, truth: TruthSet) -> tuple[Callable[[str], str | None], dict[str, Tally]]:
    """The run's name for each of the truth's labels, and the classes to score."""
    labels = [label for label in truth.all_classes() if label != UNMATCHED_LABEL]
    if run.reads_text:  # some sets label a box with what it says
        find = class_finder([TEXT_CLASS])
        return find if any(map(find, labels)) else lambda _: TEXT_CLASS, {TEXT_CLASS: Tally()}
    classes = list(run.asked) or [*run.class_ids(), *filterfalse(class_finder(run.class_ids()), labels)]
    find = class_finder(classes)
    known = set(map(find, labels))
    if labels and known == {None}:
        raise InputError(
            f"{truth.name} has the classes {listed(labels)}, and {run.name} has {listed(classes)}. To ask for a class "
            "in other words than its name, detect with --labels name=phrase"
        )
    boxed = dict.fromkeys(box.label for image in truth.images for box in image.boxes)
    if unasked := [label for label in labels if label in boxed and find(label) is None]:
        message = f"{run.name} did not look for {listed(unasked)}, so those boxes of {truth.name} are not scored"
        warnings.warn(message, LaNeuronWarning, stacklevel=2)
    # Where a format lists no classes, one that has no box may still have been looked for.
    if unknown := [name for name in classes if truth.classes and name not in known]:
        message = f"{truth.name} has no class {listed(unknown)}, so those detections are not scored"
        warnings.warn(message, LaNeuronWarning, stacklevel=2)
    return find, {name: Tally() for name in classes if name not in unknown}


def _verdict(
    origin: Origin,
    size: tuple[int, int],
    detections: list[Detection],
    truths: list[TrueBox],
    matches: Matches,
    bit: int,
) -> Verdict:
    outcomes = list(zip(detections, matches.right, matches.ignored, strict=True))
    right = [each for each, is_right, _ in outcomes if is_right & bit]
    false = [each for each, is_right, is_ignored in outcomes if not (is_right | is_ignored) & bit]
    missed = [box for box, found in zip(truths, matches.found, strict=True) if not (box.is_crowd or found & bit)]
    return Verdict(origin, size, right, false, missed)


def _confusions(verdict: Verdict, truths: list[TrueBox], iou: float) -> list[tuple[str | None, str | None]]:
    """A false box on an object of another class is a confusion, even if that object has its right box too."""
    mistaken: dict[int, TrueBox] = {}
    for at, rival, _ in overlapping(verdict.false, truths, iou):
        if truths[rival].label != verdict.false[at].label and not truths[rival].is_crowd:
            mistaken.setdefault(at, truths[rival])
    return [
        *((each.label, each.label) for each in verdict.right),
        *((mistaken[at].label if at in mistaken else None, each.label) for at, each in enumerate(verdict.false)),
        *((box.label, None) for box in (Counter(verdict.missed) - Counter(mistaken.values())).elements()),
    ]
