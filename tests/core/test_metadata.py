"""Copies for outside annotators have the same pixels, and nothing else."""

import io
import struct

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from la_neuron.core.images.metadata import without_metadata
from la_neuron.core.images.reading import is_plain

SECRET = b"52.52N 13.40E"
PROFILE = b"a colour profile" * 5000  # more than one JPEG segment holds
NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 255, (48, 64, 3), "uint8"))


def saved(image, kind, **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def exif():
    tags = Image.Exif()
    tags.get_ifd(0x8825)[2] = (52.0, 31.0, 12.0)
    tags[0x010E] = SECRET.decode()
    return tags


def segment(kind, body):
    return struct.pack(">BBH", 0xFF, kind, len(body) + 2) + body


@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_blocks": 1}])
def test_a_jpeg_becomes_what_it_would_have_been_without_metadata(mode, options):
    image, options = NOISE.convert(mode), options | {"icc_profile": PROFILE}
    data = saved(image, "JPEG", exif=exif(), comment=SECRET, xmp=SECRET, **options)
    thumbnail = saved(NOISE.resize((8, 8)), "JPEG")
    extras = segment(0xED, b"Photoshop 3.0\0" + SECRET) + segment(0xE0, b"JFXX\0\x10" + thumbnail)
    data = data[:2] + extras + data[2:-2] + segment(0xFE, SECRET) + data[-2:] + thumbnail + SECRET
    assert without_metadata(data) == saved(image, "JPEG", **options)


def test_a_jpeg_loses_its_further_pictures_and_its_thumbnail():
    bare = saved(NOISE, "JPEG")
    assert without_metadata(saved(NOISE, "MPO", save_all=True, append_images=[NOISE.rotate(9)])) == bare
    assert without_metadata(bare[:2] + segment(0xE0, bare[6:18] + b"\1\1rgb") + bare[20:]) == bare


def test_a_jpeg_stored_as_rgb_keeps_the_marker_that_says_so():
    data = saved(NOISE, "JPEG", keep_rgb=True)
    assert b"Adobe" in data and without_metadata(data) == data


@pytest.mark.parametrize(("mode", "options"), [("RGB", {"icc_profile": PROFILE}), ("P", {"transparency": 3})])
def test_a_png_becomes_what_it_would_have_been_without_metadata(mode, options):
    colour, chunks = PngImagePlugin.PngInfo(), PngImagePlugin.PngInfo()
    for each in (colour, chunks):
        each.add(b"gAMA", struct.pack(">I", 45455))
    chunks.add_text("place", SECRET.decode())
    chunks.add_text("place", SECRET.decode(), zip=True)
    chunks.add_itxt("XML:com.adobe.xmp", SECRET.decode())
    chunks.add(b"prVt", SECRET, after_idat=True)
    data = saved(NOISE.convert(mode), "PNG", pnginfo=chunks, exif=exif(), **options)
    assert without_metadata(data + data[8:]) == saved(NOISE.convert(mode), "PNG", pnginfo=colour, **options)


def test_another_format_is_not_passed_off_as_clean():
    with pytest.raises(ValueError, match="JPEG or a PNG"):
        without_metadata(saved(NOISE, "WEBP", exif=exif()))


@pytest.mark.parametrize("lost", [1, 12])
def test_a_png_with_no_end_is_not_plain(lost):
    data = saved(NOISE, "PNG")
    assert is_plain(data, "a") and is_plain(data + SECRET, "a") and not is_plain(data[:-lost], "a")
