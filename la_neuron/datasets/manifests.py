"""Files that list images: plain text, a table, or JSON Lines."""

import csv
import os
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from la_neuron.datasets.storage import absolute, is_file, is_remote, local_copy
from la_neuron.datasets.text_files import json_objects, text_lines
from la_neuron.errors import InputError

PLAIN, TABLES, JSON_LINES = (".txt", ".lst"), (".csv", ".tsv"), (".jsonl", ".ndjson", ".manifest")
MANIFEST_SUFFIXES = (*PLAIN, *TABLES, *JSON_LINES)
PATH_KEYS = ("image", "image_path", "source-ref", "path", "file", "file_name", "file_path")  # the first found counts
ROWS_ABOVE_HEADER = 20


def read_manifest(manifest: str) -> Iterator[tuple[str, str]]:
    """Each entry as it is written, and its absolute path."""
    suffix = Path(manifest).suffix.lower()
    entries = _plain if suffix in PLAIN else _table if suffix in TABLES else _json_lines
    with local_copy(manifest, InputError) as copy:
        for entry in entries(copy, manifest):
            yield entry, resolved(entry, manifest.rpartition("/")[0])


def resolved(entry: str, folder: str) -> str:
    """A relative path starts from `folder`; failing that from the current folder, as `find` writes them."""
    spellings = list(dict.fromkeys([entry, entry.replace("\\", "/")]))
    if "://" in entry or entry.startswith(("/", "~/")):
        return absolute(entry)
    if is_remote(folder):
        return f"{folder}/{spellings[-1].removeprefix('./')}"
    candidates = [absolute(f"{start}/{each}") for start in (folder, os.curdir) for each in spellings]
    return next(filter(is_file, candidates), candidates[0])


def _plain(path: Path, name: str) -> Iterator[str]:
    for line in map(str.strip, text_lines(path, name)):
        if line and not line.startswith("# "):
            yield line[1:-1] if re.fullmatch('".+"', line) else line  # Windows' "Copy as path" adds the quotes


def _json_lines(path: Path, name: str) -> Iterator[str]:
    for where, record in json_objects(path, name):
        index = _path_column(list(record))
        entry = None if index is None else list(record.values())[index]
        if not isinstance(entry, str) or not entry.strip():
            raise InputError(f'{where} names no image. Give its path as text, under "image"')
        yield entry.strip()


def _table(path: Path, name: str) -> Iterator[str]:
    try:
        delimiter, header_row, header = _header(path, name)
        column = _path_column(header) or 0
        rows = csv.reader(text_lines(path, name), delimiter=delimiter, skipinitialspace=True, strict=False)
        for row in islice(rows, header_row + 1, None):
            entry = row[column].strip() if column < len(row) else ""
            if "\n" in entry:
                raise InputError(f"a quote above line {rows.line_num} of {name} is never closed")
            if entry and row != header:
                yield entry
    except csv.Error as cause:
        raise InputError(f"{name} is not a table that can be read: {cause}") from None


def _header(path: Path, name: str) -> tuple[str, int, list[str]]:
    """The delimiter, and the first row that names a column of paths. A title may stand above it."""
    lines = list(islice(text_lines(path, name), ROWS_ABOVE_HEADER))
    found = [
        (delimiter, index, row)
        for delimiter in ",;\t|"
        for index, row in enumerate(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))
        if _path_column(row) is not None
    ]
    if not found:
        raise InputError(f"{name} has no column of paths. Head it with one of {', '.join(PATH_KEYS)}")
    return min(found, key=lambda each: each[1])


def _path_column(names: list[str]) -> int | None:
    plain = [_letters(name) for name in names]
    return next((plain.index(key) for key in map(_letters, PATH_KEYS) if key in plain), None)


def _letters(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).lower()
