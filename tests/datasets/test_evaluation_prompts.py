"""What an evaluation asks the model, and the lines that it saves."""

import numpy as np
import pytest
import tifffile
from PIL import Image

from la_neuron import Evaluation, LaNeuronWarning, score_predictions
from la_neuron.datasets.scoring.official_benchmark import _picture
from tests.support.folders import read_records, write_grey
from tests.support.labelled import A, line, write_lines
from tests.support.scripted import box, scripted

DETECT = "Locate all the instances that matches the following description: "
SINGLE = "Locate a single instance that matches the following description: "
CATEGORIES = ["car,bus", "van", "car"]


@pytest.fixture
def evaluate(tmp_path, monkeypatch):
    """Runs one line about a 100×50 image. Returns each prompt with its token cap, the saved line and the scores."""
    write_grey(tmp_path / "1.png", 1, (100, 50))

    def run(labelled, answer="", **options):
        prompts, caps = [], []
        path = write_lines(tmp_path / "set.jsonl", labelled)
        with scripted(lambda prompt, _: prompts.append(prompt) or answer) as detector:
            submit = detector.submit
            monkeypatch.setattr(detector, "submit", lambda *a, **k: caps.append(k["max_new_tokens"]) or submit(*a, **k))
            [scores] = Evaluation(path, modes=["slow"], out=tmp_path, ask_again=False, **options).run(detector)
        [saved] = read_records(tmp_path / "slow.jsonl")
        assert sorted(saved["question"].split(" | ")) == sorted(prompts[1:])  # the first is the warm-up
        return saved, set(caps[1:]), scores

    return run


@pytest.mark.parametrize(
    ("dataset", "task", "question", "cap"),
    [
        ("Dense200", "dense_object_detection", f"{DETECT}car</c>bus</c>van.", 8192),
        ("COCO", "common_object_detection", f"{DETECT}car,bus</c>van</c>car.", 4096),
        ("LVIS", "long_tailed_object_detection", f"{DETECT}car,bus</c>van</c>car.", 4096),
        ("HumanRef", "referring_object_detection", f"{DETECT}car, bus, van.", 8192),
        ("RefCOCOg_val", "referring_object_detection", f"{SINGLE}car, bus, van.", 8192),
        ("SROIE", "ocr", "Detect all the text in box format.car, bus, van.", 8192),
        ("Dense200", "pointing", "Point to: car, bus, van.", 8192),
        ("LVIS", "pointing", "Point to: car, bus, van.", 8192),
        ("COCO", "pointing", "Point to: car. | Point to: bus. | Point to: van.", 8192),
        ("LVIS_fullval", "pointing", "Point to: car. | Point to: bus. | Point to: van.", 8192),
        ("VisDrone", "pointing", "Point to: car. | Point to: bus. | Point to: van.", 8192),
    ],
)
def test_the_prompt_and_the_token_cap_follow_the_data_sets_name(evaluate, dataset, task, question, cap):
    saved, caps, _ = evaluate(line({"car": [A]}, categories=CATEGORIES, dataset_name=dataset, task_name=task))
    assert (saved["question"], caps) == (question, {cap})


@pytest.mark.parametrize(
    "categories",
    [["a=b", "c = d"], ["a . b", "c; d"], ["a; b"], ["n/a"], ["two  spaces", "__background__"], ["a</c>b"], ["a.txt"]],
)
def test_categories_reach_the_prompt_as_written(evaluate, categories):
    assert evaluate(line({}, categories=categories))[0]["question"] == f"{DETECT}{'</c>'.join(categories)}."


def test_a_task_and_a_cap_of_ones_own_win(evaluate):
    text_set = line({}, categories=CATEGORIES, dataset_name="SROIE")
    saved, caps, _ = evaluate(text_set, task="detect_text", max_new_tokens=9)
    assert (saved["question"], caps) == ("Detect all the text in box format.", {9})
    assert evaluate(text_set, task="point")[0]["question"] == "Point to: car,bus. | Point to: van. | Point to: car."


@pytest.mark.parametrize(
    ("fields", "answer", "expected"),
    [
        # A box is clamped to the last pixel of the 200×100 image that the model saw.
        ({}, box(1, 1, 9, 9) + "<ref>a</ref>" + box(1000, 1000, 500, 0) + box(1, 1), {"a": [[50, 0, 99.5, 49.5]]}),
        ({"dataset_name": "SROIE"}, "<ref>Sum</ref>" + box(0, 0, 100, 100), {"Sum": [[0, 0, 10, 5]]}),
        ({"task_name": "pointing"}, "<ref>B</ref>" + box(500, 500), {"B": [[50, 25]]}),
        ({"task_name": "pointing", "dataset_name": "COCO"}, box(500, 500), {"a": [[50, 25]], "b": [[50, 25]]}),
    ],
)
def test_predictions_are_saved_as_the_official_code_saves_them(evaluate, fields, answer, expected):
    saved, _, _ = evaluate(line({"a": [A]}, categories=["a", "b"], **fields), answer, short_side=100)
    assert saved["extracted_predictions"] == expected
    assert {"image_path", "gt", "dataset_name", "raw_response", "task_name"} < saved.keys()


def test_exif_orientation_is_ignored(evaluate, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (100, 50)).save(tmp_path / "turned.jpg", exif=exif)
    labelled = line({"a": [[0, 0, 50, 25]]}, categories=["a"], image_path="turned.jpg")
    with pytest.warns(LaNeuronWarning, match="EXIF"):
        saved, _, scores = evaluate(labelled, "<ref>a</ref>" + box(0, 0, 500, 500))
    assert (saved["extracted_predictions"], scores.f1) == ({"a": [[0, 0, 50, 25]]}, 1)


@pytest.mark.parametrize("orientation", range(2, 9))
def test_a_deep_image_with_an_orientation_is_neither_turned_nor_clipped(tmp_path, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    grey = np.array([[0, 50, 100], [150, 200, 255]], np.uint16)
    Image.fromarray(grey * 257).save(tmp_path / "deep.png", exif=exif)
    with pytest.warns(LaNeuronWarning, match="EXIF"):
        picture, _ = _picture(str(tmp_path / "deep.png"), None)
    assert np.asarray(picture.upright)[..., 0].tolist() == grey.tolist()


def test_an_image_that_pillow_cannot_open_is_evaluated(evaluate, tmp_path):
    tifffile.imwrite(tmp_path / "float.tif", np.full((50, 100, 3), 0.5, np.float32), photometric="rgb")
    labelled = line({"a": [[0, 0, 50, 25]]}, categories=["a"], image_path="float.tif")
    assert evaluate(labelled, "<ref>a</ref>" + box(0, 0, 500, 500))[2].f1 == 1


def test_a_gui_line_keeps_its_bare_box(evaluate):
    labelled = line([40, 20, 60, 30], categories=["OK"], task_name="gui")
    saved, _, scores = evaluate(labelled, "<ref>OK</ref>" + box(500, 500))
    assert (saved["question"], saved["gt"], scores.accuracy) == (f"{DETECT}OK.", [40, 20, 60, 30], 1)


def test_a_screenspot_line_is_pointed_at_whole(evaluate, tmp_path):
    labelled = {"file_name": "1.png", "instruction": "save, then quit", "answer": [40, 20, 60, 30]}
    saved, caps, scores = evaluate(labelled | {"ui_type": "icon", "group": "CAD"}, "<ref>save</ref>" + box(500, 500))
    assert (saved["question"], caps) == ("Point to: save, then quit.", {4096})
    assert (saved["image_name"], saved["gt"], saved["data_type"]) == ("1.png", [40, 20, 60, 30], "icon")
    [again] = score_predictions(tmp_path / "slow.jsonl")
    assert scores.accuracy_by_group == again.accuracy_by_group == {"CAD-icon": 1}
