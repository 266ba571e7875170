"""What every writer takes: an export's options, its classes, and its images with or without the faulty ones."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import BeforeValidator, Field, WithJsonSchema, model_validator

from la_neuron.core.errors import ImageError, InputError
from la_neuron.core.results.boxes import UNMATCHED_LABEL, Detection
from la_neuron.core.results.masks import DEFAULT_SAM
from la_neuron.core.settings import FilterSettings
from la_neuron.core.storage.publishing import Draft
from la_neuron.core.validation import listed
from la_neuron.datasets.saved.account import FAILED, UNMATCHED, Account
from la_neuron.datasets.saved.dataset import MISSING, Dataset
from la_neuron.datasets.saved.images import Source, not_kept, where_to_look, with_sources
from la_neuron.datasets.saved.items import Item

DESCRIPTION = "Model-labelled with la-neuron"
Picked = Annotated[int, Field(ge=1)] | None
PointRule = Callable[[Item, str | None, Detection], bool]  # whether an image's point of a class becomes a box


def _as_list(files: object) -> object:
    return [files] if isinstance(files, str | Path) else files or []


class ExportOptions(FilterSettings):
    images: str | Path | None = Field(default=None, description="the images' folder, if they have moved since the run")
    classes: Annotated[Any, WithJsonSchema({"type": "string"})] = Field(
        default=None, description="the classes to export, in order, or a file of them; new=old renames or merges"
    )
    val_share: float = Field(
        default=0.2,
        ge=0,
        lt=1,
        description="the fraction of images kept for validation; for coco and locateanything, none unless given",
    )
    fps: float = Field(default=1.0, ge=0.01, le=240, description="for video: how many still images to show each second")
    partial: bool = Field(default=False, description="export a run that is not finished")
    keep_cut_off: bool = Field(default=False, description="also export images whose answer was cut off")
    keep_unanswered: bool = Field(default=False, description="also export images in which a class is unknown")
    keep_whole_image: bool = Field(default=False, description="also export images with a box over nearly all of them")
    keep_unmatched: bool = Field(
        default=False, description="also export boxes whose label matches no class, as new classes"
    )
    keep_missing: bool = Field(default=False, description="for a COCO file or a table: do not look for the images")
    track: bool = Field(default=False, description="give each object an id across a video's frames, and count them")
    lost_seconds: float | None = Field(
        default=None,
        ge=0,
        description="with --track: how long an object may hide and keep its id (default: 1, or three frames if longer)",
    )
    masks: bool = Field(default=False, description="give each object a mask, by SAM 2; yolo-seg and yolo-obb imply it")
    tighten: bool = Field(default=False, description="replace each of the model's boxes with the bounds of its mask")
    mask_model: str | Path = Field(default=DEFAULT_SAM, description="the SAM 2 that makes masks: a hub id or a folder")
    thresholds: str | Path | dict[str, Any] | None = Field(
        default=None, description="the lowest confidence for each class: a file from `eval`, or cat=0.9,dog=0.8"
    )
    doubtful: Picked = Field(default=None, description="export only the N images that most need a review")
    sample: Picked = Field(default=None, description="export only N images picked at random, to make the truth from")
    corrections: Annotated[list[str | Path], BeforeValidator(_as_list)] = Field(
        default=[], description="a labelling tool's export, whose boxes replace the model's; may be repeated"
    )
    only_corrected: bool = Field(default=False, description="export only the images that are in the corrections")
    image_url: str | None = Field(
        default=None, description="for label-studio: the URL at which it finds the images' folder"
    )

    @property
    def picks_images(self) -> bool:
        return bool(self.only_corrected or self.doubtful or self.sample)

    @property
    def uses_sam(self) -> bool:
        return self.masks or self.tighten

    @model_validator(mode="after")
    def _can_be_met(self) -> "ExportOptions":
        if self.only_corrected and not self.corrections:
            raise ValueError("--only-corrected needs --corrections")
        if self.lost_seconds is not None and not self.track:
            raise ValueError("--lost-seconds needs --track")
        if sum(map(bool, (self.only_corrected, self.doubtful, self.sample))) > 1:
            raise ValueError("--doubtful, --sample and --only-corrected each pick other images, so give only one")
        if self.keep_whole_image and self.drop_whole_image:
            raise ValueError("give --keep-whole-image or --drop-whole-image, not both")
        return self


class Classes(NamedTuple):
    ids: dict[str, int]  # with those that only unmatched boxes have
    tasks: dict[str, str]  # the task that asked for each
    spare: dict[int, str]  # placeholders and repeated names, which keep their ids
    are_own: bool  # whether the user gave the ids
    remembered: dict[str, int]  # with those of earlier exports, whose ids no other class takes

    def id_of(self, name: str | None) -> int:
        """Of a box that `for_training` has let through."""
        assert name is not None
        return self.ids[name]

    @property
    def names(self) -> dict[int, str]:
        return {id_: name for name, id_ in sorted(self.ids.items(), key=lambda each: each[1])}


class Selection(ABC):
    """A writer takes `items`, `results` or `for_training`, and adds each image that it writes to `account`."""

    def __init__(
        self, dataset: Dataset, options: ExportOptions, classes: Classes, for_review: bool, draft: Draft, out: str
    ) -> None:
        """What is for review keeps the faulty answers that a training set leaves out. `out` is where `draft` goes."""
        self.dataset, self.options, self.classes, self.for_review = dataset, options, classes, for_review
        self.draft, self.out = draft, out
        self.account = Account(advice={UNMATCHED: "--keep-unmatched lets them in"}, notes=dataset.notes)
        self.is_pointing = dataset.points > dataset.boxes

    @abstractmethod
    def _chosen_items(self, account: Account) -> Iterator[Item]:
        """Corrected, filtered and picked as the options say."""

    @abstractmethod
    def _with_masks(self, items: Iterator[Item], becomes_box: PointRule) -> Iterator[Item]:
        """And with tightened boxes, if the options ask for either. It comes last, as it is slow."""

    def _is_tightened(self, item: Item, name: str | None, point: Detection) -> bool:
        """In a format that can hold a point, so a person's stays one."""
        return self.options.tighten and not point.checked and self._is_pointed_at(item, name)

    def _is_pointed_at(self, item: Item, name: str | None) -> bool:
        """Otherwise a point is a broken box, and may not be on the object."""
        return self.is_pointing or self.classes.tasks.get(name or "") == "point" or item.verdicts.is_checked(name)

    def items(self, account: Account) -> Iterator[Item]:
        """What is left out is counted in `account`."""
        return self._with_masks(self._chosen_items(account), self._is_tightened)

    def val_share(self, usual: float = 0) -> float:
        """Unless it is given, it is that of the earlier export."""
        is_given = "val_share" in self.options.model_fields_set
        share: float = self.options.val_share if is_given else self.draft.memory.get("val_share", usual)
        if share != self.draft.memory.get("val_share"):
            self.draft.memory |= {"val_share": share, "splits": {}}
        return share

    def reads_text(self, name: str | None) -> bool:
        return self.classes.tasks.get(name or "") == "detect_text"

    def results(self, account: Account) -> Iterator[Item]:
        return self._with_masks(self._present(account), self._is_tightened)

    def _present(self, account: Account) -> Iterator[Item]:
        for item in self._chosen_items(account):
            if item.failed:
                account.leave_out(FAILED, f"the first: {item.origin.error}")
            elif item.file is None and self.dataset.has_images:
                account.leave_out(
                    MISSING, f"the first: cannot find {item.origin.image}. {where_to_look(self.dataset.images)}"
                )
            else:
                yield item

    def for_training(self, account: Account, with_points: bool = False) -> Iterator[Item]:
        """Only images in which every class is known. Each of their boxes has a class in `classes.ids`."""
        items = self.candidates(account, with_points)
        if with_points or not self.options.uses_sam:
            return self._with_masks(items, lambda *_: False)
        items = self._with_masks(items, lambda item, name, _: self._is_pointed_at(item, name))
        return self._trainable(items, account, lambda _: False)  # SAM may give a point no box

    def candidates(self, account: Account, with_points: bool = False) -> Iterator[Item]:
        """Those of `for_training` before SAM has seen them, which is enough to plan a split."""
        keeps_points = self._may_become_boxes if self.options.uses_sam and not with_points else lambda _: with_points
        return self._trainable(self._present(account), account, keeps_points)

    def _may_become_boxes(self, item: Item) -> bool:
        return self.for_review or all(
            self._is_pointed_at(item, name) for name, each in item.found if name and each.is_point
        )

    def _trainable(
        self, items: Iterator[Item], account: Account, keeps_points: Callable[[Item], bool]
    ) -> Iterator[Item]:
        for item in items:
            if fault := None if self.for_review else self._fault(item, keeps_points(item)):
                account.leave_out(*fault)
            else:
                yield self._with_training_boxes(item, keeps_points(item))

    def _fault(self, item: Item, with_points: bool) -> tuple[str, str] | None:
        keep, result = self.options, item.result
        if item.origin.live_source:
            return MISSING, not_kept(item.origin)
        if result.cut_off and not keep.keep_cut_off:
            return "images whose answer was cut off", "--keep-cut-off lets them in"
        if result.unanswered and not keep.keep_unanswered:
            ways_in = "--classes drops a class, --keep-unanswered lets them in"
            unknown = f"in {item.origin.title}, {listed(result.unanswered)} is unknown"
            return "images with unanswered labels", f"{unknown}. {ways_in}"
        if item.verdicts.overall.in_region and not keep.keep_unanswered:
            return "images of which only a region was searched", "--keep-unanswered lets them in"
        has_whole_box = any(each.whole_image for name, each in item.found if name or keep.keep_unmatched)
        if has_whole_box and not keep.keep_whole_image:
            return "images with a box over nearly all of them", "--keep-whole-image or --drop-whole-image lets them in"
        if not with_points and any(each.is_point for name, each in item.found if name):
            return "images with points in place of boxes", ""
        return None

    def _with_training_boxes(self, item: Item, with_points: bool) -> Item:
        found, left_out, ids = [], item.left_out.copy(), self.classes.ids
        for name, each in item.found:
            name = name or (each.label if self.options.keep_unmatched else UNMATCHED_LABEL)
            place = tuple(min(max(at, 0), side) for at, side in zip(each.coordinates, item.size * 2, strict=False))
            if name not in ids:
                reasons = {"": "boxes with no label", UNMATCHED_LABEL: f"corrections still labelled {UNMATCHED_LABEL}"}
                left_out[reasons.get(each.label, UNMATCHED)] += 1
            elif not with_points if each.is_point else place[0] >= place[2] or place[1] >= place[3]:
                left_out["points, and boxes with no area"] += 1
            else:
                found.append((name, replace(each, coordinates=place)))
        return replace(item, found=found, left_out=left_out)

    def with_sources(self, items: Iterable[Item]) -> Iterator[Source[Item]]:
        return with_sources(items, self.dataset.images, self._count_missing)

    def _count_missing(self, error: ImageError) -> None:
        self.account.leave_out(MISSING, f"the first: {error}")

    def refuse_empty(self) -> None:
        if not self.account.images:
            raise InputError(f"{self.dataset.name} has no image to export: {'; '.join(self.account.warnings())}")
