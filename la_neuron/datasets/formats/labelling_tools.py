"""Labelling tools' own formats: reads Label Studio's, CVAT's, Pascal VOC and labelme, and writes Label Studio's.

A shape that is no upright box counts as its bounds. A damaged record raises whatever Python does; the caller words it.
"""

import base64
import io
import json
import math
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, quote, unquote, urlsplit
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np
from PIL import Image

from la_neuron.core.results.result import Result
from la_neuron.core.storage.locations import part_suffix
from la_neuron.datasets.formats.selection import Selection, new_folder
from la_neuron.datasets.formats.truth import (
    NO_LABEL,
    Place,
    Size,
    TrueBox,
    TrueImage,
    TruthSet,
    bounds,
    loose,
    turned_bounds,
    xml_safe,
)
from la_neuron.datasets.saved.doubt import faults_of, least_certainty
from la_neuron.datasets.saved.result_file import Origin
from la_neuron.datasets.saved.saved_run import SavedRun, reads_text
from la_neuron.datasets.sources.listing import VIDEO_SUFFIXES

PERCENT = 100
MOST_MASK_PIXELS = 2**28
NOT_OBJECTS = ("__ignore__", "_background_")  # labelme's

LOCAL_FILES = "/data/local-files/?d="  # and then the path from Label Studio's document root, which is / by default
MODEL_VERSION = "la-neuron"


def is_label_studio(data: object) -> bool:
    tasks = data if isinstance(data, list) else [data]
    return all(isinstance(each, dict) and each.keys() & {"data", "annotation_id", "image"} for each in tasks)


def label_studio_truth(tasks: Any, _name: str) -> TruthSet:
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
        if fault := "were skipped or have no submitted annotation" if regions is None else _add_boxes(image, regions):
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


def _add_boxes(image: TrueImage, regions: list[dict[str, Any]]) -> str | None:
    """Returns what is wrong, if not all of the regions can be read."""
    unlabelled, targets = set(), set()
    for region in regions:
        image.size = _size(region.get("original_width"), region.get("original_height")) or image.size
        place, labels, text = _region_place(region, image.size or (1, 1)), _labels(region), region.get("text", [])
        is_shape = "original_width" in region or (labels and region.get("type") != "relation")
        if is_shape and place is None:
            return f"have a shape that cannot be read ({region.get('type', 'of no type')!s:.40})"
        if place and not (len(place) == 2 and region.get("parentID")):  # a keypoint is a part of its parent
            text = " ".join(text) if isinstance(text, list) else text
            image.boxes += [TrueBox(label, place, text=text) for label in labels]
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


def _region_place(region: dict[str, Any], size: Size) -> Place | None:
    """As shares of the sides."""
    if points := region.get("points") or [(each["x"], each["y"]) for each in region.get("vertices", [])]:
        return bounds([at / PERCENT for point in points for at in point])
    if "rle" in region or "imageDataURL" in region:
        return _mask_bounds(_brush(region["rle"], size) if "rle" in region else _bitmask(region["imageDataURL"]))
    if "x" not in region:
        return None
    keys = ("x", "y", "radiusX", "radiusY") if "radiusX" in region else ("x", "y", "width", "height")
    if keys[-1] not in region:
        return bounds([_number(region, key) / PERCENT for key in "xy"])
    x, y, across, down = (_number(region, key) * side for key, side in zip(keys, size * 2, strict=True))
    degrees = float(region.get("rotation") or 0)
    if "radiusX" in region:
        box = _ellipse_bounds(x, y, across, down, degrees)
    else:
        box = turned_bounds((x, y, x + across, y + down), degrees, (x, y))
    return tuple(at / side / PERCENT for at, side in zip(box, size * 2, strict=True))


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


def _bitmask(url: str) -> np.ndarray:
    try:
        with Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])), formats=["PNG"]) as image:
            return np.asarray(image.getchannel("A"))
    except (OSError, SyntaxError, Image.DecompressionBombError):
        raise ValueError("a bitmask is no PNG image") from None


def _mask_bounds(mask: np.ndarray) -> Place | None:
    height, width = mask.shape
    xs, ys = (np.flatnonzero(mask.any(axis)).tolist() for axis in (0, 1))
    return (xs[0] / width, ys[0] / height, (xs[-1] + 1) / width, (ys[-1] + 1) / height) if xs else None


def _ellipse_bounds(x: float, y: float, across: float, down: float, degrees: float) -> Place:
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    across, down = math.hypot(across * cos, down * sin), math.hypot(across * sin, down * cos)
    return bounds((x - across, y - down, x + across, y + down))


def _centred_bounds(box: list[float], degrees: float) -> Place:
    return turned_bounds(box, degrees, ((box[0] + box[2]) / 2, (box[1] + box[3]) / 2))


def _joined(pieces: Iterable[tuple[Hashable, TrueBox]]) -> list[TrueBox]:
    """The pieces of a group that share a label are one object. The group None is no group."""
    objects: dict[Hashable, TrueBox] = {}
    for number, (group, box) in enumerate(pieces):
        key = number if group is None else (group, box.label)
        objects[key] = objects[key]._replace(place=bounds(objects[key].place + box.place)) if key in objects else box
    return list(objects.values())


def _number(region: dict[str, Any], key: str) -> float:
    try:
        return float(region[key])
    except (TypeError, ValueError, OverflowError):
        raise ValueError(f"a region's {key} should be a number, not {region[key]!r:.40}") from None


def cvat_truth(root: Element, _name: str) -> TruthSet:
    if root.find("track") is not None:
        raise ValueError("it is in CVAT's format for video. Export it as 'CVAT for images' or COCO")
    labels = [each for each in root.iterfind("meta//labels/label") if not each.findtext("parent")]  # or a joint's
    truth = TruthSet(classes=[each.findtext("name", "") for each in labels if each.findtext("type") != "tag"] or None)
    videos = {each.findtext("id"): each.findtext("source") for each in root.iterfind("meta//*[source]")}
    for element in root.iterfind("image"):
        name = element.attrib["name"]
        video = videos.get(element.get("task_id")) if len(videos) > 1 else next(iter(videos.values()), None)
        if (
            video
            and (frame := re.match(r"frame_(\d+)", name))
            and video.lower().endswith(tuple(VIDEO_SUFFIXES.split()))
        ):
            name = video + part_suffix({"frame": int(frame[1])})
        shapes = {each: _cvat_places(each) for each in element if each.tag != "tag" and each.get("outside") != "1"}
        if unread := [shape.tag for shape, places in shapes.items() if not places]:
            truth.left_out[f"have a shape that cannot be read ({unread[0]:.40})"].append(name)
            continue
        boxes = _joined(
            (
                shape.get("group_id") if shape.tag in ("polygon", "mask") and shape.get("group_id") != "0" else None,
                TrueBox(shape.attrib["label"], place, text=shape.findtext("attribute[@name='text']", "")),
            )
            for shape, places in shapes.items()
            for place in places
        )
        size = _size(element.get("width"), element.get("height"))
        truth.images.append(TrueImage(name, boxes, size, folder=element.get("subset", "")))
    return truth


def _cvat_places(shape: Element) -> list[Place]:
    def numbers(*keys: str) -> list[float]:
        return [float(at) for key in keys for at in re.split("[,;]", shape.attrib[key])]

    match shape.tag:
        case "box":
            return [_centred_bounds(numbers("xtl", "ytl", "xbr", "ybr"), float(shape.get("rotation", 0)))]
        case "ellipse":
            x, y, across, down = numbers("cx", "cy", "rx", "ry")
            return [_ellipse_bounds(x, y, across, down, float(shape.get("rotation", 0)))]
        case "polygon" | "polyline":
            return [bounds(numbers("points"))]
        case "points":
            points = numbers("points")
            return list(map(bounds, zip(points[0::2], points[1::2], strict=True)))
        case "mask":
            x, y, width, height = numbers("left", "top", "width", "height")
            return [bounds((x, y, x + width, y + height))]
        case "cuboid":
            corners = (corner + face for face in "12" for corner in ("tl", "bl", "tr", "br"))
            return [bounds(numbers(*(axis + corner for corner in corners for axis in "xy")))]
        case "skeleton":
            joints = [each for each in shape.iterfind("points") if each.get("outside") != "1"]
            return [bounds([at for each in joints for at in _cvat_places(each)[0]])] if joints else []
    return []


def voc_truth(root: Element, name: str) -> TruthSet:
    """A difficult object need not be found, which is what a crowd box means too."""
    if root.find("imagesize") is not None or root.find("object/polygon/pt") is not None:
        raise ValueError("it is in the XML format of MIT's LabelMe, which is not read. Export it as COCO")
    image = TrueImage(name, [], _size(root.findtext("size/width"), root.findtext("size/height")))
    for each in root.iterfind("object"):
        is_difficult = each.findtext("difficult", "").strip().lower() in ("1", "true")
        for shape in (each, *each.iterfind("part")):
            image.boxes.append(TrueBox(shape.findtext("name", "").strip(), _voc_place(shape), is_difficult))
    return TruthSet([image])


def _voc_place(shape: Element) -> Place:
    def numbers(tag: str, *keys: str) -> list[float]:
        return [float(shape.findtext(f"{tag}/{key}", "")) for key in keys]

    if shape.find("robndbox") is not None:  # roLabelImg's
        x, y, width, height, angle = numbers("robndbox", "cx", "cy", "w", "h", "angle")
        return _centred_bounds([x - width / 2, y - height / 2, x + width / 2, y + height / 2], math.degrees(angle))
    if shape.find("bndbox") is not None:
        degrees = float(shape.findtext("attributes/attribute[name='rotation']/value", 0))  # CVAT's
        return _centred_bounds(numbers("bndbox", "xmin", "ymin", "xmax", "ymax"), degrees)
    if corners := [float(each.text or "") for each in shape.iterfind("polygon/*")]:
        return bounds(corners)
    raise ValueError(f"the object {shape.findtext('name')!r:.60} has no bndbox")


def labelme_truth(data: dict[str, Any], name: str) -> TruthSet:
    """X-AnyLabeling's files too, in which a rectangle's group is a track."""
    pieces = []
    for shape in (each for each in data["shapes"] if each["label"] not in NOT_OBJECTS):
        kind, corners = shape.get("shape_type") or "polygon", [at for point in shape["points"] for at in point]
        if kind == "circle":  # its centre, and a point on its edge
            (x, y), radius = corners[:2], math.dist(corners[:2], corners[2:])
            corners = [x - radius, y - radius, x + radius, y + radius]
        text = str(shape.get("description") or "")
        box = TrueBox(str(shape["label"]), bounds(corners), bool(shape.get("difficult")), text)
        pieces.append((shape.get("group_id") if kind in ("polygon", "mask") else None, box))
    return TruthSet([TrueImage(name, _joined(pieces), _size(data.get("imageWidth"), data.get("imageHeight")))])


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
        yield region | {"from_name": control, "type": kind, "value": place | {kind: [xml_safe(names[each.class_id])]}}
        if reads_text(origin):
            yield region | {"from_name": "text", "type": "textarea", "value": place | {"text": [each.label]}}


def _config(labels: list[str], is_pointing: bool, run: SavedRun) -> str:
    view = ElementTree.Element("View")
    controls = {"label": "RectangleLabels"} if run.boxes or not is_pointing else {}
    for name, tag in (controls | ({"point": "KeyPointLabels"} if is_pointing else {})).items():
        control = ElementTree.SubElement(view, tag, name=name, toName="image")
        control.extend(ElementTree.Element("Label", value=xml_safe(label)) for label in labels)
    if run.reads_text:
        shown = {"perRegion": "true", "displayMode": "region-list", "editable": "true", "maxSubmissions": "1"}
        ElementTree.SubElement(view, "TextArea", shown, name="text", toName="image")
    ElementTree.SubElement(view, "Image", name="image", value="$image", zoom="true")
    ElementTree.indent(view)
    return ElementTree.tostring(view, "unicode") + "\n"
