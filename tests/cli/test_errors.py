"""Bad input on the command line: one short line that names the cause."""

import os
import shutil
import subprocess
import sys

import pytest
from PIL import Image

from la_neuron import LaNeuronWarning
from la_neuron.engine.artifact.manifest import FORMAT_VERSION
from tests.support.checkpoints import DOWN_PROJECTION, altered_checkpoint, edit_json
from tests.support.recorded import SAMPLE, TINY

CIRCLES = ("--labels", "circle")


@pytest.fixture
def refusal(cli):
    def run(*arguments):
        status, _, errors = cli(*arguments)
        [line] = [line for line in errors.splitlines() if line.startswith("error: ")]
        assert status != 0 and "Traceback" not in errors and len(line) < 500
        return line

    return run


@pytest.mark.parametrize(
    ("alteration", "cause"),
    [
        ({"tensors": lambda t: t.pop(DOWN_PROJECTION)}, f"{DOWN_PROJECTION} is missing"),
        ({"tensors": lambda t: t.update({DOWN_PROJECTION: t[DOWN_PROJECTION][1:]})}, "[127, 256], but config.json"),
        ({"tensors": lambda t: t.update({name: tensor.half() for name, tensor in t.items()})}, "is float16"),
        ({"config": lambda c: c.update(model_type="qwen2_vl")}, "another model: its model_type is 'qwen2_vl'"),
        ({"config": lambda c: c["text_config"].pop("vocab_size")}, "'text_config.vocab_size' is missing"),
    ],
)
def test_a_bad_checkpoint(needs_xla, refusal, tmp_path, alteration, cause):
    folder = altered_checkpoint(tmp_path / "checkpoint", **alteration)
    assert cause in refusal("compile", folder, "--out", tmp_path / "model")
    assert cause in refusal("detect", folder, SAMPLE, *CIRCLES)
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint"]


@pytest.mark.parametrize(
    ("contents", "cause"),
    [(b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "git lfs pull"), (b"\x08" * 99, "cut short")],
)
def test_weights_that_did_not_arrive(refusal, tmp_path, contents, cause):
    (altered_checkpoint(tmp_path / "checkpoint") / "model.safetensors").write_bytes(contents)
    assert cause in refusal("detect", tmp_path / "checkpoint", SAMPLE, *CIRCLES)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--dtype", "float16"], "float16 is not supported"),
        (["--target", "inf"], "did you mean 'inf2'"),
        (["--buckets", "defualt"], "did you mean 'default'"),
        (["--layers", "0"], "at least 1"),
    ],
)
def test_bad_compile_flags(refusal, tmp_path, flags, cause):
    assert cause in refusal("compile", TINY, "--out", tmp_path / "model", *flags)


def test_a_misspelt_profile(refusal, tmp_path):
    (tmp_path / "mine.toml").write_text("patches = [256]\ncontext_rows = [32]\ncache_lenght = [512]")
    assert "did you mean 'cache_length'" in refusal("plan", "--buckets", tmp_path / "mine.toml")


def flip_last_byte(path):
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda at: (at / "graphs/vision_p256.hlo").unlink(), "vision_p256.hlo is missing"),
        (lambda at: (at / "tokenizer.json").write_text("{}"), "tokenizer.json has 2 bytes"),
        (lambda at: flip_last_byte(at / "weights/model-000.safetensors"), "has changed since it was compiled"),
        (lambda at: (at / "manifest.json").write_text('{"format": "la-neuron-art'), "not valid JSON"),
        (
            lambda at: edit_json(at / "manifest.json", lambda m: m.update(format_version=FORMAT_VERSION + 1)),
            "newer la-neuron",
        ),
    ],
)
def test_a_damaged_or_newer_artifact(refusal, artifact, tmp_path, damage, cause):
    damage(shutil.copytree(artifact, tmp_path / "model"))
    assert cause in refusal("detect", tmp_path / "model", SAMPLE, *CIRCLES)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "no labels"),
        (["--labels", " , "], "no labels"),
        ([*CIRCLES, "--mode", "quick"], "generation_mode should be 'hybrid', 'fast' or 'slow'"),
        ([*CIRCLES, "--top-p", "1.5"], "top_p should be less than or equal to 1"),
        (["--prompt", "!" * 20_000], "prompt is too long"),
    ],
)
def test_a_bad_question(refusal, flags, cause):
    assert cause in refusal("detect", TINY, SAMPLE, *flags)


def test_an_unknown_setting(eager):
    with pytest.raises(ValueError, match=r"unknown key 'temprature' \(did you mean 'temperature'"):
        eager.detect(SAMPLE, ["circle"], temprature=0)


def test_a_file_that_is_no_image(refusal, tmp_path):
    (tmp_path / "photo.jpg").write_text("<html>Not found</html>")
    assert "not an image" in refusal("detect", TINY, tmp_path / "photo.jpg", *CIRCLES)


@pytest.mark.parametrize("tensor", [DOWN_PROJECTION, "mlp1.3.weight"])
def test_non_finite_numbers_are_never_an_empty_result(refusal, tmp_path, tensor):
    folder = altered_checkpoint(tmp_path / "checkpoint", lambda tensors: tensors[tensor].fill_(float("nan")))
    assert "non-finite" in refusal("detect", folder, SAMPLE, *CIRCLES)


def test_finding_nothing_is_a_success(cli, tmp_path):
    Image.new("RGB", (224, 224), "white").save(tmp_path / "blank.png")
    status, _, errors = cli("detect", TINY, tmp_path / "blank.png", *CIRCLES)
    assert status == 0 and "0 found in 1 image" in errors


def test_the_demo_model_warns_of_labels_that_it_does_not_know(eager):
    with pytest.warns(LaNeuronWarning, match="knows only circle.*'cat'"):
        eager.detect(SAMPLE, ["cat", "red circle"], max_new_tokens=12)


def test_a_label_that_the_terminal_cannot_encode_is_escaped():
    command = [sys.executable, "-m", "la_neuron", "detect", TINY, SAMPLE, "--labels", "圆 = circle"]
    assert rb"\u5706" in subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "ascii"})
