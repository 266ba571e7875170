"""What the official evaluation asks about a labelled image. Its scripts go by the data set's name."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from la_neuron.core.errors import PromptError
from la_neuron.core.queries.tasks import TASKS, TaskSpec, parse_query
from la_neuron.core.queries.wording import LABEL_SEPARATOR, raw_wording, written
from la_neuron.datasets.formats.official_evaluation import SCREENSPOT, Case
from la_neuron.datasets.scoring.image_metrics import ACCURACY_TASKS

TEXT_SETS = ("TotalText", "SROIE", "IC15", "HierText")
CLASS_BY_CLASS_POINTING_SETS = ("COCO", "LVIS_fullval", "VisDrone")
PHRASE_TASKS = {"HumanRef": "detect", "RefCOCOg_test": "ground_single", "RefCOCOg_val": "ground_single"}

TOKEN_CAP = 8192
SHORT_TOKEN_CAP = 4096  # for the boxes of COCO and LVIS, and for ScreenSpot


@dataclass(frozen=True)
class Prompts:
    task: str
    specs: list[TaskSpec]
    token_cap: int
    kept_lengths: tuple[int, ...]  # of the predictions that are saved: 2 for points, 4 for boxes


def plan_prompts(case: Case, pointing: bool, task: str | None = None) -> Prompts:
    """`task` replaces the official prompts by that task's own."""
    name = case.dataset_name
    is_coco_boxes = name.lower().startswith(("coco", "lvis")) and not (task == "point" if task else pointing)
    cap = SHORT_TOKEN_CAP if is_coco_boxes or name.lower().startswith("screenspot") else TOKEN_CAP
    entries = [each for each in case.categories or [] if each.strip()]
    split = list(dict.fromkeys(part.strip() for each in entries for part in each.split(",") if part.strip()))
    reads_text = task == "detect_text" if task else name in TEXT_SETS and not pointing
    if not split and not reads_text:
        raise PromptError(f"the line for {case.image_path} has no categories. List what to find under that key")
    if task:
        entries = list(dict.fromkeys(map(str.strip, entries)))
        queries: list[Any] = [None] if reads_text else [entries] if task == "detect" else entries
        return Prompts(task, [parse_query(task, query) for query in queries], cap, (2,) if task == "point" else (4,))
    if name == SCREENSPOT:
        return Prompts("point", [_joined("point", entries)], cap, (2, 4))
    if pointing and name in CLASS_BY_CLASS_POINTING_SETS:
        return Prompts("point", [_joined("point", [each]) for each in split], cap, (2,))
    if pointing:
        return Prompts("point", [_joined("point", split)], cap, (2, 4))
    kept = (2, 4) if case.task_name in ACCURACY_TASKS else (4,)
    if reads_text:  # the categories come after the full stop, and get another
        wording = raw_wording(f"{TASKS['detect_text'].opening}.{', '.join(split)}.")
        return Prompts("detect_text", [TaskSpec("detect_text", fixed_wording=wording)], cap, kept)
    if name in PHRASE_TASKS:
        return Prompts(PHRASE_TASKS[name], [_joined(PHRASE_TASKS[name], split)], cap, kept)
    return Prompts("detect", [_joined("detect", entries if is_coco_boxes else split, "</c>")], cap, kept)


def _joined(task: str, categories: list[str], separator: str = ", ") -> TaskSpec:
    """With classes where those give this very prompt. Otherwise it is written out, and boxes get the model's labels."""
    prompt = f"{TASKS[task].opening}{separator.join(categories)}."
    has_classes = len(categories) == 1 or separator == LABEL_SEPARATOR.spelling
    if has_classes and not any(LABEL_SEPARATOR.spelling in each for each in categories):
        with suppress(PromptError):
            spec = parse_query(task, categories if task == "detect" else categories[0])
            if prompt_text(spec) == prompt:
                return spec
    return TaskSpec(task, fixed_wording=raw_wording(prompt))


def prompt_text(spec: TaskSpec) -> str:
    return written(spec.wording(list(range(len(spec.labels)))))
