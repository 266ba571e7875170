"""The classes that a user asks for, from a list, a mapping, a comma-separated string or a file."""

import csv
import json
import os
import re
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from la_neuron.errors import PromptError
from la_neuron.validation import decode_text

MAX_LABELS = 10_000
MAX_LABEL_FILE_BYTES = 4 * 2**20
PHRASE_MARK = " = "  # in a string or a file: `name = the phrase to ask for`
_INVISIBLE = re.compile("[\ufeff\u200b]")

LabelsLike = str | os.PathLike[str] | Iterable[str] | Mapping[str, str]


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
        label = Label(name, _tidy(given_phrase) or name)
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
        return _file_pairs(Path(labels))
    if isinstance(labels, str):
        return map(_name_and_phrase, _split(labels))
    if isinstance(labels, Mapping):
        return labels.items()
    if labels is not None and (isinstance(labels, bytes) or not isinstance(labels, Iterable)):
        raise PromptError(f"labels should be a list, a string, a mapping or a Path, not {type(labels).__name__}")
    return ((label, "") for label in (() if labels is None else labels))


def _split(text: str) -> list[str]:
    """On commas outside double quotes. Full-width commas and the official `</c>` separate too."""
    pattern = r'\s*"((?:[^"]|"")*)"\s*(?:,|\uff0c|</c>|\n|\Z)|(.*?)(?:,|\uff0c|</c>|\n|\Z)'
    return [quoted.replace('""', '"') or bare for quoted, bare in re.findall(pattern, text)]


def _name_and_phrase(entry: str) -> tuple[str, str]:
    name, _, phrase = entry.partition(PHRASE_MARK)
    return name, phrase


def _file_pairs(path: Path) -> Iterable[tuple[object, object]]:
    try:
        if path.stat().st_size > MAX_LABEL_FILE_BYTES:
            raise ValueError(f"it is over {MAX_LABEL_FILE_BYTES // 2**20} MiB")
        text = decode_text(path.read_bytes())
        if path.suffix.lower() == ".json":
            return _pairs(json.loads(text))
        lines = [line.strip() for line in text.split("\n") if line.strip()]
        if len(lines) == 1:
            return _pairs(lines[0])
        return [_name_and_phrase(_unquoted(line)) for line in lines]
    except PromptError:
        raise
    except (OSError, ValueError, RecursionError, csv.Error) as cause:
        raise PromptError(f"cannot read the labels in {path}: {cause}") from None


def _unquoted(line: str) -> str:
    """A spreadsheet quotes a cell that has a comma, and may pad its rows with empty cells."""
    line = line.rstrip(",;\t ")
    return next(csv.reader([line]))[0] if re.fullmatch(r'"(?:[^"]|"")*"', line) else line


def _tidy(text: object) -> str:
    if not isinstance(text, str):
        raise PromptError(f"a label should be text, not {type(text).__name__} ({text!r:.40})")
    return " ".join(unicodedata.normalize("NFC", _INVISIBLE.sub("", text)).split())
