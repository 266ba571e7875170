"""Ground truth, as other tools write it."""

import json
import re
import shutil

import datumaro
import pytest

from la_neuron import Detection, InputError, LaNeuronError, score_results
from la_neuron.datasets.formats.readers import read_truth
from tests.support.folders import write_grey
from tests.support.mutations import mutations
from tests.support.saved import found, write_coco, write_saved

BOXES = {"0.png": [("cat", (5, 10, 30, 40)), ("dog", (20, 20, 50, 56))], "1.png": [], "2.png": [("dog", (1, 2, 9, 9))]}
REGION = {"id": "a", "original_width": 200, "original_height": 100, "type": "rectanglelabels"}
PLACE = {"x": 10, "y": 20, "width": 30, "height": 40}


@pytest.fixture
def results(tmp_path):
    """It finds exactly `BOXES`, and has a further image."""
    detections = [[Detection(name, box, 0.9, int(name == "dog")) for name, box in each] for each in BOXES.values()]
    return write_saved(tmp_path, [found(*each) for each in [*detections, detections[0]]])


def boxes_in(path, size=(200, 100)):
    return [[(box.label, pytest.approx(box.place)) for box in each.boxes_on(size)] for each in read_truth(path).images]


@pytest.mark.parametrize("format", ["coco", "cvat", "voc", "yolo", "yolo_ultralytics"])
def test_what_datumaro_writes_is_read_as_a_folder_and_as_a_zip(results, tmp_path, format):
    items = [
        datumaro.DatasetItem(
            name.removesuffix(".png"),
            subset="val" if name == "2.png" else "train",
            media=datumaro.Image.from_file(str(tmp_path / "data" / name), size=(56, 56)),
            annotations=[
                datumaro.Bbox(x, y, x2 - x, y2 - y, label=int(label == "cat")) for label, (x, y, x2, y2) in boxes
            ],
        )
        for name, boxes in BOXES.items()
    ]
    datumaro.Dataset.from_iterable(items, categories=["dog", "cat"]).export(
        str(tmp_path / "t"), format, save_media=True
    )
    for truth in (tmp_path / "t", shutil.make_archive(tmp_path / "zipped", "zip", tmp_path, "t")):
        scores = score_results(results, truth, iou=0.99)
        assert (scores.total.true_boxes, scores.total.f1) == (3, 1)
        assert scores.images == 3


def test_yolo_lines_of_every_kind(tmp_path):
    (tmp_path / "labels").mkdir()
    (tmp_path / "classes.txt").write_text("cat\ndog\n")
    lines = "1 0.25 0.4 0.3 0.4\r\n\r\n0.0\t.25\t.4\t.3\t.4 0.9\r\n0 0.1 0.2 0.4 0.2 0.3 0.6"
    (tmp_path / "labels/a.txt").write_text(lines, encoding="utf-16", newline="")
    assert boxes_in(tmp_path) == [[(name, (20, 20, 80, 60)) for name in ("dog", "cat", "cat")]]
    for line, cause in [("0 10 20 30 40", "in pixels"), ("2 .1 .1 .1 .1", "no name"), ("0 0,1 0,1 0,1 0,1", "a box")]:
        (tmp_path / "labels/a.txt").write_text(line)
        with pytest.raises(InputError, match=f"line 1 of .*a.txt .*{cause}"):
            read_truth(tmp_path)


def test_yolo_ids_with_no_names_are_the_runs(results, tmp_path):
    (tmp_path / "t/labels").mkdir(parents=True)
    (tmp_path / "t/labels/2.txt").write_text(f"1 {5 / 56} {5.5 / 56} {8 / 56} {7 / 56}")
    assert score_results(results, tmp_path / "t").total.f1 == 1
    truth = read_truth(tmp_path / "t", {"cat": 0, "dog": 1})
    assert "taken for the run's: 'cat', 'dog'" in truth.notes[0] and truth.images[0].judged == {"dog"}


def test_a_yolo_image_with_no_label_file_is_empty_only_in_a_described_set(tmp_path):
    root = tmp_path / "set"
    for name in ("val/test", "val/empty", "train/other"):
        write_grey(root / f"images/{name}.png", 1)
    (root / "labels/val").mkdir(parents=True)
    (root / "labels/val/test.txt").write_text("0 0.25 0.4 0.3 0.4")
    (root / "classes.txt").write_text("cat")
    assert boxes_in(root) == [[("cat", (20, 20, 80, 60))]]
    assert re.match("2 of the images .* have no label file.* not used", read_truth(root).notes[0])
    (root / "labels/train").mkdir()
    (root / "labels/train/other.txt").touch()
    (root / "data.yaml").write_text("train: images/train\nval: images/val\nnames: [cat]")
    for truth, count in [(root, 3), (shutil.make_archive(tmp_path / "z", "zip", root), 3), (root / "labels/val", 2)]:
        assert sorted(map(len, boxes_in(truth))) == [0] * (count - 1) + [1]
        assert re.match("1 of the images .* to hold nothing", read_truth(truth).notes[0])


def test_cvats_coco_has_its_rotation_among_attributes(tmp_path):
    turned = ("cat", (10, 20, 50, 30), {"attributes": {"rotation": 90.0, "text": "Tom"}})
    truth = write_coco(tmp_path / "t.json", {"0.png": [turned]}, size=(200, 100))
    assert boxes_in(truth) == [[("cat", (25, 5, 35, 45))]] and read_truth(truth).images[0].boxes[0].text == "Tom"


def test_json_min_gives_one_image_for_a_task_with_two_annotations(tmp_path):
    def row(label, day):
        region = REGION | {key: str(at) for key, at in PLACE.items()} | {"rectanglelabels": label}
        return {"id": 1, "image": "/a.png", "annotation_id": day, "updated_at": f"2026-01-0{day}", "label": [region]}

    (path := tmp_path / "t.json").write_text(json.dumps([row("cat", 2), row(["dog"], 1)]))
    assert boxes_in(path) == [[("cat", (20, 20, 80, 60))]]


def test_wrong_units_are_noticed(results, tmp_path):
    def score(bbox):
        return score_results(
            results, write_coco(tmp_path / "t.json", {"0.png": [("cat", (0, 0, 1, 1), {"bbox": bbox})]})
        )

    with pytest.raises(InputError, match="lies in one pixel"):
        score([0.1, 0.2, 0.4, 0.5])
    with pytest.raises(InputError, match="the bbox of an annotation for the image id 1"):
        score([5, 10, None, 30])
    assert score(["5", "10", "25", "30"]).total.recall == 1


def test_label_studio_gives_what_was_submitted_last_and_never_a_prediction(tmp_path):
    def annotation(label, **more):
        return {"result": [REGION | {"value": PLACE | {"rectanglelabels": [label]} | more}]}

    tasks = [
        {"annotations": [annotation("old"), annotation("cat"), annotation("skipped") | {"was_cancelled": True}]},
        {"annotations": [annotation("dog", rotation=90)]},
        {"annotations": [{"result": []}]},
        {"annotations": [], "predictions": [annotation("cat")]},
    ]
    (path := tmp_path / "t.json").write_text(json.dumps([each | {"data": {"image": "/data/a.png"}} for each in tasks]))
    assert re.match("1 of the images .* were skipped or have no submitted annotation", read_truth(path).notes[0])
    assert boxes_in(path) == [[("cat", (20, 20, 80, 60))], [("dog", (-20, 20, 20, 80))], []]


def test_labelme_shapes_count_as_their_bounds(tmp_path):
    shapes = [
        ("rectangle", [[30, 40], [10, 20]]),
        ("polygon", [[10, 20], [30, 25], [15, 40]]),
        ("circle", [[20, 30], [26, 38]]),
    ]
    record = {"shapes": [{"label": "cat", "shape_type": kind, "points": points} for kind, points in shapes]}
    (tmp_path / "a.json").write_text(json.dumps(record))
    assert boxes_in(tmp_path) == [[("cat", (10, 20, 30, 40))] * 3]


def test_damaged_truth_is_scored_or_refused_with_our_error(results, tmp_path):
    task = {
        "data": {"image": "a/0.png"},
        "annotations": [{"result": [REGION | {"value": PLACE | {"labels": ["cat"]}}]}],
    }
    labelme = {"imageWidth": 56, "shapes": [{"label": "cat", "points": [[1, 2], [30, 40]]}]}
    outcomes = set()
    for document in (json.loads(write_coco(tmp_path / "0.json", BOXES).read_text()), [task], labelme):
        for damaged in mutations(json.dumps(document).encode(), 60):
            (tmp_path / "0.json").write_bytes(damaged)
            try:
                outcomes.add(score_results(results, tmp_path / "0.json").images > 0)
            except LaNeuronError:
                outcomes.add("refused")
    assert outcomes == {True, "refused"}
