"""Guesses at the rest of a unit (a box, or a piece of a label), for causal rows to confirm."""

from collections.abc import Callable
from typing import NamedTuple

from la_neuron.checkpoint.config import WINDOW, Markup
from la_neuron.decoding.logits import LogitRow


class Guess(NamedTuple):
    token: int
    row: LogitRow | None = None  # the window row that it came from, if it was not implied by the grammar


def guess_rest(begun: list[int], guess_at: Callable[[int], Guess], markup: Markup) -> list[Guess]:
    """Continues a unit whose first tokens are committed, from the rows of the window that began with it."""
    if begun[-1] in (markup.box_end, markup.ref_end):
        return []
    guesses: list[Guess] = []
    in_box = begun[0] == markup.box
    for index in range(len(begun), WINDOW - 1 if in_box else WINDOW):
        guess = guess_at(index)
        if guess.token in (markup.null, markup.end, markup.box_end):
            break
        guesses.append(guess)
        if guess.token == markup.ref_end or (in_box and guess.token == markup.none):
            break
    return [*guesses, Guess(markup.box_end)] if in_box else guesses


def after_correction(token: int, later: list[Guess], markup: Markup) -> list[Guess]:
    """One wrong coordinate leaves the later ones as likely as before. A change of structure does not."""
    if token in (markup.box_end, markup.ref_end):
        return []
    if token == markup.none or (token in markup.coordinates and not later):
        return [Guess(markup.box_end)]
    return later


def ends_unit(answer: list[int], markup: Markup) -> bool:
    """Whether a window may start here: the model was trained on windows at the starts of units only."""
    closers = (markup.box_end, markup.ref_end)
    since = next((count for count, token in enumerate(reversed(answer)) if token in closers), len(answer))
    return since % WINDOW == 0
