"""Track ids across the frames of each video, and the count of distinct objects. The tracker is OC-SORT."""

import pickle
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import chain, groupby
from types import ModuleType
from typing import IO, Any

import numpy as np

from la_neuron.core.errors import InputError, require
from la_neuron.core.results.boxes import POINT_REACH, UNMATCHED_LABEL, Detection, as_boxes
from la_neuron.core.storage.files import failing_as
from la_neuron.datasets.saved.account import Account
from la_neuron.datasets.saved.items import Item

LOST_SECONDS = 1.0  # by default an object keeps its id if it is missing for no longer than this,
LOST_FRAMES = 3  # or from no more than this many of the run's frames
BOX_BUFFER = 0.5  # boxes are compared with this share added on each side, as a stride moves them far
MIN_IOU = 0.1
USUAL_RATE = 30  # frames a second
NEVER = 10**12


def tracked(
    items: Iterable[Item], report: Callable[[str], None], partial: Account | None, lost_seconds: float | None = None
) -> Iterator[Item]:
    """Ids count from 1, on through all the videos. One that lacks its end is refused, or noted in `partial`."""
    trackers = require("trackers", "track", "Tracking")
    total = Counter[str]()
    first_ids: dict[str, int] = {}  # by contents, as a copy of a video shows the same objects
    for _, group in groupby(items, lambda each: (each.origin.path, each.origin.sha256)):
        of_file = iter(group)
        first = next(of_file)
        if first.origin.frame is None:
            yield from chain([first], of_file)
            continue
        # An object's id depends on its later frames, so the frames wait on disk.
        with failing_as("keep the results in a temporary file"), tempfile.TemporaryFile() as spool:
            origins = []
            for item in chain([first], of_file):
                origins.append(item.origin)
                pickle.dump(item, spool)
            if not any(each.parts for each in origins):
                gap = f"{first.origin.image} has no results past {max(each.seconds or 0 for each in origins):g} s"
                if partial is None:
                    cause = origins[-1].error or "its run did not finish"
                    raise InputError(f"{gap} ({cause}). To count the objects that far, give --partial")
                partial.notes.append(f"{gap}, so its objects are counted only that far")
            contents = first.origin.sha256 or first.origin.path
            is_copy, first_id = contents in first_ids, first_ids.setdefault(contents, total.total() + 1)
            video = _Video(trackers, [each.seconds for each in origins if each.error is None], lost_seconds)
            tracks = [video.update(each) for each in _spooled(spool, len(origins))]
            for item, own in zip(_spooled(spool, len(origins)), tracks, strict=True):
                yield video.with_ids(item, own, first_id)
        if not is_copy:
            total += video.counts
        chosen = first.origin.range_in_words
        report(video.summary(first.origin.image + f" (only {chosen})" * bool(chosen)))
    if not first_ids:
        raise InputError("--track follows objects through a video, but these results hold no frame of one")
    if len(first_ids) > 1:
        report(f"distinct objects in all the videos: {_listed(total)}")


def _spooled(spool: IO[bytes], count: int) -> Iterator[Item]:
    spool.seek(0)
    return (pickle.load(spool) for _ in range(count))


def _listed(counts: Counter[str]) -> str:
    return ", ".join(f"{count:,} × {name!r}" for name, count in counts.most_common()) or "none"


class _Video:
    """A tracker for each class. Every frame goes through `update` before any goes through `with_ids`."""

    def __init__(self, trackers: ModuleType, frames: list[float | None], lost_seconds: float | None) -> None:
        self.counts: Counter[str] = Counter()
        times = np.array(frames, float)
        if not (np.diff(times) > 1e-6).all() or np.isnan(times).any():  # an animation may give its frames no duration
            times = np.arange(len(frames)) / USUAL_RATE
        gap = float(np.median(np.diff(times))) if len(frames) > 1 else 1.0
        self._times = iter(times)
        self._trackers: dict[str, _ClassTracker] = defaultdict(lambda: _ClassTracker(trackers, gap, lost_seconds))
        self._ids: dict[tuple[str, int], int] = {}  # by class and track
        self._seen_once = 0

    def update(self, item: Item) -> list[int]:
        """Each detection's track, as its class's tracker numbers them."""
        if item.failed:
            return []
        seconds, names = next(self._times), [name or each.label for name, each in item.found]
        boxes, tracks = _boxes([each for _, each in item.found], item.size), np.zeros(len(names), int)
        for name in {*names, *(name for name, tracker in self._trackers.items() if tracker.is_following)}:
            own = [index for index, each in enumerate(names) if each == name]
            tracks[own] = self._trackers[name].update(boxes[own], seconds)
        return tracks.tolist()

    def with_ids(self, item: Item, tracks: list[int], first_id: int) -> Item:
        found = []
        for (own_class, each), track in zip(item.found, tracks, strict=True):
            name = own_class or each.label
            if self._trackers[name].lengths[track] == 1:
                self._seen_once += 1
            elif (name, track) not in self._ids:
                self._ids[name, track] = first_id + len(self._ids)
                self.counts[own_class or UNMATCHED_LABEL] += 1
            found.append((own_class, replace(each, track_id=self._ids.get((name, track)))))
        return replace(item, found=found)

    def summary(self, name: str) -> str:
        once = f". Seen in one frame only, and so not counted: {self._seen_once:,}" if self._seen_once else ""
        return f"distinct objects in {name}: {_listed(self.counts)}{once}"


def _boxes(detections: list[Detection], size: tuple[int, int]) -> np.ndarray:
    """The tracker compares areas, so a point becomes a square, and a box is at least a pixel across."""
    corners = as_boxes(detections).reshape(-1, 2, 2)
    least = np.array([POINT_REACH * max(size) if each.is_point else 1 for each in detections])
    centres, sides = corners.mean(axis=1), np.maximum(np.ptp(corners, axis=1), least[:, None])
    return np.hstack([centres - sides / 2, centres + sides / 2])


class _ClassTracker:
    """Takes one frame at a time, usually `gap` seconds apart.

    The library numbers a track only from its second frame, and this from its first. The library also times a loss
    from the last sighting, so that one long frame would end every track. This times it from the first miss.
    """

    def __init__(self, trackers: ModuleType, gap: float, lost_seconds: float | None) -> None:
        self._patience = (LOST_SECONDS, LOST_FRAMES) if lost_seconds is None else (lost_seconds, 0)
        self.lengths: list[int] = []  # in frames, by track
        self._detections = require("supervision", "track", "Tracking").Detections
        self._tracker = trackers.OCSORTTracker(
            lost_track_buffer=NEVER,
            frame_rate=1 / gap,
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
        found = self._tracker.update(given, timestamp=seconds)
        self._live = {each: self._live.get(each, -1) for each in self._tracker.tracks}
        self._missed_since = {
            each: self._missed_since.get(each, seconds) for each in self._live if each.time_since_update
        }
        known = {each.tracker_id: track for each, track in self._live.items() if each.tracker_id != -1}
        started = (each for each, track in self._live.items() if track == -1)  # in the order of their boxes in `found`
        tracks = [0] * len(boxes)
        for index, id_ in zip(found.data.get("index", ()), found.tracker_id, strict=True):
            if id_ == -1:
                self._live[next(started)] = len(self.lengths)
                self.lengths.append(0)
            tracks[index] = known.get(id_, len(self.lengths) - 1)
            self.lengths[tracks[index]] += 1
        return tracks

    def _is_lost(self, tracklet: Any, now: float) -> bool:
        seconds, frames = self._patience
        return tracklet.time_since_update > frames and round(now - self._missed_since[tracklet], 6) > seconds
