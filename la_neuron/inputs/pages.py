"""The pages of a PDF or a TIFF, and the frames of a video, one at a time."""

import io
import math
import os
import struct
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

from PIL import Image

from la_neuron.errors import ImageError, LaNeuronError, SettingsError, require
from la_neuron.inputs.images import (
    HEIF_BRANDS,
    MAX_PIXELS,
    EncodedSource,
    open_file,
    opened,
    refuse_oversized,
    upright_rgb,
)
from la_neuron.inputs.picture import Picture
from la_neuron.settings import DEFAULT_DPI, Paging
from la_neuron.validation import validated

POINTS_PER_INCH = 72
SNIFFED_BYTES = 1024  # a PDF's header may stand anywhere in these
TIFF_SUBFILE_TYPE, TIFF_THUMBNAIL_OR_MASK = 254, 0b101
# FFmpeg is told the container. Left to guess, it would follow a playlist to other files and hosts.
VIDEO_SIGNATURES = {
    b"\x1a\x45\xdf\xa3": "matroska",
    b"\x00\x00\x01\xba": "mpeg",
    b"\x30\x26\xb2\x75": "asf",
    b"FLV\x01": "flv",
    b"OggS": "ogg",
}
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

_pdfium = threading.RLock()  # it allows one call at a time, even on different documents


@dataclass(frozen=True)
class Page:
    """A page or a frame that has not been rendered yet."""

    place: dict[str, Any]  # `page` (from 1), or `frame` (from 0) and `seconds`; empty for a plain image
    render: Callable[[], Image.Image]
    file: Path | bytes | None = None  # of a plain image

    def picture(self, name: str | None = None) -> Picture:
        """It outlives the file. A plain image stays encoded, for `Picture` to decode no more of it than it needs."""
        if self.file is None:
            return Picture(self.render(), name)
        with open_file(self.file, name or "the image") as file:
            return Picture(file, name)


def pages(
    source: EncodedSource, *, dpi: float = DEFAULT_DPI, stride: int = 1, name: str | None = None
) -> Generator[Image.Image, None, None]:
    """Lazily, each page of a PDF or a TIFF, or every `stride`th frame of a video, as an upright RGB image.

    `source` is a path or bytes; a plain image gives itself. Each image's `info` holds `page` (from 1), or `frame`
    (from 0) and `seconds`. `name` is what errors call the source.
    """
    paging = validated(Paging, {"dpi": dpi, "stride": stride}, SettingsError, "settings")
    if isinstance(source, str | os.PathLike):
        return _rendered(Path(source).expanduser(), paging, name or str(source)[:500])
    if isinstance(source, bytes | bytearray | memoryview):
        return _rendered(bytes(source), paging, name or "the file")
    raise ImageError(f"pages() takes a path or bytes, not {type(source).__name__}")


def _rendered(source: Path | bytes, paging: Paging, name: str) -> Generator[Image.Image, None, None]:
    with open_pages(source, paging, name) as parts:
        for part in parts:
            image = part.render()
            image.info.update(part.place.items())
            yield image


@contextmanager
def open_pages(source: Path | bytes, paging: Paging, name: str) -> Iterator[Iterator[Page]]:
    """A page can be rendered until the context ends, and one that fails does not spoil the others."""
    with _worded(name):
        file = io.BytesIO(source) if isinstance(source, bytes) else source.open("rb")
    with file:
        with _worded(name):
            kind = kind_of(file.read(SNIFFED_BYTES))
            file.seek(0)
        if kind == "pdf":
            with _open_pdf(file, name) as document:
                yield _pdf_pages(document, paging.dpi, name)
        elif kind in ("tiff", "image"):
            yield _image_pages(source, kind, name)
        else:
            with closing(_frames(file, kind, paging.stride, name)) as frames:
                yield frames


def kind_of(start: bytes) -> str:
    """From a file's first bytes: `pdf`, `tiff`, FFmpeg's name for a video's container, or else `image`."""
    if start[:4] in (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"):
        return "tiff"
    if start[4:8] in (b"ftyp", b"moov", b"mdat", b"wide", b"free"):
        return "image" if start[8:12] in (*HEIF_BRANDS, b"avif", b"avis") else "mov"
    if start[:4] == b"RIFF":
        return "avi" if start[8:12] == b"AVI " else "image"
    if start[:4] in VIDEO_SIGNATURES:
        return VIDEO_SIGNATURES[start[:4]]
    if start.startswith((b"\xff\xd8", b"\x89PNG", b"GIF8", b"BM")):
        return "image"
    if start[0:752:188] == b"GGGG" or start[4:772:192] == b"GGGG":  # every packet starts with that byte
        return "mpegts"
    return "pdf" if b"%PDF-" in start else "image"


@contextmanager
def _worded(name: str) -> Iterator[None]:
    try:
        yield
    except LaNeuronError:
        raise
    except (FileNotFoundError, IsADirectoryError, PermissionError) as cause:
        raise ImageError(f"cannot open {name}: {cause.strerror}") from None
    except Exception as cause:  # PDFium and FFmpeg have many errors with no common base
        if "password" in str(cause):
            raise ImageError(f"{name} is locked with a password. Save a copy without one") from None
        raise ImageError(f"{name} is damaged: {getattr(cause, 'strerror', None) or cause}") from None


@contextmanager
def _open_pdf(file: IO[bytes], name: str) -> Iterator[Any]:
    pdfium = require("pypdfium2", "media", "Reading a PDF")
    with _pdfium, _worded(name):
        document = pdfium.PdfDocument(file)
    try:
        with _pdfium, _worded(name):
            document.init_forms()  # or filled-in fields stay blank
        yield document
    finally:
        with _pdfium:
            document.close()


def _pdf_pages(document: Any, dpi: float, name: str) -> Iterator[Page]:
    with _pdfium:
        count = len(document)
    for index in range(count):
        yield Page({"page": index + 1}, partial(_render_pdf_page, document, index, dpi, f"page {index + 1} of {name}"))


def _render_pdf_page(document: Any, index: int, dpi: float, name: str) -> Image.Image:
    with _pdfium, _worded(name), closing(document[index]) as page:
        scale = dpi / POINTS_PER_INCH * (1 - 1e-7)  # sides are rounded up, and 1650.0000001 should stay 1650
        width, height = (math.ceil(side * scale) for side in page.get_size())
        if width * height > MAX_PIXELS:
            raise ImageError(
                f"{name} would have {width}×{height} pixels at {dpi:g} dpi, over the limit of {MAX_PIXELS:,}. "
                "Use a lower dpi"
            )
        with closing(page.render(scale=scale)) as bitmap:
            return bitmap.to_pil().convert("RGB")


def _image_pages(source: Path | bytes, kind: str, name: str) -> Iterator[Page]:
    indices = [0]
    if kind == "tiff":
        with opened(source, name) as image:
            indices = [index for index in range(getattr(image, "n_frames", 1)) if _is_page(image, index)] or [0]
    if len(indices) == 1:
        yield Page({}, partial(_render_image, source, indices[0], name), source if kind == "image" else None)
        return
    for number, index in enumerate(indices, 1):
        yield Page({"page": number}, partial(_render_image, source, index, f"page {number} of {name}"))


def _is_page(tiff: Any, index: int) -> bool:
    tiff.seek(index)
    return not tiff.tag_v2.get(TIFF_SUBFILE_TYPE, 0) & TIFF_THUMBNAIL_OR_MASK


def _render_image(source: Path | bytes, index: int, name: str) -> Image.Image:
    with opened(source, name) as image:
        if index:
            image.seek(index)
            refuse_oversized(image.size, name)
        upright = upright_rgb(image).copy()
    upright.info.clear()
    return upright


def _frames(file: IO[bytes], container: str, stride: int, name: str) -> Generator[Page, None, None]:
    av = require("av", "media", "Reading a video")
    limit = {"max_pixels": str(MAX_PIXELS)}  # also for the frames that FFmpeg decodes to learn about the stream
    # Before version 19, PyAV refuses a video whose tags are not UTF-8, unless it is told not to.
    lenient = {"metadata_errors": "replace"} if int(av.__version__.partition(".")[0]) < 19 else {}
    with _worded(name), av.open(file, "r", container, options=limit, **lenient) as video:
        stream = video.streams.best("video")
        if stream is None:
            raise ImageError(f"{name} holds no video")
        codec = stream.codec_context
        refuse_oversized((codec.width or 1, codec.height or 1), name)
        codec.options = limit
        rate, start, index = stream.guessed_rate or 25, None, -1
        for index, frame in enumerate(video.decode(stream)):
            time = float(index / rate) if frame.time is None else frame.time
            start = time if start is None else start
            if index % stride == 0:
                place = {"frame": index, "seconds": round(time - start, 6)}
                yield Page(place, partial(_render_frame, frame, f"frame {index} of {name}"))
        if index < 0:
            raise ImageError(f"{name} is damaged: none of its frames can be decoded")


def _render_frame(frame: Any, name: str) -> Image.Image:
    with _worded(name):
        image = frame.to_image()
        matrix = frame.side_data.get("DISPLAYMATRIX")
        if matrix is None:
            return image
        a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
        turn = VIDEO_TURNS.get((_sign(a), _sign(b), _sign(c), _sign(d)))
        return image if turn is None else image.transpose(turn)


def _sign(value: int) -> int:
    return (value > 0) - (value < 0)
