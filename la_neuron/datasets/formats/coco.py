"""COCO: reads its annotation files and those of LVIS, and writes a file, a folder, or the layout that CVAT imports."""

import json
import re
import shutil
import sys
import tempfile
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import AfterValidator, AliasChoices, ConfigDict, Field

from la_neuron.core.errors import InputError
from la_neuron.core.results.boxes import Detection
from la_neuron.core.results.record import Pixel
from la_neuron.core.results.result import Result
from la_neuron.core.storage.files import export_file, failing_as
from la_neuron.core.storage.locations import part_suffix
from la_neuron.core.storage.text import decode_text
from la_neuron.core.validation import Schema, validated
from la_neuron.datasets.formats.official_evaluation import Mask
from la_neuron.datasets.formats.selection import CUT_OFF, MISSING, Selection, new_folder
from la_neuron.datasets.formats.truth import NEVER_OPENED, TrueBox, TrueImage, TruthSet, bounds, turned_bounds

DESCRIPTION = "Model-labelled with la-neuron"
# A tool that saves corrections may keep the description, but not this spacing too.
JSON_MARKS = (f'{{"info": {{"description": "{DESCRIPTION}"}}, "licenses": []'.encode(), b"]}\n")
ZIP_MARK = b"For CVAT, from la-neuron"


def _as_number(id_: int | str) -> int | str:
    """Converters write an id as text in one place, and as a number in another."""
    return int(id_) if isinstance(id_, str) and re.fullmatch("0|[1-9][0-9]{0,17}", id_) else id_


Id = Annotated[int | str, AfterValidator(_as_number)]


class _Record(Schema):
    model_config = ConfigDict(extra="ignore")


class _Image(_Record):
    id: Id
    file_name: str = Field(validation_alias=AliasChoices("file_name", "coco_url"))  # LVIS has only the address
    width: Pixel | None = None
    height: Pixel | None = None
    neg_category_ids: list[Id] | None = None
    not_exhaustive_category_ids: tuple[Id, ...] = ()


class _Annotation(NamedTuple):
    image_id: Id
    category_id: Id
    bbox: tuple[Pixel, Pixel, Pixel, Pixel]
    iscrowd: bool = False
    text: Any = ""
    rotation: Pixel = 0
    has_outline: bool = False
    is_cvats: bool = False


class _Category(_Record):
    id: Id
    name: str


class CocoDocument(_Record):
    images: list[_Image]
    annotations: list[_Annotation]
    categories: list[_Category]

    @property
    def is_lvis(self) -> bool:
        return any(image.neg_category_ids is not None for image in self.images)


def read_json(path: Path, name: str) -> Any:
    """Any tool's file. COCO's annotations become tuples as they are parsed, as their outlines are most of a file."""

    def lean(record: dict[str, Any]) -> object:
        if "image_id" not in record or "category_id" not in record:
            return record
        box, ids = record.get("bbox"), (record["image_id"], record["category_id"])
        if not isinstance(box, list) or [type(at) in (int, float) for at in box] != [True] * 4 or not any(box):
            box = _box_of(record, f"the bbox of an annotation for the image id {ids[0]!r:.40} in {name}")
        cvats = record["attributes"] if isinstance(record.get("attributes"), dict) else {}
        text, rotation = record.get("text") or cvats.get("text", ""), cvats.get("rotation") or 0
        has_outline = bool(record.get("segmentation") or record.get("keypoints"))
        return *ids, tuple(box), record.get("iscrowd") or 0, text, rotation, has_outline, "occluded" in cvats

    with failing_as(f"read {name}"):
        try:
            return json.loads(decode_text(path.read_bytes()), object_hook=lean)
        except InputError:
            raise
        except (ValueError, RecursionError) as cause:
            raise InputError(f"{name} holds no annotations: it is not valid JSON ({cause})") from None


def _box_of(record: dict[str, Any], subject: str) -> list[float]:
    """From numbers that are written as text or, where it has none, from its mask, polygons or keypoints."""
    box, outline, points = record.get("bbox"), record.get("segmentation"), record.get("keypoints", [])
    with suppress(TypeError, ValueError, OverflowError, LookupError):
        if box in (None, [], [0] * 4) and (outline or points):
            if isinstance(outline, dict):
                corners = Mask.from_coco(outline).bounds()
            elif outline:
                corners = tuple(at for each in outline for at in (each if isinstance(each, list) else [each]))
            else:  # x, y and whether it is labelled
                corners = tuple(at for n in range(0, len(points), 3) if points[n + 2] for at in points[n : n + 2])
            x1, y1, x2, y2 = bounds(corners * 2)
            return [x1, y1, x2 - x1, y2 - y1]
        if isinstance(box, list) and len(box) == 4:
            return list(map(float, box))
    raise InputError(f"{subject} should be four numbers, x, y, width and height, not {box!r:.60}")


def coco_document(data: object, name: str) -> CocoDocument:
    document = validated(CocoDocument, data, InputError, f"{name} is not a valid COCO or LVIS annotation file")
    images, categories = {each.id for each in document.images}, {each.id for each in document.categories}
    for kind, records in (("images", document.images), ("categories", document.categories)):
        for id_, count in Counter(each.id for each in records).most_common(1):
            if count > 1:
                raise InputError(f"{name} gives {count} {kind} the same id, {id_!r:.40}")
    if stray := {each.image_id for each in document.annotations} - images:
        raise InputError(f"{name} has a box for the image id {stray.pop()!r:.40}, but no such image")
    used = {each.category_id for each in document.annotations}
    for image in document.images:
        used.update(image.neg_category_ids or (), image.not_exhaustive_category_ids)
    if stray := used - categories:
        raise InputError(f"{name} uses the category id {stray.pop()!r:.40}, but has no such category")
    return document


def is_coco(data: object) -> bool:
    return isinstance(data, dict) and ("images" in data or "categories" in data) and "annotations" in data


def is_label_studios(data: Any) -> bool:
    """Whether its converter wrote this COCO file, or these notes of a YOLO set."""
    info = data.get("info") if isinstance(data, dict) else None
    return isinstance(info, dict) and info.get("contributor") == "Label Studio"


def coco_truth(data: dict[str, Any], name: str) -> TruthSet:
    """It empties `data` and the document as it goes, so that the annotations are never held twice."""
    document, is_converted = coco_document(data, name), is_label_studios(data)
    data.clear()
    names, is_lvis = {each.id: sys.intern(each.name) for each in document.categories}, document.is_lvis
    images = {}
    # In the order of their ids, which is how pycocotools ranks equal scores.
    for each in sorted(document.images, key=lambda each: (isinstance(each.id, str), each.id)):
        size = (each.width, each.height) if each.width and each.height else None
        images[each.id] = TrueImage(each.file_name, [], size, is_upright=is_converted)
    document.annotations.reverse()
    while document.annotations:
        image_id, category_id, (x, y, width, height), is_crowd, text, rotation, *_ = found = document.annotations.pop()
        place = turned_bounds((x, y, x + width, y + height), rotation, (x + width / 2, y + height / 2))
        text = text if isinstance(text, str) else ""
        is_crowd &= not is_lvis and not (found.is_cvats and found.has_outline)  # CVAT marks every mask so
        images[image_id].boxes.append(TrueBox(names[category_id], place, is_crowd, text))
        images[image_id].is_upright &= not found.has_outline  # Label Studio scales those by the size as stored
    for each in document.images if is_lvis else []:
        image, absent = images[each.id], (names[id_] for id_ in each.neg_category_ids or [])
        image.judged = frozenset([*absent, *(box.label for box in image.boxes)])
        image.not_exhaustive = frozenset(names[id_] for id_ in each.not_exhaustive_category_ids)
    truth = TruthSet([each for each in images.values() if each.boxes or not is_converted], list(names.values()))
    truth.left_out[NEVER_OPENED] = [each.name for each in images.values() if is_converted and not each.boxes]
    return truth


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
        **({} if box.track_id is None else {"track_id": box.track_id, "attributes": {"track_id": box.track_id}}),
    }
