"""Lines of text and JSON Lines, as editors on any system save them."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from la_neuron.datasets.storage import failing_as
from la_neuron.errors import InputError
from la_neuron.validation import text_encoding

MAX_LINE_BYTES = 256 * 2**20  # a densely tiled page makes a line of a few megabytes


def text_lines(path: Path, name: str, errors: str = "strict") -> Iterator[str]:
    with failing_as(f"read {name}"):
        with path.open("rb") as start:
            encoding = text_encoding(start.read(2))
        with path.open(encoding=encoding, errors=errors) as file:
            try:
                while line := file.readline(MAX_LINE_BYTES):
                    yield line.lstrip("\ufeff")  # joined files keep each one's mark
            except UnicodeError:
                raise InputError(f"{name} is not UTF-8 text. Save it as UTF-8") from None


def json_object(line: str | bytes, where: str) -> dict[str, Any]:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as cause:
        reason = getattr(cause, "msg", "it cannot be read")
        raise InputError(f"{where} is not valid JSON ({reason}). Each line should hold one JSON object") from None
    if not isinstance(record, dict):
        raise InputError(f"{where} should be a JSON object, not {record!r:.40}")
    return record


def json_objects(path: Path, name: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each object, after the words that say where it stands."""
    for number, line in enumerate(text_lines(path, name), 1):
        if line.strip():
            where = f"line {number} of {name}"
            yield where, json_object(line, where)


def json_line(record: dict[str, Any]) -> bytes:
    """A file name that is not UTF-8 comes out as JSON escapes, which read back as the same name."""
    return json.dumps(record, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"
