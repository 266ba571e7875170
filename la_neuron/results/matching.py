"""Maps the model's spelling of a label back to the class that was asked for."""

import re
import unicodedata
from collections.abc import Sequence
from difflib import SequenceMatcher

ALIKE_WHEN_ALONE = 0.6  # a garbled word can hardly mean anything but the only label asked
ALIKE_AMONG_OTHERS = 0.8
CLEAR_LEAD = 0.1
SHORTEST_GARBLED = 5  # among others, shorter words that differ by a letter are other words
LONGEST_COMPARED = 300


def match_label(spelling: str, phrases: Sequence[str]) -> int | None:
    """The index of the one phrase that this spelling stands for, if there is one."""
    for simplify in (str.strip, _without_case_or_stop, _letters, _without_article):
        same = [index for index, phrase in enumerate(phrases) if simplify(phrase) == simplify(spelling)]
        if same and simplify(spelling):
            return same[0] if len(same) == 1 else None
    if not spelling.strip():
        return 0 if len(phrases) == 1 else None
    letters = _letters(spelling)
    likeness = sorted(((_likeness(letters, _letters(phrase)), at) for at, phrase in enumerate(phrases)), reverse=True)
    if len(phrases) == 1:
        return 0 if likeness[0][0] >= ALIKE_WHEN_ALONE else None
    (best, index), (second, _) = likeness[:2]
    clear = best >= ALIKE_AMONG_OTHERS and best - second >= CLEAR_LEAD and len(letters) >= SHORTEST_GARBLED
    return index if clear else None


def _without_case_or_stop(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold().strip().removesuffix(".")


def _letters(text: str) -> str:
    """Marks count as letters: many scripts write their vowels with them."""
    return "".join(each for each in _without_case_or_stop(text) if unicodedata.category(each)[0] in "LMN")


def _without_article(text: str) -> str:
    return _letters(re.sub(r"^(the|an?) ", "", _without_case_or_stop(text)))


def _likeness(first: str, second: str) -> float:
    if not (first and second) or re.findall(r"\d+", first) != re.findall(r"\d+", second):
        return 0.0  # "gate 12" is not a garbled "gate 13"
    shorter, longer = sorted((first, second), key=len)
    if shorter in longer and len(shorter) < SHORTEST_GARBLED and len(longer) - len(shorter) > 1:
        return 0.0  # a short word inside a longer one is another word: car, carpet
    if longer.endswith(shorter) and len(longer) - len(shorter) > 1:
        return 0.0  # what is put in front changes the meaning: unripe, no helmet
    return SequenceMatcher(None, first[:LONGEST_COMPARED], second[:LONGEST_COMPARED], autojunk=False).ratio()
