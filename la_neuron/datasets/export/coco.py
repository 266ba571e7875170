"""Boxes as a COCO file, or as a folder with the images too: ours, or the one that CVAT reads."""

import json
import shutil
import tempfile
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from la_neuron.core.results.boxes import Detection
from la_neuron.core.results.result import Result
from la_neuron.core.storage.files import export_file
from la_neuron.core.storage.locations import part_suffix
from la_neuron.datasets.export.folder import new_folder
from la_neuron.datasets.export.selection import CUT_OFF, MISSING, Selection

DESCRIPTION = "Model-labelled with la-neuron"
# A tool that saves corrections may keep the description, but not this spacing too.
JSON_MARKS = (f'{{"info": {{"description": "{DESCRIPTION}"}}, "licenses": []'.encode(), b"]}\n")
ZIP_MARK = b"For CVAT, from la-neuron"


def write_coco(selection: Selection, out: Path) -> int:
    if out.suffix.lower() == ".json":
        with export_file(out, *JSON_MARKS) as temporary:
            return _write_json(temporary, selection, _named_originals(selection))
    with new_folder(out, selection) as folder:
        (folder.path / "images").mkdir()
        sources = selection.with_sources(selection.for_training())
        saved = ((folder.save_image(each).name, each.result) for each in sources)
        return _write_json(folder.path / "annotations.json", selection, saved)


def write_cvat(selection: Selection, out: Path) -> int:
    """The COCO layout that CVAT imports, as a zip or a folder."""
    if out.suffix.lower() != ".zip":
        return _write_cvat_folder(selection, out)
    with export_file(out, ZIP_MARK) as temporary, tempfile.TemporaryDirectory(dir=out.parent, prefix=".") as stage:
        count = _write_cvat_folder(selection, Path(stage))
        with zipfile.ZipFile(temporary, "w") as archive:
            archive.comment = ZIP_MARK
            for file in sorted(Path(stage).rglob("*")):
                archive.write(file, file.relative_to(stage))
    return count


def _write_cvat_folder(selection: Selection, out: Path) -> int:
    with new_folder(out, selection) as folder:
        (folder.path / "annotations").mkdir()
        sources = selection.with_sources(selection.for_training())
        saved = ((folder.save_image(each, "images/default").name, each.result) for each in sources)
        count = _write_json(folder.path / "annotations/instances_default.json", selection, saved, may_use_zero=False)
        selection.refuse_empty(count)
    return count


def _named_originals(selection: Selection) -> Iterator[tuple[str, Result]]:
    has_parts = False
    for origin, result in selection.still_there(selection.for_training()):
        has_parts |= bool(origin.place)
        yield selection.run.name_of(origin) + part_suffix(origin.place), result
    if has_parts:
        selection.notes.append(
            "pages and frames have no image file, so the COCO file names images that do not exist. "
            "Export to a folder to have them written"
        )


def _write_json(
    path: Path, selection: Selection, images: Iterable[tuple[str, Result]], may_use_zero: bool = True
) -> int:
    """In ASCII, as pycocotools opens it in the system's encoding. Annotations wait in a file, not in memory."""
    # COCO counts a plain list from 1, and CVAT takes the id 0 for no class.
    first = 0 if selection.run.given_ids and (may_use_zero or 0 not in selection.class_ids.values()) else 1
    names = {id_: name for name, id_ in selection.class_ids.items()}
    names |= {id_: name for id_, name in selection.run.spare_categories.items() if name in selection.class_ids}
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
        **({} if box.track_id is None else {"track_id": box.track_id}),
    }
