"""COCO F1 and AP against a COCO or LVIS annotation file."""

import json

import pytest

from la_neuron import Evaluation, InputError, LaNeuronError, LaNeuronWarning, demo, score_predictions
from scripts.labelled_scenes import write_labelled_scenes
from tests.support.folders import read_records
from tests.support.labelled import NEAR_A, A, B, C, f1, line, write_lines
from tests.support.mutations import mutations

CLASSES = ["cat", "hot_dog", "cow"]
IN_B = [210, 10, 230, 30]


def image(*boxes, **fields):
    """Each box is (class, corners) or (class, corners, "crowd")."""
    return fields | {"boxes": boxes}


def lvis_image(*boxes, absent=(), partly=()):
    lists = {"neg_category_ids": absent, "not_exhaustive_category_ids": partly}
    return image(*boxes, **{key: [CLASSES.index(name) for name in names] for key, names in lists.items()})


def document(*images, classes=CLASSES):
    annotations = [
        {
            "image_id": number,
            "category_id": classes.index(name),
            "bbox": [x1, y1, x2 - x1, y2 - y1],
            "iscrowd": len(crowd),
        }
        for number, each in enumerate(images)
        for name, (x1, y1, x2, y2), *crowd in each["boxes"]
    ]
    return {
        "images": [{"id": number, "file_name": f"{number}.png"} | each for number, each in enumerate(images)],
        "annotations": annotations,
        "categories": [{"id": number, "name": name} for number, name in enumerate(classes)],
    }


@pytest.fixture
def against(tmp_path):
    def run(annotations, *predictions, encoding="utf-8", **fields):
        lines = [line({}, each, image_path=f"val/{number}.png") | fields for number, each in enumerate(predictions)]
        (tmp_path / "instances.json").write_text(json.dumps(annotations), encoding=encoding)
        return score_predictions(write_lines(tmp_path / "p.jsonl", *lines), annotations=tmp_path / "instances.json")[0]

    return run


@pytest.mark.parametrize(
    ("images", "predictions", "coco_f1", "ap"),
    [
        # A crowd need not be found, and forgives any number of boxes inside it.
        ([image(("cat", A), ("cat", B, "crowd"))], [{"cat": [IN_B, IN_B, A]}], 1, 1),
        ([image(("hot_dog", A))], [{"Hot dog": [B, A], "zebra": [C]}], f1(1 / 2, 1), 1 / 2),
        # Officially a class that an annotated image lacks is dropped, and AP counts it.
        ([image(("cat", A, "crowd")), image(("cow", A))], [{"cow": [A]}, {"cow": [A]}], 1, 1 / 2),
        ([image(), image(("cow", A))], [{"cow": [A]}, {"cow": [A]}], f1(1 / 2, 1), 1 / 2),
        # The classes with no hit take the cat's precision of 1/2, or the hot dog's of 1.
        ([image(("cat", A), ("cow", B))], [{"cat": [C, A]}], f1(1 / 2, 1), 1 / 4),
        ([image(("cat", A), ("hot_dog", B))], [{"cat": [C, A], "hot dog": [B]}], f1((1 / 2 + 1 + 1) / 3, 1), 3 / 4),
        ([image(("cat", A), ("cow", A))], [{"cow": [NEAR_A]}], f1(1, 1 / 2), 1 / 4),
        # LVIS forgives the misses of a class that is not exhaustive, and counts its hits.
        ([lvis_image(("cat", A), partly=["cat"])], [{"cat": [B, A]}], 1, 1),
        ([lvis_image(("cat", A))], [{"cat": [B, A]}], f1(1 / 2, 1), 1 / 2),
        # It judges a class that is not boxed only where it is known to be absent.
        ([lvis_image(), lvis_image(("cat", A))], [{"cat": [A]}] * 2, 1, 1),
        ([lvis_image(absent=["cat"]), lvis_image(("cat", A))], [{"cat": [A]}] * 2, f1(1 / 2, 1), 1 / 2),
        ([lvis_image(("cow", A), absent=["cat"]), lvis_image(("cat", A))], [{"cat": [A]}] * 2, 1, 1 / 4),
        ([lvis_image(("cat", A))], [{"cat": [B] * 100 + [A]}], f1(1 / 101, 1), 0),
    ],
)
def test_scores(against, images, predictions, coco_f1, ap):
    scores = against(document(*images), *predictions)
    assert (scores.coco_f1, scores.ap) == pytest.approx((coco_f1, ap))


def test_an_image_with_no_line_counts_as_missed_and_one_with_two_by_the_last(against):
    annotations = document(image(("cat", A)), image(("cat", A)))
    with pytest.warns(LaNeuronWarning, match="1 of the 2 images .* have no predictions"):
        scores = against(annotations, {"cat": [B]}, {"cat": [A]}, image_path="0.png")
    assert scores.coco_f1 == pytest.approx(f1(1, 1 / 2))


def test_a_true_label_that_is_no_category_warns(against):
    with pytest.warns(LaNeuronWarning, match="has no category 'kitten'"):
        against(document(image(("cat", A))), {}, gt={"kitten": [A]})


def test_images_are_found_by_address_or_by_folder(against):
    annotations = document(image(("cat", B), file_name="train/0.png"), image(("cat", A)))
    annotations["images"][1] = {"id": 1, "coco_url": "http://example.org/val/0.png"}
    assert against(annotations, {"cat": [A]}, encoding="utf-16").coco_f1 == pytest.approx(f1(1, 1 / 2))


@pytest.mark.parametrize(
    ("change", "fields", "message"),
    [
        ({}, {"image_path": "9.png"}, "has no image named 9.png"),
        ({}, {"task_name": "pointing"}, "for scoring boxes by class"),
        ({"annotations": None}, {}, "not a valid COCO or LVIS annotation file: annotations should be a valid list"),
        ({"categories": []}, {}, "category id 0, but has no such category"),
        ({"images": []}, {}, "image id 0, but no such image"),
        ({"images": [{"id": 0, "file_name": name} for name in "ab"]}, {}, "the same id"),
        ({"images": [{"id": at, "file_name": f"{at}/0.png"} for at in (0, 1)]}, {}, "2 images named 0.png"),
    ],
)
def test_mistakes(against, change, fields, message):
    with pytest.raises(InputError, match=message):
        against(document(image(("cat", A))) | change, {}, **fields)


def test_a_damaged_file_raises_only_our_errors(tmp_path):
    predictions, path = write_lines(tmp_path / "p.jsonl", line({}, {"cat": [A]}, image_path="0.png")), tmp_path / "a"
    refused = 0
    for damaged in mutations(json.dumps(document(lvis_image(("cat", A), absent=["cow"]))).encode(), 200):
        path.write_bytes(damaged)
        try:
            assert 0 <= (score_predictions(predictions, annotations=path)[0].coco_f1 or 0) <= 1
        except LaNeuronError:
            refused += 1
    assert 0 < refused < 200


def test_the_command_takes_the_file_with_a_model_and_without(cli, tmp_path):
    labelled, path = write_labelled_scenes(tmp_path, 2), tmp_path / "instances.json"
    lines = read_records(labelled)
    # The file has every box twice and the lines once, so half of the file's are found at most.
    images = [
        image(*[(name, at) for name, boxes in each["gt"].items() for at in boxes * 2], file_name=each["image_path"])
        for each in lines
    ]
    path.write_text(json.dumps(document(*images, classes=lines[0]["categories"])))
    flags = ["--annotations", path, "--json"]
    _, printed, errors = cli("eval", demo.CHECKPOINT, labelled, "--modes", "slow", "--out", tmp_path, *flags)
    saved = tmp_path / "slow.jsonl"
    assert 0.4 < json.loads(printed)["coco_f1"] == json.loads(cli("eval", saved, *flags)[1])["coco_f1"] <= f1(1, 1 / 2)
    assert score_predictions(saved)[0].coco_f1 > 0.8
    _, _, errors = cli("eval", demo.CHECKPOINT, labelled, "--modes", "slow", "--limit", 1, *flags)
    assert "count as missed" not in errors
    path.write_text(json.dumps(document()))
    with pytest.raises(InputError, match="has no image named"):  # before any model
        Evaluation(labelled, annotations=path)
