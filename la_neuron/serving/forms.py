"""Reads a request's keys from a query string or a multipart form, where every value is text or a file."""

import base64
import json
import math
from collections import defaultdict
from collections.abc import Container, Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Any
from urllib.parse import parse_qsl

from python_multipart.multipart import FormParser, parse_options_header

from la_neuron.core.errors import InputError

if TYPE_CHECKING:
    from python_multipart.multipart import Field, File

FORM_TYPE = "multipart/form-data"
MAX_PARTS = 200
MAX_TEXT_BYTES = 2**20  # of one value
JSON_KEYS = ("labels", "queries", "box")


def read_query_string(query: str | bytes, only: Container[str] | None = None) -> dict[str, Any]:
    """Keys that are not in `only` are passed over, however they are written."""
    text = query if isinstance(query, str) else query.decode(errors="surrogateescape")
    pairs = parse_qsl(text, keep_blank_values=True, errors="surrogateescape")
    pairs = [pair for pair in pairs if only is None or pair[0] in only]
    try:
        "".join(map("".join, pairs)).encode()
    except ValueError:
        raise InputError("the parameters are not percent-encoded UTF-8. Write them like labels=cat,dog") from None
    return _keys(pairs)


def read_form(body: bytes, content_type: str) -> tuple[bytes, dict[str, Any]]:
    """The image, and the other keys. Empty parts are left out, as a browser sends one for each unused input."""
    images, pairs = [], []
    for name, content, is_file in _parts(body, content_type):
        if name == "image" and is_file:
            images.append(content)
        elif name == "examples" and is_file:
            pairs.append((name, base64.b64encode(content).decode()))
        else:
            pairs.append((name, _text(name, content)))
    if len(images) != 1:
        raise InputError(
            f"a form needs exactly one file named image, and this has {len(images)}. "
            "Send it like curl -F image=@photo.jpg -F labels=cat,dog"
        )
    return images[0], _keys(pairs)


def _text(name: str, content: bytes) -> str:
    with suppress(UnicodeDecodeError):
        if len(content) <= MAX_TEXT_BYTES:
            return content.decode("utf-8-sig")
    raise InputError(
        f"the form's {name!r:.80} should be UTF-8 text of at most {MAX_TEXT_BYTES:,} bytes. "
        "Send the image as a file named image, like curl -F image=@photo.jpg"
    )


def _parts(body: bytes, content_type: str) -> list[tuple[str, bytes, bool]]:
    """Each with its name, and whether it is a file. Starlette's reader would write large ones to the disk."""
    parts: list[tuple[str, bytes, bool]] = []
    ended = []

    def add(name: bytes | None, content: bytes | None, is_file: bool) -> None:
        if len(parts) == MAX_PARTS:
            raise ValueError(f"it has over {MAX_PARTS} parts")
        parts.append(((name or b"").decode(errors="replace"), content or b"", is_file))

    def on_field(field: "Field") -> None:
        add(field.field_name, field.value, is_file=False)

    def on_file(file: "File") -> None:
        file.file_object.seek(0)
        add(file.field_name, file.file_object.read(), is_file=True)

    try:
        boundary = parse_options_header(content_type)[1].get(b"boundary")
        in_memory = {"MAX_MEMORY_FILE_SIZE": math.inf}
        FormParser(FORM_TYPE, on_field, on_file, lambda: ended.append(True), boundary, config=in_memory).write(body)
        if not ended:
            raise ValueError("it ends before its last boundary")
    except ValueError as cause:
        raise InputError(f"the form cannot be read: {cause!s:.200}. Let your HTTP library write Content-Type") from None
    return [part for part in parts if part[1]]


def _keys(pairs: Iterable[tuple[str, str]]) -> dict[str, Any]:
    given = defaultdict(list)
    for name, text in pairs:
        given[name].append(text)
    return {name: _value(name, texts) for name, texts in given.items()}


def _value(name: str, texts: list[str]) -> Any:
    if name == "examples":
        return texts
    if len(texts) > 1 and name != "labels":
        raise InputError(f"{name!r:.80} is given {len(texts)} times. Give it once")
    text = ",".join(texts)
    if name in JSON_KEYS and text.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(text)
    return text.split(",") if name == "box" else text
