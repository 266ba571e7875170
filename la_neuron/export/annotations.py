"""Boxes as data: a COCO file or folder, a YOLO training set, and a CSV table."""

import csv
import hashlib
import json
import shutil
import tempfile
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import yaml

from la_neuron.datasets.result_file import Line, Origin
from la_neuron.datasets.storage import part_suffix
from la_neuron.errors import InputError
from la_neuron.export.selection import CUT_OFF, MISSING, Selection, flat_stem, save_upright
from la_neuron.files import export_file, export_folder
from la_neuron.results.boxes import Detection
from la_neuron.results.result import Result

DESCRIPTION = "Model-labelled with la-neuron"

SPLITS = ("train", "val")
UNUSED = "unused"  # names an id between two classes' ids, as YOLO allows no gap
MAX_YOLO_ID = 100_000
SECONDS_KEPT_TOGETHER = 10  # neighbouring frames are near copies, and would flatter the validation score

COLUMNS = (
    *("image", "page", "frame", "seconds", "width", "height"),
    *("label", "class_id", "confidence", "x1", "y1", "x2", "y2", "whole_image", "unanswered", "error"),
    "stop_reason",
)
CSV_MARK = ",".join(f'"{name}"' for name in COLUMNS[: COLUMNS.index("error") + 1]).encode()  # of every release
FORMULA_STARTS = ("=", "+", "-", "@")


def write_coco(selection: Selection, out: Path) -> int:
    if out.suffix.lower() == ".json":
        with export_file(out, DESCRIPTION.encode()) as temporary:
            return _write_json(temporary, selection, _named_originals(selection))
    with export_folder(out) as folder:
        (images := folder / "images").mkdir()
        saved = (
            (save_upright(each, images, flat_stem(selection.name_of(each.origin), each.origin)).name, each.result)
            for each in selection.with_sources(selection.for_training())
        )
        return _write_json(folder / "annotations.json", selection, saved)


def _named_originals(selection: Selection) -> Iterator[tuple[str, Result]]:
    has_parts = False
    for origin, result in selection.still_there(selection.for_training()):
        has_parts |= bool(origin.place)
        yield selection.name_of(origin) + part_suffix(origin.place), result
    if has_parts:
        selection.notes.append("pages and frames have no image file to name. Export to a folder to have them written")


def _write_json(path: Path, selection: Selection, images: Iterable[tuple[str, Result]]) -> int:
    """In ASCII, as pycocotools opens it in the system's encoding. Annotations wait in a file, not in memory."""
    first = 0 if selection.has_given_ids else 1  # COCO counts a plain list from 1
    names = {id_: name for name, id_ in selection.class_ids.items()}
    names |= {id_: name for id_, name in selection.spare_categories.items() if name in selection.class_ids}
    categories = [{"id": id_ + first, "name": names[id_], "supercategory": ""} for id_ in sorted(names)]
    head = json.dumps({"info": {"description": DESCRIPTION}, "licenses": [], "categories": categories})
    image_id = box_id = 0
    with path.open("w") as file, tempfile.TemporaryFile("w+", dir=path.parent) as annotations:
        file.write(head.removesuffix("}") + ',\n"images": [')
        for image_id, (name, result) in enumerate(images, 1):
            width, height = result.image_size
            file.write(_item({"id": image_id, "file_name": name, "width": width, "height": height}, image_id))
            for box in result:
                box_id += 1
                annotations.write(_item({"id": box_id, "image_id": image_id, **_annotation(box, names, first)}, box_id))
        if selection.left_out[MISSING] or selection.left_out[CUT_OFF]:
            selection.refuse_empty(image_id)
        file.write('],\n"annotations": [')
        annotations.seek(0)
        shutil.copyfileobj(annotations, file)
        file.write("]}\n")
    return image_id


def _item(fields: dict[str, Any], number: int) -> str:
    return ("\n" if number == 1 else ",\n") + json.dumps(fields)


def _annotation(box: Detection, names: dict[int, str], first: int) -> dict[str, Any]:
    assert box.class_id is not None
    x1, y1, x2, y2 = box.coordinates
    return {
        "category_id": box.class_id + first,
        "bbox": [round(value, 4) for value in (x1, y1, x2 - x1, y2 - y1)],
        "area": round((x2 - x1) * (y2 - y1), 4),
        "iscrowd": 0,
        "segmentation": [],
        **({} if box.confidence is None else {"score": box.confidence}),
        **({} if box.label == names[box.class_id] else {"text": box.label}),
    }


def write_yolo(selection: Selection, out: Path) -> int:
    counts: Counter[str] = Counter()
    classes = _yolo_names(selection)
    with export_folder(out) as folder:
        for split in SPLITS:
            for kind in ("images", "labels"):
                (folder / kind / split).mkdir(parents=True)
        for source in selection.with_sources(selection.for_training()):
            split = split_of(source.origin, selection.options.val_share)
            stem = flat_stem(selection.name_of(source.origin), source.origin)
            save_upright(source, folder / "images" / split, stem)
            (folder / "labels" / split / f"{stem}.txt").write_text(_label_lines(source.result))
            counts[split] += 1
        selection.refuse_empty(counts.total())
        if not classes:
            raise InputError(f"{selection.name} has no classes, so there is nothing to train on")
        # Trainers refuse an empty split. Moving an image into it would make the split depend on the other images.
        folders = {split: f"images/{split if counts[split] else next(iter(counts))}" for split in SPLITS}
        if len(counts) == 1:
            selection.notes.append(f"every image fell in one split, so data.yaml uses {folders['val']} for both")
        # With no `path`, trainers start from the file's own folder, so the set can be moved.
        description = yaml.safe_dump(folders | {"nc": len(classes)}, sort_keys=False)
        names = yaml.safe_dump(classes, default_style='"', allow_unicode=True, width=2**30)
        (folder / "data.yaml").write_text(f"{description}names:\n{names}", encoding="utf-8")
    return counts.total()


def _yolo_names(selection: Selection) -> list[str]:
    names = selection.spare_categories | {id_: name for name, id_ in selection.class_ids.items()}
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


def write_csv(selection: Selection, out: Path) -> int:
    encoding = "utf-8" if selection.is_ascii else "utf-8-sig"  # without the mark, Excel guesses a legacy encoding
    with (
        export_file(out, CSV_MARK) as temporary,
        temporary.open("w", encoding=encoding, errors="backslashreplace", newline="") as file,
    ):
        # All text is quoted, or a spreadsheet that splits on semicolons would start a cell in the middle of it.
        writer = csv.DictWriter(file, COLUMNS, quoting=csv.QUOTE_NONNUMERIC)
        writer.writeheader()
        for count, line in enumerate(selection.lines(), 1):  # noqa: B007
            writer.writerows(
                {name: _inert(cell) for name, cell in row.items()} for row in _rows(line, selection.class_ids)
            )
    return count


def _rows(line: Line, class_ids: dict[str, int]) -> Iterator[dict[str, Any]]:
    shared = {"image": line.origin.image, **line.origin.place}
    if line.result is None:
        yield shared | {"error": line.origin.error}
        return
    width, height = line.result.image_size
    shared |= {"width": width, "height": height, "unanswered": ", ".join(line.result.unanswered)}
    shared["stop_reason"] = line.result.stop_reason
    if not line.result.detections:
        yield shared
    for each in line.result:
        place = {name: round(at, 3) for name, at in zip(("x1", "y1", "x2", "y2"), each.coordinates, strict=False)}
        class_id = None if each.class_id is None else class_ids.get(each.label)
        found = {"label": each.label, "class_id": class_id, "whole_image": int(each.whole_image)}
        yield shared | place | found | {"confidence": each.confidence and round(each.confidence, 6)}


def _inert(cell: object) -> object:
    if not isinstance(cell, str):
        return cell
    cell = cell.replace("\0", "")
    is_live = cell.startswith(("\t", "\r")) or unicodedata.normalize("NFKC", cell).lstrip().startswith(FORMULA_STARTS)
    return f"'{cell}" if is_live else cell
