"""The frames of a video, read by FFmpeg."""

import struct
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from itertools import islice
from typing import IO, Any, NamedTuple

from PIL import Image

from la_neuron.core.errors import ImageError, require
from la_neuron.core.images.containers import is_whole
from la_neuron.core.images.reading import MAX_PIXELS, Decoded, from_array, refuse_oversized

# By the signs of a, b, c and d in the display matrix.
VIDEO_TURNS = {
    (0, -1, 1, 0): Image.Transpose.ROTATE_90,
    (-1, 0, 0, -1): Image.Transpose.ROTATE_180,
    (0, 1, -1, 0): Image.Transpose.ROTATE_270,
    (-1, 0, 0, 1): Image.Transpose.FLIP_LEFT_RIGHT,
    (1, 0, 0, -1): Image.Transpose.FLIP_TOP_BOTTOM,
    (0, 1, 1, 0): Image.Transpose.TRANSPOSE,
    (0, -1, -1, 0): Image.Transpose.TRANSVERSE,
}
# What sensors write, often with fewer bits than the format has. Other deep video is for display, and FFmpeg scales it.
RAW_FORMATS = ("gray9", "gray1", "grayf32", "rgb48", "bgr48", "rgba64", "bgra64", "gbrp16", "gbrap16", "gbrpf32")
PIXEL_LIMIT = {"max_pixels": str(MAX_PIXELS)}
DAMAGED_FRAME = "this frame is damaged, and the decoder made up a part of it"
# Where a packet is one frame and carries its time, so that frames can be counted without being decoded.
COUNTABLE_CONTAINERS, COUNTABLE_CODECS = ("mov", "matroska"), ("h264", "hevc", "vp9", "av1")
FRAMES_COMPARED = 16  # with their packets, before the count is trusted


class _Entry(NamedTuple):
    """A key frame at which decoding can begin."""

    packet: int
    pts: int
    frame: int
    origin: Fraction  # the time of the video's first frame


def timed_frames(
    file: IO[bytes], container: str, name: str, start: float | None = None, end: float | None = None
) -> Generator[tuple[int, float, Any], None, None]:
    """Each frame's number, its seconds from the first, and PyAV's frame. Damage raises after those that can be read.

    They begin somewhere before `start`, and stop short of `end`.
    """
    av = require("av", "media", "Reading a video")
    entry = _entry_before(start, file, container, name) if start and container in COUNTABLE_CONTAINERS else None
    skipped, _, count, origin = entry or (0, 0, 0, None)
    is_damaged = False
    with _open_stream(file, container, name) as stream:
        rate, time = stream.guessed_rate or Fraction(25), Fraction(0)
        for packet in islice(stream.container.demux(stream), skipped, None):
            try:
                frames = packet.decode()
            except av.InvalidDataError:  # the frames after it may be sound
                frames, is_damaged = [], True
            for frame in frames:
                if entry and frame.pts is not None and frame.pts < entry.pts:  # stored after it, but shown before
                    continue
                # AVI stores no times of showing, and FFmpeg's guesses at them are out of order if there are B-frames.
                stamp = frame.dts if container == "avi" else frame.pts
                time = time + 1 / rate if stamp is None else stamp * stream.time_base
                origin = time if origin is None else origin
                seconds = round(float(time - origin), 6)
                if end and seconds >= end:
                    if is_damaged:
                        raise ImageError(f"{name} is damaged: frames may be missing before {end:g} s")
                    return
                is_damaged |= frame.is_corrupt
                yield count, seconds, frame
                count += 1
    if not count:
        raise ImageError(f"{name} is damaged: none of its frames can be decoded")
    if is_damaged or not is_whole(file, container):
        raise ImageError(f"{name} is damaged or cut short: frames may be missing beyond the {count:,} that were read")


def open_video(source: IO[bytes] | str, container: str | None, **options: str) -> Any:
    """The limit also holds for the frames that FFmpeg decodes to learn about the stream."""
    av = require("av", "media", "Reading a video")
    # Before version 19, PyAV refuses a video whose tags are not UTF-8, unless it is told not to.
    lenient = {"metadata_errors": "replace"} if int(av.__version__.partition(".")[0]) < 19 else {}
    return av.open(source, "r", container, options=PIXEL_LIMIT | options, **lenient)


@contextmanager
def _open_stream(file: IO[bytes], container: str, name: str) -> Iterator[Any]:
    file.seek(0)
    with open_video(file, container) as video:
        stream = video.streams.best("video")
        if stream is None:
            raise ImageError(f"{name} holds no video")
        if stream.frames == 1:  # a HEIC sequence's cover
            stream = max(video.streams.video, key=lambda each: each.frames)
        codec = stream.codec_context
        refuse_oversized((codec.width or 1, codec.height or 1), name)
        codec.options = dict(PIXEL_LIMIT)
        yield stream


def _entry_before(start: float, file: IO[bytes], container: str, name: str) -> _Entry | None:
    """The last one, found by counting packets, as a seek would lose the frames' numbers. None if in any doubt."""
    av = require("av", "media", "Reading a video")
    with _open_stream(file, container, name) as stream, suppress(av.FFmpegError):
        if stream.codec_context.codec.canonical_name not in COUNTABLE_CODECS:
            return None
        decoded: list[int] = []
        stamps, key, place = [], None, 0
        for number, packet in enumerate(stream.container.demux(stream)):
            if not packet.size:
                break
            if packet.pts is None or packet.is_corrupt:
                return None
            if len(decoded) < FRAMES_COMPARED:
                decoded += [frame.pts for frame in packet.decode()]
            elif None in decoded or (packet.pts - decoded[0]) * stream.time_base >= start - 1e-6:
                break
            elif packet.is_keyframe and not packet.is_discard:
                key, place = packet, number
            if not packet.is_discard:  # an edit list hides it
                stamps.append(packet.pts)
        if key is None:
            return None
        shown = sorted(each for each in stamps if each >= decoded[0])
        if shown[: len(decoded)] != decoded or len(set(shown)) < len(shown) or key.pts <= decoded[-1]:
            return None
        stream.codec_context.flush_buffers()
        # Some key frames only begin a gradual refresh, and give no picture by themselves.
        if [(each.pts, each.is_corrupt) for each in (*key.decode(), *stream.decode(None))] == [(key.pts, False)]:
            return _Entry(place, key.pts, shown.index(key.pts), decoded[0] * stream.time_base)
    return None


def read_frame(frame: Any) -> Decoded:
    if frame.format.name.startswith(RAW_FORMATS):
        values = frame.to_ndarray()
        values = values[..., 2::-1] if frame.format.name.startswith("bgr") else values
        image, notices = from_array(values, 2 ** frame.format.components[0].bits - 1)
    else:
        image, notices = frame.to_image(), []
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is not None:
        a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
        turn = VIDEO_TURNS.get((_sign(a), _sign(b), _sign(c), _sign(d)))
        image = image if turn is None else image.transpose(turn)
    return Decoded(image, notices + [DAMAGED_FRAME] * frame.is_corrupt)


def _sign(value: int) -> int:
    return (value > 0) - (value < 0)
