"""A folder of drawings, one for each result."""

import hashlib
from collections.abc import Callable, Iterable
from pathlib import Path

from PIL import Image

from la_neuron.core.errors import InputError
from la_neuron.core.images.picture import ImageLike
from la_neuron.core.results.result import Result
from la_neuron.core.storage.files import exclusive, replacing
from la_neuron.core.storage.locations import DRAWING_SUFFIXES, LONGEST_JPEG_SIDE, encoded, part_suffix, safe_path
from la_neuron.datasets.saved.images import with_sources
from la_neuron.datasets.saved.result_file import Line, Origin


def refuse_drawing_over(path: str, folder: Path) -> None:
    if path.endswith(DRAWING_SUFFIXES) and Path(path).resolve().is_relative_to(folder.resolve()):
        raise InputError(f"a drawing could replace the input {path}. Draw into another folder")


def save_drawing(origin: Origin, result: Result, image: ImageLike, folder: Path, name: str) -> Path:
    path = _path(origin, result, folder, name)
    data = encoded(result.draw(image), "JPEG" if path.suffix == ".jpg" else "PNG", comment=_stamp(origin, result))
    with exclusive(path, wait=True), replacing(path) as temporary:
        temporary.write_bytes(data)
    return path


def draw_missing(lines: Iterable[Line], name_of: Callable[[str], str | None], folder: Path) -> None:
    """Draws the saved results that have a name, unless the folder already has this very drawing of them."""
    undrawn = (
        (line.origin, line.result)
        for line in lines
        if line.result is not None
        and (name := name_of(line.origin.path))
        and _stamp_in(_path(line.origin, line.result, folder, name)) != _stamp(line.origin, line.result)
    )
    # A file that cannot be read is one of the run's own, and gets its error line there.
    for source in with_sources(undrawn, None, on_missing=lambda _: None):
        save_drawing(source.origin, source.result, source.part.render(), folder, name_of(source.origin.path) or "")


def _path(origin: Origin, result: Result, folder: Path, name: str) -> Path:
    """`name` keeps its own suffix, so that 1.jpg and 1.png get a drawing each."""
    suffix = DRAWING_SUFFIXES[max(result.image_size) > LONGEST_JPEG_SIDE]
    return folder / f"{safe_path(name)}{part_suffix(origin.place)}{suffix}"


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
