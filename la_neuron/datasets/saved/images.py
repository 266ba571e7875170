"""Saved results, and the images behind them: found again by their bytes, wherever the data set now is."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Generic, TypeVar

from PIL import Image

from la_neuron.core.errors import ImageError, LaNeuronWarning
from la_neuron.core.images.pages import Page, open_pages
from la_neuron.core.settings import Paging
from la_neuron.core.storage.locations import Location, absolute, content_hash, is_gone, local_copy
from la_neuron.datasets.saved.items import Item
from la_neuron.datasets.saved.result_file import Line, Origin, part_number
from la_neuron.datasets.saved.result_folder import DOWNLOADS_AT_ONCE, Results, fetched, parts_by_run

Saved = TypeVar("Saved", Line, Item)


class ChangedImageError(ImageError):
    """A file is where the image should be, but it has other bytes."""


def read_results(location: Results, images: Location | None = None) -> Iterator[Line]:
    """Lazily, the lines that `la-neuron detect --out` or `detect_dataset` wrote. It needs no model.

    `location` is a file, a folder of parts, or a list of them. Each result can `draw()` itself. For that, `images` is
    the data set's folder, if it has moved.
    """
    parts = [part for run in parts_by_run(location).values() for part in run]
    for start in range(0, len(parts), DOWNLOADS_AT_ONCE):
        with fetched(parts[start : start + DOWNLOADS_AT_ONCE]) as saved:
            for _, _, line in saved.lines(warn=lambda message: warnings.warn(message, LaNeuronWarning, stacklevel=2)):
                if line.result is None:
                    yield line
                else:
                    yield replace(line, result=replace(line.result, preview=partial(_image_of, line.origin, images)))


def _image_of(origin: Origin, moved_to: Location | None) -> Image.Image:
    [image] = [source.part.render() for source in with_sources([Line(origin, None)], moved_to)]
    return image


@dataclass(frozen=True)
class Source(Generic[Saved]):
    """It can be used until the next one is asked for."""

    item: Saved
    file: Path
    part: Page


def with_sources(
    items: Iterable[Saved], moved_to: Location | None, on_missing: Callable[[ImageError], None] | None = None
) -> Iterator[Source[Saved]]:
    """With `on_missing`, an image that is gone or has changed is reported there and passed over."""
    files = groupby(items, lambda each: (each.origin.path, each.origin.sha256, each.origin.paging.dpi))
    for (*_, dpi), group in files:
        wanted = {part_number(each.origin.place): each for each in group}
        origin = next(iter(wanted.values())).origin
        paging = Paging(dpi=dpi, start=min(each.origin.paging.start or 0 for each in wanted.values()))
        try:
            with file_of(origin, moved_to) as (_, file), open_pages(file, paging, origin.image) as parts:
                for part in parts:
                    if (item := wanted.get(part_number(part.place))) and _is_at(item.origin, part):
                        yield Source(wanted.pop(part_number(part.place)), file, part)
                    if not wanted:
                        break
            if wanted:
                raise ImageError(f"there is no {next(iter(wanted.values())).origin.title}, though the results name it")
        except ImageError as error:
            if on_missing is None:
                raise
            for _ in wanted:
                on_missing(error)


def _is_at(origin: Origin, part: Page) -> bool:
    """A late start counts frames that it does not decode, so after damage its numbers may be those of other frames."""
    return origin.run_plan is None or math.isclose(origin.seconds or 0, part.place.get("seconds", 0), abs_tol=1e-3)


@contextmanager
def file_of(origin: Origin, moved_to: Location | None) -> Iterator[tuple[str, Path]]:
    """Where a file with the result's bytes is, and where it can be read."""
    if origin.live_source:
        raise ImageError(not_kept(origin))
    names = origin.path.split("/")
    under_root = [f"{moved_to}/{'/'.join(names[start:])}" for start in range(1, len(names))] if moved_to else []
    error = ImageError(f"cannot find {origin.image}. {where_to_look(moved_to)}")
    for candidate in dict.fromkeys(map(absolute, [*under_root, origin.path, origin.image])):
        if is_gone(candidate):
            continue
        with local_copy(candidate) as copy:
            if origin.sha256 in (None, content_hash(copy)):
                yield candidate, copy
                return
        if candidate == origin.path or candidate != absolute(origin.image):  # the current folder may be any
            error = ChangedImageError(f"{candidate} has changed since its result was saved. Resume the run")
    raise error


def not_kept(origin: Origin) -> str:
    return f"{origin.live_source} is live, and its frames were not kept. Export a .csv or a .parquet file"


def where_to_look(moved_to: Location | None) -> str:
    if moved_to:
        return f"It is not in {moved_to} either"
    return "If the data set has moved, give its folder with --images, and after renaming, resume the run"


def hash_or_blank(path: str) -> str:
    try:
        with local_copy(path) as copy:
            return content_hash(copy)
    except ImageError:
        return ""
