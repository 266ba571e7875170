"""Labelling tools' own formats: reads Label Studio's, CVAT's, Pascal VOC and labelme, and writes Label Studio's.

A shape that is no upright box counts as its bounds. A damaged record raises whatever Python does; the caller words it.
"""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, quote, unquote, urlsplit
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from la_neuron.core.results.result import Result
from la_neuron.core.storage.locations import part_suffix
from la_neuron.datasets.formats.selection import Selection, new_folder
from la_neuron.datasets.formats.truth import Place, Size, TrueBox, TrueImage, TruthSet, bounds, turned_bounds
from la_neuron.datasets.saved.doubt import faults_of, least_certainty
from la_neuron.datasets.saved.result_file import Origin
from la_neuron.datasets.saved.saved_run import SavedRun, reads_text

LABEL_KEYS = ("rectanglelabels", "polygonlabels", "keypointlabels", "labels")
PERCENT = 100
OTHER_SHAPES = "shapes with no label, or of a kind that gives no box"

LOCAL_FILES = "/data/local-files/?d="  # and then the path from Label Studio's document root, which is / by default
MODEL_VERSION = "la-neuron"


def is_label_studio(data: object) -> bool:
    tasks = data if isinstance(data, list) else [data]
    return all(isinstance(each, dict) and each.keys() & {"data", "annotation_id", "image"} for each in tasks)


def label_studio_truth(tasks: Any, _name: str) -> TruthSet:
    """From the export that it calls JSON, or from JSON-MIN. A task's predictions are never truth."""
    truth = TruthSet()
    for task in _latest_rows(tasks if isinstance(tasks, list) else [tasks]):
        data, regions = task.get("data", task), _regions(task)
        if regions is None:
            truth.unread["tasks that were skipped or have no submitted annotation"] += 1
            continue
        url = data.get("image") or next(each for each in data.values() if isinstance(each, str) and "/" in each)
        address = urlsplit(url)
        name = parse_qs(address.query)["d"][0] if address.query.startswith("d=") else unquote(address.path)
        image = TrueImage(name, [], is_relative=True)
        image.content = (data["sha256"], part_suffix(data)) if isinstance(data.get("sha256"), str) else None
        for region in regions:
            image.size = _size(region.get("original_width"), region.get("original_height")) or image.size
            label = next((region[key] for key in LABEL_KEYS if region.get(key)), None)
            label = label[0] if isinstance(label, list) else label
            if isinstance(label, str) and (place := _region_place(region, image.size or (1, 1))):
                text = region.get("text", [])
                image.boxes.append(TrueBox(label, place, text=" ".join(text) if isinstance(text, list) else text))
            elif "original_width" in region:  # and so not a choice about the whole image
                truth.unread[OTHER_SHAPES] += 1
        truth.images.append(image)
    return truth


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


def _region_place(region: dict[str, Any], size: Size) -> Place | None:
    if "points" in region:
        return bounds([at / PERCENT for point in region["points"] for at in point])
    if "x" not in region or "radiusX" in region:
        return None
    if "height" not in region:
        return bounds([_number(region, key) / PERCENT for key in "xy"])
    x, y, width, height = (
        _number(region, key) * side for key, side in zip(("x", "y", "width", "height"), size * 2, strict=True)
    )
    box = turned_bounds((x, y, x + width, y + height), float(region.get("rotation") or 0), (x, y))
    return tuple(at / side / PERCENT for at, side in zip(box, size * 2, strict=True))


def _number(region: dict[str, Any], key: str) -> float:
    try:
        return float(region[key])
    except (TypeError, ValueError, OverflowError):
        raise ValueError(f"a region's {key} should be a number, not {region[key]!r:.40}") from None


def cvat_truth(root: Element, _name: str) -> TruthSet:
    if root.find("track") is not None:
        raise ValueError("it is in CVAT's format for video. Export it as 'CVAT for images' or COCO")
    truth = TruthSet(classes=[each.text or "" for each in root.iterfind("meta//labels/label/name")] or None)
    for element in root.iterfind("image"):
        image = TrueImage(element.attrib["name"], [], _size(element.get("width"), element.get("height")))
        for shape in (each for each in element if each.tag != "tag"):
            places, text = list(_cvat_places(shape)), shape.findtext("attribute[@name='text']", "")
            image.boxes += [TrueBox(shape.attrib["label"], place, text=text) for place in places]
            truth.unread[OTHER_SHAPES] += not places
        truth.images.append(image)
    return truth


def _cvat_places(shape: Element) -> Iterator[Place]:
    def numbers(*keys: str) -> list[float]:
        return [float(at) for key in keys for at in re.split("[,;]", shape.attrib[key])]

    if shape.tag == "box":
        x1, y1, x2, y2 = box = numbers("xtl", "ytl", "xbr", "ybr")
        yield turned_bounds(box, float(shape.get("rotation", 0)), ((x1 + x2) / 2, (y1 + y2) / 2))
    elif shape.tag == "polygon":
        yield bounds(numbers("points"))
    elif shape.tag == "points":
        points = numbers("points")
        yield from map(bounds, zip(points[0::2], points[1::2], strict=True))
    elif shape.tag == "mask":
        x, y, width, height = numbers("left", "top", "width", "height")
        yield bounds((x, y, x + width, y + height))


def voc_truth(root: Element, name: str) -> TruthSet:
    """A difficult object need not be found, which is what a crowd box means too."""
    image = TrueImage(name, [], _size(root.findtext("size/width"), root.findtext("size/height")))
    for each in root.iterfind("object"):
        place = bounds([float(each.findtext(f"bndbox/{key}", "")) for key in ("xmin", "ymin", "xmax", "ymax")])
        image.boxes.append(TrueBox(each.findtext("name", ""), place, each.findtext("difficult") == "1"))
    return TruthSet([image])


def labelme_truth(data: dict[str, Any], name: str) -> TruthSet:
    image = TrueImage(name, [], _size(data.get("imageWidth"), data.get("imageHeight")))
    for shape in data["shapes"]:
        corners = [at for point in shape["points"] for at in point]
        if shape.get("shape_type") == "circle":  # its centre, and a point on its edge
            (x, y), radius = corners[:2], math.dist(corners[:2], corners[2:])
            corners = [x - radius, y - radius, x + radius, y + radius]
        image.boxes.append(TrueBox(str(shape["label"]), bounds(corners)))
    return TruthSet([image])


def _size(width: Any, height: Any) -> Size | None:
    size = float(width or 0), float(height or 0)
    return size if all(0 < side < 2**31 for side in size) else None


def write_label_studio(selection: Selection, out: Path) -> int:
    local = LOCAL_FILES + quote(bytes(out.resolve() / "images").lstrip(b"/"))
    prefix = selection.options.image_url or (f"{selection.address}/images" if selection.address else local)
    names = {id_: name for name, id_ in selection.class_ids.items()}
    # A stray point among boxes is a broken box, and a second control for it would spoil Label Studio's COCO export.
    count, is_pointing = 0, selection.run.points > selection.run.boxes
    with new_folder(out, selection) as folder, (folder.path / "tasks.json").open("w") as tasks:
        tasks.write("[")
        for count, source in enumerate(selection.with_sources(selection.for_training(with_points=is_pointing)), 1):
            name = folder.save_image(source).name
            # Label Studio opens an s3:// address as it stands, and leaves any other to the browser.
            url = f"{prefix.rstrip('/')}/{name if prefix.startswith('s3://') else quote(name)}"
            tasks.write(("\n" if count == 1 else ",\n") + json.dumps(_task(url, source.origin, source.result, names)))
        tasks.write("\n]\n")
        selection.refuse_empty(count)
        config = _config([names[id_] for id_ in sorted(names)], is_pointing, selection.run)
        (folder.path / "label_config.xml").write_text(config, encoding="utf-8", errors="xmlcharrefreplace")
    return count


def _task(url: str, origin: Origin, result: Result, names: dict[int, str]) -> dict[str, Any]:
    """Label Studio hands `data` back with the corrections, so the hash in it finds the image again."""
    source = origin.image.encode(errors="backslashreplace").decode()
    data = {
        "image": url,
        "source": source,
        "sha256": origin.sha256,
        **origin.place,
        "doubt": ", ".join(faults_of(result)) or "no fault",
    }
    prediction = {"model_version": MODEL_VERSION, "result": list(_predicted_regions(origin, result, names))}
    certainty = least_certainty(result)
    return {"data": data, "predictions": [prediction | ({} if certainty is None else {"score": certainty})]}


def _predicted_regions(origin: Origin, result: Result, names: dict[int, str]) -> Iterator[dict[str, Any]]:
    width, height = result.image_size
    for number, each in enumerate(result):
        assert each.class_id is not None
        x, y, *end = (at * PERCENT / side for at, side in zip(each.coordinates, result.image_size * 2, strict=False))
        control, kind = ("point", "keypointlabels") if each.is_point else ("label", "rectanglelabels")
        place = {"x": x, "y": y} | ({"width": end[0] - x, "height": end[1] - y, "rotation": 0} if end else {"width": 1})
        region = {"id": f"r{number}", "to_name": "image", "original_width": width, "original_height": height}
        region |= {"image_rotation": 0} | ({} if each.confidence is None else {"score": each.confidence})
        if each.label != names[each.class_id] and not reads_text(origin):
            region["meta"] = {"text": [each.label]}  # the model's own words for a box of no class
        yield region | {"from_name": control, "type": kind, "value": place | {kind: [names[each.class_id]]}}
        if reads_text(origin):
            yield region | {"from_name": "text", "type": "textarea", "value": place | {"text": [each.label]}}


def _config(labels: list[str], is_pointing: bool, run: SavedRun) -> str:
    view = ElementTree.Element("View")
    controls = {"label": "RectangleLabels"} if run.boxes or not is_pointing else {}
    for name, tag in (controls | ({"point": "KeyPointLabels"} if is_pointing else {})).items():
        control = ElementTree.SubElement(view, tag, name=name, toName="image")
        control.extend(ElementTree.Element("Label", value=label) for label in labels)
    if run.reads_text:
        shown = {"perRegion": "true", "displayMode": "region-list", "editable": "true", "maxSubmissions": "1"}
        ElementTree.SubElement(view, "TextArea", shown, name="text", toName="image")
    ElementTree.SubElement(view, "Image", name="image", value="$image", zoom="true")
    ElementTree.indent(view)
    return ElementTree.tostring(view, "unicode") + "\n"
