"""Reads one still image with every bit of its values. Pillow keeps only the top eight of deep colour."""

import re
from itertools import islice
from typing import IO, Any

import numpy as np
from PIL import ExifTags, Image, JpegImagePlugin, PngImagePlugin

from la_neuron.core.errors import ImageError, require
from la_neuron.core.images.containers import HEIF_SEQUENCE_BRANDS, kind_of
from la_neuron.core.images.reading import (
    JPEG_FORMATS,
    Decoded,
    EncodedSource,
    decoding,
    ended_jpeg,
    from_array,
    is_deep_colour_png,
    jpeg_lacks_end,
    open_seekable,
    orientation,
    read_header,
    upright_rgb,
    upright_size,
)
from la_neuron.core.images.tiffs import GREY, TiffReader

ANIMATED_FORMATS = ("GIF", "PNG", "WEBP", "AVIF", "HEIF")  # a JPEG's further images are its previews and gain maps
ONE_FRAME = "only one of the file's frames was read. la_neuron.pages() gives them all"
ONE_PAGE = "only one of the file's pages was read. la_neuron.pages() gives them all"
JPEG_2000_START, JPEG_2000_DEPTH_AT = b"\xff\x4f\xff\x51", 42


def read_still(source: EncodedSource, name: str, at_least: tuple[int, int] | None = None) -> Decoded:
    """A JPEG may come at a half, a quarter or an eighth of its size, if that is `at_least` this large."""
    with open_seekable(source, name) as file, decoding(name):
        start = file.read(16)
        if kind_of(start) == "tiff":
            return _first_page(TiffReader(file, name), name)
        image = read_header(file, name)
        if image.format in JPEG_FORMATS and jpeg_lacks_end(file):
            image = JpegImagePlugin.JpegImageFile(ended_jpeg(file))
        if image.format in JPEG_FORMATS and at_least:
            image.draft(None, at_least if image.size == upright_size(image) else at_least[::-1])
        has_more = is_animated(image) or (image.format in ANIMATED_FORMATS and start[8:12] in HEIF_SEQUENCE_BRANDS)
        return (read_deep(image) or upright_rgb(image)).noting([ONE_FRAME] * has_more)


def snapshot(image: Image.Image, name: str) -> Decoded | Image.Image:
    """Of a caller's image: a copy, or its decoded pixels where its file has more to say than a copy would."""
    is_first = image.tell() == 0  # a caller who went to another frame knows of them
    decoded, notices = None, [ONE_FRAME] * (is_first and is_animated(image))
    file: Any = getattr(image, "fp", None)
    is_unread = bool(getattr(image, "tile", None)) and file is not None and not file.closed
    if is_unread and image.format == "TIFF" and (is_first or _is_misread_tiff(image)):
        reader = TiffReader(file, name)
        notices = [ONE_PAGE] * (is_first and _has_more_pages(reader))
        decoded = reader.read(reader.directory(image.tell()), name) if _is_misread_tiff(image) else None
    elif is_unread and is_first:
        decoded = read_deep(image)
    if decoded is None and not notices:
        return image.copy()
    return (decoded or upright_rgb(image.copy())).noting(notices)


def is_animated(image: Image.Image) -> bool:
    try:
        return image.format in ANIMATED_FORMATS and getattr(image, "is_animated", False)
    except Exception:  # a GIF that breaks off in its second frame
        return True


def _is_misread_tiff(image: Any) -> bool:
    tags, known = image.tag_v2, ExifTags.Base
    is_deep = max(tags.get(known.BitsPerSample, [1])) > 8 or 2 in tags.get(known.SampleFormat, [])  # 2: signed
    return is_deep and not (image.mode.startswith("I;16") and tags.get(known.PhotometricInterpretation) == GREY)


def _first_page(reader: TiffReader, name: str) -> Decoded:
    return reader.read(next(reader.pages()), name).noting([ONE_PAGE] * _has_more_pages(reader))


def _has_more_pages(reader: TiffReader) -> bool:
    try:
        return len(list(islice(reader.pages(), 2))) > 1
    except ImageError:
        return True


def read_deep(image: Any) -> Decoded | None:
    """From the file behind an image that is not loaded yet. None where Pillow itself gives the file's values."""
    if is_deep_colour_png(image):
        values = require("imagecodecs", "media", "A PNG with 16-bit colour").png_decode(_bytes(image.fp))
        image.fp.seek(0)
        turn, (rgb, notices) = orientation(PngImagePlugin.PngImageFile(image.fp)), from_array(values)
        return Decoded(rgb if turn is None else rgb.transpose(turn), notices)
    if image.format == "PPM":
        return _deep_ppm(image)
    return _deep_jpeg_2000(image) if image.format == "JPEG2000" else None


def _bytes(file: IO[bytes], start: int = 0) -> bytes:
    file.seek(start)
    return file.read()


def _deep_ppm(image: Any) -> Decoded | None:
    """Pillow has read the header, and the rest is bare numbers."""
    codec, _, offset, arguments = image.tile[0]
    if not codec.startswith("ppm") or image.mode not in ("I", "RGB") or (white := arguments[-1]) <= 255:
        return None
    data, shape = _bytes(image.fp, offset), (image.height, image.width, len(image.getbands()))
    if codec == "ppm_plain":
        values = np.array(re.sub(rb"#[^\r\n]*", b"", data).split()[: np.prod(shape)], np.uint16)
    else:
        values = np.frombuffer(data, ">u2", np.prod(shape))
    return from_array(values.reshape(shape), white)


def _deep_jpeg_2000(image: Any) -> Decoded | None:
    data = _bytes(image.fp)
    is_signed, top_bit = divmod(data[data.index(JPEG_2000_START) + JPEG_2000_DEPTH_AT], 128)
    if top_bit < 8 or image.mode == "CMYK":
        return None
    values = require("imagecodecs", "media", "A JPEG 2000 of over 8 bits").jpeg2k_decode(data)
    return from_array(values, None if is_signed else 2 ** (top_bit + 1) - 1)
