"""Reads the entries of a batch, and gathers their outcomes."""

import os
from collections.abc import Generator, Iterable, Mapping, Sized
from contextlib import closing
from typing import Any
from weakref import WeakValueDictionary

from la_neuron.errors import InputError, LaNeuronError
from la_neuron.inputs.picture import Picture, as_picture
from la_neuron.progress import is_interactive, progress_bar
from la_neuron.results.result import Result
from la_neuron.tasks.call import Request
from la_neuron.tasks.dispatch import read_request
from la_neuron.tasks.settings import read_settings

Outcomes = Generator[Result | LaNeuronError, None, None]


def paired(images: Iterable[Any], query: object) -> Iterable[tuple[Any, object]]:
    if isinstance(images, str | bytes | os.PathLike) or not isinstance(images, Iterable):
        raise InputError("a batch takes a list of images, not one image")
    pairs = ((image, query) for image in images)
    return list(pairs) if isinstance(images, list | tuple) else pairs


def read_requests(
    entries: Iterable[Any], task: str, settings: Mapping[str, Any]
) -> Generator[Request | LaNeuronError, None, None]:
    """From `(image, query)` and `(image, query, settings)`. A bad entry gives its error in its place."""
    read_settings(task, settings)  # a fault that every entry shares is the call's own
    # In a list, one object is one image. An iterator may refill one buffer with each frame, so nothing is shared.
    shared: WeakValueDictionary[object, Picture] = WeakValueDictionary()
    for entry in entries:
        try:
            if not isinstance(entry, tuple | list) or len(entry) not in (2, 3) or not _has_settings(entry):
                raise InputError(f"a request should be (image, query) or (image, query, settings), not {entry!r:.80}")
            image, query, own = entry[0], entry[1], entry[2] if len(entry) == 3 else None
            if isinstance(entries, list | tuple):
                key = image if isinstance(image, str | os.PathLike) else id(image)
                image = shared[key] = shared.get(key) or as_picture(image)
            yield read_request(image, query, task, {**settings, **(own or {})})
        except LaNeuronError as error:
            yield error


def _has_settings(entry: Any) -> bool:
    return len(entry) == 2 or entry[2] is None or isinstance(entry[2], Mapping)


def results_or_raise(outcomes: Outcomes) -> Generator[Result, None, None]:
    with closing(outcomes):
        for outcome in outcomes:
            if isinstance(outcome, LaNeuronError):
                raise outcome
            yield outcome


def collect(outcomes: Outcomes, entries: object, progress: bool | None, return_errors: bool) -> list[Any]:
    """Left out, `progress` shows a bar where a person can see it."""
    total = len(entries) if isinstance(entries, Sized) else None
    with closing(outcomes):
        gathered = list(progress_bar(outcomes, "Detecting", is_interactive() if progress is None else progress, total))
    for index, outcome in enumerate(gathered):
        if isinstance(outcome, LaNeuronError) and not return_errors:
            error = LaNeuronError.__new__(type(outcome), f"request {index}: {outcome}")
            error.results = gathered
            raise error from None
    return gathered
