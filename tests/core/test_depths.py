"""Deep and floating-point values go through one rule, whatever holds them, and a stray pixel cannot move it."""

import io

import imagecodecs
import numpy as np
import pytest
from PIL import Image

from la_neuron import pages
from la_neuron.core.errors import NoticeWarning
from la_neuron.core.images import depth
from la_neuron.core.images.picture import Picture
from tests.support.depths import in_bits, png, tiff
from tests.support.recorded import SAMPLE, SHAPES

PHOTO = np.asarray(Image.open(SAMPLE).convert("RGB"))
SCENES = {"colour": PHOTO[::8, ::8], "grey": PHOTO[::8, ::8, 0]}


def ppm(values, white=65535):
    return b"P%d %d %d %d\n" % (3 + values.ndim, *values.shape[1::-1], white) + values.astype(">u2").tobytes()


FORMS = {
    "array": lambda values: values,
    "int32 array": lambda values: values.astype(np.int32),
    "float array": lambda values: values.astype(np.float32),
    "PNG": png,
    "TIFF": tiff,
    "big-endian LZW TIFF": lambda values: tiff(values, byteorder=">", compression="lzw"),
    "float TIFF": lambda values: tiff(values.astype(np.float32)),
    "PPM": ppm,
    "JPEG 2000": lambda values: bytes(imagecodecs.jpeg2k_encode(np.ascontiguousarray(values), reversible=True)),
    "PIL PNG": lambda values: Image.open(io.BytesIO(png(values))),
    "PIL TIFF": lambda values: Image.open(io.BytesIO(tiff(values))),
}


def read(source):
    picture = Picture(source)
    return np.asarray(picture.upright), picture.notices


def rgb(pixels):
    return np.broadcast_to(np.atleast_3d(pixels), (*pixels.shape[:2], 3))


def with_stray(values, stray):
    values = values.copy()
    values[0, 9] = stray
    return values


def assert_read_as(source, pixels, black_and_white=None):
    """The first row, which holds any stray pixel, is left out."""
    found, notices = read(source)
    assert np.array_equal(found[1:], rgb(pixels)[1:])
    assert len(notices) == bool(black_and_white)
    assert all("with {} as black and {} as white".format(*black_and_white) in notice for notice in notices)


@pytest.mark.parametrize("scene", SCENES)
@pytest.mark.parametrize("form", FORMS)
def test_each_depth_gives_the_8_bit_pixels_with_or_without_a_stray(form, scene):
    for bits in (10, 12, 14, 16):
        values, stretch = in_bits(SCENES[scene], bits), (0, f"{2**bits - 1:,}") if bits < 16 else None
        for each in (values, with_stray(values, 65535), with_stray(values, 0)):
            assert_read_as(FORMS[form](each), SCENES[scene], stretch)


@pytest.mark.parametrize("scene", SCENES)
@pytest.mark.parametrize("stray", [0.5, 1.6, 300, -5, np.nan, np.inf, -np.inf])
def test_a_stray_float_changes_nothing(scene, stray):
    for white in (1, 0.9999, 255):  # the second is no 8-bit picture in another form
        values = with_stray(SCENES[scene] * (white / 255), stray)
        forms = [values, values.astype(np.float32), tiff(values), tiff(values.astype(np.float32), compression="zlib")]
        for source in forms + ([Image.fromarray(forms[1])] if scene == "grey" else []):
            assert_read_as(source, SCENES[scene])


def test_many_hot_pixels_and_a_blot_change_nothing_in_any_block_of_rows(monkeypatch):
    monkeypatch.setattr(depth, "BLOCK_PIXELS", 200)
    values = in_bits(SCENES["colour"], 12)
    values[10::3, ::3] = values[2:5, 2:5] = 65535
    assert_read_as(values, np.where(values == 65535, 255, SCENES["colour"]), (0, "4,095"))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("stray", [51_300, 0, 65_535])
def test_a_thermal_frame_is_stretched(form, stray):
    is_warm = np.zeros((48, 64), bool)
    is_warm[20:24, 30:34] = True
    frame = with_stray(np.where(is_warm, 52_100, 51_300).astype(np.uint16), stray)
    for values in (frame, np.dstack([frame] * 3)):
        assert_read_as(FORMS[form](values), 255 * is_warm, ("51,300", "52,100"))


LEVELS = np.kron([[0, 51], [204, 255]], np.ones((8, 8), int))


@pytest.mark.parametrize(
    ("values", "pixels", "stretch"),
    [
        (LEVELS - 128.0, LEVELS, (-128, 127)),
        (LEVELS / 127.5 - 1, LEVELS, (-1, 1)),
        (20.5 + LEVELS / 17, LEVELS, (20.5, 35.5)),
        ((LEVELS * 10 - 1000).astype(np.int16), LEVELS, ("-1,000", "1,550")),
        (np.hstack([np.where(LEVELS, LEVELS, -9999.0), LEVELS]), np.hstack([LEVELS, LEVELS]), None),
        (LEVELS // 17 / 255, LEVELS // 17, None),
        (LEVELS // 17, LEVELS // 17, None),
        (np.zeros((9, 9)), np.zeros((9, 9)), None),
    ],
    ids=["centred", "-1 to 1", "degrees", "signed", "gaps in a map", "dark floats", "dark integers", "black"],
)
def test_other_ranges(values, pixels, stretch):
    assert_read_as(values, pixels, stretch)


def test_a_depth_that_the_file_declares_needs_no_notice():
    assert_read_as(ppm(in_bits(SCENES["colour"], 12), white=4095), SCENES["colour"])


@pytest.mark.parametrize("opaque", [4095, 65535])
def test_alpha_has_a_depth_of_its_own(opaque):
    values = np.dstack([in_bits(SCENES["colour"], 12), np.full(SCENES["grey"].shape, opaque, np.uint16)])
    values[:5] = (65535, 0, 0, 0)
    expected = SCENES["colour"].copy()
    expected[:5] = 255
    for source in (values, png(values), tiff(values, extrasamples=["unassalpha"])):
        assert_read_as(source, expected, (0, "4,095"))


def test_planes_bands_and_inverted_grey_in_a_tiff():
    colour = in_bits(SCENES["colour"], 16)
    assert_read_as(tiff(np.moveaxis(colour, 2, 0), planarconfig="separate"), SCENES["colour"])
    assert_read_as(tiff(65535 - colour[..., 0], photometric="miniswhite"), SCENES["grey"])
    pixels, [notice] = read(tiff(np.dstack([colour, colour]), photometric="minisblack", planarconfig="contig"))
    assert np.array_equal(pixels, SCENES["colour"]) and "3 of 6" in notice


def test_a_12_bit_photo_gives_the_boxes_of_the_8_bit_one(eager):
    expected = eager.detect(PHOTO, SHAPES, temperature=0)
    assert len(expected) == 4
    for form in ("array", "PNG", "TIFF"):
        result = eager.detect(FORMS[form](in_bits(PHOTO, 12)), SHAPES, temperature=0)
        assert result.labels == expected.labels and np.array_equal(result.xyxy, expected.xyxy)
        assert "4,095 as white" in result.notices[0]


@pytest.mark.parametrize("form", [png, tiff])
def test_pages_warns_of_a_stretch(form):
    with pytest.warns(NoticeWarning, match="4,095 as white"):
        [page] = pages(form(in_bits(SCENES["colour"], 12)))
    assert np.array_equal(page, SCENES["colour"])
