"""Boxes as a YOLO training set."""

import hashlib
from collections import Counter
from pathlib import Path

import yaml

from la_neuron.core.errors import InputError
from la_neuron.core.results.result import Result
from la_neuron.datasets.export.folder import new_folder
from la_neuron.datasets.export.selection import Selection
from la_neuron.datasets.saved.result_file import Origin

SPLITS = ("train", "val")
UNUSED = "unused"  # names an id between two classes' ids, as YOLO allows no gap
MAX_YOLO_ID = 100_000
SECONDS_KEPT_TOGETHER = 10  # neighbouring frames are near copies, and would flatter the validation score


def write_yolo(selection: Selection, out: Path) -> int:
    counts: Counter[str] = Counter()
    classes = _yolo_names(selection)
    with new_folder(out, selection) as folder:
        for split in SPLITS:
            for kind in ("images", "labels"):
                (folder.path / kind / split).mkdir(parents=True)
        for source in selection.with_sources(selection.for_training()):
            split = split_of(source.origin, selection.options.val_share)
            stem = folder.save_image(source, f"images/{split}").stem
            (folder.path / "labels" / split / f"{stem}.txt").write_text(_label_lines(source.result))
            counts[split] += 1
        selection.refuse_empty(counts.total())
        if not classes:
            raise InputError(f"{selection.run.name} has no classes, so there is nothing to train on")
        # Trainers refuse an empty split. Moving an image into it would make the split depend on the other images.
        folders = {split: f"images/{split if counts[split] else next(iter(counts))}" for split in SPLITS}
        if len(counts) == 1:
            selection.notes.append(f"every image fell in one split, so data.yaml uses {folders['val']} for both")
        # With no `path`, trainers start from the file's own folder, so the set can be moved.
        description = yaml.safe_dump(folders | {"nc": len(classes)}, sort_keys=False)
        names = yaml.safe_dump(classes, default_style='"', allow_unicode=True, width=2**30)
        (folder.path / "data.yaml").write_text(f"{description}names:\n{names}", encoding="utf-8")
    return counts.total()


def _yolo_names(selection: Selection) -> list[str]:
    names = selection.run.spare_categories | {id_: name for name, id_ in selection.class_ids.items()}
    if max(names, default=0) > MAX_YOLO_ID:
        raise InputError(f"YOLO needs a class for every id up to the highest, and {max(names):,} is too high. Use COCO")
    return [names.get(id_, UNUSED) for id_ in range(max(names, default=-1) + 1)]


def split_of(origin: Origin, val_share: float) -> str:
    """It follows the file's bytes alone, so it survives moves and additions, and copies never straddle it."""
    stretch = int((origin.seconds or 0) // SECONDS_KEPT_TOGETHER)
    digest = hashlib.sha256(ascii((origin.sha256 or origin.image, stretch)).encode()).digest()
    return "val" if int.from_bytes(digest[:8], "big") / 2**64 < val_share else "train"


def _label_lines(result: Result) -> str:
    width, height = result.image_size
    return "".join(
        f"{class_id} {(x1 + x2) / 2 / width:.6f} {(y1 + y2) / 2 / height:.6f} "
        f"{(x2 - x1) / width:.6f} {(y2 - y1) / height:.6f}\n"
        for class_id, (x1, y1, x2, y2) in zip(result.class_id, result.xyxy, strict=True)
    )
