"""The loop behind `watch`: take the newest frame, search it, and give its objects their track ids."""

import math
import time
import warnings
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import replace

from pydantic import Field

from la_neuron.core.errors import LaNeuronWarning, MissingPackageError
from la_neuron.core.images.picture import Picture
from la_neuron.core.live.feed import Feed
from la_neuron.core.results.result import Result
from la_neuron.core.tracking import Tracker
from la_neuron.core.validation import Schema

LONG_BREAK_SECONDS = 10.0  # after which whatever is in an object's place may be another


class Pace(Schema):
    fps: float | None = Field(default=None, ge=1e-6)  # results a second at most
    end: float | None = Field(default=None, gt=0)  # seconds after the first frame


def watched(
    feed: Feed, detect: Callable[[Picture], Result], pace: Pace, first_id: int = 1
) -> Generator[Result, None, None]:
    """A frame is taken only when its result is asked for, so a slow caller gets no stale one. It closes `feed`."""
    try:
        tracker = Tracker(first_id=first_id)
    except MissingPackageError as error:
        tracker = None
        warnings.warn(f"these results have no track ids. {error}", LaNeuronWarning, stacklevel=2)
    with closing(feed):
        frame = feed.take()
        assert frame
        first_number, started, breaks, before = frame.number, frame.arrived, feed.breaks, 0.0
        deadline = started + (pace.end or math.inf)
        while frame:
            seconds, timestamp = frame.arrived - started, time.time() - (time.monotonic() - frame.arrived)
            due = time.monotonic() + (1 / pace.fps if pace.fps else 0)
            result = detect(Picture(frame.decoded, f"a frame of {feed.source.name}"))
            if tracker:
                if feed.breaks > breaks and seconds - before > LONG_BREAK_SECONDS:
                    tracker.end_tracks()
                ids = tracker.update([(each.label, each) for each in result], result.image_size, seconds)
                found = (replace(each, track_id=id_) for each, id_ in zip(result, ids, strict=True))
                result = replace(result, detections=tuple(found))
            number, breaks, before = frame.number - first_number, feed.breaks, seconds
            yield replace(result, frame=number, seconds=round(seconds, 6), timestamp=round(timestamp, 6))
            time.sleep(max(0, min(due, deadline) - time.monotonic()))
            frame = feed.take(deadline)
