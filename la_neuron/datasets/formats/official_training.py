"""Results as a training set for the official LocateAnything trainer. docs/reference/formats.md describes its files."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from la_neuron.core.errors import InputError
from la_neuron.core.queries.tasks import TASKS, label_groups, parse_settings
from la_neuron.core.queries.wording import LABEL_SEPARATOR, MARKUP_SPELLING
from la_neuron.core.results.boxes import MAX_COORDINATE, Detection
from la_neuron.core.results.result import Result
from la_neuron.core.storage.text import json_line
from la_neuron.datasets.formats.selection import Selection, new_folder, split_of
from la_neuron.datasets.saved.images import Found
from la_neuron.datasets.saved.result_file import Origin
from la_neuron.datasets.saved.saved_run import reads_text

TRAIN, VAL, RECIPE = "train.jsonl", "val.jsonl", "recipe.json"
TRAINABLE_TASKS = [name for name, task in TASKS.items() if task.query in ("labels", "phrase", None)]
# The official guide spells it `none`, but this is the token that the released model writes and its graphs look for.
ABSENT = "<box>None</box>"
BY_NAME = (
    "the prompts ask for each class by its name, as results do not keep the phrases. "
    "If this run asked in other words (name=phrase), ask the fine-tune by the names alone"
)
# The trainer reads these as tokens, or as the place of a picture, wherever they stand. It has no way to escape them.
RESERVED_SPELLING = re.compile(
    rf"{MARKUP_SPELLING.pattern}|</?(img|interval|quad|tool_call)>|<(IMG_CONTEXT|null|switch|text_mask)>"
    r"|<\|\w+\|>|<(image|video)(-\d+)?>"
)


def write_locateanything(selection: Selection, out: Path) -> int:
    if selection.options.doubtful:
        raise InputError(
            "--doubtful picks the images whose boxes are most likely wrong, and training on them would teach mistakes. "
            "Have them corrected first"
        )
    # The trainer has no validation, and corrected images are dear, so none is held out unasked.
    val_share = selection.options.val_share if "val_share" in selection.options.model_fields_set else 0
    counts: Counter[str] = Counter()
    with new_folder(out, selection) as folder:
        with (folder.path / TRAIN).open("wb") as train, (folder.path / VAL).open("wb") as val:
            for source in selection.with_sources(_teachable(selection, holds_out=val_share > 0)):
                origin, result = source.origin, source.result
                image, split = folder.save_image(source).as_posix(), split_of(origin, val_share)
                if split == "val":
                    val.write(json_line(_truth_line(image, origin, result)))
                else:
                    train.writelines(json_line(_training_line(image, *each)) for each in _exchanges(origin, result))
                counts[split] += 1
        selection.refuse_empty(counts.total())
        if not counts["train"]:
            raise InputError(f"every image of {selection.run.name} fell in the validation share. Lower --val-share")
        if not counts["val"]:
            (folder.path / VAL).unlink()
            if val_share:
                selection.notes.append(f"no image fell in the validation share, so there is no {VAL}")
        # The trainer reads a relative path from its own current folder, not from the recipe's.
        root = Path(out.name) if selection.address else out.absolute()
        if selection.address:
            selection.notes.append(f"the trainer cannot read S3. Copy this to a folder {root} where the trainer starts")
        dataset = {"annotation": str(root / TRAIN), "root": str(root), "repeat_time": 1.0, "data_augment": False}
        (folder.path / RECIPE).write_text(json.dumps({root.name: dataset}, indent=2) + "\n")
    return counts.total()


def _task(origin: Origin) -> str:
    return origin.run.task if origin.run else "detect"


def _teachable(selection: Selection, holds_out: bool) -> Iterator[Found]:
    # Points are let through for every task: a class whose point was dropped would be taught as absent.
    for origin, result in selection.for_training(with_points=True):
        task, labels = _task(origin), _known_labels(result)
        if task not in TRAINABLE_TASKS:
            raise InputError(
                f"{selection.run.name} is a run of the task {task}, whose prompt is not saved with its results. "
                f"The format locateanything takes {', '.join(TRAINABLE_TASKS)}"
            )
        if task == "point" and holds_out:
            raise InputError(
                "points cannot give a validation set, as scoring needs true boxes or masks. Leave --val-share out"
            )
        reserved = next(filter(None, map(RESERVED_SPELLING.search, labels)), None)
        if reserved and not reads_text(origin):
            raise InputError(
                f"{origin.title} has the label {reserved.string!r:.80}, and the official trainer would not read its "
                f"{reserved[0]} as text. Change that label"
            )
        if BY_NAME not in selection.notes and not _asked_by_name(origin, selection.run.asked):
            selection.notes.append(BY_NAME)
        if reserved:
            selection.left_out["images whose text spells one of the trainer's tokens"] += 1
        elif task != "point" and len(result.points):
            selection.left_out["images with points in place of boxes"] += 1
        elif not all(map(str.strip, labels)):
            selection.left_out["images with a box that has no text"] += 1
        elif not labels and not reads_text(origin):
            selection.left_out["images with no answered label"] += 1
        else:
            yield origin, result


def _asked_by_name(origin: Origin, names: Iterable[str]) -> bool:
    """Of the phrases, a result file keeps only the hash that `RunSpec.as_run` makes."""
    if origin.run is None or origin.run.task != "detect":
        return True
    plain = json.dumps({name: name for name in names})
    return hashlib.sha256(plain.encode()).hexdigest().startswith(origin.run.query)


def _known_labels(result: Result) -> list[str]:
    """Those that were found, or said to be absent."""
    found = dict.fromkeys(each.label for each in result)
    classes = [name for name in result.classes if name in found or name not in result.unanswered]
    return list(dict.fromkeys([*classes, *found]))


def _exchanges(origin: Origin, result: Result) -> Iterator[tuple[str, str]]:
    """Each prompt that the detector sends about the whole image, with the right answer."""
    task = _task(origin)
    opening = TASKS[task].opening
    # The released model lists boxes by their left edge: the official ablation's X-Y corner order.
    places = sorted({(_in_thousandths(each, result.image_size, task == "point"), each.label) for each in result})
    if reads_text(origin):
        yield f"{opening}.", "".join(f"<ref>{text}</ref>{_box(place)}" for place, text in places) or ABSENT
        return
    boxes = dict.fromkeys(_known_labels(result), "")
    for place, label in places:
        boxes[label] += _box(place)
    asked = list(dict.fromkeys([*result.classes, *boxes]))
    for group in label_groups(len(asked), _labels_per_prompt(origin)):
        if labels := [asked[index] for index in group if asked[index] in boxes]:
            prompt = f"{opening}{LABEL_SEPARATOR.spelling.join(labels)}."
            yield prompt, "".join(f"<ref>{label}</ref>{boxes[label] or ABSENT}" for label in labels)


def _labels_per_prompt(origin: Origin) -> int:
    if TASKS[_task(origin)].query != "labels":
        return 1
    saved = origin.run.settings if origin.run else {}  # a later release may have saved settings that this one lacks
    return parse_settings("detect", {key: saved[key] for key in saved.keys() & {"labels_per_prompt"}}).labels_per_prompt


def _in_thousandths(detection: Detection, image_size: tuple[int, int], as_point: bool) -> tuple[int, ...]:
    pixels = detection.centre if as_point else detection.coordinates
    place = [round(at * MAX_COORDINATE / side) for at, side in zip(pixels, image_size * 2, strict=False)]
    if as_point:
        return tuple(place)
    left, top = (min(at, MAX_COORDINATE - 1) for at in place[:2])  # rounding must leave a thin box some area
    return left, top, max(place[2], left + 1), max(place[3], top + 1)


def _box(place: tuple[int, ...]) -> str:
    return f"<box>{''.join(f'<{at}>' for at in place)}</box>"


def _training_line(image: str, prompt: str, answer: str) -> dict[str, Any]:
    return {"conversations": [{"from": "human", "value": prompt}, {"from": "gpt", "value": answer}], "image": image}


def _truth_line(image: str, origin: Origin, result: Result) -> dict[str, Any]:
    truth: dict[str, list[tuple[float, ...]]] = {}
    for each in result:
        truth.setdefault(each.label, []).append(each.coordinates)
    names = {"dataset_name": "val", "task_name": _task(origin)}
    return {"image_path": image, "categories": _known_labels(result), "gt": truth, **names}
