"""A run's result file, on this machine or in S3: its lines, and reading and appending them."""

import hashlib
import json
import os
import sys
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import IO, Annotated, Any, NamedTuple

from pydantic import ConfigDict, Field, PlainValidator

from la_neuron.core.errors import InputError, StorageError
from la_neuron.core.results.record import FORMAT_VERSION, ResultRecord, Variant
from la_neuron.core.results.result import Result
from la_neuron.core.settings import Paging
from la_neuron.core.storage.files import exclusive, failing_as, replacing
from la_neuron.core.storage.locations import absolute, is_file
from la_neuron.core.storage.s3 import ConflictError, get_file, head, is_remote, put_bytes, put_file
from la_neuron.core.storage.text import json_line, json_object, text_lines
from la_neuron.core.validation import Schema, validated

LINE_START = '{"format_version": '
HASH_LETTERS = 16

_Count = Annotated[int, Field(ge=0, lt=2**53)]

STANDARD_OUTPUT = "-"
SAVE_SECONDS = 2.0
SAVE_SHARE = 0.05  # of the run's time at most. S3 cannot append, so each save there sends the whole file


def _any_text(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError("should be text")
    return value


_Text = Annotated[str, PlainValidator(_any_text)]  # pydantic's own refuses a file name that is not UTF-8


def short_hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:HASH_LETTERS]


class RunIdentity(Schema):
    """What the lines of one file share, besides their model's variant and their classes' ids."""

    task: str
    query: str  # a hash of the labels, the phrase or the example images
    weights: str
    settings: dict[str, Any]  # those that differ from their defaults
    paging: Paging


class Plan(Schema):
    """What a command set out to do. Each line that it writes says so, and readers count whether all are there."""

    started: Annotated[float, Field(ge=0, lt=1e11)]  # seconds since 1970
    inputs: _Text  # where its files are
    listed: _Count  # how many there are
    files: _Count  # of this shard, that were not done yet
    job: str  # a hash of the files' names, the query and the settings, which is the same in all shards
    series: tuple[str, ...]  # a later job with one of these takes this one's place
    shard: tuple[_Count, _Count] = (0, 1)
    shards: _Count = 1  # that must report


class Origin(Schema):
    """What a line holds besides its result."""

    model_config = ConfigDict(extra="ignore", protected_namespaces=())

    image: _Text
    path: _Text
    sha256: Annotated[str, Field(pattern="^[0-9a-f]{64}$")] | None = None
    etag: str | None = None
    live_source: _Text | None = None  # the stream that it is a frame of. Such frames are not kept, and have no last
    page: _Count | None = None
    frame: _Count | None = None
    seconds: Annotated[float, Field(gt=-1e9, lt=1e9)] | None = None
    parts: _Count | None = None  # on a file's last page or frame: how many lines the file has
    error: _Text | None = None
    uncut: list[_Text] | None = None  # where a class was added, those whose own answer was not cut off
    run: RunIdentity | None = None
    model_variant: Variant | None = None  # beside `run`, in which version 0.1 allows no further key
    run_plan: Plan | None = None
    saved_in: _Text | None = None  # `Output.place`

    @property
    def place(self) -> dict[str, Any]:
        return self.model_dump(include={"page", "frame", "seconds"}, exclude_none=True)

    @property
    def title(self) -> str:
        part = f", page {self.page}" if self.page else "" if self.frame is None else f", frame {self.frame}"
        return self.image + part

    @property
    def ends_file(self) -> bool:
        return self.parts is not None or not self.place

    @property
    def is_out_of_range(self) -> bool:
        """The file has none of the chosen pages or frames, as `error` says. That is no failure, and is not retried."""
        return self.parts == 0

    @property
    def paging(self) -> Paging:
        return self.run.paging if self.run else Paging()

    @property
    def range_in_words(self) -> str:
        """The flags that chose among this file's pages or frames, if any did."""
        names = ("pages",) if self.page else ("start", "end", "fps")
        return self.paging.range_in_words(*names) if self.place and not self.live_source else ""


def part_number(place: dict[str, Any]) -> int:
    return place.get("page", place.get("frame", 0))


@dataclass(frozen=True)
class Line:
    """One image, page or frame. `result` is None where `origin.error` says what went wrong."""

    origin: Origin
    result: Result | None
    users_keys: dict[str, Any] = field(default_factory=dict, compare=False)

    def to_dict(self) -> dict[str, Any]:
        origin = {key: value for key, value in self.origin if value is not None}
        run = {key: origin.pop(key).model_dump() for key, value in self.origin if isinstance(value, Schema)}
        return {
            "format_version": FORMAT_VERSION,
            **origin,
            **({} if self.result is None else self.result.to_dict()),
            **run,
            **self.users_keys,
        }

    @classmethod
    def from_dict(cls, record: dict[str, Any], where: str) -> "Line":
        try:
            failed = "format_version" in record and record.get("error") is not None
            result = None if failed else Result.from_dict(record)
        except InputError as cause:
            raise InputError(f"{where}: {cause}") from None
        origin = validated(Origin, {"path": record.get("image")} | record, InputError, where)
        return cls(origin, result, {key: value for key, value in record.items() if key not in _OUR_KEYS})


_OUR_KEYS = {*Origin.model_fields, *ResultRecord.model_fields}


def _is_torn(text: str) -> bool:
    """True of the last line of a run that was killed in mid-write. A power cut may leave zeros in its place."""
    start = text.rstrip("\0")[: len(LINE_START)]
    if text.endswith("\n") or not LINE_START.startswith(start):
        return False
    try:
        json_object(text, "")
    except InputError:
        return True
    return False


def read_line(text: str, where: str) -> Line:
    return Line.from_dict(json_object(text, where), where)


class Change(NamedTuple):
    number: int  # of a saved line
    keys: dict[str, Any] | None  # that the line is to have. None drops it


class Changes:
    """In the order of their lines, and read one at a time, as there may be millions. True while any is left."""

    def __init__(self, changes: Iterable[Change]) -> None:
        self._later = iter(changes)
        self._next = next(self._later, None)

    def __bool__(self) -> bool:
        return self._next is not None

    def take(self, number: int) -> Change | None:
        change = self._next
        if change is None or change.number != number:
            return None
        self._next = next(self._later, None)
        return change


def amended(text: str, keys: dict[str, Any]) -> bytes:
    """It keeps whatever its user has added."""
    record = json.loads(text) | keys
    return json_line({key: value for key, value in record.items() if value is not None or key not in ("etag", "parts")})


def whole_lines(path: Path, name: str, warn: Callable[[str], None] | None = None) -> Iterator[tuple[int, str]]:
    for number, text in enumerate(text_lines(path, name, errors="surrogateescape"), 1):
        if not _is_torn(text):
            yield from [(number, text.strip())] if text.strip() else []
        elif warn:
            warn(f"line {number} of {name} is cut short, and is left out. Resume the run to finish it")


class LineStream:
    """Standard output, a pipe or a device: written in the same way, with nothing to resume."""

    def __init__(self, stream: IO[bytes], name: str) -> None:
        self.name = name
        self._stream = stream

    def append(self, line: Line) -> None:
        with failing_as(f"write {self.name}"):
            data = memoryview(json_line(line.to_dict()))
            while data:
                data = data[self._stream.write(data) :]
            self._stream.flush()


class Output(ABC):
    """Results that can be resumed."""

    name: str

    @cached_property
    def place(self) -> str:
        """The folder that holds them, which shows when they have been copied elsewhere."""
        return absolute(self.name).rstrip("/").rpartition("/")[0]

    @abstractmethod
    def saved_lines(self) -> Iterator[tuple[int, Line]]:
        """With the numbers that `amend` knows them by."""

    def line_of_another_shard(self) -> Line | None:
        """It shows which run the output belongs to, and is not this shard's to resume or amend."""
        return None

    @abstractmethod
    def amend(self, changes: Changes) -> None: ...

    @abstractmethod
    def append(self, line: Line) -> None: ...

    @abstractmethod
    def save(self) -> None:
        """Makes the lines so far survive a kill."""


@contextmanager
def saving(output: Output) -> Iterator[None]:
    try:
        yield
    except BaseException:
        with suppress(StorageError):  # the first failure is the one to report
            output.save()
        raise
    output.save()


@contextmanager
def writing_alone(name: str) -> Iterator[None]:
    """S3 has no locks. Of two runs, the one that loses a conditional write stops, and the other does the rest."""
    with failing_as(f"write {name}"):
        try:
            yield
        except ConflictError:
            advice = "Runs can share only a folder, each with a --shard of its own"
            raise StorageError(f"another run is writing {name}, so this one has stopped. {advice}") from None


class ResultFile(LineStream, Output):
    """`remote` is where the local file is uploaded to, and `etag` is the tag of what it was downloaded from."""

    def __init__(self, path: Path, name: str, remote: str | None = None, etag: str | None = None) -> None:
        super().__init__(path.open("ab", buffering=0), name)
        self._path, self._remote, self._etag = path, remote, etag
        self._unsaved, self._next_save = False, 0.0

    def saved_lines(self) -> Iterator[tuple[int, Line]]:
        try:
            for number, text in whole_lines(self._path, self.name):
                yield number, read_line(text, f"line {number} of {self.name}")
        except InputError as cause:
            if '"format_version"' not in next(text_lines(self._path, self.name, errors="replace")):
                raise InputError(f"{self.name} exists and is not a result file. Choose another output file") from None
            raise InputError(f"{cause}. To resume, delete that line: its image is then done again") from None

    def _can_append(self) -> bool:
        """Not after a torn line, nor to a file that was saved again as UTF-16, whose newlines hold a zero."""
        with failing_as(f"read {self.name}"), self._path.open("rb") as file:
            file.seek(max(0, self._path.stat().st_size - 2))
            end = file.read()
        return not end or (end.endswith(b"\n") and b"\0" not in end)

    def amend(self, changes: Changes) -> None:
        """The file then has no torn line either."""
        if not changes and self._can_append():
            return
        with replacing(self._path) as temporary, temporary.open("wb") as file:
            for number, text in whole_lines(self._path, self.name):
                if (change := changes.take(number)) is None:
                    file.write(text.encode(errors="surrogateescape") + b"\n")  # as text, so that nothing is altered
                elif change.keys:
                    file.write(amended(text, change.keys))
        self._stream.close()
        self._stream = self._path.open("ab", buffering=0)
        self._unsaved = True

    def append(self, line: Line) -> None:
        whole = os.fstat(self._stream.fileno()).st_size
        try:
            super().append(line)
        except BaseException:
            with suppress(OSError):
                self._stream.truncate(whole)
            raise
        self._unsaved = True
        if time.monotonic() >= self._next_save:
            self.save()

    def save(self) -> None:
        if not self._unsaved:
            return
        started = time.monotonic()
        with failing_as(f"write {self.name}"):
            if self._remote:
                with writing_alone(self.name):
                    self._etag = put_file(self._remote, self._path, replaces=self._etag)
            else:
                os.fsync(self._stream.fileno())
        ended = time.monotonic()
        self._unsaved, self._next_save = False, ended + max(SAVE_SECONDS, (ended - started) / SAVE_SHARE)

    def close(self) -> None:
        self._stream.close()


@contextmanager
def open_result_file(out: str) -> Iterator[LineStream]:
    if out == STANDARD_OUTPUT:
        yield LineStream(sys.stdout.buffer, "the standard output")
        return
    location = absolute(out)
    with ExitStack() as stack:
        with failing_as(f"write {out}"):
            if is_remote(location):
                copy, etag = stack.enter_context(_downloaded(location))
                output: LineStream = ResultFile(copy, out, location, etag)
            elif location.startswith(("/dev/std", "/dev/fd/")) or (Path(location).exists() and not is_file(location)):
                output = LineStream(stack.enter_context(Path(location).open("ab", buffering=0)), out)
            else:
                output = ResultFile(stack.enter_context(_locked(Path(location).resolve())), out)
        if isinstance(output, ResultFile):
            stack.callback(output.close)
            stack.enter_context(saving(output))
        yield output


@contextmanager
def _downloaded(location: str) -> Iterator[tuple[Path, str]]:
    with tempfile.TemporaryDirectory(prefix="la-neuron-") as folder:
        if not is_file(location):
            with suppress(ConflictError):  # refused credentials should show before the model is loaded
                put_bytes(location, b"", replaces=None)
        path, etag = Path(folder) / "results.jsonl", head(location)["ETag"]
        get_file(location, path)
        yield path, etag


@contextmanager
def _locked(path: Path) -> Iterator[Path]:
    with exclusive(path):
        is_new = not path.exists()
        try:
            yield path
        except BaseException:
            with suppress(OSError):
                if is_new and path.stat().st_size == 0:
                    path.unlink()
            raise
