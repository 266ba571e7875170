"""Mends the bytes of two kinds of file with sound pixels, which Pillow reads only if the whole process relaxes it."""

import hashlib
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import IO

from PIL import JpegImagePlugin, PngImagePlugin

PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
# What stands before the compressed data, in each kind of chunk that Pillow inflates.
PNG_DEFLATED = {
    b"iCCP": re.compile(rb"[^\0]*\0\0"),
    b"zTXt": re.compile(rb"[^\0]*\0\0"),
    b"iTXt": re.compile(rb"[^\0]*\0\x01\0[^\0]*\0[^\0]*\0"),
}

JPEG_END = b"\xff\xd9"
JPEG_MARKER = re.compile(rb"\xff([^\x00\x01\xd0-\xd8\xff])")  # but for those that have no length
JPEG_SCAN, JPEG_PROGRESSIVE = 0xDA, (0xC2, 0xCA)
# Arbitrary data after each of the eight restart markers, so that a decoder that wants more always finds some.
JPEG_FILLER = b"".join(bytes(range(0xA5, 0xE5)) + bytes([0xFF, restart]) for restart in [*range(0xD0, 0xD8)] * 2)


def png_without_large_metadata(file: IO[bytes]) -> IO[bytes]:
    """`file` itself, unless a colour profile or a text in it inflates to more than Pillow allows."""
    large, at = [], len(PNG_SIGNATURE)
    file.seek(at)
    while (header := file.read(8))[4:].isalpha():
        length = int.from_bytes(header[:4], "big")
        if header[4:] in PNG_DEFLATED and _inflates_too_far(header[4:], file.read(length)):
            large.append((at, at + length + 12))
        at = file.seek(at + length + 12)
    if not large:
        return file
    file.seek(0)
    data = bytearray(file.read())
    for start, end in reversed(large):
        del data[start:end]
    return io.BytesIO(data)


def _inflates_too_far(kind: bytes, body: bytes) -> bool:
    inflater = zlib.decompressobj()
    if prefix := PNG_DEFLATED[kind].match(body):
        with suppress(zlib.error):
            inflater.decompress(body[prefix.end() :], PngImagePlugin.MAX_TEXT_CHUNK)
    return bool(inflater.unconsumed_tail)


def jpeg_lacks_end(file: IO[bytes]) -> bool:
    file.seek(-len(JPEG_END), io.SEEK_END)
    if file.read() == JPEG_END:
        return False
    file.seek(0)  # phones append a video or their own data after the marker
    return all(marker != JPEG_END[1] for marker, _ in _jpeg_segments(file.read()))


def ended_jpeg(file: IO[bytes]) -> IO[bytes]:
    """With its end marker, if nothing else is missing: then what follows its data has no effect on its pixels."""
    file.seek(0)
    data = file.read().rstrip(b"\xff")
    if not _has_every_scan(data) or _pixel_hash(data + JPEG_END) != _pixel_hash(data + JPEG_FILLER + JPEG_END):
        raise OSError("image file is truncated")
    return io.BytesIO(data + JPEG_END)


def _jpeg_segments(data: bytes) -> Iterator[tuple[int, bytes]]:
    at = 0
    while marker := JPEG_MARKER.search(data, at):
        at = marker.end() + int.from_bytes(data[marker.end() : marker.end() + 2], "big")
        yield marker[1][0], data[marker.end() + 2 : at]


def _has_every_scan(data: bytes) -> bool:
    """Whether the scans give the last bit of each of the 64 coefficients of each component."""
    given: set[tuple[int, int]] = set()
    is_progressive = False
    for marker, body in _jpeg_segments(data):
        is_progressive |= marker in JPEG_PROGRESSIVE
        if marker == JPEG_SCAN and body and len(body) == 2 * body[0] + 4:
            first, last, bits = body[-3:] if is_progressive else (0, 63, 0)
            if bits & 0xF == 0:
                given |= {(component, index) for component in body[1:-3:2] for index in range(first, last + 1)}
    return len(given) >= 64 * len(JpegImagePlugin.JpegImageFile(io.BytesIO(data)).getbands())


def _pixel_hash(data: bytes) -> bytes:
    return hashlib.sha256(JpegImagePlugin.JpegImageFile(io.BytesIO(data)).tobytes()).digest()
