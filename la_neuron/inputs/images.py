"""Decodes an image of any common kind to upright 8-bit RGB."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np
from PIL import ExifTags, Image

from la_neuron.errors import ImageError, LaNeuronError, require

MAX_PIXELS = 210_000_000  # above the largest phone cameras' 200 megapixels
# Pillow knows more, but some of those start other programs.
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "HEIF", "JPEG2000", "PPM")
HEIF_BRANDS = (b"heic", b"heix", b"hevc", b"heim", b"heis", b"mif1", b"msf1")
TURNS = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
WHITES = (255, 4095, 65535)  # 12-bit cameras and scanners store their values in 16 bits, where they would look black
FLOAT_OVERSHOOT = 0.5  # resizing and sharpening leave floats a little outside their range

EncodedSource = str | os.PathLike[str] | bytes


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
    except Image.DecompressionBombError as cause:  # Pillow's own, lower limit still holds for TIFF and GIF
        raise ImageError(f"{name} is too large: {str(cause).partition(',')[0]}. Shrink or crop it") from None
    except Exception as cause:
        raise ImageError(f"{name} is a damaged image: {cause}") from None


@contextmanager
def opened(source: EncodedSource, name: str) -> Iterator[Image.Image]:
    """Reads the header only, and refuses an image that is too large before it is decoded."""
    with open_file(source, name) as file, decoding(name):
        image = _header(file if file.seekable() else io.BytesIO(file.read()), name)
        refuse_oversized(image.size, name)
        yield image


def open_file(source: EncodedSource, name: str) -> IO[bytes]:
    try:
        return io.BytesIO(source) if isinstance(source, bytes) else Path(source).open("rb")
    except (OSError, ValueError) as cause:
        is_address = str(source).startswith(("http:", "https:", "s3:", "data:"))
        reason = "it is not a local path. Pass its bytes" if is_address else getattr(cause, "strerror", cause)
        raise ImageError(f"cannot open the image {name}: {reason}") from None


def _header(file: IO[bytes], name: str) -> Image.Image:
    """Not `Image.open`, which calls a 108-megapixel photo an attack, by a limit that the whole process shares."""
    start = file.read(16)
    if start[4:8] == b"ftyp" and start[8:12] in HEIF_BRANDS:
        require("pillow_heif", "media", "Reading HEIC").register_heif_opener()
    if start.startswith(b"%PDF"):
        raise ImageError(f"{name} is a PDF, not one image. la_neuron.pages() gives its pages")
    Image.init()
    failure = None
    for read_header, accepts in (Image.OPEN[known] for known in FORMATS if known in Image.OPEN):
        if accepts and (verdict := accepts(start)) and not isinstance(verdict, str):  # text: its codec is missing
            try:
                file.seek(0)
                return read_header(file, "")
            except SyntaxError as cause:  # AVIF and HEIC share a brand, so the next may take it
                failure = cause
    raise failure or ImageError(f"{name} is not an image in a known format ({', '.join(FORMATS)})")


def is_plain(source: EncodedSource, name: str) -> bool:
    """Whether any trainer would read the file's own bytes as the very pixels that we use: then it is a JPEG or PNG."""
    with opened(source, name) as image:
        if image.format not in ("JPEG", "PNG") or image.mode != "RGB" or getattr(image, "is_animated", False):
            return False
        return image.tile[0][3] != "RGB;16B" and not image.has_transparency_data and orientation(image) is None


def from_array(array: np.ndarray) -> Image.Image:
    """Takes [height, width] or [height, width, channels] in RGB order: 8-bit, 16-bit, boolean or float."""
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[:, :, 0]
    if array.ndim not in (2, 3) or (array.ndim == 3 and not 1 < array.shape[2] <= 4) or array.dtype.kind not in "biuf":
        raise ImageError(
            f"an image array should hold numbers as [height, width] or [height, width, 1 to 4 channels], "
            f"not {array.dtype} as {list(array.shape)}"
        )
    refuse_oversized((array.shape[1], array.shape[0]), "the array")
    return Image.fromarray(np.array(_eight_bit(array), order="C"))


def _eight_bit(array: np.ndarray) -> np.ndarray:
    if array.dtype == np.uint8:
        return array
    least, most = float(array.min()), float(array.max())
    is_float = array.dtype.kind == "f"
    if array.dtype.kind in "bf" and least >= -FLOAT_OVERSHOOT and most <= 1 + FLOAT_OVERSHOOT:
        white = 1
    elif least >= 0 and most <= WHITES[-1]:
        white = next(white for white in WHITES if most <= white * (1 + FLOAT_OVERSHOOT * is_float))
    else:
        raise ImageError(f"pixel values should lie in 0 to 1, 0 to 255 or 0 to 65535, not {least:g} to {most:g}")
    return (array.astype(np.float32) * (255 / white)).round().clip(0, 255).astype(np.uint8)


def orientation(image: Image.Image) -> Image.Transpose | None:
    """The turn that sets it upright. Damaged metadata is no reason to refuse good pixels."""
    try:
        return TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:
        return None


def upright_size(image: Image.Image) -> tuple[int, int]:
    sideways = orientation(image) in [TURNS[value] for value in (5, 6, 7, 8)]
    return image.size[::-1] if sideways else image.size


def upright_rgb(image: Image.Image) -> Image.Image:
    """Applies EXIF orientation, and lays what is transparent on white. It may return `image` itself."""
    clear = _transparent_colour(image)
    image.load()  # first, as the TIFF reader turns the pixels itself
    turn, rgb = orientation(image), _rgb(image, clear)
    if turn is not None:
        rgb = rgb.transpose(turn)
    if rgb is not image:
        rgb.info = {}  # or a crop of it would be turned again
    return rgb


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
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image)
        grey = _eight_bit(values)
        image = Image.fromarray(grey if clear is None else np.where(values == clear, np.uint8(255), grey))
    elif image.has_transparency_data:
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
