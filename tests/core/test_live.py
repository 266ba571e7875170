"""`watch`, on a camera of the test's own. The detector finds one cat, whose left edge tells the frame's grey level."""

import gc
import io
import math
import signal
import sys
import threading
import time
import traceback
import tracemalloc
import warnings
from contextlib import closing
from itertools import count, islice, pairwise
from types import SimpleNamespace

import av
import numpy as np
import psutil
import pytest
from PIL import Image

from la_neuron import Detection, InputError, LaNeuronWarning, PromptError, Result, SettingsError, StreamError, demo
from la_neuron.client import Client
from la_neuron.core.images.reading import Decoded
from la_neuron.core.live import feed, sources
from la_neuron.core.live.reader import Frame
from la_neuron.core.live.watching import Pace, watched
from la_neuron.core.tracking import Tracker
from tests.support.camera import PASSWORD, jpeg
from tests.support.media import greys, write_video
from tests.support.running import saved, wait_for

MORE_THAN_SOCKETS_HOLD = 64 * 2**20


def level(result):
    return round(100 * result.xyxy[0, 0] / result.image_size[0])


def readers():
    return [each for each in psutil.Process().children() if each.is_running() and feed.READER in each.cmdline()]


def losses(caught):
    return [str(each.message) for each in caught if str(each.message).startswith("lost")]


def test_a_slow_caller_gets_the_newest_frame_with_its_tracks_and_times(reader, camera):
    began = time.time()
    with closing(reader.watch(camera.url, "cat")) as results:
        first = next(results)
        camera.picture = jpeg(2)
        passed = camera.bytes_sent + 3 * len(camera.picture)
        wait_for(lambda: camera.bytes_sent > passed)
        camera.picture = jpeg(3, (128, 96)) + bytes(4 * 2**20)
        wait_for(lambda: camera.bytes_sent > MORE_THAN_SOCKETS_HOLD)
        second = next(results)
        assert PASSWORD not in " ".join(readers()[0].cmdline())
    assert not readers()
    assert [(level(each), each.image_size, each[0].track_id) for each in (first, second)] == [
        (1, (64, 48), 1),
        (3, (128, 96), 1),
    ]
    assert (first.frame, first.seconds) == (0, 0) and second.frame > 3
    assert began < first.timestamp < second.timestamp < time.time()
    assert second.draw().size == second.draw(Image.new("RGB", (128, 96))).size
    assert second.to_supervision().tracker_id.tolist() == [1]
    again = Result.from_json(second.to_json())
    assert (again, again.frame, again.seconds, again.timestamp) == (
        second,
        second.frame,
        second.seconds,
        second.timestamp,
    )


def test_it_reconnects_says_so_once_and_stops_when_the_password_has_changed(reader, camera):
    with warnings.catch_warnings(record=True) as caught, closing(reader.watch(camera.url, "cat")) as results:
        warnings.simplefilter("always")
        first = next(results)
        camera.refusals = 1
        camera.break_off()
        later = next(each for each in results if losses(caught))
        assert not camera.refusals and later.frame > first.frame and later.seconds > 0
        [said] = losses(caught)
        assert f"lost http://***@{camera.address}/live?*** at" in said
        camera.password = "another"
        camera.break_off()
        with pytest.raises(StreamError, match="access is denied") as error:
            list(results)
    assert PASSWORD not in "".join(traceback.format_exception(error.value)) and not readers()


def test_a_stall_and_a_crash_of_the_decoder_are_breaks_too(camera, monkeypatch):
    with closing(feed.Feed(sources.parse_source(camera.url))) as frames:
        frames.take()
        readers()[0].kill()
        camera.picture = None
        monkeypatch.setattr(feed, "STALL_SECONDS", 0.2)
        pauses = []

        def pause(seconds):
            pauses.append(seconds)
            if len(pauses) == 2:  # after the crash, and after the stall
                camera.picture, feed.STALL_SECONDS = jpeg(4), 10

        monkeypatch.setattr(feed, "time", SimpleNamespace(**vars(time) | {"sleep": pause}))
        with pytest.warns(LaNeuronWarning, match="has crashed"):
            assert frames.take().decoded.image.getpixel((0, 0)) == (80, 80, 80)
    assert pauses == [0.25, 0.5]


def test_ctrl_c_frees_a_stalled_source(reader, camera, monkeypatch):
    monkeypatch.setattr(feed, "STALL_SECONDS", math.inf)
    camera.picture, main = None, threading.get_ident()
    threading.Thread(
        target=lambda: wait_for(lambda: camera.viewers) and signal.pthread_kill(main, signal.SIGINT)
    ).start()
    with pytest.raises(KeyboardInterrupt):
        next(reader.watch(camera.url, "cat"))
    assert not readers()


def test_end_holds_through_a_stall(reader, camera, monkeypatch):
    monkeypatch.setattr(feed, "STALL_SECONDS", math.inf)
    for result in reader.watch(camera.url, "cat", end=0.3):
        camera.picture = None
        assert result.seconds < 0.3
    assert not readers()


@pytest.mark.parametrize(
    ("path", "declares_lengths", "reason"),
    [
        ("/clip.mp4", True, "is a file or a recording"),
        ("/still.jpg", False, "ended at once, as a file does"),
        ("/whole.m3u8", True, "is a file or a recording"),
        ("/local.m3u8", True, "Invalid data"),  # had it read its segment, it would be a recording
        ("/nothing", True, "404 Not Found"),
    ],
)
def test_what_is_not_live_is_refused(reader, camera, tmp_path, path, declares_lengths, reason):
    (tmp_path / "0.ts").write_bytes(segment(0))
    write_video(tmp_path / "clip.mp4", greys(4))
    camera.declares_lengths = declares_lengths
    camera.files = {
        "/clip.mp4": (tmp_path / "clip.mp4").read_bytes(),
        "/still.jpg": jpeg(1),
        "/0.ts": segment(0),
        "/whole.m3u8": playlist(["0.ts"]) + b"#EXT-X-ENDLIST\n",
        "/local.m3u8": playlist([f"file://{tmp_path}/0.ts"]) + b"#EXT-X-ENDLIST\n",
    }
    with pytest.raises(StreamError, match=reason) as error:
        next(reader.watch(f"http://ann:{PASSWORD}@{camera.address}{path}", "cat"))
    assert PASSWORD not in str(error.value)


def segment(number):
    """A second of H.264, in which each frame has its own grey level."""
    with av.open(buffer := io.BytesIO(), "w", "mpegts") as video:
        stream = video.add_stream("libx264", 10, {"bf": "0"}, width=64, height=48)
        for index in range(10):
            frame = av.VideoFrame.from_image(Image.new("RGB", (64, 48), (20 * index,) * 3))
            frame.pts = 10 * number + index
            video.mux(stream.encode(frame))
        video.mux(stream.encode())
    return buffer.getvalue()


def playlist(names):
    head = "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXT-X-MEDIA-SEQUENCE:0\n"
    return (head + "".join(f"#EXTINF:1,\n{name}\n" for name in names)).encode()


def test_a_live_playlist_is_played_and_not_skipped_to_each_segments_end(reader, camera):
    lengths = count(1)
    camera.files = {f"/{number}.ts": lambda number=number: segment(number) for number in range(200)}
    camera.files["/a.m3u8"] = lambda: playlist(f"{number}.ts" for number in range(next(lengths)))
    with closing(reader.watch(f"http://{camera.address}/a.m3u8", "cat")) as results:
        seen = list(islice(results, 4))
    assert all(b.seconds - a.seconds > 0.05 * (b.frame - a.frame - 1) for a, b in pairwise(seen))
    assert {level(each) for each in seen} - {9}


def test_a_client_gets_a_detectors_answers(server, eager, camera):
    camera.picture = saved(Image.open(demo.SAMPLE_PICTURE).convert("RGB"), "JPEG")
    with Client(server.url) as client:
        remote, local = (next(each.watch(camera.url, "circle,square")) for each in (client, eager))
    assert remote.token_ids == local.token_ids and remote.notices == []
    assert [each.track_id for each in remote] == [each.track_id for each in local] != []
    assert remote.draw().size == remote.image_size


def test_mistakes_show_at_the_call(reader, camera):
    for error, source, labels, settings in [
        (PromptError, camera.url, [], {}),
        (SettingsError, camera.url, "cat", {"temperatur": 1}),
        (SettingsError, camera.url, "cat", {"fps": 0}),
        (SettingsError, camera.url, "cat", {"end": -1}),
        *((InputError, each, "cat", {}) for each in ("a.mp4", -1, True, None, camera.url.replace("http", "ftp"))),
    ]:
        with pytest.raises(error) as raised:
            reader.watch(source, labels, **settings)
        assert PASSWORD not in str(raised.value)
    assert camera.connections == 0


@pytest.mark.parametrize(
    ("platform", "source", "expected"),
    [
        ("linux", 2, ("/dev/video2", "v4l2", "camera 2")),
        ("darwin", "0", ("0:none", "avfoundation", "camera 0")),
        ("win32", "video=Web Cam", ("video=Web Cam", "dshow", "camera video=Web Cam")),
        (
            "linux",
            "RTSP://h/user=a&password=b&c=1",
            ("rtsp://h/user=a&password=b&c=1", None, "rtsp://h/user=a&password=***"),
        ),
    ],
)
def test_sources(monkeypatch, platform, source, expected):
    monkeypatch.setattr(sources, "sys", SimpleNamespace(platform=platform))
    parsed = sources.parse_source(source)
    assert (parsed.location, parsed.format, parsed.name) == expected and "password=b" not in repr(parsed)


def test_a_camera_that_is_not_there(reader):
    with pytest.raises(StreamError, match=r"cannot read camera /dev/video987654: No such file"):
        next(reader.watch("/dev/video987654", "cat"))


class Scripted:
    """A feed of frames at these times. None is a break."""

    source, breaks = sources.Source("a feed", ""), 0

    def __init__(self, *times):
        self._times, self._start = iter(times), time.monotonic()

    def take(self, deadline=None):
        for seconds in self._times:
            if seconds is not None:
                return Frame(Decoded(Image.new("RGB", (64, 48)), []), 0, self._start + seconds)
            self.breaks += 1
        return None

    def close(self):
        pass


def a_cat(_):
    return Result((Detection("cat", (5, 5, 30, 30)),), (64, 48))


def test_only_a_long_break_ends_the_tracks():
    results = watched(Scripted(0, 30, None, 33, None, 50, 51), a_cat, Pace())
    assert [each[0].track_id for each in results] == [1, 1, 1, 2, 2]


def test_fps_caps_the_rate(monkeypatch):
    pauses = []
    clock = SimpleNamespace(monotonic=lambda: sum(pauses), time=time.time, sleep=pauses.append)
    monkeypatch.setattr("la_neuron.core.live.watching.time", clock)
    assert len(list(watched(Scripted(0, 1, 2), a_cat, Pace(fps=4)))) == 3 and pauses == [0.25] * 3


def test_without_the_tracker_there_are_results_and_one_warning(monkeypatch):
    monkeypatch.setitem(sys.modules, "trackers", None)
    with pytest.warns(LaNeuronWarning, match="no track ids.*extra 'track'") as caught:
        assert [each[0].track_id for each in watched(Scripted(0, 1), a_cat, Pace())] == [None, None]
    assert len(caught) == 1


def test_the_tracker_forgets_what_has_gone():
    tracker, sizes = Tracker(), []
    tracemalloc.start()
    for number in range(120):
        found = [(name, Detection(name, (5, 5, 30, 30))) for name in ("cat", f"word {number}")]
        ids = tracker.update(found, (64, 48), number)
        if number in (39, 119):
            gc.collect()
            sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert ids == [1, 121] and np.diff(sizes) < 40_000
