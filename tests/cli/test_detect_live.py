"""`la-neuron detect` on a stream, what becomes of its lines, and the ways in that must never open one."""

import csv
import json
from itertools import count

import pytest

from la_neuron import NeuronDetector, demo, read_results
from la_neuron.cli.commands import detect
from tests.serving.test_mcp import CAT, ask, refusal
from tests.support.camera import PASSWORD
from tests.support.folders import grey_reader, read_records, write_grey

pytestmark = pytest.mark.usefixtures("in_tmp_path")


@pytest.fixture
def watch(cli, camera, monkeypatch):
    monkeypatch.setattr(NeuronDetector, "open", lambda *_, **__: grey_reader())
    return lambda *flags: cli("detect", demo.CHECKPOINT, camera.url, *flags, "--labels", "cat")


def test_two_runs_into_one_file_are_both_exported(watch, cli, camera, tmp_path, monkeypatch):
    out = tmp_path / "r.jsonl"
    status, printed, errors = watch("--limit", 3, "--out", out, "--draw", "drawn")
    assert status == 0 and "3 found in 3 frames." in errors and printed.count("  #1\n") == 3
    drawings = [str(each) for each in (tmp_path / "drawn").rglob("*.jpg")]
    assert len(drawings) == 3
    with out.open("a") as file:
        file.write('{"format_version": 1, "ima')  # a power cut

    def interrupt(self, line, calls=count(1)):  # noqa: B008
        if next(calls) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(detect._Report, "show", interrupt)
    status, _, summary = watch("--out", out)
    assert status == 0 and "2 found in 2 frames." in summary
    records = read_records(out)
    assert [each["live_track_id"] for each in records] == [[1]] * 3 + [[2]] * 2
    assert {each["live_source"] for each in records} == {f"http://***@{camera.address}/live?***"}
    assert PASSWORD not in "".join([printed, errors, out.read_text(), *drawings])
    assert [each.result.timestamp for each in read_results(out)] == [each["live_arrival"] for each in records]

    for flags in ([], ["--track"]):
        status, printed, errors = cli("export", out, "--out", "r.csv", *flags)
        assert status == 0 and "warning" not in errors and printed.count("1 × 'cat'") == 2 * len(flags)
        rows = csv.DictReader((tmp_path / "r.csv").read_text().splitlines())
        assert [(row["image"], int(row["frame"]), [int(row["track_id"])]) for row in rows] == [
            (each["image"], each["frame"], each["live_track_id"]) for each in records
        ]
    for flags in (["v.mp4"], ["c.json"], *(["set", "--format", each] for each in ("yolo", "images", "label-studio"))):
        status, _, errors = cli("export", out, "--out", *flags)
        assert status == 1 and "its frames were not kept" in errors, flags

    assert cli("export", out, "--out", "r.parquet")[2].splitlines()[-1].endswith("5 images, 5 boxes")


def test_files_and_streams_do_not_share_an_output(watch, cli, tmp_path):
    assert watch("--limit", 1, "--out", "r.jsonl")[0] == 0
    before = (tmp_path / "r.jsonl").read_bytes()
    status, _, errors = cli("detect", demo.CHECKPOINT, demo.SAMPLE_PICTURE, "--labels", "cat", "--out", "r.jsonl")
    assert status == 1 and "holds the results of a stream" in errors and (tmp_path / "r.jsonl").read_bytes() == before
    cli("detect", demo.CHECKPOINT, write_grey(tmp_path / "1.png", 1), "--labels", "cat", "--out", "files.jsonl")
    assert "holds the results of files" in watch("--limit", 1, "--out", "files.jsonl")[2]


def test_lines_go_to_the_standard_output(watch):
    status, printed, _ = watch("--limit", 1, "--out", "-")
    assert status == 0 and json.loads(printed)["frame"] == 0


def test_a_wrong_password_shows_before_the_model_is_loaded(watch, camera, monkeypatch, tmp_path):
    camera.password = "another"
    monkeypatch.setattr(NeuronDetector, "open", None)
    status, _, errors = watch("--out", "r.jsonl")
    assert status == 1 and "access is denied" in errors and PASSWORD not in errors and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "flags",
    [
        *(["--stride", 2], ["--dpi", 72], ["--shard", "0/2"], ["--ray"], ["--workers", 2], ["--concurrency", 2]),
        *(["--retry-seconds", 2], ["--out", "parts/"], ["--limit", 0]),
    ],
)
def test_flags_for_files_are_refused_by_name(watch, camera, flags):
    status, _, errors = watch(*flags)
    assert status == 1 and flags[0].lstrip("-") in errors and PASSWORD not in errors and not camera.connections


def test_a_stream_is_the_only_input_and_a_folder_may_be_named_like_a_camera(watch, cli, tmp_path):
    write_grey(tmp_path / "987" / "1.png", 1)
    assert "must be the only input" in watch("987")[2]
    assert "1 found in 1 image" in cli("detect", demo.CHECKPOINT, "987", "--labels", "cat")[2]


@pytest.mark.parametrize("scheme", ["http", "rtsp"])
def test_no_server_or_manifest_opens_a_stream(server, camera, cli, tmp_path, scheme):
    url = camera.url.replace("http", scheme)
    assert server.http.post("/invocations", json={"image": url, "labels": ["cat"]}).status_code == 400
    for kind in ("image_url", "video_url"):
        message = {"role": "user", "content": [{"type": kind, kind: {"url": url}}, {"type": "text", "text": "cat"}]}
        assert server.http.post("/v1/chat/completions", json={"messages": [message]}).status_code == 400
    [outcome] = ask(CAT, tmp_path, ("find_objects", {"image": url, "labels": ["cat"]}))
    assert "opens no URL" in refusal(outcome)
    (tmp_path / "list.txt").write_text(url)
    status, _, errors = cli("detect", demo.CHECKPOINT, "list.txt", "--labels", "cat")
    assert status == 1 and "neither a local path" in errors and PASSWORD not in errors
    assert camera.connections == 0


def test_ctrl_c_before_the_first_result(watch, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(NeuronDetector, "open", interrupt)
    assert watch() == (0, "", "Stopped before the first result.\n")


def test_fps_and_end_cap_a_stream_and_are_no_part_of_a_file(watch, cli, tmp_path):
    assert watch("--fps", 2, "--end", 1.2, "--limit", 6, "--out", "r.jsonl")[0] == 0
    seconds = [each["seconds"] for each in read_records(tmp_path / "r.jsonl")]
    assert len(seconds) <= 3 and max(seconds) <= 1.2
    status, printed, errors = cli("export", "r.jsonl", "--track", "--out", "r.csv")
    assert status == 0 and "distinct objects" in printed and "--fps" not in printed + errors


def test_masks_need_the_frames(watch, cli, sam):
    watch("--limit", 1, "--out", "r.jsonl")
    status, _, errors = cli("export", "r.jsonl", "--tighten", "--out", "r.csv")
    assert status == 1 and "masks need the frames" in errors and "not kept" in errors and "a .csv" not in errors
