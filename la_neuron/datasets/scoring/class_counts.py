"""What can be said of a saved run without ground truth: its counts, and the spread of its confidence."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from la_neuron.datasets.formats.truth import UNMATCHED_LABEL
from la_neuron.datasets.saved.doubt import faults_of, most_doubtful
from la_neuron.datasets.saved.result_file import Line
from la_neuron.datasets.saved.saved_run import SavedRun, class_name
from la_neuron.datasets.scoring.class_scores import IMAGES_SHOWN
from la_neuron.datasets.scoring.matching import score_of


@dataclass(frozen=True)
class ClassCounts:
    name: str
    detections: int
    images: int  # that hold at least one
    lowest_confidence: float | None
    median_confidence: float | None


@dataclass(frozen=True)
class RunCounts:
    images: int
    classes: list[ClassCounts]
    faults: dict[str, int]  # images that failed, or whose answer is cut off, unanswered, unmatched or empty


class Counting:
    def __init__(self, run: SavedRun) -> None:
        self.confidences: dict[str, array[float]] = defaultdict(
            lambda: array("d"), {name: array("d") for name in run.asked}
        )
        self._images_by_class: Counter[str] = Counter()
        self._faults: Counter[str] = Counter()
        self._images = 0
        self.doubtful = most_doubtful(self._counted(run), IMAGES_SHOWN)

    def _counted(self, run: SavedRun) -> Iterator[Line]:
        for line in run.lines():
            self._images += 1
            if (result := line.result) is None:
                self._faults["failed"] += 1
                continue
            self._faults.update(faults_of(result) + ["nothing found"] * (not result.detections))
            names = [
                UNMATCHED_LABEL if result.classes and each.class_id is None else class_name(line.origin, each)
                for each in result
            ]
            self._images_by_class.update(set(names))
            for name, each in zip(names, result, strict=True):
                self.confidences[name].append(score_of(each))
            yield line

    def counts(self) -> RunCounts:
        classes = [
            ClassCounts(
                name,
                len(values),
                self._images_by_class[name],
                min(values, default=None),
                float(np.median(values)) if values else None,
            )
            for name, values in self.confidences.items()
        ]
        return RunCounts(self._images, classes, dict(self._faults))
