"""The lines of a result file. docs/datasets.md describes them."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import ConfigDict, Field, PlainValidator

from la_neuron.datasets.storage import Location, absolute, local_copy
from la_neuron.datasets.text_files import json_object, text_lines
from la_neuron.errors import InputError, LaNeuronWarning
from la_neuron.inputs.pages import Paging
from la_neuron.results.result import Result
from la_neuron.results.serial import FORMAT_VERSION
from la_neuron.validation import Schema, validated

LINE_START = '{"format_version": '

_Count = Annotated[int, Field(ge=0, lt=2**53)]


def _any_text(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError("should be text")
    return value


_Text = Annotated[str, PlainValidator(_any_text)]  # pydantic's own refuses a file name that is not UTF-8


class RunIdentity(Schema):
    """All that must be the same for two lines to belong in one file."""

    task: str
    query: str  # a hash of the labels, the phrase or the example images
    weights: str
    settings: dict[str, Any]  # those that differ from their defaults
    paging: Paging


class Origin(Schema):
    """What a line holds besides its result."""

    model_config = ConfigDict(extra="ignore")

    image: _Text
    path: _Text
    sha256: Annotated[str, Field(pattern="^[0-9a-f]{64}$")] | None = None
    etag: str | None = None
    page: _Count | None = None
    frame: _Count | None = None
    seconds: Annotated[float, Field(gt=-1e9, lt=1e9)] | None = None
    parts: _Count | None = None  # on a file's last page or frame: how many lines the file has
    error: _Text | None = None
    run: RunIdentity | None = None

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


def part_number(place: dict[str, Any]) -> int:
    return place.get("page", place.get("frame", 0))


@dataclass(frozen=True)
class Line:
    """One image, page or frame. `result` is None where `origin.error` says what went wrong."""

    origin: Origin
    result: Result | None

    def to_dict(self) -> dict[str, Any]:
        origin = {key: value for key, value in self.origin if value is not None}
        run = {"run": origin.pop("run").model_dump()} if "run" in origin else {}
        return {
            "format_version": FORMAT_VERSION,
            **origin,
            **({} if self.result is None else self.result.to_dict()),
            **run,
        }

    @classmethod
    def from_dict(cls, record: dict[str, Any], where: str) -> "Line":
        try:
            failed = "format_version" in record and record.get("error") is not None
            result = None if failed else Result.from_dict(record)
        except InputError as cause:
            raise InputError(f"{where}: {cause}") from None
        return cls(validated(Origin, {"path": record.get("image")} | record, InputError, where), result)


def is_torn(text: str) -> bool:
    """True of the last line of a run that was killed in mid-write. A power cut may leave zeros in its place."""
    start = text.rstrip("\0")[: len(LINE_START)]
    if text.endswith("\n") or not LINE_START.startswith(start):
        return False
    try:
        json_object(text, "")
    except InputError:
        return True
    return False


def read_results(location: Location) -> Iterator[Line]:
    """Lazily, the lines that `la-neuron detect --out` or `detect_dataset` wrote. It needs no model."""
    with local_copy(absolute(location), InputError) as copy:
        yield from read_lines(copy, str(location))


def read_lines(path: Path, name: str) -> Iterator[Line]:
    for number, text in enumerate(text_lines(path, name, errors="surrogateescape"), 1):
        where = f"line {number} of {name}"
        if is_torn(text):
            warnings.warn(f"{where} is cut short, and is left out. Resume the run to finish it", LaNeuronWarning, 2)
        elif text.strip():
            yield Line.from_dict(json_object(text, where), where)
