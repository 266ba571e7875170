"""Sound pixels are read, and no page or frame is dropped in silence."""

import io
from fractions import Fraction
from functools import cache

import av
import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from la_neuron import ImageError, InputError, detect_dataset, pages
from la_neuron.cli.tools.tune import sample_sizes
from la_neuron.core.images.picture import Picture
from la_neuron.core.images.reading import is_plain
from la_neuron.core.images.tiffs import TiffReader
from la_neuron.core.settings import Paging
from tests.support.folders import read_records, summarised
from tests.support.media import grey_index, greys, write_pages, write_video
from tests.support.recorded import TINY
from tests.support.running import saved

NOISE = np.random.default_rng(0).integers(0, 256, (48, 96, 3), np.uint8)
FRAMES = 24
# The container, the codecs of picture and sound, and the container's options.
VIDEOS = {
    "MKV": ("matroska", "libx264", "aac", {}),
    "live WebM": ("webm", "libvpx", None, {"live": "1"}),
    "MTS": ("mpegts", "libx264", "ac3", {}),
    "M2TS": ("mpegts", "mpeg2video", None, {"mpegts_m2ts_mode": "1"}),
    "MP4": ("mp4", "libx264", "aac", {"movflags": "faststart"}),
    "fragmented MP4": ("mp4", "libx264", None, {"movflags": "frag_every_frame+empty_moov"}),
    "AVI": ("avi", "mpeg4", "mp2", {}),
    "FLV": ("flv", "flv", None, {}),
    "WMV": ("asf", "wmv2", None, {}),
    "OGV": ("ogg", "libvpx", None, {}),
    "MPG": ("mpeg", "mpeg1video", None, {}),
}


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    @cache
    def written(kind, times=range(FRAMES)):
        """A frame at each of `times`, in 25ths of a second. The sound lasts twice as long as 24 frames."""
        container, codec, sound_codec, options = VIDEOS[kind]
        path = tmp_path_factory.mktemp("video") / "clip"
        with av.open(str(path), "w", container, options=options) as file:
            picture = file.add_stream(codec, rate=25, width=64, height=48)
            sound = sound_codec and file.add_stream(sound_codec, rate=48000, layout="mono", bit_rate=96000)
            for index, time in enumerate(times):
                frame = av.VideoFrame.from_ndarray(NOISE[:, index : index + 64] * np.uint8(2 * index + 1))
                frame.pts, frame.time_base = time, Fraction(1, 25)
                file.mux(picture.encode(frame))
                if sound:
                    samples = av.AudioFrame.from_ndarray(np.zeros((1, 3840), np.float32), "fltp", "mono")
                    samples.sample_rate, samples.pts = 48000, 3840 * index
                    file.mux(sound.encode(samples))
            for stream in file.streams:
                file.mux(stream.encode())
        return path.read_bytes()

    return written


def read_before_the_error(data):
    found = []
    with pytest.raises(ImageError, match=r"damaged|cut short"):
        found.extend(page.info for page in pages(data))
    return found


@pytest.mark.parametrize("kind", VIDEOS)
def test_a_cut_video_gives_its_frames_and_then_an_error(video, kind):
    whole = video(kind)
    assert len(list(pages(whole))) == FRAMES
    for end in (len(whole) * 2 // 5 + 1, len(whole) // 2 + 1):
        numbers = [place["frame"] for place in read_before_the_error(whole[:end])]
        assert numbers == list(range(len(numbers))) and 0 < len(numbers) < FRAMES


@pytest.mark.parametrize("kind", VIDEOS)
def test_a_copy_that_reserved_its_space_first_is_an_error(video, kind):
    whole = video(kind)
    assert 0 < len(read_before_the_error(whole[: len(whole) // 2].ljust(len(whole), b"\0"))) < FRAMES


@pytest.mark.parametrize("stream", [0x100, 0x101], ids=["picture", "sound"])
def test_a_transport_stream_cut_between_two_packets_is_an_error(video, stream):
    whole = video("MTS")
    starts = [at for at in range(0, len(whole), 188) if whole[at + 1 : at + 3] == (0x4000 | stream).to_bytes(2, "big")]
    assert read_before_the_error(whole[: starts[len(starts) // 2] + 188])


@pytest.mark.parametrize("kind", ["MKV", "MTS", "MP4", "AVI"])
def test_a_varying_frame_rate_is_no_damage(video, kind):
    assert len(list(pages(video(kind, (0, 1, 2, 9, 10, 40))))) == 6


@pytest.mark.parametrize("kind", VIDEOS)
def test_a_late_start_is_no_damage_and_a_stride_hides_no_cut(video, kind):
    whole = video(kind, range(50, 50 + FRAMES))
    assert len(list(pages(whole, stride=FRAMES))) == 1
    with pytest.raises(ImageError, match="cut short"):
        list(pages(whole[: len(whole) * 9 // 10 + 1], stride=FRAMES))


@pytest.mark.parametrize("kind", ["MKV", "MP4", "AVI", "WMV", "OGV"])
@pytest.mark.parametrize("trailer", [bytes(500), b"a camera's own data" * 9], ids=["zeros", "text"])
def test_data_after_the_declared_end_is_no_damage(video, kind, trailer):
    assert len(list(pages(video(kind) + trailer))) == FRAMES


def test_two_transport_streams_joined_are_no_damage(video):
    assert len(list(pages(video("MTS") * 2))) == 2 * FRAMES


def animation(kind):
    first, *rest = greys(4)
    if f".{kind.lower()}" not in Image.registered_extensions():
        pytest.skip(f"this Pillow cannot write {kind}")
    return saved(first, kind, save_all=True, append_images=rest, duration=250)


@pytest.mark.parametrize("kind", ["GIF", "WEBP", "PNG", "AVIF"])
def test_an_animation_gives_every_frame_or_a_notice(reader, kind):
    data = animation(kind)
    expected = [(index, {"frame": index, "seconds": index / 4}) for index in range(4)]
    assert [(grey_index(frame), frame.info) for frame in pages(data)] == expected
    assert [frame.info["frame"] for frame in pages(data, stride=3)] == [0, 3]
    for source in (data, Image.open(io.BytesIO(data))):
        assert "only one of the file's frames was read. la_neuron.pages()" in reader.detect(source, "cat").notices[-1]
    assert "frames" not in str(reader.detect(saved(greys(1)[0], kind), "cat").notices)
    read_before_the_error(data[:-30])


def test_one_page_of_a_tiff_comes_with_a_notice_and_a_cut_one_with_an_error(reader, tmp_path):
    path = write_pages(tmp_path / "a.tiff", greys(4))
    with Image.open(path) as image:
        for source in (path, image):
            assert "only one of the file's pages" in reader.detect(source, "cat").notices[-1]
    assert read_before_the_error(path.read_bytes()[: path.stat().st_size // 2]) == [{"page": 1}, {"page": 2}]


def test_a_run_has_a_line_for_each_frame_and_an_error_after_a_cut(reader, video, tmp_path):
    (tmp_path / "a.gif").write_bytes(animation("GIF"))
    (tmp_path / "b.mkv").write_bytes(video("MKV")[: len(video("MKV")) // 2])
    Image.fromarray(np.full((56, 56), 60 * 16, np.uint16)).save(tmp_path / "c.png")
    detect_dataset(reader, tmp_path, "cat", out=tmp_path / "out.jsonl")
    records = read_records(tmp_path / "out.jsonl")
    *frames, error, deep = records[4:]
    assert summarised(records[:4], tmp_path) == [("a.gif", index, index) for index in range(4)]
    assert [record["frame"] for record in frames] == list(range(len(frames))) != []
    assert f"beyond the {len(frames)} that were read" in error["error"]
    assert "stretched" in deep["notices"][-1]


class CountedFile(io.BytesIO):
    reads = 0

    def read(self, *size):
        self.reads += 1
        return super().read(*size)


@pytest.mark.parametrize("mode", ["RGB", "I;16", "1"])
def test_a_tiffs_pages_take_reads_in_proportion_to_their_number(mode, monkeypatch):
    def reads(count):
        page = Image.new(mode, (8, 8))
        file = CountedFile(saved(page, "TIFF", save_all=True, append_images=[page] * (count - 1)))
        monkeypatch.setattr("la_neuron.core.images.pages.TiffReader", lambda _, name: TiffReader(file, name))
        assert len(list(pages(file.getvalue()))) == count
        return file.reads

    assert reads(80) <= 4.2 * reads(20)


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGB", "RGBA", "CMYK"])
@pytest.mark.parametrize("compression", ["raw", "tiff_lzw", "packbits"])
def test_a_tiffs_pages_have_the_pixels_that_pillow_gives(mode, compression):
    both = [Image.fromarray(each).convert(mode) for each in (NOISE, NOISE[::-1])]
    data = saved(both[0], "TIFF", save_all=True, append_images=both[1:], compression=compression)
    assert [page.tobytes() for page in pages(data)] == [each.convert("RGB").tobytes() for each in both]


@pytest.mark.parametrize("kind", ["ICC", "XMP", "text"])
def test_large_metadata_does_not_spoil_a_png(kind):
    large, info = "a" * 2**21, PngImagePlugin.PngInfo()
    if kind == "XMP":
        info.add_itxt("XML:com.adobe.xmp", large, zip=True)
    elif kind == "text":
        info.add_text("Comment", large, zip=True)
    data = saved(Image.fromarray(NOISE), "PNG", pnginfo=info, icc_profile=large.encode() * (kind == "ICC"))
    assert np.array_equal(Picture(data).upright, NOISE) and np.array_equal(next(pages(data)), NOISE)
    assert not is_plain(data, "it")  # so an export does not hand it to a trainer as it is


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}], ids=str)
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_a_jpeg_may_lack_its_end_marker_but_no_pixels(mode, options):
    whole = saved(Image.fromarray(NOISE).convert(mode), "JPEG", **options)
    for data in (whole[:-2], whole[:-1], whole + b"a phone's own data"):
        assert Picture(data).upright.tobytes() == next(pages(data)).tobytes() == Picture(whole).upright.tobytes()
    for end in (-40, len(whole) // 2, whole.rindex(b"\xff\xda")):
        with pytest.raises(ImageError, match="damaged"):
            _ = Picture(whole[:end]).upright


@pytest.mark.parametrize(
    "image",
    [NOISE, NOISE[..., 0], NOISE / 255, Image.fromarray(NOISE), "a.png", b"bytes", io.BytesIO(b"a\nb")],
    ids=["colour", "grey", "floats", "PIL", "path", "bytes", "file"],
)
def test_one_image_is_not_a_batch(reader, image):
    for arguments in ((image, "cat"), (image,)):
        with pytest.raises(InputError, match="a list of images, not one image"):
            reader.detect_batch(*arguments)


def test_a_stack_of_images_is_a_batch(reader):
    for stack in (np.stack([NOISE] * 2), np.stack([NOISE[..., 0]] * 2)):
        assert [result.image_size for result in reader.detect_batch(stack, "cat")] == [(96, 48)] * 2


@pytest.mark.parametrize("kind", VIDEOS)
def test_detect_points_from_a_video_to_pages(reader, video, kind):
    with pytest.raises(ImageError, match=r"is a video, not one image. la_neuron.pages\(\) gives its frames"):
        reader.detect(video(kind), "cat")


def test_tune_takes_what_detect_takes(cli, tmp_path):
    document = write_pages(tmp_path / "a.pdf", greys(2, (300, 150)))
    write_video(tmp_path / "b.mp4", greys(4))
    write_pages(tmp_path / "c.tiff", [*greys(1, (10, 10)), *greys(1, (20, 20))])
    sizes = sample_sizes([str(tmp_path)], Paging(dpi=300, stride=2))
    assert sorted(sizes) == [(10, 10), (20, 20), (64, 48), (64, 48), (600, 300), (600, 300)]
    status, _, errors = cli("tune", TINY, document, "--labels", "a", "--graphs", "8", "--out", tmp_path / "a.toml")
    assert status == 0 and "on 2 images" in (tmp_path / "a.toml").read_text(), errors
