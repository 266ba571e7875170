"""What an export is made from: the saved lines that it should hold, their class ids, and the image behind each."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby
from pathlib import Path

from pydantic import Field

from la_neuron.datasets.result_file import Line, Origin
from la_neuron.datasets.saved import Found, Source, same_file_as, with_sources
from la_neuron.datasets.saved_run import SavedRun, class_name
from la_neuron.datasets.storage import is_remote
from la_neuron.errors import ImageError, InputError
from la_neuron.results.boxes import Detection
from la_neuron.results.result import Result
from la_neuron.settings import FilterSettings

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
    track: bool = Field(default=False, description="give each object an id across a video's frames, and count them")


class Selection:
    def __init__(self, run: SavedRun, options: ExportOptions) -> None:
        self.run, self.options = run, options
        self.left_out: Counter[str] = Counter()  # by reason
        self.notes: list[str] = []  # what else the user should be told
        self.class_ids = run.class_ids(*sorted(run.unmatched if options.keep_unmatched else ()))
        self._fault: ImageError | None = None

    def lines(self) -> Iterator[Line]:
        keep = self.options
        for line in self.run.lines(self.left_out):
            if line.result is None:
                yield line
                continue
            kept = line.result.filter(keep.min_confidence, None, keep.drop_whole_image, keep.dedupe_iou)
            self.left_out["boxes that the filters drop"] += len(line.result) - len(kept)
            yield Line(line.origin, kept)

    def results(self) -> Iterator[Found]:
        for line in self.lines():
            if line.result is None:
                self.left_out["files or pages that failed"] += 1
            else:
                yield line.origin, line.result

    def for_training(self, with_points: bool = False) -> Iterator[Found]:
        """Only images whose boxes are the whole truth as the model saw it. Class ids are those of `class_ids`."""
        keep, needed = self.options, self.run.asked.keys()
        for origin, result in self.results():
            unanswered = needed - (set(result.classes) - set(result.unanswered))
            if result.cut_off and not keep.keep_cut_off:
                self.left_out[CUT_OFF] += 1
            elif unanswered and not keep.keep_unanswered:
                self.left_out[UNANSWERED] += 1
            elif len(result.points) and not len(result.xyxy) and not with_points:
                self.left_out["images with points in place of boxes"] += 1
            else:
                boxes = (self._training_box(origin, result, each, with_points) for each in result)
                yield origin, replace(result, detections=tuple(box for box in boxes if box))

    def _training_box(self, origin: Origin, result: Result, each: Detection, with_points: bool) -> Detection | None:
        class_id = self.class_ids.get(class_name(origin, each))
        if class_id is None or (result.classes and each.class_id is None and not self.options.keep_unmatched):
            self.left_out[UNMATCHED if each.label else "boxes with no label"] += 1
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
