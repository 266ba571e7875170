"""Removes what a picture's file says of where, when and by whom it was taken, without encoding it again."""

import io
from itertools import takewhile

from la_neuron.core.images.reading import JPEG_END, JPEG_MARKER, JPEG_SCAN, PNG_SIGNATURE, png_chunks

PNG_KEPT = b"IHDR PLTE IDAT tRNS iCCP sRGB gAMA cHRM cICP sBIT mDCV cLLI acTL fcTL fdAT".split()
PNG_END = b"\0\0\0\0IEND\xaeB`\x82"
JPEG_START = b"\xff\xd8"
JPEG_EXTRAS = (*range(0xE0, 0xF0), 0xFE)  # application segments and comments
JPEG_KEPT = {0xE2: b"ICC_PROFILE\0", 0xEE: b"Adobe"}


def without_metadata(data: bytes) -> bytes:
    """Keeps only what a JPEG's or a PNG's pixels and colours need. The orientation goes too, so it must be upright."""
    if data.startswith(PNG_SIGNATURE):
        return _bare_png(data)
    if data.startswith(JPEG_START):
        return _bare_jpeg(data)
    raise ValueError("only a JPEG or a PNG can be stripped of its metadata")


def _bare_png(data: bytes) -> bytes:
    chunks = takewhile(lambda chunk: chunk[0] != b"IEND", png_chunks(io.BytesIO(data)))
    return b"".join([PNG_SIGNATURE, *(data[start:end] for kind, start, end in chunks if kind in PNG_KEPT), PNG_END])


def _bare_jpeg(data: bytes) -> bytes:
    kept, at = [JPEG_START], 0
    while (marker := JPEG_MARKER.search(data, at)) and marker[0] != JPEG_END:
        kind, at = marker[1][0], marker.end() + int.from_bytes(data[marker.end() : marker.end() + 2], "big")
        body = data[marker.end() + 2 : at]
        if kind == JPEG_SCAN:  # its length leaves out the coded pixels, which run to the next marker
            at = following.start() if (following := JPEG_MARKER.search(data, at)) else len(data)
        if kind == 0xE0 and body.startswith(b"JFIF\0") and len(body) >= 14:  # it implies YCbCr; a thumbnail follows
            kept.append(b"\xff\xe0\0\x10" + body[:12] + b"\0\0")
        elif kind not in JPEG_EXTRAS or (kind in JPEG_KEPT and body.startswith(JPEG_KEPT[kind])):
            kept.append(data[marker.start() : at])
    return b"".join([*kept, JPEG_END])
