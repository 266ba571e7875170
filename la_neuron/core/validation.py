"""Checks data from outside against a schema, and words the faults for people."""

import difflib
import json
import reprlib
import textwrap
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from la_neuron.core.errors import LaNeuronError

MAX_JSON_BYTES = 16 * 2**20
FAULTS_SHOWN = 3

SchemaT = TypeVar("SchemaT", bound=BaseModel)


class Schema(BaseModel):
    """A frozen record that refuses unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


def validated(schema: type[SchemaT], data: object, error: type[LaNeuronError], subject: str) -> SchemaT:
    try:
        return schema.model_validate(data)
    except ValidationError as invalid:
        faults = [_describe(fault, list(schema.model_fields)) for fault in invalid.errors()]
        # A misspelt key also makes the right one missing, and it is the misspelling that helps.
        faults.sort(key=lambda fault: not fault.startswith("unknown"))
        raise error(f"{subject}: {'; '.join(faults[:FAULTS_SHOWN])}") from None


def _describe(fault: Any, known_keys: list[str]) -> str:
    key = ".".join(str(part) for part in fault["loc"])
    if fault["type"] == "extra_forbidden":
        hint = f" ({suggestion(key, known_keys)})" if len(fault["loc"]) == 1 else ""
        return f"unknown key {key[:80]!r}{hint}"
    if fault["type"] == "missing":
        return f"{key!r} is missing"
    if fault["type"] == "value_error":
        return f"{key}: {fault['ctx']['error']}" if key else str(fault["ctx"]["error"])
    expected = fault["msg"].removeprefix("Input ")
    return f"{key or 'it'} {expected[0].lower()}{expected[1:]}, not {reprlib.repr(fault['input'])}"


def suggestion(word: str, choices: list[str]) -> str:
    close = difflib.get_close_matches(word[:80], choices, n=1)
    return f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(choices)}"


def listed(names: Iterable[str]) -> str:
    return textwrap.shorten(", ".join(map(repr, names)), 200, placeholder=" ...")


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def read_json_object(path: Path, error: type[LaNeuronError]) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_JSON_BYTES:
            raise error(f"{path} is larger than {MAX_JSON_BYTES // 2**20} MiB, so it is not what its name says")
        data = json.loads(path.read_bytes())
    except OSError as cause:
        raise error(f"cannot read {path}: {cause.strerror}") from None
    except (ValueError, RecursionError) as cause:
        raise error(f"{path} is damaged: it is not valid JSON ({cause})") from None
    if not isinstance(data, dict):
        raise error(f"{path} is damaged: it should hold a JSON object")
    return data
