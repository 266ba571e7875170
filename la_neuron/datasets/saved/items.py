"""One image of a data set, with a verdict for each class that is known in it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, get_args

from la_neuron.core.results.boxes import Detection
from la_neuron.core.results.result import Result
from la_neuron.core.stats import StopReason
from la_neuron.core.storage.locations import part_suffix
from la_neuron.datasets.saved.result_file import Origin

TEXT_CLASS = "text"  # what `detect_text` finds. Its boxes' labels are what they say

ImageId = tuple[str, str]  # the file's hash, and the page or frame
Named = tuple[str | None, Detection]  # with its class, if it has one


def image_id(origin: Origin) -> ImageId:
    """A file that could not be read has only its path."""
    return origin.sha256 or origin.path, part_suffix(origin.place)


class Verdict(NamedTuple):
    """Who says where a class's objects are in an image, and why some may still lack a box."""

    source: str  # a run or a file of corrections, as the user named it
    is_checked: bool = False  # by a person
    is_answered: bool = True
    stop_reason: StopReason = "end"
    in_region: bool = False

    @property
    def rank(self) -> tuple[bool, bool, bool]:
        is_whole = self.is_answered and self.stop_reason == "end" and not self.in_region
        return self.is_checked, is_whole, self.is_answered


def weakest(verdicts: Sequence[Verdict]) -> Verdict:
    """What can be said of them together."""
    return Verdict(
        min(verdicts, key=lambda each: each.rank).source,
        all(each.is_checked for each in verdicts),
        all(each.is_answered for each in verdicts),
        max((each.stop_reason for each in verdicts), key=get_args(StopReason).index),
        any(each.in_region for each in verdicts),
    )


@dataclass(frozen=True, eq=False)
class Verdicts:
    """Images that were answered alike share one, so that an image costs no more in a set of many classes."""

    classes: list[str]  # all of the data set's
    by_class: Mapping[str, Verdict] = field(default_factory=dict)

    @cached_property
    def counts(self) -> Counter[Verdict]:
        return Counter(self.by_class.values())

    @cached_property
    def overall(self) -> Verdict:
        return weakest(list(self.counts) or [Verdict("")])

    @cached_property
    def unknown(self) -> list[str]:
        return [name for name in self.classes if name not in self.by_class or not self.by_class[name].is_answered]

    @cached_property
    def places(self) -> dict[str | None, int]:
        return {name: place for place, name in enumerate(self.classes)}

    def is_checked(self, name: str | None) -> bool:
        return name is not None and name in self.by_class and self.by_class[name].is_checked


class Answer(NamedTuple):
    """All that one source says of one image."""

    size: tuple[int, int]
    verdicts: Verdicts
    found: Sequence[Named]

    def scaled_to(self, size: tuple[int, int]) -> Sequence[Named]:
        """Two runs may have drawn a page at different sizes."""
        if size == self.size:
            return self.found
        scales = [new / old for new, old in zip(size * 2, self.size * 2, strict=True)]

        def scaled(each: Detection) -> Detection:
            coordinates = tuple(at * by for at, by in zip(each.coordinates, scales, strict=False))
            return replace(each, coordinates=coordinates, mask=each.mask and each.mask.resized(size))

        return [(name, scaled(each)) for name, each in self.found]


@dataclass(frozen=True)
class Item:
    """An image, page or frame. If it failed, `origin.error` says why, and nothing is known of it."""

    origin: Origin
    verdicts: Verdicts
    size: tuple[int, int] = (1, 1)
    found: Sequence[Named] = ()
    file: str | None = None  # where its bytes are now, if they were found
    left_out: Counter[str] = field(default_factory=Counter)  # boxes, by reason

    @property
    def failed(self) -> bool:
        return self.origin.error is not None

    @property
    def checked(self) -> int:
        """How many of its classes a person has checked."""
        return sum(count for verdict, count in self.verdicts.counts.items() if verdict.is_checked)

    @cached_property
    def result(self) -> Result:
        """A class with no verdict is unanswered."""
        verdicts = self.verdicts
        return Result(
            tuple(replace(each, class_id=verdicts.places.get(name)) for name, each in self.found),
            self.size,
            stop_reason=verdicts.overall.stop_reason,
            classes=verdicts.classes,
            unanswered=verdicts.unknown,
        )

    def keeping(self, found: Sequence[Named], reason: str) -> "Item":
        """With only these of its boxes, and the reason for that."""
        if len(found) == len(self.found):
            return self
        return replace(self, found=found, left_out=self.left_out + Counter({reason: len(self.found) - len(found)}))
