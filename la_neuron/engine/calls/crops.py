"""Close looks: asks again about a crop around each rough detection, and lets that answer decide."""

import math
from dataclasses import replace

from la_neuron.core.images.sizing import Region
from la_neuron.core.results.boxes import Detection, as_boxes, coincides, intersections, nms
from la_neuron.engine.calls.completions import Completion, Pipeline, SubPrompt
from la_neuron.engine.calls.notices import places
from la_neuron.engine.calls.tiling import region_around

MOST_CHECKED = 32  # detections, each of which costs a prompt
CONTEXT = 3  # a crop is at least this many times as large as its box, as a box that fills a view reads as "none"
SAME_TARGET_IOU = 0.5
FILLED = 0.5  # of a box's area


class Crops:
    """Those of one call. `side` is that of the largest square that the model sees at full resolution."""

    def __init__(self, overview: SubPrompt, side: int) -> None:
        self.completions: list[Completion] = []
        self._overview, self._side = overview, side
        self._refuted: list[Detection] = []
        self._silent: list[Completion] = []
        self._unchecked = 0

    def refined(self, rough: list[Detection]) -> Pipeline[list[Detection]]:
        """Each in the place where its crop shows it."""
        seen = yield from self._checked(rough)
        return nms([_nearest(first, own) for first, own in seen.items()], SAME_TARGET_IOU)

    def elements(self, in_tiles: list[Detection], from_afar: list[Detection]) -> Pipeline[list[Detection]]:
        """Every match that a crop confirms, once."""
        whole = yield from self._shattered(in_tiles, from_afar)
        missed = [each for each in from_afar if not any(_is_inside(other, [each]) for other in in_tiles)]
        seen = yield from self._checked([each for each in in_tiles + missed if not _is_inside(each, whole)])
        small = [each for own in seen.values() for each in own if not _is_inside(each, whole)]
        found = sorted(nms(whole + small, SAME_TARGET_IOU), key=lambda each: math.prod(_sides(each)))
        # A box around a smaller match is a rougher sight of it.
        found = [each for at, each in enumerate(found) if not any(_is_inside(other, [each]) for other in found[:at])]
        for rival in (each for look in self.completions for each in look.detections):  # a twin that only a crop saw
            if found and not _is_inside(rival, found) and not any(_is_inside(each, [rival]) for each in found):
                found.append(rival)
        return found

    def unanswered(self, found: list[Detection]) -> list[Completion]:
        """If all that was seen from afar was refuted, the looks disagree, so the thing is unknown and not absent."""
        open_ended = self._silent or (self.completions if self._refuted and not found else [])
        return [replace(each, unanswered=self._overview.labels) for each in open_ended]

    @property
    def notices(self) -> list[str]:
        refuted = f"a closer look found nothing at {places(self._refuted)}, so that was dropped"
        unchecked = f"only {MOST_CHECKED} detections got a closer look, and {self._unchecked:,} did not. Use a region"
        return [refuted] * bool(self._refuted) + [unchecked] * bool(self._unchecked)

    def _shattered(self, in_tiles: list[Detection], from_afar: list[Detection]) -> Pipeline[list[Detection]]:
        """Large elements that the tiles saw as several. Their pieces fill them, and a crop shows them as one again."""
        pieces = as_boxes(each for each in in_tiles if each not in from_afar)
        large = [
            each
            for each in from_afar[:MOST_CHECKED]
            if CONTEXT * min(_sides(each)) >= self._side
            and intersections(as_boxes([each]), pieces).sum() >= FILLED * math.prod(_sides(each))
            and self._around(each) != self._overview.region  # that would only repeat the first look
        ]
        looks = zip(large, (yield from self._look_at(large)), strict=True)
        return [
            each
            for first, look in looks
            for each in look.detections
            if coincides(each, as_boxes([first]), SAME_TARGET_IOU).any()
        ]

    def _checked(self, rough: list[Detection]) -> Pipeline[dict[Detection, list[Detection]]]:
        """What each turns out to be. One that is refuted is left out, and one that got no answer stays as it is."""
        chosen, seen = rough[:MOST_CHECKED], {each: [each] for each in rough}
        self._unchecked = len(rough) - len(chosen)
        for first, look in zip(chosen, (yield from self._look_at(chosen)), strict=True):
            close = [each for each in look.detections if not each.whole_image]
            # Of several things in one crop, each belongs to the rough detection that is nearest, or that holds it.
            if own := [each for each in close if _nearest(each, rough) == first or _is_inside(each, [first])]:
                seen[first] = own
            elif look.unanswered or look.stop_reason != "end":
                self._silent.append(look)
            else:
                seen.pop(first, None)
                self._refuted.append(first)
        return seen

    def _look_at(self, rough: list[Detection]) -> Pipeline[list[Completion]]:
        looks = yield [replace(self._overview, region=self._around(each), view="crop") for each in rough]
        self.completions += looks
        return looks

    def _around(self, detection: Detection) -> Region:
        width, height = (max(self._side, round(CONTEXT * length)) for length in _sides(detection))
        return region_around(detection.centre, (width, height), self._overview.region)


def _sides(detection: Detection) -> list[float]:
    return [detection.coordinates[axis - 2] - detection.coordinates[axis] for axis in (0, 1)]


def _is_inside(detection: Detection, boxes: list[Detection]) -> bool:
    """Whether its centre lies in any of them."""
    x, y = detection.centre
    return any(left <= x <= right and top <= y <= bottom for left, top, right, bottom in as_boxes(boxes))


def _nearest(detection: Detection, others: list[Detection]) -> Detection:
    return min(others, key=lambda other: math.dist(detection.centre, other.centre))
