"""Annotated images, and an annotated video."""

from collections import defaultdict
from collections.abc import Iterator
from fractions import Fraction
from itertools import chain, pairwise, repeat
from pathlib import Path
from typing import Any

from PIL import Image

from la_neuron.core.errors import InputError, require
from la_neuron.core.results.drawing import draw_counts
from la_neuron.core.results.result import Result
from la_neuron.core.storage.files import exclusive, export_file, failing_as, replacing
from la_neuron.core.storage.locations import is_gone
from la_neuron.core.storage.text import json_line, json_lines, text_lines
from la_neuron.datasets.formats.selection import Selection, source_line
from la_neuron.datasets.runs.drawings import refuse_drawing_over, save_drawing
from la_neuron.datasets.saved.images import Found
from la_neuron.datasets.saved.saved_run import SOURCES, class_name

VIDEO_CONTAINERS = {".mp4": "mp4", ".mov": "mov", ".mkv": "matroska"}
VIDEO_MARK = "Annotated with la-neuron"
LONGEST_VIDEO_SIDE = 3840
TICKS_PER_SECOND = 1000
SOURCE_KEYS = {"file", "image", "path", "sha256"}


def write_images(selection: Selection, out: Path) -> int:
    for origin in selection.run.origins():
        refuse_drawing_over(origin.path, out)
    with failing_as(f"write {out}"):
        out.mkdir(parents=True, exist_ok=True)
    count = 0
    with exclusive(out / SOURCES):
        sources = _earlier_sources(out)
        for source in selection.with_sources(selection.results()):
            origin = source.origin
            path = save_drawing(origin, source.result, source.part.render(), out, selection.run.name_of(origin))
            file = path.relative_to(out)
            sources[file.as_posix()] = source_line(file, origin)
            count += 1
        selection.refuse_empty(count)
        with replacing(out / SOURCES) as temporary:
            temporary.write_bytes(b"".join(sources.values()))
    return count


def _earlier_sources(out: Path) -> dict[str, bytes]:
    """The map's line for each drawing that an earlier export left in the folder."""
    path, sources = out / SOURCES, {}
    try:
        for where, record in json_lines(text_lines(path, str(path)) if path.exists() else (), str(path)):
            if not record.keys() >= SOURCE_KEYS or not isinstance(record["file"], str):
                raise InputError(f"{where} does not map a file to its source")
            if not is_gone(str(out / record["file"])):
                sources[record["file"]] = json_line(record)
    except InputError:
        raise InputError(f"{path} exists and is not an earlier export's. Choose another folder") from None
    return sources


def write_video(selection: Selection, out: Path) -> int:
    """One file after another. Frames keep their own times, so a stride does not speed the video up."""
    container = VIDEO_CONTAINERS.get(out.suffix.lower())
    if container is None:
        raise InputError(f"a video's name should end in {', '.join(VIDEO_CONTAINERS)}, unlike {out}")
    av = require("av", "media", "Writing a video")
    count = clock = 0
    stream: Any = None
    with export_file(out, VIDEO_MARK.encode()) as temporary, av.open(str(temporary), "w", container) as video:
        video.metadata["comment"] = VIDEO_MARK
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
            count += 1
        selection.refuse_empty(count)
        _mux(video, stream.encode(), durations)
    return count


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
    by_file: dict[str, list[Found]] = defaultdict(list)  # a resumed run leaves one file's frames in several places
    for origin, result in selection.results():
        by_file[origin.path].append((origin, Result(result.detections, result.image_size)))
    for found in by_file.values():
        times = sorted(origin.seconds for origin, _ in found if origin.seconds is not None)
        gaps = [later - earlier for earlier, later in pairwise(times)] or [1 / selection.options.fps]
        sources = selection.with_sources(found)
        seen: dict[str, set[int]] = defaultdict(set)
        for source, seconds in zip(sources, chain(gaps, repeat(gaps[-1])), strict=False):
            for each in source.result:
                if each.track_id is not None:
                    seen[class_name(source.origin, each)].add(each.track_id)
            yield source.result.draw(source.part.render()), seconds, {name: len(ids) for name, ids in seen.items()}
