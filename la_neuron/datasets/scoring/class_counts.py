"""What can be said of a saved run without ground truth: its counts, and the spread of its confidence."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from la_neuron.core.results.boxes import UNMATCHED_LABEL
from la_neuron.datasets.saved.account import FAILED, Account
from la_neuron.datasets.saved.dataset import Dataset
from la_neuron.datasets.saved.doubt import faults_of, most_doubtful
from la_neuron.datasets.saved.items import Item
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
    faults: dict[str, int]  # images that failed, or whose answer is faulty or empty
    account: Account


class Counting:
    def __init__(self, dataset: Dataset) -> None:
        self.confidences: dict[str, array[float]] = defaultdict(
            lambda: array("d"), {name: array("d") for name in dataset.classes}
        )
        self._images_by_class: Counter[str] = Counter()
        self._faults: Counter[str] = Counter()
        self._account = Account(notes=dataset.notes)
        self.doubtful = most_doubtful(self._counted(dataset), IMAGES_SHOWN)

    def _counted(self, dataset: Dataset) -> Iterator[Item]:
        for item in dataset.items(self._account):
            if item.failed:
                self._faults["failed"] += 1
                self._account.leave_out(FAILED, f"the first: {item.origin.error}")
                continue
            self._account.add(item)
            self._faults.update(faults_of(item.result) + ["nothing found"] * (not item.found))
            self._images_by_class.update({name or UNMATCHED_LABEL for name, _ in item.found})
            for name, each in item.found:
                self.confidences[name or UNMATCHED_LABEL].append(score_of(each))
            yield item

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
        return RunCounts(self._account.images + self._faults["failed"], classes, dict(self._faults), self._account)
