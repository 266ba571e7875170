"""One scene in every format, colour mode and orientation."""

import io
import random
import struct
import warnings
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms

from la_neuron import ImageError, LaNeuronError, NeuronDetector
from la_neuron.core.images.picture import Picture
from la_neuron.core.images.reading import MAX_PIXELS
from la_neuron.core.results.boxes import iou
from la_neuron.engine.checkpoint.config import read_config
from scripts.scenes import Shape, draw_scene
from tests.support.recorded import SHAPES, TINY
from tests.support.scripted import scripted

TRUTH = [Shape("circle", (20, 17, 76, 67)), Shape("square", (134, 34, 202, 84)), Shape("triangle", (54, 100, 112, 151))]
DRAWN = np.asarray(draw_scene(random.Random(0), (224, 168), TRUTH).image)
GROUND = (DRAWN[0, 0] == DRAWN).all(axis=2)
PIXELS = np.where(GROUND[..., None], np.uint8(255), DRAWN)
HIDDEN = np.where(GROUND[..., None], np.uint8(0), DRAWN)  # black where it is to be transparent
RGBA = np.dstack([HIDDEN, np.uint8(255) * ~GROUND])
SCENE = Image.fromarray(PIXELS)
GREY = np.asarray(SCENE.convert("L"))
# How a camera stores an upright picture under each orientation, from the EXIF standard's table.
STORED = {
    1: PIXELS,
    2: PIXELS[:, ::-1],
    3: PIXELS[::-1, ::-1],
    4: PIXELS[::-1],
    5: PIXELS.swapaxes(0, 1),
    6: np.rot90(PIXELS),
    7: PIXELS[::-1, ::-1].swapaxes(0, 1),
    8: np.rot90(PIXELS, -1),
}


def saved(image, kind, **options):
    if kind == "HEIF":
        pytest.importorskip("pillow_heif").register_heif_opener()
    Image.init()
    if kind not in Image.SAVE:
        pytest.skip(f"this Pillow cannot write {kind}")
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def png(size, depth, colour_type, rows=b"", **chunks):
    """For the depths that Pillow reads and does not write."""
    parts = {"IHDR": struct.pack(">IIBBBBB", *size, depth, colour_type, 0, 0, 0), **chunks}
    parts |= {"IDAT": zlib.compress(b"".join(b"\0" + bytes(row) for row in rows)), "IEND": b""}
    tagged = [name.encode() + body for name, body in parts.items()]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(each) - 4) + each + struct.pack(">I", zlib.crc32(each)) for each in tagged
    )


def deep(pixels):
    return pixels.astype(np.uint16) * 257


def deep_png(pixels, colour_type, **chunks):
    return png(SCENE.size, 16, colour_type, [row.tobytes() for row in pixels.astype(">u2")], **chunks)


def palette_with_clear_ground(kind):
    image = Image.fromarray(HIDDEN).quantize(8)
    return saved(image, kind, transparency=image.getpixel((0, 0)))


def turned(kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return saved(STORED[orientation], kind, exif=exif.tobytes(), **({} if kind == "TIFF" else {"quality": 95}))


EXACT = {
    **{kind: lambda kind=kind: saved(SCENE, kind) for kind in ("PNG", "TIFF", "BMP", "GIF", "PPM", "JPEG2000")},
    "lossless WebP": lambda: saved(SCENE, "WEBP", lossless=True),
    "palette": lambda: saved(SCENE.quantize(8), "PNG"),
    "CMYK TIFF": lambda: saved(SCENE.convert("CMYK"), "TIFF", compression="tiff_lzw"),
    "16-bit PNG": lambda: deep_png(deep(PIXELS), 2),
    "16-bit PNG with alpha": lambda: deep_png(deep(RGBA), 6),
    "16-bit PNG with a clear colour": lambda: deep_png(
        np.where(GROUND[..., None], 0x1234, deep(PIXELS)), 2, tRNS=b"\x12\x34" * 3
    ),
    **{f"{kind} with alpha": lambda kind=kind: saved(RGBA, kind, lossless=True) for kind in ("PNG", "TIFF", "WEBP")},
    "PNG with a clear colour": lambda: saved(HIDDEN, "PNG", transparency=(0, 0, 0)),
    "PNG with a clear index": lambda: palette_with_clear_ground("PNG"),
    "GIF with a clear index": lambda: palette_with_clear_ground("GIF"),
    "palette with alphas": lambda: saved(Image.fromarray(RGBA).quantize(8), "PNG"),
    "premultiplied": lambda: Image.fromarray(RGBA).convert("RGBa"),
    "PIL": lambda: SCENE,
    "file object": lambda: io.BytesIO(saved(SCENE, "PNG")),
    "array": lambda: PIXELS,
    "array with alpha": lambda: RGBA,
    "reversed view": lambda: PIXELS[..., ::-1].copy()[..., ::-1],
    "16-bit array": lambda: deep(PIXELS),
    "12-bit array": lambda: (PIXELS * (4095 / 255)).round().astype(np.uint16),
    "int64 array": lambda: PIXELS.astype(int),
    "floats to 1, overshooting": lambda: PIXELS / 254.99,
    "floats to 255, overshooting": lambda: PIXELS * np.float32(1.0001),
    **{f"{kind} turned {n}": lambda kind=kind, n=n: turned(kind, n) for kind in ("PNG", "TIFF") for n in STORED},
    "PIL turned": lambda: Image.open(io.BytesIO(turned("PNG", 6))),
    "PIL TIFF turned": lambda: Image.open(io.BytesIO(turned("TIFF", 8))),
    "damaged EXIF": lambda: saved(SCENE, "PNG", exif=b"Exif\0\0no TIFF header"),
}
LOSSY = {
    **{f"JPEG turned {n}": lambda n=n: turned("JPEG", n) for n in STORED},
    **{
        f"{kind} turned {n}": lambda kind=kind, n=n: turned(kind, n)
        for kind in ("WEBP", "HEIF", "AVIF")
        for n in (1, 6)
    },
    "HEIC with alpha": lambda: saved(RGBA, "HEIF", quality=95),
    "CMYK JPEG": lambda: saved(SCENE.convert("CMYK"), "JPEG", quality=95),
    "CMYK JPEG with a wrong profile": lambda: saved(SCENE.convert("CMYK"), "JPEG", quality=95, icc_profile=b"junk"),
    "YCbCr": lambda: SCENE.convert("YCbCr"),
    "Lab TIFF": lambda: saved(
        ImageCms.profileToProfile(SCENE, *map(ImageCms.createProfile, ("sRGB", "LAB")), outputMode="LAB"), "TIFF"
    ),
}
GREYS = {
    "PNG": lambda: saved(GREY, "PNG"),
    "with alpha": lambda: saved(np.dstack([GREY * ~GROUND, RGBA[..., 3]]), "PNG"),
    "with a clear value": lambda: saved(GREY * ~GROUND, "PNG", transparency=0),
    "16-bit PNG": lambda: saved(deep(GREY), "PNG"),
    "16-bit with a clear value": lambda: saved(deep(GREY * ~GROUND), "PNG", transparency=0),
    "16-bit with alpha": lambda: deep_png(deep(np.dstack([GREY * ~GROUND, RGBA[..., 3]])), 4),
    "big-endian TIFF": lambda: saved(deep(GREY).astype(">u2"), "TIFF"),
    "float TIFF": lambda: saved(GREY / np.float32(255), "TIFF"),
    "array": lambda: GREY[..., None],
}


@pytest.mark.parametrize("name", EXACT)
def test_a_lossless_form_gives_the_same_pixels(name):
    assert np.array_equal(Picture(EXACT[name]()).upright, PIXELS)


@pytest.mark.parametrize("name", GREYS)
def test_a_grey_form_gives_the_same_pixels(name):
    assert np.array_equal(Picture(GREYS[name]()).upright, np.dstack([GREY] * 3))


@pytest.mark.parametrize("name", [*LOSSY, "PNG turned 6"])
def test_boxes_are_in_pixels_of_the_upright_scene(eager, name, tmp_path):
    source = (LOSSY | EXACT)[name]()
    if isinstance(source, bytes):
        (tmp_path / "no suffix").write_bytes(source)
        source = tmp_path / "no suffix"
    result, reference = (eager.detect(image, SHAPES, temperature=0) for image in (source, SCENE))
    assert (result.image_size, result.labels) == (SCENE.size, [shape.kind for shape in TRUTH])
    assert np.abs(result.xyxy - reference.xyxy).max() <= 0.021 * max(SCENE.size)  # one step of the demo model
    assert iou(result.xyxy, np.array([shape.box for shape in TRUTH])).diagonal().min() > 0.75


def test_transparency_at_few_bits_and_in_part():
    two_bits = png((4, 1), 2, 0, [[0b00011011]], tRNS=b"\0\1")
    assert np.asarray(Picture(two_bits).upright)[0, :, 0].tolist() == [0, 255, 170, 255]
    assert Picture(Image.new("RGBA", (1, 1), (0, 0, 200, 128))).upright.getpixel((0, 0)) == (127, 127, 227)


def test_a_crop_is_not_turned_again_and_the_callers_image_is_left_alone():
    image = Image.open(io.BytesIO(turned("PNG", 6)))
    assert np.array_equal(Picture(image).crop((0, 0, 100, 60)).upright, PIXELS[:60, :100])
    assert (image.size, image.getexif()[0x0112]) == ((168, 224), 6)


def test_a_48_megapixel_photo_is_ordinary():
    exif = Image.Exif()
    exif[0x0112] = 6
    photo = saved(Image.fromarray(STORED[6]).resize((6048, 8064), Image.Resampling.NEAREST), "JPEG", exif=exif)
    with pytest.warns(UserWarning, match="scaled down from 8064×6048"):
        result = NeuronDetector.from_checkpoint(TINY, max_patches=256).detect(photo, SHAPES)
    assert result.image_size == (8064, 6048)
    assert iou(result.xyxy, 36 * np.array([shape.box for shape in TRUTH])).diagonal().min() > 0.75


def test_the_pixel_limit_is_checked_on_the_header_alone():
    with pytest.raises(ImageError, match=f"20000×20000 pixels, over the limit of {MAX_PIXELS:,}"):
        _ = Picture(png((20_000, 20_000), 8, 2)).upright
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with pytest.raises(ImageError, match="damaged"):  # so 200 megapixels pass the limit, without a warning
            _ = Picture(png((16_320, 12_240), 1, 0)).upright


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("absent.png", "cannot open the image absent.png: No such file"),
        (".", "cannot open"),
        ("x" * 9000, "cannot open"),
        ("s3://bucket/a.png", "not a local path"),
        (b"", "not an image"),
        (b"%PDF-1.7", "pages"),
        (b"%!PS-Adobe-3.0 EPSF-3.0", "not an image"),
        (saved(SCENE, "JPEG")[:2000], "damaged"),
        (None, "not NoneType"),
        (PIXELS.transpose(2, 0, 1), r"\[3, 168, 224\]"),
        (PIXELS[:0], "empty"),
        (np.full((9, 9), np.nan), "not nan"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_is_no_image_is_refused_by_name(source, message):
    with pytest.raises(ImageError, match=message):
        _ = Picture(source).upright


@pytest.mark.filterwarnings("ignore")
def test_a_mangled_file_raises_only_our_errors():
    rng, refused = random.Random(0), 0
    files = [saved(SCENE.reduce(8), kind) for kind in ("PNG", "JPEG", "TIFF", "WEBP", "GIF", "BMP")]
    for _ in range(300):
        data = bytearray(rng.choice(files))
        data[rng.randrange(min(200, len(data)))] ^= 1 << rng.randrange(4)
        try:
            assert Picture(data[: rng.choice([None, len(data) // 2])]).upright.mode == "RGB"
        except LaNeuronError:
            refused += 1
    assert 0 < refused < 300


@pytest.mark.parametrize("turn", [1, 6])
def test_a_large_jpeg_is_shrunk_as_it_is_decoded_unless_the_official_pixels_are_wanted(turn):
    exif = Image.Exif()
    exif[0x0112] = turn
    data = saved(SCENE.resize((2240, 1680)), "JPEG", quality=95, exif=exif)
    config, quick = read_config(TINY), Picture(data)
    near, exact = quick.for_model(config.patching, 256, exact=False), Picture(data).for_model(config.patching, 256)
    assert quick._upright is None and quick.size == Picture(data).upright.size
    assert near.grid == exact.grid and 0 < np.abs(near.pixels.astype(int) - exact.pixels).mean() < 1

    detector = scripted("<box>None</box>", patches=[256])
    asked = [(data, False), (Picture(data).upright, True), (data, True)]
    encoded = [detector.predict(image, "Look.", guards=guards).stats.passes_of("vision") for image, guards in asked]
    assert encoded == [1, 0, 1]  # the first two are the same pixels
    detector.clear_caches()
    assert detector.predict(detector.encode(data), "Look.").stats.passes_of("vision") == 0
