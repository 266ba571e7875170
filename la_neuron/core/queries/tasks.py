"""The table of tasks, and the parsing of a caller's query and settings."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

from la_neuron.core.errors import PromptError, SettingsError
from la_neuron.core.images.picture import Picture, as_picture
from la_neuron.core.queries.class_files import read_class_file
from la_neuron.core.queries.labels import Category, read_labels
from la_neuron.core.queries.wording import IMAGE_PLACE, LABEL_SEPARATOR, Wording, own_wording, written
from la_neuron.core.settings import Settings
from la_neuron.core.validation import suggestion, validated


@dataclass(frozen=True)
class Task:
    query: Literal["labels", "phrase", "prompt", "examples"] | None  # what it takes, by its key in a request
    opening: str = ""  # of its prompt, in the wording that the model was trained on, grammar included
    reads_text: bool = False  # windows misread text badly, so it starts from slow mode
    single_answer: bool = False
    refinable: bool = False
    points: bool = False  # a box in its answer is a slip
    on_screen: bool = False  # no element fills a screen, so such a box means "none"
    looks_closer: bool = False  # by itself, if the image was scaled down. It decodes greedily, as a click is no draw


_EVERY_MATCH = "Locate all the instances that match the following description: "

# The first task that takes a kind of query is the one that such a query means alone.
TASKS = {
    "detect": Task("labels", "Locate all the instances that matches the following description: "),
    "ground_multi": Task("phrase", _EVERY_MATCH),
    "ground_single": Task(
        "phrase", "Locate a single instance that matches the following description: ", single_answer=True
    ),
    "ground_text": Task("phrase", "Please locate the text referred as ", reads_text=True),
    "ground_gui": Task(
        "phrase",
        "Locate the region that matches the following description: ",
        single_answer=True,
        refinable=True,
        on_screen=True,
    ),
    "find_element": Task("phrase", _EVERY_MATCH, on_screen=True, looks_closer=True),
    "point": Task("phrase", "Point to: ", refinable=True, points=True),
    "detect_text": Task(None, "Detect all the text in box format", reads_text=True),
    "visual_prompt": Task("examples", "Detect all the objects in the image that belong to the category set: "),
    "predict": Task("prompt"),
}


class Label(NamedTuple):
    """One of a class's phrases, which is what a prompt lists."""

    phrase: str
    class_id: int  # an index into `TaskSpec.classes`


@dataclass(frozen=True)
class TaskSpec:
    """A task and its parsed query. `submit` takes one in place of a query, which saves parsing it for each image."""

    task: str
    categories: tuple[Category, ...] = ()  # empty where the model chooses the labels
    fixed_wording: Wording | None = None

    @cached_property
    def classes(self) -> list[Category]:
        """Those that are asked for."""
        return [each for each in self.categories if each.phrases]

    @cached_property
    def labels(self) -> list[Label]:
        return [Label(phrase, index) for index, each in enumerate(self.classes) for phrase in each.phrases]

    def wording(self, labels: list[int]) -> Wording:
        """The prompt's text, for these of the labels."""
        if self.fixed_wording is not None:
            return self.fixed_wording
        phrases = [part for index in labels for part in (LABEL_SEPARATOR, self.labels[index].phrase)]
        return [TASKS[self.task].opening, *phrases[1:], "."]

    @cached_property
    def phrases(self) -> dict[str, str | list[str]]:
        """The classes without their ids. Result files keep a hash of this, so its form must not change."""
        asked = {each.name: list(each.phrases) for each in self.classes}
        listed = {each.name: asked.get(each.name, [each.name]) for each in self.categories}
        return {name: phrases[0] if len(phrases) == 1 else phrases for name, phrases in listed.items()}

    @property
    def labels_as_json(self) -> object:
        """What reads back as the same classes."""
        return [{"id": each.id, "name": each.name, "phrases": list(each.phrases)} for each in self.categories]

    @property
    def examples(self) -> list[Picture]:
        return [part for part in self.fixed_wording or [] if isinstance(part, Picture)]


def repeated_labels(wording: Wording) -> list[str]:
    """What an answer will most likely repeat. It is read from the words, so that a prompt written out has them too."""
    text = written([part for part in wording if part != IMAGE_PLACE]).lstrip()
    for task in TASKS.values():
        if task.query in ("labels", "phrase") and text.startswith(task.opening):
            return text.removeprefix(task.opening).removesuffix(".").split(LABEL_SEPARATOR.spelling)
    return []


def task_named(task: str) -> Task:
    if not isinstance(task, str) or task not in TASKS:
        raise PromptError(f"unknown task {task!r:.60}: {suggestion(str(task), list(TASKS))}")
    return TASKS[task]


def implied_task(query_key: str, output_type: str | None = None) -> str:
    if output_type and query_key == "phrase":
        return "ground_gui"
    return next(name for name, task in TASKS.items() if task.query == query_key)


def with_output_type(task: str, output_type: str | None) -> str:
    """The task that runs. A point on a screen's element is asked for as any other point is."""
    if output_type is None:
        return task
    if output_type not in ("box", "point"):
        raise SettingsError(f"output_type should be 'box' or 'point', not {output_type!r:.40}")
    if task != "ground_gui":
        raise SettingsError(f"output_type is for ground_gui, not for {task!s:.40}")
    return "ground_gui" if output_type == "box" else "point"


def parse_query(task: str, query: Any) -> TaskSpec:
    if isinstance(query, TaskSpec):
        return query
    kind = task_named(task).query
    if kind == "labels":
        return TaskSpec(task, read_class_file(Path(query)) if isinstance(query, os.PathLike) else read_labels(query))
    if kind is None:
        if query is not None:
            raise PromptError(f"{task} reads all text, and takes no labels or phrase. To find some, use ground_text")
        return TaskSpec(task)
    if kind == "examples":
        return TaskSpec(task, fixed_wording=[TASKS[task].opening, *_examples(query), "."])
    if not isinstance(query, str) or not query.strip():
        needed = "a prompt" if kind == "prompt" else "a phrase that names what to find"
        raise PromptError(f"{task} needs {needed}, as text, not {query!r:.60}")
    if kind == "prompt":
        return TaskSpec(task, fixed_wording=own_wording(query))
    return TaskSpec(task, (Category(query.strip(), (query.strip(),)),))


def parse_settings(task: str, given: Mapping[str, object]) -> Settings:
    defaults: dict[str, object] = {"generation_mode": "slow"} if task_named(task).reads_text else {}
    defaults |= {"temperature": 0} if TASKS[task].looks_closer else {}
    settings = validated(Settings, {**defaults, **given}, SettingsError, "settings")
    if settings.refine and not TASKS[task].refinable:
        refinable = " and ".join(name for name, each in TASKS.items() if each.refinable)
        way_out = "It looks closer by itself" if TASKS[task].looks_closer else "For small objects, use tile"
        raise SettingsError(f"refine is for {refinable}, not {task}. {way_out}")
    if settings.refine and settings.tile:
        raise SettingsError("refine and tile cannot be used together. Choose one")
    return settings


def _examples(query: Any) -> list[Picture]:
    examples = query if isinstance(query, list | tuple) else [] if query is None else [query]
    if not examples:
        raise PromptError("a visual prompt needs an example: an image, or a box on the image")
    return [as_picture(example) for example in examples]


def example_from_box(picture: Picture, box: Iterable[float], whole_side: int | None = None) -> Picture:
    """The part of the picture inside a box (x1, y1, x2, y2): in pixels, or in units of which a side has that many."""
    width, height = picture.size
    scales = [side / (whole_side or side) for side in (width, height, width, height)]
    try:
        x1, y1, x2, y2 = (round(float(value) * scale) for value, scale in zip(box, scales, strict=True))
    except (TypeError, ValueError, OverflowError):
        raise PromptError(f"an example's box should be four numbers, x1, y1, x2, y2, not {box!r:.60}") from None
    region = (max(0, x1), max(0, y1), min(width, x2), min(height, y2))
    if region[0] >= region[2] or region[1] >= region[3]:
        raise PromptError(f"the example's box {[x1, y1, x2, y2]} holds no pixel of the {width}×{height} image")
    return picture.crop(region)


def label_groups(count: int, labels_per_prompt: int) -> list[list[int]]:
    """As few groups as the limit allows, and of even size. With no labels there is one, empty."""
    groups = max(1, -(-count // labels_per_prompt))
    return [list(range(count * index // groups, count * (index + 1) // groups)) for index in range(groups)]
