"""Reads boxes and points out of an answer. The parser keeps every whole box and invents none, however it strays."""

import math
import re
import warnings
from typing import Any

from la_neuron.core.errors import InputError, LaNeuronWarning
from la_neuron.core.results.boxes import MAX_COORDINATE, WHOLE_IMAGE_SHARE, Detection
from la_neuron.core.results.result import Result
from la_neuron.core.stats import StopReason

END = "<|im_end|>"
_MARKUP = re.compile(r"(</?ref>|</?box>|<[0-9]{1,4}>|<null>|<\|im_end\|>)")


class AnswerParser:
    """Takes an answer piece by piece, so that it serves whole answers and streams alike."""

    def __init__(self, image_size: tuple[int, int]) -> None:
        self.detections: list[Detection] = []
        self.answered: list[str] = []  # the labels that got a box, a point or None
        self.lists: list[int] = []  # for each detection, how many labels were written before it
        self._labels_written = 0
        self._size = image_size
        self._label = ""
        self._unclosed_label: list[str] | None = None
        self._box: list[int | str] | None = None
        self._supports: list[float | None] = []

    def text(self, text: str) -> None:
        if self._box is not None:
            self._box += [text.strip()] if text.strip() else []
        elif self._unclosed_label is not None:
            self._unclosed_label.append(text)

    def markup(self, spelling: str, support: float | None = None, sharpness: float | None = None) -> None:
        if spelling in ("<ref>", END):  # answers may be joined, and no label outlives its own
            self._label, self._unclosed_label, self._box = "", None if spelling == END else [], None
            self._labels_written += 1
        elif spelling in ("</ref>", "<box>"):
            if self._unclosed_label is not None:
                self._label, self._unclosed_label = "".join(self._unclosed_label).strip(), None
            self._box, self._supports = ([] if spelling == "<box>" else None), [support]
        elif spelling == "</box>":
            self._close_box(sharpness)
        elif not spelling[1:-1].isdigit():
            self._box = None
        elif self._box is None:
            self.text(spelling)
        else:
            self._box.append(int(spelling[1:-1]))
            self._supports.append(support)

    def _close_box(self, sharpness: float | None) -> None:
        box, self._box = self._box or [], None
        values = [value for value in box if isinstance(value, int) and value <= MAX_COORDINATE]
        if len(values) == len(box) and len(box) in (2, 4):
            self.detections.append(self._detection(values, sharpness))
            self.lists.append(self._labels_written)
        elif box not in (["None"], ["none"]):
            return
        if self.answered[-1:] != [self._label]:
            self.answered.append(self._label)

    def _detection(self, values: list[int], sharpness: float | None) -> Detection:
        xs, ys = sorted(values[0::2]), sorted(values[1::2])
        width, height = self._size
        corners = [(x * width / MAX_COORDINATE, y * height / MAX_COORDINATE) for x, y in zip(xs, ys, strict=True)]
        confidence = _confidence(self._supports)
        return Detection(
            self._label,
            tuple(value for corner in corners for value in corner),
            confidence,
            spelling=self._label,
            whole_image=(xs[-1] - xs[0]) * (ys[-1] - ys[0]) >= WHOLE_IMAGE_SHARE * MAX_COORDINATE**2,
            certainty=None if confidence is None or sharpness is None else confidence * sharpness,
        )


def _confidence(supports: list[float | None]) -> float | None:
    """The probability that a box starts here, times the geometric mean of its coordinates' support."""
    known = [support for support in supports if support is not None]
    return known[0] * math.prod(known[1:]) ** (1 / len(known[1:])) if len(known) == len(supports) else None


def parse_answer(answer: str, image_size: tuple[int, int]) -> Result:
    """The result that an answer's text stands for, on an image of this (width, height). It needs no model."""
    if not isinstance(answer, str):
        raise InputError(f"an answer should be text, not {type(answer).__name__}")
    size = _checked_size(image_size)
    parser = AnswerParser(size)
    for index, piece in enumerate(_MARKUP.split(answer)):
        (parser.markup if index % 2 else parser.text)(piece)
    # Many tools strip the end token, so only an answer that stops in mid-unit is known to be cut off.
    markup = _MARKUP.findall(answer)
    cut_off = bool(markup) and markup[-1] not in (END, "</box>")
    notices = ["the answer is cut off, so boxes may be missing"] if cut_off else []
    if answer.strip() and not markup:
        notices.append("the answer has no <ref> or <box> in it. Decode it with its special tokens kept")
    for notice in notices:
        warnings.warn(notice, LaNeuronWarning, stacklevel=2)
    stop_reason: StopReason = "max_new_tokens" if cut_off else "end"
    return Result(tuple(parser.detections), size, answer, stop_reason=stop_reason, notices=notices)


def _checked_size(size: Any) -> tuple[int, int]:
    try:
        width, height = size
        if 1 <= width < 2**31 and 1 <= height < 2**31:
            return int(width), int(height)
    except (TypeError, ValueError):
        pass
    raise InputError(f"the image size should be (width, height), both at least 1, not {size!r:.60}")
