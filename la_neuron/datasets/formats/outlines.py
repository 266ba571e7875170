"""A mask as YOLO's formats need it: one polygon, or one rotated box. Both are corners [n, 2] inside the image."""

from typing import Any

import numpy as np
import shapely

from la_neuron.core.results.boxes import Detection

TOLERANCE = 0.75  # pixels. A staircase of pixels strays from its line by less
FINEST_SHARE = 0.05  # of a small mask's side, which is the tolerance there


def polygon_of(detection: Detection, size: tuple[int, int]) -> np.ndarray:
    """Pieces and holes hang on one line by cuts of no width, so that filling it gives the mask again."""
    drawn = [np.reshape(each, (-1, 2)) for each in detection.mask.polygons] if detection.mask else []
    if drawn and all(np.allclose(each, each.clip(0, size), rtol=0, atol=1e-6) for each in drawn):
        overlapping = len(drawn) > 1 and len(_shape(detection, size).geoms) < len(drawn)  # filling would cancel them
        if not overlapping:
            return _joined(drawn).clip(0, size)
    shape = _shape(detection, size)
    shape = shape if drawn else shape.simplify(min(TOLERANCE, FINEST_SHARE * shape.area**0.5))
    return _joined([np.array(ring.coords[:-1]) for ring in shapely.get_rings(shapely.get_parts(shape))])


def rotated_box_of(detection: Detection, size: tuple[int, int]) -> np.ndarray:
    """The smallest one, clockwise from the top. Trainers refuse a corner outside the image, so it goes to the edge."""
    corners = np.array(shapely.oriented_envelope(_shape(detection, size).convex_hull).exterior.coords[:4])
    across, down = (corners - corners.mean(axis=0)).T
    return corners[np.argsort(np.arctan2(down, across))].clip(0, size)


def _shape(detection: Detection, size: tuple[int, int]) -> Any:
    """Its box stands in for a mask that has no area in the image."""
    parts = shapely.get_parts(detection.mask.shape() & shapely.box(0, 0, *size)) if detection.mask else []
    return shapely.MultiPolygon([each for each in parts if each.area] or [shapely.box(*detection.coordinates)])


def _joined(rings: list[np.ndarray]) -> np.ndarray:
    line = rings[0]
    for ring in rings[1:]:
        (own, other), lengths = shapely.STRtree(shapely.points(line)).query_nearest(
            shapely.points(ring), return_distance=True, all_matches=False
        )
        start, at = own[lengths.argmin()], other[lengths.argmin()]
        line = np.concatenate([line[: at + 1], ring[start:], ring[: start + 1], line[at:]])
    return line
