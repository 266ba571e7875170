"""Joins what overlapping tiles found, and what the whole image's pass found, into one set without doubles.

One rule settles doubts: a glimpse does not count if some tile had that place in full view, and saw nothing there.
"""

import math
from collections import defaultdict

import numpy as np

from la_neuron.inputs.tiles import Tiling
from la_neuron.results.detection import Detection
from la_neuron.results.merging import areas, as_boxes, coincides, intersections, without_duplicates
from la_neuron.results.sightings import SAME_OBJECT, Sighting, clear_sides, seen_objects

COVERED = 0.6  # of a box's area
STUTTER = 0.5  # IoU: a tile that names one object twice would otherwise leave a double
CROWD = 2  # objects inside one of the overview's boxes
SAME_POINT_SHARE = 0.08  # of a tile
BETTER_VIEW = 2  # times as far from the inner edges


def merge_tiles(
    sightings: list[Sighting], overview: list[Detection], tiling: Tiling, by_label: bool
) -> list[Detection]:
    """`overview` is the whole image's own answer. Without `by_label`, boxes merge whatever their labels say."""

    def kind(detection: Detection) -> tuple[str, bool]:
        return detection.label if by_label else "", detection.is_point

    near, far = defaultdict(list), defaultdict(list)
    for sighting in sightings:
        near[kind(sighting.detection)].append(sighting)
    for detection in overview:
        far[kind(detection)].append(detection)
    merged = []
    for key in near | far:
        merged += (
            (_merge_points(near[key], tiling) or far[key]) if key[1] else _merge_boxes(near[key], far[key], tiling)
        )
    return merged


def _merge_boxes(sightings: list[Sighting], overview: list[Detection], tiling: Tiling) -> list[Detection]:
    # A box over a whole tile usually stands for "nothing here", unless the whole image shows an object there.
    support = as_boxes(each for each in overview if not each.whole_image)
    believed = [each for each in sightings if not each.detection.whole_image or _is_covered(each.detection, support)]
    objects = seen_objects(_without_stutters(believed), tiling)
    complete = without_duplicates([each.detection for each in objects if each.complete], STUTTER)
    pieces = [each.detection for each in objects if not each.complete]
    large = _missed_by_tiles(overview, as_boxes(complete), as_boxes(pieces), tiling)
    owners = as_boxes([*complete, *(each for each in large if not each.whole_image)])
    loose = [each for each in pieces if not _is_covered(each, owners) and not _in_full_view(each, tiling)]
    return complete + large + loose


def _without_stutters(sightings: list[Sighting]) -> list[Sighting]:
    by_tile = defaultdict(list)
    for each in sightings:
        by_tile[each.tile].append(each.detection)
    return [Sighting(each, tile) for tile, seen in by_tile.items() for each in without_duplicates(seen, STUTTER)]


def _missed_by_tiles(
    overview: list[Detection], complete: np.ndarray, pieces: np.ndarray, tiling: Tiling
) -> list[Detection]:
    """The overview's boxes that the tiles did not put together: too large for any one, or confirmed by a piece."""
    return [
        each
        for each in overview
        if not coincides(each, complete, SAME_OBJECT).any()
        and (
            coincides(each, pieces, SAME_OBJECT).any() or not (_in_full_view(each, tiling) or _is_crowd(each, complete))
        )
    ]


def _is_crowd(detection: Detection, objects: np.ndarray) -> bool:
    """From afar, the model puts one box around many small things that the tiles have told apart."""
    return bool((intersections(as_boxes([detection]), objects) > COVERED * areas(objects)).sum() >= CROWD)


def _in_full_view(detection: Detection, tiling: Tiling) -> bool:
    return bool(clear_sides(detection, tiling).all(axis=1).any())


def _is_covered(detection: Detection, boxes: np.ndarray) -> bool:
    box = as_boxes([detection])
    return bool((intersections(box, boxes) > COVERED * areas(box)).any())


def _merge_points(sightings: list[Sighting], tiling: Tiling) -> list[Detection]:
    """A point on a cut object is off its centre, so the sighting that lies deepest in its tile wins."""
    trusted = []
    for each in sightings:
        depths = tiling.clearance(each.detection.coordinates).min(axis=1).clip(max=tiling.tile / 4)
        if BETTER_VIEW * depths[each.tile] >= depths.max():
            trusted.append((depths[each.tile], each))
    kept: list[Sighting] = []
    for _, each in sorted(trusted, key=lambda pair: -pair[0]):
        others = (other.detection.coordinates for other in kept if other.tile != each.tile)
        if all(math.dist(each.detection.coordinates, other) > SAME_POINT_SHARE * tiling.tile for other in others):
            kept.append(each)
    return [each.detection for each in kept]
