"""The saved lines that an export is made from, at the threshold asked for."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from pydantic import Field

from la_neuron.datasets.lines import Line, Origin, read_lines
from la_neuron.datasets.naming import common_folder
from la_neuron.errors import InputError
from la_neuron.results.detection import Detection
from la_neuron.results.result import Result
from la_neuron.validation import Schema

TEXT_CLASS = "text"  # what `detect_text` finds; its labels are what the text says

Found = tuple[Origin, Result]


class ExportOptions(Schema):
    min_confidence: Annotated[float, Field(ge=0, le=1)] = 0.0
    dedupe_iou: Annotated[float, Field(gt=0, le=1)] | None = None
    drop_whole_image: bool = False
    images: str | Path | None = None  # where the data set lies, if it has moved
    val_share: Annotated[float, Field(ge=0, lt=1)] = 0.2
    fps: Annotated[float, Field(ge=0.01, le=240)] = 1.0  # of still images in a video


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
