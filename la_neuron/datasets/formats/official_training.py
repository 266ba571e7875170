"""Results as a training set for the official LocateAnything trainer. docs/reference/formats.md describes its files."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from la_neuron.core.errors import InputError
from la_neuron.core.queries.tasks import TASKS, label_groups, parse_settings
from la_neuron.core.queries.wording import LABEL_SEPARATOR, MARKUP_SPELLING
from la_neuron.core.results.boxes import MAX_COORDINATE, Detection
from la_neuron.core.storage.s3 import is_remote
from la_neuron.core.storage.text import json_line
from la_neuron.datasets.formats.folder import Splits, new_folder
from la_neuron.datasets.formats.selection import Selection
from la_neuron.datasets.saved.account import Account
from la_neuron.datasets.saved.items import Item
from la_neuron.datasets.saved.result_file import Origin, short_hash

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


def write_locateanything(selection: Selection, out: Path) -> None:
    if selection.for_review:
        raise InputError(
            "--doubtful and --sample keep the boxes that are most likely wrong, and training on them would teach "
            "mistakes. Have them corrected first"
        )
    # The trainer has no validation, and corrected images are dear, so none is held out unasked.
    val_share, notes = selection.val_share(), selection.account.notes
    _check_classes(selection, holds_out=val_share > 0)
    splits = Splits(selection, val_share, _teachable(selection, selection.candidates, Account()))
    counts: Counter[str] = Counter()
    with new_folder(out, selection) as folder, (out / TRAIN).open("wb") as train, (out / VAL).open("wb") as val:
        for source in selection.with_sources(_teachable(selection, selection.for_training, selection.account)):
            item = source.item
            image, split = folder.save_image(source).as_posix(), splits.of(item.origin)
            if split == "val":
                val.write(json_line(_truth_line(image, item)))
            else:
                train.writelines(json_line(_training_line(image, *each)) for each in _exchanges(item, selection))
            counts[split] += 1
    if not counts["train"]:
        raise InputError(f"every image of {selection.dataset.name} fell in the validation share. Lower --val-share")
    if not counts["val"]:
        (out / VAL).unlink()
        notes += [f"no image fell in the validation share, so there is no {VAL}"] if val_share else []
    # The trainer reads a relative path from its own current folder, not from the recipe's.
    root = Path(selection.out)
    if is_remote(selection.out):
        root = Path(root.name)
        notes.append(f"the trainer cannot read S3. Copy this to a folder {root} where the trainer starts")
    dataset = {"annotation": str(root / TRAIN), "root": str(root), "repeat_time": 1.0, "data_augment": False}
    (out / RECIPE).write_text(json.dumps({root.name: dataset}, indent=2) + "\n")


def _check_classes(selection: Selection, holds_out: bool) -> None:
    questions = selection.dataset.questions
    for task in selection.classes.tasks.values() or [each.task for each in questions]:
        if task not in TRAINABLE_TASKS:
            raise InputError(
                f"{selection.dataset.name} is a run of the task {task}, whose prompt is not saved with its results. "
                f"The format locateanything takes {', '.join(TRAINABLE_TASKS)}"
            )
        if task == "point" and holds_out:
            raise InputError(
                "points cannot give a validation set, as scoring needs true boxes or masks. Leave --val-share out"
            )
    if reserved := next(filter(None, map(RESERVED_SPELLING.search, selection.classes.ids)), None):
        raise InputError(
            f"{selection.dataset.name} has the label {reserved.string!r:.80}, and the official trainer would not read "
            f"its {reserved[0]} as text. Rename it with --classes"
        )
    # Of the phrases, a result file keeps only a hash.
    asked = [(each.identity.query, each.classes) for each in questions if each.identity and each.task == "detect"]
    if any(names and query != short_hash({name: name for name in names}) for query, names in asked):
        selection.account.notes.append(BY_NAME)


def _teachable(selection: Selection, items: Callable[..., Iterator[Item]], account: Account) -> Iterator[Item]:
    # Points are let through for every task: a class whose point was dropped would be taught as absent.
    for item in items(account, with_points=True):
        texts = [each.label for name, each in item.found if selection.reads_text(name)]
        if any(map(RESERVED_SPELLING.search, texts)):
            account.leave_out("images whose text spells one of the trainer's tokens")
        elif any(each.is_point and _task(name, selection) != "point" for name, each in item.found):
            account.leave_out("images with points in place of boxes")
        elif not all(map(str.strip, texts)):
            account.leave_out("images with a box that has no text")
        elif not _known_classes(item):
            account.leave_out("images with no answered label")
        else:
            yield item


def _task(name: str | None, selection: Selection) -> str:
    return selection.classes.tasks.get(name or "", "detect")


def _known_classes(item: Item) -> list[str]:
    """Those that were found, or said to be absent."""
    found = dict.fromkeys(name for name, _ in item.found if name)
    answered = (name for name, each in item.verdicts.by_class.items() if each.is_answered)
    known = {*answered, *found}
    return list(dict.fromkeys([*(name for name in item.verdicts.classes if name in known), *found]))


def _exchanges(item: Item, selection: Selection) -> Iterator[tuple[str, str]]:
    """Each prompt that the detector sends about the whole image, with the right answer."""
    # The released model lists boxes by their left edge: the official ablation's X-Y corner order.
    places = sorted(
        {
            (_in_thousandths(each, item.size, _task(name, selection) == "point"), name or "", each.label)
            for name, each in item.found
        }
    )
    boxes = dict.fromkeys(_known_classes(item), "")
    for place, name, text in places:
        boxes[name] += f"<ref>{text}</ref>" * selection.reads_text(name) + _box(place)
    asked: dict[str, list[str]] = defaultdict(list)
    for name in dict.fromkeys([*item.verdicts.classes, *boxes]):
        asked[_task(name, selection)].append(name)
    for task, names in asked.items():
        opening = TASKS[task].opening
        for group in label_groups(len(names), _labels_per_prompt(item.origin) if task == "detect" else 1):
            labels = [names[index] for index in group if names[index] in boxes]
            if labels and task == "detect_text":
                yield f"{opening}.", boxes[labels[0]] or ABSENT
            elif labels:
                prompt = f"{opening}{LABEL_SEPARATOR.spelling.join(labels)}."
                yield prompt, "".join(f"<ref>{label}</ref>{boxes[label] or ABSENT}" for label in labels)


def _labels_per_prompt(origin: Origin) -> int:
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


def _truth_line(image: str, item: Item) -> dict[str, Any]:
    truth: dict[str, list[tuple[float, ...]]] = {}
    for _, each in item.found:
        truth.setdefault(each.label, []).append(each.coordinates)
    task = item.origin.run.task if item.origin.run else "detect"
    categories = list(truth) if task == "detect_text" else _known_classes(item)
    return {"image_path": image, "categories": categories, "gt": truth, "dataset_name": "val", "task_name": task}
