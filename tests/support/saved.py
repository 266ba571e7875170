"""Saved results that no model gave, and ground truth for them."""

import json
import tempfile
from pathlib import Path

from la_neuron import Result, export_results
from la_neuron.core.storage.files import sha256_of
from la_neuron.core.storage.text import json_line
from la_neuron.datasets.saved.result_file import Line, Origin
from tests.support.folders import write_grey


def write_saved(folder, results, names=None):
    """A result file for plain pictures, with whatever results a test needs."""
    with (folder / "r.jsonl").open("wb") as file:
        for index, result in enumerate(results):
            path = write_grey(folder / "data" / (names[index] if names else f"{index}.png"), 1, (56 + index, 56))
            origin = Origin(image=path.name, path=str(path), sha256=sha256_of(path))
            file.write(json_line(Line(origin, result).to_dict()))
    return folder / "r.jsonl"


def found(*detections, **fields):
    return Result(detections, **{"image_size": (56, 56), "classes": ["cat", "dog"]} | fields)


def write_coco(path, images, classes=("cat", "dog"), size=(56, 56)):
    """`images` gives each file's boxes: a class, the corners, and any further keys."""
    ids = {name: 3 * number + 1 for number, name in enumerate(classes)}
    boxes = [(image_id, *box) for image_id, boxes in enumerate(images.values(), 1) for box in boxes]
    document = {
        "info": {},
        "categories": [{"id": id_, "name": name} for name, id_ in ids.items()],
        "images": [
            {"id": id_, "file_name": name, "width": size[0], "height": size[1]} for id_, name in enumerate(images, 1)
        ],
        "annotations": [
            {"id": id_, "image_id": image_id, "category_id": ids[name], "bbox": [x1, y1, x2 - x1, y2 - y1]}
            | {"area": (x2 - x1) * (y2 - y1), "iscrowd": 0}
            | dict(*further)
            for id_, (image_id, name, (x1, y1, x2, y2), *further) in enumerate(boxes, 1)
        ],
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(document))
    return path


def exported_boxes(results, **options):
    """The classes and rounded corners that a training set holds, by the file's name."""
    with tempfile.TemporaryDirectory() as folder:
        export_results(results, f"{folder}/set.json", **options)
        document = json.loads(Path(folder, "set.json").read_text())
    names = {each["id"]: each["name"] for each in document["categories"]}
    boxes = {each["id"]: [] for each in document["images"]}
    for each in document["annotations"]:
        x, y, width, height = each["bbox"]
        boxes[each["image_id"]].append((names[each["category_id"]], tuple(map(round, (x, y, x + width, y + height)))))
    return {each["file_name"]: sorted(boxes[each["id"]]) for each in document["images"]}
