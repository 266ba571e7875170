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
UNANSWERED, IN_REGION = "unanswered", "region"

ImageId = tuple[str, str]  # the file's hash, and the page or frame
Named = tuple[str | None, Detection]  # with its class, if it has one


def image_id(origin: Origin) -> ImageId:
    """A file that could not be read has only its path."""
    return origin.sha256 or origin.path, part_suffix(origin.place)


class Verdict(NamedTuple):
    """Who says where a class's objects are in an image."""

    source: str  # a run or a file of corrections, as the user named it
    is_checked: bool = False  # by a person
    fault: str | None = None  # why objects may lack a box: `UNANSWERED`, `IN_REGION`, or what cut the answer off

    @property
    def rank(self) -> tuple[bool, bool, bool]:
        return self.is_checked, self.fault is None, self.fault != UNANSWERED


class Answer(NamedTuple):
    """All that one source says of one image."""

    size: tuple[int, int]
    verdicts: Mapping[str, Verdict]
    found: Sequence[Named]

    def scaled_to(self, size: tuple[int, int]) -> Sequence[Named]:
        """Two runs may have drawn a page at different sizes."""
        if size == self.size:
            return self.found
        scales = [new / old for new, old in zip(size * 2, self.size * 2, strict=True)]
        return [
            (name, replace(each, coordinates=tuple(at * by for at, by in zip(each.coordinates, scales, strict=False))))
            for name, each in self.found
        ]


@dataclass(frozen=True)
class Item:
    """An image, page or frame. If it failed, `origin.error` says why, and nothing is known of it."""

    origin: Origin
    classes: Sequence[str]  # all of the data set's
    size: tuple[int, int] = (1, 1)
    verdicts: Mapping[str, Verdict] = field(default_factory=dict)
    found: Sequence[Named] = ()
    file: str | None = None  # where its bytes are now, if they were found
    left_out: Counter[str] = field(default_factory=Counter)  # boxes, by reason

    @property
    def failed(self) -> bool:
        return self.origin.error is not None

    @property
    def checked(self) -> int:
        """How many of its classes a person has checked."""
        return sum(verdict.is_checked for verdict in self.verdicts.values())

    @cached_property
    def faults(self) -> set[str]:
        return {verdict.fault for verdict in self.verdicts.values() if verdict.fault}

    @cached_property
    def result(self) -> Result:
        """A class with no verdict is unanswered."""
        places, verdicts = {name: place for place, name in enumerate(self.classes)}, self.verdicts
        return Result(
            tuple(replace(each, class_id=None if name is None else places[name]) for name, each in self.found),
            self.size,
            stop_reason=next((each for each in reversed(get_args(StopReason)) if each in self.faults), "end"),
            classes=list(self.classes),
            unanswered=[name for name in self.classes if name not in verdicts or verdicts[name].fault == UNANSWERED],
        )

    def keeping(self, found: Sequence[Named], reason: str) -> "Item":
        """With fewer boxes, and the reason for that."""
        return replace(self, found=found, left_out=self.left_out + Counter({reason: len(self.found) - len(found)}))
