"""The frames of a video, read by FFmpeg."""

import struct
from collections.abc import Generator
from typing import IO, Any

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
DAMAGED_FRAME = "this frame is damaged, and the decoder made up a part of it"


def timed_frames(file: IO[bytes], container: str, name: str) -> Generator[tuple[Any, float], None, None]:
    """Each of PyAV's frames, with its seconds from the first. Damage raises after the frames that can be read."""
    av = require("av", "media", "Reading a video")
    limit = {"max_pixels": str(MAX_PIXELS)}  # also for the frames that FFmpeg decodes to learn about the stream
    # Before version 19, PyAV refuses a video whose tags are not UTF-8, unless it is told not to.
    lenient = {"metadata_errors": "replace"} if int(av.__version__.partition(".")[0]) < 19 else {}
    with av.open(file, "r", container, options=limit, **lenient) as video:
        stream = video.streams.best("video")
        if stream is None:
            raise ImageError(f"{name} holds no video")
        if stream.frames == 1:  # a HEIC sequence's cover
            stream = max(video.streams.video, key=lambda each: each.frames)
        codec = stream.codec_context
        refuse_oversized((codec.width or 1, codec.height or 1), name)
        codec.options = limit
        rate, start, count, is_damaged = stream.guessed_rate or 25, None, 0, False
        for packet in video.demux(stream):
            try:
                frames = packet.decode()
            except av.InvalidDataError:  # the frames after it may be sound
                frames, is_damaged = [], True
            for frame in frames:
                time = float(count / rate) if frame.time is None else frame.time
                start = time if start is None else start
                is_damaged |= frame.is_corrupt
                count += 1
                yield frame, time - start
    if not count:
        raise ImageError(f"{name} is damaged: none of its frames can be decoded")
    if is_damaged or not is_whole(file, container):
        raise ImageError(f"{name} is damaged or cut short: frames may be missing beyond the {count:,} that were read")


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
