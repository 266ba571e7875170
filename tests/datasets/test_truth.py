"""Ground truth, as other tools write it, and finding its images among a run's."""

import json
import shutil

import datumaro
import pytest

from la_neuron import Detection, InputError, LaNeuronError, LaNeuronWarning, score_results
from la_neuron.datasets.formats.pairing import ImageRef, pair
from la_neuron.datasets.formats.readers import read_truth
from la_neuron.datasets.formats.truth import TrueImage, TruthSet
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
        assert scores.images == 3 or (format, scores.images) == ("voc", 2)  # it has no file for an empty image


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
    with pytest.warns(LaNeuronWarning, match="taken for the run's: 'cat', 'dog'"):
        assert score_results(results, tmp_path / "t").total.f1 == 1


def test_a_yolo_image_with_no_label_file_is_empty_only_in_a_described_set(tmp_path):
    root = tmp_path / "set"
    for name in ("val/test", "val/empty", "train/other"):
        write_grey(root / f"images/{name}.png", 1)
    (root / "labels/val").mkdir(parents=True)
    (root / "labels/val/test.txt").write_text("0 0.25 0.4 0.3 0.4")
    (root / "classes.txt").write_text("cat")
    with pytest.warns(LaNeuronWarning, match="no label file, which are left out: 1"):
        assert boxes_in(root) == [[("cat", (20, 20, 80, 60))]]
    (root / "data.yaml").write_text("train: images/train\nval: images/val\nnames: [cat]")
    for truth, count in [(root, 3), (shutil.make_archive(tmp_path / "z", "zip", root), 3), (root / "labels/val", 2)]:
        with pytest.warns(LaNeuronWarning, match=f"takes to hold nothing: {count - 1}"):
            assert sorted(map(len, boxes_in(truth))) == [0] * (count - 1) + [1]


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
    with pytest.warns(LaNeuronWarning, match="far outside their image"):
        score([30, 30, 50, 50])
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
    with pytest.warns(LaNeuronWarning, match="tasks that were skipped or have no submitted annotation: 1"):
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


def paired(names, paths):
    truth = TruthSet([TrueImage(name, []) for name in names])
    return {image.name: ref.path for ref, image in pair(truth, [*map(ImageRef, paths)], "results").items()}


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("a/1.jpg", "/data/a/1.jpg"),
        ("C:\\photos\\b\\1.jpg", "/data/b/1.jpg"),
        ("labels/b/1.txt", "/data/b/1.jpg"),
        ("elsewhere/2.png", "/data/a/2.png"),
        ("/data/upload/3/0a1b2c3d-3.png", "/data/a/3.png"),
        ("/data/upload/3/0a1b2c3d-20260101-3.png", "/data/a/20260101-3.png"),
        ("labels/4e5f6a7b__0a1b2c3d-3.txt", "/data/a/3.png"),
        ("/data/local-files/?d=photos/b%2F1.jpg", "/data/b/1.jpg"),
        ("3_png.rf.0123456789abcdef0123456789abcdef.jpg", "/data/a/3.png"),
    ],
)
def test_an_image_is_found_by_its_name_and_folders(name, path):
    paths = ["/data/a/1.jpg", "/data/b/1.jpg", "/data/a/2.jpg", "/data/a/2.png", "/data/a/3.png"]
    assert paired([name], [*paths, "/data/a/20260101-3.png"]) == {name: path}


def test_folders_that_contradict_a_name_are_pointed_out_and_another_split_is_refused():
    with pytest.warns(LaNeuronWarning, match="'camA/images/1.jpg' is taken for '/camB/images/1.jpg'"):
        assert paired(["camA/images/1.jpg"], ["/camB/images/1.jpg"])
    for name in ("train2017/1.jpg", "train/labels/1.txt"):
        with pytest.raises(InputError, match="another split"):
            paired([name], ["/set/test/images/1.jpg"])
    assert paired(["valid/labels/1.txt"], ["/set/images/val/1.jpg"])
    assert paired(["1.jpg", "sub/1.jpg"], ["/a/sub/1.jpg", "/a/1.jpg"]) == {
        "1.jpg": "/a/1.jpg",
        "sub/1.jpg": "/a/sub/1.jpg",
    }


def test_an_unclear_name_is_never_guessed():
    with pytest.warns(LaNeuronWarning, match="1 of the 2 images .* share a name.*'/a/1.jpg', '/b/1.jpg'"):
        assert paired(["1.jpg", "2.jpg"], ["/a/1.jpg", "/b/1.jpg", "/a/2.jpg"]) == {"2.jpg": "/a/2.jpg"}
    assert paired(["val/1.jpg", "train/2.jpg"], ["/val/1.jpg", "/val/2.jpg"]) == {"val/1.jpg": "/val/1.jpg"}
    with pytest.raises(InputError, match=r"have no results, such as 'x\.jpg'"):
        paired(["x.jpg"], ["/a/1.jpg"])


def test_boxes_of_a_resized_copy_are_scaled_and_those_of_a_turned_one_refused(tmp_path):
    results = write_saved(tmp_path, [found(Detection("cat", (5, 10, 30, 40), 0.9, 0), image_size=(60, 50))])
    truth = write_coco(tmp_path / "t.json", {"0.png": [("cat", (10, 20, 60, 80))]}, size=(120, 100))
    with pytest.warns(LaNeuronWarning, match="another size"):
        assert score_results(results, truth).total.ap == 1
    with pytest.raises(InputError, match="without their EXIF rotation"):
        score_results(results, write_coco(truth, {"0.png": []}, size=(50, 60)))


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
