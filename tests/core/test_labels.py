"""Classes as people type and save them: their names, their phrases and their ids."""

import json
import random

import numpy as np
import pytest

from la_neuron import LaNeuronError, LaNeuronWarning, PromptError
from la_neuron.core.queries.labels import MAX_LABELS, SUFFIXES
from la_neuron.core.queries.tasks import parse_query

WANTED = ["cat", "man, standing", ("tv_monitor", "a television"), "垃圾桶"]


def read(labels):
    classes = parse_query("detect", labels).classes
    return [each.name if each.phrases == (each.name,) else (each.name, *each.phrases) for each in classes]


def ids(labels):
    spec = parse_query("detect", labels)
    assert parse_query("detect", json.loads(json.dumps(spec.labels_as_json))).classes == spec.classes
    return {each.name: each.id for each in spec.classes}


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (' cat ,, "man, standing",tv_monitor = a television\uff0c垃圾桶, cat,', WANTED),
        ("cat</c>\u201cman, standing\u201d\ntv_monitor\u00a0= a  television\u3001垃圾桶", WANTED),
        (["\ufeffcat", "", "man,  standing", ("tv_monitor", "a television"), "垃圾桶", "cat "], WANTED),
        ({"cat": None, "man, standing": "", "tv_monitor": "a television", "垃圾桶": "垃圾桶"}, WANTED),
        (
            'tall = "a man, standing", "x = y", 12" ruler, ball=red circle, age>=3',
            [("tall", "a man, standing"), "x = y", '12" ruler', ("ball", "red circle"), "age>=3"],
        ),
        (["a = b", "c</c>d", "notes.txt"], ["a = b", "c</c>d", "notes.txt"]),
        (["cafe\u0301", "café", "Café"], ["café", "Café"]),
        ({1: "dog", 0: "cat"}, ["cat", "dog"]),
        ("owl . elk .", ["owl", "elk"]),
        ("a cat. a remote control.", ["a cat", "a remote control"]),
        ("owl; elk", ["owl", "elk"]),
        ("The St. Bernard. It is lying down.", ["The St. Bernard. It is lying down."]),
        ("a = cat, b, a = dog", [("a", "cat", "dog"), "b"]),
        ([["owl"], ["elk", "wapiti"]], ["owl", ("elk", "elk", "wapiti")]),
        ({"steward": ["orange vest", "yellow vest"]}, [("steward", "orange vest", "yellow vest")]),
        (["background", "N/A", ("unused", "an empty seat")], ["background", ("unused", "an empty seat")]),
        (set("fedcba"), list("abcdef")),
        (np.array(["cat", "dog"]), ["cat", "dog"]),
    ],
)
def test_labels_in_memory(labels, expected):
    assert read(labels) == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.txt", "# Classes\r\ncat\r\n\r\nman, standing\r\ntv_monitor = a television\r\n垃圾桶", WANTED),
        ("a.txt", '```\ncat,\n"man, standing",\n```\n', WANTED[:2]),
        ("a.names", "cat, dog\n", ["cat", "dog"]),
        ("a.txt", "#1 jersey\nname\n", ["#1 jersey", "name"]),
        ("a.csv", "Classes\n\nID;Name;Phrase\n1;cat\n2;man, standing;\n3;tv_monitor;a television\n4;垃圾桶;", WANTED),
        ("a.csv", 'label\ncat\n"man, standing"\n', WANTED[:2]),
        ("a.csv", "cat,\nlabel,\ndog,\n", ["cat", "label", "dog"]),
        ("a.tsv", "cat\tlabel\tdog", ["cat", "label", "dog"]),
        ("a.json", '["cat", "man, standing"]', WANTED[:2]),
        ("a.json", '{"tv_monitor": "a television"}', WANTED[2:3]),
        ("a.json", '{"10": "dog", "9": "cat"}', ["cat", "dog"]),
        ("a.json", '{"images": [], "categories": [{"id": 1, "name": "cat"}]}', ["cat"]),
        ("data.yaml", "path: .\nnames:\n  0: cat\n  1: no\n  2: 007\n", ["cat", "no", "007"]),
    ],
)
def test_labels_in_a_file(tmp_path, name, text, expected, encoding):
    (tmp_path / name).write_bytes(text.encode(encoding))
    assert read(tmp_path / name) == expected


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (" , ,", "no labels"),
        (None, "no labels"),
        (7, "not int"),
        (["cat", 7], "should be text"),
        (["\udcff"], "not text"),
        ("classes.txt", "give a pathlib.Path"),
        ("a = cat, b = cat", "phrases of its own"),
        ("['cat', 'dog']", "like cat,dog"),
        (["???", "unused"], "only placeholders"),
        ({"cat": 1, "dog": 1}, "both have the id 1"),
        ({-1: "cat"}, "whole number"),
        ([{"id": 1, "name": "cat"}, {"name": "dog"}], "'dog' has none"),
        ([{"name": "dog"}, {"id": 1, "name": "cat"}], "'dog' has none"),
        ({3: ("crane", "a bird"), 5: ("crane", "a machine")}, "3 and 5 are both named"),
        (map(str, range(MAX_LABELS + 1)), "more than 10,000"),
    ],
)
def test_bad_labels_are_refused(labels, message):
    with pytest.raises(PromptError, match=message):
        read(labels)


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.txt", "cat\ncafé".encode("cp1252"), "line 2 is not UTF-8"),
        ("a.csv", b"cat,a pet\ndog,a hound\n", "several columns"),
        ("a.csv", b"id\n1\n2\n", "no column of names"),
        ("a.csv", b"id,phrase\n1,a cat\n", "no column of names"),
        ("a.csv", b"id,name\n1,cat\n2,dog\nTotal,2\n", "'2' has 'Total'"),
        ("a.csv", b"ImageID,LabelName,XMin\n0a,/m/01g3,0.5\n", "codes, with no names"),
        ("a.txt", b"0 0.5 0.5 0.1 0.2\n", "its lines are boxes"),
        ("a.txt", b"Car 0.00 0 1.85 387 181 423 203\nVan 0 0 1 2 3 4 5\n", "its lines are boxes"),
        ("a.txt", b"data/1.jpg\ndata/2.PNG\n", "its lines are images"),
        ("a.txt", b"3 car\n8 truck\n", "may be an id or a part of the name"),
        ("a.txt", b"My classes\n0: cat\n1: dog\n", "every line has an id but 'My classes'"),
        ("a.data", b"classes = 2\nnames = obj.names\n", "Darknet's data file"),
        ("a.yaml", b"train: images/train\nval: images/val\nnc: 2\n", "no list of labels"),
        ("a.json", b'{"version": "5", "flags": {}, "shapes": [{"label": "cat"}]}', "no list of labels"),
        ("a.json", b'[{"id": 1, "data": {"image": "a.png"}, "annotations": []}]', "no list of labels"),
        ("a.json", b'{"id2label": {"0": "LABEL_0", "1": "LABEL_1"}}', "only placeholders"),
        ("a.xml", b"<annotation><object><name>cat</name></object></annotation>", "lists no labels"),
        ("a.csv", b"id,name\n", "no labels"),
        ("a.json", b'["cat",]', "not valid JSON"),
        ("a.yaml", b"names: [cat", "not valid YAML"),
        ("a.json", b"3", "list of labels"),
    ],
)
def test_an_ambiguous_or_damaged_file_is_refused(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(PromptError, match=message):
        read(tmp_path / name)


def test_mangled_labels_raise_only_our_errors(tmp_path):
    rng, outcomes = random.Random(0), set()
    pieces = [*',;\t\n"[]{}:-#= &*?!\0', "name", "names", "cat", "0", "²", "null", " = ", "[" * 1200, "9" * 5000]
    for _ in range(1000):
        text = "".join(rng.choices(pieces, [9] * (len(pieces) - 2) + [0.1, 1], k=rng.randrange(12)))
        path = tmp_path / f"labels{rng.choice(SUFFIXES)}"
        path.write_text(text, encoding="utf-8")
        for labels in (text, path):
            try:
                outcomes.add(all(each.name and all(each.phrases) for each in parse_query("detect", labels).classes))
            except LaNeuronError:
                outcomes.add("refused")
    assert outcomes == {True, "refused"}


PLAIN = {"owl": None, "elk": None}
FROM_0, FROM_1, WITH_GAP = {"owl": 0, "elk": 1}, {"owl": 1, "elk": 2}, {"owl": 1, "elk": 7}
ROBOFLOW = [{"id": 0, "name": "owl", "supercategory": "none"}]
ROBOFLOW += [{"id": id_, "name": name, "supercategory": "owl"} for name, id_ in FROM_1.items()]


@pytest.mark.parametrize("saved", [str.encode, lambda text: text.replace("\n", "\r\n").encode("utf-16")])
@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.names", "owl\nunused\nelk\nunused\nfox\n", {"owl": 0, "elk": 2, "fox": 4}),
        ("a.txt", "# Mine\nowl\n\nelk\nowl\n", PLAIN),
        ("a.txt", "owl\nowl\nelk\n", {"owl": 0, "elk": 2}),
        ("a.txt", "owl = a bird\nowl = an owlet\nelk\n", PLAIN),
        ("labelme.txt", "__ignore__\n_background_\nowl\nelk\n", FROM_1),
        ("tflite.txt", "???\nowl\nelk\n???\n", FROM_1),
        ("coral.txt", "0  owl\n1  elk\n2  n/a\n", FROM_0),
        ("a.txt", "1 owl\n7 elk\n", WITH_GAP),
        ("a.txt", "7: elk\n1: owl\n", WITH_GAP),
        ("a.txt", "1. owl\n2. elk\n", FROM_1),
        ("a.txt", "owl 0\nelk 1\n", FROM_0),
        ("a.txt", "3: owl", {"owl": 3}),
        ("a.txt", "- owl\n- elk\n", PLAIN),
        ("a.txt", "owl;elk", PLAIN),
        ("a.txt", "10 mph\n20 mph\n", {"10 mph": None, "20 mph": None}),
        ("a.txt", "gate 1\ngate 2\n", {"gate 1": None, "gate 2": None}),
        ("a.txt", '"3 car"\n"8 truck"\n', {"3 car": None, "8 truck": None}),
        ("a.txt", "level 1\nzone 3\n", {"level 1": None, "zone 3": None}),
        ("a.txt", "id name\n1 owl\n2 elk\n", FROM_1),
        ("pandas.csv", ",name\n1,owl\n7,elk\n", WITH_GAP),
        ("a.csv", "No.,Name\n1,owl\n7,elk\n", WITH_GAP),
        ("layout.csv", "title\ntext\n", {"title": None, "text": None}),
        ("a.json", '{"label": ["price tag"], "box": ["carton"]}', {"label": None, "box": None}),
        ("a.json", '[{"id": "a1", "name": "owl"}, {"id": "b2", "name": "elk"}]', PLAIN),
        ("a.json", '[{"id": -1, "name": "x"}, {"id": 1, "name": "owl"}, {"id": 7, "name": "elk"}]', WITH_GAP),
        ("a.yaml", "[owl, ~, elk]", {"owl": 0, "elk": 2}),
        ("digits.txt", "1\n2\n10\n", {"1": None, "2": None, "10": None}),
        ("synsets.txt", "n01621127 owl\nn02431785 elk\n", PLAIN),
        ("python.txt", "{1: 'owl',\n 7: 'elk'}", WITH_GAP),
        (
            "labelmap.txt",
            "# label:color_rgb:parts:actions\nbackground:0,0,0::\nowl:128,0,0::\nelk:0,9,0:leg:\n",
            FROM_1,
        ),
        ("camvid.txt", "64 128 64\towl\n192 0 128\telk\n0 0 0\t\tVoid\n", PLAIN),
        ("ade.txt", "Idx\tRatio\tName\n1\t0.15\towl\n2\t0.1\telk\n", FROM_1),
        ("a.pbtxt", "item {\n name: '/m/09d5_'\n id: 1\n display_name: 'owl'\n}\nitem {id: 7 name: \"elk\"}", WITH_GAP),
        ("a.csv", "Class ID;Name\n1,0;owl\n7;elk\n", WITH_GAP),
        ("a.csv", "label,name\n1,owl\n3,\n7,elk\n", WITH_GAP),
        ("a.csv", "0,owl\n1,elk\n", FROM_0),
        ("retinanet.csv", "owl,0\nelk,1\n", FROM_0),
        ("camvid.csv", "name,r,g,b\nowl,64,128,64\nelk,192,0,128\n", PLAIN),
        ("openimages.csv", "/m/09d5_,owl\n/m/01q9,elk\n", PLAIN),
        ("openimages.csv", "LabelName,DisplayName\n/m/09d5_,owl\n/m/01q9,elk\n", PLAIN),
        ("boxes.csv", "id,filename,class,xmin\n1,a.jpg,owl,3\n2,a.jpg,owl,4\n3,b.jpg,elk,5\n", PLAIN),
        ("data.yaml", "names: {0: crane, 1: circle, 2: crane, 3: square}", {"crane": 0, "circle": 1, "square": 3}),
        ("data.yaml", "names:\n  7: elk\n  1: owl\n", WITH_GAP),
        ("data.yaml", "nc: 2\nnames: ['owl', 'elk']\n", PLAIN),
        ("a.yaml", "owl: 1\nelk: 7\n", WITH_GAP),
        ("a.yaml", "owl: [255, 0, 0]\nelk: [0, 9, 0]\n", PLAIN),
        ("coco.json", '{"categories": [{"id": 7, "name": "elk"}, {"id": 1, "name": "owl"}]}', WITH_GAP),
        ("roboflow.json", json.dumps({"categories": ROBOFLOW}), FROM_1),
        ("config.json", '{"model_type": "detr", "id2label": {"0": "N/A", "1": "owl", "7": "elk"}}', WITH_GAP),
        ("imagenet.json", '{"0": ["n01621127", "owl"], "1": ["n02431785", "elk"]}', FROM_0),
        ("cvat.json", '[{"name": "owl", "id": 9912, "color": "#33ddff", "attributes": []}]', {"owl": None}),
        ("meta.json", '{"classes": [{"title": "owl", "shape": "rectangle", "id": 9912}]}', {"owl": None}),
        ("datumaro.json", '{"categories": {"label": {"labels": [{"name": "owl"}, {"name": "elk"}]}}}', PLAIN),
        ("sagemaker.json", '{"document-version": "2018-11-28", "labels": [{"label": "owl"}, {"label": "elk"}]}', PLAIN),
        ("megadetector.json", '{"images": [], "detection_categories": {"1": "owl", "2": "elk"}}', FROM_1),
        ("yolo-world.json", '[["bow", "elk"], ["bow"], ["bow", "knot"], ["elk"]]', {"bow": 0, "knot": 2, "elk": 3}),
        ("studio.xml", '<View><Header value="a"/><Label value="owl"/><Label value="elk"/></View>', PLAIN),
        ("cvat.xml", "<a><name>job</name><labels><label><name>owl</name><parent/></label></labels></a>", {"owl": None}),
    ],
)
def test_each_tools_file_gives_its_real_classes_under_their_own_ids(tmp_path, name, text, expected, saved):
    (tmp_path / name).write_bytes(saved(text))
    assert ids(tmp_path / name) == expected


def test_a_programs_repeats_and_a_typed_placeholder_shift_no_id():
    assert ids(["owl", "owl", "", "elk"] * 6000) == PLAIN
    assert list(ids("used, unused")) == ["used", "unused"]
    assert list(ids("st. bernard dog.")) == ["st. bernard dog"]
    assert list(ids("a=b c=d, x=1 = sign")) == ["a=b c=d", "x=1"]


def test_a_key_that_is_there_twice_is_refused_and_a_wrong_count_told(tmp_path):
    (path := tmp_path / "data.yaml").write_text("names: {0: owl, 1: elk, 1: fox}")
    with pytest.raises(PromptError, match="'1' twice"):
        ids(path)
    path.write_text("nc: 3\nnames: [owl, elk]")
    with pytest.warns(LaNeuronWarning, match="nc: 3, but has 2"):
        ids(path)


def test_ids_in_memory():
    assert ids({7: "elk", 1: "owl"}) == ids(WITH_GAP) == WITH_GAP
    assert ids(["__background__", "owl", "elk"]) == FROM_1
    assert ids("owl, owl, elk") == ids(["owl", "elk", "owl", ""]) == PLAIN


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("background\nowl", "'background' keeps its id but is not asked for"),
        ("owl\nelk\nowl\nfox", "'owl' has the ids 0 and 2"),
        ("owl\n\nelk", "empty lines take no id"),
    ],
)
def test_what_might_surprise_is_said(tmp_path, text, message):
    (tmp_path / "a.txt").write_text(text)
    with pytest.warns(LaNeuronWarning, match=message):
        read(tmp_path / "a.txt")


def test_a_large_coco_file_gives_its_classes(tmp_path):
    boxes = [{"id": at, "image_id": 1, "category_id": 7, "bbox": [1.5] * 4} for at in range(60_000)]
    (tmp_path / "a.json").write_text(json.dumps({"annotations": boxes, "categories": [{"id": 7, "name": "elk"}]}))
    assert (tmp_path / "a.json").stat().st_size > 4 * 2**20
    assert ids(tmp_path / "a.json") == {"elk": 7}
