"""Decodes an image of any common kind to upright 8-bit RGB."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from la_neuron.errors import ImageError, LaNeuronError
from la_neuron.extras import require

MAX_PIXELS = 175_000_000  # just under the size at which Pillow refuses a file itself
# Pillow knows more, but some of those start other programs.
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "HEIF", "JPEG2000", "PPM")
HEIF_BRANDS = (b"heic", b"heix", b"hevc", b"heim", b"heis", b"mif1", b"msf1")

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
    except Image.DecompressionBombError:
        raise ImageError(f"{name} is over the limit of {MAX_PIXELS:,} pixels. Shrink or crop it") from None
    except UnidentifiedImageError:
        raise ImageError(f"{name} is not an image in a known format ({', '.join(FORMATS)})") from None
    except (FileNotFoundError, IsADirectoryError, PermissionError) as cause:
        raise ImageError(f"cannot open the image {name}: {cause.strerror}") from None
    except Exception as cause:
        raise ImageError(f"{name} is a damaged image: {cause}") from None


@contextmanager
def opened(source: EncodedSource, name: str) -> Iterator[Image.Image]:
    """Reads the header only, and refuses an image that is too large before it is decoded."""
    with decoding(name), io.BytesIO(source) if isinstance(source, bytes) else Path(source).open("rb") as file:
        start = file.read(12)
        file.seek(0)
        if start[4:8] == b"ftyp" and start[8:] in HEIF_BRANDS:
            require("pillow_heif", "media", "Reading HEIC").register_heif_opener()
        if start.startswith(b"%PDF"):
            raise ImageError(f"{name} is a PDF, not one image. la_neuron.pages() gives its pages")
        Image.init()
        image = Image.open(file, formats=[known for known in FORMATS if known in Image.OPEN])
        refuse_oversized(image.size, name)
        yield image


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
    if not 0 <= least <= most <= 65535:
        raise ImageError(f"pixel values should lie in 0 to 1, 0 to 255 or 0 to 65535, not {least:g} to {most:g}")
    if array.dtype.kind in "bf" and most <= 1:
        white = 1
    else:
        white = 65535 if most > 255 or (array.dtype.kind, array.dtype.itemsize) == ("u", 2) else 255
    return (array.astype(np.float32) * (255 / white)).round().astype(np.uint8)


def upright_rgb(image: Image.Image) -> Image.Image:
    """Applies EXIF orientation, and lays what is transparent on white. It may change `image`."""
    image.load()
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image)
        grey = _eight_bit(values)
        if "transparency" in image.info:
            grey[values == image.info["transparency"]] = 255
        image = Image.fromarray(grey)
    elif image.has_transparency_data:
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
