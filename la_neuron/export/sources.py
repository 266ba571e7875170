"""Finds the image behind each saved line again, and checks that it is the same one."""

import hashlib
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from PIL import Image

from la_neuron.datasets.lines import Origin, part_number
from la_neuron.datasets.naming import LONGEST_JPEG_SIDE, encoded, part_suffix
from la_neuron.datasets.storage import Location, absolute, is_file, local_copy, sha256_of
from la_neuron.errors import InputError
from la_neuron.export.selection import Found
from la_neuron.inputs.images import opened, orientation
from la_neuron.inputs.pages import Paging, Part, open_parts
from la_neuron.results.result import Result

TRAINABLE_FORMATS = {"JPEG": ".jpg", "PNG": ".png"}
PHOTO_FORMATS = ("JPEG", "MPO", "HEIF", "AVIF")  # as PNG they would be ten times the size


@dataclass(frozen=True)
class Source:
    """It can be used until the next one is asked for."""

    origin: Origin
    result: Result
    file: Path
    part: Part

    def drawing(self) -> Image.Image:
        return self.result.draw(self.part.render())

    def save_upright(self, folder: Path, stem: str) -> Path:
        """As a JPEG or PNG that every trainer reads with the pixels that the boxes refer to."""
        is_photo = self.origin.frame is not None
        if not self.origin.place:
            with opened(self.file, self.origin.image) as image:
                is_photo = image.format in PHOTO_FORMATS
                plain = image.mode == "RGB" and not image.has_transparency_data and orientation(image) is None
            if plain and image.format in TRAINABLE_FORMATS:  # outside `opened`, which would call a full disk damage
                return Path(shutil.copyfile(self.file, folder / f"{stem}{TRAINABLE_FORMATS[image.format]}"))
        kind = "JPEG" if is_photo and max(self.result.image_size) <= LONGEST_JPEG_SIDE else "PNG"
        path = folder / f"{stem}{TRAINABLE_FORMATS[kind]}"
        path.write_bytes(encoded(self.part.render(), kind))
        return path


def flat_stem(name: str, origin: Origin) -> str:
    """A readable start, and a hash of the whole name: a/1.jpg, b/1.jpg, 1.png and 1.PNG all differ."""
    stem = "".join(letter if letter.isalnum() or letter == "-" else "_" for letter in Path(name).stem)[:40]
    digest = hashlib.sha256(name.encode(errors="backslashreplace")).hexdigest()[:12]
    return f"{stem}-{digest}{part_suffix(origin.place).replace('.', '-')}"


def with_sources(found: Iterable[Found], moved_to: Location | None) -> Iterator[Source]:
    for run in _runs_in_one_file(found):
        origin = run[0][0]
        wanted = {part_number(each.place): (each, result) for each, result in run}
        paging = Paging(dpi=origin.run.paging.dpi) if origin.run else Paging()
        with _same_file(origin, moved_to) as file, open_parts(file, paging, origin.image) as parts:
            for part in parts:
                if part_number(part.place) in wanted:
                    yield Source(*wanted.pop(part_number(part.place)), file, part)
                if not wanted:
                    break
        if wanted:
            raise InputError(f"there is a result for {next(iter(wanted.values()))[0].title}, but no such page or frame")


def _runs_in_one_file(found: Iterable[Found]) -> Iterator[list[Found]]:
    return (list(run) for _, run in groupby(found, lambda each: (each[0].path, each[0].sha256)))


@contextmanager
def _same_file(origin: Origin, moved_to: Location | None) -> Iterator[Path]:
    names = origin.path.split("/")
    under_root = [f"{moved_to}/{'/'.join(names[start:])}" for start in range(1, len(names))] if moved_to else []
    problem = f"cannot find {origin.image}"
    for candidate in filter(is_file, map(absolute, [*under_root, origin.path, origin.image])):
        with local_copy(candidate) as copy:
            if origin.sha256 in (None, sha256_of(copy)):
                yield copy
                return
        problem = f"{candidate} has changed since its result was saved"
    raise InputError(f"{problem}. If the data set has moved, give its folder with --images")
