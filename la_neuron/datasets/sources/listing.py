"""Turns files, folders, globs and manifests into the files that they stand for, without holding them all."""

import csv
import glob
import os
import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from functools import cache
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from la_neuron.core.errors import InputError, StorageError
from la_neuron.core.storage.files import failing_as
from la_neuron.core.storage.locations import DRAWING_SUFFIXES, absolute, is_file, local_copy
from la_neuron.core.storage.publishing import LEDGER
from la_neuron.core.storage.s3 import is_remote, s3_objects
from la_neuron.core.storage.text import WRAPPING, json_lines, text_lines
from la_neuron.core.urls import without_secrets
from la_neuron.datasets.sources.inventory import inventory_objects, is_inventory

IMAGE_SUFFIXES = ".jpg .jpeg .jpe .jfif .png .apng .webp .tif .tiff .bmp .gif .avif .heic .heif .jp2 .ppm .pgm .pbm"
VIDEO_SUFFIXES = ".mp4 .m4v .mov .3gp .mkv .webm .avi .mpg .mpeg .mts .m2ts .wmv .flv .ogv"
MEDIA_SUFFIXES = (*IMAGE_SUFFIXES.split(), ".pdf", *VIDEO_SUFFIXES.split())
EXPORTED_COPY = re.compile(r"(.*)/images/(\w+/)?[^/]*-[0-9a-f]{12}(-page\d+|-frame\d+)?\.(jpg|png)", re.DOTALL)
WILDCARD = re.compile(r"[*?\[]")

PLAIN, TABLES, JSON_LINES = (".txt", ".lst"), (".csv", ".tsv"), (".jsonl", ".ndjson", ".manifest")
MANIFEST_SUFFIXES = (*PLAIN, *TABLES, *JSON_LINES)
PATH_KEYS = ("image", "image_path", "source-ref", "path", "file", "file_name", "file_path")  # the first found counts
ROWS_ABOVE_HEADER = 20


class Listed(NamedTuple):
    image: str  # as the user wrote it
    path: str  # absolute
    etag: str | None = None


def is_manifest(location: str) -> bool:
    path = absolute(location)
    return (path.lower().endswith(MANIFEST_SUFFIXES) or is_inventory(path)) and is_file(path)


def list_files(location: str) -> Iterator[Listed]:
    """A name that exists is taken literally, even if it looks like a glob."""
    path = absolute(location)
    if is_manifest(location):
        return _inventory_files(path) if is_inventory(path) else (Listed(*entry) for entry in read_manifest(path))
    if _is_input_file(path):
        return iter([Listed(location, path)])
    if is_remote(path):
        return _without_exports(_s3_files(path), path)
    if location and os.path.isdir(path):  # noqa: PTH112  (pathlib's raises on a name that is too long)
        return _without_exports(_folder_files(location, path, frozenset()), path)
    if WILDCARD.search(location):
        return _without_exports(_glob_files(location), path)
    raise InputError(f"there is no file or folder {without_secrets(location)}")


def _without_exports(files: Iterator[Listed], location: str) -> Iterator[Listed]:
    """An export among the inputs holds copies of them. They are listed only if `location` names that export."""
    is_export = cache(lambda folder: not f"{location}/".startswith(f"{folder}/") and is_file(f"{folder}/{LEDGER}"))
    return (each for each in files if not (found := EXPORTED_COPY.fullmatch(each.path)) or not is_export(found[1]))


def _is_input_file(path: str) -> bool:
    """S3 refuses to describe a forbidden object. Reading it will tell whether the fault is its own."""
    try:
        return is_file(path)
    except StorageError:
        if _is_media(path) and not WILDCARD.search(path):
            return True
        raise


def _is_media(name: str) -> bool:
    return name.lower().endswith(MEDIA_SUFFIXES) and not name.endswith(DRAWING_SUFFIXES)


def _folder_files(spelling: str, folder: str, above: frozenset[str]) -> Iterator[Listed]:
    real = os.path.realpath(folder)
    if real in above:  # a link back up the tree
        return
    with failing_as(f"list {spelling}"), os.scandir(folder) as entries:
        for entry in entries:
            image = f"{spelling.rstrip('/')}/{entry.name}"
            if entry.name.startswith(".") or entry.name == "lost+found":
                continue
            if os.path.isdir(entry.path):  # noqa: PTH112
                yield from _folder_files(image, entry.path, above | {real})
            elif _is_media(entry.name):
                yield Listed(image, entry.path)


def _glob_files(pattern: str) -> Iterator[Listed]:
    for match in glob.iglob(os.path.expanduser(pattern), recursive=True):  # noqa: PTH111, PTH207
        if Path(match).is_dir():
            yield from _folder_files(match, absolute(match), frozenset())
        elif _is_media(match):
            yield Listed(match, absolute(match))


def _s3_files(location: str) -> Iterator[Listed]:
    prefix, pattern = location.rstrip("/") + "/", []
    if WILDCARD.search(location) and next(s3_objects(prefix), None) is None:
        prefix, pattern = WILDCARD.split(location)[0], re.sub("/$", "/*", location).split("/")
    for path, etag in s3_objects(prefix):
        hidden = "/." in path[prefix.rindex("/") :]
        if _is_media(path) and not hidden and _matches(path.split("/"), pattern):
            yield Listed(path, path, etag)


def _matches(names: list[str], pattern: list[str]) -> bool:
    """As in a local glob, `*` stays within a name, `**` is any number of names, and a folder brings its files."""
    if not names or not pattern:
        return not pattern
    if pattern[0] == "**":
        return any(_matches(names[at:], pattern[1:]) for at in range(len(names)))
    return fnmatchcase(names[0], pattern[0]) and _matches(names[1:], pattern[1:])


def _inventory_files(report: str) -> Iterator[Listed]:
    """It lists everything in a bucket, so it is filtered as a folder is."""
    return (
        Listed(path, path, etag) for path, etag in inventory_objects(report) if _is_media(path) and "/." not in path
    )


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


def _lines(path: Path, name: str) -> Iterator[str]:
    return (WRAPPING.sub("", line) for line in text_lines(path, name))


def _plain(path: Path, name: str) -> Iterator[str]:
    for line in map(str.strip, _lines(path, name)):
        if line and not line.startswith("# "):
            yield line[1:-1] if re.fullmatch('".+"', line) else line  # Windows' "Copy as path" adds the quotes


def _json_lines(path: Path, name: str) -> Iterator[str]:
    for where, record in json_lines(_lines(path, name), name):
        index = _path_column(list(record))
        entry = None if index is None else list(record.values())[index]
        if not isinstance(entry, str) or not entry.strip():
            raise InputError(f'{where} names no image. Give its path as text, under "image"')
        yield entry.strip()


def _table(path: Path, name: str) -> Iterator[str]:
    try:
        delimiter, header_row, header = _header(path, name)
        column = _path_column(header) or 0
        rows = csv.reader(_lines(path, name), delimiter=delimiter, skipinitialspace=True, strict=False)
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
    lines = list(islice(_lines(path, name), ROWS_ABOVE_HEADER))
    found = [
        (delimiter, index, row)
        for delimiter in ",;\t|"
        for index, row in enumerate(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))
        if _path_column(row) is not None
    ]
    if not found:
        raise InputError(
            f"{name} has no column of paths. Give that column one of the headers {', '.join(PATH_KEYS)}. "
            "For S3 Inventory, give the report's manifest.json"
        )
    return min(found, key=lambda each: each[1])


def _path_column(names: list[str]) -> int | None:
    plain = [_letters(name) for name in names]
    return next((plain.index(key) for key in map(_letters, PATH_KEYS) if key in plain), None)


def _letters(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).lower()
