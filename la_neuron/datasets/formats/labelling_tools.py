"""Reads the files of CVAT, Pascal VOC and labelme. A shape that is no upright box has its bounds and a mask.

A damaged record raises whatever Python does, and the caller words it.
"""

import math
import re
from collections.abc import Hashable, Iterable
from functools import partial
from typing import Any
from xml.etree.ElementTree import Element

from la_neuron.core.results.masks import Mask, united
from la_neuron.core.storage.locations import part_suffix
from la_neuron.datasets.formats.truth import (
    Place,
    Size,
    TrueBox,
    TrueImage,
    TruthSet,
    bounds,
    ellipse,
    ellipse_bounds,
    mask_size,
    outline,
    png_pixels,
    stated_size,
    turned,
)
from la_neuron.datasets.sources.listing import VIDEO_SUFFIXES

NOT_OBJECTS = ("__ignore__", "_background_")  # labelme's


def _joined(pieces: Iterable[tuple[Hashable, TrueBox]]) -> list[TrueBox]:
    """The pieces of a group that share a label are one object. The group None is no group."""
    objects: dict[Hashable, TrueBox] = {}
    for number, (group, box) in enumerate(pieces):
        key = number if group is None else (group, box.label)
        if earlier := objects.get(key):
            mask = united(earlier.mask, box.mask) if earlier.mask and box.mask else earlier.mask or box.mask
            box = earlier._replace(place=bounds(earlier.place + box.place), mask=mask)
        objects[key] = box
    return list(objects.values())


def cvat_truth(root: Element, _name: str, with_masks: bool = False) -> TruthSet:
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
        size = stated_size(element.get("width"), element.get("height"))
        boxes = _joined(
            (
                shape.get("group_id") if shape.tag in ("polygon", "mask") and shape.get("group_id") != "0" else None,
                TrueBox(
                    shape.attrib["label"],
                    place,
                    text=shape.findtext("attribute[@name='text']", ""),
                    mask=_cvat_mask(shape, size) if with_masks else None,
                ),
            )
            for shape, places in shapes.items()
            for place in places
        )
        truth.images.append(TrueImage(name, boxes, size, folder=element.get("subset", "")))
    return truth


def _cvat_numbers(shape: Element, *keys: str) -> list[float]:
    return [float(at) for key in keys for at in re.split("[,;]", shape.attrib[key])]


def _cvat_mask(shape: Element, size: Size | None) -> Mask | None:
    numbers, degrees = partial(_cvat_numbers, shape), float(shape.get("rotation", 0))
    match shape.tag:
        case "box":
            return outline(turned(numbers("xtl", "ytl", "xbr", "ybr"), degrees))
        case "ellipse":
            x, y, across, down = numbers("cx", "cy", "rx", "ry")
            return outline(ellipse(x, y, across, down, degrees))
        case "polygon":
            return outline(numbers("points"))
        case "mask":  # its runs go along the rows of its bounds, so they are COCO's for the transposed patch
            left, top, width, height, *runs = map(int, numbers("left", "top", "width", "height", "rle"))
            patch = Mask.from_coco({"size": list(mask_size((width, height))), "counts": runs}).pixels().T
            return Mask.from_patch(patch, left, top, mask_size(size))
    return None


def _cvat_places(shape: Element) -> list[Place]:
    numbers = partial(_cvat_numbers, shape)
    match shape.tag:
        case "box":
            return [bounds(turned(numbers("xtl", "ytl", "xbr", "ybr"), float(shape.get("rotation", 0))))]
        case "ellipse":
            x, y, across, down = numbers("cx", "cy", "rx", "ry")
            return [ellipse_bounds(x, y, across, down, float(shape.get("rotation", 0)))]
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


def voc_truth(root: Element, name: str, with_masks: bool = False) -> TruthSet:
    """A difficult object need not be found, which is what a crowd box means too."""
    if root.find("imagesize") is not None or root.find("object/polygon/pt") is not None:
        raise ValueError("it is in the XML format of MIT's LabelMe, which is not read. Export it as COCO")
    image = TrueImage(name, [], stated_size(root.findtext("size/width"), root.findtext("size/height")))
    for each in root.iterfind("object"):
        is_difficult = each.findtext("difficult", "").strip().lower() in ("1", "true")
        for shape in (each, *each.iterfind("part")):
            label, corners = shape.findtext("name", "").strip(), _voc_corners(shape)
            mask = outline(_voc_polygon(shape)) or outline(corners) if with_masks else None
            image.boxes.append(TrueBox(label, bounds(corners), is_difficult, mask=mask))
    return TruthSet([image])


def _voc_polygon(shape: Element) -> Place:
    return tuple(float(each.text or "") for each in shape.iterfind("polygon/*"))


def _voc_corners(shape: Element) -> Place:
    def numbers(tag: str, *keys: str) -> list[float]:
        return [float(shape.findtext(f"{tag}/{key}", "")) for key in keys]

    if shape.find("robndbox") is not None:  # roLabelImg's
        x, y, width, height, angle = numbers("robndbox", "cx", "cy", "w", "h", "angle")
        return turned([x - width / 2, y - height / 2, x + width / 2, y + height / 2], math.degrees(angle))
    if shape.find("bndbox") is not None:
        degrees = float(shape.findtext("attributes/attribute[name='rotation']/value", 0))  # CVAT's
        return turned(numbers("bndbox", "xmin", "ymin", "xmax", "ymax"), degrees)
    if corners := _voc_polygon(shape):
        return corners
    raise ValueError(f"the object {shape.findtext('name')!r:.60} has no bndbox")


def labelme_truth(data: dict[str, Any], name: str, with_masks: bool = False) -> TruthSet:
    """X-AnyLabeling's files too, in which a rectangle's group is a track."""
    pieces, size = [], stated_size(data.get("imageWidth"), data.get("imageHeight"))
    for shape in (each for each in data["shapes"] if each["label"] not in NOT_OBJECTS):
        kind, corners = shape.get("shape_type") or "polygon", [at for point in shape["points"] for at in point]
        if kind == "circle":  # its centre, and a point on its edge
            (x, y), radius = corners[:2], math.dist(corners[:2], corners[2:])
            corners = [x - radius, y - radius, x + radius, y + radius]
        text = str(shape.get("description") or "")
        box = TrueBox(str(shape["label"]), bounds(corners), bool(shape.get("difficult")), text)
        box = box._replace(mask=_labelme_mask(shape, kind, corners, size)) if with_masks else box
        pieces.append((shape.get("group_id") if kind in ("polygon", "mask") else None, box))
    return TruthSet([TrueImage(name, _joined(pieces), size)])


def _labelme_mask(shape: dict[str, Any], kind: str, corners: list[float], size: Size | None) -> Mask | None:
    if kind == "circle":
        x1, y1, x2, y2 = corners
        return outline(ellipse((x1 + x2) / 2, (y1 + y2) / 2, (x2 - x1) / 2, (y2 - y1) / 2, 0))
    if kind == "mask" and shape.get("mask"):
        return Mask.from_patch(png_pixels(shape["mask"]), int(corners[0]), int(corners[1]), mask_size(size))
    return outline(corners) if kind in ("polygon", "rotation", "oriented_rectangle", "quadrilateral") else None
