"""COCO: reads its annotation files and those of LVIS, and writes a file, a folder, or the layout that CVAT imports."""

import json
import posixpath
import re
import shutil
import sys
import tempfile
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import AfterValidator, AliasChoices, ConfigDict, Field

from la_neuron.core.errors import InputError
from la_neuron.core.results.boxes import Detection
from la_neuron.core.results.masks import Mask
from la_neuron.core.results.record import Pixel
from la_neuron.core.storage.files import failing_as
from la_neuron.core.storage.locations import absolute, is_gone, part_suffix
from la_neuron.core.storage.s3 import is_remote
from la_neuron.core.storage.text import decode_text
from la_neuron.core.validation import Schema, validated
from la_neuron.datasets.formats.folder import SPLITS, Splits, memory_key, new_folder
from la_neuron.datasets.formats.selection import DESCRIPTION, Selection
from la_neuron.datasets.formats.truth import (
    NEVER_OPENED,
    TrueBox,
    TrueImage,
    TruthSet,
    bounds,
    mask_size,
    outline,
    turned,
)
from la_neuron.datasets.saved.account import Account
from la_neuron.datasets.saved.items import Item
from la_neuron.datasets.saved.result_file import Origin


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
    segmentation: Any = None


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


def read_json(path: Path, name: str, with_masks: bool = False) -> Any:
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
        kept = record.get("segmentation") if with_masks else None
        return *ids, tuple(box), record.get("iscrowd") or 0, text, rotation, has_outline, "occluded" in cvats, kept

    with failing_as(f"read {name}"):
        try:
            return json.loads(decode_text(path.read_bytes()), object_hook=lean)
        except InputError:
            raise
        except (ValueError, RecursionError) as cause:
            raise InputError(f"{name} holds no annotations: it is not valid JSON ({cause})") from None


def _box_of(record: dict[str, Any], subject: str) -> list[float]:
    """From numbers that are written as text or, where it has none, from its mask, polygons or keypoints."""
    box, drawn, points = record.get("bbox"), record.get("segmentation"), record.get("keypoints", [])
    with suppress(TypeError, ValueError, OverflowError, LookupError):
        if box in (None, [], [0] * 4) and (drawn or points):
            if isinstance(drawn, dict):
                corners = Mask.from_coco(drawn).bounds() or ()
            elif drawn:
                corners = tuple(at for each in drawn for at in (each if isinstance(each, list) else [each]))
            else:  # x, y and whether it is labelled
                corners = tuple(at for n in range(0, len(points), 3) if points[n + 2] for at in points[n : n + 2])
            x1, y1, x2, y2 = bounds(corners * 2)
            return [x1, y1, x2 - x1, y2 - y1]
        if isinstance(box, list) and len(box) == 4:
            return list(map(float, box))
    raise InputError(f"{subject} should be four numbers, x, y, width and height, not {box!r:.60}")


def _mask_of(segmentation: Any) -> Mask | None:
    if isinstance(segmentation, dict):
        mask = Mask.from_coco(segmentation)
        mask_size(mask.size)
        return mask
    return outline(*segmentation) if isinstance(segmentation[0], list) else outline(segmentation)


def coco_document(data: object, name: str) -> CocoDocument:
    document = validated(CocoDocument, data, InputError, f"{name} is not a valid COCO or LVIS annotation file")
    images, categories = {each.id for each in document.images}, {each.id for each in document.categories}
    for kind, records in (("images", document.images), ("categories", document.categories)):
        for id_, times in Counter(each.id for each in records).most_common(1):
            if times > 1:
                raise InputError(f"{name} gives {times} {kind} the same id, {id_!r:.40}")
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


def coco_truth(data: dict[str, Any], name: str, with_masks: bool = False) -> TruthSet:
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
        corners = turned((x, y, x + width, y + height), rotation)
        text = text if isinstance(text, str) else ""
        is_crowd &= not is_lvis and not (found.is_cvats and found.has_outline)  # CVAT marks every mask so
        mask = None
        if with_masks and not is_crowd:
            mask = _mask_of(found.segmentation) if found.segmentation else outline(corners)
        images[image_id].boxes.append(TrueBox(names[category_id], bounds(corners), is_crowd, text, mask=mask))
        images[image_id].is_upright &= not found.has_outline  # Label Studio scales those by the size as stored
    for each in document.images if is_lvis else []:
        image, absent = images[each.id], (names[id_] for id_ in each.neg_category_ids or [])
        image.judged = frozenset([*absent, *(box.label for box in image.boxes)])
        image.not_exhaustive = frozenset(names[id_] for id_ in each.not_exhaustive_category_ids)
    truth = TruthSet([each for each in images.values() if each.boxes or not is_converted], list(names.values()))
    truth.left_out[NEVER_OPENED] = [each.name for each in images.values() if is_converted and not each.boxes]
    return truth


def write_coco(selection: Selection, out: Path) -> None:
    val_share = selection.val_share()
    if not out.is_dir():
        if val_share:
            raise InputError("one COCO file cannot hold a validation split. With --val-share, export to a folder")
        _write_originals(selection, out)
    elif val_share:
        splits = Splits(selection, val_share, selection.candidates(Account()))
        _write_folder(selection, out, {split: _subset(split) for split in SPLITS}, splits.of)
    else:
        _write_folder(selection, out, {"": ("images", "annotations.json")})


def write_cvat(selection: Selection, out: Path) -> None:
    """The COCO layout that CVAT imports, as a zip or a folder."""
    folder = out if out.is_dir() else selection.draft.scratch
    _write_folder(selection, folder, {"": _subset("default")}, may_use_zero=False)
    if not out.is_dir():
        with zipfile.ZipFile(out, "w") as archive:
            for file in sorted(folder.rglob("*")):
                archive.write(file, file.relative_to(folder))


def _subset(name: str) -> tuple[str, str]:
    return f"images/{name}", f"annotations/instances_{name}.json"


def _write_folder(
    selection: Selection,
    path: Path,
    subsets: dict[str, tuple[str, str]],
    subset_of: Callable[[Origin], str] = lambda _: "",
    may_use_zero: bool = True,
) -> None:
    """Each subset has a folder of images and a file of annotations."""
    with new_folder(path, selection) as folder, ExitStack() as stack:
        adders = {
            subset: stack.enter_context(_json_file(path / file, selection, may_use_zero))
            for subset, (_, file) in subsets.items()
        }
        for source in selection.with_sources(selection.for_training(selection.account)):
            subset = subset_of(source.item.origin)
            adders[subset](folder.save_image(source, subsets[subset][0]).name, source.item)


def _write_originals(selection: Selection, out: Path) -> None:
    """Names start from one folder, which stays the same as the set grows."""
    dataset, memory, account = selection.dataset, selection.draft.memory, selection.account
    root, has_moved = memory.get("root", dataset.root), False
    if dataset.images is not None and not is_remote(dataset.root) and not selection.options.keep_missing:
        root, has_moved = absolute(dataset.images).rstrip("/") + "/", True
    elif (dataset.has_images and is_gone(root)) or not (root.startswith(dataset.root) or dataset.root.startswith(root)):
        root = dataset.root
    memory["root"], has_parts = root, False
    with _json_file(out, selection) as add:
        for item in selection.for_training(account):
            path = (has_moved and item.file) or item.origin.path
            name = posixpath.relpath(path, root) if root else path  # files on a disk and in S3 share no folder
            add(name + part_suffix(item.origin.place), item)
            account.add(item)
            has_parts |= bool(item.origin.place)
    if has_parts:
        account.notes.append(
            "pages and frames have no image file, so the COCO file names images that do not exist. "
            "Export to a folder to have them written"
        )


@contextmanager
def _json_file(path: Path, selection: Selection, may_use_zero: bool = True) -> Iterator[Callable[[str, Item], None]]:
    """In ASCII, as pycocotools opens it in the system's encoding. Annotations wait in a file, not in memory."""
    classes, image_ids = selection.classes, selection.draft.memory.setdefault("image_ids", {})
    # COCO counts a plain list from 1, and CVAT takes the id 0 for no class.
    first = 0 if classes.are_own and (may_use_zero or 0 not in classes.ids.values()) else 1
    names = classes.names | {id_: name for id_, name in classes.spare.items() if name in classes.ids}
    categories = [{"id": id_ + first, "name": names[id_], "supercategory": ""} for id_ in sorted(names)]
    head = json.dumps({"info": {"description": DESCRIPTION}, "licenses": [], "categories": categories})
    images, box_ids = count(1), count(1)

    def add(file_name: str, item: Item) -> None:
        image_id, (width, height) = image_ids.setdefault(memory_key(item.origin), len(image_ids) + 1), item.size
        file.write(_item({"id": image_id, "file_name": file_name, "width": width, "height": height}, next(images)))
        for (name, box), box_id in zip(item.found, box_ids, strict=False):
            ids = {"id": box_id, "image_id": image_id, "category_id": classes.id_of(name) + first}
            annotations.write(_item(ids | _annotation(box, name), box_id))

    path.parent.mkdir(exist_ok=True)
    with path.open("w") as file, tempfile.TemporaryFile("w+", dir=selection.draft.scratch) as annotations:
        file.write(head.removesuffix("}") + ',\n"images": [')
        yield add
        file.write('],\n"annotations": [')
        annotations.seek(0)
        shutil.copyfileobj(annotations, file)
        file.write("]}\n")


def _item(fields: dict[str, Any], number: int) -> str:
    return ("\n" if number == 1 else ",\n") + json.dumps(fields)


def _annotation(box: Detection, name: str | None) -> dict[str, Any]:
    x1, y1, x2, y2 = box.coordinates
    return {
        "bbox": [round(value, 4) for value in (x1, y1, x2 - x1, y2 - y1)],
        "area": round(box.mask.area if box.mask else (x2 - x1) * (y2 - y1), 4),
        "iscrowd": 0,
        "segmentation": box.mask.to_coco() if box.mask else [],
        **({} if box.confidence is None else {"score": box.confidence}),
        **({} if box.label == name else {"text": box.label}),
        **({} if box.track_id is None else {"track_id": box.track_id, "attributes": {"track_id": box.track_id}}),
    }
