"""Track ids across the frames of each video, and the count of distinct objects."""

import pickle
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import chain, groupby
from typing import IO

import numpy as np

from la_neuron.core.errors import InputError
from la_neuron.core.results.boxes import UNMATCHED_LABEL
from la_neuron.core.storage.files import failing_as
from la_neuron.core.tracking import Tracker, tracking_library
from la_neuron.datasets.saved.account import Account
from la_neuron.datasets.saved.items import Item

USUAL_RATE = 30  # frames a second


def tracked(
    items: Iterable[Item], report: Callable[[str], None], partial: Account | None, lost_seconds: float | None = None
) -> Iterator[Item]:
    """Ids count from 1, on through all the videos. One that lacks its end is refused, or noted in `partial`."""
    tracking_library()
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
            if not any(each.parts or each.live_source for each in origins):
                gap = f"{first.origin.image} has no results past {max(each.seconds or 0 for each in origins):g} s"
                if partial is None:
                    cause = origins[-1].error or "its run did not finish"
                    raise InputError(f"{gap} ({cause}). To count the objects that far, give --partial")
                partial.notes.append(f"{gap}, so its objects are counted only that far")
            contents = first.origin.sha256 or first.origin.path
            is_copy, first_id = contents in first_ids, first_ids.setdefault(contents, total.total() + 1)
            video = _Video([each.seconds for each in origins if each.error is None], lost_seconds)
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
    """Every frame goes through `update` before any goes through `with_ids`."""

    def __init__(self, frames: list[float | None], lost_seconds: float | None) -> None:
        self.counts: Counter[str] = Counter()
        times = np.array(frames, float)
        if not (np.diff(times) > 1e-6).all() or np.isnan(times).any():  # an animation may give its frames no duration
            times = np.arange(len(frames)) / USUAL_RATE
        gap = float(np.median(np.diff(times))) if len(frames) > 1 else 1.0
        self._times = iter(times)
        self._tracker = Tracker(gap, lost_seconds)
        self._lengths: Counter[int] = Counter()  # in frames, by track
        self._ids: dict[int, int] = {}  # by track
        self._seen_once = 0

    def update(self, item: Item) -> list[int]:
        """Each detection's track, as the tracker numbers them."""
        if item.failed:
            return []
        found = [(name or each.label, each) for name, each in item.found]
        tracks = self._tracker.update(found, item.size, next(self._times))
        self._lengths.update(tracks)
        return tracks

    def with_ids(self, item: Item, tracks: list[int], first_id: int) -> Item:
        found = []
        for (own_class, each), track in zip(item.found, tracks, strict=True):
            if self._lengths[track] == 1:
                self._seen_once += 1
            elif track not in self._ids:
                self._ids[track] = first_id + len(self._ids)
                self.counts[own_class or UNMATCHED_LABEL] += 1
            found.append((own_class, replace(each, track_id=self._ids.get(track))))
        return replace(item, found=found)

    def summary(self, name: str) -> str:
        once = f". Seen in one frame only, and so not counted: {self._seen_once:,}" if self._seen_once else ""
        return f"distinct objects in {name}: {_listed(self.counts)}{once}"
