"""Runs over a range of pages or frames, and the wider runs that follow them."""

import csv
import json
from pathlib import Path

import av
import pytest
from PIL import Image

from la_neuron import ImageError, InputError, NeuronDetector, demo, detect_dataset, export_results, read_results
from la_neuron.cli.tools.tune import sample_sizes
from la_neuron.core.settings import Paging
from la_neuron.datasets.runs import runner
from la_neuron.datasets.saved.result_file import RunIdentity, short_hash
from tests.datasets.test_growing import stop_after
from tests.support.folders import grey_reader, read_records, write_grey
from tests.support.media import grey_index, greys, write_pages, write_video, write_video_that_loses_frames
from tests.support.recorded import TINY

pytestmark = pytest.mark.usefixtures("in_tmp_path")
EVERY = 1 + 12 + 3 + 5 + 2


@pytest.fixture
def run(reader):
    write_grey(Path("data/a.png"), 1)
    write_video(Path("data/long.mp4"), greys(12))
    write_video(Path("data/short.mp4"), greys(3))
    write_pages(Path("data/thick.pdf"), greys(5))
    write_pages(Path("data/thin.pdf"), greys(2))

    def run(out="r.jsonl", labels="cat", inputs="data", **options):
        return detect_dataset(reader, inputs, labels, out=out, **options)

    return run


def saved(out):
    return sorted(
        (each.origin.title, each.origin.parts, each.origin.run.paging, each.result and each.result.classes)
        for each in read_results(out)
    )


def exported(out="r.jsonl", **options):
    """The rows, and the account's warnings."""
    accounts = []
    export_results(out, "rows.csv", on_account=accounts.append, **options)
    return list(csv.DictReader(Path("rows.csv").read_text().splitlines())), accounts[0].warnings()


@pytest.mark.parametrize("out", ["r.jsonl", "parts/"])
@pytest.mark.parametrize(
    ("trial", "then"),
    [
        ({"pages": "1-2", "end": 0.5}, {}),
        ({"pages": "3-", "start": 0.5}, {}),
        ({"pages": "4", "start": 0.5, "fps": 2}, {"pages": "3-4", "start": 0.4, "fps": 4}),
        ({"end": 0.5, "stride": 2, "limit": 3}, {"stride": 2}),
    ],
)
def test_a_wider_run_keeps_the_trial_and_ends_as_a_fresh_one_would(run, out, trial, then):
    first = run(out, **trial)
    assert run(out, **trial).already_done == first.files
    wider, fresh = run(out, **then), run("fresh.jsonl", **then)
    assert 0 < wider.results == fresh.results - first.results
    assert saved(out) == saved("fresh.jsonl")
    assert run(out, **then).already_done == 5
    rows, notes = exported(out)
    assert len(rows) == fresh.results and any("only a part" in each for each in notes) == ("pages" in then)


@pytest.mark.parametrize(("out", "lines"), [("r.jsonl", 0), ("parts/", 1), ("r.jsonl", 7), ("parts/", 10)])
def test_an_interrupted_widening_is_never_taken_as_whole(run, out, lines, monkeypatch):
    run(out, pages="2-", start=0.5)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        if not lines:
            patch.setattr(runner.DetectorRunner, "start", lambda _: stop_after(1)(None))
        run(out, on_line=stop_after(lines))
    with pytest.raises(InputError, match="lacks"):
        exported(out)
    Path("data/long.mp4").rename("data/renamed.mp4")
    run(out)
    run("fresh.jsonl")
    assert saved(out) == saved("fresh.jsonl") and len(exported(out)[0]) == EVERY


def test_a_trial_can_be_widened_by_shards_with_an_added_class(run):
    run("parts/", pages="2-", start=0.5)
    run("parts/", "cat,dog", shard="0/2")
    with pytest.raises(InputError, match="lacks"):
        exported("parts/")
    run("parts/", "cat,dog", shard="1/2")
    run("fresh.jsonl", "cat,dog")
    assert saved("parts/") == saved("fresh.jsonl")
    assert len({(row["image"], row["page"], row["frame"]) for row in exported("parts/")[0]}) == EVERY


def test_files_that_were_not_widened_still_say_that_they_are_a_part(run):
    run(end=0.2)
    assert run(inputs="data/long.mp4").results == 10
    rows, notes = exported()
    assert len(rows) == EVERY - 1 and notes == ["r.jsonl covers only a part of its files: --end 0.2"]


@pytest.mark.parametrize(
    ("first", "then", "words"),
    [
        ({}, {"end": 1}, "every page and frame, some of which --end 1 leaves out"),
        ({"pages": "1-3"}, {"pages": "2-"}, "--pages 1-3, some of which --pages 2- leaves out"),
        ({"start": 0.2}, {"start": 0.3}, "--start 0.2"),
        ({"fps": 2}, {"fps": 3}, "--fps 2"),
        ({"fps": 2}, {"stride": 5}, "stride was 1"),
    ],
)
def test_a_range_that_leaves_saved_lines_out_is_refused(run, first, then, words):
    run(limit=2, **first)
    before = Path("r.jsonl").read_bytes()
    with pytest.raises(InputError, match=words):
        run(**then)
    assert Path("r.jsonl").read_bytes() == before


def test_a_file_with_nothing_in_the_range_is_named_once_and_is_no_failure(run, cli):
    command = ("detect", TINY, "data", "--labels", "circle", "--out", "r.jsonl", "--max-new-tokens", 8)
    status, _, errors = cli(*command, "--start", "0:01", "--pages", "5-")
    assert status == 0 and "2 files with nothing in the range" in errors
    assert "warning: data/thin.pdf has 2 pages, and none in --pages 5-" in errors
    Path("data/short.mp4").rename("data/brief.mp4")
    status, _, errors = cli(*command, "--start", "1", "--pages", "5-")
    assert status == 0 and "5 files already done" in errors and len(read_records(Path("r.jsonl"))) == 6
    rows, notes = exported()
    assert {row["image"] for row in rows} == {"data/a.png", "data/long.mp4", "data/thick.pdf"}
    assert notes[:3] == [
        "r.jsonl covers only a part of its files: --start 1",
        "r.jsonl covers only a part of its files: --pages 5-",
        "files with nothing in the range of r.jsonl: 2 (the first: data/brief.mp4)",
    ]


def test_a_run_without_a_range_is_stored_and_hashed_as_before(run):
    run(limit=1)
    [record] = read_records(Path("r.jsonl"))
    assert json.dumps(record["run"]["paging"]) == '{"dpi": 150, "stride": 1}'
    assert short_hash(RunIdentity(**record["run"] | {"paging": Paging()}).model_dump()) == short_hash(record["run"])


def test_exports_find_the_frames_of_a_trial_and_tracking_says_what_it_covers(run):
    run(inputs="data/long.mp4", start=0.4, end=0.9, fps=5)
    counts = []
    export_results("r.jsonl", "out.mp4", track=True, on_count=counts.append, on_account=lambda _: None)
    assert counts == ["distinct objects in data/long.mp4 (only --start 0.4 --end 0.9 --fps 5): 1 × 'cat'"]
    with av.open("out.mp4") as video:
        assert [grey_index(each.to_image()) for each in video.decode()] == [4, 6, 8]


def test_a_frame_at_another_time_is_not_taken_for_the_result_s(run):
    run(inputs="data/long.mp4", start=1.1)
    [record] = read_records(Path("r.jsonl"))
    Path("r.jsonl").write_text(json.dumps(record | {"frame": 10, "run": record["run"] | {"paging": {}}}) + "\n")
    with pytest.raises(ImageError, match="there is no"):
        next(read_results("r.jsonl")).result.draw()


def test_text_says_which_pages_were_read_and_misses_only_those(run):
    run(labels=None, task="detect_text", inputs="data/thick.pdf", pages="2-3,5")
    export_results("r.jsonl", "a.txt", on_account=lambda _: None)
    text = Path("a.txt").read_text()
    assert "==> data/thick.pdf <==\n[only a part was read: --pages 2-3,5]" in text and "[not in" not in text
    Path("r.jsonl").write_text("".join(Path("r.jsonl").read_text().splitlines(keepends=True)[::2]))
    export_results("r.jsonl", "a.txt", partial=True, on_account=lambda _: None)
    assert "thick.pdf, page 3 <==\n[not in the results]" in Path("a.txt").read_text()


def test_tune_samples_only_the_range():
    write_pages(Path("a.pdf"), [Image.new("RGB", (side, side)) for side in (50, 100, 150)])
    assert sample_sizes(["a.pdf"], Paging(pages="2")) == [(100, 100)]


@pytest.mark.parametrize(("out", "labels"), [("r.jsonl", "cat"), ("parts/", "cat"), ("r.jsonl", "cat,dog")])
def test_widening_past_damage_never_doubles_or_skips_a_frame(run, out, labels):
    def times(out):
        return sorted((each.origin.seconds, each.origin.frame) for each in read_results(out) if each.result is not None)

    video = write_video_that_loses_frames(Path("v.mp4"), greys(1) * 56)
    run(out, inputs=video, start=5, end=5.3)
    assert run(out, inputs=video, start=4.8, end=5.4).results == 3
    run(out, labels, video, end=5.4)
    assert len(dict(times(out))) == len(times(out))
    assert "at 4.8 s, as an earlier --start passed over damage" in "".join(exported(out)[0][-1].values())
    run("fresh.jsonl", labels, video, end=5.4)
    assert run(out, labels, video, end=5.4).results == 52 and times(out) == times("fresh.jsonl")
    assert run(out, labels, video, end=5.4).results == 0


def test_a_saved_frame_of_another_time_is_not_taken_as_done(run):
    video = write_video_that_loses_frames(Path("v.mp4"), greys(1) * 56)
    run(inputs=video, start=5, end=5.1, stride=10)
    run(inputs=video, stride=10)
    assert "does not match its saved lines at 5.2 s" in read_records(Path("r.jsonl"))[-1]["error"]


def test_a_wider_range_with_nothing_new_says_so(run, cli, monkeypatch):
    monkeypatch.setattr(NeuronDetector, "open", lambda *_, **__: grey_reader())
    command = ("detect", demo.CHECKPOINT, "data/thin.pdf", "--labels", "cat", "--out", "r.jsonl")
    cli(*command, "--pages", "1-2")
    assert "The wider range adds no page or frame." in cli(*command)[2]


@pytest.mark.parametrize("value", [True, 1700000000, "2025-01-01T10:00:00"])
def test_common_names_are_left_to_the_users_keys(run, value):
    own = dict.fromkeys(("timestamp", "track_id", "stream", "guessed", "point_guessed", "point_track_id"), value)
    run(inputs="data/a.png")
    Path("r.jsonl").write_text(json.dumps(read_records(Path("r.jsonl"))[0] | own) + "\n")
    assert export_results("r.jsonl", "set.json") == 1
    run(labels="cat,dog", inputs="data/a.png")
    [record] = read_records(Path("r.jsonl"))
    assert record["classes"] == ["cat", "dog"] and own.items() <= record.items()
