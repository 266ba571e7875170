import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pypdfium2
import pytest
from PIL import Image, ImageOps

from la_neuron import ImageError, LaNeuronError, SettingsError, demo, pages
from la_neuron.core.images import reading
from tests.support.media import grey_index, greys, write_pages, write_video


def difference(first, second):
    assert first.size == second.size
    return np.abs(np.asarray(first, float) - np.asarray(second, float)).mean()


@pytest.mark.parametrize("suffix", [".pdf", ".tiff"])
@pytest.mark.parametrize("as_bytes", [False, True])
def test_pages_come_in_order_with_their_numbers(tmp_path, suffix, as_bytes):
    path = write_pages(tmp_path / f"three{suffix}", greys(3, (300, 150)))
    found = list(pages(path.read_bytes() if as_bytes else path))
    assert [(page.info, page.size, page.mode, grey_index(page)) for page in found] == [
        ({"page": index + 1}, (300, 150), "RGB", index) for index in range(3)
    ]


def test_dpi_and_a_pages_rotation_set_its_size(tmp_path):
    document = pypdfium2.PdfDocument.new()
    document.new_page(612, 792)
    document.new_page(612, 792).set_rotation(90)
    document.save(tmp_path / "letter.pdf")
    assert [page.size for page in pages(tmp_path / "letter.pdf")] == [(1275, 1650), (1650, 1275)]
    assert next(pages(tmp_path / "letter.pdf", dpi=72)).size == (612, 792)


def test_a_huge_page_is_refused_before_it_is_rendered_and_only_when_reached(tmp_path):
    document = pypdfium2.PdfDocument.new()
    document.new_page(72, 72)
    document.new_page(14400, 14400)
    document.save(tmp_path / "poster.pdf")
    found = pages(tmp_path / "poster.pdf", dpi=2400)  # the second page would take 690 GB
    assert next(found).size == (2400, 2400)
    with pytest.raises(ImageError, match=r"page 2 of .*over the limit.*lower dpi"):
        next(found)


def test_the_limit_covers_later_tiff_pages_and_videos(tmp_path, monkeypatch):
    tiff = write_pages(tmp_path / "growing.tiff", [*greys(1, (10, 10)), *greys(1)])
    video = write_video(tmp_path / "clip.mp4", greys(2))
    monkeypatch.setattr(reading, "MAX_PIXELS", 1000)
    for path in (tiff, video):
        with pytest.raises(ImageError, match="64×48 pixels, over the limit"):
            list(pages(path))


def test_a_plain_image_gives_itself():
    [image] = pages(demo.SAMPLE_PICTURE)
    assert image.info == {}
    assert difference(image, Image.open(demo.SAMPLE_PICTURE).convert("RGB")) == 0


@pytest.mark.parametrize("suffix", [".mp4", ".mov", ".mkv", ".avi", ".ts"])
def test_a_stride_picks_frames(tmp_path, suffix):
    path = write_video(tmp_path / f"clip{suffix}", greys(8))
    found = [(grey_index(frame), frame.info) for frame in pages(path.read_bytes(), stride=3)]
    assert found == [(index, {"frame": index, "seconds": index / 10}) for index in (0, 3, 6)]


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("mirrored", [False, True])
def test_a_video_comes_upright(tmp_path, degrees, mirrored):
    upright = Image.new("RGB", (96, 64), "white")
    upright.paste("red", (0, 0, 32, 16))
    stored = (ImageOps.mirror(upright) if mirrored else upright).rotate(-degrees, expand=True)
    [frame] = pages(write_video(tmp_path / "phone.mp4", [stored], degrees=degrees, mirrored=mirrored))
    assert difference(frame, upright) < 4


def test_a_playlist_is_not_followed(tmp_path):
    write_video(tmp_path / "other.mp4", greys(2))
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile other.mp4\n")
    with pytest.raises(ImageError, match="not an image"):
        list(pages(tmp_path / "list.mp4"))


def test_pdfs_can_be_read_from_many_threads(tmp_path):
    data = write_pages(tmp_path / "five.pdf", greys(5)).read_bytes()
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda _: list(map(grey_index, pages(data))), range(24))) == [[0, 1, 2, 3, 4]] * 24


def test_bad_arguments_are_refused(tmp_path):
    with pytest.raises(SettingsError, match="stride"):
        pages(b"", stride=0)
    with pytest.raises(ImageError, match="a path or bytes"):
        pages(5)
    with pytest.raises(ImageError, match="No such file"):
        next(pages(tmp_path / "absent.pdf"))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("suffix", [".pdf", ".tiff", ".mp4", ".mkv"])
def test_damaged_files_raise_only_our_errors(tmp_path, suffix):
    write = write_pages if suffix in (".pdf", ".tiff") else write_video
    whole = write(tmp_path / f"whole{suffix}", greys(3, (16, 16))).read_bytes()
    chance, refused = random.Random(0), 0
    for _ in range(60):
        data = bytearray(whole[: chance.choice([len(whole), chance.randrange(8, len(whole))])])
        for _ in range(4):
            data[chance.randrange(len(data))] = chance.randrange(256)
        try:
            list(pages(data))
        except LaNeuronError:
            refused += 1
    assert 0 < refused < 60


def test_a_video_whose_tags_are_not_text(tmp_path):
    data = write_video(tmp_path / "clip.mp4", greys(3)).read_bytes()
    assert b"VideoHandler" in data
    assert len(list(pages(data.replace(b"VideoHandler", b"Vid\xe9oHandl\xff\xfe")))) == 3
