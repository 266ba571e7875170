"""The pages of a PDF or a TIFF, and the frames of a video or an animation, one at a time."""

import io
import math
import os
import threading
import warnings
from collections.abc import Callable, Collection, Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from itertools import chain, count, starmap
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
from la_neuron.core.ranges import page_spans
from la_neuron.core.settings import DEFAULT_DPI, Paging
from la_neuron.core.urls import without_secrets
from la_neuron.core.validation import counted, validated

POINTS_PER_INCH = 72
TIME_SLACK = Fraction(1, 1000)  # many containers round their times to a millisecond

_pdfium = threading.RLock()  # it allows one call at a time, even on different documents


class EmptyRangeError(ImageError):
    """The file is sound, but has none of the chosen pages or frames."""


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
    source: EncodedSource,
    *,
    dpi: float = DEFAULT_DPI,
    stride: int = 1,
    pages: str | int | Collection[int] | None = None,
    start: float | str | None = None,
    end: float | str | None = None,
    fps: float | None = None,
    name: str | None = None,
) -> Generator[Image.Image, None, None]:
    """Lazily, as upright RGB images, each page of a PDF or TIFF, or every `stride`th frame of a video or animation.

    `source` is a path or bytes; a plain image gives itself. Each image's `info` holds `page` (from 1), or `frame`
    (from 0) and `seconds`. `name` is what errors call the source.

    `pages` chooses pages, such as "1-3,7,10-". `start` and `end` choose a video's frames by seconds or by a time such
    as "1:30", and `fps` takes so many for each second. A file with nothing in that range gives a warning.
    """
    given = {"dpi": dpi, "stride": stride, "pages": pages, "start": start, "end": end, "fps": fps}
    paging = validated(Paging, given, SettingsError, "settings")
    if isinstance(source, str | os.PathLike):
        return _rendered(Path(source).expanduser(), paging, name or str(source)[:500])
    if isinstance(source, bytes | bytearray | memoryview):
        return _rendered(bytes(source), paging, name or "the file")
    raise ImageError(f"pages() takes a path or bytes, not {type(source).__name__}")


def _rendered(source: Path | bytes, paging: Paging, name: str) -> Generator[Image.Image, None, None]:
    try:
        with open_pages(source, paging, name) as parts:
            for part in parts:
                image, notices = part.read()
                for notice in notices:
                    warnings.warn(notice, NoticeWarning, stacklevel=2)
                image.info.update(part.place.items())
                yield image
    except EmptyRangeError as error:
        warnings.warn(str(error), NoticeWarning, stacklevel=2)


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
                yield _pdf_pages(document, paging, name)
        elif kind == "tiff":
            yield _tiff_pages(file, paging, name)
        elif kind == "image":
            yield _image_pages(source, file, paging, name)
        else:
            with closing(_video_frames(file, kind, paging, name)) as frames:
                yield frames


def _chosen_pages(every: Iterable[Any], paging: Paging, name: str) -> Iterator[tuple[int, Any]]:
    """With their numbers. It asks for none past the last that is chosen."""
    spans, number = page_spans(paging.pages), 0
    for number, page in enumerate(every, 1):
        if any(first <= number <= last for first, last in spans):
            yield number, page
        if number == spans[-1][1]:
            return
    if number < spans[0][0]:
        raise EmptyRangeError(f"{name} has {counted(number, 'page')}, and none in {paging.range_in_words('pages')}")


def _chosen_frames(
    every: Iterable[tuple[int, float, Any]], paging: Paging, name: str
) -> Iterator[tuple[dict[str, Any], Any]]:
    """With their places. `fps` takes the first of each interval, and those count from 0 s whatever the start."""
    rate, interval, seconds, is_empty = Fraction(str(paging.fps or 0)), None, 0.0, True
    for number, seconds, frame in every:
        before, interval = interval, math.floor((Fraction(seconds) + TIME_SLACK) * rate) if rate else number
        if interval != before and number % paging.stride == 0 and (not paging.start or seconds >= paging.start):
            is_empty = False
            yield {"frame": number, "seconds": seconds}, frame
    if is_empty:
        chosen = paging.range_in_words("start", "end", "fps")
        raise EmptyRangeError(f"{name} has no frame to take with {chosen}. The last one read is at {seconds:g} s")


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


def _pdf_pages(document: Any, paging: Paging, name: str) -> Iterator[Page]:
    scale = paging.dpi / POINTS_PER_INCH * (1 - 1e-7)  # sides are rounded up, and 1650.0000001 should stay 1650
    with _pdfium:
        total = len(document)
    for number, index in _chosen_pages(range(total), paging, name):
        size = _pdf_page_size(document, index, scale)
        read = partial(_read_pdf_page, document, index, scale, paging.dpi, f"page {number} of {name}")
        yield Page({"page": number}, size, read)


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


def _tiff_pages(file: IO[bytes], paging: Paging, name: str) -> Iterator[Page]:
    reader = TiffReader(file, name)

    def numbered(number: int, page: Any) -> Page:
        return Page({"page": number}, page_size(page), partial(reader.read, page, f"page {number} of {name}"))

    found = reader.pages()
    first = next(found)
    try:
        second = next(found, None)
    except ImageError:
        if page_spans(paging.pages)[0][0] == 1:
            yield numbered(1, first)
        raise
    if second is None:
        yield Page({}, page_size(first), partial(reader.read, first, name))
    else:
        yield from starmap(numbered, _chosen_pages(chain([first, second], found), paging, name))


def _image_pages(source: Path | bytes, file: IO[bytes], paging: Paging, name: str) -> Iterator[Page]:
    with decoding(name):
        image = read_header(file, name)
    if is_animated(image):
        with decoding(name):
            frames = _animation_frames(read_header(file, name), paging.end, name)
            for place, frame in _chosen_frames(frames, paging, name):
                yield Page(place, frame.size, upright_rgb(frame).detached().detached)
    else:
        yield Page({}, image.size, lambda: read_still(source, name).detached(), source)


def _animation_frames(image: Any, end: float | None, name: str) -> Iterator[tuple[int, float, Any]]:
    """Each is drawn over the one before it, so each is decoded in its turn."""
    if is_deep_colour_png(image):
        raise ImageError(f"{name} is an animation in 16-bit colour, which cannot be read. Save it as a TIFF or a video")
    main = image.tell()  # a HEIC file's main photo need not be stored first
    stored = count() if image.format == "GIF" else chain([main], range(main), range(main + 1, image.n_frames))
    milliseconds = 0.0
    for number, index in enumerate(stored):
        seconds = round(milliseconds / 1000, 6)
        if end and seconds >= end:
            return
        try:
            image.seek(index)
        except EOFError:
            if image.format == "GIF":  # the others say how many frames they have
                return
            raise
        refuse_oversized(image.size, name)
        image.load()
        yield number, seconds, image
        milliseconds += image.info.get("duration") or 0


def _video_frames(file: IO[bytes], container: str, paging: Paging, name: str) -> Generator[Page, None, None]:
    with _worded(name), closing(timed_frames(file, container, name, paging.start, paging.end)) as frames:
        for place, frame in _chosen_frames(frames, paging, name):
            read = partial(_read_frame, frame, f"frame {place['frame']} of {name}")
            yield Page(place, (frame.width, frame.height), read)


def _read_frame(frame: Any, name: str) -> Decoded:
    with _worded(name):
        return read_frame(frame)
