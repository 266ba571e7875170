import csv
import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import supervision
import yaml
from PIL import Image
from pycocotools.coco import COCO

from la_neuron import (
    Detection,
    InputError,
    LaNeuronError,
    LaNeuronWarning,
    StorageError,
    demo,
    detect_dataset,
    export_results,
    pages,
    read_results,
)
from la_neuron.core.storage.publishing import publishing
from tests.support.folders import grey_reader, no_file_past, write_grey, write_mixed_folder
from tests.support.media import grey_index, greys, write_pages, write_video
from tests.support.mutations import mutations
from tests.support.recorded import FIXTURES
from tests.support.saved import found, write_saved

STORED_SAMPLE = FIXTURES / "stored" / "results-1.jsonl"
CLASSES = ["triangle", "circle", "square", "diamond"]
CAT = Detection("cat", (5, 10, 30, 40), 0.9, 0)


@pytest.fixture(scope="module")
def saved(eager, tmp_path_factory):
    """Results of the demo model on names that clash, a turned photo, a PDF, a video, and a picture of nothing."""
    data = tmp_path_factory.mktemp("export") / "data"
    sample = Image.open(demo.SAMPLE_PICTURE).convert("RGB").resize((224, 168))
    for name, image in {"a/1.jpg": sample, "b/1.jpg": sample.rotate(180), "a/1.png": sample.resize((168, 168))}.items():
        (data / name).parent.mkdir(parents=True, exist_ok=True)
        image.save(data / name)
    (turned := Image.Exif())[0x112] = 6
    sample.rotate(90, expand=True).save(data / "phone.jpg", exif=turned)
    write_pages(data / "doc.pdf", [sample, sample.rotate(180)])
    write_video(data / "clip.mp4", [sample] * 3)
    write_grey(data / "empty.webp", 11, (140, 140))
    detect_dataset(eager, data, CLASSES, out=data.parent / "r.jsonl", temperature=0, stride=2, dpi=200)
    return data.parent / "r.jsonl"


def assert_same_boxes(datasets, saved):
    """Each saved result is in the sets once, on an image of its size."""
    read = [(image.shape[1::-1], boxes) for dataset in datasets for _, image, boxes in dataset]
    for line in read_results(saved):
        expected = line.result
        read.pop(
            next(
                index
                for index, (size, boxes) in enumerate(read)
                if size == expected.image_size
                and len(boxes) == len(expected)
                and np.allclose(boxes.xyxy, expected.xyxy, atol=0.01)
                and list(boxes.class_id) == list(expected.class_id)
            )
        )
    assert not read
    assert all(dataset.classes == CLASSES for dataset in datasets)


def test_pycocotools_reads_the_same_boxes(saved, tmp_path):
    with pytest.warns(LaNeuronWarning, match="pages and frames have no image file"):
        assert export_results(saved, tmp_path / "coco.json") == 9
    coco = COCO(tmp_path / "coco.json")
    assert [each["name"] for each in coco.cats.values()] == CLASSES
    assert len({image["file_name"] for image in coco.imgs.values()}) == 9
    assert len(coco.anns) > 20
    for image, line in zip(coco.imgs.values(), read_results(saved), strict=True):
        boxes = coco.loadAnns(coco.getAnnIds(image["id"]))
        corners = [[x, y, x + width, y + height] for x, y, width, height in (each["bbox"] for each in boxes)]
        np.testing.assert_allclose(np.reshape(corners, (-1, 4)), line.result.xyxy, atol=1e-3)
        assert [coco.cats[each["category_id"]]["name"] for each in boxes] == line.result.labels
        assert [each["score"] for each in boxes] == list(line.result.confidence)
        assert line.origin.place or (saved.parent / "data" / image["file_name"]).samefile(line.origin.path)


def test_supervision_reads_a_coco_folder(saved, tmp_path):
    export_results(saved, tmp_path, "coco")
    dataset = supervision.DetectionDataset.from_coco(str(tmp_path / "images"), str(tmp_path / "annotations.json"))
    assert_same_boxes([dataset], saved)


def test_supervision_reads_the_yolo_set(saved, tmp_path):
    export_results(saved, yolo := tmp_path / "yolo", "yolo", val_share=0.5)
    splits = {Path(yaml.safe_load((yolo / "data.yaml").read_text())[split]).name for split in ("train", "val")}
    folders = [(yolo / "images" / split, yolo / "labels" / split, yolo / "data.yaml") for split in splits]
    assert_same_boxes([supervision.DetectionDataset.from_yolo(*map(str, each)) for each in folders], saved)
    [empty] = yolo.glob("labels/*/empty-*.txt")
    assert empty.read_text() == ""
    [phone] = yolo.glob("images/*/phone-*")
    assert (Image.open(phone).size, dict(Image.open(phone).getexif())) == ((224, 168), {})


def test_the_split_does_not_change_as_the_set_grows(tmp_path):
    def splits(count):
        export_results(write_saved(tmp_path, [found(CAT)] * count), tmp_path / str(count), "yolo")
        return {path.name: path.parent.name for path in (tmp_path / str(count)).glob("labels/*/*")}

    few, many = splits(30), splits(100)
    assert few.items() < many.items()
    assert 10 <= list(many.values()).count("val") <= 30


def test_a_set_of_one_image_still_has_both_splits_and_its_names_stay_text(tmp_path):
    names = ["no", "1e3", "a: b", '"#x', "null", "猫 🐈", "007"]
    export_results(write_saved(tmp_path, [found(classes=names)]), tmp_path / "yolo", "yolo")
    description = yaml.safe_load((tmp_path / "yolo/data.yaml").read_text(encoding="utf-8"))
    assert description["names"] == names
    assert all(any((tmp_path / "yolo" / description[split]).iterdir()) for split in ("train", "val"))


def test_training_sets_leave_out_what_would_teach_wrongly(tmp_path):
    strange, flat = replace(CAT, label="cart", class_id=None), replace(CAT, coordinates=(5, 5, 5, 9))
    results = [
        found(CAT, CAT, strange, flat, replace(CAT, coordinates=(1, 1, 9, 9), confidence=0.2)),
        found(CAT, unanswered=["dog"]),
        found(CAT, classes=["cat"]),
        found(replace(CAT, coordinates=(5, 5))),
        found(CAT, stop_reason="max_new_tokens"),
    ]
    with pytest.warns(LaNeuronWarning) as notes:
        assert export_results(write_saved(tmp_path, results), tmp_path / "yolo", "yolo", min_confidence=0.5) == 1
    assert {str(note.message) for note in notes} >= {
        "left out images with unanswered labels: 2 (in 1.png, 'dog' is unknown. --classes drops a class, "
        "--keep-unanswered lets them in)",
        "left out images whose answer was cut off: 1 (--keep-cut-off lets them in)",
        "left out unmatched boxes, whose label is none of the classes: 1 (--keep-unmatched lets them in)",
        "left out boxes given twice: 1",
        "left out boxes that the filters drop: 1",
    }
    assert [path.read_text() for path in tmp_path.glob("yolo/labels/*/*")] == [
        "0 0.312500 0.446429 0.446429 0.535714\n"
    ]
    assert export_results(tmp_path / "r.jsonl", tmp_path / "coco.json") == 1
    assert export_results(tmp_path / "r.jsonl", tmp_path / "coco.json", keep_cut_off=True) == 2
    assert export_results(tmp_path / "r.jsonl", tmp_path / "coco.json", keep_unanswered=True, keep_unmatched=True) == 3
    coco = COCO(tmp_path / "coco.json")
    assert [coco.cats[each["category_id"]]["name"] for each in coco.imgToAnns[1]] == ["cat", "cart", "cat"]
    export_results(tmp_path / "r.jsonl", tmp_path / "boxes.csv")
    rows = list(csv.DictReader((tmp_path / "boxes.csv").read_text().splitlines()))
    assert [row["stop_reason"] for row in rows[-2:]] == ["end", "max_new_tokens"]


@pytest.mark.parametrize(
    ("name", "text", "names", "coco_id"),
    [
        ("a.txt", "owl\nunused\nelk\nunused\ncat", ["owl", "unused", "elk", "unused", "cat"], 4),
        ("a.yaml", "names: {0: crane, 1: owl, 2: crane, 3: cat}", ["crane", "owl", "crane", "cat"], 3),
        ("a.json", '[{"id": 3, "name": "cat"}, {"id": 1, "name": "owl"}]', ["unused", "owl", "unused", "cat"], 3),
        ("a.txt", "owl\ncat", ["owl", "cat"], 2),
    ],
)
def test_the_ids_of_the_users_file_reach_every_export(reader, tmp_path, name, text, names, coco_id):
    (tmp_path / name).write_text(text)
    detect_dataset(reader, write_grey(tmp_path / "1.png", 1), tmp_path / name, out=(saved := tmp_path / "r.jsonl"))
    for out, kind in (("yolo", "yolo"), ("coco.json", None), ("boxes.csv", None)):
        export_results(saved, tmp_path / out, kind, keep_unanswered=True)
    [line], [row] = read_results(saved), csv.DictReader((tmp_path / "boxes.csv").read_text().splitlines())
    assert line.result.classes[line.result.class_id[0]] == "cat" and "unused" not in line.result.classes
    assert yaml.safe_load((tmp_path / "yolo/data.yaml").read_text())["names"] == names
    assert next(tmp_path.glob("yolo/labels/*/*")).read_text().split()[0] == row["class_id"] == str(names.index("cat"))
    assert line.result.to_supervision().class_id.tolist() == [names.index("cat")]
    coco = COCO(tmp_path / "coco.json")
    assert (coco.anns[1]["category_id"], coco.cats[coco_id]["name"]) == (coco_id, "cat")


def test_yolo_refuses_an_id_too_high_to_list_and_coco_takes_it(tmp_path):
    results = write_saved(tmp_path, [found(CAT, category_ids=[5_000_000, 1])])
    with pytest.raises(InputError, match="5,000,000 is too high"):
        export_results(results, tmp_path / "yolo", "yolo")
    export_results(results, tmp_path / "coco.json")
    assert [each["category_id"] for each in COCO(tmp_path / "coco.json").anns.values()] == [5_000_000]


def test_a_placeholder_that_an_older_line_asked_for_is_no_class(tmp_path):
    older = found(CAT, classes=["cat", "unused", "dog"], unanswered=["unused"])
    results = write_saved(tmp_path, [older, found(CAT, category_ids=[0, 2], spare_categories={1: "unused"})])
    assert export_results(results, tmp_path / "yolo", "yolo", val_share=0) == 2
    assert yaml.safe_load((tmp_path / "yolo/data.yaml").read_text())["names"] == ["cat", "unused", "dog"]


def test_names_do_not_depend_on_which_images_are_left(tmp_path):
    results = write_saved(tmp_path, [found(CAT)] * 2, ["train/1.png", "val/2.png"])
    export_results(results, tmp_path / "coco.json")
    shutil.rmtree(tmp_path / "data/val")
    export_results(results, tmp_path / "coco.json")
    assert [each["file_name"] for each in COCO(tmp_path / "coco.json").imgs.values()] == ["train/1.png"]


def test_joined_runs_give_an_image_all_its_boxes(eager, tmp_path):
    for labels in ("circle,square", "diamond"):
        detect_dataset(eager, demo.SAMPLE_PICTURE, labels, out=tmp_path / f"{labels}.jsonl")
    (tmp_path / "all").write_text("".join(each.read_text() for each in sorted(tmp_path.glob("*.jsonl"))))
    assert export_results(tmp_path / "all", tmp_path / "coco.json") == 1
    assert [each["category_id"] for each in COCO(tmp_path / "coco.json").anns.values()] == [1, 1, 2, 3]


def test_a_deleted_folders_line_does_not_double_its_copy(reader, tmp_path, monkeypatch):
    for name in "uv":
        write_grey(tmp_path / name / "1.png", 1)
        monkeypatch.chdir(tmp_path / name)
        detect_dataset(reader, "1.png", "cat", out=tmp_path / "r.jsonl")
    shutil.rmtree(tmp_path / "u")
    assert export_results(tmp_path / "r.jsonl", tmp_path / "yolo", "yolo") == 1


def test_a_coco_file_of_nothing_but_cut_off_answers_is_refused(tmp_path):
    with pytest.raises(InputError, match="--keep-cut-off"):
        export_results(write_saved(tmp_path, [found(CAT, stop_reason="loop")]), tmp_path / "coco.json")


def test_csv_has_the_same_boxes(saved, tmp_path):
    export_results(saved, tmp_path / "boxes.csv")
    rows = list(csv.DictReader((tmp_path / "boxes.csv").read_text().splitlines()))
    corners = [[float(row[name]) for name in ("x1", "y1", "x2", "y2")] for row in rows if row["label"]]
    np.testing.assert_allclose(corners, np.concatenate([line.result.xyxy for line in read_results(saved)]), atol=1e-3)
    assert [Path(row["image"]).name for row in rows if not row["label"]] == ["empty.webp"]


def test_no_cell_becomes_a_formula(tmp_path):
    live = ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", " =1", "\uff1d1"]
    result = found(
        *(replace(CAT, label=label) for label in [*live, "a;=1", "猫"]), classes=["cat", "=x"], unanswered=["=x"]
    )
    export_results(write_saved(tmp_path, [result], ["=cmd.png"]), tmp_path / "boxes.csv")
    text = (tmp_path / "boxes.csv").read_text(encoding="utf-8")
    rows = list(csv.DictReader(text.removeprefix("\ufeff").splitlines()))
    assert [row["label"] for row in rows] == [*(f"'{label}" for label in live), "a;=1", "猫"]
    assert (rows[0]["image"], rows[0]["unanswered"]) == ("'=cmd.png", "'=x")
    assert text.startswith("\ufeff")
    assert '"a;=1"' in text


def test_drawings_follow_the_threshold(tmp_path):
    saved = write_saved(tmp_path, [found(CAT)])
    for threshold, is_drawn in ((0.5, True), (0.95, False)):
        export_results(saved, tmp_path / "drawn", "images", min_confidence=threshold)
        assert (np.asarray(Image.open(tmp_path / "drawn/0.png.boxes.jpg")).std() > 5) == is_drawn


def test_a_video_keeps_its_order_and_its_pace(tmp_path):
    clip, saved = write_video(tmp_path / "clip.mp4", greys(9)), tmp_path / "r.jsonl"
    with grey_reader() as reader:
        detect_dataset(reader, [clip, write_grey(tmp_path / "still.png", 1, (900, 1))], "cat", out=saved, stride=3)
    lines = saved.read_text().splitlines(keepends=True)
    saved.write_text("".join(lines[index] for index in (2, 3, 0, 1)))
    assert export_results(saved, tmp_path / "annotated.mp4") == 4
    frames = list(pages(tmp_path / "annotated.mp4"))
    assert [frame.info["seconds"] for frame in frames] == [0, 0.3, 0.6, 0.9]
    assert [grey_index(frame) for frame in frames[:3]] == [0, 3, 6]
    assert np.asarray(frames[0]).std() > 5
    with pytest.raises(InputError, match="not an earlier export"):
        export_results(saved, clip)


def test_moved_and_changed_images(tmp_path):
    saved = write_saved(tmp_path, [found(CAT)] * 2, ["a/1.png", "b/1.png"])
    moved = (tmp_path / "data").rename(tmp_path / "moved")
    with pytest.raises(InputError, match=r"cannot find 1\.png.*--images"):
        export_results(saved, tmp_path / "yolo", "yolo")
    assert export_results(saved, tmp_path / "yolo", "yolo", images=moved) == 2
    shutil.copy(moved / "a/1.png", moved / "b/1.png")
    with pytest.warns(LaNeuronWarning, match="1.png has changed"):
        assert export_results(saved, tmp_path / "again", "yolo", images=moved) == 1
    assert sorted(path.name for path in tmp_path.iterdir()) == ["again", "moved", "r.jsonl", "yolo"]
    assert export_results(saved, tmp_path / "coco.json") == 2  # with none of the images here, none is looked for


@pytest.mark.parametrize(("name", "kind"), [("boxes.csv", None), ("new", "yolo"), ("empty", "coco")])
def test_a_second_writer_is_refused(tmp_path, name, kind):
    saved = write_saved(tmp_path, [found(CAT)])
    (tmp_path / "empty").mkdir()
    with publishing(tmp_path / name, is_folder=bool(kind)) as first:
        (written := first.path / "a.txt" if kind else first.path).write_text("the first")
        with pytest.raises(InputError, match="another run is writing"):
            export_results(saved, tmp_path / name, kind)
    assert (tmp_path / name / written.name if kind else tmp_path / name).read_text() == "the first"
    assert all(each.name.endswith(".la-neuron.json") for each in tmp_path.rglob(".*"))


@pytest.mark.parametrize(("exists", "renames"), [(False, 0), (True, 0), (True, 2)])
def test_a_killed_export_can_be_tried_again(tmp_path, exists, renames):
    saved, out = write_saved(tmp_path, [found(CAT)]), tmp_path / "yolo"
    if exists:
        out.mkdir()
    program = (
        "import os, sys, pathlib, la_neuron\n"
        f"fates = iter([pathlib.Path.replace] * {renames} + [lambda *_: os._exit(9)])\n"
        "pathlib.Path.replace = lambda *paths: next(fates)(*paths)\n"
        "la_neuron.export_results(*sys.argv[1:])"
    )
    assert subprocess.run([sys.executable, "-c", program, saved, out, "yolo"]).returncode == 9
    assert export_results(saved, out, "yolo") == 1
    assert sorted(path.name for path in out.glob("[!.]*")) == ["data.yaml", "images", "labels", "sources.jsonl"]
    assert all(each.name.endswith(".la-neuron.json") for each in tmp_path.rglob(".*"))


def test_only_an_earlier_export_is_replaced(tmp_path):
    saved = write_saved(tmp_path, [found(CAT)])
    (tmp_path / "truth.json").write_text('{"images": []}')
    for out, kind in (("r.jsonl", "csv"), ("data/0.png", "csv"), ("truth.json", "coco"), ("data", "yolo")):
        with pytest.raises(InputError, match=r"[Cc]hoose a"):
            export_results(saved, tmp_path / out, kind)
    for threshold, count in ((0, 1), (1, 0)):
        export_results(saved, tmp_path / "coco.json", min_confidence=threshold)
        assert len(json.loads((tmp_path / "coco.json").read_text())["annotations"]) == count


@pytest.mark.parametrize(("kind", "name"), [("coco", "c.json"), ("csv", "c.csv"), ("yolo", "y"), ("video", "v.mp4")])
def test_a_full_disk_leaves_nothing_half_made(saved, tmp_path, kind, name):
    with pytest.raises(StorageError, match="cannot write"), no_file_past(1000):
        export_results(saved, tmp_path / name, kind)
    assert not list(tmp_path.iterdir())


def test_the_stored_sample_of_the_format_still_opens():
    lines = list(read_results(STORED_SAMPLE))
    titles = ["shapes.png", "doc.pdf, page 1", "doc.pdf, page 2", "clip.mp4, frame 0", "bad.jpg"]
    assert [line.origin.title for line in lines] == titles
    assert lines[0].result.labels == ["circle", "triangle"]
    assert lines[0].result.xyxy[0].tolist() == [8.72, 83.6, 91.56, 129.2]
    assert (lines[0].origin.run.settings, lines[0].origin.run.paging.stride) == ({"temperature": 0}, 6)
    assert lines[-1].result is None


def test_a_torn_last_line_is_left_out_and_a_newer_format_refused(tmp_path):
    (tmp_path / "r.jsonl").write_bytes(STORED_SAMPLE.read_bytes()[:-30])
    with pytest.warns(LaNeuronWarning, match="line 5 .* cut short"):
        assert export_results(tmp_path / "r.jsonl", tmp_path / "boxes.csv") == 4
    (tmp_path / "r.jsonl").write_text(STORED_SAMPLE.read_text().replace('"format_version": 1', '"format_version": 2'))
    with pytest.raises(InputError, match=r"line 1 .* newer la-neuron"):
        export_results(tmp_path / "r.jsonl", tmp_path / "boxes.csv")


@pytest.mark.parametrize("name", ["out.json", "out.csv", "out.mp4", "yolo", "images"])
def test_damaged_results_raise_only_our_errors(tmp_path, name):
    data, saved = write_mixed_folder(tmp_path / "data"), tmp_path / "r.jsonl"
    with grey_reader() as reader:
        detect_dataset(reader, [data / "a/1.png", data / "clip.mp4"], "cat", out=saved, stride=3)
    refused = 0
    for index, damaged in enumerate(mutations(saved.read_bytes(), 100, seed=name)):
        saved.write_bytes(damaged)
        try:
            export_results(saved, tmp_path / str(index) / name, None if "." in name else name)
        except LaNeuronError:
            refused += 1
    assert 0 < refused < 100


def test_the_command_needs_no_torch(saved, tmp_path):
    script = "import sys; from la_neuron.cli.main import main; main(sys.argv[1:]); assert 'torch' not in sys.modules"
    command = [sys.executable, "-c", script, "export", saved, "--format", "yolo", "--out", tmp_path / "yolo"]
    printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert printed == f"Wrote {tmp_path / 'yolo'}: 9 images.\n"
