"""What an export is made from: the saved lines that it should hold, their class ids, and the image behind each."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, model_validator

from la_neuron.core.errors import ImageError, InputError
from la_neuron.core.results.boxes import Detection
from la_neuron.core.results.result import Result
from la_neuron.core.settings import FilterSettings
from la_neuron.core.storage.s3 import is_remote
from la_neuron.datasets.formats.truth_set import UNMATCHED_LABEL
from la_neuron.datasets.saved.images import Found, Source, same_file_as, with_sources
from la_neuron.datasets.saved.result_file import Line, Origin
from la_neuron.datasets.saved.saved_run import SavedRun, class_name

FAILED = "files or pages that failed"
# The reasons for leaving something out that an option overrides.
CUT_OFF = "images whose answer was cut off"
UNANSWERED = "images with unanswered labels"
UNMATCHED = "boxes of no class that was asked for"
MISSING = "images that are missing or have changed"
WAYS_IN = {CUT_OFF: "--keep-cut-off", UNANSWERED: "--keep-unanswered", UNMATCHED: "--keep-unmatched"}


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
