"""Which of a run's images are most worth a person's look."""

import heapq
import math
from collections.abc import Iterable

from la_neuron.core.results.boxes import Detection
from la_neuron.core.results.result import Result
from la_neuron.datasets.saved.images import Found
from la_neuron.datasets.saved.result_file import Line


def faults_of(result: Result) -> list[str]:
    faults = {"cut off": result.cut_off, "unanswered": result.unanswered, "unmatched": result.unmatched}
    return [name for name, is_so in faults.items() if is_so]


def certainty_of(detection: Detection) -> float | None:
    """Results that were saved with no certainty go by their confidence."""
    return detection.confidence if detection.certainty is None else detection.certainty


def least_certainty(result: Result) -> float | None:
    return min((each for each in map(certainty_of, result) if each is not None), default=None)


def doubt_rank(result: Result) -> tuple[bool, float]:
    """Lowest for the most doubtful: faulty answers first, and then by the least certain detection."""
    certainty = least_certainty(result)
    return not faults_of(result), math.inf if certainty is None else certainty


def most_doubtful(lines: Iterable[Line], count: int) -> list[Found]:
    found = ((line.origin, line.result) for line in lines if line.result is not None)
    return heapq.nsmallest(count, found, key=lambda each: doubt_rank(each[1]))
