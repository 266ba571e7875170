"""Saved results, and the images behind them: found again by their bytes, wherever the data set now is."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from pathlib import Path

from PIL import Image

from la_neuron.core.errors import ImageError
from la_neuron.core.images.pages import Page, open_pages
from la_neuron.core.results.result import Result
from la_neuron.core.settings import Paging
from la_neuron.core.storage.locations import Location, absolute, content_hash, is_gone, local_copy
from la_neuron.datasets.saved.result_file import Line, Origin, part_number
from la_neuron.datasets.saved.result_folder import DOWNLOADS_AT_ONCE, Results, fetched, parts_of

Found = tuple[Origin, Result]


def read_results(location: Results, images: Location | None = None) -> Iterator[Line]:
    """Lazily, the lines that `la-neuron detect --out` or `detect_dataset` wrote. It needs no model.

    `location` is a file, a folder of parts, or a list of them. Each result can `draw()` itself. For that, `images` is
    the data set's folder, if it has moved.
    """
    parts = parts_of(location)
    for start in range(0, len(parts), DOWNLOADS_AT_ONCE):
        with fetched(parts[start : start + DOWNLOADS_AT_ONCE]) as saved:
            for _, _, line in saved.lines(warn=True):
                if line.result is None:
                    yield line
                else:
                    yield Line(line.origin, replace(line.result, preview=partial(_image_of, line.origin, images)))


def _image_of(origin: Origin, moved_to: Location | None) -> Image.Image:
    [image] = [source.part.render() for source in with_sources([(origin, Result((), (1, 1)))], moved_to)]
    return image


@dataclass(frozen=True)
class Source:
    """It can be used until the next one is asked for."""

    origin: Origin
    result: Result
    file: Path
    part: Page


def with_sources(
    found: Iterable[Found], moved_to: Location | None, on_missing: Callable[[ImageError], None] | None = None
) -> Iterator[Source]:
    """With `on_missing`, a result whose image is gone or has changed is reported there and passed over."""
    for _, group in groupby(found, lambda each: (each[0].path, each[0].sha256)):
        wanted = {part_number(origin.place): (origin, result) for origin, result in group}
        origin = next(iter(wanted.values()))[0]
        paging = Paging(dpi=origin.run.paging.dpi) if origin.run else Paging()
        try:
            with same_file_as(origin, moved_to) as file, open_pages(file, paging, origin.image) as parts:
                for part in parts:
                    if part_number(part.place) in wanted:
                        yield Source(*wanted.pop(part_number(part.place)), file, part)
                    if not wanted:
                        break
            if wanted:
                raise ImageError(f"there is no {next(iter(wanted.values()))[0].title}, though the results name it")
        except ImageError as error:
            if on_missing is None:
                raise
            for _ in wanted:
                on_missing(error)


@contextmanager
def same_file_as(origin: Origin, moved_to: Location | None) -> Iterator[Path]:
    names = origin.path.split("/")
    under_root = [f"{moved_to}/{'/'.join(names[start:])}" for start in range(1, len(names))] if moved_to else []
    problem = f"cannot find {origin.image}"
    for candidate in dict.fromkeys(map(absolute, [*under_root, origin.path, origin.image])):
        if is_gone(candidate):
            continue
        with local_copy(candidate) as copy:
            if origin.sha256 in (None, content_hash(copy)):
                yield copy
                return
        problem = f"{candidate} has changed since its result was saved"
    advice = (
        f"It is not in {moved_to} either" if moved_to else "If the data set has moved, give its folder with --images"
    )
    raise ImageError(f"{problem}. {advice}")
