"""What an export is made from: the saved lines that it should hold, their class ids, and the image behind each."""

import hashlib
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby
from pathlib import Path

from pydantic import Field

from la_neuron.datasets.result_file import Line, Origin, numbered_lines, part_number
from la_neuron.datasets.saved import Found, Source, same_file_as, with_sources
from la_neuron.datasets.storage import LONGEST_JPEG_SIDE, common_folder, encoded, is_gone, is_remote, part_suffix
from la_neuron.errors import ImageError, InputError
from la_neuron.inputs.images import is_plain, opened
from la_neuron.results.boxes import Detection, without_repeats
from la_neuron.results.result import Result, numbered
from la_neuron.settings import FilterSettings

TEXT_CLASS = "text"  # what `detect_text` finds; its labels are what the text says

TRAINABLE_FORMATS = {"JPEG": ".jpg", "PNG": ".png"}
PHOTO_FORMATS = ("JPEG", "MPO", "HEIF", "AVIF")  # as PNG they would be ten times the size

# The reasons for leaving something out that an option overrides.
CUT_OFF = "images whose answer was cut off"
UNANSWERED = "images with unanswered labels"
UNMATCHED = "boxes of no class that was asked for"
MISSING = "images that are missing or have changed"
WAYS_IN = {CUT_OFF: "--keep-cut-off", UNANSWERED: "--keep-unanswered", UNMATCHED: "--keep-unmatched"}


class ExportOptions(FilterSettings):
    images: str | Path | None = Field(default=None, description="the data set's folder, if it has moved")
    val_share: float = Field(default=0.2, ge=0, lt=1, description="for yolo: the share kept for validation")
    fps: float = Field(default=1.0, ge=0.01, le=240, description="for video: still images shown a second")
    keep_cut_off: bool = Field(default=False, description="let in images whose answer was cut off")
    keep_unanswered: bool = Field(default=False, description="let in images with labels that got no answer")
    keep_unmatched: bool = Field(default=False, description="let in boxes of no class, as further classes")
    keep_missing: bool = Field(default=False, description="for a COCO file: list images without looking for them")


class Selection:
    """Reads the file again for each pass, so that it holds no results."""

    def __init__(self, path: Path, name: str, options: ExportOptions) -> None:
        self.options = options
        self.name = name
        self.left_out: Counter[str] = Counter()  # by reason
        self.notes: list[str] = []  # what else the user should be told
        self.is_ascii = True
        self.spare_categories: dict[int, str] = {}
        self._path = path
        self._asked: dict[str, None] = {}
        self._given_ids: dict[str, int] = {}
        self._chosen_by_model: set[str] = set()
        self._last_of_image: dict[int, int] = {}  # line numbers, by `_image_key`
        self._repeated: set[int] = set()  # the numbers of lines that a later one replaces
        self._fault: ImageError | None = None
        self._survey()

    def _survey(self) -> None:
        last_of_query: dict[int, int] = {}
        ends: list[str] = []  # the first and the last path
        self._has_images = bool(self.options.images)
        for number, line in numbered_lines(self._path, self.name):
            origin, result = line.origin, line.result if line.result is not None else Result((), (1, 1))
            key = hash((_image_key(origin), origin.run and origin.run.query))
            self._repeated |= {last_of_query[key]} if key in last_of_query else set()
            last_of_query[key] = self._last_of_image[_image_key(origin)] = number
            ends = [min([*ends, origin.path]), max([*ends, origin.path])]
            self._has_images = self._has_images or is_remote(origin.path) or not is_gone(origin.path)
            self._add_classes(origin, result, number)
            texts = [origin.image, origin.error or "", *result.unanswered, *(each.label for each in result)]
            self.is_ascii &= all(map(str.isascii, texts))
        if not ends:
            raise InputError(f"{self.name} holds no results. Give a file that `la-neuron detect --out` wrote")
        self.root = common_folder(*ends)
        # Version 0.1 asked for placeholders too.
        self._placeholders = set(self.spare_categories.values()) - self._given_ids.keys()
        asked = [name for name in self._asked if name not in self._placeholders]
        names = [*self._given_ids, *asked, *sorted(self._chosen_by_model)]
        self.class_ids = numbered(names, list(self._given_ids.values()), self.spare_categories)

    def _add_classes(self, origin: Origin, result: Result, number: int) -> None:
        self._asked |= dict.fromkeys(result.classes)
        if not result.classes or self.options.keep_unmatched:
            self._chosen_by_model |= {_class_name(origin, each) for each in result} - {""}
        if given := dict(zip(result.classes, result.category_ids, strict=False)):
            if self._given_ids not in ({}, given):
                raise InputError(f"line {number} of {self.name} gives its classes other ids. Export runs apart")
            self._given_ids, self.spare_categories = given, result.spare_categories

    @property
    def has_given_ids(self) -> bool:
        return bool(self._given_ids)

    def name_of(self, origin: Origin) -> str:
        return origin.path.removeprefix(self.root)

    def paths(self) -> Iterator[str]:
        return (line.origin.path for _, line in numbered_lines(self._path, self.name, warn=False))

    def lines(self) -> Iterator[Line]:
        keep = self.options
        for line in self._one_for_each_image():
            if line.result is None:
                yield line
                continue
            once = replace(line.result, detections=tuple(without_repeats(line.result)))
            kept = once.filter(keep.min_confidence, None, keep.drop_whole_image, keep.dedupe_iou)
            self.left_out["boxes given twice"] += len(line.result) - len(once)
            self.left_out["boxes that the filters drop"] += len(once) - len(kept)
            yield Line(line.origin, kept)

    def _one_for_each_image(self) -> Iterator[Line]:
        """A file that was joined from several runs may answer several queries about an image."""
        waiting: dict[int, Result] = {}
        for number, line in numbered_lines(self._path, self.name, warn=False):
            key = _image_key(line.origin)
            if number in self._repeated or self._has_copy_with_a_line(line.origin):
                self.left_out["lines that another line repeats"] += 1
            elif line.result is None:
                yield line
            else:
                waiting[key] = _joined(waiting[key], line.result) if key in waiting else line.result
                if number == self._last_of_image[key]:
                    yield Line(line.origin, waiting.pop(key))

    def _has_copy_with_a_line(self, origin: Origin) -> bool:
        """Its file is gone, and looking for it from the current folder would find another line's."""
        here = str(Path.cwd() / origin.image)
        return here != origin.path and _image_key(origin, here) in self._last_of_image and is_gone(origin.path)

    def results(self) -> Iterator[Found]:
        for line in self.lines():
            if line.result is None:
                self.left_out["files or pages that failed"] += 1
            else:
                yield line.origin, line.result

    def for_training(self) -> Iterator[Found]:
        """Only images whose boxes are the whole truth as the model saw it. Class ids are those of `class_ids`."""
        keep, needed = self.options, self._given_ids.keys() or self._asked.keys()
        for origin, result in self.results():
            unanswered = (set(result.unanswered) - self._placeholders) | (needed - set(result.classes))
            if result.cut_off and not keep.keep_cut_off:
                self.left_out[CUT_OFF] += 1
            elif unanswered and not keep.keep_unanswered:
                self.left_out[UNANSWERED] += 1
            elif len(result.points) and not len(result.xyxy):
                self.left_out["images with points in place of boxes"] += 1
            else:
                boxes = (self._training_box(origin, result, each) for each in result)
                yield origin, replace(result, detections=tuple(box for box in boxes if box))

    def _training_box(self, origin: Origin, result: Result, each: Detection) -> Detection | None:
        class_id = self.class_ids.get(_class_name(origin, each))
        if class_id is None or (result.classes and each.class_id is None and not self.options.keep_unmatched):
            self.left_out[UNMATCHED if each.label else "boxes with no label"] += 1
            return None
        place = [min(max(at, 0), side) for at, side in zip(each.coordinates, result.image_size * 2, strict=False)]
        if each.is_point or place[0] >= place[2] or place[1] >= place[3]:
            self.left_out["points, and boxes with no area"] += 1
            return None
        return replace(each, class_id=class_id, coordinates=tuple(place))

    def with_sources(self, found: Iterable[Found]) -> Iterator[Source]:
        return with_sources(found, self.options.images, self._count_missing)

    def still_there(self, found: Iterable[Found]) -> Iterator[Found]:
        """For an export that holds no images. They are looked for only if the data set is on this machine."""
        for _, group in groupby(found, lambda each: (each[0].path, each[0].sha256)):
            parts = list(group)
            origin = parts[0][0]
            try:
                if self._has_images and not self.options.keep_missing and not is_remote(origin.path):
                    with same_file_as(origin, self.options.images):
                        pass
            except ImageError as error:
                for _ in parts:
                    self._count_missing(error)
            else:
                yield from parts

    def _count_missing(self, error: ImageError) -> None:
        self.left_out[MISSING] += 1
        self._fault = self._fault or error

    def report(self) -> list[str]:
        """What was left out, and how to let it in."""
        advice = {reason: f" ({flag} lets them in)" for reason, flag in WAYS_IN.items()}
        advice[MISSING] = f" (the first: {self._fault})"
        return [f"left out {reason}: {count:,}{advice.get(reason, '')}" for reason, count in (+self.left_out).items()]

    def refuse_empty(self, count: int) -> None:
        if not count:
            raise InputError(f"{self.name} has no image to export: {'; '.join(self.report())}")


def _image_key(origin: Origin, path: str | None = None) -> int:
    task = origin.run and origin.run.task
    return hash((path or origin.path, origin.sha256, part_number(origin.place), origin.error is None, task))


def _joined(first: Result, second: Result) -> Result:
    ids = numbered([*first.classes, *second.classes], [])
    found = (each if each.class_id is None else replace(each, class_id=ids[each.label]) for each in (*first, *second))
    return replace(
        first if first.cut_off else second,
        detections=tuple(found),
        classes=list(ids),
        unanswered=first.unanswered + second.unanswered,
    )


def _class_name(origin: Origin, detection: Detection) -> str:
    return TEXT_CLASS if origin.run and origin.run.task == "detect_text" else detection.label


def save_upright(source: Source, folder: Path, stem: str) -> Path:
    """As a JPEG or PNG that every trainer reads with the pixels that the boxes refer to."""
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


def flat_stem(name: str, origin: Origin) -> str:
    """A readable start, and a hash of the whole name: a/1.jpg, b/1.jpg, 1.png and 1.PNG all differ."""
    stem = "".join(letter if letter.isalnum() or letter == "-" else "_" for letter in Path(name).stem)[:40]
    digest = hashlib.sha256(name.encode(errors="backslashreplace")).hexdigest()[:12]
    return f"{stem}-{digest}{part_suffix(origin.place).replace('.', '-')}"
