"""Tiled inference: where an image's tiles lie, and the merging of what they and the whole image's pass found.

One rule settles doubts: a glimpse does not count if some tile had that place in full view, and saw nothing there.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from functools import reduce
from itertools import compress

import numpy as np

from la_neuron.core.images.sizing import Region, Size, size_of
from la_neuron.core.results.boxes import (
    WHOLE_IMAGE_SHARE,
    BoxIndex,
    Detection,
    areas,
    as_boxes,
    coincides,
    intersections,
    iou,
    nms,
)

OUTWARD = np.array([-1, -1, 1, 1])  # the direction in which each of those sides moves when a region grows

COVERED = 0.6  # of a box's area
STUTTER = 0.5  # IoU: a tile that names one object twice would otherwise leave a double
CROWD = 2  # objects inside one of the overview's boxes
SAME_POINT_SHARE = 0.08  # of a tile
BETTER_VIEW = 2  # times as far from the inner edges

EDGE_SHARE = 0.05  # of a tile: a box that ends this near an inner edge may have been cut by it
IN_LINE = 0.5  # IoU
SAME_OBJECT = 0.4  # see `_likeness`


def _tile_starts(length: int, tile: int, overlap: float) -> list[int]:
    """Evenly spread, and overlapping by at least that share of a tile."""
    if length <= tile:
        return [0]
    gaps = math.ceil((length - tile) / max(1, math.floor(tile * (1 - overlap))))
    return [round(index * (length - tile) / gaps) for index in range(gaps + 1)]


def tile_count(size: Size, tile: int, overlap: float) -> int:
    return math.prod(len(_tile_starts(length, tile, overlap)) for length in size)


def _tile_regions(size: Size, tile: int, overlap: float) -> list[Region]:
    width, height = size
    return [
        (left, top, min(left + tile, width), min(top + tile, height))
        for top in _tile_starts(height, tile, overlap)
        for left in _tile_starts(width, tile, overlap)
    ]


def region_around(centre: tuple[float, float], extent: Size, window: Region) -> Region:
    """A region of that extent, moved as little as it takes to lie inside the window."""
    width, height = map(min, extent, size_of(window))
    left = min(max(window[0], round(centre[0] - width / 2)), window[2] - width)
    top = min(max(window[1], round(centre[1] - height / 2)), window[3] - height)
    return left, top, left + width, top + height


class Tiling:
    """The tiles of one image, and how good a view each has of a place."""

    def __init__(self, size: Size, tile: int, overlap: float) -> None:
        self.size = size
        self.tile = tile
        self.regions = _tile_regions(size, tile, overlap)
        self.searched = np.ones(len(self.regions), bool)  # a tile that the deadline cut off is no witness to an absence
        # The image's own border cuts nothing off, so it counts as infinitely far away.
        edges = np.array(self.regions, float)
        self._inner_edges = np.where(edges == (0, 0, *size), OUTWARD * math.inf, edges)
        self._index = BoxIndex(edges)

    def clearance(self, boxes: np.ndarray, tiles: np.ndarray | list[int]) -> np.ndarray:
        """[n, 4]: how far each side of each box stays from that edge of its tile. Negative outside."""
        return (self._inner_edges[tiles] - boxes) * OUTWARD

    def best_clearance(self, detection: Detection) -> float:
        """How far it stays from every inner edge of the searched tile that has the best view of it."""
        box = as_boxes([detection])
        tiles = self._index.touching(box[0])
        return self.clearance(box, tiles[self.searched[tiles]]).min(axis=1).max(initial=-math.inf)

    def would_show(self, detection: Detection) -> bool:
        """At least in pieces. A tile may not recognise its part of something larger than itself."""
        [box] = as_boxes([detection])
        return bool((box[2:] - box[:2]).max() <= self.tile and self.searched[self._index.touching(box)].all())


@dataclass(frozen=True)
class TileDetection:
    detection: Detection  # in the whole image's pixels
    tile: int  # an index into the tiling's regions


@dataclass(frozen=True)
class _Object:
    detection: Detection
    complete: bool  # each of its sides was seen clear of a tile's edge


def merge_tiles(
    seen: list[TileDetection], overview: list[Detection], tiling: Tiling, by_label: bool
) -> list[Detection]:
    """`overview` is the whole image's own answer. Without `by_label`, boxes merge whatever their labels say."""

    def kind(detection: Detection) -> tuple[str, bool]:
        return detection.label if by_label else "", detection.is_point

    near, far = defaultdict(list), defaultdict(list)
    for each in seen:
        near[kind(each.detection)].append(each)
    for detection in overview:
        far[kind(detection)].append(detection)
    merged = []
    for key in near | far:
        merged += (
            (_merge_points(near[key], tiling) or far[key]) if key[1] else _merge_boxes(near[key], far[key], tiling)
        )
    return merged


def _merge_boxes(seen: list[TileDetection], overview: list[Detection], tiling: Tiling) -> list[Detection]:
    # A box over a whole tile usually stands for "nothing here", unless the whole image shows an object there.
    support = BoxIndex(as_boxes(each for each in overview if not each.whole_image))
    believed = [each for each in seen if not each.detection.whole_image or _is_covered(each.detection, support)]
    objects = _joined_objects(_without_stutters(believed), tiling)
    complete = nms([each.detection for each in objects if each.complete], STUTTER)
    pieces = [each.detection for each in objects if not each.complete]
    whole, cut, afar = (BoxIndex(as_boxes(each)) for each in (complete, pieces, overview))
    sharp = [each for each in overview if not _is_loose_sight(each, afar, whole, cut, tiling)]
    large = _missed_by_tiles(sharp, whole, cut, tiling)
    owners = BoxIndex(as_boxes([*complete, *(each for each in large if not each.whole_image)]))
    loose = [each for each in pieces if not _is_covered(each, owners) and not _in_full_view(each, tiling)]
    return complete + large + loose


def _without_stutters(seen: list[TileDetection]) -> list[TileDetection]:
    by_tile = defaultdict(list)
    for each in seen:
        by_tile[each.tile].append(each.detection)
    return [TileDetection(each, tile) for tile, seen in by_tile.items() for each in nms(seen, STUTTER)]


def _is_loose_sight(
    detection: Detection, overview: BoxIndex, complete: BoxIndex, pieces: BoxIndex, tiling: Tiling
) -> bool:
    """From afar, a small object may get a loose box. Its tiles then saw nothing else there, and it has no other box."""
    # A box that matches an object which lies mostly inside this one overlaps this one too.
    is_boxed = (iou(_inside(detection, complete), overview.near(detection)) >= SAME_OBJECT).any(axis=1)
    if is_boxed.all() or not tiling.would_show(detection):
        return False
    return all(_is_covered(replace(detection, coordinates=tuple(each)), complete) for each in pieces.near(detection))


def _missed_by_tiles(
    overview: list[Detection], complete: BoxIndex, pieces: BoxIndex, tiling: Tiling
) -> list[Detection]:
    """The overview's boxes that the tiles did not put together: too large for any one, or confirmed by a piece."""
    return [
        each
        for each in overview
        if not coincides(each, complete.near(each), SAME_OBJECT).any()
        and (
            coincides(each, pieces.near(each), SAME_OBJECT).any()
            or not (_in_full_view(each, tiling) or _is_crowd(each, complete))
        )
    ]


def _is_crowd(detection: Detection, objects: BoxIndex) -> bool:
    """From afar, the model puts one box around many small things that the tiles have told apart."""
    return len(_inside(detection, objects)) >= CROWD


def _inside(detection: Detection, objects: BoxIndex) -> np.ndarray:
    near = objects.near(detection)
    return near[intersections(as_boxes([detection]), near)[0] > COVERED * areas(near)]


def _in_full_view(detection: Detection, tiling: Tiling) -> bool:
    return tiling.best_clearance(detection) > EDGE_SHARE * tiling.tile


def _is_covered(detection: Detection, boxes: BoxIndex) -> bool:
    box = as_boxes([detection])
    return bool((intersections(box, boxes.near(detection)) > COVERED * areas(box)).any())


def _merge_points(seen: list[TileDetection], tiling: Tiling) -> list[Detection]:
    """A point on a cut object is off its centre, so the one that lies deepest in its tile wins."""
    places, deep, reach = as_boxes(each.detection for each in seen), tiling.tile / 4, SAME_POINT_SHARE * tiling.tile
    depths = tiling.clearance(places, [each.tile for each in seen]).min(axis=1).clip(max=deep)
    index, kept = BoxIndex(places), {}
    for at in np.argsort(-depths, kind="stable").tolist():
        point, tile = seen[at].detection, seen[at].tile
        near = [seen[other] for other in index.touching(places[at] + reach * OUTWARD).tolist() if other in kept]
        if BETTER_VIEW * depths[at] >= min(deep, tiling.best_clearance(point)) and not any(
            other.tile != tile and math.dist(point.coordinates, other.detection.coordinates) <= reach for other in near
        ):
            kept[at] = point
    return list(kept.values())


def _joined_objects(seen: list[TileDetection], tiling: Tiling) -> list[_Object]:
    """Works out which boxes show one object, the likeliest pairs first. Two boxes from one tile are two objects."""
    boxes, tiles = as_boxes(each.detection for each in seen), [each.tile for each in seen]
    clear = tiling.clearance(boxes, tiles) > EDGE_SHARE * tiling.tile
    group_of = [[index] for index in range(len(seen))]
    for _, first, second in sorted(_alike_pairs(boxes, tiles, np.asarray(clear.all(axis=1)), tiling), reverse=True):
        ours, theirs = group_of[first], group_of[second]
        if {tiles[index] for index in ours}.isdisjoint(tiles[index] for index in theirs):
            ours += theirs
            for index in theirs:
                group_of[index] = ours
    groups = [group for at, group in enumerate(group_of) if group[0] == at]
    return [_object([seen[index].detection for index in group], clear[group], tiling) for group in groups]


def _alike_pairs(
    boxes: np.ndarray, tiles: list[int], whole: np.ndarray, tiling: Tiling
) -> list[tuple[float, int, int]]:
    regions, index = np.array([tiling.regions[tile] for tile in tiles], float), BoxIndex(boxes)
    margin = EDGE_SHARE * tiling.tile * OUTWARD
    pairs = []
    for first, reach in enumerate(boxes + margin):
        later = [other for other in index.touching(reach).tolist() if other > first and tiles[other] != tiles[first]]
        for second in compress(later, intersections(reach[None], boxes[later])[0]):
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


def _object(seen: list[Detection], clear: np.ndarray, tiling: Tiling) -> _Object:
    """The most confident whole box, or else the union of the pieces."""
    whole = [each for each, sides in zip(seen, clear, strict=True) if sides.all()]
    best, complete = max(whole or seen, key=lambda each: each.confidence or 0), True
    if not whole:
        reach = as_boxes(seen) * OUTWARD
        outermost = reach >= reach.max(axis=0) - EDGE_SHARE * tiling.tile
        complete = bool((clear & outermost).any(axis=0).all())
        label = reduce(_stitched, (each.label for each in sorted(seen, key=lambda each: each.centre)))
        best = replace(best, coordinates=tuple((reach.max(axis=0) * OUTWARD).tolist()), label=label)
    covers_image = areas(np.array(best.coordinates)) >= WHOLE_IMAGE_SHARE * tiling.size[0] * tiling.size[1]
    return _Object(replace(best, whole_image=bool(covers_image)), complete)


def _stitched(left: str, right: str) -> str:
    """Labels differ only where they are text that was read: each piece of a line then has its own part of it."""
    if right in left:
        return left
    left_start, right_start, length = SequenceMatcher(None, left, right, autojunk=False).find_longest_match()
    loose_ends = len(left) - left_start - length + right_start  # a letter that a seam cuts is often misread
    return left[:left_start] + right[right_start:] if length > loose_ends else f"{left} {right}"
