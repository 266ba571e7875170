"""COCO's JSON: alone, naming the original files, or in a folder with its images."""

import json
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from la_neuron.datasets.naming import part_suffix
from la_neuron.export.destinations import export_file, export_folder
from la_neuron.export.selection import Selection
from la_neuron.export.sources import flat_stem, with_sources
from la_neuron.results.detection import Detection
from la_neuron.results.result import Result

DESCRIPTION = "Model-labelled with la-neuron"


def write_coco(selection: Selection, out: Path) -> int:
    if out.suffix.lower() == ".json":
        with export_file(out, DESCRIPTION.encode()) as draft:
            return _write_json(draft, selection.classes, _named_originals(selection))
    with export_folder(out) as folder:
        (images := folder / "images").mkdir()
        saved = (
            (each.save_upright(images, flat_stem(selection.name_of(each.origin), each.origin)).name, each.result)
            for each in with_sources(selection.for_training(), selection.options.images)
        )
        return _write_json(folder / "annotations.json", selection.classes, saved)


def _named_originals(selection: Selection) -> Iterator[tuple[str, Result]]:
    has_parts = False
    for origin, result in selection.for_training():
        has_parts |= bool(origin.place)
        yield selection.name_of(origin) + part_suffix(origin.place), result
    if has_parts:
        selection.notes.append("pages and frames have no image file to name. Export to a folder to have them written")


def _write_json(path: Path, classes: list[str], images: Iterable[tuple[str, Result]]) -> int:
    """In ASCII, as pycocotools opens it in the system's encoding. Annotations wait in a file, not in memory."""
    categories = [{"id": number, "name": name, "supercategory": ""} for number, name in enumerate(classes, 1)]
    head = json.dumps({"info": {"description": DESCRIPTION}, "licenses": [], "categories": categories})
    image_id = box_id = 0
    with path.open("w") as file, tempfile.TemporaryFile("w+", dir=path.parent) as annotations:
        file.write(head.removesuffix("}") + ',\n"images": [')
        for image_id, (name, result) in enumerate(images, 1):
            width, height = result.image_size
            file.write(_item({"id": image_id, "file_name": name, "width": width, "height": height}, image_id))
            for box in result:
                box_id += 1
                annotations.write(_item({"id": box_id, "image_id": image_id, **_annotation(box, classes)}, box_id))
        file.write('],\n"annotations": [')
        annotations.seek(0)
        shutil.copyfileobj(annotations, file)
        file.write("]}\n")
    return image_id


def _item(fields: dict[str, Any], number: int) -> str:
    return ("\n" if number == 1 else ",\n") + json.dumps(fields)


def _annotation(box: Detection, classes: list[str]) -> dict[str, Any]:
    assert box.class_id is not None
    x1, y1, x2, y2 = box.coordinates
    return {
        "category_id": box.class_id + 1,
        "bbox": [round(value, 4) for value in (x1, y1, x2 - x1, y2 - y1)],
        "area": round((x2 - x1) * (y2 - y1), 4),
        "iscrowd": 0,
        "segmentation": [],
        **({} if box.confidence is None else {"score": box.confidence}),
        **({} if box.label == classes[box.class_id] else {"text": box.label}),
    }
