"""The pages of a PDF or a TIFF, and the frames of a video or an animation, one at a time."""

import io
import math
import os
import threading
import warnings
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain, count
from pathlib import Path
from typing import IO, Any

from PIL import Image

from la_neuron.core.errors import ImageError, LaNeuronError, NoticeWarning, SettingsError, require
from la_neuron.core.images.containers import SNIFFED_BYTES, kind_of
from la_neuron.core.images.picture import Picture
from la_neuron.core.images.reading import (
    MAX_PIXELS,
    Decoded,
    EncodedSource,
    decoding,
    is_deep_colour_png,
    open_file,
    read_header,
    refuse_oversized,
    upright_rgb,
)
from la_neuron.core.images.sizing import Size
from la_neuron.core.images.stills import is_animated, read_still
from la_neuron.core.images.tiffs import TiffReader, page_size
from la_neuron.core.images.videos import read_frame, timed_frames
from la_neuron.core.settings import DEFAULT_DPI, Paging
from la_neuron.core.urls import without_secrets
from la_neuron.core.validation import validated

POINTS_PER_INCH = 72

_pdfium = threading.RLock()  # it allows one call at a time, even on different documents


@dataclass(frozen=True)
class Page:
    """A page or a frame that has not been rendered yet."""

    place: dict[str, Any]  # `page` (from 1), or `frame` (from 0) and `seconds`; empty for a plain image
    size: Size  # before any turn that sets it upright
    read: Callable[[], Decoded]
    file: Path | bytes | None = None  # of a plain image

    def render(self) -> Image.Image:
        return self.read().image

    def picture(self, name: str | None = None) -> Picture:
        """It outlives the file. A plain image stays encoded, for `Picture` to decode no more of it than it needs."""
        if self.file is None:
            return Picture(self.read(), name)
        with open_file(self.file, name or "the image") as file:
            return Picture(file, name)


def pages(
    source: EncodedSource, *, dpi: float = DEFAULT_DPI, stride: int = 1, name: str | None = None
) -> Generator[Image.Image, None, None]:
    """Lazily, as upright RGB images, each page of a PDF or TIFF, or every `stride`th frame of a video or animation.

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
            image, notices = part.read()
            for notice in notices:
                warnings.warn(notice, NoticeWarning, stacklevel=2)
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
        elif kind == "tiff":
            yield _tiff_pages(file, name)
        elif kind == "image":
            yield _image_pages(source, file, paging.stride, name)
        else:
            with closing(_video_frames(file, kind, paging.stride, name)) as frames:
                yield frames


@contextmanager
def _worded(name: str) -> Iterator[None]:
    try:
        yield
    except LaNeuronError:
        raise
    except (FileNotFoundError, IsADirectoryError, PermissionError) as cause:
        raise ImageError(f"cannot open {without_secrets(name)}: {cause.strerror}") from None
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
    scale = dpi / POINTS_PER_INCH * (1 - 1e-7)  # sides are rounded up, and 1650.0000001 should stay 1650
    with _pdfium:
        total = len(document)
    for index in range(total):
        size = _pdf_page_size(document, index, scale)
        read = partial(_read_pdf_page, document, index, scale, dpi, f"page {index + 1} of {name}")
        yield Page({"page": index + 1}, size, read)


def _pdf_page_size(document: Any, index: int, scale: float) -> Size:
    try:
        with _pdfium:
            width, height = (math.ceil(side * scale) for side in document.get_page_size(index))
    except Exception:  # rendering it will say why, and the other pages are not spoiled
        return 0, 0
    return width, height


def _read_pdf_page(document: Any, index: int, scale: float, dpi: float, name: str) -> Decoded:
    with _pdfium, _worded(name), closing(document[index]) as page:
        width, height = (math.ceil(side * scale) for side in page.get_size())
        if width * height > MAX_PIXELS:
            raise ImageError(
                f"{name} would have {width}×{height} pixels at {dpi:g} dpi, over the limit of {MAX_PIXELS:,}. "
                "Use a lower dpi"
            )
        with closing(page.render(scale=scale)) as bitmap:
            return Decoded(bitmap.to_pil().convert("RGB"), [])


def _tiff_pages(file: IO[bytes], name: str) -> Iterator[Page]:
    reader = TiffReader(file, name)

    def numbered(number: int, page: Any) -> Page:
        return Page({"page": number}, page_size(page), partial(reader.read, page, f"page {number} of {name}"))

    found = reader.pages()
    first = next(found)
    try:
        second = next(found, None)
    except ImageError:
        yield numbered(1, first)
        raise
    if second is None:
        yield Page({}, page_size(first), partial(reader.read, first, name))
    else:
        yield from map(numbered, count(1), chain([first, second], found))


def _image_pages(source: Path | bytes, file: IO[bytes], stride: int, name: str) -> Iterator[Page]:
    with decoding(name):
        image = read_header(file, name)
    if is_animated(image):
        with decoding(name):
            yield from _animation_frames(read_header(file, name), stride, name)
    else:
        yield Page({}, image.size, lambda: read_still(source, name).detached(), source)


def _animation_frames(image: Any, stride: int, name: str) -> Iterator[Page]:
    """Each is drawn over the one before it, so each is decoded in its turn."""
    if is_deep_colour_png(image):
        raise ImageError(f"{name} is an animation in 16-bit colour, which cannot be read. Save it as a TIFF or a video")
    main = image.tell()  # a HEIC file's main photo need not be stored first
    stored = count() if image.format == "GIF" else chain([main], range(main), range(main + 1, image.n_frames))
    milliseconds = 0.0
    for number, index in enumerate(stored):
        try:
            image.seek(index)
        except EOFError:
            if image.format == "GIF":  # the others say how many frames they have
                return
            raise
        refuse_oversized(image.size, name)
        image.load()
        if number % stride == 0:
            place = {"frame": number, "seconds": round(milliseconds / 1000, 6)}
            yield Page(place, image.size, upright_rgb(image).detached().detached)
        milliseconds += image.info.get("duration") or 0


def _video_frames(file: IO[bytes], container: str, stride: int, name: str) -> Generator[Page, None, None]:
    with _worded(name), closing(timed_frames(file, container, name)) as frames:
        for index, (frame, seconds) in enumerate(frames):
            if index % stride == 0:
                place = {"frame": index, "seconds": round(seconds, 6)}
                yield Page(place, (frame.width, frame.height), partial(_read_frame, frame, f"frame {index} of {name}"))


def _read_frame(frame: Any, name: str) -> Decoded:
    with _worded(name):
        return read_frame(frame)
