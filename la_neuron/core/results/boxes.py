"""One detection, and the geometry of boxes: overlap, a spatial index and non-maximum suppression (NMS)."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from la_neuron.core.results.masks import Mask

MAX_COORDINATE = 1000
UNMATCHED_LABEL = "(unmatched)"  # what people and labelling tools are shown for a box of no class

WHOLE_IMAGE_SHARE = 0.85  # of the area; the published false boxes cover from this much to all of it
SYNONYM_IOU = 0.7  # between the boxes that two phrases of one class give for one object
POINT_REACH = 0.06  # of the image's side. Squares that reach this far overlap that much when 2% of it apart


@dataclass(frozen=True)
class Detection:
    label: str  # the class asked for, or else the model's own words
    coordinates: tuple[float, ...]  # pixels: x1, y1, x2, y2 of a box, or x, y of a point
    confidence: float | None = None  # None where the probabilities are unknown, as for a parsed string
    class_id: int | None = None
    spelling: str = ""  # the label as the model wrote it
    whole_image: bool = False  # the model often gives such a box when it should have said None
    certainty: float | None = None  # ranks boxes for review. docs/reference/detecting.md defines it
    track_id: int | None = None  # only from `watch`, and in an export with `track`
    guessed: bool = False  # it has a class, though its spelling is not that class's phrase
    mask: Mask | None = None  # after `Result.masks`, or in an export
    checked: bool = False  # a person drew it: only in an export with corrections

    @property
    def is_point(self) -> bool:
        return len(self.coordinates) == 2

    @property
    def centre(self) -> tuple[float, float]:
        return (self.coordinates[0] + self.coordinates[-2]) / 2, (self.coordinates[1] + self.coordinates[-1]) / 2

    def moved(self, right: float, down: float) -> "Detection":
        shifts = (right, down) * (len(self.coordinates) // 2)
        coordinates = tuple(at + shift for at, shift in zip(self.coordinates, shifts, strict=True))
        return replace(self, coordinates=coordinates, mask=None)


@dataclass(frozen=True)
class TokenDetail:
    """A token's probability before penalty, temperature and truncation, and its best rivals."""

    token_id: int
    text: str
    probability: float
    alternatives: tuple["TokenDetail", ...] = ()


def is_unmatched(detection: Detection, classes: Sequence[str]) -> bool:
    """Whether classes were asked for, and its label is none of them."""
    return bool(classes) and detection.class_id is None


def as_boxes(detections: Iterable[Detection]) -> np.ndarray:
    """[n, 4], with a point as a box of no size."""
    return np.array([(*each.coordinates[:2], *each.coordinates[-2:]) for each in detections], float).reshape(-1, 4)


def areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[..., 2:] - boxes[..., :2]).clip(min=0).prod(axis=-1)


def intersections(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The area that each of the boxes [n, 4] shares with each of [m, 4]."""
    low, high = np.maximum(first[:, None, :2], second[:, :2]), np.minimum(first[:, None, 2:], second[:, 2:])
    return (high - low).clip(min=0).prod(axis=-1)


def iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    shared = intersections(first, second)
    return shared / np.maximum(areas(first)[:, None] + areas(second) - shared, 1e-12)


def coincides(detection: Detection, boxes: np.ndarray, threshold: float) -> np.ndarray:
    """Which of the boxes overlap it by at least this IoU, or equal it, as points must."""
    own = as_boxes([detection])
    return (iou(own, boxes)[0] >= threshold) | (boxes == own).all(axis=1)


class BoxIndex:
    """Finds a box's neighbours without looking at every other box, which keeps merging close to linear."""

    def __init__(self, boxes: np.ndarray) -> None:
        import shapely

        self.boxes = boxes
        self._shape_of = shapely.box
        self._tree = shapely.STRtree(shapely.box(*boxes.T))

    def touching(self, box: np.ndarray) -> np.ndarray:
        """The indices of those that overlap or touch it."""
        return self._tree.query(self._shape_of(*box))

    def near(self, detection: Detection) -> np.ndarray:
        return self.boxes[self.touching(as_boxes([detection])[0])]


def nms(detections: list[Detection], threshold: float) -> list[Detection]:
    """Of boxes with one label that overlap by at least this IoU, the most confident stays. So does the order.

    One box may rightly carry two labels, so those are not duplicates. Points are duplicates only when equal.
    """
    groups = defaultdict(list)
    for index in sorted(range(len(detections)), key=lambda index: -(detections[index].confidence or 0)):
        groups[detections[index].label, detections[index].is_point].append(index)
    kept = [indices[0] for indices in groups.values() if len(indices) == 1]
    for indices in (indices for indices in groups.values() if len(indices) > 1):
        group, alive = BoxIndex(as_boxes(detections[index] for index in indices)), np.ones(len(indices), bool)
        for at, index in enumerate(indices):
            if alive[at]:
                kept.append(index)
                rivals = group.touching(group.boxes[at])
                alive[rivals] &= ~coincides(detections[index], group.boxes[rivals], threshold)
    return [detections[index] for index in sorted(kept)]


def without_repeats(detections: Iterable[Detection]) -> list[Detection]:
    """Of equal boxes with one label, the most confident stays, in the place of the first."""
    best: dict[Hashable, Detection] = {}
    for each in detections:
        key = each.label, each.coordinates, each.mask  # two objects that cross may have the same bounds
        best[key] = max(best.get(key, each), each, key=lambda rival: rival.confidence or 0)
    return list(best.values())


def found_twice(lists: Mapping[Detection, Hashable], image_size: tuple[int, int]) -> set[Detection]:
    """The less confident sightings of objects that are in several of a class's lists. A person's is the surest.

    Within one list, overlapping boxes are different objects.
    """
    groups, twice = defaultdict(list), set()
    for each in sorted(lists, key=lambda each: (not each.checked, -(each.confidence or 0))):
        groups[each.label, each.is_point].append(each)
    for (_, are_points), group in groups.items():
        if len({lists[each] for each in group}) > 1:
            index = BoxIndex(as_boxes(group) + are_points * POINT_REACH * max(image_size) * np.array([-1, -1, 1, 1]))
            for each, box in zip(group, index.boxes, strict=True):
                if each not in twice:
                    near = index.touching(box)
                    rivals = (group[at] for at in near[iou(box[None], index.boxes[near])[0] >= SYNONYM_IOU])
                    twice |= {rival for rival in rivals if lists[rival] != lists[each]}
    return twice
