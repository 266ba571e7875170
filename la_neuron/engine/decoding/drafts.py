"""Where draft tokens come from: a window's guess at the rest of a unit, and the labels that the prompt asks for.

A unit is what one window decides: a box, or up to six tokens of a label.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import takewhile
from typing import Literal, NamedTuple

from la_neuron.engine.checkpoint.config import WINDOW, SpecialTokens
from la_neuron.engine.decoding.logits import Scored

# Estimates of how often drafts are right. They decide only which drafts are worth their rows.
COORDINATE_IS_RIGHT = 0.75
LABEL_GOES_ON = 0.95

Closed = Literal["nothing", "label", "box"]  # what an answer closed last; `None` leaves nothing open to a further box


class DraftToken(NamedTuple):
    """A token of speculative decoding, which a causal row of the next pass verifies."""

    token: int
    trusted: Scored | None = None  # by its window's row, if `accept_above` lets it through unverified


def draft_rest(begun: list[int], draft_at: Callable[[int], DraftToken], markup: SpecialTokens) -> list[DraftToken]:
    """Continues a unit whose first tokens are committed, from the rows of the window that began with it."""
    if markup.box_end in begun or markup.ref_end in begun:
        return []
    drafts: list[DraftToken] = []
    in_box = begun[0] == markup.box
    for index in range(len(begun), WINDOW - 1 if in_box else WINDOW):
        draft = draft_at(index)
        if draft.token in (markup.null, markup.end, markup.box_end):
            break
        drafts.append(draft)
        if draft.token == markup.ref_end or (in_box and draft.token in markup.nones):
            break
    return [*drafts, DraftToken(markup.box_end)] if in_box else drafts


def after_correction(token: int, later: list[DraftToken], markup: SpecialTokens) -> list[DraftToken]:
    """One wrong coordinate leaves the later ones as likely as before. A change of structure does not."""
    if token in (markup.box_end, markup.ref_end):
        return []
    if token in markup.nones or (token in markup.coordinates and not later):
        return [DraftToken(markup.box_end)]
    return later


class LabelDrafter:
    """Expects each label that is still to come, in the prompt's order, and each to be absent unless a box is noted.

    It learns from the answer so far how often that holds, so a crowded picture soon stops paying for drafts.
    """

    def __init__(self, labels: Iterable[list[int]], markup: SpecialTokens) -> None:
        self._markup = markup
        self._labels = tuple((markup.ref, *label, markup.ref_end) for label in labels)  # still to come
        self._absent = (markup.box, markup.none, markup.box_end)
        self._first_boxes: dict[tuple[int, ...], tuple[int, ...]] = {}  # by label
        self._label: tuple[int, ...] = ()  # the latest
        self._open: tuple[int, ...] = ()  # the tokens since a box or a label last closed
        self._closed: Closed = "nothing"
        self._hits: dict[Closed, tuple[int, int]] = {"nothing": (19, 20), "label": (1, 2), "box": (1, 2)}  # of tries

    def add(self, token: int) -> None:
        """Takes the next token. It rebinds and never mutates, so that `chain` can work on a shallow copy."""
        self._open += (token,)
        if token not in (self._markup.box_end, self._markup.ref_end):
            return
        said, (hits, tries) = self._open, self._hits[self._closed]
        if len(said) == 3 and said[::2] == self._absent[::2] and said[1] in self._markup.nones:
            self._absent = said  # as this model spells it
        self._hits = self._hits | {self._closed: (hits + (said == self._expected()), tries + 1)}
        if token == self._markup.ref_end:  # the model may skip a label, or misspell one
            self._label, self._labels = (
                said,
                self._labels[1 + (self._labels.index(said) if said in self._labels else 0) :],
            )
        self._closed = "label" if token == self._markup.ref_end else "nothing" if said == self._absent else "box"
        self._open = ()

    def note_predicted_box(self, drafted: list[int], predicted: list[int]) -> None:
        """A window that followed a rejected draft decides nothing, but is a good guess at its label's first box."""
        markup = self._markup
        if drafted[-1] == markup.ref_end and markup.ref in drafted and predicted[1] in markup.coordinates:
            label = drafted[-1 - drafted[::-1].index(markup.ref) :]
            coordinates = takewhile(markup.coordinates.__contains__, predicted[1 : WINDOW - 1])
            self._first_boxes[tuple(label)] = (markup.box, *coordinates, markup.box_end)

    def ends_unit(self, drafted: list[int]) -> bool:
        """Whether a window may start after these: the model was trained on windows at the starts of units only."""
        return len(self._after(drafted)._open) % WINDOW == 0

    def chain(self, drafted: list[int]) -> Iterator[tuple[list[int], float]]:
        """The units expected after those tokens, each with the probability that all is right up to its end."""
        ahead = self._after(drafted)
        probability = COORDINATE_IS_RIGHT ** sum(token in self._markup.coordinates for token in drafted)
        while (expected := ahead._expected()) and expected[: (done := len(ahead._open))] == ahead._open:
            hits, tries = ahead._hits[ahead._closed]
            probability *= LABEL_GOES_ON if done > 1 else hits / tries
            unit = list(expected[done : done + WINDOW])
            yield unit, probability
            ahead = ahead._after(unit)

    def _expected(self) -> tuple[int, ...]:
        if self._closed == "label":
            return self._first_boxes.get(self._label, self._absent)
        return next(iter(self._labels), ())

    def _after(self, tokens: list[int]) -> "LabelDrafter":
        if not tokens:
            return self
        ahead = object.__new__(LabelDrafter)  # `copy.copy` takes five times as long
        ahead.__dict__.update(self.__dict__)
        for token in tokens:
            ahead.add(token)
        return ahead
