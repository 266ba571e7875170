"""A folder export's files that stand for images, and the map from each of them back to its source."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from la_neuron.core.images.reading import is_plain, opened
from la_neuron.core.storage.files import export_folder
from la_neuron.core.storage.locations import LONGEST_JPEG_SIDE, encoded, part_suffix
from la_neuron.core.storage.text import json_line
from la_neuron.datasets.export.selection import Selection
from la_neuron.datasets.saved.images import Source
from la_neuron.datasets.saved.result_file import Origin
from la_neuron.datasets.saved.saved_run import SOURCES, flat_stem

TRAINABLE_FORMATS = {"JPEG": ".jpg", "PNG": ".png"}
PHOTO_FORMATS = ("JPEG", "MPO", "HEIF", "AVIF")  # as PNG they would be ten times the size


class Folder:
    def __init__(self, path: Path, selection: Selection, sources: IO[bytes]) -> None:
        self.path = path
        self._selection, self._sources = selection, sources

    def save_image(self, source: Source, subfolder: str = "images") -> Path:
        """As a JPEG or PNG that every tool reads with the pixels that the boxes refer to. The path is in the folder."""
        origin = source.origin
        sha256 = origin.sha256 if self._selection.for_review else None  # a labelling tool may hand back only the name
        stem = flat_stem(self._selection.run.name_of(origin), part_suffix(origin.place), sha256)
        (self.path / subfolder).mkdir(parents=True, exist_ok=True)
        file = _save_upright(source, self.path / subfolder, stem).relative_to(self.path)
        self._sources.write(source_line(file, origin))
        return file


def source_line(file: Path, origin: Origin) -> bytes:
    source = {"image": origin.image, "path": origin.path, "sha256": origin.sha256}
    return json_line({"file": file.as_posix(), **source, **origin.place})


@contextmanager
def new_folder(out: Path, selection: Selection) -> Iterator[Folder]:
    with export_folder(out) as path, (path / SOURCES).open("wb") as sources:
        yield Folder(path, selection, sources)


def _save_upright(source: Source, folder: Path, stem: str) -> Path:
    origin, is_photo = source.origin, source.origin.frame is not None
    if not origin.place:
        with opened(source.file, origin.image) as image:
            is_photo = image.format in PHOTO_FORMATS
        if is_plain(source.file, origin.image):
            return Path(shutil.copyfile(source.file, folder / f"{stem}{TRAINABLE_FORMATS[str(image.format)]}"))
    kind = "JPEG" if is_photo and max(source.result.image_size) <= LONGEST_JPEG_SIDE else "PNG"
    path = folder / f"{stem}{TRAINABLE_FORMATS[kind]}"
    path.write_bytes(encoded(source.part.render(), kind))
    return path
