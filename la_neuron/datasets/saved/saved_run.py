"""Saved results read as a whole: one line for each image, page or frame, and the ids of all its classes."""

import hashlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from la_neuron.core.errors import InputError
from la_neuron.core.results.boxes import Detection, without_repeats
from la_neuron.core.results.result import Result, numbered
from la_neuron.core.storage.locations import common_folder, is_gone
from la_neuron.core.storage.s3 import is_remote
from la_neuron.datasets.saved.result_file import Line, Origin, part_number
from la_neuron.datasets.saved.result_folder import Results, SavedLines, fetched, parts_of, result_locations

SOURCES = "sources.jsonl"  # in a folder export: the map from its files back to these images
TEXT_CLASS = "text"  # what `detect_text` finds; its labels are what the text says


class SavedRun:
    """Reads the lines again for each pass, so that it holds no results."""

    def __init__(self, saved: SavedLines, name: str) -> None:
        self.name = name
        self.asked: dict[str, None] = {}  # the classes, in order
        self.named_by_model: set[str] = set()  # the labels of tasks that have no classes
        self.unmatched: set[str] = set()  # the labels that are none of the classes
        self.given_ids: dict[str, int] = {}
        self.spare_categories: dict[int, str] = {}
        self.is_ascii = True
        self.reads_text = False
        self.has_regions = False  # whether any image was searched only in part
        self.boxes = self.points = 0
        self.has_images = False  # whether any is where its line says
        self._saved = saved
        self._last_of_image: dict[int, int] = {}  # line numbers, by `image_key`
        self._repeated: set[int] = set()  # the numbers of lines that a later one replaces
        self._survey()

    def _survey(self) -> None:
        last_of_query: dict[int, int] = {}
        ends: list[str] = []  # the first and the last path
        for number, where, line in self._saved.lines(warn=True):
            origin, result = line.origin, line.result if line.result is not None else Result((), (1, 1))
            key = hash((image_key(origin), origin.run and origin.run.query))
            self._repeated |= {last_of_query[key]} if key in last_of_query else set()
            last_of_query[key] = self._last_of_image[image_key(origin)] = number
            ends = [min([*ends, origin.path]), max([*ends, origin.path])]
            self.has_images = self.has_images or is_remote(origin.path) or not is_gone(origin.path)
            self.has_regions |= bool(origin.run and "region" in origin.run.settings)
            self._add_classes(origin, result, where)
            points = sum(each.is_point for each in result)
            self.boxes, self.points = self.boxes + len(result) - points, self.points + points
            texts = [origin.image, origin.error or "", *result.unanswered, *(each.label for each in result)]
            self.is_ascii &= all(map(str.isascii, texts))
        if not ends:
            raise InputError(f"{self.name} holds no results. Give a file that `la-neuron detect --out` wrote")
        self.root = common_folder(*ends)
        for placeholder in set(self.spare_categories.values()) - self.given_ids.keys():
            self.asked.pop(placeholder, None)  # version 0.1 asked for these too

    def _add_classes(self, origin: Origin, result: Result, where: str) -> None:
        self.reads_text |= reads_text(origin)
        self.asked |= dict.fromkeys(result.classes)
        own_words = {class_name(origin, each) for each in result if each.class_id is None} - {""}
        (self.unmatched if result.classes else self.named_by_model).update(own_words)
        if given := dict(zip(result.classes, result.category_ids, strict=False)):
            if self.given_ids not in ({}, given):
                raise InputError(
                    f"{where} gives its classes other ids than earlier lines do. Export or score each run separately"
                )
            self.given_ids, self.spare_categories = given, result.spare_categories

    def class_ids(self, *further: str) -> dict[str, int]:
        names = [*self.given_ids, *self.asked, *sorted(self.named_by_model), *further]
        return numbered(names, list(self.given_ids.values()), self.spare_categories)

    def name_of(self, origin: Origin) -> str:
        return origin.path.removeprefix(self.root)

    def origins(self) -> Iterator[Origin]:
        """Of every line, repeated or not."""
        return (line.origin for _, _, line in self._saved.lines())

    def lines(self, left_out: Counter[str] | None = None) -> Iterator[Line]:
        """A file that was joined from several runs may answer several queries about an image. They become one line."""
        left_out = Counter() if left_out is None else left_out
        waiting: dict[int, Result] = {}
        for number, _, line in self._saved.lines():
            key = image_key(line.origin)
            if number in self._repeated or self._has_copy_with_a_line(line.origin):
                left_out["lines that another line repeats"] += 1
            elif line.result is None:
                yield line
            else:
                waiting[key] = _joined(waiting[key], line.result) if key in waiting else line.result
                if number == self._last_of_image[key]:
                    result = waiting.pop(key)
                    once = tuple(without_repeats(result))
                    left_out["boxes given twice"] += len(result) - len(once)
                    yield Line(line.origin, result if len(once) == len(result) else replace(result, detections=once))

    def _has_copy_with_a_line(self, origin: Origin) -> bool:
        """Its file is gone, and looking for it from the current folder would find another line's."""
        here = str(Path.cwd() / origin.image)
        return here != origin.path and image_key(origin, here) in self._last_of_image and is_gone(origin.path)


@contextmanager
def opened_run(results: Results, name: str | None = None) -> Iterator[SavedRun]:
    locations = result_locations(results)
    others = f" (and {len(locations) - 1:,} more)" if len(locations) > 1 else ""
    with fetched(parts_of(locations)) as saved:
        yield SavedRun(saved, name or locations[0] + others)


def image_key(origin: Origin, path: str | None = None) -> int:
    """The same for the lines of one image, page or frame, within one process."""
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


def reads_text(origin: Origin) -> bool:
    return origin.run is not None and origin.run.task == "detect_text"


def class_name(origin: Origin, detection: Detection) -> str:
    return TEXT_CLASS if reads_text(origin) else detection.label


def flat_stem(name: str, part: str = "", sha256: str | None = None) -> str:
    """What an export calls an image: a readable start, and a hash that tells a/1.jpg from b/1.jpg and from 1.png.

    With `sha256`, it also tells the file from another data set's of that name.
    """
    stem = "".join(letter if letter.isalnum() or letter == "-" else "_" for letter in Path(name).stem)[:40]
    digest = hashlib.sha256((name + (sha256 or "")).encode(errors="backslashreplace")).hexdigest()[:12]
    return f"{stem}-{digest}{part.replace('.', '-')}"
