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

    def __bool__(self) -> bool:
        return self.status == "found"


def element_in(result: Result, min_certainty: float = MIN_CERTAINTY) -> Element:
    """Of a result of the task `find_element`."""
    sure = [each for each in result if _is_sure(each, min_certainty)]
    if len(sure) > 1:
        return Element("ambiguous", None, result)
    if result.cut_off or result.unanswered or len(sure) < len(result):
        return Element("unsure", None, result)
    if not sure:
        return Element("absent", None, result)
    return Element("found", pixel_at(sure[0], result.image_size), result)


def _is_sure(match: Detection, min_certainty: float) -> bool:
    """The end of a phrase names the same thing, as in "the red circle". "Save" is not "Save As", nor is a near miss."""
    spelling, phrase = match.spelling.casefold(), match.label.casefold()
    is_named = not match.guessed or (phrase.endswith(f" {spelling}") and bool(matching_phrases(spelling, [phrase])))
    return is_named and not match.whole_image and (match.certainty or 0) >= min_certainty


def pixel_at(detection: Detection, image_size: tuple[int, int]) -> tuple[int, int]:
    """Its centre. A click on the far edge would miss the screen."""
    x, y = (min(round(at), side - 1) for at, side in zip(detection.centre, image_size, strict=True))
    return x, y
