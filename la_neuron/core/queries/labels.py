"""The classes that a user asks for. Each has an id, a name and one or more phrases."""

import os
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

from la_neuron.core.errors import PromptError

MAX_LABELS = 10_000
MAX_ENTRIES = 100 * MAX_LABELS  # past these, repeats count too, so an endless list is refused
MAX_ID = 2**31 - 1
SUFFIXES = (".txt", ".names", ".csv", ".tsv", ".json", ".yaml", ".yml", ".pbtxt", ".xml")

# The keys of a class's record or a table's columns, in lower case and without underscores. The first found counts.
NAME_KEYS = ("displayname", "name", "classname", "categoryname", "labelname", "label", "class", "category", "title")
PHRASE_KEYS = ("phrase", "phrases", "prompt", "prompts")
ID_KEYS = ("classid", "categoryid", "labelid", "id", "index", "idx")

_PLACEHOLDER = re.compile(r"unused[ _-]?\d*|n/a|\?{2,}|-+|~|_+(background|ignore|bg)_*|(?-i:LABEL_\d+)|", re.IGNORECASE)
_INVISIBLE = re.compile("[\ufeff\u200b]")
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")

LabelsLike = str | os.PathLike[str] | Iterable[Any] | Mapping[str, Any] | Mapping[int, Any]


@dataclass(frozen=True)
class Entry:
    """A class as it was written down, not yet checked."""

    name: object
    phrases: tuple[object, ...] = ()  # none: it is asked for by its name
    id: object = None  # none: its place is its id
    is_real: bool = True


@dataclass(frozen=True)
class Category:
    name: str  # what results call it
    phrases: tuple[str, ...]  # what the model is asked. None for a placeholder or a repeat, which only keeps an id
    id: int | None = None  # None in a plain list, which says nothing but an order


def read_labels(labels: object) -> tuple[Category, ...]:
    """From a string, a list or a mapping."""
    if not isinstance(labels, str):
        return categories_of(_without_repeats(entries_of(labels)))
    if labels.lower().endswith(SUFFIXES) and "," not in labels:  # never opened: it may be a stranger's request
        raise PromptError(
            f"{labels!r:.80} looks like a file. To read labels from it, give a pathlib.Path. "
            "To use it as a label, put it in a list"
        )
    if re.match(r"\s*([\[{]\s*['\"]|\[[^]]*,[^]]*]\s*$)", labels):
        raise PromptError(f"the labels {labels!r:.60} look like a list inside a string. Write them like cat,dog")
    typed = (replace(each, phrases=each.phrases or (each.name,)) for each in entries_in_text(labels))
    return categories_of(_without_repeats(typed))  # whoever types "unused" means it


def _without_repeats(entries: Iterable[Entry]) -> Iterator[Entry]:
    """A program's list is often gathered from its data. Only a named placeholder in it is there to keep a place."""
    seen = set()
    for count, each in enumerate(entries):
        name = _tidy(each.name)
        key = name, tuple(map(_tidy, each.phrases))
        is_placed = each.id is not None or (name and not each.phrases and _PLACEHOLDER.fullmatch(name))
        if is_placed or (name and key not in seen) or count > MAX_ENTRIES:
            yield each
        seen.add(key)


def categories_of(entries: Iterable[Entry]) -> tuple[Category, ...]:
    """In the order given. A placeholder or a repeat keeps its place, so that the ids after it do not shift."""
    categories: list[Category] = []
    places: dict[str, int] = {}  # of the real classes, by name
    has_ids = False
    for count, entry in enumerate(entries, 1):
        if count > MAX_LABELS:
            raise PromptError(f"there are more than {MAX_LABELS:,} labels. Ask for fewer at a time")
        name, given = _tidy(entry.name), tuple(filter(None, map(_tidy, entry.phrases)))
        is_real = entry.is_real and name and (given or not _PLACEHOLDER.fullmatch(name))
        if entry.id is not None and categories and not has_ids:
            _checked_id(None, categories[0].name)
        has_ids |= entry.id is not None
        id_ = _checked_id(entry.id, name) if has_ids else len(categories)
        phrases = tuple(dict.fromkeys(given or [name])) if is_real else ()
        at = places.setdefault(name, len(categories)) if is_real else len(categories)
        if at == len(categories):
            categories.append(Category(name, phrases, id_))
        elif not (more := tuple(each for each in phrases if each not in categories[at].phrases)):
            categories.append(Category(name, (), id_))
        elif (entry.id is None and len(phrases) == 1) or id_ == categories[at].id:
            categories[at] = replace(categories[at], phrases=categories[at].phrases + more)
        else:
            raise PromptError(f"the classes {categories[at].id} and {id_} are both named {name!r:.60}. Rename one")
    return _checked(categories, has_ids)


def _checked(categories: list[Category], has_ids: bool) -> tuple[Category, ...]:
    by_id: dict[int | None, Category] = {}
    by_phrase: dict[str, Category] = {}
    for each in categories:
        if (other := by_id.setdefault(each.id, each)).name != each.name:
            raise PromptError(f"{other.name!r:.60} and {each.name!r:.60} both have the id {each.id}. Change one")
        for phrase in each.phrases:
            if (other := by_phrase.setdefault(phrase, each)) is not each:
                raise PromptError(
                    f"each class needs phrases of its own, but {other.name!r:.60} and {each.name!r:.60} "
                    f"both ask for {phrase!r:.60}"
                )
    real = [each for each in categories if each.phrases]
    if not real:
        named = next((f", only placeholders such as {each.name!r:.40}" for each in categories if each.name), "")
        raise PromptError(f"no labels were given{named}. Name at least one thing to find, such as 'cat'")
    if len(by_phrase) > MAX_LABELS:
        raise PromptError(f"there are more than {MAX_LABELS:,} phrases. Ask for fewer at a time")
    kept = [each for each in by_id.values() if each.name]
    if has_ids or [each.id for each in real] != list(range(len(real))):
        return tuple(kept)
    names = {each.name for each in real}
    return tuple(replace(each, id=None) for each in kept if each.phrases or each.name not in names)


def _checked_id(value: object, name: str) -> int:
    digits = re.fullmatch(r"([0-9]{1,10})([.,]0)?", str(value).strip())  # spreadsheets write 7 as 7.0
    if not digits or int(digits[1]) > MAX_ID:
        given = "has none" if value in (None, "") else f"has {value!r:.40}"
        raise PromptError(f"each class's id should be a whole number from 0 to {MAX_ID:,}, but {name!r:.60} {given}")
    return int(digits[1])


def _tidy(text: object) -> str:
    if not isinstance(text, str):
        raise PromptError(f"a label should be text, not {text!r:.40}")
    if _NOT_TEXT.search(text):
        raise PromptError(f"the label {text!r:.40} holds bytes that are not text. Give it as UTF-8")
    return " ".join(unicodedata.normalize("NFC", _INVISIBLE.sub("", text)).split())


def entries_of(labels: object) -> Iterable[Entry]:
    """Of {id: class}, {name: id}, {name: phrases}, or a list of classes."""
    if labels is None:
        return []
    if isinstance(labels, Mapping):
        if all(isinstance(key, Integral) for key in labels):
            return [replace(_entry(labels[key]), id=key) for key in sorted(labels)]
        if all(isinstance(value, Integral) for value in labels.values()):
            return [Entry(name, id=labels[name]) for name in sorted(labels, key=labels.__getitem__)]
        return map(_entry, labels.items())
    if isinstance(labels, bytes) or not isinstance(labels, Iterable):
        raise PromptError(f"labels should be a list, a string, a mapping or a Path, not {type(labels).__name__}")
    return map(_entry, sorted(labels, key=str) if isinstance(labels, Set) else labels)  # the same ids in every run


def _entry(item: object) -> Entry:
    """A name; a (name, phrases); a list of phrases, of which the first is the name; or a record."""
    if isinstance(item, tuple) and len(item) == 2:
        return Entry(item[0], _phrases(item[1]))
    if isinstance(item, list | tuple) and item:
        return Entry(item[0], tuple(item) if len(item) > 1 else ())
    if not isinstance(item, Mapping):
        return Entry(item)
    record = {str(key).replace("_", "").lower(): value for key, value in item.items()}
    name, phrases, id_ = (
        next((record[key] for key in keys if key in record), None) for keys in (NAME_KEYS, PHRASE_KEYS, ID_KEYS)
    )
    return Entry(name, _phrases(phrases), id_, is_real=phrases != [])


def _phrases(given: object) -> tuple[object, ...]:
    return tuple(given) if isinstance(given, list | tuple) else () if given is None else (given,)


def _entry_pattern(separator: str) -> re.Pattern[str]:
    """`name` or `name = phrase`, where either may be in double quotes. `>=` and `==` are part of a name."""
    part = r'(?:[^\S\n]*["\u201c]((?:[^"\u201c\u201d\n]|"")*)["\u201d][^\S\n]*|(.*?))'
    return re.compile(rf"{part}(?:(?<=[^<>!=,\n])=(?=[^=,\n]){part})?(?:{separator}|\Z)")


ALONE_ON_A_LINE = _entry_pattern(r"\n")
_AT_COMMAS = _entry_pattern(r"[,\uff0c\u3001\n]|</c>")
_AT_OTHER_MARKS = _entry_pattern(r"[;\uff1b\t]|\s\.(?:\s|\Z)")
_AT_FULL_STOPS = _entry_pattern(r"(?<!\b(?:st|dr|mr))\.(?:\s|\Z)")


def entries_in_text(text: str, pattern: re.Pattern[str] | None = None) -> list[Entry]:
    """Split outside quotes at commas, of any script, or at the official `</c>`. Failing those, as other tools do."""
    if pattern is None:
        text = text.strip()
        pattern = _AT_COMMAS if re.search(r"[,\uff0c\u3001\n]|</c>", text) else _AT_OTHER_MARKS
        if pattern is not _AT_COMMAS and text.islower() and text.endswith(".") and ". " in text:
            pattern = _AT_FULL_STOPS  # Grounding DINO's "a cat. a remote control."; sentences have capitals
    pairs = (_name_and_phrase(*parts) for parts in pattern.findall(text))
    return [Entry(name, (phrase,) if phrase else ()) for name, phrase in pairs if name]


def _name_and_phrase(quoted_name: str, name: str, quoted_phrase: str, phrase: str) -> tuple[str, str]:
    if name and phrase and "=" in name + phrase:  # of several, only one between spaces parts the two
        name, _, phrase = f"{name}={phrase}".partition(" = ")
    return (quoted_name.replace('""', '"') or name).strip(), (quoted_phrase.replace('""', '"') or phrase).strip()
