"""Maps the model's spelling of a label to the phrases that were asked for. See docs/reference/classes.md."""

import re
import unicodedata
from collections.abc import Sequence
from difflib import SequenceMatcher

ALIKE_WHEN_ALONE = 0.6  # a long, garbled word most likely means the only label asked
ALIKE_AMONG_OTHERS = 0.8
CLEAR_LEAD = 0.1
SHORTEST_GARBLED = 7  # shorter words that differ by a letter are other words: horse, house
LONGEST_COMPARED = 300

ARTICLES = ("the", "a", "an")
NEGATIONS = {
    *("no", "not", "non", "un", "never", "none", "without", "missing", "absent", "lacking", "free", "off", "except"),
    *("sans", "pas", "ohne", "kein", "keine", "nicht", "sin", "sem", "senza", "без", "не", *"不没沒无無未非"),
}
# What follows one of these is another thing than the phrase's own: "a man with a dog" is no dog.
LINKS = {
    *("with", "wearing", "holding", "carrying", "riding", "who", "that", "which"),
    *("on", "in", "at", "by", "near", "next", "beside", "behind", "above", "below", "under"),
    *("of", "to", "from", "inside", "over"),
}
_HAN = "\u3400-\u9fff"


def matching_phrases(spelling: str, phrases: Sequence[str]) -> list[int]:
    """The indices of the phrases that this spelling stands for. More than one means that it is ambiguous."""
    return repeated_phrases(spelling, phrases) or _guessed_phrases(spelling, phrases)


def repeated_phrases(spelling: str, phrases: Sequence[str]) -> list[int]:
    """Those that it matches with no guess. An answer with no label at all is about whatever was asked."""
    if not spelling.strip():
        return list(range(len(phrases)))
    for simplify in (str.strip, _without_case_or_stop, _letters, _without_article):
        plain = simplify(spelling)
        if plain and (same := [index for index, phrase in enumerate(phrases) if simplify(phrase) == plain]):
            return same
    return [index for index, phrase in enumerate(phrases) if _same_noun(*map(_without_article, (spelling, phrase)))]


def _guessed_phrases(spelling: str, phrases: Sequence[str]) -> list[int]:
    words = _words(spelling)
    if shortened := [index for index, phrase in enumerate(phrases) if _shortens(words, phrase)]:
        return shortened
    likeness = sorted(((_likeness(spelling, phrase), at) for at, phrase in enumerate(phrases)), reverse=True)
    if len(phrases) == 1:
        return [0] if likeness[0][0] >= ALIKE_WHEN_ALONE else []
    (best, index), (second, _) = likeness[:2]
    return [index] if best >= ALIKE_AMONG_OTHERS and best - second >= CLEAR_LEAD else []


def _without_case_or_stop(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold().strip().removesuffix(".")


def _is_letter(character: str) -> bool:
    """Marks count, as many scripts write their vowels with them, and so do symbols: "+" names a button."""
    return unicodedata.category(character)[0] in "LMNS"


def _letters(text: str) -> str:
    return "".join(filter(_is_letter, _without_case_or_stop(text)))


def _without_article(text: str) -> str:
    return _letters(re.sub(r"^(the|an?) ", "", _without_case_or_stop(text)))


def _same_noun(first: str, second: str) -> bool:
    """Whether one is the other's regular plural."""
    one, many = sorted((first, second), key=len)
    plural = re.sub("(?<=[^aeiou])y$", "ie", re.sub("(?<=[sxzh])$", "e", one)) + "s"
    return len(one) > 2 and many in (plural, f"{one}s", re.sub("o$", "oes", one))


def _words(text: str) -> list[str]:
    """Without articles. Each Han character is one, as Chinese has no spaces."""
    plain = _without_case_or_stop(text).replace("w/o", "without").replace("n't", " not")
    spaced = "".join(each if _is_letter(each) else " " for each in plain)
    words = re.findall(f"[{_HAN}]|[^ {_HAN}]+", spaced)
    return [word for word in words if word not in ARTICLES]


def _shortens(words: list[str], phrase: str) -> bool:
    """Whether these are words of the phrase, in its order, that still name the same thing."""
    sentences = [_words(each) for each in re.split(r"(?<=[.!?;])\s+|[\u3002\uff01\uff1f]", phrase)]
    for whole in (_words(phrase), *sentences):
        subject = whole[: next((at for at, word in enumerate(whole) if at and word in LINKS), None)]
        left = iter(whole)
        is_part = bool(words) and all(word in left for word in words) and words[0] in subject
        if is_part and _negations(words) == _negations(whole) and set(words) - NEGATIONS:
            return True
    return False


def _negations(words: list[str]) -> int:
    return sum(word in NEGATIONS for word in words)


def _likeness(spelling: str, phrase: str) -> float:
    first, second, words, asked = _letters(spelling), _letters(phrase), _words(spelling), _words(phrase)
    if not (first and second) or re.findall(r"\d+", first) != re.findall(r"\d+", second):
        return 0.0  # "gate 12" is not a garbled "gate 13"
    if _negations(words) != _negations(asked):
        return 0.0
    pairs = zip(words, asked, strict=True) if len(words) == len(asked) else [(first, second)]
    if not all(one == other or _may_be_garbled(one, other) for one, other in pairs):
        return 0.0  # one word is another word: red car, red cat
    shorter, longer = sorted((first, second), key=len)
    if longer.endswith(shorter) and len(longer) - len(shorter) > 1:
        return 0.0  # what is put in front changes the meaning: unripe
    return _ratio(first, second)


def _may_be_garbled(first: str, second: str) -> bool:
    is_long = min(len(first), len(second)) >= SHORTEST_GARBLED
    return _same_noun(first, second) or (is_long and _ratio(first, second) >= ALIKE_WHEN_ALONE)


def _ratio(first: str, second: str) -> float:
    return SequenceMatcher(None, first[:LONGEST_COMPARED], second[:LONGEST_COMPARED], autojunk=False).ratio()
