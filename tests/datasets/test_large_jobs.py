"""Trials, shards and folders of parts, on this machine and in S3."""

import json
import shutil
import signal
import subprocess
import sys
from itertools import count

import pytest

from la_neuron import InputError, SettingsError, StorageError, detect_dataset, export_results, read_results
from la_neuron.datasets.runs import run
from la_neuron.datasets.saved import result_folder
from la_neuron.datasets.sources.listing import Listed
from la_neuron.datasets.sources.shards import name_hash
from tests.support.folders import MIXED_LINES, read_records, summarised, write_grey, write_mixed_folder
from tests.support.recorded import FIXTURES, ROOT, TINY
from tests.support.s3 import before_requests, count_calls

DATA, FILES = "s3://jobs/set", 40
KILLED_SHARD = """
import os, signal, sys
from la_neuron import detect_dataset
from tests.support.folders import grey_reader
lines = []
def die_at_the_fourth(line):
    lines.append(line)
    if len(lines) == 4:
        os.kill(os.getpid(), signal.SIGKILL)
detect_dataset(grey_reader(), sys.argv[1], "cat", out=sys.argv[2], shard="2/4", on_line=die_at_the_fourth)
"""


@pytest.fixture(scope="module")
def bucket(s3_server, tmp_path_factory):
    bucket = s3_server.create_bucket(Bucket="jobs")
    folder = write_mixed_folder(tmp_path_factory.mktemp("set"))
    for number in range(FILES - 6):
        write_grey(folder / f"many/{number:02}.png", number % 9)
    (folder / "broken.png").write_bytes(b"junk")
    for path in folder.rglob("*.*"):
        bucket.put_object(Key=f"set/{path.relative_to(folder)}", Body=path.read_bytes())
    return bucket


@pytest.fixture
def data(tmp_path):
    return write_mixed_folder(tmp_path / "data")


def records(results):
    """In a fixed order, and without their timings."""
    lines = (line.to_dict() | {"stats": None, "run_plan": None, "saved_in": None} for line in read_results(results))
    return sorted(lines, key=lambda each: (each["path"], each.get("page", each.get("frame", 0))))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_four_shards_with_one_killed_give_the_lines_of_one_run(bucket, reader, tmp_path, monkeypatch):
    out = "s3://jobs/out/"
    detect_dataset(reader, DATA, "cat", out=tmp_path / "one.jsonl")
    killed = subprocess.run([sys.executable, "-c", KILLED_SHARD, DATA, out], cwd=ROOT)
    assert killed.returncode == -signal.SIGKILL
    before = {each.key: each.e_tag for each in bucket.objects.filter(Prefix="out/")}
    summaries = [detect_dataset(reader, DATA, "cat", out=out, shard=(number, 4)) for number in range(4)]
    assert sum(each.files for each in summaries) == FILES and min(each.files for each in summaries) > 4
    assert 0 < summaries[2].already_done < summaries[2].files
    assert records(out) == records(out.rstrip("/")) == records(tmp_path / "one.jsonl")
    assert before.items() < {each.key: each.e_tag for each in bucket.objects.filter(Prefix="out/")}.items()

    downloads = count_calls(monkeypatch, "GetObject")
    detect_dataset(reader, DATA, "cat", out=out, shard="2/4")
    assert all("shard-2-of-4" in each["Key"] or "broken" in each["Key"] for each in downloads) and downloads


def test_uploads_grow_no_faster_than_the_job(bucket, reader, monkeypatch):
    monkeypatch.setattr(result_folder, "PART_SECONDS", 0)  # as often as it can
    uploads, sent = count_calls(monkeypatch, "PutObject"), []
    for files in (3, 30):
        detect_dataset(reader, f"{DATA}/many", "cat", out=f"s3://jobs/grow-{files}/", limit=files)
        sent.append(sum(len(each["Body"]) for each in uploads))
        assert len({each["Key"] for each in uploads}) == len(uploads) == files
        uploads.clear()
    assert sent[1] <= 11 * sent[0]


def test_a_kill_loses_a_minute_at_most_however_old_the_run(reader, tmp_path, monkeypatch):
    for number in range(40):
        write_grey(tmp_path / f"data/{number}.png", 1)
    done, unsaved = [], []

    class Clock:
        monotonic = staticmethod(lambda: 20.0 * len(done))

    def note(line):
        done.append(line)
        unsaved.append(len(done) - sum(len(read_records(path)) for path in tmp_path.glob("out/*.jsonl")))

    monkeypatch.setattr(result_folder, "time", Clock)
    detect_dataset(reader, tmp_path / "data", "cat", out=f"{tmp_path}/out/", on_line=note)
    assert max(unsaved[:20]) == max(unsaved[20:]) == 2


def test_a_job_goes_on_with_another_number_of_shards_on_another_mount(reader, data, tmp_path):
    out = tmp_path / "out"
    first = [detect_dataset(reader, data, "cat", out=out, shard=(number, 2), limit=2) for number in range(2)]
    moved = shutil.move(data, tmp_path / "mount")
    assert detect_dataset(reader, moved, "cat", out=out, shard="0/2", limit=2).already_done == first[0].files > 0
    rest = [detect_dataset(reader, moved, "cat", out=out, shard=(number, 3)) for number in range(3)]
    assert sum(each.already_done for each in rest) == sum(each.files for each in first) > 2
    assert summarised(records(tmp_path / "out"), moved) == MIXED_LINES


def test_shards_share_no_file_of_overlapping_inputs_and_draw_as_one_run(reader, data, tmp_path):
    inputs = [data / "a", data, data / "b/1.png"]
    detect_dataset(reader, inputs, "cat", out=None, draw=tmp_path / "one")
    for number in range(7):
        detect_dataset(reader, inputs, "cat", out=tmp_path / "out", shard=(number, 7), draw=tmp_path / "many")
    assert summarised(records(tmp_path / "out"), data) == MIXED_LINES
    one, many = (
        {path.relative_to(tmp_path / name) for path in (tmp_path / name).rglob("*")} for name in ("one", "many")
    )
    assert one == many


def test_resuming_a_folder_changes_none_of_its_files(reader, data, tmp_path):
    out = tmp_path / "out"
    (data / "bad.png").write_bytes(b"junk")
    detect_dataset(reader, data, "cat", out=f"{out}/")
    before = contents(out)
    write_grey(data / "bad.png", 7)
    write_grey(data / "a/1.png", 5)
    (data / "a/2.png").rename(data / "a/two.png")
    assert detect_dataset(reader, data, "cat", out=out, draw=tmp_path / "drawn").results == 2
    assert before.items() < contents(out).items()
    stills = [("a/1.png", None, 5), ("a/two.png", None, 2), ("b/1.png", None, 3), ("bad.png", None, 7)]
    assert summarised(records(out), data) == stills + MIXED_LINES[3:]
    assert (tmp_path / "drawn/a/two.png.boxes.jpg").exists()
    before = contents(out)
    assert detect_dataset(reader, data, "cat", out=out).results == 0 and contents(out) == before


def test_a_result_file_moved_into_a_folder_is_resumed_there(reader, data, tmp_path):
    detect_dataset(reader, data, "cat", out=tmp_path / "out/old.jsonl", limit=2)
    (tmp_path / "out/truth.jsonl").write_text('{"image_path": "not a result"}\n')
    assert detect_dataset(reader, data, "cat", out=tmp_path / "out").already_done == 2
    assert summarised(records(tmp_path / "out"), data) == MIXED_LINES


def test_a_line_that_a_part_holds_twice_is_not_lost(reader, data, tmp_path):
    detect_dataset(reader, data, "cat", out=(old := tmp_path / "out/old.jsonl"))
    old.write_bytes(old.read_bytes() * 2)
    for _ in range(2):
        assert detect_dataset(reader, data, "cat", out=tmp_path / "out").results == 0
        assert export_results(tmp_path / "out", tmp_path / "boxes.csv") == len(MIXED_LINES)


@pytest.mark.parametrize("has_trial", [False, True])
def test_shards_on_their_own_mounts_do_not_take_the_lines_of_each_others_twins(reader, tmp_path, has_trial):
    names, out = [f"{folder}/same/1.png" for folder in "abcdefgh"], tmp_path / "out"
    for name in names:
        write_grey(tmp_path / "mount" / name, 1)
    data = tmp_path / "mount"
    if has_trial:
        detect_dataset(reader, data, "cat", out=f"{out}/", limit=2)
    for number in range(3):
        data = data.rename(tmp_path / f"mount-{number}")
        detect_dataset(reader, data, "cat", out=out, shard=(number, 3))
    assert sorted(each["path"][-len(names[0]) :] for each in records(out)) == names


def test_a_file_renamed_into_another_shard_gets_one_line_there(reader, tmp_path):
    names = {name_hash(Listed(name, name), "") % 2 == 0: name for name in (f"{each}.png" for each in "abcdefgh")}
    data, out = tmp_path / "data", tmp_path / "out"
    write_grey(data / names[True], 1)
    detect_dataset(reader, data, "cat", out=out, shard="0/2")
    (data / names[True]).rename(data / names[False])
    for level in (2, 3, 4):
        for number in range(8):
            write_grey(data / f"{level}-{number}.png", level)
        detect_dataset(reader, data, "cat", out=out, shard="1/2")
    assert [each["path"] for each in records(out)].count(str(data / names[False])) == 1


def test_a_folder_cannot_have_the_name_of_a_result_file(bucket, reader, data, tmp_path):
    for out in (tmp_path / "trial", "s3://jobs/trial"):
        detect_dataset(reader, data, "cat", out=out, limit=1)
        with pytest.raises(InputError, match="trial is a file, so it cannot be a folder too"):
            detect_dataset(reader, data, "cat", out=f"{out}/")


def test_a_bucket_is_a_folder(s3_server, reader, data):
    s3_server.create_bucket(Bucket="whole")
    detect_dataset(reader, data, "cat", out="s3://whole")
    assert summarised(records("s3://whole"), data) == MIXED_LINES


def test_eval_reads_the_folder_in_s3_that_it_wrote(bucket, reader, data, tmp_path, cli):
    detect_dataset(reader, data / "a/1.png", "cat", out=tmp_path / "r.jsonl")
    export_results(tmp_path / "r.jsonl", tmp_path / "yolo", "yolo")
    assert cli("eval", TINY, "--truth", tmp_path / "yolo", "--out", "s3://jobs/scored/")[0] == 0
    assert cli("eval", "s3://jobs/scored/")[1].startswith("1 image")


def test_a_shard_of_another_run_or_a_second_copy_of_one_is_refused(reader, data, tmp_path):
    def start_again(_):
        with pytest.raises(InputError, match="another run is writing"):
            detect_dataset(reader, data, "cat", out=tmp_path / "out", shard="0/2")

    assert detect_dataset(reader, data, "cat", out=tmp_path / "out", shard="0/2", on_line=start_again).results
    with pytest.raises(InputError, match="other labels"):
        detect_dataset(reader, data, "dog", out=tmp_path / "out", shard="1/2")


def test_shards_cannot_erase_each_others_lines_in_one_s3_file(bucket, reader):
    out, calls = "s3://jobs/shared.jsonl", count()

    def run_the_other(_):
        if next(calls) == 0:
            detect_dataset(reader, f"{DATA}/many", "cat", out=out, shard="1/2", limit=2)

    with pytest.raises(StorageError, match="another run is writing"):
        detect_dataset(reader, f"{DATA}/many", "cat", out=out, shard="0/2", limit=2, on_line=run_the_other)
    assert len(records(out)) == 3


def test_a_trial_does_the_first_files_and_the_whole_run_keeps_them(reader, data, tmp_path):
    out = tmp_path / "r.jsonl"
    for _ in range(2):
        assert detect_dataset(reader, data, "cat", out=out, limit=4).files == 4
        assert summarised(read_records(out), data) == MIXED_LINES[:7]
    assert detect_dataset(reader, data, "cat", out=out).already_done == 4


def test_a_trial_lists_no_more_of_a_bucket_than_it_needs(bucket, reader, monkeypatch):
    listed, list_files = [], run.list_files
    monkeypatch.setattr(run, "list_files", lambda at: (listed.append(each) or each for each in list_files(at)))
    assert detect_dataset(reader, DATA, "cat", out=None, limit=2).results == len(listed) == 2


def test_a_manifests_finished_objects_are_not_downloaded_again(bucket, reader, tmp_path, monkeypatch):
    (manifest := tmp_path / "list.txt").write_text(f"{DATA}/a/1.png\n{DATA}/doc.pdf\n")
    detect_dataset(reader, manifest, "cat", out=tmp_path / "r.jsonl")
    downloads = count_calls(monkeypatch, "GetObject")
    assert detect_dataset(reader, manifest, "cat", out=tmp_path / "r.jsonl").already_done == 2 and not downloads


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ({"shard": "4/4"}, "count from 0, so the last of 4 is 3/4"),
        ({"shard": "1"}, "written I/N"),
        ({"shard": "/4"}, "written I/N"),
        ({"shard": (0, 0)}, "written I/N"),
        ({"shard": (-1, 2)}, "written I/N"),
        ({"limit": 0}, "at least 1"),
    ],
)
def test_bad_shards_and_limits(reader, data, option, message):
    with pytest.raises(SettingsError, match=message):
        detect_dataset(reader, data, "cat", out=None, **option)


def test_export_and_eval_take_a_folder_or_several_files(reader, data, tmp_path, cli, monkeypatch):
    monkeypatch.chdir(data)  # a glob's spelling decides the shards
    files = [tmp_path / f"{number}.jsonl" for number in range(2)]
    for number, file in enumerate(files):
        detect_dataset(reader, "*/*.png", "cat", out=file, shard=(number, 2))
        detect_dataset(reader, "*/*.png", "cat", out=tmp_path / "out", shard=(number, 2))
    (empty := tmp_path / "empty.jsonl").touch()
    assert export_results(files, tmp_path / "truth.json") == 3
    for results in (files, [empty, *files], [*files, empty], [tmp_path / "out"]):
        assert "3 images" in cli("export", *results, "--out", tmp_path / "boxes.csv")[1]
        assert cli("eval", *results)[1].startswith("3 images")
        for truth in (["--truth", tmp_path / "truth.json"], [tmp_path / "truth.json"]):
            total = json.loads(cli("eval", *results, *truth, "--json")[1].splitlines()[-1])
            assert (total["images"], total["f1"]) == (3, 1)
    assert "holds no results" in cli("export", data, "--out", tmp_path / "boxes.csv")[2]


def test_a_shard_with_no_files_succeeds(data, tmp_path, cli):
    status, _, said = cli("detect", TINY, data, "--labels", "cat", "--shard", "0/100000", "--out", tmp_path / "out")
    assert status == 0 and "None of the files falls to this shard" in said
    cli("detect", TINY, data, "--labels", "cat", "--shard", "0/100000", "--out", tmp_path / "0.jsonl")
    assert (tmp_path / "0.jsonl").read_bytes() == b""  # so that a script can name every shard's file


def test_the_stored_folder_opens():
    names = [(line.origin.image, line.origin.error) for line in read_results(FIXTURES / "stored/result-folder-1")]
    assert names == [("data/renamed.png", None), ("data/was-broken.png", None)]


@pytest.mark.parametrize("out", ["s3://jobs/twice/", "s3://jobs/twice.jsonl"])
def test_of_two_runs_that_write_at_once_one_stops_and_no_line_is_lost_or_doubled(bucket, reader, out, monkeypatch):
    detect_dataset(reader, f"{DATA}/many", "cat", out=out, limit=1)
    rivals = [lambda: detect_dataset(reader, f"{DATA}/many", "cat", out=out, limit=5)]
    before_requests(monkeypatch, "PutObject", lambda _: rivals and rivals.pop()())
    with pytest.raises(StorageError, match="another run is writing"):
        detect_dataset(reader, f"{DATA}/many", "cat", out=out, limit=5)
    assert [each["path"] for each in records(out)] == [f"{DATA}/many/{number:02}.png" for number in range(5)]
