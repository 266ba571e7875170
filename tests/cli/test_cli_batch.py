"""`la-neuron batch` against the contract of the official batch_infer.py."""

import json
import random
import subprocess
import sys

import pytest
from PIL import Image

from la_neuron import LaNeuronError
from la_neuron.compat.requests import Row, read_rows
from tests.support.recorded import SAMPLE, TINY, read_lines

DETECT = "Locate all the instances that matches the following description: {}."


@pytest.fixture
def batch(cli, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    return lambda *arguments: cli("batch", "--model", TINY, *arguments)


def write_requests(path, *queries, image=SAMPLE):
    path.write_text("".join(json.dumps({"image": str(image), "query": query}) + "\n\n" for query in queries))
    return path


def test_a_line_for_each_request_in_order(batch, eager, tmp_path):
    requests, out = write_requests(tmp_path / "in.jsonl", "circle</c>square", "圆"), tmp_path / "out.jsonl"
    out.write_text('{"image": "a.png", "query": "a", "raw_response": "", "stats": null}\n{"image": "cut sh')
    flags = ["--batch-size", 2, "--temperature", 0, "--top-p", -1, "--max-new-tokens", 40, "--out", out]
    status, printed, _ = batch("--requests", requests, "--image", SAMPLE, "--query", "diamond", *flags)
    lines = read_lines(out)
    assert (status, printed) == (0, "")
    assert [list(line) for line in lines] == [["image", "query", "raw_response", "stats"]] * 3
    assert [line["query"] for line in lines] == ["circle</c>square", "圆", "diamond"]
    assert "圆" in out.read_text(encoding="utf-8")
    settings = {"temperature": 0, "top_p": None, "max_new_tokens": 40, "guards": False}
    results = [eager.predict(SAMPLE, DETECT.format(line["query"]), **settings) for line in lines]
    assert [line["raw_response"] for line in lines] == [result.answer for result in results]
    assert lines[0]["stats"] == lines[1]["stats"]
    assert lines[2]["stats"]["num_tokens"] == len(results[2].token_ids)


def test_flags_and_variables_that_mean_nothing_here_get_a_notice(cli, monkeypatch):
    monkeypatch.setenv("LA_FLASH_MODEL", str(TINY))
    monkeypatch.setenv("LA_FLASH_HYBRID_SCHEDULER", "adaptive")
    status, printed, errors = cli("batch", "--image", SAMPLE, "--query", "circle", "--attn", "magi", "--strict-attn")
    assert status == 0
    assert json.loads(printed)["raw_response"].startswith("<ref>circle</ref><box>")
    assert "ignoring attn='magi', scheduler='adaptive', strict_attn=True" in errors


def test_a_bad_image_costs_only_its_own_line(batch):
    status, printed, errors = batch("--image", "no\udcff.png", "--query", "a", "--image", SAMPLE, "--query", "circle")
    bad, good = map(json.loads, printed.splitlines())
    assert (status, bad["image"], bad["raw_response"]) == (1, "no\udcff.png", None)
    assert "cannot open" in bad["error"]
    assert "<box>" in good["raw_response"]
    assert "1 of 2 requests failed" in errors


def test_a_long_side_is_shrunk_to_1024(tmp_path):
    Image.new("RGB", (600, 2048)).save(tmp_path / "tall.png")
    assert Row(str(tmp_path / "tall.png"), "cat").request().picture.size == (300, 1024)


def test_mistakes_are_refused_before_anything_is_written(batch, tmp_path):
    requests = write_requests(tmp_path / "in.jsonl", "circle")
    before = requests.read_text()
    (tmp_path / "bad.jsonl").write_text(before + '{"image": "a.png", "prompt": "cat"}\n')
    for arguments, message in [
        ([], "no requests"),
        (["--image", SAMPLE], "each --image needs its --query"),
        (["--requests", tmp_path / "bad.jsonl"], "bad.jsonl has no text under 'query'"),
        (["--requests", tmp_path / "absent"], "No such file"),
        (["--requests", requests, "--batch-size", 0], "at least 1"),
        (["--requests", requests], "would overwrite the input"),
    ]:
        status, _, errors = batch(*arguments, "--out", requests)
        assert status == 1
        assert message in errors
    assert requests.read_text() == before


def test_only_a_batchs_own_output_is_overwritten(batch, eager, tmp_path):
    out = tmp_path / "out.jsonl"
    arguments = ["--image", "absent.png", "--query", "a", "--image", SAMPLE, "--query", "circle", "--out", out]
    result = eager.detect(SAMPLE, ["circle"]).to_json().encode()
    for content in (result, b'{"image": "a.png", "query": "a"}\n', b"\nnotes", b"[1]", SAMPLE.read_bytes()):
        out.write_bytes(content)
        status, _, errors = batch(*arguments)
        assert status == 1 and f"{out}, which is not a batch's output" in errors
        assert out.read_bytes() == content
    out.write_bytes(b"")
    for _ in range(2):
        assert "1 of 2 requests failed" in batch(*arguments)[2]
        assert [line["query"] for line in read_lines(out)] == ["a", "circle"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows(tmp_path, encoding):
    text = '{"image": "é.png", "query": ["a", "b\u2028c"]}\r\n \r\n{"query": "d", "image": "2.png", "id": 7}'
    (tmp_path / "in.jsonl").write_bytes(text.encode(encoding))
    assert read_rows(tmp_path / "in.jsonl") == [Row("é.png", ["a", "b\u2028c"]), Row("2.png", "d")]


def test_a_mangled_file_raises_only_our_errors(tmp_path):
    rng, path, refused = random.Random(0), tmp_path / "in.jsonl", 0
    for _ in range(300):
        data = bytearray(b'{"image": "a.png", "query": ["a", "b"]}\n')
        at = rng.randrange(len(data))
        data[at : at + rng.randrange(9)] = rng.choice([b"", b"\xff", b"[" * 5000, b"9" * 5000, b"null", b"\\u0000"])
        path.write_bytes(data)
        try:
            assert all(isinstance(row.request(), LaNeuronError) for row in read_rows(path))
        except LaNeuronError:
            refused += 1
    assert 0 < refused < 300


def test_help_and_the_parsers_load_no_torch():
    code = (
        "import sys, la_neuron, la_neuron.compat, la_neuron.cli.main as cli;"
        "cli.build_parser(['batch']).format_help(); la_neuron.parse_answer('<box><1><2></box>', (9, 9));"
        "print('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "False\n"
