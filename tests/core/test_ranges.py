"""Choosing pages, times and a frame rate."""

import itertools
from fractions import Fraction

import av
import numpy as np
import pytest

from la_neuron import ImageError, SettingsError, pages
from la_neuron.core.errors import NoticeWarning
from la_neuron.core.images import pages as paging_module
from la_neuron.core.images.videos import timed_frames
from la_neuron.core.settings import Paging
from tests.support.media import grey_index, greys, write_pages, write_video
from tests.support.recorded import SAMPLE


def numbers(path, **choice):
    return [each.info.get("page", each.info.get("frame")) for each in pages(path, **choice)]


def write_timed(path, stamps, rate=30, codec="libx264", **options):
    """Frames that all differ, at these ticks of 1/`rate` s, with a key frame among every twelve."""
    noise = np.random.default_rng(0).integers(0, 255, (8, 400, 3), np.uint8).repeat(8, 0).repeat(8, 1)
    with av.open(str(path), "w") as video:
        stream = video.add_stream(codec, rate=rate, options={"g": "12"} | options)
        stream.width = stream.height = 64
        for at, stamp in enumerate(stamps):
            frame = av.VideoFrame.from_ndarray(noise[:, 2 * at : 2 * at + 64].copy())
            frame.pts, frame.time_base = stamp, Fraction(1, rate)
            video.mux(stream.encode(frame))
        video.mux(stream.encode())
    return path


@pytest.mark.parametrize(
    ("given", "read"),
    [
        ({"pages": " 7, 1-3 ,10-,2-4,12"}, {"pages": "1-4,7,10-"}),
        ({"pages": range(2, 5)}, {"pages": "2-4"}),
        ({"pages": 3}, {"pages": "3"}),
        ({"pages": "1,2-", "start": "0:00"}, {}),
        ({"start": "1:30", "end": "1:01:30.5"}, {"start": 90, "end": 3690.5}),
        ({"start": ".5", "end": 90, "fps": 0.5}, {"start": 0.5, "end": 90, "fps": 0.5}),
    ],
)
def test_a_range_has_one_spelling_and_what_is_unused_is_not_stored(given, read):
    assert Paging(**given).model_dump() == {"dpi": 150, "stride": 1} | read


@pytest.mark.parametrize(
    ("given", "words"),
    [
        *(({"pages": each}, "such as 1-3,7,10-") for each in ("", "-3", "1,,2", "one", [], 1.5)),
        *(({"pages": each}, "count from 1") for each in ("0", "5-2")),
        *(({"start": each}, "such as 1:30") for each in ("1:75", "-1", "nan", "1m")),
        ({"start": -1}, "start"),
        ({"end": 0}, "later than start"),
        ({"start": "1:00", "end": 60}, "later than start"),
        ({"fps": 0}, "fps"),
        ({"fps": 2, "stride": 2}, "fps or stride"),
    ],
)
def test_a_bad_range_is_refused(given, words):
    with pytest.raises(SettingsError, match=words):
        pages(SAMPLE, **given)


@pytest.mark.parametrize("name", ["a.pdf", "a.tif"])
def test_only_the_chosen_pages_are_read(name, tmp_path, monkeypatch):
    path, seen, page = write_pages(tmp_path / name, greys(9)), [], paging_module.Page
    monkeypatch.setattr(paging_module, "Page", lambda place, *rest: seen.append(place["page"]) or page(place, *rest))
    assert [grey_index(each) + 1 for each in pages(path, pages="2-3,5,8-", start=9)] == seen == [2, 3, 5, 8, 9]
    assert numbers(path, pages="9-20,30") == [9]
    with pytest.warns(NoticeWarning, match="has 9 pages, and none in --pages 10-"):
        assert numbers(path, pages="10-") == []


@pytest.mark.parametrize("name", ["a.mp4", "a.avi", "a.gif"])
def test_frames_are_chosen_by_time(name, tmp_path):
    path = tmp_path / name
    write_pages(path, greys(12), duration=100) if name == "a.gif" else write_video(path, greys(12))
    assert [grey_index(each) for each in pages(path, start=0.3, end=0.7, pages="2")] == [3, 4, 5, 6]
    assert numbers(path, start=0.3, stride=4) == [4, 8]
    assert numbers(path, fps=4) == [0, 3, 5, 8, 10]
    assert numbers(path, fps=4, start=0.35) == [5, 8, 10]
    assert numbers(path, fps=100, end=99) == list(range(12))
    with pytest.warns(NoticeWarning, match="no frame to take with --start 60. The last one read is at 1.1 s"):
        assert numbers(path, start="1:00") == []


def test_an_avi_with_b_frames_has_its_times_in_order(tmp_path):
    path = write_timed(tmp_path / "a.avi", range(40))
    assert [each.info["seconds"] for each in pages(path)] == [round(at / 30, 6) for at in range(40)]


def test_a_still_image_is_in_every_range():
    assert len(list(pages(SAMPLE, pages="5", start=60, fps=1))) == 1


def test_fps_allows_for_rounded_times_and_a_varying_rate(tmp_path):
    rounded = write_timed(tmp_path / "a.mkv", range(40))
    assert numbers(rounded, fps=30) == list(range(40))
    assert numbers(rounded, fps=15) == list(range(0, 40, 2))
    varying = write_timed(tmp_path / "b.mp4", [0, 1, 2, 100, 101, 102, 119, 120, 121])
    assert numbers(varying, fps=1) == [0, 3, 7]


@pytest.mark.parametrize(
    ("name", "options", "skips"),
    [
        ("b-frames.mp4", {}, True),
        ("open.mkv", {"x264-params": "open-gop=1:b-adapt=0:scenecut=0"}, True),
        ("edit-list.mp4", {"stamps": range(-5, 85)}, True),
        ("varying.mp4", {"stamps": list(itertools.accumulate([1, 1, 2] * 24))}, True),
        ("hevc.mov", {"codec": "libx265", "x265-params": "log-level=none:pools=none"}, True),
        ("vp9.webm", {"codec": "libvpx-vp9"}, True),
        ("av1.mp4", {"codec": "libsvtav1"}, True),
        ("refresh.mp4", {"x264-params": "intra-refresh=1"}, None),
        ("stream.ts", {}, False),
    ],
)
def test_a_late_start_gives_the_frames_of_a_full_read_without_decoding_them_all(name, options, skips, tmp_path):
    path = write_timed(tmp_path / name, **{"stamps": range(90)} | options)
    for fps in (None, 4):
        every = [(each.info, each.tobytes()) for each in pages(path, fps=fps)]
        for start in (0.1, 1.2, 1.59, 1.6, 1.61, 2.05, 2.7):
            late = [(each.info, each.tobytes()) for each in pages(path, start=start, fps=fps)]
            assert late == [each for each in every if each[0]["seconds"] >= start]
    with path.open("rb") as file:
        container = {".mkv": "matroska", ".webm": "matroska", ".ts": "mpegts"}.get(path.suffix, "mov")
        seconds = [seconds for _, seconds, _ in timed_frames(file, container, name, 2.7)]
    assert skips in (None, seconds[0] > 2)


def test_reading_stops_at_the_end_and_only_damage_before_it_counts(tmp_path):
    path = write_timed(tmp_path / "a.mkv", range(90))
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    assert numbers(path, end=0.5) == list(range(15))
    for choice in ({"end": 2.9}, {"start": 2.9}):
        with pytest.raises(ImageError, match="cut short"):
            numbers(path, **choice)
