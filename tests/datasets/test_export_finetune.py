"""Training sets for the official trainer, against the prompts that the detector sends and the answers that it reads."""

import json
from dataclasses import replace

import pytest
from PIL import Image

from la_neuron import Detection, InputError, LaNeuronWarning, detect_dataset, export_results, read_results
from la_neuron.core.storage.text import json_line
from la_neuron.datasets.saved.result_file import Line
from tests.support.folders import read_records, write_grey
from tests.support.recorded import FIXTURES, SHAPES, TINY
from tests.support.scripted import box, scripted

pytestmark = pytest.mark.filterwarnings("ignore::la_neuron.core.errors.NoticeWarning", "error:the prompts ask")

OPENING = "Locate all the instances that matches the following description: "
NONE = "<box>None</box>"
CAT = f"<ref>cat</ref>{box(100, 100, 500, 600)}"


def run(folder, script, query, name="r.jsonl", **settings):
    """A result file for one picture, of which the model says what the script does."""
    picture = write_grey(folder / "data" / "1.png", 1, (200, 100))
    with scripted(script, slots=2, cache_length=[1024]) as detector:
        detect_dataset(detector, picture, query, out=folder / name, **settings)
    return folder / name


def corrected(results, *detections, **fields):
    (line,) = read_results(results)
    changed = Line(line.origin, replace(line.result, detections=detections, **fields))
    results.write_bytes(json_line(changed.to_dict()))
    return results


def exported(results, **options):
    """Each line's prompt and answer."""
    export_results(results, results.parent / "set", "locateanything", **options)
    lines = read_records(results.parent / "set" / "train.jsonl")
    assert all([turn["from"] for turn in line["conversations"]] == ["human", "gpt"] for line in lines)
    return [tuple(turn["value"] for turn in line["conversations"]) for line in lines]


@pytest.fixture(scope="module")
def scenes(eager, tmp_path_factory):
    out, pictures = tmp_path_factory.mktemp("scenes") / "r.jsonl", sorted((FIXTURES / "images").glob("0*.png"))
    detect_dataset(eager, pictures[:6], SHAPES, out=out, temperature=0)
    return out


def test_the_recipe_leads_to_the_models_own_answers(scenes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert export_results(scenes, "set", "locateanything") == 6
    monkeypatch.chdir(scenes.parent)
    (dataset,) = json.loads((tmp_path / "set" / "recipe.json").read_text()).values()
    lines = read_records(scenes.parent / dataset["annotation"])
    for line, saved in zip(lines, read_results(scenes), strict=True):
        assert line["conversations"][1]["value"] + "<|im_end|>" == saved.result.answer
        with Image.open(f"{dataset['root']}/{line['image']}") as image:
            assert image.size == saved.result.image_size
    assert any(NONE in line["conversations"][1]["value"] for line in lines)
    assert not (tmp_path / "set" / "val.jsonl").exists()


@pytest.mark.parametrize(
    ("task", "query", "settings"),
    [
        ("detect", ["cat", "red dog", "猫"], {}),
        ("detect", ["cat", *(f"dog {number}" for number in range(12))], {}),
        ("detect", ["cat", "dog", "hen", "owl", "ant"], {"labels_per_prompt": 2}),
        *((task, "cat", {}) for task in ("ground_multi", "ground_single", "ground_text", "ground_gui", "point")),
        ("detect_text", None, {}),
    ],
)
def test_the_prompts_and_answers_are_those_of_the_run(task, query, settings, tmp_path):
    said, cat = {}, f"<ref>cat</ref>{box(300, 350)}" if task == "point" else CAT

    def script(prompt, _):
        labels = prompt.removeprefix(OPENING).removesuffix(".").split("</c>") if task == "detect" else ["cat"]
        said[prompt] = "".join(cat if label == "cat" else f"<ref>{label}</ref>{NONE}" for label in labels)
        return said[prompt]

    assert sorted(exported(run(tmp_path, script, query, task=task, **settings))) == sorted(said.items())


def test_corrected_boxes_are_clipped_ordered_and_never_flat(tmp_path):
    places = [(150, 10, 250, 50), (20, 60, 40, 80), (20, 10, 60, 30), (199.99, 50, 200, 50.01)]
    results = run(tmp_path, f"{CAT}<ref>dog</ref>{NONE}", "cat,dog")
    corrected(results, *(Detection("dog", place, None, 1) for place in places))
    boxes = box(100, 100, 300, 300) + box(100, 600, 200, 800) + box(750, 100, 1000, 500) + box(999, 500, 1000, 501)
    assert exported(results) == [(f"{OPENING}cat</c>dog.", f"<ref>cat</ref>{NONE}<ref>dog</ref>{boxes}")]


def test_a_box_in_a_pointing_run_teaches_its_centre(tmp_path):
    assert exported(run(tmp_path, CAT, "cat", task="point")) == [("Point to: cat.", f"<ref>cat</ref>{box(300, 350)}")]


def test_an_unanswered_label_is_never_taught_as_absent(tmp_path):
    results = run(tmp_path, CAT, "cat,dog", ask_again=False)
    with pytest.raises(InputError, match="--keep-unanswered"):
        exported(results)
    assert exported(results, keep_unanswered=True) == [(f"{OPENING}cat.", CAT)]


def test_classes_that_were_asked_in_other_words_are_taught_by_name_with_a_warning(tmp_path):
    with pytest.warns(LaNeuronWarning, match="ask the fine-tune by the names"):
        assert exported(run(tmp_path, CAT.replace("cat", "tabby"), "cat=tabby")) == [(f"{OPENING}cat.", CAT)]


def test_a_page_with_no_text_teaches_that(tmp_path):
    assert exported(run(tmp_path, NONE, None, task="detect_text")) == [("Detect all the text in box format.", NONE)]


@pytest.mark.parametrize(
    ("task", "query", "found", "message"),
    [
        ("predict", "Find cats.", Detection("cat", (1, 1, 9, 9)), "whose prompt is not saved"),
        ("detect", ["cat <image-1>"], Detection("cat <image-1>", (1, 1, 9, 9), None, 0), "<image-1> as text"),
        ("detect", ["size <5>"], Detection("size <5>", (1, 1, 9, 9), None, 0), "<5> as text"),
        ("detect", ["cat"], Detection("cat", (5, 5), None, 0), "points in place of boxes: 1"),
        ("detect_text", None, Detection("an <img> tag", (1, 1, 9, 9)), "spells one of the trainer's tokens: 1"),
        ("detect_text", None, Detection("", (1, 1, 9, 9)), "has no text: 1"),
    ],
)
def test_what_would_teach_something_else_is_explained(task, query, found, message, tmp_path):
    results = corrected(run(tmp_path, CAT, query, task=task), found, unanswered=[])
    with pytest.raises(InputError, match=message):
        exported(results)
    assert not (tmp_path / "set").exists()


def test_images_that_are_picked_for_review_are_not_taught(tmp_path):
    with pytest.raises(InputError, match="corrected first"):
        exported(run(tmp_path, CAT, "cat"), doubtful=1)


def test_held_out_images_are_truth_for_eval(scenes, cli, tmp_path):
    assert cli("export", scenes, "--format", "locateanything", "--val-share", "0.5", "--out", tmp_path)[0] == 0
    train = {line["image"] for line in read_records(tmp_path / "train.jsonl")}
    val = {line["image_path"] for line in read_records(tmp_path / "val.jsonl")}
    assert train and val and len(train | val) == len(train) + len(val) == 6
    scoring = ["--task", "detect", "--modes", "hybrid", "--temperature", "0", "--json"]
    status, printed, errors = cli("eval", TINY, tmp_path / "val.jsonl", *scoring)
    assert status == 0, errors
    assert json.loads(printed.splitlines()[0])["f1"] == pytest.approx(1)


def test_a_validation_share_that_cannot_be_used_is_explained(tmp_path):
    results = run(tmp_path, CAT, "cat")
    with pytest.raises(InputError, match="Lower --val-share"):
        exported(results, val_share=0.999999)
    with pytest.raises(InputError, match="Leave --val-share out"):
        exported(run(tmp_path, CAT, "cat", "points.jsonl", task="point"), val_share=0.5)
    with pytest.warns(LaNeuronWarning, match=r"there is no val\.jsonl"):
        exported(results, val_share=0.000001)
