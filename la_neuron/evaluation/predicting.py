"""Asks a model about labelled images as the official evaluation does, and words its answers as the official output."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from typing import Any

from PIL import Image

from la_neuron.datasets.storage import local_copy
from la_neuron.datasets.working import FAULTS_OF_THE_RUN, PICTURES_PER_SLOT
from la_neuron.detector import NeuronDetector
from la_neuron.errors import ImageError, InputError, LaNeuronError, PromptError
from la_neuron.evaluation.cases import Case
from la_neuron.inputs.images import open_file, refuse_oversized
from la_neuron.inputs.picture import Picture
from la_neuron.inputs.prompts import Special
from la_neuron.results.result import Result
from la_neuron.tasks.question import Question, read_question

EVALUATED_TASKS = ("detect", "ground_single", "ground_multi", "ground_text", "ground_gui", "point", "detect_text")
TEXT_SETS = ("TotalText", "SROIE", "IC15", "HierText")
SINGLE_ANSWER_SETS = ("RefCOCOg_test", "RefCOCOg_val")


@dataclass(frozen=True)
class Trial:
    case: Case
    path: str
    task: str
    questions: list[Question]


def plan_trial(case: Case, path: str, task: str | None) -> Trial:
    task = task or _official_task(case)
    categories = list(dict.fromkeys(filter(None, case.categories or [])))
    if task != "detect_text" and not categories:
        raise PromptError(f"the line for {case.image_path} has no categories. Name what to find")
    queries: list[Any] = [None] if task == "detect_text" else [categories] if task == "detect" else categories
    return Trial(case, path, task, [read_question(task, query) for query in queries])


def _official_task(case: Case) -> str:
    if case.is_pointing:
        return "point"
    if case.dataset_name in TEXT_SETS:
        return "detect_text"
    return "ground_single" if case.dataset_name in SINGLE_ANSWER_SETS else "detect"


def predict(
    detector: NeuronDetector, trials: Sequence[Trial], short_side: int | None, settings: Mapping[str, Any]
) -> Iterator[dict[str, Any] | LaNeuronError]:
    """In order, each trial's output line, or why it has none. The trials share one task."""
    sizes: dict[int, tuple[int, int] | InputError] = {}

    def requests() -> Iterator[Any]:
        for index, trial in enumerate(trials):
            try:
                picture, sizes[index] = _picture(trial.path, short_side)
            except ImageError as error:
                picture, sizes[index] = None, error
            yield from ((picture, question) for question in trial.questions)

    ahead = PICTURES_PER_SLOT * detector.engine.slots
    with closing(detector.iterate(requests(), trials[0].task, return_errors=True, ahead=ahead, **settings)) as outcomes:
        for index, trial in enumerate(trials):
            results = list(islice(outcomes, len(trial.questions)))
            size = sizes.pop(index)
            error = next((each for each in (size, *results) if isinstance(each, LaNeuronError)), None)
            if isinstance(error, FAULTS_OF_THE_RUN):
                raise error
            yield error or _output_line(trial, results, size)


def _picture(path: str, short_side: int | None) -> tuple[Picture, tuple[int, int]]:
    """And its size before any resizing."""
    with local_copy(path) as copy, open_file(copy, path) as file:
        picture = Picture(file, path)
    width, height = picture.size
    if short_side:
        scale = short_side / min(width, height)
        size = (max(short_side, int(width * scale)), max(short_side, int(height * scale)))
        refuse_oversized(size, f"{path}, at that short side,")
        picture = Picture(picture.upright.resize(size, Image.Resampling.BILINEAR), path)
    return picture, (width, height)


def _output_line(trial: Trial, results: list[Result], size: Any) -> dict[str, Any]:
    places: dict[str, list[list[float]]] = {}
    confidence: dict[str, list[float | None]] = {}
    for result in results:
        for each in result:
            # A phrase's answer is that phrase's, however the model spells it.
            label = result.classes[0] if trial.task not in ("detect", "detect_text") else each.label
            if label and each.is_point == (trial.task == "point"):
                axes = zip(each.coordinates, size * 2, result.image_size * 2, strict=False)
                places.setdefault(label, []).append([min(at * side / seen, side - 1) for at, side, seen in axes])
                confidence.setdefault(label, []).append(each.confidence)
    return {
        "image_path": trial.case.image_path,
        "extracted_predictions": places,
        "gt": trial.case.truth_as_json(),
        "question": " | ".join(map(_prompt, trial.questions)),
        "dataset_name": trial.case.dataset_name,
        "raw_response": "\n".join(result.answer for result in results),
        "task_name": trial.case.task_name,
        "confidence": confidence,
    }


def _prompt(question: Question) -> str:
    wording = question.wording(list(range(len(question.labels))))
    return "".join(part.spelling if isinstance(part, Special) else str(part) for part in wording)
