"""The classes that a user asks for, as people type and save them: a list, a mapping, a string or a file."""

import csv
import io
import json
import os
import re
import unicodedata
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from la_neuron.errors import PromptError
from la_neuron.text_files import decode_text

MAX_LABELS = 10_000
_INVISIBLE = re.compile("[\ufeff\u200b]")
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")

LabelsLike = str | os.PathLike[str] | Iterable[str | tuple[str, str]] | Mapping[str, str] | Mapping[int, str]

SUFFIXES = (".txt", ".names", ".csv", ".tsv", ".json", ".yaml", ".yml")
MAX_FILE_BYTES = 4 * 2**20
TITLE_ROWS = 10
NAME_COLUMNS = ("name", "label", "class", "category", "classname", "names", "labels", "classes", "categories")
PHRASE_COLUMNS = ("phrase", "prompt")
LIST_KEYS = ("names", "labels", "classes", "categories")  # under which a larger document keeps its classes
_WRAPPING = re.compile(r"^```\w*$|\x1a", re.MULTILINE)  # a Markdown fence, or the mark that DOS tools end a file with

Pairs = list[tuple[object, object]]  # each class's name and phrase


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
        raise PromptError(f"a label should be text, not {text!r:.40}")
    if _NOT_TEXT.search(text):
        raise PromptError(f"the label {text!r:.40} holds bytes that are not text. Give it as UTF-8")
    return " ".join(unicodedata.normalize("NFC", _INVISIBLE.sub("", text)).split())


def _entry_pattern(separator: str) -> re.Pattern[str]:
    """`name` or `name = phrase`, where either may be in double quotes."""
    part = r'(?:[^\S\n]*["\u201c]((?:[^"\u201c\u201d\n]|"")*)["\u201d][^\S\n]*|(.*?))'
    return re.compile(rf"{part}(?:(?<=[^\S\n])=[^\S\n]{part})?(?:{separator}|\Z)")


_IN_A_STRING = _entry_pattern(r"[,\uff0c\u3001\n]|</c>")
_ALONE_ON_A_LINE = _entry_pattern(r"\n")


def labels_in_text(text: str, pattern: re.Pattern[str] = _IN_A_STRING) -> Pairs:
    """Split at commas outside quotes. Chinese and Japanese commas and the official `</c>` separate too."""
    return [
        (quoted_name.replace('""', '"') or name, quoted_phrase.replace('""', '"') or phrase)
        for quoted_name, name, quoted_phrase, phrase in pattern.findall(text)
    ]


def labels_in_file(path: Path) -> Pairs:
    read = {".json": _json, ".yaml": _yaml, ".yml": _yaml, ".csv": _table, ".tsv": _table}.get(
        path.suffix.lower(), _list
    )
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise ValueError(f"it is over {MAX_FILE_BYTES // 2**20} MiB")
        return read(_WRAPPING.sub("", decode_text(data)))
    except (OSError, ValueError, RuntimeError, csv.Error) as cause:
        raise PromptError(f"cannot read the labels in {path}: {getattr(cause, 'strerror', cause)}") from None


def _list(text: str) -> Pairs:
    """One label a line, commas and all. A single line is read as a string is."""
    lines = [line.strip() for line in text.split("\n")]
    lines = [line.rstrip(",;\t ") for line in lines if line and not re.match(r"#(\s|$)", line)]
    return labels_in_text("\n".join(lines), _IN_A_STRING if len(lines) == 1 else _ALONE_ON_A_LINE)


def _table(text: str) -> Pairs:
    """A table needs a header, which says where its names are, unless it has just one row or one column."""
    text = re.sub(r"\Asep=.\n", "", text)
    tables = [_rows(text, delimiter) for delimiter in ",;\t|"]
    for rows in sorted(tables, key=lambda rows: -max(map(len, rows), default=0)):
        # The widest first, as a title above the header may say "Classes" too.
        for at, row in sorted(enumerate(rows[: TITLE_ROWS + 1]), key=lambda each: -sum(map(bool, each[1]))):
            header = [re.sub(r"[\s_]", "", cell).casefold() for cell in row]
            if (name := _column(header, NAME_COLUMNS)) is not None and _is_header(at, rows):
                phrase = _column(header, PHRASE_COLUMNS)
                return [(_cell(each, name), _cell(each, phrase)) for each in rows[at + 1 :] if each != row]
    rows = max(tables, key=lambda rows: min(map(len, rows), default=0))
    filled = [[cell for cell in row if cell] for row in rows]
    if len(rows) > 1 and any(len(row) > 1 for row in filled):
        raise ValueError("it has several columns. Head the classes' column 'name', and that of any phrases 'phrase'")
    return [(cell, "") for row in filled for cell in row]


def _rows(text: str, delimiter: str) -> list[list[str]]:
    rows = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    return [cells for row in rows if any(cells := [cell.strip() for cell in row]) and not cells[0].startswith("# ")]


def _is_header(at: int, rows: list[list[str]]) -> bool:
    """Only titles stand above a header: "label" further down a list is a label, and so it is in a lone row of them."""
    widths = [sum(map(bool, row)) for row in rows[: at + 1]]
    heads_something = len(rows) > at + 1 or any(cell.casefold() in ("id", *PHRASE_COLUMNS) for cell in rows[at])
    return heads_something and all(width < widths[-1] for width in widths[:-1])


def _column(header: list[str], names: Iterable[str]) -> int | None:
    return next((header.index(name) for name in names if name in header), None)


def _cell(row: list[str], column: int | None) -> str:
    return row[column] if column is not None and column < len(row) else ""


def _json(text: str) -> Pairs:
    try:
        return _document(json.loads(text))
    except json.JSONDecodeError as cause:
        raise ValueError(f"it is not valid JSON ({cause})") from None


def _yaml(text: str) -> Pairs:
    import yaml

    try:
        return _document(yaml.load(text, yaml.BaseLoader))  # it builds only text, so a class named "no" stays one
    except yaml.YAMLError as cause:
        raise ValueError(f"it is not valid YAML ({' '.join(str(cause).split())[:200]})") from None


def _document(data: Any) -> Pairs:
    """A list, a {class: phrase} or an {id: class}; alone, or inside YOLO's data.yaml or COCO's annotations."""
    if isinstance(data, dict):
        data = next((data[key] for key in LIST_KEYS if isinstance(data.get(key), list | dict)), data)
    if isinstance(data, dict) and all(str(key).isdecimal() for key in data):
        data = [data[key] for key in sorted(data, key=int)]
    if isinstance(data, dict):
        return list(data.items())
    if not isinstance(data, list):
        raise ValueError("it should hold a list of labels, or a mapping from class to phrase")
    return [(each.get("name"), each.get("phrase")) if isinstance(each, dict) else (each, "") for each in data]
