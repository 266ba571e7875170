"""From a saved run to a labelling tool and back. The tools' own code reads what we write, and writes what we read."""

import codecs
import csv
import json
import shutil
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

import datumaro
import pytest
from label_studio_sdk.converter import Converter
from label_studio_sdk.label_interface import LabelInterface
from pycocotools.coco import COCO

from la_neuron import (
    Detection,
    InputError,
    LaNeuronWarning,
    SettingsError,
    detect_dataset,
    export_results,
    read_results,
    score_results,
)
from scripts.labelled_scenes import write_labelled_scenes
from scripts.scenes import KINDS
from tests.support.folders import read_records, write_grey, write_mixed_folder
from tests.support.recorded import TINY
from tests.support.saved import found, write_coco, write_saved

ODD = '<b> "R&D" 猫'
CAT, DOG = Detection("cat", (7, 14, 28, 42), 0.9, 0), Detection("dog", (14, 7, 56, 28), 0.6, 1)


def rows(results, **options):
    export_results(results, out := results.with_name("rows.csv"), **options)
    with out.open(encoding="utf-8-sig") as file:
        return [(row["image"], row["label"]) for row in csv.DictReader(file)]


def submitted(tasks):
    """As Label Studio exports tasks whose predictions were accepted."""
    return [
        {"id": id_, "data": task["data"], "annotations": [{"id": id_, "result": task["predictions"][0]["result"]}]}
        for id_, task in enumerate(tasks, 1)
    ]


def test_the_whole_loop(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(command):
        status, printed, errors = cli(*command.replace("MODEL", str(TINY)).split())
        assert status == 0, errors
        return printed

    truth = read_records(write_labelled_scenes(Path("scenes"), 12, most_shapes=14))
    run(f"detect MODEL scenes --labels {','.join(KINDS)} --out r.jsonl")
    before = json.loads(run("eval r.jsonl --truth scenes/labelled.jsonl --thresholds t.json --json").splitlines()[-1])
    assert before["f1"] <= before["f1_at_threshold"] and before["f1"] < 1
    run("export r.jsonl --doubtful 3 --thresholds t.json --format label-studio --out review")

    tasks = submitted(json.loads(Path("review/tasks.json").read_text()))
    for task in tasks:  # the reviewer draws the true boxes
        [true] = [each["gt"] for each in truth if task["data"]["source"].endswith(each["image_path"])]
        region = task["annotations"][0]["result"][0]
        across, down = 100 / region["original_width"], 100 / region["original_height"]
        places = [
            {"x": x * across, "y": y * down, "width": (x2 - x) * across, "height": (y2 - y) * down, "labels": [name]}
            for name, boxes in true.items()
            for x, y, x2, y2 in boxes
        ]
        task["annotations"][0]["result"] = [region | {"id": id_, "value": each} for id_, each in enumerate(places)]
    Path("fixed.json").write_text(json.dumps(tasks))
    assert "12 images" in run("export r.jsonl --thresholds t.json --corrections fixed.json --format yolo --out set")

    final = {each["image"]: Path("set", each["file"]) for each in read_records(Path("set/sources.jsonl"))}
    for each in truth:
        image = final[f"scenes/{each['image_path']}"]
        lines = Path(str(image).replace("images", "labels")).with_suffix(".txt").read_text().splitlines()
        if any(task["data"]["source"].endswith(each["image_path"]) for task in tasks):
            assert [KINDS[int(line[0])] for line in lines] == [name for name in each["gt"] for _ in each["gt"][name]]
    reviewed = score_results("r.jsonl", "fixed.json")
    assert reviewed.images == 3 and reviewed.total.f1 < before["f1"]  # the doubtful images were worse than the rest


def test_doubtful_images_come_in_order_and_a_second_round_takes_the_next(tmp_path):
    results = {
        "empty": found(),
        "sure": found(CAT),
        "low": found(CAT, DOG),
        "uncertain": found(replace(CAT, certainty=0.1)),
        "cut": found(CAT, stop_reason="max_new_tokens"),
        "unmatched": found(Detection("a rock", CAT.coordinates, 0.95)),
        "unanswered": found(unanswered=["dog"]),
    }
    saved = write_saved(tmp_path, results.values(), [f"{name}.png" for name in results])

    def picked(**options):
        return list(dict.fromkeys(image.removesuffix(".png") for image, _ in rows(saved, **options)))

    assert picked(doubtful=99) == ["cut", "unmatched", "unanswered", "uncertain", "low", "sure", "empty"]
    assert picked(doubtful=5, min_confidence=0.8)[-1] == "low"
    assert export_results(saved, tmp_path / "yolo", "yolo", doubtful=3) == 3
    assert picked(doubtful=2, corrections=tmp_path / "yolo") == ["uncertain", "low"]


@pytest.mark.parametrize("out", ["review", "review.zip"])
def test_cvats_library_imports_the_boxes_and_its_exports_come_back(tmp_path, out):
    fields = {"classes": [ODD, "dog"], "category_ids": [0, 7]}
    stray = Detection("a rock", (1, 1, 9, 9), 0.5)
    results = [found(replace(CAT, label=ODD), DOG, **fields), found(stray, stop_reason="max_new_tokens", **fields)]
    saved = write_saved(tmp_path, results, ["a/20260101.png", "b/20260101.png"])
    export_results(saved, tmp_path / out, "cvat")
    if out.endswith(".zip"):
        shutil.unpack_archive(tmp_path / out, tmp_path / "review")
    dataset = datumaro.Dataset.import_from(str(tmp_path / "review"), "coco")
    labels = dataset.categories()[datumaro.AnnotationType.label]
    items = sorted(dataset, key=lambda item: item.attributes["id"])
    assert [sorted((labels[box.label].name, tuple(box.points)) for box in item.annotations) for item in items] == [
        [(ODD, CAT.coordinates), ("dog", DOG.coordinates)],
        [("(unmatched)", stray.coordinates)],
    ]
    assert all(item.media.has_data for item in dataset)
    items[1].annotations[0].label = labels.find("dog")[0]
    dataset.put(items[1])
    for format in ("cvat", "coco_instances", "yolo"):
        dataset.transform("map_subsets", mapping={"default": "train"}).export(str(tmp_path / format), format)
        export_results(saved, tmp_path / "final.json", corrections=tmp_path / format)
        boxes = COCO(tmp_path / "final.json").anns.values()
        assert sorted((box["image_id"], box["category_id"], "score" in box) for box in boxes) == [
            (1, 0, False),
            (1, 7, False),
            (2, 7, False),
        ]


def test_label_studios_library_accepts_the_tasks_and_its_exports_come_back(tmp_path):
    results = [
        found(replace(CAT, label=ODD), DOG, Detection("dog", (9, 9), 1, 1), classes=[ODD, "dog"]),
        found(classes=[ODD, "dog"]),
    ]
    saved = write_saved(tmp_path, results, ["a/50% é.png", "b/50% é.png"])
    export_results(saved, review := tmp_path / "my review", "label-studio")
    config, tasks = (review / "label_config.xml").read_text(), json.loads((review / "tasks.json").read_text())
    interface = LabelInterface(config)
    interface.validate()
    for task in tasks:
        assert interface.validate_task({"data": task["data"]}) and interface.validate_prediction(task["predictions"][0])
        assert Path("/", unquote(task["data"]["image"].partition("?d=")[2])).is_file()
    (tmp_path / "JSON.json").write_text(json.dumps(submitted(tasks)))
    converter = Converter(config, None, download_resources=False)
    for format in ("JSON_MIN", "COCO", "YOLO"):
        converter.convert(str(tmp_path / "JSON.json"), str(tmp_path / format), format, is_dir=False)
    for export in ("JSON.json", "JSON_MIN", "COCO", "YOLO"):
        total = score_results(saved, tmp_path / export, iou=0.999).total
        assert (total.true_boxes, total.recall) == (2, 1), export
    export_results(saved, tmp_path / "served", "label-studio", image_url="http://localhost:8081/")
    assert '"http://localhost:8081/50__%C3%A9-' in (tmp_path / "served/tasks.json").read_text()


@pytest.mark.parametrize("task", ["point", "detect_text"])
def test_points_and_text_go_through_label_studio(eager, tmp_path, task):
    [kind, *_] = read_records(write_labelled_scenes(tmp_path / "data", 1))[0]["gt"]
    detect_dataset(eager, tmp_path / "data", kind, out=(saved := tmp_path / "r.jsonl"), task="point")
    if task == "detect_text":
        [record] = read_records(saved)
        record |= found(Detection(ODD, CAT.coordinates), classes=[], image_size=record["image_size"]).to_dict()
        saved.write_text(json.dumps(record | {"run": record["run"] | {"task": task}}))
    export_results(saved, tmp_path / "review", "label-studio")
    tasks = json.loads((tmp_path / "review/tasks.json").read_text())
    assert LabelInterface((tmp_path / "review/label_config.xml").read_text()).validate_prediction(
        tasks[0]["predictions"][0]
    )
    (tmp_path / "fixed.json").write_text(json.dumps(submitted(tasks)))
    [line] = read_results(saved)
    expected = [(line.origin.image, each.label) for each in line.result]
    assert expected and rows(saved, corrections=tmp_path / "fixed.json") == expected


@pytest.mark.parametrize("format", ["yolo", "coco", "cvat", "label-studio", "locateanything", "images"])
def test_every_folder_leads_back_to_its_pages_and_frames(reader, tmp_path, format):
    detect_dataset(reader, write_mixed_folder(tmp_path / "data"), "cat", out=(saved := tmp_path / "r.jsonl"))
    export_results(saved, tmp_path / "out", format)
    sources, keys = read_records(tmp_path / "out/sources.jsonl"), ["sha256", "page", "frame"]
    keys += [] if format in ("cvat", "label-studio") else ["path"]
    assert [[*map(each.get, keys)] for each in sources] == [[*map(each.get, keys)] for each in read_records(saved)]
    assert all((tmp_path / "out" / each["file"]).is_file() for each in sources)
    if format in ("yolo", "coco", "cvat"):
        detect_dataset(reader, tmp_path / "out/images", "cat", out=tmp_path / "copies.jsonl")
        for results in (saved, tmp_path / "copies.jsonl"):
            scores = score_results(results, tmp_path / "out")
            assert (scores.images, scores.total.ap50) == (len(sources), 1)


def test_corrections_replace_whole_images_and_the_later_file_counts(tmp_path):
    saved = write_saved(tmp_path, [found(CAT, DOG), found(DOG, stop_reason="max_new_tokens"), found(CAT, DOG)])
    first = write_coco(tmp_path / "1.json", {"0.png": [("cat", DOG.coordinates)], "1.png": []})
    second = write_coco(
        tmp_path / "2.json", {"0.png": [("Dog", (1, 1, 9, 9)), ("é", (2, 2, 9, 9))]}, ["é", "Dog", "cat"]
    )
    with pytest.warns(LaNeuronWarning, match="adds the class 'é'"):
        assert rows(saved, corrections=[first, second], min_confidence=0.8) == [
            ("0.png", "dog"),
            ("0.png", "é"),
            ("1.png", ""),
            ("2.png", "cat"),
        ]
    assert (tmp_path / "rows.csv").read_bytes().startswith(codecs.BOM_UTF8)
    options = {"corrections": [first, second], "only_corrected": True}
    assert export_results(saved, tmp_path / "set.json", **options) == 1  # nobody looked for the new class in 1.png
    assert export_results(saved, tmp_path / "set.json", keep_unanswered=True, **options) == 2
    assert [each["name"] for each in COCO(tmp_path / "set.json").cats.values()] == ["cat", "dog", "é"]
    with pytest.raises(InputError, match="holds the corrections"):
        export_results(saved, tmp_path / "set.json", corrections=tmp_path / "set.json")
    with pytest.raises(SettingsError, match="needs --corrections"):
        rows(saved, only_corrected=True)


def test_a_correction_teaches_nothing_as_absent_that_its_reviewer_did_not_say(tmp_path):
    saved = write_saved(tmp_path, [found(CAT)] * 3)
    birds = {"0.png": [("Bird", CAT.coordinates), ("bird", DOG.coordinates)]}
    others = {"1.png": [], "2.png": [("dog", DOG.coordinates, {"iscrowd": 1})]}
    files = [
        write_coco(tmp_path / "1.json", birds, ["cat", "dog", "Bird", "bird"]),
        write_coco(tmp_path / "2.json", others),
    ]

    def prompts(**options):
        export_results(saved, tmp_path / "set", "locateanything", corrections=files, **options)
        lines = read_records(tmp_path / "set/train.jsonl")
        return [each["conversations"][0]["value"].partition(": ")[2] for each in lines]

    with pytest.warns(LaNeuronWarning, match="unanswered labels: 2"):
        assert prompts() == ["cat</c>dog</c>Bird."]
    assert prompts(keep_unanswered=True) == ["cat</c>dog</c>Bird.", "cat</c>dog.", "cat."]


def test_a_coco_file_that_a_tool_has_saved_again_is_not_replaced(tmp_path):
    saved, out = write_saved(tmp_path, [found(CAT)]), tmp_path / "boxes.json"
    assert export_results(saved, out) == export_results(saved, out) == 1
    document = json.loads(out.read_text())
    for indent in (None, 2):
        out.write_text(json.dumps(document, indent=indent))
        with pytest.raises(InputError, match="has been edited"):
            export_results(saved, out)


@pytest.mark.parametrize("format", ["yolo", "cvat"])
def test_corrections_of_an_image_that_has_changed_are_not_applied(reader, tmp_path, format):
    write_grey(tmp_path / "data/a.png", 1)
    detect_dataset(reader, tmp_path / "data", "cat", out=(saved := tmp_path / "r.jsonl"))
    export_results(saved, tmp_path / "review", format)
    if format == "cvat":  # CVAT hands back only the names
        (tmp_path / "review/sources.jsonl").unlink()
    write_grey(tmp_path / "data/a.png", 2)
    detect_dataset(reader, tmp_path / "data", "cat", out=saved)
    with pytest.raises(InputError, match="have changed since the"):
        rows(saved, corrections=tmp_path / "review")


@pytest.mark.parametrize(
    "given", ["Cat = 0.95, dog=.6", {"cat": 0.95, "dog": None, "owl": None}, b'\xef\xbb\xbf{"cat": "0.95"}\r\n']
)
def test_thresholds_however_they_are_given(tmp_path, given):
    if isinstance(given, bytes):
        (tmp_path / "t.json").write_bytes(given)
        given = tmp_path / "t.json"
    assert rows(write_saved(tmp_path, [found(CAT, DOG)]), thresholds=given) == [("0.png", "dog")]


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("cta=0.9", "did you mean 'cat'"),
        ("cat=95", "from 0 to 1"),
        ("cat=nan", "from 0 to 1"),
        ("cat=0,9", "with decimal points"),
        ("cat=0.9,CAT=0.8", "two thresholds"),
        ("0.9", "--min-confidence"),
    ],
)
def test_bad_thresholds_are_named(tmp_path, given, cause):
    with pytest.raises(InputError, match=cause):
        rows(write_saved(tmp_path, [found(CAT)]), thresholds=given)
