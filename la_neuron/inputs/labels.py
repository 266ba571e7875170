"""The classes that a user asks for, from a list, a mapping, a comma-separated string or a file."""

import os
import re
import unicodedata
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass
from pathlib import Path

from la_neuron.errors import PromptError
from la_neuron.inputs.label_files import SUFFIXES, labels_in_file, labels_in_text

MAX_LABELS = 10_000
_INVISIBLE = re.compile("[\ufeff\u200b]")
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")

LabelsLike = str | os.PathLike[str] | Iterable[str | tuple[str, str]] | Mapping[str, str] | Mapping[int, str]


@dataclass(frozen=True)
class Label:
    name: str  # what results call the class
    phrase: str  # what the model is asked


def read_labels(labels: LabelsLike | None) -> list[Label]:
    """In the order given, without stray spaces, empty entries or repeats."""
    by_name: dict[str, Label] = {}
    by_phrase: dict[str, Label] = {}
    for given_name, given_phrase in _pairs(labels):
        name = _tidy(given_name)
        if not name:
            continue
        label = Label(name, _tidy("" if given_phrase is None else given_phrase) or name)
        for other in (by_name.setdefault(name, label), by_phrase.setdefault(label.phrase, label)):
            if other != label:
                raise PromptError(
                    f"each class needs one phrase of its own, but {other.name!r} asks for {other.phrase!r} "
                    f"and {label.name!r} for {label.phrase!r}"
                )
        if len(by_name) > MAX_LABELS:
            raise PromptError(f"there are more than {MAX_LABELS:,} labels. Ask for fewer at a time")
    if not by_name:
        raise PromptError("no labels were given. Name at least one thing to find, such as 'cat'")
    return list(by_name.values())


def _pairs(labels: object) -> Iterable[tuple[object, object]]:
    if isinstance(labels, os.PathLike):
        labels = labels_in_file(Path(labels))
    elif isinstance(labels, str):
        if labels.lower().endswith(SUFFIXES) and "," not in labels:  # never opened: it may be a stranger's request
            raise PromptError(f"{labels!r:.80} looks like a file. To read it, give a Path; to look for it, a list")
        labels = labels_in_text(labels)
    if isinstance(labels, Mapping):
        if not all(isinstance(key, int) for key in labels):
            return labels.items()
        labels = [labels[key] for key in sorted(labels)]  # {id: name}, as other detectors keep their classes
    if labels is None:
        return []
    if isinstance(labels, bytes) or not isinstance(labels, Iterable):
        raise PromptError(f"labels should be a list, a string, a mapping or a Path, not {type(labels).__name__}")
    entries = sorted(labels, key=str) if isinstance(labels, Set) else labels  # class ids must not change between runs
    return (entry if isinstance(entry, tuple) and len(entry) == 2 else (entry, "") for entry in entries)


def _tidy(text: object) -> str:
    if not isinstance(text, str):
        raise PromptError(f"a label should be text, not {type(text).__name__} ({text!r:.40})")
    if _NOT_TEXT.search(text):
        raise PromptError(f"the label {text!r:.40} holds bytes that are not text. Give it as UTF-8")
    return " ".join(unicodedata.normalize("NFC", _INVISIBLE.sub("", text)).split())
