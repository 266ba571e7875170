import csv
import json
import random
import sys
import tempfile
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from la_neuron import Detection, InputError, Result, export_results, pages
from la_neuron.cli.tables import result_table
from la_neuron.core.errors import MissingPackageError
from la_neuron.core.results import drawing
from la_neuron.core.storage.text import json_line
from la_neuron.datasets.export.tracking import tracked
from la_neuron.datasets.saved.account import Account
from la_neuron.datasets.saved.dataset import open_dataset
from la_neuron.datasets.saved.items import Item, Verdicts
from la_neuron.datasets.saved.result_file import Line, Origin
from tests.support.folders import read_records, write_grey
from tests.support.media import write_video

SIZE = (320, 240)
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def at(x, y, label="cat", confidence=0.9, side=30):
    return Detection(label, (x, y, x + side, y + side), confidence, ["cat", "dog"].index(label))


def line(path, *detections, **place):
    return Line(Origin(image=str(path), path=str(path), **place), Result(detections, SIZE, classes=["cat", "dog"]))


def video(frames, path="a.mp4", stride=1, rate=10):
    ends = {len(frames) - 1: len(frames)}
    return [
        line(path, *each, frame=n * stride, seconds=n * stride / rate, parts=ends.get(n))
        for n, each in enumerate(frames)
    ]


def items_of(lines):
    with tempfile.TemporaryDirectory() as folder, open_dataset(save(Path(folder, "r"), lines), None, True) as dataset:
        yield from dataset.items(Account())


def track(lines):
    notes = []
    return [
        [each.track_id for each in item.result] for item in tracked(items_of(lines), notes.append, Account())
    ], notes


def save(path, lines):
    path.write_bytes(b"".join(json_line(each.to_dict()) for each in lines))
    return path


@pytest.mark.parametrize(("stride", "rise"), [(1, 1), (1, 0), (4, 1), (7, 0.5)])
@pytest.mark.parametrize("hidden", [False, True])
def test_two_shapes_that_cross_a_video_count_as_two(stride, rise, hidden):
    """The model lists boxes from the left, so their order changes half way. One may hide the other there."""
    frames, truth = [], []
    for step in range(-36, 36, stride):
        both = {1: at(145 + 4 * step, 100 + 2 * rise * step), 2: at(145 - 4 * step, 104 + 2 * rise * step)}
        order = [1] if hidden and abs(step) < 3 else sorted(both, key=lambda id_: both[id_].coordinates)
        frames.append([both[id_] for id_ in order])
        truth.append(order if abs(step) >= 3 else None)
    ids, notes = track(video(frames, stride=stride))
    assert [found if expected else None for found, expected in zip(ids, truth, strict=True)] == truth
    assert notes == ["distinct objects in a.mp4: 2 × 'cat'"]


def test_a_resumed_run_is_put_in_order_and_ids_stay_within_a_class_and_a_video():
    frames = [[at(10 * n, 50), at(10 * n, 50, "dog")] for n in range(8)]
    first, second, still = video(frames), video(frames, "b.mp4"), line("1.png", at(0, 50))
    first[3] = Line(first[3].origin.model_copy(update={"error": "damaged"}), None)
    mixed = [*first[5:], still, *second[::2], *first[4::-1], *second[1::2]]
    assert [each.origin for each in tracked(items_of(mixed), print, None)] == [
        each.origin for each in (*first[:3], *first[4:], first[3], still, *second)
    ]
    ids, notes = track(mixed)
    assert ids == [[1, 2]] * 7 + [[]] + [[None]] + [[3, 4]] * 8
    assert notes[1:] == [
        "distinct objects in b.mp4: 1 × 'cat', 1 × 'dog'",
        "distinct objects in all the videos: 2 × 'cat', 2 × 'dog'",
    ]


def test_late_objects_have_an_id_from_their_first_frame_whatever_their_confidence():
    late = [at(200, 10, confidence=None), at(100, 100, confidence=0.01), at(10, 200)]
    ids, notes = track(video([[]] * 5 + [late, late[1::-1], late[:2]]))
    assert ids[5:] == [[1, 2, None], [2, 1], [1, 2]]
    assert notes == ["distinct objects in a.mp4: 2 × 'cat'. Seen in one frame only, and so not counted: 1"]


@pytest.mark.parametrize(("stride", "missed", "last"), [(1, 8, 1), (1, 12, 2), (50, 3, 1), (50, 4, 2)], ids=str)
def test_a_lost_object_is_waited_for_one_second_or_three_frames(stride, missed, last):
    seen = [[at(50, 50)]] * 2
    assert track(video(seen + [[]] * missed + seen, stride=stride))[0][-2:] == [[last]] * 2


@pytest.mark.parametrize("held", [1.5, 600])
@pytest.mark.parametrize("speed", [0, 10])
def test_frames_that_are_held_do_not_end_a_track(held, speed):
    times = np.cumsum([held if n in (4, 8) else 0.1 for n in range(12)]).tolist()
    lines = [line("a.gif", at(speed * n, 50), frame=n, seconds=seconds) for n, seconds in enumerate(times)]
    assert track(lines)[0] == [[1]] * 12


@pytest.mark.parametrize(("missed", "seconds", "objects"), [(30, 3, 1), (31, 3, 2), (1, 0, 2), (0, 0, 1)])
def test_how_long_an_object_may_hide_is_a_flag(cli, tmp_path, missed, seconds, objects):
    seen = [[at(50, 50)]] * 2
    results = save(tmp_path / "r.jsonl", video(seen + [[]] * missed + seen))
    command = ("export", results, "--out", tmp_path / "b.csv", "--keep-missing", "--lost-seconds", seconds)
    assert f"{objects} × 'cat'" in cli(*command, "--track")[1]
    assert "--lost-seconds needs --track" in cli(*command)[2]


def test_a_gap_in_the_frames_is_crossed_at_the_objects_speed():
    lines = video([[at(15 * n, 50)] for n in range(16)])
    assert track(lines[:6] + lines[13:])[0] == [[1]] * 9


@pytest.mark.parametrize("seconds", [None, 0.0])
def test_points_and_flat_boxes_in_frames_with_no_times(seconds):
    frames = [(Detection("cat", (5, 200, 5, 230)), Detection("cat", (10 * n, 9))) for n in range(5)]
    assert track([line("a.gif", *each, frame=n, seconds=seconds) for n, each in enumerate(frames)])[0] == [[1, 2]] * 5


def test_no_frame_has_an_id_twice_however_wild_its_boxes():
    rng = random.Random(0)
    frames = [
        [
            at(rng.randrange(99), rng.randrange(99), side=rng.choice([-9, 0, 5, 40, 2e9]))
            for _ in range(rng.randrange(6))
        ]
        for _ in range(100)
    ]
    for ids in track(video(frames))[0]:
        assert len(set(ids) - {None}) == len(ids) - ids.count(None)


def test_memory_does_not_grow_with_still_images():
    def items():
        yield from items_of(video([[at(5, 5)]] * 2))
        yield from (Item(line(f"{number}.png").origin, Verdicts([f"{number:100000}"])) for number in range(200))

    track(video([[at(5, 5)]]))  # the imports
    tracemalloc.start()
    try:
        assert sum(1 for _ in tracked(items(), print, None)) == 202
        assert tracemalloc.get_traced_memory()[1] < 4e6
    finally:
        tracemalloc.stop()


def test_no_video_and_no_tracker_are_clear_errors(tmp_path, monkeypatch):
    saved = save(tmp_path / "r.jsonl", [line(write_grey(tmp_path / "1.png", 1), at(5, 5))])
    with pytest.raises(InputError, match="hold no frame"):
        export_results(saved, tmp_path / "drawn", "images", track=True)
    assert not list(tmp_path.glob("drawn/*"))
    monkeypatch.setitem(sys.modules, "trackers", None)
    with pytest.raises(MissingPackageError, match=r"la-neuron\[track\]"):
        export_results(saved, tmp_path / "boxes.csv", track=True)


@pytest.fixture
def saved(tmp_path):
    clip = write_video(tmp_path / "a.mp4", [Image.new("RGB", SIZE, "white")] * 4)
    frames = [[at(20, 50)]] * 2 + [[at(200, 50, confidence=0.9996)]] * 2
    return save(tmp_path / "r.jsonl", video(frames, clip)[::-1])


def test_the_csv_gains_a_last_column(saved, tmp_path):
    for options, ids in (({}, ["", "", "", ""]), ({"track": True}, ["1", "1", "2", "2"])):
        export_results(saved, tmp_path / "boxes.csv", **options)
        header, *rows = csv.reader((tmp_path / "boxes.csv").read_text().splitlines())
        assert (header[15:], [row[-1] for row in rows]) == (["error", "stop_reason", "track_id"], ids)


@pytest.mark.parametrize(("name", "kind"), [("drawn", "images"), ("out.mp4", "video")])
def test_drawings_show_ids_and_a_video_the_counts_so_far(saved, tmp_path, monkeypatch, capsys, name, kind):
    written, write = [], drawing._Plates.write
    monkeypatch.setattr(
        drawing._Plates, "write", lambda self, text, *rest: written.append(text) or write(self, text, *rest)
    )
    export_results(saved, tmp_path / name, kind, track=True)
    assert capsys.readouterr().out.endswith(": 2 × 'cat'\n")
    assert [text for text in written if "#" in text] == ["#1 cat 0.90"] * 2 + ["#2 cat 0.9996"] * 2
    if kind == "video":
        assert written[1::2] == ["cat: 1", "cat: 1", "cat: 2", "cat: 2"]
        assert all(np.asarray(frame)[-12:, :30].mean() < 128 for frame in pages(tmp_path / name))


def test_an_unmatched_track_is_not_counted_as_a_class():
    stray = Detection("<780>", (200, 100, 230, 130), 0.9)
    assert track(video([[at(0, 50), stray]] * 3))[1] == ["distinct objects in a.mp4: 1 × 'cat', 1 × '(unmatched)'"]


def test_a_folder_of_drawings_maps_all_its_exports_back(saved, tmp_path):
    out, still = tmp_path / "drawn", write_grey(tmp_path / "1.png", 1)
    export_results(saved, out, "images")
    deleted = min(out.glob("*.jpg"))
    deleted.unlink()
    for _ in range(2):
        export_results(save(tmp_path / "other.jsonl", [line(still)]), out, "images")
    records = read_records(out / "sources.jsonl")
    assert sorted(each["file"] for each in records) == sorted(path.name for path in out.glob("*.jpg"))
    assert [(each["path"], each.get("frame")) for each in records] == [
        *((str(tmp_path / "a.mp4"), frame) for frame in (1, 2, 3)),
        (str(still), None),
    ]


@pytest.mark.parametrize("text", ["my notes", json.dumps({"file": "1.png"})])
def test_a_strangers_map_is_not_replaced(saved, tmp_path, text):
    (tmp_path / "sources.jsonl").write_text(text)
    with pytest.raises(InputError, match="not an earlier export"):
        export_results(saved, tmp_path, "images")
    assert (tmp_path / "sources.jsonl").read_text() == text and not list(tmp_path.glob("*.jpg"))


def test_no_confidence_is_shown_as_more_than_it_is():
    shown = {0: "0.00", 0.994: "0.99", 0.998: "0.998", 0.9996: "0.9996", 0.99999: "0.99999", 1 - 1e-12: "0.999999"}
    shown |= {1: "1.00", 0.985: "0.98", 0.8999: "0.89", 0.29: "0.29", 0.9989: "0.998", 0.99949: "0.999", 1e-9: "0.00"}
    assert {value: drawing.confidence_text(value) for value in shown} == shown
    rows = result_table(Result(tuple(at(0, 0, confidence=value) for value in shown), SIZE)).splitlines()[1:]
    assert [row.split()[1] for row in rows] == list(shown.values())
    assert len({row.index(".") for row in rows}) == 1


def test_a_copy_of_a_video_has_the_same_ids_and_counts_once(tmp_path):
    lines = [
        Line(each.origin.model_copy(update={"sha256": digit * 64}), each.result)
        for name, digit in (("a.mp4", "1"), ("b.mp4", "2"), ("copy.mp4", "1"))
        for each in video([[at(50, 50)]] * 2, name)
    ]
    results = save(tmp_path / "r.jsonl", lines)
    for name in ("b.json", "b.csv"):
        counts = []
        export_results(results, tmp_path / name, track=True, keep_missing=True, on_count=counts.append, on_account=id)
        assert counts[-1] == "distinct objects in all the videos: 2 × 'cat'"
    rows = csv.DictReader((tmp_path / "b.csv").read_text().splitlines())
    assert {row["image"]: row["track_id"] for row in rows} == {"a.mp4": "1", "copy.mp4": "1", "b.mp4": "2"}
