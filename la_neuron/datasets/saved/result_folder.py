"""Results as a folder of parts, local or in S3. Nothing in it is written twice. See docs/reference/formats.md.

Where resuming would rewrite a result file, it adds an amendment beside the part, and readers apply it.
"""

import hashlib
import json
import os
import re
import secrets
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from itertools import count, groupby
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from la_neuron.core.errors import InputError, StorageError
from la_neuron.core.results.record import FORMAT_VERSION
from la_neuron.core.storage.files import exclusive, failing_as, replacing
from la_neuron.core.storage.locations import Location, absolute, download, first_line, is_file, local_copy, names_in
from la_neuron.core.storage.s3 import S3, is_remote, put_bytes
from la_neuron.core.storage.text import json_line, json_object, text_lines
from la_neuron.datasets.saved.result_file import (
    Changes,
    Line,
    Output,
    amended,
    read_line,
    saving,
    whole_lines,
    writing_alone,
)
from la_neuron.datasets.sources.listing import MEDIA_SUFFIXES
from la_neuron.datasets.sources.shards import Shard

PART = re.compile(r"part-(?P<serial>\d+)-shard-(?P<number>\d+)-of-(?P<total>\d+)-\w+\.jsonl")
AMENDMENT = re.compile(r"_(?P<part>.+)\.amendment-(?P<serial>\d+)-\w+\.json")  # Athena and Spark pass over _names
PART_SECONDS = 60.0  # the most work that a kill loses
PART_BYTES = 16 * 2**20
DOWNLOADS_AT_ONCE = 16
NOT_RESULTS = (*MEDIA_SUFFIXES, ".bak", ".orig", ".tmp", "~")  # a backup would bring old lines back

Results = Location | Iterable[Location]


@dataclass(frozen=True)
class Part:
    """A file of results: one of a folder's, or one that stands alone."""

    path: str
    name: str  # for messages
    amendments: list[str] = field(default_factory=list)  # their paths, oldest first

    @property
    def shard(self) -> Shard | None:
        match = PART.fullmatch(self.path.rpartition("/")[2])
        return match and Shard(int(match["number"]), int(match["total"]))


def result_locations(results: Results) -> list[str]:
    locations = [os.fspath(each) for each in ([results] if isinstance(results, str | os.PathLike) else results)]
    if not locations:
        raise InputError("no results were given. Name what `la-neuron detect --out` wrote")
    return locations


def parts_by_run(results: Results) -> dict[str, list[Part]]:
    """In the order given. The files of a folder that are named one by one are read as that folder has them."""
    locations = {absolute(each).rstrip("/"): each for each in result_locations(results)}
    folders = {path.rpartition("/")[0] for path in locations if PART.fullmatch(path.rpartition("/")[2])}
    runs: dict[str, list[Part]] = {}
    for path, location in locations.items():
        if (folder := path.rpartition("/")[0]) in folders and is_file(path):
            if (name := location.rpartition("/")[0] or ".") not in runs and folder not in locations:
                runs[name] = [part for part in _parts_in(name, names_in(folder)) if part.path in locations]
            continue
        found = [] if is_file(absolute(location)) else _parts_in(location, names_in(path))
        if not found and (location.endswith("/") or os.path.isdir(path)):  # noqa: PTH112
            raise InputError(f"the folder {location} holds no results. Give what `la-neuron detect --out` wrote")
        runs[location] = found or [Part(path, location)]
    return runs


def holds_results(location: Location) -> bool:
    path = absolute(location)
    return _is_result_file(path) if is_file(path) else bool(_parts_in(path, names_in(path)))


def is_result_folder(out: str, is_shared: bool) -> bool:
    """Whether to write `out` as a folder. A new name with no suffix is one only for shards, which share it."""
    path = absolute(out)
    is_bucket = is_remote(path) and "/" not in path.removeprefix(S3)
    if out.endswith("/") or is_bucket or os.path.isdir(path):  # noqa: PTH112
        return True
    if is_file(path) if is_remote(path) else os.path.lexists(path):
        return False
    return (is_shared and not Path(path).suffix) or any(map(PART.fullmatch, names_in(path)))


def _is_result_file(path: str) -> bool:
    start = first_line(path)
    return '"format_version"' in start and '"image"' in start


def _serial(name: str) -> int:
    """Each run numbers its files from above the highest that it finds, so a later run's sort later."""
    match = PART.fullmatch(name) or AMENDMENT.fullmatch(name)
    return int(match["serial"]) if match else 0


def _parts_in(location: str, names: list[str]) -> list[Part]:
    folder, spelling = absolute(location).rstrip("/"), location.rstrip("/")
    amendments: dict[str, list[str]] = defaultdict(list)
    parts = []
    for name in sorted(names, key=lambda name: (_serial(name), name)):
        path = f"{folder}/{name}"
        if match := AMENDMENT.fullmatch(name):
            amendments[match["part"]].append(path)
        elif PART.fullmatch(name) or (
            not name.startswith(".") and not name.endswith(NOT_RESULTS) and _is_result_file(path)
        ):
            parts.append(Part(path, f"{spelling}/{name}", amendments[name]))
    return parts


class SavedLines:
    """The lines of some parts as their amendments leave them, numbered through. They can be read many times."""

    def __init__(self, parts: list[Part], copies: dict[str, Path]) -> None:
        self._parts, self._copies = parts, copies

    def lines(self, warn: Callable[[str], None] | None = None) -> Iterator[tuple[int, Part, Line]]:
        for number, (part, where, _, text) in enumerate(self._texts(warn), 1):
            yield number, part, read_line(text, where)

    def digests(self) -> Iterator[tuple[int, Part, str]]:
        """What an amendment calls each line."""
        return ((number, part, _digest(stored)) for number, (part, _, stored, _) in enumerate(self._texts(None), 1))

    def _texts(self, warn: Callable[[str], None] | None) -> Iterator[tuple[Part, str, str, str]]:
        for part in self._parts:
            changes: dict[str, dict[str, Any] | None] = {}
            for digest, keys in (each for path in part.amendments for each in self._amendment(path).items()):
                earlier = changes.get(digest, {})
                changes[digest] = None if keys is None or earlier is None else earlier | keys
            for number, text in whole_lines(self._copies[part.path], part.name, warn):
                where = f"line {number} of {part.name}"
                if not changes or (digest := _digest(text)) not in changes:
                    yield part, where, text, text
                elif keys := changes[digest]:
                    yield part, where, text, amended(text, keys).decode()

    def _amendment(self, path: str) -> dict[str, dict[str, Any] | None]:
        with local_copy(str(self._copies.get(path, path)), InputError) as copy:  # this run's own have no copy
            record = json_object("".join(text_lines(copy, path)), path)
        if record.get("format_version") != FORMAT_VERSION:
            raise InputError(f"{path} is not of format version {FORMAT_VERSION}. If it is newer, upgrade la-neuron")
        try:
            return {digest: keys and {**keys} for digest, keys in record["lines"].items()}
        except (KeyError, TypeError, AttributeError):
            raise InputError(f"{path} is damaged. Delete it, and resume the run to have it written again") from None


def _digest(text: str) -> str:
    """Unlike a line's number, it cannot come to mean another line if someone edits the part."""
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:16]


@contextmanager
def fetched(parts: list[Part]) -> Iterator[SavedLines]:
    paths = [path for part in parts for path in (part.path, *part.amendments)]
    with ExitStack() as stack:
        with failing_as("make a temporary folder"):
            folder = stack.enter_context(TemporaryDirectory(prefix="la-neuron-")) if any(map(is_remote, paths)) else ""
        with ThreadPoolExecutor(DOWNLOADS_AT_ONCE) as pool:
            copies = pool.map(lambda at: download(paths[at], Path(folder, str(at)), InputError), range(len(paths)))
            saved = SavedLines(parts, dict(zip(paths, copies, strict=True)))
        yield saved


class ResultFolder(Output):
    def __init__(self, name: str, shard: Shard, saved: SavedLines, others: SavedLines, serials: list[int]) -> None:
        """`serials` are the highest of this shard's parts, and of all the folder's files."""
        self.name, self._others = name, others
        self._folder, self._shard, self._saved = absolute(name).rstrip("/"), shard, saved
        self._part_serials, self._amendment_serials = (count(each + 1) for each in serials)
        self._waiting = bytearray()
        self._started = self._next_save = time.monotonic()

    def saved_lines(self) -> Iterator[tuple[int, Line]]:
        return self._lines(self._saved)

    def line_of_another_shard(self) -> Line | None:
        return next((line for _, line in self._lines(self._others)), None)

    def _lines(self, saved: SavedLines) -> Iterator[tuple[int, Line]]:
        try:
            yield from ((number, line) for number, _, line in saved.lines())
        except InputError as cause:
            raise InputError(f"{cause}. To resume, delete that file: its images are then done again") from None

    def amend(self, changes: Changes) -> None:
        for part, lines in groupby(self._saved.digests(), lambda each: each[1]):
            if not changes:
                return
            amendment = {}
            for number, _, digest in lines:
                if change := changes.take(number):
                    amendment[digest] = change.keys
                else:
                    amendment.pop(digest, None)  # an amendment cannot withdraw one of two identical lines
            if not amendment:
                continue
            record, serial = {"format_version": FORMAT_VERSION, "lines": amendment}, next(self._amendment_serials)
            name = f"_{part.path.rpartition('/')[2]}.amendment-{serial:06}-{secrets.token_hex(4)}.json"
            self._put(name, json.dumps(record).encode())
            part.amendments.append(f"{self._folder}/{name}")

    def append(self, line: Line) -> None:
        self._waiting += json_line(line.to_dict())
        if time.monotonic() >= self._next_save or len(self._waiting) >= PART_BYTES:
            self.save()

    def save(self) -> None:
        if not self._waiting:
            return
        shard = f"shard-{self._shard.number}-of-{self._shard.total}"
        data, self._waiting = bytes(self._waiting), bytearray()
        # Two runs of one shard choose the same next name, so S3 refuses one of them. Other folders' parts differ.
        self._put(f"part-{next(self._part_serials):06}-{shard}-{_digest(self._folder)[:8]}.jsonl", data)
        now = time.monotonic()
        self._next_save = now + min(PART_SECONDS, max(1.0, now - self._started))  # a young run shows its results sooner

    def _put(self, name: str, data: bytes) -> None:
        path = f"{self._folder}/{name}"
        if is_remote(path):
            with writing_alone(self.name):
                put_bytes(path, data, replaces=None)
        else:
            with replacing(Path(path)) as temporary:
                temporary.write_bytes(data)


@contextmanager
def open_result_folder(out: str, shard: Shard) -> Iterator[ResultFolder]:
    folder, name = absolute(out), out.rstrip("/")
    with suppress(StorageError):  # a policy may allow only what is inside the folder
        if is_file(folder.rstrip("/")):  # S3 would hold both, and readers would find just the file
            raise InputError(f"{name} is a file, so it cannot be a folder too. Move it, or choose another output")
    lock = nullcontext() if is_remote(folder) else exclusive(Path(folder, f"shard {shard.number} of {shard.total}"))
    with lock:
        names = names_in(folder)
        parts = _parts_in(out, names)
        # The other shards of this split hold none of our files. One of their parts shows whether it is the same run.
        ours = [part for part in parts if not part.shard or part.shard == shard or part.shard.total != shard.total]
        with fetched(ours) as saved, fetched([] if ours else parts[:1]) as others:
            own_names = [part.path.rpartition("/")[2] for part in ours]
            serials = [max(map(_serial, each), default=0) for each in (own_names, names)]
            output = ResultFolder(out, shard, saved, others, serials)
            with saving(output):
                yield output
