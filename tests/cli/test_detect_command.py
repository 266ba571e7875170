import json

import pytest

from la_neuron import NeuronDetector, Result, demo
from tests.support.folders import read_records, write_grey
from tests.support.scripted import box, scripted

MODEL = demo.CHECKPOINT


@pytest.fixture
def image(tmp_path):
    return write_grey(tmp_path / "1.png", 1)


@pytest.fixture
def answering(monkeypatch):
    """Makes the command's model give this answer, and returns the prompts that it is asked."""

    def install(answer):
        prompts = []
        monkeypatch.setattr(
            NeuronDetector, "open", lambda *_, **__: scripted(lambda text, _: prompts.append(text) or answer)
        )
        return prompts

    return install


def test_it_prints_writes_and_draws(cli, eager, tmp_path):
    out = tmp_path / "r.jsonl"
    arguments = ["detect", MODEL, demo.SAMPLE_PICTURE, "--labels", "circle,square", "--out", out, "--draw", tmp_path]
    status, printed, errors = cli(*arguments)
    expected = eager.detect(demo.SAMPLE_PICTURE, "circle,square")
    [record] = read_records(out)
    assert (status, record["image"]) == (0, str(demo.SAMPLE_PICTURE))
    assert Result.from_dict(record).xyxy.tolist() == expected.xyxy.tolist()
    assert [row.split()[0] for row in printed.strip().splitlines()[2:]] == expected.labels != []
    assert f"{len(expected)} found in 1 image." in errors
    assert (tmp_path / "sample.png.boxes.jpg").exists()
    assert "1 file already done" in cli(*arguments)[2]


def test_unmatched_boxes_are_marked_and_not_counted(cli, answering, image):
    groups = enumerate(["cat", "dog", "<780>"])
    answering("".join(f"<ref>{label}</ref>{box(0, 200 * at, 90, 200 * at + 90)}" for at, label in groups))
    _, printed, errors = cli("detect", MODEL, image, "--labels", "cat,dog")
    assert "<780> (unmatched)" in printed and "2 found in 1 image, 1 unmatched and not counted." in errors


def test_finding_nothing_is_a_success_and_a_bad_file_is_not(cli, answering, image, tmp_path):
    answering("<ref>cat</ref><box>None</box>")
    assert cli("detect", MODEL, image, "--labels", "cat")[:2] == (0, f"{image}\nnothing found\n\n")
    (tmp_path / "0\x1b[2J.png").write_text("junk")
    status, printed, errors = cli("detect", MODEL, tmp_path, "--labels", "cat", "--out", "-")
    assert status == 3
    assert ["error" in json.loads(line) for line in printed.splitlines()] == [True, False]
    assert "0\\x1b[2J.png is not an image" in errors


@pytest.mark.parametrize(
    ("flags", "prompt"),
    [
        (["--labels-file", "labels.txt"], "description: cat</c>a small dog."),
        (["--labels", "labels.txt"], "description: cat</c>a small dog."),
        (["--phrase", "red, round"], "that match the following description: red, round."),
        (["--task", "ground_single", "--phrase", "x"], "Locate a single instance"),
        (["--task", "ground_text", "--phrase", "x"], "text referred as x."),
        (["--task", "ground_gui", "--phrase", "x", "--refine"], "Locate the region"),
        (["--task", "point", "--phrase", "x"], "Point to: x."),
        (["--task", "detect_text"], "Detect all the text"),
        (["--prompt", "Where is it?"], "Where is it?"),
        (["--example", "1.png"], "category set: <image 2>"),
    ],
)
def test_every_task_is_reached(cli, answering, image, monkeypatch, flags, prompt):
    monkeypatch.chdir(image.parent)
    (image.parent / "labels.txt").write_text("cat\ndog = a small dog\n")
    prompts = answering("<ref>cat</ref>" + box(0, 0, 500, 500))
    assert cli("detect", MODEL, image, *flags, "--out", "r.jsonl")[0] == 0
    assert prompt in prompts[0]


def test_settings_reach_the_model_and_repeated_notices_are_counted(cli, answering, tmp_path):
    answering("<ref>cat</ref>" + box(0, 0, 100, 100) + box(200, 200, 500, 500))
    for index in range(5):
        write_grey(tmp_path / f"{index}.png", 1)
    status, _, errors = cli("detect", MODEL, tmp_path, "--labels", "cat", "--max-new-tokens", 12)
    assert status == 0
    assert errors.count("at max_new_tokens") == 3
    assert "5 results in all have the notice 'the answer was cut off" in errors


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "no labels were given"),
        (["--labels", " , "], "no labels were given"),
        (["--labels", "absent.txt"], "looks like a file"),
        (["--task", "point", "--labels", "cat"], "takes --phrase"),
        (["--task", "detect_text", "--phrase", "x"], "takes no labels"),
        (["--example", "absent.png"], "cannot open the image"),
        (["--labels", "cat", "--temperature", "-1"], "temperature"),
        (["--labels", "cat", "--stride", "0"], "stride"),
        (["absent.png", "--labels", "cat"], "there is no file or folder absent.png"),
        (["*.gif", "--labels", "cat"], "found no image"),
        (["--labels", "cat", "--out", "1.png"], "one of the inputs"),
        (["--labels", "cat", "--out", "1.png/r.jsonl"], "cannot write"),
        (["--labels", "cat", "--draw", "1.png"], "cannot write drawings"),
    ],
)
def test_mistakes_are_refused_before_the_model_loads(cli, image, monkeypatch, arguments, message):
    monkeypatch.chdir(image.parent)
    monkeypatch.setattr(NeuronDetector, "open", lambda *_, **__: pytest.fail("the model was loaded"))
    status, printed, errors = cli("detect", MODEL, image, *arguments)
    assert (status, printed, errors.count("\n")) == (1, "", 1)
    assert message in errors
