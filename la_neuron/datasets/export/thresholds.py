"""Confidence thresholds by class: the file that `eval` writes, and what `export` takes."""

import json
import os
from collections.abc import Iterable, Mapping
from typing import Any

from la_neuron.core.errors import InputError
from la_neuron.core.queries.labels import entries_in_text
from la_neuron.core.storage.locations import Location, absolute, is_file, local_copy
from la_neuron.core.storage.publishing import publishing
from la_neuron.core.storage.text import decode_text
from la_neuron.core.validation import suggestion
from la_neuron.datasets.formats.truth import class_finder

DESCRIPTION = "Confidence thresholds from la-neuron eval"

Thresholds = Mapping[str, float | None]  # None keeps all of a class's boxes


def write_thresholds(thresholds: Thresholds, out: Location) -> None:
    with publishing(out) as draft:
        text = json.dumps({"description": DESCRIPTION, "thresholds": thresholds}, indent=2, ensure_ascii=False)
        draft.path.write_text(text + "\n", encoding="utf-8", errors="backslashreplace")


def read_thresholds(given: Location | Thresholds, classes: Iterable[str]) -> dict[str, float]:
    """From a mapping, a JSON file or `name=0.9,other=0.8`, under the names that `classes` spell."""
    classes = list(classes)
    find, thresholds = class_finder(classes), {}
    for label, value in _pairs(given):
        if (name := find(label)) is None and value is None:
            continue
        if name is None:
            hint = suggestion(label, classes)
            raise InputError(f"there is a threshold for {label!r:.60}, which is no class of this run: {hint:.200}")
        if name in thresholds:
            raise InputError(f"there are two thresholds for {name!r:.60}")
        thresholds[name] = None if value is None else _checked(value, name)
    return {name: value for name, value in thresholds.items() if value is not None}


def _pairs(given: Location | Thresholds) -> Iterable[tuple[str, object]]:
    if isinstance(given, Mapping):
        return given.items()
    if isinstance(given, str) and "=" in given and not is_file(absolute(given)):
        entries = entries_in_text(given)
        if bare := next((each.name for each in entries if not each.phrases), None):
            raise InputError(f"{bare!r:.60} has no threshold. Write them like cat=0.9,dog=0.95, with decimal points")
        return [(str(each.name), each.phrases[0]) for each in entries]
    if isinstance(given, str) and given.replace(".", "").isdigit():
        raise InputError(f"thresholds go by class, like cat={given}. For all classes, give --min-confidence {given}")
    return _saved_pairs(os.fspath(given))


def _saved_pairs(name: str) -> tuple[tuple[str, object], ...]:
    advice = 'Give what `la-neuron eval --thresholds` wrote, or JSON like {"cat": 0.9}'
    with local_copy(absolute(name), InputError) as copy:
        try:
            pairs = json.loads(decode_text(copy.read_bytes()), object_pairs_hook=tuple)  # a dict would hide a repeat
        except (ValueError, RecursionError) as cause:
            raise InputError(f"{name} is not valid JSON ({cause}). {advice}") from None
    if not isinstance(pairs, tuple):
        raise InputError(f"{name} holds no thresholds. {advice}")
    return next((value for key, value in pairs if key == "thresholds" and isinstance(value, tuple)), pairs)


def _checked(value: Any, name: str) -> float:
    try:
        if not isinstance(value, bool) and 0 <= float(value) <= 1:
            return float(value)
    except (TypeError, ValueError, OverflowError):
        pass
    raise InputError(f"the threshold for {name!r:.60} should be a number from 0 to 1, not {value!r:.40}")
