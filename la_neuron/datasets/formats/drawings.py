"""Annotated images, and an annotated video."""

from collections import defaultdict
from collections.abc import Iterator
from fractions import Fraction
from itertools import chain, groupby, pairwise, repeat
from pathlib import Path
from typing import Any

from PIL import Image

from la_neuron.core.errors import InputError, require
from la_neuron.core.results.boxes import UNMATCHED_LABEL
from la_neuron.core.results.drawing import draw_counts
from la_neuron.datasets.formats.folder import new_folder
from la_neuron.datasets.formats.selection import Selection
from la_neuron.datasets.runs.drawings import drawn
from la_neuron.datasets.saved.result_file import short_hash

VIDEO_CONTAINERS = {".mp4": "mp4", ".mov": "mov", ".mkv": "matroska"}
LONGEST_VIDEO_SIDE = 3840
TICKS_PER_SECOND = 1000


def write_images(selection: Selection, out: Path) -> None:
    names = selection.draft.memory.setdefault("drawings", {})
    with new_folder(out, selection, adds=True) as folder:
        for source in selection.with_sources(selection.results(selection.account)):
            item = source.item
            # The name stays when the data set gains a sibling folder.
            key = short_hash(item.origin.path)
            name = names.setdefault(key, item.origin.path.removeprefix(selection.dataset.root))
            file, data = drawn(item.origin, item.result, source.part.render(), name)
            (out / file).parent.mkdir(parents=True, exist_ok=True)
            (out / file).write_bytes(data)
            folder.add(file, item)


def write_video(selection: Selection, out: Path) -> None:
    """One file after another. Frames keep their own times, so a stride does not speed the video up."""
    container = VIDEO_CONTAINERS.get(Path(selection.out).suffix.lower())
    if container is None:
        raise InputError(f"a video's name should end in {', '.join(VIDEO_CONTAINERS)}, unlike {selection.out}")
    av = require("av", "media", "Writing a video")
    clock = 0
    stream: Any = None
    with av.open(str(out), "w", container) as video:
        video.metadata["comment"] = "Annotated with la-neuron"
        durations: dict[int, int] = {}
        for drawing, seconds, counts in _timed_drawings(selection):
            stream = stream or _add_stream(av, video, drawing.size, seconds)
            codec = stream.codec_context
            fitted = _letterboxed(drawing, codec.width, codec.height)
            if counts:
                draw_counts(fitted, counts)
            frame = av.VideoFrame.from_image(fitted)
            frame.pts, frame.time_base = clock, Fraction(1, TICKS_PER_SECOND)
            durations[clock] = max(1, round(seconds * TICKS_PER_SECOND))
            clock += durations[clock]
            _mux(video, stream.encode(frame), durations)
        selection.refuse_empty()
        _mux(video, stream.encode(), durations)


def _letterboxed(drawing: Image.Image, width: int, height: int) -> Image.Image:
    scale = min(width / drawing.width, height / drawing.height)
    fitted = drawing.resize((max(1, round(drawing.width * scale)), max(1, round(drawing.height * scale))))
    frame = Image.new("RGB", (width, height))
    frame.paste(fitted, ((width - fitted.width) // 2, (height - fitted.height) // 2))
    return frame


def _mux(video: Any, packets: list[Any], durations: dict[int, int]) -> None:
    for packet in packets:
        packet.duration = durations.pop(packet.pts, 0)  # or players drop the last frame
        video.mux(packet)


def _add_stream(av: Any, video: Any, size: tuple[int, int], seconds: float) -> Any:
    codec = "libx264" if "libx264" in av.codecs_available else "mpeg4"
    rate = Fraction(1 / max(seconds, 1 / TICKS_PER_SECOND)).limit_denominator(1001) or 1
    stream = video.add_stream(codec, rate=rate, options={"crf": "20", "preset": "veryfast", "bf": "0", "qmax": "4"})
    scale = min(1, LONGEST_VIDEO_SIDE / max(size))
    context = stream.codec_context
    context.width, context.height = (max(2, round(side * scale / 2) * 2) for side in size)  # encoders need even sides
    context.time_base = Fraction(1, TICKS_PER_SECOND)
    return stream


def _timed_drawings(selection: Selection) -> Iterator[tuple[Image.Image, float, dict[str, int]]]:
    """Each drawing, for how many seconds it is shown, and how many objects of each class its video has had so far."""
    for _, of_file in groupby(selection.results(selection.account), lambda each: each.origin.path):
        items = list(of_file)
        times = sorted(each.origin.seconds for each in items if each.origin.seconds is not None)
        gaps = [later - earlier for earlier, later in pairwise(times)] or [1 / selection.options.fps]
        seen: dict[str, set[int]] = defaultdict(set)
        for source, seconds in zip(selection.with_sources(items), chain(gaps, repeat(gaps[-1])), strict=False):
            item = source.item
            selection.account.add(item)
            for name, each in item.found:
                if each.track_id is not None:
                    seen[name or UNMATCHED_LABEL].add(each.track_id)
            yield item.result.draw(source.part.render()), seconds, {name: len(ids) for name, ids in seen.items()}
