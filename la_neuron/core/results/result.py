"""The result of a call."""

from __future__ import annotations

import io
import json
import math
import os
import warnings
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, count
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

import numpy as np
from typing_extensions import Unpack

from la_neuron.core.errors import InputError, LaNeuronError, LaNeuronWarning, SettingsError, require
from la_neuron.core.images.originals import original_of
from la_neuron.core.images.picture import ImageLike, Picture, as_picture
from la_neuron.core.keywords import DrawKeywords
from la_neuron.core.results.boxes import Detection, TokenDetail, is_unmatched, nms
from la_neuron.core.results.drawing import DrawOptions, draw
from la_neuron.core.results.masks import DEFAULT_SAM, Corners, Mask
from la_neuron.core.results.sam import sam_identity
from la_neuron.core.results.segmenting import prompt_for, segment
from la_neuron.core.signatures import takes
from la_neuron.core.stats import Stats, StopReason
from la_neuron.core.storage.files import exclusive, replacing, same_file
from la_neuron.core.storage.s3 import refuse_remote
from la_neuron.core.validation import validated

if TYPE_CHECKING:
    from PIL import Image

NO_CLASS = -1
NOTEBOOK_SIDE = 800
DRAWING_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP", ".bmp": "BMP"}
QUALITY = 92


@dataclass(frozen=True, repr=False)
class Result:
    """A sequence of detections, boxes before points, with the same data as parallel arrays."""

    detections: tuple[Detection, ...]
    image_size: tuple[int, int]  # width and height of the upright original
    answer: str = ""
    token_ids: list[int] = field(default_factory=list)
    stop_reason: StopReason = "end"
    classes: list[str] = field(default_factory=list)  # as asked; a class id is an index into it
    unanswered: list[str] = field(default_factory=list)  # the model never said whether these are there
    notices: list[str] = field(default_factory=list)
    tokens: list[TokenDetail] = field(default_factory=list)  # only with the setting `alternatives`
    stats: Stats = field(default_factory=Stats, compare=False)
    preview: Image.Image | Callable[[], Image.Image | Path] | None = field(default=None, compare=False)
    category_ids: list[int] = field(default_factory=list)  # the user's own id for each of `classes`, if they gave ids
    spare_categories: dict[int, str] = field(default_factory=dict)  # their other ids: placeholders and repeated names
    frame: int | None = field(default=None, compare=False)  # of a video or a stream, from 0. Skipped ones count
    seconds: float | None = field(default=None, compare=False)  # since frame 0
    timestamp: float | None = field(default=None, compare=False)  # when a stream's frame arrived, as `time.time()`

    def __post_init__(self) -> None:
        object.__setattr__(self, "detections", tuple(sorted(self.detections, key=lambda each: each.is_point)))

    @cached_property
    def _boxes(self) -> list[Detection]:
        return [each for each in self.detections if not each.is_point]

    @cached_property
    def _points(self) -> list[Detection]:
        return [each for each in self.detections if each.is_point]

    @property
    def xyxy(self) -> np.ndarray:
        return np.array([box.coordinates for box in self._boxes], float).reshape(-1, 4)

    @property
    def labels(self) -> list[str]:
        return [box.label for box in self._boxes]

    @property
    def confidence(self) -> np.ndarray:
        return _scores(box.confidence for box in self._boxes)

    @property
    def certainty(self) -> np.ndarray:
        return _scores(box.certainty for box in self._boxes)

    @property
    def class_id(self) -> np.ndarray:
        return np.array([NO_CLASS if box.class_id is None else box.class_id for box in self._boxes], int)

    @property
    def whole_image(self) -> np.ndarray:
        return np.array([box.whole_image for box in self._boxes], bool)

    @property
    def points(self) -> np.ndarray:
        return np.array([point.coordinates for point in self._points], float).reshape(-1, 2)

    @property
    def point_labels(self) -> list[str]:
        return [point.label for point in self._points]

    @property
    def point_confidence(self) -> np.ndarray:
        return _scores(point.confidence for point in self._points)

    @property
    def point_certainty(self) -> np.ndarray:
        return _scores(point.certainty for point in self._points)

    @property
    def unmatched(self) -> int:
        """How many detections carry a label that is none of the classes asked for."""
        return sum(is_unmatched(each, self.classes) for each in self.detections)

    @property
    def cut_off(self) -> bool:
        return self.stop_reason != "end"

    def __len__(self) -> int:
        return len(self.detections)

    def __iter__(self) -> Iterator[Detection]:
        return iter(self.detections)

    @overload
    def __getitem__(self, index: int | np.integer) -> Detection: ...
    @overload
    def __getitem__(self, index: slice | list[int] | list[bool] | np.ndarray) -> Result: ...
    def __getitem__(self, index: Any) -> Detection | Result:
        """A mask may cover the boxes alone, as `result.confidence > 0.5` does. The points then stay."""
        if isinstance(index, int | np.integer):
            return self.detections[index]
        if not isinstance(index, slice):
            index = np.asarray(index) if len(index) else np.zeros(0, bool if not self._boxes else int)
            if index.dtype == bool and len(index) == len(self._boxes):
                index = np.concatenate([index, np.ones(len(self._points), bool)])
        return replace(self, detections=tuple(self.detections[at] for at in np.arange(len(self))[index]))

    def filter(
        self,
        min_confidence: float = 0.0,
        labels: Iterable[str] | None = None,
        drop_whole_image: bool = False,
        dedupe_iou: float | None = None,
    ) -> Result:
        wanted = None if labels is None else {labels} if isinstance(labels, str) else set(labels)
        kept = [
            each
            for each in self.detections
            if (each.confidence is None or each.confidence >= min_confidence)
            and (wanted is None or each.label in wanted)
            and not (drop_whole_image and each.whole_image)
        ]
        return replace(self, detections=tuple(kept if dedupe_iou is None else nms(kept, dedupe_iou)))

    @takes(DrawOptions)
    def draw(self, image: ImageLike | None = None, **options: Unpack[DrawKeywords]) -> Image.Image:
        """The detections on a copy of the image. Left out, that is the one that was searched, or a preview of it."""
        chosen = validated(DrawOptions, options, SettingsError, "drawing")
        return draw(self.detections, self.classes, self.image_size, self._picture(image), chosen)

    def crops(self, image: ImageLike | None = None) -> list[Image.Image]:
        """What each box holds, at full resolution and in the order of `labels`. Points have none."""
        picture = self._full_picture(image, "crops")
        sides = np.array(picture.size)
        corners = self.xyxy.reshape(-1, 2, 2) * (sides / self.image_size)
        starts = corners.min(axis=1).round().clip(0, sides - 1)
        ends = corners.max(axis=1).round().clip(starts + 1, sides)
        return [picture.upright.crop(tuple(box)) for box in np.hstack([starts, ends]).astype(int).tolist()]

    def masks(self, image: ImageLike | None = None, model: str | os.PathLike[str] = DEFAULT_SAM) -> list[np.ndarray]:
        """Each box's and point's mask by SAM 2: booleans [height, width] at full resolution, in the result's order.

        The detections keep them, so drawings, `to_supervision` and results that are then cut from this one have them.
        """
        identity = sam_identity(model)
        kept = [each.mask for each in self if each.mask and each.mask.made_from and each.mask.made_from[0] == identity]
        if self.detections and (image is not None or sum(each.size == self.image_size for each in kept) < len(self)):
            self._add_masks(self._full_picture(image, "masks").upright, model, identity)
        return [each.mask.pixels() for each in self if each.mask]

    def _add_masks(self, image: Image.Image, model: str | os.PathLike[str], identity: str) -> None:
        made_from, scales = (identity, zlib.crc32(image.tobytes())), np.divide(image.size, self.image_size)
        prompts = [
            prompt_for(tuple((np.reshape(each.coordinates, (-1, 2)) * scales).flat), image.size) for each in self
        ]
        masks: dict[Corners, Mask] = {
            prompt: each.mask
            for prompt, each in zip(prompts, self, strict=True)
            if each.mask and each.mask.made_from == made_from
        }
        empty = 0
        for batch in segment(image, [each for each in prompts if each not in masks], model):
            for prompt, mask in batch.items():
                empty += not mask.area
                filled = mask if mask.area or len(prompt) == 2 else Mask.from_box(prompt, image.size)
                masks[prompt] = replace(filled, made_from=made_from)
        masked = tuple(replace(each, mask=masks[prompt]) for prompt, each in zip(prompts, self, strict=True))
        object.__setattr__(self, "detections", masked)
        for cached in ("_boxes", "_points"):
            vars(self).pop(cached, None)
        if empty:
            message = f"SAM found no object for {empty:,} of the detections"
            warnings.warn(
                f"{message}. Such a box is its own mask, and a point's is empty", LaNeuronWarning, stacklevel=3
            )

    @takes(DrawOptions)
    def save(
        self, path: str | os.PathLike[str], image: ImageLike | None = None, **options: Unpack[DrawKeywords]
    ) -> Path:
        """Writes the drawing in the format that the suffix names, or for `.json` the result. Returns the path."""
        refuse_remote(path, "save")
        out = Path(path).expanduser()
        if out.suffix.lower() == ".json":
            data = self.to_json().encode(errors="backslashreplace")
        elif kind := DRAWING_FORMATS.get(out.suffix.lower()):
            picture = self._picture(image)
            if same_file(str(out), str(picture.path)) or (self.detections and _shows(out, picture)):
                raise InputError(f"the drawing would replace the image {path}. Choose another name")
            if image is None and picture.size != self.image_size:
                message = (
                    "this result no longer has its image at full size, so a smaller preview is drawn. "
                    "Pass the image: result.save(path, image)"
                )
                warnings.warn(message, LaNeuronWarning, stacklevel=2)
            drawing = self.draw(picture, **options)
            try:
                drawing.save(buffer := io.BytesIO(), kind, quality=QUALITY)
            except (OSError, ValueError) as cause:  # WebP and JPEG limit the length of a side
                raise InputError(f"cannot write {path} as {kind}: {cause}. Save it as .png") from None
            data = buffer.getvalue()
        else:
            raise InputError(f"the name {path} should end in .json, {', '.join(DRAWING_FORMATS)}")
        with exclusive(out, wait=True), replacing(out) as temporary:
            temporary.write_bytes(data)
        return out

    def _picture(self, image: ImageLike | None) -> Picture:
        if image is not None:
            return as_picture(image)
        if self.preview is None:
            raise InputError("this result does not know its image, so pass the image too")
        return Picture(self.preview() if callable(self.preview) else original_of(self.preview) or self.preview)

    def _full_picture(self, image: ImageLike | None, method: str) -> Picture:
        picture = self._picture(image)
        if image is None and picture.size != self.image_size:
            raise InputError(
                f"this result no longer has its image at full size. Pass the image: result.{method}(image)"
            )
        return picture

    def to_dict(self) -> dict[str, Any]:
        from la_neuron.core.results.record import to_record  # late, as its schema is slow to build

        return to_record(vars(self))

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), ensure_ascii=False)

    @classmethod
    def from_dict(cls, record: object) -> Result:
        from la_neuron.core.results.record import from_record

        return cls(**from_record(record))

    @classmethod
    def from_json(cls, text: str | bytes) -> Result:
        try:
            record = json.loads(text)
        except (ValueError, TypeError, RecursionError) as cause:
            raise InputError(f"this is not a saved result: it is not valid JSON ({cause})") from None
        return cls.from_dict(record)

    def to_supervision(self) -> Any:
        """The boxes as `supervision.Detections`, under the user's own ids. A label of no class gets one after those."""
        supervision = require("supervision", "supervision", "Converting to supervision.Detections")
        if self._points:
            message = f"supervision.Detections holds boxes, so the points ({len(self._points)}) are left out"
            warnings.warn(f"{message}. They are in result.points", LaNeuronWarning, stacklevel=2)
        ids = numbered([*self.classes, *self.labels], self.category_ids, self.spare_categories)
        tracks = [box.track_id for box in self._boxes]
        masks = [box.mask.resized(self.image_size).pixels() for box in self._boxes if box.mask]
        return supervision.Detections(
            xyxy=self.xyxy,
            mask=np.array(masks) if masks and len(masks) == len(self._boxes) else None,
            confidence=None if np.isnan(self.confidence).any() else self.confidence,
            class_id=np.array([ids[label] for label in self.labels], int),
            tracker_id=None if None in tracks or (not tracks and self.timestamp is None) else np.array(tracks, int),
            data={"class_name": np.array(self.labels, str)},
        )

    def __repr__(self) -> str:
        counts = Counter(each.label for each in self.detections)
        found = ", ".join(f"{times} × {label[:40]!r}" for label, times in counts.most_common(8))
        parts = [
            (found + (", ..." if len(counts) > 8 else "")) or "nothing found",
            "{}×{} image".format(*self.image_size),
        ]
        parts += [f"cut off: {self.stop_reason}"] if self.cut_off else []
        parts += [f"{self.unmatched} unmatched"] if self.unmatched else []
        parts += [f"{len(self.unanswered)} unanswered"] if self.unanswered else []
        return f"Result({'; '.join(parts)})"

    def _repr_png_(self) -> bytes | None:
        try:
            drawing = self.draw()
        except LaNeuronError:
            return None
        drawing.thumbnail((NOTEBOOK_SIDE, NOTEBOOK_SIDE))
        drawing.save(buffer := io.BytesIO(), "PNG")
        return buffer.getvalue()


def _shows(file: Path, picture: Picture) -> bool:
    """Whether it is the picture's own file, which a picture that came as pixels cannot say."""
    try:
        return file.is_file() and Picture(file).upright.tobytes() == picture.upright.tobytes()
    except LaNeuronError:
        return False


def numbered(names: Iterable[str], ids: list[int], taken: Iterable[int] = ()) -> dict[str, int]:
    """An id for each distinct name: `ids` for the first of them, and then numbers past all that are in use."""
    further = count(max([-1, *ids, *taken]) + 1)
    return dict(zip(dict.fromkeys(names), chain(ids, further), strict=False))


def _scores(scores: Iterable[float | None]) -> np.ndarray:
    return np.array([math.nan if score is None else score for score in scores], float)
