"""Track ids across the frames of each video, and the count of distinct objects. The tracker is OC-SORT."""

import math
import pickle
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from types import ModuleType
from typing import IO, Any

import numpy as np

from la_neuron.core.errors import InputError, require
from la_neuron.core.results.boxes import POINT_REACH, as_boxes
from la_neuron.core.results.result import Result
from la_neuron.core.storage.files import failing_as
from la_neuron.datasets.saved.result_file import Line, Origin
from la_neuron.datasets.saved.saved_run import class_name

LOST_SECONDS = 1.0  # an object keeps its id if it is found again within this time,
LOST_FRAMES = 3  # or after missing this many of the run's frames
BOX_BUFFER = 0.5  # boxes are compared with this share added on each side, as a stride moves them far
MIN_IOU = 0.1
USUAL_RATE = 30  # frames a second: the unit of the tracker's `lost_track_buffer`


def tracked(lines: Iterable[Line], report: Callable[[str], None]) -> Iterator[Line]:
    """The same lines, with each video's frames together and in order. Ids count from 1, on through all the videos."""
    trackers = require("trackers", "track", "Tracking")
    # A video's last frame may be anywhere in a resumed run, so the lines wait on disk until all are known.
    with failing_as("keep the results in a temporary file"), tempfile.TemporaryFile() as spool:
        videos: dict[object, list[tuple[int, int]]] = defaultdict(list)  # each frame's number, and its offset
        for line in lines:
            if line.origin.frame is not None:
                videos[_video_key(line.origin)].append((line.origin.frame, spool.tell()))
            pickle.dump(line, spool)
        if not videos:
            raise InputError("--track follows objects through a video, but these results hold no frame of one")
        offset, end, total, has_several = 0, spool.tell(), Counter[str](), len(videos) > 1
        while offset < end:
            line, offset = _read(spool, offset), spool.tell()
            if line.origin.frame is None:
                yield line
            elif frames := sorted(videos.pop(_video_key(line.origin), [])):
                video = _Video(trackers, [_read(spool, at).origin for _, at in frames])
                tracks = [video.update(_read(spool, at)) for _, at in frames]
                for (_, at), own in zip(frames, tracks, strict=True):
                    yield video.with_ids(_read(spool, at), own, total.total() + 1)
                total += video.counts
                report(video.summary(line.origin.image))
        if has_several:
            report(f"distinct objects in all the videos: {_listed(total)}")


def _video_key(origin: Origin) -> object:
    return origin.path, origin.sha256, origin.run and origin.run.task


def _read(spool: IO[bytes], offset: int) -> Line:
    spool.seek(offset)
    return pickle.load(spool)


def _listed(counts: Counter[str]) -> str:
    return ", ".join(f"{count:,} × {name!r}" for name, count in counts.most_common()) or "none"


class _Video:
    """A tracker for each class. Every frame goes through `update` before any goes through `with_ids`."""

    def __init__(self, trackers: ModuleType, frames: list[Origin]) -> None:
        self.counts: Counter[str] = Counter()
        times = np.array([each.seconds for each in frames], float)
        if not (np.diff(times) > 1e-6).all() or np.isnan(times).any():  # an animation may give its frames no duration
            times = np.arange(len(frames)) / USUAL_RATE
        gap = float(np.median(np.diff(times))) if len(frames) > 1 else 1.0
        self._times = iter(times)
        self._trackers: dict[str, _ClassTracker] = defaultdict(lambda: _ClassTracker(trackers, gap))
        self._ids: dict[tuple[str, int], int] = {}  # by class and track
        self._seen_once = 0

    def update(self, line: Line) -> list[int]:
        """Each detection's track, as its class's tracker numbers them."""
        seconds = next(self._times)
        if line.result is None:
            return []
        names = [class_name(line.origin, each) for each in line.result]
        boxes, tracks = _boxes(line.result), np.zeros(len(names), int)
        for name in {*names, *(name for name, tracker in self._trackers.items() if tracker.is_following)}:
            own = [index for index, each in enumerate(names) if each == name]
            tracks[own] = self._trackers[name].update(boxes[own], seconds)
        return tracks.tolist()

    def with_ids(self, line: Line, tracks: list[int], first_id: int) -> Line:
        if line.result is None:
            return line
        detections = []
        for each, track in zip(line.result, tracks, strict=True):
            name = class_name(line.origin, each)
            if self._trackers[name].lengths[track] == 1:
                self._seen_once += 1
            elif (name, track) not in self._ids:
                self._ids[name, track] = first_id + len(self._ids)
                self.counts[name] += 1
            detections.append(replace(each, track_id=self._ids.get((name, track))))
        return Line(line.origin, replace(line.result, detections=tuple(detections)))

    def summary(self, name: str) -> str:
        once = f". Seen in one frame only, and so not counted: {self._seen_once:,}" if self._seen_once else ""
        return f"distinct objects in {name}: {_listed(self.counts)}{once}"


def _boxes(result: Result) -> np.ndarray:
    """The tracker compares areas, so a point becomes a square, and a box is at least a pixel across."""
    corners = as_boxes(result).reshape(-1, 2, 2)
    least = np.array([POINT_REACH * max(result.image_size) if each.is_point else 1 for each in result])
    centres, sides = corners.mean(axis=1), np.maximum(np.ptp(corners, axis=1), least[:, None])
    return np.hstack([centres - sides / 2, centres + sides / 2])


class _ClassTracker:
    """The library numbers a track only from its second frame. This numbers it from its first."""

    def __init__(self, trackers: ModuleType, gap: float) -> None:
        self.lengths: list[int] = []  # in frames, by track
        self._detections = require("supervision", "track", "Tracking").Detections
        self._tracker = trackers.OCSORTTracker(
            lost_track_buffer=math.ceil(USUAL_RATE * max(LOST_SECONDS, (LOST_FRAMES + 1.5) * gap)),
            frame_rate=1 / gap,
            minimum_consecutive_frames=1,
            minimum_iou_threshold=MIN_IOU,
            iou=trackers.BIoU(BOX_BUFFER),
        )
        self._live: dict[Any, int] = {}  # the track of each of the library's tracklets

    @property
    def is_following(self) -> bool:
        return bool(self._live)

    def update(self, boxes: np.ndarray, seconds: float) -> list[int]:
        # Without confidences every box counts: `min_confidence` has already chosen which to keep.
        given = self._detections(boxes, data={"index": np.arange(len(boxes))})
        found = self._tracker.update(given, timestamp=seconds)
        self._live = {each: self._live.get(each, -1) for each in self._tracker.tracks}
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
