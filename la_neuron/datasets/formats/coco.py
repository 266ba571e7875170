"""COCO and LVIS annotation files."""

import json
import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import AliasChoices, ConfigDict, Field

from la_neuron.core.errors import InputError
from la_neuron.core.results.record import Pixel
from la_neuron.core.storage.files import failing_as
from la_neuron.core.storage.text import decode_text
from la_neuron.core.validation import Schema, validated
from la_neuron.datasets.formats.truth_set import TrueBox, TrueImage, TruthSet, turned_bounds

Id = int | str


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
        if "image_id" not in record or "category_id" not in record or "bbox" not in record:
            return record
        box, ids = record["bbox"], (record["image_id"], record["category_id"])
        if not isinstance(box, list) or [type(at) in (int, float) for at in box] != [True] * 4:
            box = _box_from_text(box, f"the bbox of an annotation for the image id {ids[0]!r:.40} in {name}")
        cvats = record["attributes"] if isinstance(record.get("attributes"), dict) else {}
        text = record.get("text") or cvats.get("text", "")
        return *ids, tuple(box), record.get("iscrowd") or 0, text, cvats.get("rotation") or 0

    with failing_as(f"read {name}"):
        try:
            return json.loads(decode_text(path.read_bytes()), object_hook=lean)
        except InputError:
            raise
        except (ValueError, RecursionError) as cause:
            raise InputError(f"{name} holds no annotations: it is not valid JSON ({cause})") from None


def _box_from_text(box: Any, subject: str) -> tuple[float, ...]:
    with suppress(TypeError, ValueError, OverflowError):
        if isinstance(box, list) and len(box) == 4:
            return tuple(map(float, box))
    raise InputError(f"{subject} should be four numbers, x, y, width and height, not {box!r:.60}")


def coco_document(data: object, name: str) -> CocoDocument:
    document = validated(CocoDocument, data, InputError, f"{name} is not a valid COCO or LVIS annotation file")
    images, categories = {each.id for each in document.images}, {each.id for each in document.categories}
    for kind, records in (("images", document.images), ("categories", document.categories)):
        for id_, count in Counter(each.id for each in records).most_common(1):
            if count > 1:
                raise InputError(f"{name} gives {count} {kind} the same id, {id_!r:.40}")
    if stray := {each.image_id for each in document.annotations} - images:
        hint = ". One id is text and the other a number" if str(id_ := stray.pop()) in map(str, images) else ""
        raise InputError(f"{name} has a box for the image id {id_!r:.40}, but no such image{hint}")
    used = {each.category_id for each in document.annotations}
    for image in document.images:
        used.update(image.neg_category_ids or (), image.not_exhaustive_category_ids)
    if stray := used - categories:
        raise InputError(f"{name} uses the category id {stray.pop()!r:.40}, but has no such category")
    return document


def coco_truth(document: CocoDocument) -> TruthSet:
    """It empties the document's annotations as it goes, so that they are never held twice."""
    names, is_lvis = {each.id: sys.intern(each.name) for each in document.categories}, document.is_lvis
    images = {}
    # In the order of their ids, which is how pycocotools ranks equal scores.
    for each in sorted(document.images, key=lambda each: (isinstance(each.id, str), each.id)):
        size = (each.width, each.height) if each.width and each.height else None
        images[each.id] = TrueImage(each.file_name, [], size)
    document.annotations.reverse()
    while document.annotations:
        image_id, category_id, (x, y, width, height), is_crowd, text, rotation = document.annotations.pop()
        place = turned_bounds((x, y, x + width, y + height), rotation, (x + width / 2, y + height / 2))
        text = text if isinstance(text, str) else ""
        images[image_id].boxes.append(TrueBox(names[category_id], place, is_crowd and not is_lvis, text))
    for each in document.images if is_lvis else []:
        image, absent = images[each.id], (names[id_] for id_ in each.neg_category_ids or [])
        image.judged = frozenset([*absent, *(box.label for box in image.boxes)])
        image.not_exhaustive = frozenset(names[id_] for id_ in each.not_exhaustive_category_ids)
    return TruthSet(list(images.values()), list(names.values()))
