"""What editors, `help()` and mypy see, and the calls that users of ultralytics and transformers reach for."""

import inspect
import json
import pickle
import pydoc
import re
import subprocess
import sys
import typing

import numpy as np
import pytest
import torch
from PIL import Image

import la_neuron
from la_neuron import ImageError, InputError, LaNeuronWarning, NeuronDetector, Result, SettingsError, parse_answer
from la_neuron.client import Client
from la_neuron.core.images import originals
from la_neuron.core.images.picture import Picture
from la_neuron.core.settings import Settings
from scripts import write_keywords
from tests.support.recorded import ROOT, SAMPLE, SHAPES, TINY

PROGRAM = """\
import torch
from la_neuron import NeuronDetector, detect_dataset, export_results
from la_neuron.client import Client

detector = NeuronDetector.from_pretrained("a", device="cpu", slots=2)
result = detector.detect(torch.zeros(3, 9, 9), ["cat"], min_confidence=0.5, on_detection=print)
detector.point("a.png", "it", region=result.xyxy[0]).save("a.jpg", colours={"it": "red"})
best = detector("a.png", "cat", on_detection=print, region=torch.ones(4))[result.confidence.argmax()].label
detect_dataset(detector, "photos", "cat", out=None, dpi=72, tile=896)
detector.detect("a.png", ["cat"], min_confidance=0.5)  # Unexpected keyword argument "min_confidance"
Client("a").point("a.png", "it", generation_mode="quick")  # incompatible type
detector.detect_batch(["a.png"], "cat", region=iter([0, 0, 9, 9]))  # No overload
result.draw(line_widht=3)  # Unexpected keyword argument
export_results("a.jsonl", "a.json", val_share="half")  # incompatible type
NeuronDetector.open("a", devise="cuda")  # Unexpected keyword argument
detector("a.png", "cat").nothing  # "Result" has no attribute
detector(["a.png"], "cat")[0].nothing  # "Result" has no attribute
detector.detect_batch(["a.png"], "cat")[0].nothing  # "Result" has no attribute
next(detector.iterate([("a.png", "cat")])).nothing  # "Result" has no attribute
detector.run_many("a.png", [], return_errors=True)[0].xyxy  # Item "LaNeuronError"
"""


def test_the_keywords_are_those_of_the_schemas():
    assert write_keywords.OUT.read_text(encoding="utf-8") == write_keywords.source(), "run scripts/write_keywords.py"


@pytest.mark.slow
def test_mypy_finds_the_mistakes_in_a_users_file_and_nothing_else(tmp_path):
    (program := tmp_path / "user.py").write_text(PROGRAM)
    said = subprocess.run([sys.executable, "-m", "mypy", program], cwd=ROOT, capture_output=True, text=True).stdout
    errors = {int(line): text for line, text in re.findall(r"user.py:(\d+): error: (.*)", said)}
    expected = {at: line.partition("# ")[2] for at, line in enumerate(PROGRAM.splitlines(), 1) if "# " in line}
    assert errors.keys() == expected.keys() and all(words in errors[at] for at, words in expected.items()), said


@pytest.mark.parametrize("kind", [NeuronDetector, Client])
def test_help_shows_every_setting_of_every_call(kind):
    calls = list(dict(inspect.getmembers(kind, inspect.isfunction)).values())
    calls = [each for each in calls if "**settings" in str(inspect.signature(each))]
    assert len(calls) > 15
    for call in [*calls, la_neuron.detect_dataset]:
        shown = pydoc.render_doc(call)
        for name, field in Settings.model_fields.items():
            assert inspect.signature(call).parameters[name].default == field.default and field.description in shown


def our_classes(hint):
    if inspect.isclass(hint) and hint.__module__.startswith("la_neuron"):
        yield hint
    for each in typing.get_args(hint):
        yield from our_classes(each)


def test_what_public_calls_return_is_exported():
    public = [getattr(la_neuron, name) for name in la_neuron.__all__]
    methods = [each for kind in public if inspect.isclass(kind) for _, each in inspect.getmembers(kind)]
    calls = [each for each in public + methods if inspect.isfunction(each) and not each.__name__.startswith("_")]
    hints = [inspect.signature(each).return_annotation for each in calls if each.__module__.startswith("la_neuron")]
    returned = {kind.__name__ for hint in hints for kind in our_classes(hint)}
    assert {"Summary", "RunScores", "Line"} <= returned and returned - set(la_neuron.__all__) <= {"Variant"}


def test_calling_the_detector(eager):
    expected = eager.detect(SAMPLE, SHAPES, seed=1)
    assert eager(SAMPLE, SHAPES, seed=1) == expected
    assert [each.token_ids for each in eager([SAMPLE] * 2, labels=SHAPES, seed=1)] == [expected.token_ids] * 2


def test_from_pretrained_takes_the_keywords_of_transformers(monkeypatch):
    keywords = {"trust_remote_code": True, "device_map": "auto", "revision": "main", "slots": 2}
    with NeuronDetector.from_pretrained(TINY, torch_dtype=torch.bfloat16, **keywords) as detector:
        assert (detector.engine.backend.dtype, detector.engine.slots) == ("bfloat16", 2)
    with pytest.raises(SettingsError, match="one device"):
        NeuronDetector.from_pretrained(TINY, device_map={"": 0, "lm_head": 1})
    monkeypatch.setattr(NeuronDetector, "open", lambda model, progress, **options: (model, options))
    opened = NeuronDetector.from_pretrained("org/name", revision="v2", dtype="auto", device_map=1)
    assert opened == ("org/name@v2", {"device": "cuda:1"})


@pytest.mark.parametrize(
    "convert",
    [
        lambda chw: chw,
        lambda chw: chw[None],
        lambda chw: chw.permute(1, 2, 0),
        lambda chw: (chw / 255).requires_grad_(),
        lambda chw: (chw / 255).bfloat16(),
    ],
    ids=["uint8", "a batch of one", "channels last", "with a gradient", "bfloat16"],
)
def test_a_tensor_is_read_as_its_array(convert):
    pixels = np.array(Image.open(SAMPLE).convert("RGB"))[:300]
    read = np.asarray(Picture(convert(torch.from_numpy(pixels).permute(2, 0, 1))).upright, int)
    assert read.shape == pixels.shape and np.abs(read - pixels).max() <= 1


def test_a_batch_of_tensors_and_one_tensor_are_not_confused(eager):
    batch = torch.zeros(2, 3, 56, 84)
    assert [each.image_size for each in eager.detect_batch(batch, "circle", max_new_tokens=1)] == [(84, 56)] * 2
    with pytest.raises(ImageError, match="a batch of 2"):
        eager.detect(batch, "circle")
    with pytest.raises(InputError, match="not one image"):
        eager.detect_batch(batch[0], "circle")


@pytest.fixture
def photo(tmp_path):
    """Larger than a result's preview, and stored on its side."""
    (exif := Image.Exif())[274] = 6
    upright = Image.open(SAMPLE).convert("RGB").resize((700, 600))
    upright.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "photo.png", exif=exif)
    return tmp_path / "photo.png", upright


def test_crops_are_of_the_upright_original_however_it_was_given(eager, photo):
    path, upright = photo
    buffer = np.array(upright)
    for image in (path, path.read_bytes(), Image.open(path), buffer):
        result = eager.detect(image, SHAPES, max_new_tokens=24)
        buffer[:] = 0 if image is buffer else buffer  # the caller may reuse it
        expected = [upright.crop(tuple(box)).tobytes() for box in result.xyxy]
        assert expected and [each.tobytes() for each in result.crops()] == expected
        assert result.draw().size == upright.size


def test_old_results_let_their_images_go_and_say_so(eager, photo, monkeypatch, tmp_path):
    _, upright = photo
    monkeypatch.setattr(originals, "MOST_BYTES", 4 * 700 * 600)
    old, new = (eager.detect(upright, SHAPES, max_new_tokens=24) for _ in range(2))
    for result in (old, pickle.loads(pickle.dumps(new))):
        with pytest.raises(InputError, match=r"result.crops\(image\)"):
            result.crops()
    assert old.crops(upright) == new.crops()
    with pytest.warns(LaNeuronWarning, match="no longer has its image"):
        old.save(tmp_path / "small.png")
    key = id(preview := Picture(upright).preview())
    del preview
    assert key not in originals._kept


def test_an_image_that_many_results_share_is_counted_once(eager, photo, monkeypatch):
    _, upright = photo
    monkeypatch.setattr(originals, "MOST_BYTES", 4 * 700 * 600)
    for result in eager.run_many(upright, [("detect", SHAPES)] * 3, max_new_tokens=24):
        assert result.crops() == result.crops(upright)


def test_a_drawing_too_long_for_its_format_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"16383.*\.png"):
        Result((), (17_000, 2)).save(tmp_path / "a.webp", Image.new("RGB", (17_000, 2)))


def test_a_box_of_no_area_has_a_crop_and_a_point_none():
    result = parse_answer("<box><1000><1000><1000><1000></box><box><5><5></box><box><0><0><500><500></box>", (40, 20))
    assert [each.size for each in result.crops(Image.new("RGB", (80, 40)))] == [(1, 1), (40, 20)]


def test_saving(eager, photo, tmp_path):
    path, upright = photo
    result, before = eager.detect(path, SHAPES, max_new_tokens=24), path.read_bytes()
    assert (
        Image.open(result.save(tmp_path / "new" / "a.png", labels=False)).tobytes()
        == result.draw(labels=False).tobytes()
    )
    assert Image.open(result.save(str(tmp_path / "a.JPG"))).size == upright.size
    assert Result.from_dict(json.loads(result.save(tmp_path / "a.json").read_bytes())) == result
    for name, words in {
        path: "would replace the image",
        tmp_path / "a.txt": "should end in",
        "s3://b/a.png": "s3",
    }.items():
        with pytest.raises(InputError, match=words):
            result.save(name)
    with pytest.raises(InputError, match="would replace the image"):
        result.save(path, Image.open(path))
    assert path.read_bytes() == before and result.save(tmp_path / "a.JPG").exists()


def test_a_notice_names_the_callers_own_line(eager):
    with pytest.warns(LaNeuronWarning, match="cut off") as caught:
        eager.point(SAMPLE, "circle", max_new_tokens=1)
        eager([SAMPLE], "circle", max_new_tokens=1)
    assert {each.filename for each in caught} == {__file__}


def test_a_result_refuses_a_file_that_was_replaced_since(eager, tmp_path):
    Image.open(SAMPLE).save(path := tmp_path / "screen.png")
    result = eager.detect(path, ["circle"])
    assert len(pickle.loads(pickle.dumps(result)).crops()) == 2
    Image.new("RGB", result.image_size).save(path)
    with pytest.raises(ImageError, match="has changed since it was searched"):
        result.crops()
    assert len(result.crops(SAMPLE)) == 2
