"""The official rules that turn a window's six rows into tokens. docs/reference/engine.md lists them."""

from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple

from la_neuron.engine.checkpoint.config import WINDOW, SpecialTokens
from la_neuron.engine.decoding.sampling import Distribution

DOUBTFUL = -1  # stands for a coordinate that hybrid mode does not trust
TRUSTED_PROBABILITY = 0.9
TRUSTED_SPAN = 60

Rows = Callable[[int], Distribution]  # a row that no rule reads is never fetched in full


class Decision(NamedTuple):
    kind: Literal["im_end", "empty_box", "coord_box", "point_box", "error_box", "ref_object"]
    tokens: list[int]


def decide(row: Rows, uniform: Callable[[int], float], markup: SpecialTokens, hybrid: bool) -> Decision:
    six = _empty_box(row, markup) or _box(row, markup, hybrid) or _label(row, markup) or _picks(row, uniform, markup)
    return _commit(six, markup, hybrid)


def _at_least(row: Distribution, threshold: float, *tokens: int) -> bool:
    return row.probability(tokens, threshold) >= threshold


def _empty_box(row: Rows, markup: SpecialTokens) -> list[int] | None:
    if not _at_least(row(0), 0.7, markup.box):
        return None
    for index, token, threshold in ((2, markup.box_end, 0.2), (3, markup.null, 0.1), (4, markup.null, 0.1)):
        if row(index).probability((token,), threshold) <= threshold:
            return None
    if row(1).probability((markup.none,), 0.2) > 0.2:
        return [markup.box, markup.none, markup.box_end]
    respelt = (token for token in markup.nones if token != markup.none and row(1).text_probability(token) > 0.2)
    return next(([markup.box, token, markup.box_end] for token in respelt), None)


def _box(row: Rows, markup: SpecialTokens, hybrid: bool) -> list[int] | None:
    """Row 0 is not consulted, which is how greedy decoding comes to invent boxes."""
    if not _at_least(row(5), 0.2, markup.box_end, markup.null, markup.end):
        return None
    coordinates = []
    for index in range(1, 5):
        found = row(index).coordinates_among_best(4, markup.coordinates)
        if not found:
            return None
        spread = len(found) > 1 and max(found) - min(found) > TRUSTED_SPAN
        doubtful = hybrid and spread and not _at_least(row(index), TRUSTED_PROBABILITY, found[0])
        coordinates.append(DOUBTFUL if doubtful else found[0])
    return [markup.box, *coordinates, markup.box_end]


def _label(row: Rows, markup: SpecialTokens) -> list[int] | None:
    if not _at_least(row(0), 0.6, markup.ref):
        return None
    tokens = [markup.ref]
    for index in range(1, WINDOW):
        token = row(index).non_coordinate_among_best(5, markup.coordinates)
        if token is None:
            return None
        tokens.append(token)
    return tokens


def _picks(row: Rows, uniform: Callable[[int], float], markup: SpecialTokens) -> list[int]:
    first = row(0).pick(partial(uniform, 0))
    if first in (markup.null, markup.end):  # the other rows cannot matter, and may be too flat for the summary
        return [first]
    return [first, *(row(index).pick(partial(uniform, index)) for index in range(1, WINDOW))]


def _commit(six: list[int], markup: SpecialTokens, hybrid: bool) -> Decision:
    if six[0] in (markup.null, markup.end):
        return Decision("im_end", [markup.end])
    if six[0] != markup.box:
        tokens = six[: six.index(markup.null)] if markup.null in six else six
        doubled = tokens[-2:] == [markup.ref_end, markup.ref_end]
        return Decision("ref_object", tokens[:-1] if doubled else tokens)
    if six[1] in markup.nones:
        return Decision("empty_box", [markup.box, six[1], markup.box_end])
    count = 0
    while count < 4 and six[1 + count] in markup.coordinates:
        count += 1
    if count in (2, 4) and six[1 + count] == markup.box_end:
        return Decision("coord_box" if count == 4 else "point_box", six[: count + 2])
    return Decision("error_box", six[: count + 1]) if hybrid else Decision("coord_box", six)
