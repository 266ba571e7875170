"""The pages of a TIFF. tifffile lists and reads them, and Pillow converts the rarer kinds of 8 bits or fewer."""

import math
import struct
import threading
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from typing import IO, Any

import numpy as np
from PIL import ExifTags, Image, TiffImagePlugin

from la_neuron.core.errors import ImageError, require
from la_neuron.core.images import reading
from la_neuron.core.images.depth import eight_bit
from la_neuron.core.images.reading import TURNS, Decoded, decoding, from_array, open_tiff, refuse_oversized, upright_rgb

THUMBNAIL_OR_MASK = 0b101
WHITE_IS_ZERO, GREY, RGB, PALETTE, CMYK, YCBCR = 0, 1, 2, 3, 5, 6
PREMULTIPLIED_ALPHA, PLAIN_ALPHA = 1, 2
UNCOMPRESSED = 1
JPEGS = (6, 7)  # the old and the new compression
COLOUR_CHANNELS = 4  # an image of more bands has a pixel limit that is lower in proportion


class TiffReader:
    """Opens the file once, so that reading every page takes time in proportion to their number."""

    def __init__(self, file: IO[bytes], name: str) -> None:
        self._file, self._name = file, name
        self._lock = threading.RLock()
        self._pillow: TiffImagePlugin.TiffImageFile | None = None
        self._failed_in_pillow: set[int] = set()  # asked again, it would give whatever it had decoded
        with decoding(name):
            self._tiff = open_tiff(file)
            self.first = self._tiff.pages[0]

    def directory(self, index: int) -> Any:
        return self._tiff.pages[index]

    def pages(self) -> Iterator[Any]:
        """Without thumbnails and masks, unless there is nothing else. A break raises after the pages before it."""
        seen: set[int] = set()
        page, has_pages = self.first, False
        for index in count(1):
            seen.add(page.offset)
            with self._lock, decoding(self._name):
                is_page = not page.subfiletype & THUMBNAIL_OR_MASK
            if is_page:
                has_pages = True
                yield page
            with self._lock, decoding(self._name):
                if (following := self._offset_after(page)) == 0 or following in seen:
                    self._refuse_unlisted(index)
                    break
                try:
                    page = self.directory(index)
                except IndexError:
                    raise OSError("it is cut short, so its later pages are missing") from None
        if not has_pages:
            yield self.first

    def _offset_after(self, page: Any) -> int:
        """tifffile takes a broken link for the last one, and only logs it."""
        layout, file = self._tiff.tiff, self._tiff.filehandle
        file.seek(page.offset)
        [tags] = struct.unpack(layout.tagnoformat, file.read(layout.tagnosize))
        file.seek(page.offset + layout.tagnosize + tags * layout.tagsize)
        return struct.unpack(layout.offsetformat, file.read(layout.offsetsize))[0]

    def _refuse_unlisted(self, listed: int) -> None:
        if (stored := (self._tiff.imagej_metadata or {}).get("images", 0)) > listed:
            raise ImageError(f"{self._name} is an ImageJ stack that lists {listed} of its {stored} images. Split it")

    def read(self, page: Any, name: str) -> Decoded:
        with self._lock, decoding(name):
            refuse_oversized(page_size(page), name)
            # Pillow's decompressor walks the whole list of pages for each one, so it gets only what needs it.
            is_usual = page.bitspersample == 8 and page.photometric in (GREY, RGB) and page.compression not in JPEGS
            if page.dtype in (np.uint8, bool) and not is_usual and (decoded := self._read_in_pillow(page)):
                return decoded
            self._refuse_unreadable(page, name)
            values = np.moveaxis(page.asarray(squeeze=False, maxworkers=1)[:, 0], 0, 2)
            image, notices = _as_rgb(page, values.reshape(*values.shape[:2], -1))
            turn = TURNS.get(page.tags.valueof(ExifTags.Base.Orientation))
            return Decoded(image if turn is None else image.transpose(turn), notices)

    def _read_in_pillow(self, page: Any) -> Decoded | None:
        if page.index in self._failed_in_pillow:
            return None
        with suppress(Exception):  # tifffile then reads it, or says what is wrong
            if self._pillow is None:
                self._file.seek(0)
                self._pillow = TiffImagePlugin.TiffImageFile(self._file)
            if self._pillow.tell() != page.index:
                self._pillow.info.clear()
                self._pillow.seek(page.index)
            refuse_oversized(self._pillow.size, self._name)
            return upright_rgb(self._pillow).detached()
        self._failed_in_pillow.add(page.index)
        return None

    def _refuse_unreadable(self, page: Any, name: str) -> None:
        if page.compression != UNCOMPRESSED:
            require("imagecodecs", "media", "A compressed TIFF")
        is_jpeg = page.photometric == YCBCR and page.compression in JPEGS
        ends = map(sum, zip(page.dataoffsets, page.databytecounts, strict=False))
        if max(ends, default=math.inf) > self._tiff.filehandle.size or page.dtype is None:
            raise OSError("its pixels are cut short, or are of no known type")
        if max(page.size, math.prod(page.chunks)) > COLOUR_CHANNELS * reading.MAX_PIXELS:
            raise ImageError(f"{name} is too large: it has {page.samplesperpixel} bands. Shrink or crop it")
        if page.photometric not in (WHITE_IS_ZERO, GREY, RGB, PALETTE, CMYK) and not is_jpeg:
            kind = getattr(page.photometric, "name", page.photometric)
            raise ImageError(f"{name} is a TIFF whose colours ({kind}) cannot be read. Save it as RGB or grey")
        if page.imagedepth > 1 or page.dtype.kind == "c":
            raise ImageError(f"{name} holds a volume or complex numbers. Save it as pages of RGB or grey")


def page_size(page: Any) -> tuple[int, int]:
    """As it is stored, before any turn."""
    return page.imagewidth, page.imagelength


def _as_rgb(page: Any, values: np.ndarray) -> Decoded:
    if page.photometric == PALETTE:
        return from_array(page.colormap.T[values[..., 0].astype(np.intp)])
    white = 2**page.bitspersample - 1 if values.dtype.kind == "u" and isinstance(page.bitspersample, int) else None
    if page.photometric == CMYK:  # the amounts of ink mean what they say, so no depth is guessed
        inks = np.rint(values[..., :4] * np.float32(255 / (white or 1))).clip(0, 255).astype(np.uint8)
        image = Image.frombytes("CMYK", page_size(page), inks.tobytes())
        image.info["icc_profile"] = page.iccprofile
        return upright_rgb(image)
    bands = values.shape[2]
    alpha_kind = page.extrasamples[-1] if page.extrasamples else PLAIN_ALPHA * (bands in (2, 4))
    alpha = [bands - 1] if alpha_kind in (PREMULTIPLIED_ALPHA, PLAIN_ALPHA) and bands > 1 else []
    colours = [0, 1, 2] if bands - len(alpha) >= 3 else [0]
    pixels, notices = eight_bit(values if len(colours + alpha) == bands else values[..., colours + alpha], white)
    if len(colours + alpha) < bands:
        notices.append(f"only the image's first bands were used: {len(colours)} of {bands}. To choose, pass an array")
    if page.photometric == WHITE_IS_ZERO:
        pixels[..., 0] = 255 - pixels[..., 0]
    mode = ("L" if len(colours) == 1 else "RGB") + ("a" if alpha_kind == PREMULTIPLIED_ALPHA else "A") * len(alpha)
    return Decoded(upright_rgb(Image.frombytes(mode, page_size(page), pixels.tobytes())).image, notices)
