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
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory

from la_neuron.core.errors import InputError, StorageError
from la_neuron.core.results.record import FORMAT_VERSION
from la_neuron.core.storage.files import exclusive, failing_as, replacing
from la_neuron.core.storage.locations import Location, absolute, download, first_line, is_file, local_copy, names_in
from la_neuron.core.storage.s3 import S3, is_remote, put_bytes
from la_neuron.core.storage.text import json_line, json_object, text_lines
from la_neuron.datasets.saved.result_file import Changes, Line, Output, moved, read_line, saving, whole_lines
from la_neuron.datasets.sources.listing import Listed
from la_neuron.datasets.sources.shards import Shard

PART = re.compile(r"part-(?P<serial>\d+)-shard-(?P<number>\d+)-of-(?P<total>\d+)-\w+\.jsonl")
AMENDMENT = re.compile(r"_(?P<part>.+)\.amendment-(?P<serial>\d+)-\w+\.json")  # Athena and Spark pass over _names
PART_SECONDS = 60.0  # the most work that a kill loses
PART_BYTES = 16 * 2**20
DOWNLOADS_AT_ONCE = 16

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


def parts_of(results: Results) -> list[Part]:
    parts: dict[str, Part] = {}
    for location in result_locations(results):
        path = absolute(location)
        found = [] if is_file(path) else _parts_in(location, names_in(path))
        if not found and (location.endswith("/") or os.path.isdir(path)):  # noqa: PTH112
            raise InputError(f"the folder {location} holds no results. Give what `la-neuron detect --out` wrote")
        parts |= {part.path: part for part in found or [Part(path, location)]}
    return list(parts.values())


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
    return '"format_version"' in first_line(path)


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
        elif PART.fullmatch(name) or (name.endswith(".jsonl") and not name.startswith(".") and _is_result_file(path)):
            parts.append(Part(path, f"{spelling}/{name}", amendments[name]))
    return parts


class SavedLines:
    """The lines of some parts as their amendments leave them, numbered through. They can be read many times."""

    def __init__(self, parts: list[Part], copies: dict[str, Path]) -> None:
        self._parts, self._copies = parts, copies

    def lines(self, warn: bool = False) -> Iterator[tuple[int, str, Line]]:
        """With its number, and the words that say where it stands."""
        for number, (_, where, _, text) in enumerate(self._texts(warn), 1):
            yield number, where, read_line(text, where)

    def digests(self) -> Iterator[tuple[int, Part, str]]:
        """What an amendment calls each line."""
        return ((number, part, _digest(stored)) for number, (part, _, stored, _) in enumerate(self._texts(False), 1))

    def _texts(self, warn: bool) -> Iterator[tuple[Part, str, str, str]]:
        for part in self._parts:
            homes = {digest: home for path in part.amendments for digest, home in self._amendment(path).items()}
            for number, text in whole_lines(self._copies[part.path], part.name, warn):
                where = f"line {number} of {part.name}"
                if not homes or (digest := _digest(text)) not in homes:
                    yield part, where, text, text
                elif home := homes[digest]:
                    yield part, where, text, moved(text, home).decode()

    def _amendment(self, path: str) -> dict[str, Listed | None]:
        with local_copy(str(self._copies.get(path, path)), InputError) as copy:  # this run's own have no copy
            record = json_object("".join(text_lines(copy, path)), path)
        if record.get("format_version") != FORMAT_VERSION:
            raise InputError(f"{path} is not of format version {FORMAT_VERSION}. If it is newer, upgrade la-neuron")
        try:
            return {digest: home and Listed(**home) for digest, home in record["lines"].items()}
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
    def __init__(self, name: str, shard: Shard, saved: SavedLines, others: SavedLines, serial: int) -> None:
        self.name, self._others = name, others
        self._folder, self._shard, self._saved, self._serial = absolute(name).rstrip("/"), shard, saved, serial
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
            homes = {}
            for number, _, digest in lines:
                if change := changes.take(number):
                    homes[digest] = change.moved_to._asdict() if change.moved_to else None
                else:
                    homes.pop(digest, None)  # an amendment cannot withdraw one of two identical lines
            if not homes:
                continue
            record = {"format_version": FORMAT_VERSION, "lines": homes}
            name = f"_{part.path.rpartition('/')[2]}.amendment-{self._next_serial()}-{secrets.token_hex(4)}.json"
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
        self._put(f"part-{self._next_serial()}-{shard}-{secrets.token_hex(4)}.jsonl", data)
        now = time.monotonic()
        self._next_save = now + min(PART_SECONDS, max(1.0, now - self._started))  # a young run shows its results sooner

    def _next_serial(self) -> str:
        self._serial += 1
        return f"{self._serial:06}"

    def _put(self, name: str, data: bytes) -> None:
        """The random end of a name keeps two runs from ever writing the same file."""
        path = f"{self._folder}/{name}"
        if is_remote(path):
            with failing_as(f"write {self.name}"):
                put_bytes(path, data)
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
            output = ResultFolder(out, shard, saved, others, max(map(_serial, names), default=0))
            with saving(output):
                yield output
