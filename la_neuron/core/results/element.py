"""What `find_element` returns: a place to click, or why there is none."""

from dataclasses import dataclass
from typing import Literal

from la_neuron.core.results.boxes import Detection
from la_neuron.core.results.matching import matching_phrases
from la_neuron.core.results.result import Result

MIN_CERTAINTY = 0.9

Status = Literal["found", "absent", "ambiguous", "unsure"]


@dataclass(frozen=True)
class Element:
    """It is true only if it was found."""

    status: Status
    point: tuple[int, int] | None  # x and y in the screen's pixels, only if it was found
    result: Result  # every match, with the notices
    reason: str = ""  # why it is unsure

    def __bool__(self) -> bool:
        return self.status == "found"


def element_in(result: Result, min_certainty: float = MIN_CERTAINTY) -> Element:
    """Of a result of the task `find_element`."""
    doubts = [doubt for each in result if (doubt := _doubt_of(each, min_certainty))]
    if len(result) - len(doubts) > 1:
        return Element("ambiguous", None, result)
    if result.cut_off or result.unanswered:
        doubts.append("the answer was cut off" if result.cut_off else "a look gave no answer, or two looks disagree")
    if doubts:
        return Element("unsure", None, result, doubts[0])
    if not result:
        return Element("absent", None, result)
    return Element("found", pixel_at(result[0], result.image_size), result)


def _doubt_of(match: Detection, min_certainty: float) -> str | None:
    """The end of a phrase names the same thing, as in "the red circle". "Save" is not "Save As", nor is a near miss."""
    spelling, phrase = match.spelling.casefold(), match.label.casefold()
    if match.guessed and not (phrase.endswith(f" {spelling}") and matching_phrases(spelling, [phrase])):
        return f"the model called a match {match.spelling!r:.60}"
    if match.whole_image:
        return "a match covers nearly the whole screen"
    return f"a match has a certainty below {min_certainty:g}" if (match.certainty or 0) < min_certainty else None


def pixel_at(detection: Detection, image_size: tuple[int, int]) -> tuple[int, int]:
    """Its centre. A click on the far edge would miss the screen."""
    x, y = (min(round(at), side - 1) for at, side in zip(detection.centre, image_size, strict=True))
    return x, y
