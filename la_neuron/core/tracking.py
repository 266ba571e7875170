"""Follows objects from frame to frame, with OC-SORT. Its memory grows only with what is in view."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import count
from types import ModuleType
from typing import Any

import numpy as np

from la_neuron.core.errors import require
from la_neuron.core.results.boxes import POINT_REACH, Detection, as_boxes

LOST_SECONDS = 1.0  # by default an object keeps its id if it is missing for no longer than this,
LOST_FRAMES = 3  # or from no more than this many of the run's frames
BOX_BUFFER = 0.5  # boxes are compared with this share added on each side, as a stride moves them far
MIN_IOU = 0.1
NEVER = 10**12


def tracking_library() -> ModuleType:
    return require("trackers", "track", "Tracking")


class Tracker:
    """Takes one frame at a time, usually `gap` seconds apart. Without a `gap`, each frame is one step of motion."""

    def __init__(self, gap: float | None = None, lost_seconds: float | None = None, first_id: int = 1) -> None:
        library, ids = tracking_library(), count(first_id)
        self._classes: dict[str, _ClassTracker] = defaultdict(lambda: _ClassTracker(library, gap, lost_seconds, ids))
        self._size: tuple[int, int] | None = None

    def update(self, found: Sequence[tuple[str, Detection]], size: tuple[int, int], seconds: float) -> list[int]:
        """The track id of each detection, which is given with its class."""
        self._size = self._size or size  # a change of resolution moves no object
        boxes = _boxes([each for _, each in found], size) * np.divide(self._size * 2, size * 2)
        names, tracks = [name for name, _ in found], np.zeros(len(found), int)
        for name in dict.fromkeys([*names, *self._classes]):
            own = [index for index, each in enumerate(names) if each == name]
            tracks[own] = self._classes[name].update(boxes[own], seconds)
            if not self._classes[name].is_following:
                del self._classes[name]
        return tracks.tolist()

    def end_tracks(self) -> None:
        self._classes.clear()


def _boxes(detections: list[Detection], size: tuple[int, int]) -> np.ndarray:
    """The tracker compares areas, so a point becomes a square, and a box is at least a pixel across."""
    corners = as_boxes(detections).reshape(-1, 2, 2)
    least = np.array([POINT_REACH * max(size) if each.is_point else 1 for each in detections])
    centres, sides = corners.mean(axis=1), np.maximum(np.ptp(corners, axis=1), least[:, None])
    return np.hstack([centres - sides / 2, centres + sides / 2])


class _ClassTracker:
    """The library numbers a track only from its second frame, and this from its first.

    The library also times a loss from the last sighting, so that one long frame would end every track. This times it
    from the first miss.
    """

    def __init__(self, trackers: ModuleType, gap: float | None, lost_seconds: float | None, ids: Iterator[int]) -> None:
        self._patience = (LOST_SECONDS, LOST_FRAMES) if lost_seconds is None else (lost_seconds, 0)
        self._ids, self._is_timed = ids, gap is not None
        self._detections = require("supervision", "track", "Tracking").Detections
        self._tracker = trackers.OCSORTTracker(
            lost_track_buffer=NEVER,
            frame_rate=1 / (gap or 1),
            minimum_consecutive_frames=1,
            minimum_iou_threshold=MIN_IOU,
            iou=trackers.BIoU(BOX_BUFFER),
        )
        self._live: dict[Any, int] = {}  # the track of each of the library's tracklets
        self._missed_since: dict[Any, float] = {}  # of those that the last frame lacked

    @property
    def is_following(self) -> bool:
        return bool(self._live)

    def update(self, boxes: np.ndarray, seconds: float) -> list[int]:
        self._tracker.tracks = [each for each in self._tracker.tracks if not self._is_lost(each, seconds)]
        # Without confidences every box counts: `min_confidence` has already chosen which to keep.
        given = self._detections(boxes, data={"index": np.arange(len(boxes))})
        found = self._tracker.update(given, timestamp=seconds if self._is_timed else None)
        self._live = {each: self._live.get(each, -1) for each in self._tracker.tracks}
        self._missed_since = {
            each: self._missed_since.get(each, seconds) for each in self._live if each.time_since_update
        }
        known = {each.tracker_id: track for each, track in self._live.items() if each.tracker_id != -1}
        started = (each for each, track in self._live.items() if track == -1)  # in the order of their boxes in `found`
        tracks = [0] * len(boxes)
        for index, id_ in zip(found.data.get("index", ()), found.tracker_id, strict=True):
            if id_ == -1:
                tracks[index] = self._live[next(started)] = next(self._ids)
            else:
                tracks[index] = known[id_]
        return tracks

    def _is_lost(self, tracklet: Any, now: float) -> bool:
        seconds, frames = self._patience
        return tracklet.time_since_update > frames and round(now - self._missed_since[tracklet], 6) > seconds
