"""What an export is made from: the saved lines at the threshold asked for, and the image behind each."""

import hashlib
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path

from PIL import Image
from pydantic import Field

from la_neuron.datasets.result_file import Line, Origin, part_number, read_lines
from la_neuron.datasets.storage import (
    LONGEST_JPEG_SIDE,
    Location,
    absolute,
    common_folder,
    content_hash,
    encoded,
    is_file,
    local_copy,
    part_suffix,
)
from la_neuron.errors import InputError
from la_neuron.inputs.images import opened, orientation
from la_neuron.inputs.pages import Page, open_pages
from la_neuron.results.boxes import Detection
from la_neuron.results.result import Result
from la_neuron.settings import FilterSettings, Paging

TEXT_CLASS = "text"  # what `detect_text` finds; its labels are what the text says

Found = tuple[Origin, Result]

TRAINABLE_FORMATS = {"JPEG": ".jpg", "PNG": ".png"}
PHOTO_FORMATS = ("JPEG", "MPO", "HEIF", "AVIF")  # as PNG they would be ten times the size


class ExportOptions(FilterSettings):
    images: str | Path | None = Field(default=None, description="the data set's folder, if it has moved")
    val_share: float = Field(default=0.2, ge=0, lt=1, description="for yolo: the share kept for validation")
    fps: float = Field(default=1.0, ge=0.01, le=240, description="for video: still images shown a second")


class Selection:
    """Reads the file again for each pass, so that memory does not grow with it."""

    def __init__(self, path: Path, name: str, options: ExportOptions) -> None:
        self.options = options
        self.name = name
        self.left_out: Counter[str] = Counter()  # by reason
        self.notes: list[str] = []  # what else the user should be told
        self._path = path
        self.count, self.is_ascii = 0, True
        self._asked: dict[str, None] = {}
        chosen_by_model: set[str] = set()
        ends: list[str] = []
        for line in read_lines(path, name):
            self.count += 1
            ends = [min([*ends, line.origin.path]), max([*ends, line.origin.path])]
            result = Result((), (1, 1)) if line.result is None else line.result
            self._asked |= dict.fromkeys(result.classes)
            if not result.classes:
                chosen_by_model |= {_class_name(line.origin, each) for each in result}
            texts = [line.origin.image, line.origin.error or "", *result.unanswered, *(each.label for each in result)]
            self.is_ascii &= all(map(str.isascii, texts))
        if not self.count:
            raise InputError(f"{name} holds no results. Give a file that `la-neuron detect --out` wrote")
        self.root = common_folder(*ends)
        self.classes = [*self._asked, *sorted(chosen_by_model - set(self._asked))]
        self._class_ids = {label: index for index, label in enumerate(self.classes)}

    def name_of(self, origin: Origin) -> str:
        return origin.path.removeprefix(self.root)

    def lines(self) -> Iterator[Line]:
        keep = self.options
        for line in read_lines(self._path, self.name):
            if line.result is None:
                yield line
            else:
                yield Line(
                    line.origin, line.result.filter(keep.min_confidence, None, keep.drop_whole_image, keep.dedupe_iou)
                )

    def results(self) -> Iterator[Found]:
        for line in self.lines():
            if line.result is None:
                self.left_out["files or pages that failed"] += 1
            else:
                yield line.origin, line.result

    def for_training(self) -> Iterator[Found]:
        """Only images whose boxes are the whole truth as the model saw it. Class ids are indices into `classes`."""
        for origin, result in self.results():
            if result.unanswered or not set(self._asked) <= set(result.classes):
                self.left_out["images with unanswered labels"] += 1
            elif len(result.points) and not len(result.xyxy):
                self.left_out["images with points in place of boxes"] += 1
            else:
                boxes = (self._training_box(origin, result, each) for each in result)
                yield origin, replace(result, detections=tuple(box for box in boxes if box))

    def _training_box(self, origin: Origin, result: Result, each: Detection) -> Detection | None:
        class_id = self._class_ids.get(_class_name(origin, each))
        if class_id is None or (result.classes and each.class_id is None):
            self.left_out["boxes of no class that was asked for"] += 1
            return None
        place = [min(max(at, 0), side) for at, side in zip(each.coordinates, result.image_size * 2, strict=False)]
        if each.is_point or place[0] >= place[2] or place[1] >= place[3]:
            self.left_out["points, and boxes with no area"] += 1
            return None
        return replace(each, class_id=class_id, coordinates=tuple(place))


def _class_name(origin: Origin, detection: Detection) -> str:
    return TEXT_CLASS if origin.run and origin.run.task == "detect_text" else detection.label


@dataclass(frozen=True)
class Source:
    """It can be used until the next one is asked for."""

    origin: Origin
    result: Result
    file: Path
    part: Page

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
        with _same_file(origin, moved_to) as file, open_pages(file, paging, origin.image) as parts:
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
            if origin.sha256 in (None, content_hash(copy)):
                yield copy
                return
        problem = f"{candidate} has changed since its result was saved"
    raise InputError(f"{problem}. If the data set has moved, give its folder with --images")
