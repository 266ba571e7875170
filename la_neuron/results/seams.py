"""Joins what overlapping tiles found, and what the whole image's pass found, into one set without doubles."""

import math
from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np

from la_neuron.inputs.tiles import Region
from la_neuron.results.detection import WHOLE_IMAGE_SHARE, Detection
from la_neuron.results.merging import areas, intersections, iou

EDGE_SHARE = 0.03  # of a tile: a box that ends this near an inner edge may have been cut by it
SAME_OBJECT = 0.4  # IoU of two tiles' boxes, within the part of the image that both tiles see
COVERED = 0.6  # of a box's area
SAME_POINT_SHARE = 0.08  # of a tile


@dataclass(frozen=True)
class Sighting:
    detection: Detection
    region: Region


def merge_tiles(
    sightings: list[Sighting], overview: list[Detection], size: tuple[int, int], tile: int
) -> list[Detection]:
    """`overview` is the whole image's own answer. It supplies the objects that are too large for any tile."""
    groups: dict[tuple[str, bool], tuple[list[Sighting], list[Detection]]] = defaultdict(lambda: ([], []))
    for sighting in sightings:
        groups[sighting.detection.label, sighting.detection.is_point][0].append(sighting)
    for detection in overview:
        groups[detection.label, detection.is_point][1].append(detection)
    merged = []
    for (_, is_point), (seen, large) in groups.items():
        if is_point:
            merged += _merge_points(seen) or large
        else:
            merged += _merge_boxes(seen, large, size, tile)
    return merged


def _merge_boxes(seen: list[Sighting], overview: list[Detection], size: tuple[int, int], tile: int) -> list[Detection]:
    far = _boxes(overview)
    support = _boxes([each for each in overview if not each.whole_image])
    # A box over a whole tile usually stands for "nothing here", unless the whole image shows an object there.
    seen = [each for each in seen if not each.detection.whole_image or _is_covered(each.detection, support)]
    objects = [_joined(group, size) for group in _same_objects(seen, size)]
    near = _boxes([detection for detection, _ in objects])
    overlap = iou(far, near)
    kept, replaced = [], np.zeros(len(objects), bool)
    in_pieces = np.array([not whole for _, whole in objects], bool)
    for box, detection, overlaps in zip(far, overview, overlap, strict=True):
        if (overlaps[~in_pieces] >= SAME_OBJECT).any():
            continue
        pieces = in_pieces & (intersections(box[None], near)[0] >= COVERED * areas(near))
        spans_tiles = (box[2:] - box[:2] > tile * (1 - 2 * EDGE_SHARE)).any()
        if spans_tiles or (overlaps[pieces] >= SAME_OBJECT).any():
            kept.append(detection)
            replaced |= pieces
    return [detection for (detection, _), gone in zip(objects, replaced, strict=True) if not gone] + kept


def _same_objects(seen: list[Sighting], size: tuple[int, int]) -> list[list[Sighting]]:
    """Groups the sightings of one object, likeliest pairs first. Two boxes from one tile are two objects."""
    boxes = _boxes([each.detection for each in seen])
    regions = np.array([each.region for each in seen], float).reshape(-1, 4)
    cut = np.array([_is_cut(each, size) for each in seen], bool)
    pairs = []
    for first in range(len(seen)):
        margin = EDGE_SHARE * (regions[first, 2:] - regions[first, :2]).max()
        reach = boxes[first] + margin * np.array([-1, -1, 1, 1])
        for second in (first + 1 + np.flatnonzero(intersections(reach[None], boxes[first + 1 :])[0] > 0)).tolist():
            pair = [first, second]
            shared = np.concatenate([regions[pair, :2].max(axis=0), regions[pair, 2:].min(axis=0)])
            likeness = _likeness(boxes[pair], cut[pair], shared, margin)
            if likeness >= SAME_OBJECT:
                pairs.append((likeness, first, second))
    group_of = [[index] for index in range(len(seen))]
    for _, first, second in sorted(pairs, reverse=True):
        ours, theirs = group_of[first], group_of[second]
        if not {seen[index].region for index in ours} & {seen[index].region for index in theirs}:
            ours += theirs
            for index in theirs:
                group_of[index] = ours
    return [[seen[index] for index in group] for at, group in enumerate(group_of) if group[0] == at]


def _likeness(pair: np.ndarray, cut: np.ndarray, shared: np.ndarray, margin: float) -> float:
    if not cut.any():
        return float(iou(pair[:1], pair[1:])[0, 0])
    if cut.all():  # compare the two only where both tiles see, which is a thin band if they barely overlap
        band = shared + margin * np.array([-1, -1, 1, 1])
        pair = (pair + margin * np.array([-1, -1, 1, 1])).clip(np.tile(band[:2], 2), np.tile(band[2:], 2))
        return float(iou(pair[:1], pair[1:])[0, 0])
    piece = pair[cut]  # a piece of a round or slanted thing is smaller than the whole, on both axes
    return float(intersections(piece, pair[~cut])[0, 0] / max(areas(piece)[0], 1e-12))


def _joined(group: list[Sighting], size: tuple[int, int]) -> tuple[Detection, bool]:
    """The best whole sighting, or else the union of the pieces; and whether it was seen whole."""
    whole = [each.detection for each in group if not _is_cut(each, size)]
    best = max(whole or [each.detection for each in group], key=lambda detection: detection.confidence or 0)
    if not whole:
        pieces = _boxes([each.detection for each in group])
        best = replace(best, coordinates=(*pieces[:, :2].min(axis=0).tolist(), *pieces[:, 2:].max(axis=0).tolist()))
    covers_image = areas(np.array(best.coordinates)) >= WHOLE_IMAGE_SHARE * size[0] * size[1]
    return replace(best, whole_image=bool(covers_image)), bool(whole)


def _is_cut(sighting: Sighting, size: tuple[int, int]) -> bool:
    box, region = sighting.detection.coordinates, sighting.region
    border = (0, 0, *size)
    return any(
        region[side] != border[side]
        and abs(box[side] - region[side]) <= EDGE_SHARE * (region[2 + side % 2] - region[side % 2])
        for side in range(4)
    )


def _merge_points(seen: list[Sighting]) -> list[Detection]:
    """A point on a cut object is off its centre, so the sighting that lies deepest in its tile wins."""

    def depth(sighting: Sighting) -> float:
        (x, y), (left, top, right, bottom) = sighting.detection.coordinates, sighting.region
        return min(x - left, right - x, y - top, bottom - y)

    kept: list[Sighting] = []
    for each in sorted(seen, key=depth, reverse=True):
        reach = SAME_POINT_SHARE * (each.region[2] - each.region[0])
        others = (other.detection.coordinates for other in kept if other.region != each.region)
        if all(math.dist(each.detection.coordinates, other) > reach for other in others):
            kept.append(each)
    return [each.detection for each in kept]


def _is_covered(detection: Detection, boxes: np.ndarray) -> bool:
    box = _boxes([detection])
    return bool((intersections(box, boxes) >= COVERED * areas(box)).any())


def _boxes(detections: list[Detection]) -> np.ndarray:
    return np.array([detection.coordinates for detection in detections], float).reshape(-1, 4)
