import errno
import json
import os
import shutil
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest

from la_neuron import (
    DeviceError,
    InputError,
    LaNeuronError,
    LaNeuronWarning,
    NeuronDetector,
    StorageError,
    detect_dataset,
    export_results,
    read_results,
)
from la_neuron.datasets.runs.runner import DetectorRunner, LazyRunner
from la_neuron.engine.backends.registry import plan_variant
from scripts.measure_resuming import write_finished_run
from tests.support.folders import (
    MIXED_LINES,
    grey_reader,
    no_file_past,
    read_records,
    summarised,
    write_grey,
    write_mixed_folder,
)
from tests.support.killed_runs import STAGES
from tests.support.mutations import mutations
from tests.support.recorded import FIXTURES, SAMPLE, TINY


@pytest.fixture
def data(tmp_path):
    return write_mixed_folder(tmp_path / "data")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "results.jsonl"


def keep_lines(out, indices):
    lines = out.read_bytes().splitlines(keepends=True)
    out.write_bytes(b"".join(lines[index] for index in indices))


@pytest.fixture(scope="module")
def killed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("killed")
    command = [sys.executable, "-m", "tests.support.killed_runs", folder]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True, timeout=300)
    return folder


@pytest.mark.parametrize("stage", STAGES)
def test_after_a_kill_nothing_is_lost_or_done_twice(reader, killed, stage):
    folder = killed / stage
    out = folder / "results.jsonl"
    whole_lines = out.read_bytes().count(b"\n") if out.exists() else 0
    asked = reader.stats.requests
    detect_dataset(reader, folder / "data", "cat", out=out, draw=folder / "drawn")
    assert summarised(read_records(out), folder / "data") == MIXED_LINES
    assert reader.stats.requests - asked == len(MIXED_LINES) - whole_lines
    assert len(list(folder.rglob("*.boxes.jpg"))) == len(MIXED_LINES)
    assert not list(folder.rglob(".*"))


@pytest.mark.parametrize("tail", [b"", b'{"form', b"\0" * 50])
def test_it_resumes_at_another_path_with_new_dates(reader, data, out, tmp_path, tail):
    detect_dataset(reader, data, "cat", out=out)
    keep_lines(out, [0, 2, 3, 6])
    out.write_bytes(out.read_bytes() + tail)
    moved = shutil.copytree(data, tmp_path / "elsewhere" / "set", copy_function=shutil.copyfile)
    shutil.rmtree(data)
    summary = detect_dataset(reader, moved, "cat", out=out)
    assert (summary.already_done, summary.results) == (2, 5)
    assert sorted(summarised(read_records(out), moved)) == MIXED_LINES


def test_a_finished_run_loads_no_model_and_writes_nothing(reader, data, out):
    detect_dataset(reader, data, "cat", out=out)
    before = out.stat()
    runner = DetectorRunner(reader)
    runner.start = lambda: pytest.fail("it was loaded")
    assert detect_dataset(runner, data, "cat", out=out, speculate=False, temperature=0.7).already_done == 5
    assert (out.stat().st_ino, out.stat().st_mtime_ns) == (before.st_ino, before.st_mtime_ns)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_result_file_that_windows_saved_again_resumes(reader, data, out, encoding):
    detect_dataset(reader, data, "cat", out=out)
    keep_lines(out, [0, 1])
    out.write_bytes(out.read_text().replace("\n", "\r\n").encode(encoding))
    assert detect_dataset(reader, data, "cat", out=out).already_done == 2
    assert summarised([line.to_dict() for line in read_results(out)], data) == MIXED_LINES


def test_another_file_of_the_same_name_is_not_skipped(reader, out, tmp_path):
    first, second = (write_grey(tmp_path / folder / "1.bmp", level) for level, folder in enumerate("ab", 1))
    for path in (first, second):
        detect_dataset(reader, path, "cat", out=out)
    dated = first.stat()
    os.utime(write_grey(first, 5), ns=(dated.st_atime_ns, dated.st_mtime_ns))  # the same size and date, too
    with pytest.warns(LaNeuronWarning, match="have changed"):
        detect_dataset(reader, first, "cat", out=out)
    assert summarised(read_records(out), tmp_path) == [("b/1.bmp", None, 2), ("a/1.bmp", None, 5)]


def test_identical_files_each_keep_a_line(reader, out, tmp_path):
    for name in ("a/1.png", "b/1.png", "c/1.png"):
        write_grey(tmp_path / "old" / name, 1)
    detect_dataset(reader, tmp_path / "old", "cat", out=out)
    keep_lines(out, [1])
    new = (tmp_path / "old").rename(tmp_path / "new")
    detect_dataset(reader, new, "cat", out=out)
    assert [name for name, *_ in summarised(read_records(out), new)] == ["b/1.png", "a/1.png", "c/1.png"]


def test_a_failed_file_is_tried_again_and_has_one_line(reader, out, tmp_path):
    (path := tmp_path / "1.png").write_text("junk")
    for _ in range(2):
        assert detect_dataset(reader, path, "cat", out=out).errors == len(read_records(out)) == 1
    detect_dataset(reader, write_grey(path, 4), "cat", out=out)
    assert summarised(read_records(out), tmp_path) == [("1.png", None, 4)]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"query": "dog,cat"}, "labels in another order"),
        ({"query": "cat = kitten,dog"}, "other labels"),
        ({"task": "point"}, "another task"),
        ({"seed": 1}, "seed was the default"),
        ({"stride": 2}, "stride was 1"),
        ({"detector": LazyRunner(str(FIXTURES / "stored/artifact-2-cpu"), {})}, "other weights"),
        ({"query": {4: "cat", 7: "dog"}}, "other ids for the classes"),
    ],
)
def test_a_changed_run_is_refused(reader, out, tmp_path, change, message):
    run = {"detector": reader, "inputs": write_grey(tmp_path / "1.png", 1), "query": "cat,dog", "out": out}
    detect_dataset(**run)
    before = out.read_bytes()
    with pytest.raises(InputError, match=message):
        detect_dataset(**run | change)
    assert out.read_bytes() == before


@pytest.mark.parametrize(
    ("model", "flags", "message"),
    [
        (TINY, ["--dtype", "bfloat16"], "dtype was float32 and is now bfloat16"),
        (TINY, ["--quantize", "int8"], "quantize was None and is now int8"),
        (TINY, ["--max-patches", 256], "max_patches was 1024 and is now 256"),
        (FIXTURES / "stored/artifact-2-cpu", [], r"layers was (2, 3) and is now (1, 1)"),
    ],
)
def test_another_variant_of_the_model_is_refused(eager, cli, out, model, flags, message):
    detect_dataset(eager, SAMPLE, "circle", out=out)
    assert "1 file already done" in cli("detect", TINY, SAMPLE, "--labels", "circle", "--out", out, "--slots", 1)[2]
    status, _, errors = cli("detect", model, SAMPLE, "--labels", "circle", "--out", out, *flags)
    assert status == 1 and message in errors


def test_a_loaded_model_is_the_variant_that_was_planned(out):
    options = {"dtype": "bf16", "max_patches": 66}
    detect_dataset(NeuronDetector.open(TINY, **options), SAMPLE, "circle", out=out, max_new_tokens=1)
    assert next(read_results(out)).origin.model_variant == plan_variant(TINY, options)[0]


def test_a_file_of_the_release_resumes_and_exports_under_the_ids_of_the_labels(eager, out, tmp_path):
    line = (FIXTURES / "stored/results-1.jsonl").read_text().splitlines(keepends=True)[0]
    out.write_text(line)
    summary = detect_dataset(eager, SAMPLE, {3: "circle", 9: "triangle"}, out=out, temperature=0, stride=6)
    assert summary.results == 1 and out.read_text().startswith(line)
    export_results(out, tmp_path / "coco.json", keep_missing=True)
    boxes = json.loads((tmp_path / "coco.json").read_text())["annotations"]
    assert [box["category_id"] for box in boxes if box["image_id"] == 1] == [3, 9]


def test_a_renamed_folder_with_a_changed_image_has_a_line_for_each(reader, out, tmp_path):
    for level, name in enumerate(("1.png", "2.png", "sub/3.png"), 1):
        write_grey(tmp_path / "a" / name, level)
    detect_dataset(reader, tmp_path / "a", "cat", out=out)
    write_grey((tmp_path / "a").rename(tmp_path / "b") / "sub/3.png", 7)
    assert detect_dataset(reader, tmp_path / "b", "cat", out=out).results == 1
    assert summarised(read_records(out), tmp_path / "b") == [
        ("1.png", None, 1),
        ("2.png", None, 2),
        ("sub/3.png", None, 7),
    ]


def test_a_renamed_file_has_no_double_and_a_deleted_one_is_skipped(reader, out, tmp_path):
    first, second, _ = (write_grey(tmp_path / f"a/{level}.png", level) for level in (1, 2, 3))
    detect_dataset(reader, first.parent, "cat", out=out)
    first.rename(first.with_name("one.png"))
    second.unlink()
    assert detect_dataset(reader, first.parent, "cat", out=out).results == 0
    assert [name for name, *_ in summarised(read_records(out), first.parent)] == ["one.png", "2.png", "3.png"]
    for name, kind in (("yolo", "yolo"), ("coco.json", None), ("drawn", "images"), ("video.mp4", None)):
        with pytest.warns(LaNeuronWarning, match="missing or have changed: 1 .*2.png"):
            assert export_results(out, tmp_path / name, kind) == 2


def test_another_folders_lines_stay_as_they_are(reader, out, tmp_path):
    write_grey(tmp_path / "a/1.png", 1)
    (tmp_path / "a/9.png").write_text("junk")
    detect_dataset(reader, tmp_path / "a", "cat", out=out)
    before = out.read_bytes()
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    detect_dataset(reader, tmp_path / "b", "cat", out=out)
    assert out.read_bytes().startswith(before) and len(read_records(out)) == 4


def test_a_link_to_the_folder_is_the_same_folder(reader, data, out, tmp_path):
    detect_dataset(reader, data, "cat", out=out)
    before = out.read_bytes()
    (tmp_path / "link").symlink_to(data)
    assert detect_dataset(reader, tmp_path / "link", "cat", out=out).already_done == 5
    assert out.read_bytes() == before


def test_of_a_line_that_is_there_twice_the_later_counts(reader, data, out):
    detect_dataset(reader, data, "cat", out=out)
    later = out.read_text().replace('"path"', '"reviewed": true, "path"')
    out.write_text(out.read_text() + later)
    assert export_results(out, out.with_name("coco.json")) == len(MIXED_LINES)
    detect_dataset(reader, data, "cat", out=out)
    assert out.read_text() == later


def test_a_finished_run_can_be_drawn_without_the_model(reader, data, out, tmp_path):
    def drawn():
        assert detect_dataset(reader, data, "cat", out=out, draw=tmp_path / "drawn").results == 0
        return {path.name: path.stat().st_ino for path in (tmp_path / "drawn").glob("**/*.jpg")}

    detect_dataset(reader, data, "cat", out=out)
    first = drawn()
    assert len(list((tmp_path / "drawn").glob("**/*.jpg"))) == len(MIXED_LINES) and drawn() == first
    write_grey(data / "a/2.png", 9)
    detect_dataset(reader, data, "cat", out=out)
    assert [name for name, inode in drawn().items() if inode != first[name]] == ["2.png.boxes.jpg"]
    corners = [line.result.draw().getpixel((300, 230))[0] / 20 for line in read_results(out)]
    assert list(map(round, corners)) == [level for *_, level in summarised(read_records(out), data)]


def test_two_runs_cannot_share_a_file(reader, data, out):
    with pytest.raises(InputError, match="another run is writing"):
        detect_dataset(reader, data, "cat", out=out, on_line=lambda _: detect_dataset(reader, data, "cat", out=out))


def test_a_dead_device_stops_the_run_and_marks_nothing(reader, data, out):
    def die_once_a_line_is_written(*_):
        if out.stat().st_size:
            raise RuntimeError("the chip is gone")

    with grey_reader(die_once_a_line_is_written) as dying, pytest.raises(DeviceError, match="the chip is gone"):
        detect_dataset(dying, data, "cat", out=out)
    written = summarised(read_records(out), data)
    assert 0 < len(written) < len(MIXED_LINES)
    assert detect_dataset(reader, data, "cat", out=out).results == len(MIXED_LINES) - len(written)


@pytest.mark.parametrize("stage", ["a line", "a drawing", "the rewrite"])
def test_a_full_disk_stops_the_run_and_loses_nothing(reader, data, out, tmp_path, stage):
    if stage == "the rewrite":
        detect_dataset(reader, data, "cat", out=out)
        data = data.rename(tmp_path / "moved")
    draw = tmp_path / "drawn" if stage == "a drawing" else None
    size, name = (500, "boxes.jpg") if draw else (3000, "results.jsonl")
    with pytest.raises(StorageError, match=f"cannot write .*{name}.* run the same command again"), no_file_past(size):
        detect_dataset(reader, data, "cat", out=out, draw=draw)
    kept = len(read_records(out)) if out.exists() else 0
    assert kept in {"a line": (1, 2), "a drawing": (0,), "the rewrite": (9,)}[stage]
    assert detect_dataset(reader, data, "cat", out=out).results == len(MIXED_LINES) - kept
    assert summarised(read_records(out), data) == MIXED_LINES


def test_a_disk_that_cannot_be_read_is_not_a_bad_file(reader, data, out, monkeypatch):
    real_open = Path.open

    def failing(path, *arguments, **options):
        if path.suffix == ".pdf":
            raise OSError(errno.EIO, "Input/output error")
        return real_open(path, *arguments, **options)

    monkeypatch.setattr(Path, "open", failing)
    with pytest.raises(StorageError, match="Input/output error"):
        detect_dataset(reader, data, "cat", out=out)
    assert not any("error" in record for record in read_records(out))


def test_a_damaged_file_is_resumed_or_refused_untouched(reader, out, tmp_path):
    inputs = [write_grey(tmp_path / "1.png", 1), tmp_path / "junk.png"]
    inputs[1].write_text("junk")
    detect_dataset(reader, inputs, "cat", out=out)
    refused = 0
    for damaged in mutations(out.read_bytes(), 150):
        out.write_bytes(damaged)
        try:
            detect_dataset(reader, inputs, "cat", out=out)
        except LaNeuronError:
            refused += 1
            assert out.read_bytes() == damaged
        else:
            assert any(line.origin.path == str(inputs[0]) for line in read_results(out))
    assert 0 < refused < 150


@pytest.mark.parametrize("moves", [False, True])
def test_the_index_takes_steps_in_proportion_to_the_finished_files(reader, tmp_path, monkeypatch, moves):
    """SQLite counts its own steps, so no clock is needed."""
    connect, steps = sqlite3.connect, []

    def counting(name):
        (database := connect(name)).set_progress_handler(lambda: steps.append(1), 100)
        return database

    monkeypatch.setattr(sqlite3, "connect", counting)
    counts = []
    for files in (50, 500):
        folder, out = write_finished_run(reader, tmp_path / str(files), files)
        folder = folder.rename(folder.with_name("moved")) if moves else folder
        steps.clear()
        assert detect_dataset(reader, folder, ["circle"], out=out).already_done == files
        assert export_results(out, out.with_suffix(".csv")) == files
        counts.append(len(steps))
    assert counts[1] < 11 * counts[0]
