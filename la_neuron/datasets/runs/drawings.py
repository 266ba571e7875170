"""A folder of drawings, one for each result."""

import hashlib
from collections.abc import Callable, Iterable
from pathlib import Path

from PIL import Image

from la_neuron.core.errors import InputError
from la_neuron.core.images.picture import ImageLike
from la_neuron.core.results.result import Result
from la_neuron.core.storage.files import exclusive, failing_as, replacing
from la_neuron.core.storage.locations import DRAWING_SUFFIXES, LONGEST_JPEG_SIDE, encoded, part_suffix, safe_path
from la_neuron.datasets.saved.images import with_sources
from la_neuron.datasets.saved.result_file import Line, Origin


def refuse_drawing_over(path: str, folder: Path) -> None:
    if path.endswith(DRAWING_SUFFIXES) and Path(path).resolve().is_relative_to(folder.resolve()):
        raise InputError(f"a drawing could replace the input {path}. Draw into another folder")


def prepare_folder(folder: Path | None) -> None:
    if folder:
        with failing_as(f"write drawings to {folder}"):
            folder.mkdir(parents=True, exist_ok=True)


def drawn(origin: Origin, result: Result, image: ImageLike | None, name: str) -> tuple[Path, bytes]:
    """The drawing's path in its folder, and its bytes."""
    path = _path(origin, result, name)
    return path, encoded(result.draw(image), "JPEG" if path.suffix == ".jpg" else "PNG", comment=_stamp(origin, result))


def save_drawing(line: Line, image: ImageLike | None, folder: Path, name: str) -> None:
    assert line.result is not None
    path, data = drawn(line.origin, line.result, image, name)
    with exclusive(folder / path, wait=True), replacing(folder / path) as temporary:
        temporary.write_bytes(data)


def draw_missing(lines: Iterable[Line], name_of: Callable[[str], str | None], folder: Path) -> None:
    """Draws the saved results that have a name, unless the folder already has this very drawing of them."""
    undrawn = (
        line
        for line in lines
        if line.result is not None
        and (name := name_of(line.origin.path))
        and _stamp_in(folder / _path(line.origin, line.result, name)) != _stamp(line.origin, line.result)
    )
    # A file that cannot be read is one of the run's own, and gets its error line there.
    for source in with_sources(undrawn, None, on_missing=lambda _: None):
        save_drawing(source.item, source.part.render(), folder, name_of(source.item.origin.path) or "")


def _path(origin: Origin, result: Result, name: str) -> Path:
    """`name` keeps its own suffix, so that 1.jpg and 1.png get a drawing each."""
    suffix = DRAWING_SUFFIXES[max(result.image_size) > LONGEST_JPEG_SIDE]
    return Path(f"{safe_path(name)}{part_suffix(origin.place)}{suffix}")


def _stamp(origin: Origin, result: Result) -> bytes:
    drawn = [(each.label, [*map(float, each.coordinates)], each.confidence) for each in result]
    track_ids = [each.track_id for each in result if each.track_id is not None]
    return hashlib.sha256(ascii((origin.sha256, drawn, *track_ids)).encode()).hexdigest().encode()


def _stamp_in(path: Path) -> bytes | None:
    try:
        with Image.open(path) as drawing:
            return drawing.info.get("comment")
    except (OSError, Image.DecompressionBombError):
        return None
