"""Label Studio: reads its JSON exports, and writes its tasks. A damaged record raises whatever Python does."""

import io
import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import cycle
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, quote, unquote, urlsplit
from xml.etree import ElementTree

import numpy as np

from la_neuron.core.results.masks import Mask
from la_neuron.core.storage.locations import part_suffix
from la_neuron.core.storage.s3 import is_remote
from la_neuron.datasets.formats.folder import new_folder
from la_neuron.datasets.formats.selection import Selection
from la_neuron.datasets.formats.truth import (
    MOST_MASK_PIXELS,
    NO_LABEL,
    Place,
    Size,
    TrueBox,
    TrueImage,
    TruthSet,
    bounds,
    ellipse,
    ellipse_bounds,
    loose,
    outline,
    png_pixels,
    stated_size,
    turned,
    xml_safe,
)
from la_neuron.datasets.saved.doubt import faults_of, least_certainty
from la_neuron.datasets.saved.items import Item

PERCENT = 100

LOCAL_FILES = "/data/local-files/?d="  # and then the path from Label Studio's document root, which is / by default
MODEL_VERSION = "la-neuron"


def is_label_studio(data: object) -> bool:
    tasks = data if isinstance(data, list) else [data]
    return all(isinstance(each, dict) and each.keys() & {"data", "annotation_id", "image"} for each in tasks)


def label_studio_truth(tasks: Any, _name: str, with_masks: bool = False) -> TruthSet:
    """From the export that it calls JSON, or from JSON-MIN. A task's predictions are never truth."""
    truth, lists = TruthSet(), dict[tuple[str, ...], list[TrueImage]]()
    for task in _latest_rows(tasks if isinstance(tasks, list) else [tasks]):
        data, regions = task.get("data", task), _regions(task)
        url = data.get("image") or next(each for each in data.values() if isinstance(each, str) and "/" in each)
        if not isinstance(url, str):
            raise ValueError("a task has several images. Only tasks of one image are read")
        address = urlsplit(url)
        name = parse_qs(address.query)["d"][0] if address.query.startswith("d=") else unquote(address.path)
        image = TrueImage(name, [], is_relative=True)
        image.content = (data["sha256"], part_suffix(data)) if isinstance(data.get("sha256"), str) else None
        offered = _offered(data.get("classes"))
        listing = lists.setdefault(offered, [])
        truth.predicted.update([] if offered else _predicted_labels(task))
        unsubmitted = "were skipped or have no submitted annotation"
        if fault := unsubmitted if regions is None else _add_boxes(image, regions, with_masks):
            truth.left_out[fault].append(name)
        else:
            truth.images.append(image)
            listing.append(image)
    lists.pop((), None)
    if classes := list(dict.fromkeys(name for offered in lists for name in offered)):
        known = set(map(loose, classes))
        added = {label for label in truth.all_classes() if loose(label) not in known}  # by the reviewer
        truth.predicted |= added
        for offered, images in lists.items():
            judged = frozenset([*offered, *added])
            for image in images:
                image.judged = judged
        truth.classes = classes if all(each.judged is not None for each in truth.images) else None
    return truth


def _offered(classes: Any) -> tuple[str, ...]:
    """What our tasks asked the reviewer about. In other tasks the key may mean anything."""
    with suppress(ValueError):
        classes = json.loads(classes) if isinstance(classes, str) else classes
    return tuple(classes) if isinstance(classes, list) and all(isinstance(each, str) for each in classes) else ()


def _predicted_labels(task: dict[str, Any]) -> Iterator[str]:
    """Some exports give a prediction only by its id, and as a part of the annotation that started from it."""
    predictions = [*(task.get("predictions") or []), *(each.get("prediction") for each in task.get("annotations", []))]
    for prediction in (each for each in predictions if isinstance(each, dict)):
        yield from (label for part in prediction.get("result") or [] for label in _labels(part.get("value", {})))


def _labels(region: dict[str, Any]) -> list[str]:
    found = (each for key, each in region.items() if key.endswith("labels") and each)
    labels = (label for each in found for label in (each if isinstance(each, list) else [each]))
    return list(dict.fromkeys(label for label in labels if isinstance(label, str)))


def _add_boxes(image: TrueImage, regions: list[dict[str, Any]], with_masks: bool) -> str | None:
    """Returns what is wrong, if not all of the regions can be read."""
    unlabelled, targets = set(), set()
    for region in regions:
        image.size = stated_size(region.get("original_width"), region.get("original_height")) or image.size
        place, mask = _region_shape(region, image.size or (1, 1))
        labels, text = _labels(region), region.get("text", [])
        is_shape = "original_width" in region or (labels and region.get("type") != "relation")
        if is_shape and place is None:
            return f"have a shape that cannot be read ({region.get('type', 'of no type')!s:.40})"
        if place and not (len(place) == 2 and region.get("parentID")):  # a keypoint is a part of its parent
            text = " ".join(text) if isinstance(text, list) else text
            image.boxes += [TrueBox(label, place, text=text, mask=mask if with_masks else None) for label in labels]
            unlabelled |= set() if labels else {place}
            targets.add(region.get("to_name"))
    if unlabelled - {box.place for box in image.boxes}:  # JSON-MIN gives a shape and its label apart
        return NO_LABEL
    return "share their task with another image" if len(targets) > 1 else None


def _latest_rows(tasks: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """JSON-MIN has a row for each annotation, and not for each task."""
    rows: dict[object, dict[str, Any]] = {}
    for number, row in enumerate(tasks):
        key = (row.get("id"), row.get("image")) if "annotation_id" in row and "id" in row else number
        rows[key] = max(row, rows.get(key, row), key=lambda each: each.get("updated_at") or "")
    return list(rows.values())


def _regions(task: dict[str, Any]) -> list[dict[str, Any]] | None:
    """Of the annotation that is marked as ground truth, or else the last. A region's parts share an id."""
    if "data" not in task:
        lists = (each for each in task.values() if isinstance(each, list))
        found = [region for each in lists for region in each if isinstance(region, dict)]
        return found if found or task.get("annotation_id") else None
    submitted = [each for each in task.get("annotations", []) if not each.get("was_cancelled")]
    if not submitted:
        return None
    regions: dict[object, dict[str, Any]] = defaultdict(dict)
    chosen = max(reversed(submitted), key=lambda each: (bool(each.get("ground_truth")), each.get("updated_at") or ""))
    for number, part in enumerate(chosen["result"]):
        regions[part.get("id", number)] |= part | part.get("value", {})
    return list(regions.values())


def _region_shape(region: dict[str, Any], size: Size) -> tuple[Place | None, Mask | None]:
    """Its bounds and its mask. Bounds and polygons are shares of the sides."""
    if points := region.get("points") or [(each["x"], each["y"]) for each in region.get("vertices", [])]:
        shares = [at / PERCENT for point in points for at in point]
        return bounds(shares), outline(shares) if "points" in region or region.get("closed") else None
    if "rle" in region or "imageDataURL" in region:
        mask = Mask.from_pixels(
            _brush(region["rle"], size) if "rle" in region else png_pixels(region["imageDataURL"], "A")
        )
        return _shares(mask.bounds() or (), mask.size) or None, mask
    if "x" not in region:
        return None, None
    keys = ("x", "y", "radiusX", "radiusY") if "radiusX" in region else ("x", "y", "width", "height")
    if keys[-1] not in region:
        return bounds([_number(region, key) / PERCENT for key in "xy"]), None
    x, y, across, down = (_number(region, key) * side for key, side in zip(keys, size * 2, strict=True))
    degrees = float(region.get("rotation") or 0)
    if "radiusX" in region:
        box, corners = ellipse_bounds(x, y, across, down, degrees), ellipse(x, y, across, down, degrees)
    else:
        box = bounds(corners := turned((x, y, x + across, y + down), degrees, (x, y)))
    return _shares(box, size, PERCENT), outline(_shares(corners, size, PERCENT))


def _shares(corners: Place, size: Size, unit: int = 1) -> Place:
    return tuple(at / side / unit for at, side in zip(corners, cycle(size)))


def _brush(rle: list[int], size: Size) -> np.ndarray:
    """Label Studio's own run lengths, packed in bits, of the RGBA pixels row by row."""
    bits = io.StringIO("".join(f"{byte:08b}" for byte in bytes(iter(rle))))

    def number(length: int) -> int:
        return int(bits.read(length), 2)

    count, value_bits, run_bits = number(32), number(5) + 1, [number(4) + 1 for _ in range(4)]
    if count != 4 * size[0] * size[1] or count > 4 * MOST_MASK_PIXELS:
        raise ValueError("a brush mask does not have the size of its image")
    values = bytearray()
    while len(values) < count:
        is_repeat, length = number(1), number(run_bits[number(2)]) + 1
        values += (
            bytes([number(value_bits)]) * length if is_repeat else bytes(number(value_bits) for _ in range(length))
        )
    return np.frombuffer(values, np.uint8)[3:count:4].reshape(int(size[1]), -1)


def _number(region: dict[str, Any], key: str) -> float:
    try:
        return float(region[key])
    except (TypeError, ValueError, OverflowError):
        raise ValueError(f"a region's {key} should be a number, not {region[key]!r:.40}") from None


def write_label_studio(selection: Selection, out: Path) -> None:
    images = f"{selection.out.rstrip('/')}/images"
    local = LOCAL_FILES + quote(bytes(Path(images).resolve()).lstrip(b"/"))
    prefix = selection.options.image_url or (images if is_remote(images) else local)
    # A stray point among boxes is a broken box, and a second control for it would spoil Label Studio's COCO export.
    is_pointing = selection.is_pointing
    with new_folder(out, selection, adds=True) as folder, (out / "tasks.json").open("w") as tasks:
        tasks.write("[")
        for count, source in enumerate(selection.with_sources(selection.for_training(selection.account, is_pointing))):
            name = folder.save_image(source).name
            # Label Studio opens an s3:// address as it stands, and leaves any other to the browser.
            url = f"{prefix.rstrip('/')}/{name if is_remote(prefix) else quote(name)}"
            tasks.write((",\n" if count else "\n") + json.dumps(_task(url, source.item, selection)))
        tasks.write("\n]\n")
    (out / "label_config.xml").write_text(_config(is_pointing, selection), encoding="utf-8")


def _task(url: str, item: Item, selection: Selection) -> dict[str, Any]:
    """Label Studio hands `data` back with the corrections, so it tells the image and the classes that were offered."""
    data = {
        "image": url,
        "source": item.origin.path.rpartition("/")[2].encode(errors="backslashreplace").decode(),
        "sha256": item.origin.sha256,
        **item.origin.place,
        "classes": json.dumps(item.verdicts.classes),
        "doubt": ", ".join(faults_of(item.result)) or "no fault",
    }
    prediction = {"model_version": MODEL_VERSION, "result": list(_predicted_regions(item, selection))}
    certainty = least_certainty(item.result)
    return {"data": data, "predictions": [prediction | ({} if certainty is None else {"score": certainty})]}


def _predicted_regions(item: Item, selection: Selection) -> Iterator[dict[str, Any]]:
    width, height = item.size
    for number, (name, each) in enumerate(item.found):
        x, y, *end = (at * PERCENT / side for at, side in zip(each.coordinates, item.size * 2, strict=False))
        control, kind = ("point", "keypointlabels") if each.is_point else ("label", "rectanglelabels")
        place = {"x": x, "y": y} | ({"width": end[0] - x, "height": end[1] - y, "rotation": 0} if end else {"width": 1})
        region = {"id": f"r{number}", "to_name": "image", "original_width": width, "original_height": height}
        region |= {"image_rotation": 0} | ({} if each.confidence is None else {"score": each.confidence})
        if each.label != name and not selection.reads_text(name):
            region["meta"] = {"text": [each.label]}  # the model's own words for a box of no class
        yield region | {"from_name": control, "type": kind, "value": place | {kind: [xml_safe(name or "")]}}
        if selection.reads_text(name):
            yield region | {"from_name": "text", "type": "textarea", "value": place | {"text": [each.label]}}


def _config(is_pointing: bool, selection: Selection) -> str:
    view, labels = ElementTree.Element("View"), selection.classes.names.values()
    controls = {"label": "RectangleLabels"} if selection.dataset.boxes or not is_pointing else {}
    for name, tag in (controls | ({"point": "KeyPointLabels"} if is_pointing else {})).items():
        control = ElementTree.SubElement(view, tag, name=name, toName="image")
        control.extend(ElementTree.Element("Label", value=xml_safe(label)) for label in labels)
    if any(map(selection.reads_text, labels)):
        shown = {"perRegion": "true", "displayMode": "region-list", "editable": "true", "maxSubmissions": "1"}
        ElementTree.SubElement(view, "TextArea", shown, name="text", toName="image")
    ElementTree.SubElement(view, "Image", name="image", value="$image", zoom="true")
    ElementTree.indent(view)
    return ElementTree.tostring(view, "unicode") + "\n"
