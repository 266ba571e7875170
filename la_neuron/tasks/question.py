"""The tasks, in the wording that the model was trained on, grammar included."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from la_neuron.errors import PromptError
from la_neuron.inputs.labels import Label, read_labels
from la_neuron.inputs.picture import Picture, as_picture
from la_neuron.inputs.prompts import LABEL_SEPARATOR, Wording, raw_wording
from la_neuron.validation import suggestion

OPENINGS = {
    "detect": "Locate all the instances that matches the following description: ",
    "ground_multi": "Locate all the instances that match the following description: ",
    "ground_single": "Locate a single instance that matches the following description: ",
    "ground_text": "Please locate the text referred as ",
    "ground_gui": "Locate the region that matches the following description: ",
    "point": "Point to: ",
    "detect_text": "Detect all the text in box format",
    "visual_prompt": "Detect all the objects in the image that belong to the category set: ",
}
TASKS = [*OPENINGS, "predict"]


@dataclass(frozen=True)
class Question:
    task: str
    labels: tuple[Label, ...] = ()  # empty where the model chooses the labels
    fixed_wording: Wording | None = None

    def wording(self, classes: list[int]) -> Wording:
        """The prompt's text, for these of the labels."""
        if self.fixed_wording is not None:
            return self.fixed_wording
        phrases = [part for index in classes for part in (LABEL_SEPARATOR, self.labels[index].phrase)]
        return [OPENINGS[self.task], *phrases[1:], "."]


def read_question(task: str, query: Any) -> Question:
    """`query` is labels for `detect`, a whole prompt for `predict`, example images for `visual_prompt`, nothing for
    `detect_text`, and otherwise a phrase."""
    if isinstance(query, Question):
        return query
    if task not in TASKS:
        raise PromptError(f"unknown task {task!r:.60}: {suggestion(str(task), TASKS)}")
    if task == "detect":
        return Question(task, tuple(read_labels(query)))
    if task == "detect_text":
        if query is not None:
            raise PromptError(
                "detect_text reads all text, and takes no labels or phrase. To find some, use ground_text"
            )
        return Question(task)
    if task == "visual_prompt":
        return Question(task, fixed_wording=[OPENINGS[task], *_examples(query), "."])
    if not isinstance(query, str) or not query.strip():
        needed = "a prompt" if task == "predict" else "a phrase that names what to find"
        raise PromptError(f"{task} needs {needed}, as text, not {query!r:.60}")
    if task == "predict":
        return Question(task, fixed_wording=raw_wording(query))
    return Question(task, (Label(query.strip(), query.strip()),))


def _examples(query: Any) -> list[Picture]:
    examples = query if isinstance(query, list | tuple) else [] if query is None else [query]
    if not examples:
        raise PromptError("a visual prompt needs an example: an image, or a box on the image")
    return [as_picture(example) for example in examples]


def example_from_box(picture: Picture, box: Sequence[float], whole_side: int | None = None) -> Picture:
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
