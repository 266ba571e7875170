"""Works out which boxes from different tiles show one object, and what that object's box is."""

from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from functools import reduce

import numpy as np

from la_neuron.inputs.tiles import OUTWARD, Tiling
from la_neuron.results.detection import WHOLE_IMAGE_SHARE, Detection
from la_neuron.results.merging import areas, as_boxes, intersections, iou

EDGE_SHARE = 0.05  # of a tile: a box that ends this near an inner edge may have been cut by it
IN_LINE = 0.5  # IoU
SAME_OBJECT = 0.4  # see `_likeness`


@dataclass(frozen=True)
class Sighting:
    detection: Detection  # in the whole image's pixels
    tile: int  # an index into the tiling's regions


@dataclass(frozen=True)
class SeenObject:
    detection: Detection
    complete: bool  # each of its sides was seen clear of a tile's edge


def clear_sides(detection: Detection, tiling: Tiling) -> np.ndarray:
    """[tiles, 4]: which of its sides each tile holds clear of its inner edges."""
    return tiling.clearance(detection.coordinates) > EDGE_SHARE * tiling.tile


def seen_objects(sightings: list[Sighting], tiling: Tiling) -> list[SeenObject]:
    """Joins the likeliest pairs first. Two boxes from one tile are two objects."""
    clear = np.array([clear_sides(each.detection, tiling)[each.tile] for each in sightings], bool).reshape(-1, 4)
    group_of = [[index] for index in range(len(sightings))]
    for _, first, second in sorted(_alike_pairs(sightings, np.asarray(clear.all(axis=1)), tiling), reverse=True):
        ours, theirs = group_of[first], group_of[second]
        if {sightings[index].tile for index in ours}.isdisjoint(sightings[index].tile for index in theirs):
            ours += theirs
            for index in theirs:
                group_of[index] = ours
    groups = [group for at, group in enumerate(group_of) if group[0] == at]
    return [_object([sightings[index].detection for index in group], clear[group], tiling) for group in groups]


def _alike_pairs(sightings: list[Sighting], whole: np.ndarray, tiling: Tiling) -> list[tuple[float, int, int]]:
    boxes = as_boxes(each.detection for each in sightings)
    regions = np.array([tiling.regions[each.tile] for each in sightings], float)
    margin = EDGE_SHARE * tiling.tile * OUTWARD
    pairs = []
    for first, reach in enumerate(boxes + margin):
        for second in (first + 1 + np.flatnonzero(intersections(reach[None], boxes[first + 1 :])[0])).tolist():
            pair = [first, second]
            shared = np.concatenate([regions[pair, :2].max(axis=0), regions[pair, 2:].min(axis=0)])
            if (likeness := _likeness(boxes[pair], whole[pair], shared, margin)) >= SAME_OBJECT:
                pairs.append((likeness, first, second))
    return pairs


def _likeness(pair: np.ndarray, whole: np.ndarray, shared: np.ndarray, margin: np.ndarray) -> float:
    """From 0 to 1. A piece is judged by its part in the `shared` region, which both tiles see."""
    if whole.all():
        return float(iou(pair[:1], pair[1:])[0, 0])
    if whole.any():  # not IoU: a piece of a round or slanted thing is smaller than the whole on both axes
        piece = _clipped(pair[~whole], shared)
        inside = float(intersections(piece, pair[whole])[0, 0] / max(areas(piece)[0], 1e-12))
        return max(inside, SAME_OBJECT * _overshoots(piece, pair[whole], shared))
    # Tiles may share a thin band or none, so pieces are stretched across the seam, though not along it.
    across = margin * np.tile(shared[2:] - shared[:2] < 2 * margin[2:], 2)
    pieces = _clipped(pair + across, shared + across)
    return float(iou(pieces[:1], pieces[1:])[0, 0])


def _overshoots(piece: np.ndarray, whole: np.ndarray, shared: np.ndarray) -> bool:
    """Whether the piece starts as the sliver that its tile has of the whole, however far it then runs on."""
    sliver = _clipped(whole, shared)
    is_cut = np.tile((sliver != whole).reshape(2, 2).any(axis=0), 2)
    return bool(is_cut.any() and iou(_clipped(piece, np.where(is_cut, sliver[0], shared)), sliver)[0, 0] >= IN_LINE)


def _clipped(boxes: np.ndarray, region: np.ndarray) -> np.ndarray:
    return boxes.clip(np.tile(region[:2], 2), np.tile(region[2:], 2))


def _object(seen: list[Detection], clear: np.ndarray, tiling: Tiling) -> SeenObject:
    """The most confident whole sighting, or else the union of the pieces."""
    whole = [each for each, sides in zip(seen, clear, strict=True) if sides.all()]
    best, complete = max(whole or seen, key=lambda each: each.confidence or 0), True
    if not whole:
        reach = as_boxes(seen) * OUTWARD
        outermost = reach >= reach.max(axis=0) - EDGE_SHARE * tiling.tile
        complete = bool((clear & outermost).any(axis=0).all())
        label = reduce(_stitched, (each.label for each in sorted(seen, key=lambda each: each.centre)))
        best = replace(best, coordinates=tuple((reach.max(axis=0) * OUTWARD).tolist()), label=label)
    covers_image = areas(np.array(best.coordinates)) >= WHOLE_IMAGE_SHARE * tiling.size[0] * tiling.size[1]
    return SeenObject(replace(best, whole_image=bool(covers_image)), complete)


def _stitched(left: str, right: str) -> str:
    """Labels differ only where they are text that was read: each piece of a line then has its own part of it."""
    if right in left:
        return left
    left_start, right_start, length = SequenceMatcher(None, left, right, autojunk=False).find_longest_match()
    loose_ends = len(left) - left_start - length + right_start  # a letter that a seam cuts is often misread
    return left[:left_start] + right[right_start:] if length > loose_ends else f"{left} {right}"
