"""What went into an export or a score, and what was left out."""

import warnings
from collections import Counter
from dataclasses import dataclass, field

from la_neuron.core.errors import LaNeuronWarning
from la_neuron.core.validation import counted
from la_neuron.datasets.saved.items import Item

FAILED = "files or pages that failed"
UNMATCHED = "unmatched boxes, whose label is none of the classes"
REPLACED = "boxes that a later run or a person replaced"


@dataclass
class Account:
    images: int = 0
    images_by_source: Counter[str] = field(default_factory=Counter)  # an image may have a source for each class
    boxes_by_source: Counter[str] = field(default_factory=Counter)
    left_out: Counter[str] = field(default_factory=Counter)  # by reason
    advice: dict[str, str] = field(default_factory=dict)  # by reason
    notes: list[str] = field(default_factory=list)
    guessed: int = 0  # boxes that went in, whose class is a guess

    def add(self, item: Item) -> None:
        sources, by_class = list(dict.fromkeys(each.source for each in item.verdicts.counts)), item.verdicts.by_class
        self.images += 1
        self.images_by_source.update(sources)
        if sources:  # a box of no class has no verdict of its own
            self.boxes_by_source.update(
                by_class[name].source if name and name in by_class else sources[-1] for name, _ in item.found
            )
        self.guessed += sum(each.guessed for _, each in item.found)
        self.left_out += item.left_out

    def leave_out(self, reason: str, advice: str = "", count: int = 1) -> None:
        self.left_out[reason] += count
        if advice and count:
            self.advice.setdefault(reason, advice)

    def went_in(self) -> list[str]:
        lines = [
            f"From {source}: {counted(count, 'image')}, {counted(self.boxes_by_source[source], 'box', 'boxes')}"
            for source, count in self.images_by_source.items()
        ]
        return lines + [f"{REPLACED.capitalize()}: {self.left_out[REPLACED]:,}"] * bool(self.left_out[REPLACED])

    def warnings(self) -> list[str]:
        lines = [
            f"left out {reason}: {count:,}" + (f" ({self.advice[reason]})" if reason in self.advice else "")
            for reason, count in (+self.left_out).items()
            if reason != REPLACED
        ]
        return lines + list(dict.fromkeys(self.notes))

    def warn(self) -> None:
        for each in self.warnings():
            warnings.warn(each, LaNeuronWarning, stacklevel=3)
