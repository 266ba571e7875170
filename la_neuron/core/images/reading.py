"""Opens an image of any common kind, and turns its pixels to upright 8-bit RGB."""

import hashlib
import io
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageFile, JpegImagePlugin, PngImagePlugin

from la_neuron.core.errors import ImageError, LaNeuronError, require
from la_neuron.core.images.containers import HEIF_BRANDS, SNIFFED_BYTES, kind_of
from la_neuron.core.images.depth import eight_bit
from la_neuron.core.urls import without_secrets

MAX_PIXELS = 210_000_000  # above the largest phone cameras' 200 megapixels
# Pillow knows more, but some of those start other programs.
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "HEIF", "JPEG2000", "PPM")
JPEG_FORMATS = ("JPEG", "MPO")
TURNS = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

EncodedSource = str | os.PathLike[str] | bytes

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


class Decoded(NamedTuple):
    image: Image.Image  # upright 8-bit RGB
    notices: list[str]

    def noting(self, notices: list[str]) -> "Decoded":
        return Decoded(self.image, self.notices + notices)

    def detached(self) -> "Decoded":
        """With pixels of its own, and nothing of the file that they came from."""
        image = self.image.copy()
        image.info.clear()
        return Decoded(image, self.notices)


def refuse_oversized(size: tuple[int, int], name: str) -> None:
    width, height = size
    if width * height > MAX_PIXELS:
        raise ImageError(f"{name} has {width}×{height} pixels, over the limit of {MAX_PIXELS:,}. Shrink or crop it")
    if min(size) < 1:
        raise ImageError(f"{name} is empty: {width}×{height} pixels")


@contextmanager
def decoding(name: str) -> Iterator[None]:
    """Words whatever a decoder raises. Damaged files make Pillow raise nearly every kind of exception."""
    try:
        yield
    except LaNeuronError:
        raise
    except Image.DecompressionBombError as cause:  # Pillow's own, lower limit still holds for GIF
        raise ImageError(f"{name} is too large: {str(cause).partition(',')[0]}. Shrink or crop it") from None
    except Exception as cause:
        raise ImageError(f"{name} is a damaged image: {cause}") from None


@contextmanager
def opened(source: EncodedSource, name: str) -> Iterator[Image.Image]:
    """Reads the header only, and refuses an image that is too large before it is decoded."""
    with open_seekable(source, name) as file, decoding(name):
        yield read_header(file, name)


@contextmanager
def open_seekable(source: EncodedSource, name: str) -> Iterator[IO[bytes]]:
    with open_file(source, name) as file:
        yield file if file.seekable() else io.BytesIO(file.read())


def open_file(source: EncodedSource, name: str) -> IO[bytes]:
    try:
        return io.BytesIO(source) if isinstance(source, bytes) else Path(source).open("rb")
    except (OSError, ValueError) as cause:
        is_address = str(source).startswith(("http:", "https:", "s3:", "data:"))
        reason = "it is not a local path. Pass its bytes" if is_address else getattr(cause, "strerror", cause)
        raise ImageError(f"cannot open the image {without_secrets(name)}: {reason}") from None


def read_header(file: IO[bytes], name: str) -> Image.Image:
    """Not `Image.open`, which calls a 108-megapixel photo an attack, by a limit that the whole process shares."""
    file.seek(0)
    start = file.read(SNIFFED_BYTES)
    if start[4:8] == b"ftyp" and start[8:12] in HEIF_BRANDS:
        require("pillow_heif", "media", "Reading HEIC").register_heif_opener()
    if start.startswith(PNG_SIGNATURE):
        file = png_without_large_metadata(file)
    Image.init()
    failure = None
    for open_format, accepts in (Image.OPEN[known] for known in FORMATS if known in Image.OPEN):
        if accepts and (verdict := accepts(start[:16])) and not isinstance(verdict, str):  # text: its codec is missing
            try:
                file.seek(0)
                image = open_format(file, "")
                break
            except SyntaxError as cause:  # AVIF and HEIC share a brand, so the next may take it
                failure = cause
    else:
        if (kind := kind_of(start)) == "image":
            raise failure or ImageError(f"{name} is not an image in a known format ({', '.join(FORMATS)})")
        if kind != "tiff":
            what, parts = ("a PDF", "pages") if kind == "pdf" else ("a video", "frames")
            raise ImageError(f"{name} is {what}, not one image. la_neuron.pages() gives its {parts}")
        image = _TiffHeader(file)
    refuse_oversized(image.size, name)
    return image


def open_tiff(file: IO[bytes]) -> Any:
    import tifffile

    file.seek(0)
    # For these makers' files, tifffile would read or make up every page's header at once.
    return tifffile.TiffFile(file, name="image", is_lsm=False, is_ndpi=False, is_scanimage=False)


class _TiffHeader(ImageFile.ImageFile):
    """The size of a TIFF that Pillow cannot open, such as one of floating-point colour."""

    format = "TIFF"

    def _open(self) -> None:
        assert self.fp
        page = open_tiff(self.fp).pages[0]
        self._mode, self._size = "RGB", (page.imagewidth, page.imagelength)

    def load(self) -> None:
        raise ImageError("Pillow cannot read this kind of TIFF. NeuronDetector and la_neuron.pages() can")


def is_deep_colour_png(image: Any) -> bool:
    """Or grey with alpha: Pillow keeps only the top eight bits of both. The image must not be loaded yet."""
    return image.format == "PNG" and bool(image.tile) and image.tile[0][3] in ("RGB;16B", "RGBA;16B", "LA;16B")


def is_plain(source: EncodedSource, name: str) -> bool:
    """Whether any trainer would read the file's own bytes as the very pixels that we use: then it is a JPEG or PNG."""
    with open_seekable(source, name) as file, decoding(name):
        image = read_header(file, name)
        if image.format == "PNG":
            is_odd = is_deep_colour_png(image) or getattr(image, "is_animated", False)
            is_odd = is_odd or png_without_large_metadata(file) is not file or _png_lacks_end(file)
        else:
            is_odd = image.format != "JPEG" or jpeg_lacks_end(file)
        return not is_odd and image.mode == "RGB" and not image.has_transparency_data and orientation(image) is None


def from_array(array: np.ndarray, declared_white: int | None = None) -> Decoded:
    """Takes [height, width] or [height, width, channels] in RGB order, of any whole or floating-point type."""
    if array.ndim not in (2, 3) or (array.ndim == 3 and not 0 < array.shape[2] <= 4) or array.dtype.kind not in "biuf":
        raise ImageError(
            f"an image array should hold numbers as [height, width] or [height, width, 1 to 4 channels], "
            f"not {array.dtype} as {list(array.shape)}"
        )
    refuse_oversized((array.shape[1], array.shape[0]), "the array")
    pixels, notices = eight_bit(np.atleast_3d(np.asarray(array)), declared_white)
    image = Image.fromarray(np.array(pixels[..., 0] if pixels.shape[2] == 1 else pixels, order="C"))
    return Decoded(_rgb(image, None), notices)


def orientation(image: Image.Image) -> Image.Transpose | None:
    """The turn that sets it upright. Damaged metadata is no reason to refuse good pixels."""
    try:
        return TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:
        return None


def upright_size(image: Image.Image) -> tuple[int, int]:
    sideways = orientation(image) in [TURNS[value] for value in (5, 6, 7, 8)]
    return image.size[::-1] if sideways else image.size


def upright_rgb(image: Image.Image) -> Decoded:
    """Applies EXIF orientation, and lays what is transparent on white. It may hold `image` itself."""
    clear = _transparent_colour(image)
    image.load()  # first, as the TIFF reader turns the pixels itself
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image)
        rgb, notices = from_array(values if clear is None else np.dstack([values, (values != clear) * np.uint8(255)]))
    else:
        rgb, notices = _rgb(image, clear), []
    if (turn := orientation(image)) is not None:
        rgb = rgb.transpose(turn)
    if rgb is not image:
        rgb.info = {}  # or a crop of it would be turned again
    return Decoded(rgb, notices)


def _transparent_colour(image: Image.Image) -> object:
    """Pillow widens or narrows a PNG's pixels to eight bits, but leaves this colour at the file's own depth."""
    colour, tiles = image.info.get("transparency"), getattr(image, "tile", None)
    stored_as = tiles[0][3] if tiles and image.format == "PNG" else None
    if colour is not None and stored_as == "RGB;16B":
        return tuple(channel >> 8 for channel in colour)
    if colour is not None and stored_as in ("L;2", "L;4") and colour < (levels := 2 ** int(stored_as[-1])):
        return colour * 255 // (levels - 1)
    return colour


def _rgb(image: Image.Image, clear: object) -> Image.Image:
    if image.has_transparency_data:
        if clear is not None:
            image.info["transparency"] = clear
        rgba = (image.convert("LA") if image.mode == "La" else image).convert("RGBA")
        image = Image.new("RGB", rgba.size, "white")
        image.paste(rgba, mask=rgba.getchannel("A"))
    elif image.mode == "CMYK" and image.info.get("icc_profile"):
        image = _through_profile(image)
    return image if image.mode == "RGB" else image.convert("RGB")


def _through_profile(image: Image.Image) -> Image.Image:
    """Inks mean little without their profile."""
    from PIL import ImageCms

    try:
        profile = ImageCms.ImageCmsProfile(io.BytesIO(image.info["icc_profile"]))
        return ImageCms.profileToProfile(image, profile, ImageCms.createProfile("sRGB"), outputMode="RGB") or image
    except (ImageCms.PyCMSError, OSError):
        return image


def png_chunks(file: IO[bytes]) -> Iterator[tuple[bytes, int, int]]:
    """Each chunk's kind, start and end, with `file` at its body."""
    start = file.seek(len(PNG_SIGNATURE))
    while (header := file.read(8))[4:].isalpha():
        yield header[4:], start, (end := start + int.from_bytes(header[:4], "big") + 12)
        start = file.seek(end)


def _png_lacks_end(file: IO[bytes]) -> bool:
    size = file.seek(0, io.SEEK_END)
    return not any(kind == b"IEND" and end <= size for kind, _, end in png_chunks(file))


def png_without_large_metadata(file: IO[bytes]) -> IO[bytes]:
    """`file` itself, unless a colour profile or a text in it inflates to more than Pillow allows."""
    large = [
        (start, end)
        for kind, start, end in png_chunks(file)
        if kind in PNG_DEFLATED and _inflates_too_far(kind, file.read(end - start - 12))
    ]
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
