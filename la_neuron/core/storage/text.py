"""Text and JSON Lines, as editors on any system save them: UTF-8, or UTF-16 with its byte order mark."""

import io
import json
import re
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import webencodings

from la_neuron.core.errors import InputError
from la_neuron.core.storage.files import failing_as

MAX_LINE_BYTES = 256 * 2**20  # a densely tiled page makes a line of a few megabytes
WRAPPING = re.compile(r"^```\w*$|\x1a", re.MULTILINE)  # a Markdown fence, or the mark that DOS tools end a file with


def decode_text(data: bytes, errors: str = "strict") -> str:
    """With plain newlines. Raises ValueError rather than guess at a legacy encoding."""
    try:
        text, _ = webencodings.decode(data, "utf-8", errors)
    except UnicodeDecodeError as cause:
        line = cause.object.count(b"\n", 0, cause.start) + 1
        raise ValueError(f"line {line} is not UTF-8 text. Save the file as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def text_lines(path: Path, name: str, errors: str = "strict") -> Iterator[str]:
    """Lazily, for a file of any size. Each line keeps its newline, and loses the mark that joined files leave in it."""
    newlines, count, line = io.IncrementalNewlineDecoder(None, translate=True), 0, ""
    with failing_as(f"read {name}"), path.open("rb") as file:
        try:
            for text in webencodings.iter_decode(iter(partial(file.readline, MAX_LINE_BYTES), b""), "utf-8", errors)[0]:
                *ended, line = (line + newlines.decode(text)).split("\n")
                yield from (each.lstrip("\ufeff") + "\n" for each in ended)
                count += len(ended)
                if len(line) >= MAX_LINE_BYTES:
                    raise InputError(f"line {count + 1} of {name} is over {MAX_LINE_BYTES // 2**20} MiB")
        except UnicodeError:
            raise InputError(f"line {count + 1} of {name} is not UTF-8 text. Save the file as UTF-8") from None
    if last := line.lstrip("\ufeff") + newlines.decode("", final=True):
        yield last


def json_lines(lines: Iterable[str], name: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each line's object, after the words that say where it stands."""
    for number, line in enumerate(lines, 1):
        if line.strip():
            where = f"line {number} of {name}"
            yield where, json_object(line.strip(), where)


def json_object(line: str, where: str) -> dict[str, Any]:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as cause:
        reason = getattr(cause, "msg", "it cannot be read")
        raise InputError(f"{where} is not valid JSON ({reason}). Each line should hold one JSON object") from None
    if not isinstance(record, dict):
        raise InputError(f"{where} should be a JSON object, not {record!r:.40}")
    return record


def json_line(record: dict[str, Any]) -> bytes:
    """A file name that is not UTF-8 comes out as JSON escapes, which read back as the same name."""
    return json.dumps(record, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"
