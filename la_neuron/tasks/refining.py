"""A second look, at full resolution, at what was found on a scaled-down image."""

import math

from la_neuron.inputs.tiles import region_around
from la_neuron.results.detection import Detection
from la_neuron.tasks.asking import Ask, Reply, Rounds, View

MAX_CLOSE_LOOKS = 32
LARGEST_SHARE = 0.9  # of a crop's side: a larger box might be cut by it


def look_closely(coarse: Reply) -> Rounds[tuple[list[Detection], list[Reply]]]:
    """Asks again about a crop around each coarse answer. Where that finds nothing, the coarse answer stays."""
    found, picture = coarse.detections, coarse.ask.view.picture
    extent = coarse.shrunk_to  # what fitted the buckets once fits them unscaled
    if not extent or not (chosen := [each for each in found if _fits(each, extent)][:MAX_CLOSE_LOOKS]):
        return found, []
    views = [View.of(picture, region_around(each.centre, extent, picture.size)) for each in chosen]
    replies = yield [Ask(view, coarse.ask.question, coarse.ask.classes) for view in views]
    refined = {}
    for rough, reply in zip(chosen, replies, strict=True):
        close = [each for each in reply.detections if each.class_id is not None and not each.whole_image]
        # With several targets in one crop, each close answer belongs to the coarse one nearest to it.
        if own := [each for each in close if each.is_point == rough.is_point and _nearest(each, found) == rough]:
            refined[rough] = _nearest(rough, own)
    return [refined.get(each, each) for each in found], replies


def _fits(detection: Detection, extent: tuple[int, int]) -> bool:
    place = detection.coordinates
    return all(place[axis - 2] - place[axis] <= LARGEST_SHARE * extent[axis] for axis in (0, 1))


def _nearest(detection: Detection, others: list[Detection]) -> Detection:
    return min(others, key=lambda other: math.dist(detection.centre, other.centre))
