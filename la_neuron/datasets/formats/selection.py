"""What every writer takes: the saved lines to export, their class ids, and a folder to copy their images to."""

import hashlib
import shutil
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import IO, Annotated, Any

from pydantic import BeforeValidator, Field, model_validator

from la_neuron.core.errors import ImageError, InputError
from la_neuron.core.images.reading import is_plain, opened
from la_neuron.core.results.boxes import Detection
from la_neuron.core.results.result import Result
from la_neuron.core.settings import FilterSettings
from la_neuron.core.storage.files import export_folder
from la_neuron.core.storage.locations import LONGEST_JPEG_SIDE, encoded, part_suffix
from la_neuron.core.storage.s3 import is_remote
from la_neuron.core.storage.text import json_line
from la_neuron.datasets.formats.truth import UNMATCHED_LABEL
from la_neuron.datasets.saved.images import Found, Source, same_file_as, with_sources
from la_neuron.datasets.saved.result_file import Line, Origin
from la_neuron.datasets.saved.saved_run import SOURCES, SavedRun, class_name, flat_stem

FAILED = "files or pages that failed"
# The reasons for leaving something out that an option overrides.
CUT_OFF = "images whose answer was cut off"
UNANSWERED = "images with unanswered labels"
UNMATCHED = "boxes of no class that was asked for"
MISSING = "images that are missing or have changed"
WAYS_IN = {CUT_OFF: "--keep-cut-off", UNANSWERED: "--keep-unanswered", UNMATCHED: "--keep-unmatched"}

TRAINABLE_FORMATS = {"JPEG": ".jpg", "PNG": ".png"}
PHOTO_FORMATS = ("JPEG", "MPO", "HEIF", "AVIF")  # as PNG they would be ten times the size
SECONDS_KEPT_TOGETHER = 10  # neighbouring frames are near copies, and would flatter the validation score


def _as_list(files: object) -> object:
    return [files] if isinstance(files, str | Path) else files or []


class ExportOptions(FilterSettings):
    images: str | Path | None = Field(default=None, description="the images' folder, if they have moved since the run")
    val_share: float = Field(
        default=0.2,
        ge=0,
        lt=1,
        description="the fraction of images kept for validation; for locateanything, none unless this is given",
    )
    fps: float = Field(default=1.0, ge=0.01, le=240, description="for video: how many still images to show each second")
    keep_cut_off: bool = Field(default=False, description="also export images whose answer was cut off")
    keep_unanswered: bool = Field(default=False, description="also export images with labels that got no answer")
    keep_unmatched: bool = Field(
        default=False, description="also export boxes whose label matches no class, as new classes"
    )
    keep_missing: bool = Field(default=False, description="for a COCO file: list images without looking for them")
    track: bool = Field(default=False, description="give each object an id across a video's frames, and count them")
    thresholds: str | Path | dict[str, Any] | None = Field(
        default=None, description="the lowest confidence for each class: a file from `eval`, or cat=0.9,dog=0.8"
    )
    doubtful: Annotated[int, Field(ge=1)] | None = Field(
        default=None, description="export only the N images that most need a review"
    )
    corrections: Annotated[list[str | Path], BeforeValidator(_as_list)] = Field(
        default=[], description="a labelling tool's export, whose boxes replace the model's; may be repeated"
    )
    only_corrected: bool = Field(default=False, description="export only the images that are in the corrections")
    image_url: str | None = Field(
        default=None, description="for label-studio: the URL at which it finds the images' folder"
    )

    @property
    def picks_images(self) -> bool:
        return self.only_corrected or self.doubtful is not None

    @model_validator(mode="after")
    def _can_be_met(self) -> "ExportOptions":
        if self.only_corrected and not self.corrections:
            raise ValueError("--only-corrected needs --corrections")
        if self.only_corrected and self.doubtful:
            raise ValueError("--doubtful picks images that are not corrected, so it cannot go with --only-corrected")
        return self


class Selection(ABC):
    """A writer takes `lines`, `results` or `for_training`, and adds to `notes` what the user should be told."""

    def __init__(
        self, run: SavedRun, options: ExportOptions, for_review: bool, address: str | None, new_classes: list[str]
    ) -> None:
        """What is for review keeps the faulty answers that a training set leaves out. `address` is a place in S3."""
        self.run, self.options, self.address = run, options, address
        self.left_out: Counter[str] = Counter()  # by reason
        self.for_review = for_review or options.doubtful is not None
        self.notes: list[str] = []
        self.is_ascii = run.is_ascii
        further = sorted(run.unmatched) if options.keep_unmatched else []
        further += [UNMATCHED_LABEL] if self.for_review and run.unmatched and not further else []
        self.class_ids = run.class_ids(*new_classes, *further)
        self._fault: ImageError | None = None

    @abstractmethod
    def lines(self) -> Iterator[Line]:
        """The run's lines, corrected and filtered as the options say."""

    def results(self) -> Iterator[Found]:
        for line in self.lines():
            if line.result is None:
                self.left_out[FAILED] += 1
            else:
                yield line.origin, line.result

    def for_training(self, with_points: bool = False) -> Iterator[Found]:
        """Only images whose boxes are the whole truth as the model saw it. Class ids are those of `class_ids`."""
        keep, needed = self.options, self.run.asked.keys()
        for origin, result in self.results():
            unanswered = needed - (set(result.classes) - set(result.unanswered))
            if result.cut_off and not (keep.keep_cut_off or self.for_review):
                self.left_out[CUT_OFF] += 1
            elif unanswered and not (keep.keep_unanswered or self.for_review):
                self.left_out[UNANSWERED] += 1
            elif len(result.points) and not len(result.xyxy) and not (with_points or self.for_review):
                self.left_out["images with points in place of boxes"] += 1
            else:
                boxes = (self._training_box(origin, result, each, with_points) for each in result)
                yield origin, replace(result, detections=tuple(box for box in boxes if box))

    def _training_box(self, origin: Origin, result: Result, each: Detection, with_points: bool) -> Detection | None:
        class_id = self.class_ids.get(class_name(origin, each))
        if result.classes and each.class_id is None and not self.options.keep_unmatched:
            class_id = self.class_ids.get(UNMATCHED_LABEL)
        if class_id is None:
            reasons = {"": "boxes with no label", UNMATCHED_LABEL: f"corrections still labelled {UNMATCHED_LABEL}"}
            self.left_out[reasons.get(each.label, UNMATCHED)] += 1
            return None
        place = [min(max(at, 0), side) for at, side in zip(each.coordinates, result.image_size * 2, strict=False)]
        if not with_points if each.is_point else place[0] >= place[2] or place[1] >= place[3]:
            self.left_out["points, and boxes with no area"] += 1
            return None
        return replace(each, class_id=class_id, coordinates=tuple(place))

    def with_sources(self, found: Iterable[Found]) -> Iterator[Source]:
        return with_sources(found, self.options.images, self._count_missing)

    def still_there(self, found: Iterable[Found]) -> Iterator[Found]:
        """For an export that holds no images. They are looked for only if the data set is on this machine."""
        looks = (self.run.has_images or self.options.images) and not self.options.keep_missing
        for _, group in groupby(found, lambda each: (each[0].path, each[0].sha256)):
            parts = list(group)
            origin = parts[0][0]
            try:
                if looks and not is_remote(origin.path):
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
            raise InputError(f"{self.run.name} has no image to export: {'; '.join(self.report())}")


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


def split_of(origin: Origin, val_share: float) -> str:
    """It follows the file's bytes alone, so it survives moves and additions, and copies never straddle it."""
    stretch = int((origin.seconds or 0) // SECONDS_KEPT_TOGETHER)
    digest = hashlib.sha256(ascii((origin.sha256 or origin.image, stretch)).encode()).digest()
    return "val" if int.from_bytes(digest[:8], "big") / 2**64 < val_share else "train"
