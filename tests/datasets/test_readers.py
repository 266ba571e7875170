"""A reader reads all of a file, and only that file, and says which classes were looked for."""

import base64
import io
import json
import shutil
from xml.etree import ElementTree

import datumaro
import numpy as np
import pytest
from label_studio_sdk.converter import Converter
from label_studio_sdk.converter.brush import mask2rle
from PIL import Image
from pycocotools import mask as coco_mask

from la_neuron import Detection, InputError, export_results
from la_neuron.datasets.formats.coco import _annotation
from la_neuron.datasets.formats.pairing import ImageRef, pair
from la_neuron.datasets.formats.readers import read_truth
from la_neuron.datasets.formats.truth import class_finder
from tests.support.folders import write_grey
from tests.support.saved import found, write_coco, write_saved

pytestmark = pytest.mark.filterwarnings("error::la_neuron.LaNeuronWarning")

SIZE, BOX = (200, 100), (20, 20, 80, 60)
OWL = [[("owl", BOX)]]
LINE = "0 0.25 0.4 0.3 0.4"
RECTANGLE = {"x": 10, "y": 20, "width": 30, "height": 40}
MASK = np.zeros(SIZE[::-1], np.uint8)
MASK[20:60, 20:40] = MASK[30:40, 40:80] = 1


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return folder


def boxes_in(path, size=SIZE):
    images = read_truth(path).images
    return [[(box.label, tuple(round(at, 3) for at in box.place)) for box in each.boxes_on(size)] for each in images]


def judged_in(path):
    return [set(each.judged) for each in read_truth(path).images]


def zipped(folder):
    return shutil.make_archive(f"{folder}-zipped", "zip", folder)


def region(kind="rectanglelabels", label="owl", size=SIZE, **value):
    sides = {"original_width": size[0], "original_height": size[1], "from_name": kind, "to_name": "image"}
    return sides | {"id": f"{kind}{label}", "type": kind, "value": (value or RECTANGLE) | {kind: [label]}}


def task(name, regions, **data):
    done = [] if regions is None else [{"id": 1, "completed_by": 1, "result": regions}]
    return {"id": ord(name[0]), "data": {"image": f"/data/upload/1/0a1b2c3d-{name}"} | data, "annotations": done}


def converted(folder, tasks, format, controls=""):
    labels = '<RectangleLabels name="rectanglelabels" toName="image"><Label value="owl"/></RectangleLabels>'
    config = f'<View><Image name="image" value="$image"/>{labels}{controls}</View>'
    converter = Converter(config, str(folder), upload_dir=str(folder / "upload"), download_resources=False)
    converter.convert(str(write(folder, {"t.json": tasks}) / "t.json"), str(folder / format), format, is_dir=False)
    return folder / format


def exported(folder, format, *annotations):
    image = datumaro.Image.from_numpy(np.zeros((*SIZE[::-1], 3), np.uint8))
    item = datumaro.DatasetItem("a", media=image, annotations=list(annotations))
    datumaro.Dataset.from_iterable([item], categories=["owl"]).export(str(folder), format)
    return folder


def test_each_coco_file_of_a_folder_judges_its_own_classes(tmp_path):
    write_coco(tmp_path / "instances_cats.json", {"0.png": [("cat", BOX)], "1.png": [], "2.png": []}, ["cat", "owl"])
    write_coco(tmp_path / "dogs.json", {"0.png": [("dog", BOX)], "3.png": []}, ["dog"])
    images = {each.name: each for each in read_truth(tmp_path).images}
    assert {name: (each.judged, len(each.boxes)) for name, each in images.items()} == {
        "0.png": ({"cat", "owl", "dog"}, 2),
        "1.png": ({"cat", "owl"}, 0),
        "2.png": ({"cat", "owl"}, 0),
        "3.png": ({"dog"}, 0),
    }
    assert images["1.png"].judged is images["2.png"].judged


def test_a_task_judges_its_own_list_and_what_the_reviewer_added(tmp_path):
    tasks = [task("a.png", [], classes='["cat"]'), task("b.png", [region(), region(label="dog")], classes='["dog"]')]
    write(tmp_path, {"t.json": [*tasks, task("c.png", [region(label="cat")])]})
    assert judged_in(tmp_path / "t.json") == [{"cat", "owl"}, {"dog", "owl"}, {"cat", "owl"}]
    tasks = [task("a.png", [region()], classes='["cat"]')]
    assert judged_in(converted(tmp_path, tasks, "JSON_MIN")) == [{"cat", "owl"}]


@pytest.mark.parametrize(
    "classes",
    [
        {"classes.txt": "owl\ndog"},
        {"labels.txt": "__ignore__\nowl\ndog"},
        {"labelmap.txt": "# label:color_rgb:parts:actions\nowl:0,0,0::\ndog:1,1,1::"},
        {"labelmap.txt": "# label:color_rgb:parts:actions\nowl:::\ndog::head:"},
        {"label_config.xml": '<View><Labels><Label value="owl"/><Label value="dog"/></Labels></View>'},
    ],
)
def test_a_file_with_no_list_judges_that_of_its_folder_or_else_what_it_shows(tmp_path, classes):
    tasks = [task("a.png", [region()]), task("b.png", []) | {"predictions": [7, {"result": [region(label="cat")]}]}]
    folder = write(tmp_path / "set", {"t.json": tasks} | classes)
    assert judged_in(folder / "t.json") == [{"owl", "cat"}] * 2
    assert judged_in(folder) == judged_in(zipped(folder)) == [{"owl", "dog"}] * 2


def test_files_of_one_image_each_are_judged_together(tmp_path):
    write(tmp_path, {f"{name}.json": {"shapes": [{"label": name, "points": [BOX[:2], BOX[2:]]}]} for name in "ab"})
    write(tmp_path, {".ipynb_checkpoints/c.json": {"shapes": []}})
    assert judged_in(tmp_path) == [{"a", "b"}] * 2


@pytest.mark.parametrize("format", ["COCO", "YOLO"])
def test_label_studios_conversions_cannot_say_that_an_image_is_empty(tmp_path, format):
    folder = converted(tmp_path, [task("done.png", [region()]), task("waiting.png", None)], format)
    for given in (folder, zipped(folder)):
        [note] = read_truth(given).notes
        assert boxes_in(given) == OWL and note.startswith("1 of the images") and "waiting" in note


def test_label_studios_coco_has_upright_boxes_with_the_sideways_size(tmp_path):
    (exif := Image.Exif())[0x0112] = 6
    (tmp_path / "upload/1").mkdir(parents=True)
    Image.new("RGB", SIZE[::-1]).save(tmp_path / "upload/1/0a1b2c3d-a.jpg", exif=exif)
    ref, polygon = ImageRef("/a.jpg"), region("polygonlabels", points=[[10, 20], [40, 20], [40, 60]])
    truth = read_truth(converted(tmp_path, [task("a.jpg", [region()])], "COCO"))
    assert truth.images[0].size == SIZE[::-1]
    assert pair(truth, [ref], "results", {ref: SIZE})[ref].boxes_on(SIZE)[0].place == BOX
    control = '<PolygonLabels name="polygonlabels" toName="image"><Label value="owl"/></PolygonLabels>'
    with pytest.raises(InputError, match="EXIF"):
        pair(read_truth(converted(tmp_path, [task("a.jpg", [polygon])], "COCO", control)), [ref], "", {ref: SIZE})


def bitmask():
    Image.fromarray(np.dstack([MASK * 255] * 4)).save(file := io.BytesIO(), "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


@pytest.mark.parametrize(
    "regions",
    [
        [region("ellipselabels", x=25, y=40, radiusX=15, radiusY=20)],
        [region("ellipselabels", x=25, y=40, radiusX=10, radiusY=30, rotation=90)],
        [region("brushlabels", format="rle", rle=mask2rle(MASK * 255))],
        [region("bitmasklabels", imageDataURL=bitmask())],
        [region("vectorlabels", vertices=[{"x": 10, "y": 60}, {"x": 40, "y": 20}])],
        [region(), region("keypointlabels", "beak", x=20, y=30, width=1) | {"parentID": "rectanglelabelsowl"}],
        [region(), {"type": "choices", "value": {"choices": ["day"]}}, {"type": "relation", "labels": ["eats"]}],
    ],
)
def test_label_studios_shapes(tmp_path, regions):
    assert boxes_in(write(tmp_path, {"t.json": [task("a.png", regions)]})) == OWL


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        (region("starlabels", rays=5), "cannot be read (starlabels)"),
        (region("rectangle", x=1, y=1, width=1, height=1), "no label"),
        (region(label="cat") | {"to_name": "second"}, "another image"),
    ],
)
def test_a_task_that_is_not_read_whole_is_left_out(tmp_path, other, cause):
    write(tmp_path, {"t.json": [task("a.png", [region()]), task("b.png", [region(), other])]})
    assert boxes_in(tmp_path) == OWL and cause in read_truth(tmp_path).notes[0]


def cvat(*images, meta=""):
    tags = (f'<image name="frame_{n:06}" task_id="{n}">{shapes}</image>' for n, shapes in enumerate(images))
    return {"annotations.xml": f"<annotations><meta>{meta}</meta>{''.join(tags)}</annotations>"}


CORNERS = zip(
    ("tl1", "bl1", "tr1", "br1", "tl2", "bl2", "tr2", "br2"),
    (20, 20, 70, 70, 30, 30, 80, 80),
    (30, 60) * 2 + (20, 50) * 2,
    strict=True,
)


@pytest.mark.parametrize(
    "shapes",
    [
        '<ellipse label="owl" cx="50" cy="40" rx="20" ry="30" rotation="90"/>',
        '<polyline label="owl" points="20,60;50,20;80,30"/><tag label="day"/>',
        '<cuboid label="owl" {}/>'.format(" ".join(f'x{key}="{x}" y{key}="{y}"' for key, x, y in CORNERS)),
        '<skeleton label="owl"><points points="20,20"/><points points="80,60"/>'
        '<points points="0,0" outside="1"/></skeleton>',
        '<polygon label="owl" group_id="1" points="20,20;30,20;30,30"/>'
        '<mask label="owl" group_id="1" left="70" top="50" width="10" height="10"/>',
    ],
)
def test_cvats_shapes(tmp_path, shapes):
    write(tmp_path, cvat(shapes, f'{shapes}<star label="owl"/>'))
    assert boxes_in(tmp_path) == OWL and "cannot be read (star)" in read_truth(tmp_path).notes[0]


@pytest.mark.parametrize("videos", [["lane.mp4"] * 2, ["lane.mp4", "yard.MOV"]])
def test_cvats_frames_are_those_of_its_source(tmp_path, videos):
    tasks = "".join(f"<task><id>{n}</id><source>{name}</source></task>" for n, name in enumerate(dict.fromkeys(videos)))
    refs = [ImageRef(f"/{name}", None, f".frame{n:06}") for name in ("lane.mp4", "yard.MOV") for n in range(2)]
    pairs = pair(read_truth(write(tmp_path, cvat("", "", meta=tasks))), refs, "results")
    assert [ref.path + ref.part for ref in pairs] == [f"/{name}.frame{n:06}" for n, name in enumerate(videos)]


def test_cvats_masks_are_no_crowds_and_a_file_of_crowds_says_so(tmp_path):
    for name, attributes in (("cvat", {"occluded": False}), ("other", {})):
        truth = read_truth(
            exported(tmp_path / name, "coco_instances", datumaro.Mask(MASK, label=0, attributes=attributes))
        )
        assert [box.is_crowd for box in truth.images[0].boxes] == [name == "other"]
        assert ["crowds" in note for note in truth.notes] == [True] * (name == "other")


RLE = coco_mask.encode(np.asfortranarray(MASK))


@pytest.mark.parametrize(
    "changes",
    [
        {"bbox": [], "segmentation": [[20, 20, 30, 20, 30, 30], [70, 50, 80, 50, 80, 60]]},
        {"bbox": None, "segmentation": RLE | {"counts": RLE["counts"].decode()}},
        {"bbox": [0, 0, 0, 0], "keypoints": [20, 20, 2, 0, 0, 0, 80, 60, 1]},
        {"category_id": "1", "image_id": "1", "iscrowd": 0.0, "segmentation": None},
    ],
)
def test_cocos_other_spellings(tmp_path, changes):
    assert boxes_in(write_coco(tmp_path / "t.json", {"a.png": [("owl", BOX, changes)]}, ["owl"], SIZE)) == OWL


def test_a_class_has_a_name_though_it_may_be_typed_wide(tmp_path):
    wide = "\uff4f\uff57\uff4c"
    truth = read_truth(write_coco(tmp_path / "t.json", {"a.png": [(wide, BOX)], "b.png": [("", BOX)]}, [wide, ""]))
    assert [class_finder(["owl"])(box.label) for image in truth.images for box in image.boxes] == ["owl"]
    assert "no label, such as 'b.png'" in truth.notes[0]


def test_labelmes_pieces_are_one_object_but_a_track_of_rectangles_is_not(tmp_path):
    def shape(kind, points, label="owl", **more):
        return {"label": label, "shape_type": kind, "points": points, "group_id": 0} | more

    pieces = [shape("polygon", [[20, 20], [30, 20], [30, 30]]), shape("mask", [[70, 50], [80, 60]])]
    whole = [shape(kind, [BOX[:2], BOX[2:]], difficult=True, description="hoo") for kind in ("rectangle", "line")]
    write(tmp_path, {"a.json": {"shapes": [*pieces, *whole, shape("polygon", [[1, 1], [9, 9]], "__ignore__")]}})
    assert [box[:4] for box in read_truth(tmp_path).images[0].boxes] == [
        ("owl", BOX, False, ""),
        *[("owl", BOX, True, "hoo")] * 2,
    ]


def test_vocs_parts_and_turned_boxes(tmp_path):
    box = "<bndbox><xmin>30</xmin><ymin>10</ymin><xmax>70</xmax><ymax>70</ymax></bndbox>"
    turn = "<attributes><attribute><name>rotation</name><value>90</value></attribute></attributes>"
    shapes = [
        f"{box}{turn}<part><name>head</name>{box}</part>",
        f"<robndbox><cx>50</cx><cy>40</cy><w>40</w><h>60</h><angle>{np.pi / 2}</angle></robndbox>",
        "<polygon><x1>20</x1><y1>20</y1><x2>80</x2><y2>60</y2></polygon>",
    ]
    objects = "".join(f"<object><name> owl\n</name>{each}</object>" for each in shapes)
    write(tmp_path, {"a.XML": f"<annotation>{objects}</annotation>"})
    assert boxes_in(tmp_path) == [[("owl", BOX), ("head", (30, 10, 70, 70)), ("owl", BOX), ("owl", BOX)]]


@pytest.mark.parametrize(("format", "name"), [("label_me", "MIT's LabelMe"), ("mot_seq_gt", "MOT format")])
def test_formats_that_are_not_read_are_named(tmp_path, format, name):
    with pytest.raises(InputError, match=name):
        read_truth(exported(tmp_path, format, datumaro.Bbox(1, 1, 5, 5, label=0)))


def test_a_yolo_set_takes_no_names_from_a_stranger(tmp_path):
    files = {"classes.txt": "dog", "data.yaml": "val: elsewhere\nnames: [dog]", "set/labels/val/a.txt": LINE}
    folder = write(tmp_path, files) / "set"
    with pytest.raises(InputError, match="has no name"):
        read_truth(folder)
    write(folder, {"owls.yaml": "val: images/val\nnames: [owl]", "hyp.yaml": "lr0: 0.01"})
    assert boxes_in(folder) == boxes_in(folder / "labels") == boxes_in(folder / "labels/val") == OWL
    with pytest.raises(InputError, match="name different classes"):
        read_truth(write(folder, {"cats.yaml": "names: [cat]"}))
    other = write(tmp_path / "x", {"classes.txt": "owl", "labels/val/a.txt": LINE})
    assert boxes_in(other / "labels") == boxes_in(other / "labels/val") == OWL


@pytest.mark.parametrize(
    "paths", ["path: {}\nval: images/val", "path: ../set\nval: images/val", "val: {}/images/val", "val: val.txt"]
)
def test_a_copy_of_a_yolo_set_is_read_and_not_its_original(tmp_path, paths):
    original = write_grey(tmp_path / "set/images/val/a.png", 1).parents[2]
    files = {"data.yaml": f"{paths.format(original)}\nnames: [owl]", "val.txt": f"{original}/images/val/a.png"}
    copy = shutil.copytree(write(original, files | {"labels/val/a.txt": ""}), tmp_path / "fixed")
    write(copy, {"labels/val/a.txt": LINE})
    assert boxes_in(copy) == boxes_in(copy / "data.yaml") == boxes_in(zipped(copy)) == OWL


def test_a_yaml_that_is_given_may_lead_to_a_set_elsewhere(tmp_path):
    write(tmp_path, {"configs/owls.yaml": "path: ../set\nval: images/val\nnames: [owl]", "set/labels/val/a.txt": LINE})
    assert boxes_in(tmp_path / "configs/owls.yaml") == OWL


def test_cvats_yolo_lists_an_emptied_image_and_an_unlabelled_split_is_not_empty(tmp_path):
    files = {"data.yaml": "names: {0: owl}\npath: .\ntrain: train.txt\ntest: images/test", "labels/train/a.txt": LINE}
    folder = write(tmp_path / "set", files | {"train.txt": "data/images/train/a.png\ndata/images/train/b.png\n"})
    write_grey(folder / "images/test/c.png", 1)
    assert boxes_in(zipped(folder)) == [*OWL, []]
    assert "a split that has no labels" in read_truth(folder).notes[-1]


@pytest.mark.parametrize(
    ("line", "more"),
    [
        (f"{LINE} 0.2 0.3 2 0.25 0.3 2", ""),
        (f"{LINE} 0 0 0 0 0 0", ""),
        (f"{LINE} 0.2 0.3 1", ""),
        (f"{LINE} 0.9 0.9 0.25 0.3", "kpt_shape: [2, 2]"),
        ("0 0.1 0.4 0.25 0.2 0.4 0.4 0.25 0.6", ""),
        ("0 0.1 0.4 0.25 0.2 0.4 0.4 0.25 0.6 0.2 0.5", ""),
    ],
)
def test_yolos_poses_and_outlines(tmp_path, line, more):
    assert boxes_in(write(tmp_path, {"pose.yaml": f"names: [owl]\n{more}", "labels/a.txt": line})) == OWL


def test_aliases_are_read_unless_they_nest_without_bound(tmp_path):
    write(tmp_path, {"data.yaml": "train: &a images\nval: *a\nnc: 2\nnames: [owl]", "labels/a.txt": LINE})
    assert boxes_in(tmp_path) == OWL and "says nc: 2" in read_truth(tmp_path).notes[0]
    nested = "a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1},' * 9}]\n" for n in range(1, 10))
    for keys in ("names: *a9", "names: [owl]\nval: *a9"):
        with pytest.raises(InputError, match="its aliases stand for"):
            read_truth(write(tmp_path, {"data.yaml": nested + keys}))


def test_a_class_with_a_control_character_goes_through_xml(tmp_path):
    classes = ["\x1b[32mball", "\x07[32mball"]
    saved = write_saved(tmp_path, [found(Detection(classes[1], (1, 1, 9, 9), 0.9, 1), classes=classes)])
    export_results(saved, tmp_path / "review", "label-studio")
    labels = [each.get("value") for each in ElementTree.parse(tmp_path / "review/label_config.xml").iter("Label")]
    assert list(map(class_finder(classes), labels)) == classes
    [shown] = json.loads((tmp_path / "review/tasks.json").read_text())[0]["predictions"][0]["result"]
    assert shown["value"]["rectanglelabels"] == labels[1:]


def test_cvat_finds_a_track_id_among_the_attributes():
    assert _annotation(Detection("owl", BOX, class_id=0, track_id=4), "owl")["attributes"] == {"track_id": 4}
