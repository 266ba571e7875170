"""Which of a data set's images are most worth a person's look."""

import heapq
import math
from collections.abc import Iterable

from la_neuron.core.results.boxes import Detection
from la_neuron.core.results.result import Result
from la_neuron.datasets.saved.items import Item

WHOLE_IMAGE = "whole-image box"


def faults_of(result: Result) -> list[str]:
    faults = {
        WHOLE_IMAGE: result.whole_image.any(),
        "cut off": result.cut_off,
        "unanswered": result.unanswered,
        "unmatched": result.unmatched,
        "guessed class": any(each.guessed for each in result),
    }
    return [name for name, is_so in faults.items() if is_so]


def certainty_of(detection: Detection) -> float | None:
    """Results that were saved with no certainty go by their confidence."""
    return detection.confidence if detection.certainty is None else detection.certainty


def least_certainty(result: Result) -> float | None:
    return min((each for each in map(certainty_of, result) if each is not None), default=None)


def _rank(item: Item) -> tuple[bool, bool, float]:
    faults, certainty = faults_of(item.result), least_certainty(item.result)
    return WHOLE_IMAGE not in faults, not faults, math.inf if certainty is None else certainty


def most_doubtful(items: Iterable[Item], count: int) -> list[Item]:
    """A box over the whole image comes first, then other faults, and then the least certain detection."""
    return heapq.nsmallest(count, items, key=_rank)
