"""Masks in exports: the formats, the cache, and people's outlines."""

import base64
import csv
import io
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import cv2
import datumaro
import numpy as np
import pytest
from label_studio_sdk.converter.brush import mask2rle
from PIL import Image
from pycocotools.coco import COCO

from la_neuron import Detection, InputError, SettingsError, StorageError, detect_dataset, export_results, read_results
from la_neuron.core.results.masks import Mask
from la_neuron.core.storage.files import sha256_of
from la_neuron.core.storage.text import json_line
from la_neuron.datasets.formats.outlines import polygon_of, rotated_box_of
from la_neuron.datasets.formats.readers import read_truth
from la_neuron.datasets.saved.result_file import Line, Origin
from tests.support.media import write_pages, write_video_that_loses_frames
from tests.support.sam import BLANK, ELL, LOOSE, SIZE, TIGHT, picture
from tests.support.saved import found, write_coco

TRIANGLE = [20.25, 10.5, 60.0, 10.5, 40.0, 50.125]


def cat(place=LOOSE, confidence=0.9):
    return Detection("cat", place, confidence, 0)


def write_run(folder, *images, **fields):
    """Each image is its detections."""
    (folder / "data").mkdir(exist_ok=True)
    with (folder / "r.jsonl").open("wb") as file:
        for number, detections in enumerate(images):
            picture(ground=255 - number).save(path := folder / "data" / f"{number}.png")
            origin = Origin(image=path.name, path=str(path), sha256=sha256_of(path))
            file.write(json_line(Line(origin, found(*detections, image_size=SIZE, **fields)).to_dict()))
    return folder / "r.jsonl"


def exported(run, name="set.json", format=None, **options):
    """Its path, and its warnings."""
    accounts = []
    export_results(run, run.parent / name, format, on_account=accounts.append, **options)
    return run.parent / name, "\n".join(accounts[0].warnings())


def annotations(run, **options):
    return json.loads(exported(run, **options)[0].read_text())["annotations"]


def labels_in(folder):
    return [line for file in sorted(folder.glob("labels/*/*.txt")) for line in file.read_text().splitlines()]


def filled(corners):
    """At the pixels' centres, as a trainer fills it."""
    return cv2.fillPoly(np.zeros((SIZE[1] * 8, SIZE[0] * 8), np.uint8), [np.int32(corners * 8)], 1)[4::8, 4::8] > 0


def iou(first, second):
    return (first & second).sum() / (first | second).sum()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_pycocotools_and_cvat_read_the_masks(sam, cli, tmp_path):
    run = write_run(tmp_path, [cat()], [])
    assert cli("export", run, "--out", tmp_path / "a.json", "--masks", "--mask-model", "my/sam")[0] == 0
    coco = COCO(tmp_path / "a.json")
    [each] = coco.anns.values()
    assert (coco.annToMask(each) == ELL).all() and (each["area"], each["iscrowd"]) == (ELL.sum(), 0)
    assert each["bbox"] == [17, 8, 45, 45] and sam.models == ["my/sam"]
    items = datumaro.Dataset.import_from(str(exported(run, "cvat", "cvat", masks=True)[0]), "coco_instances")
    assert np.array_equal([each.image for item in items for each in item.annotations if hasattr(each, "image")], [ELL])


def test_tightening_works_in_any_format_and_never_moves_a_box_far(sam, tmp_path):
    run = write_run(tmp_path, [cat(), cat(BLANK), cat((0.0, 0.0, 80.0, 64.0))])
    table, said = exported(run, "a.csv", tighten=True, masks=True)
    rows = csv.DictReader(table.read_text().splitlines())
    assert [tuple(float(row[key]) for key in ("x1", "y1", "x2", "y2")) for row in rows] == [
        TIGHT,
        BLANK,
        (0, 0, 80, 64),
    ]
    assert (
        "not tightened, as SAM's mask does not fit them: 2 (the first: 0.png)" in said and "no place for masks" in said
    )
    assert [each["segmentation"] for each in annotations(run, tighten=True)] == [[]] * 3
    assert [each["area"] for each in annotations(run, masks=True)] == [ELL.sum(), 600, ELL.sum()]
    assert "the whole box is their mask: 1 " in exported(run, masks=True)[1]
    with pytest.raises(SettingsError, match="needs --masks"):
        exported(run, mask_model="my/sam")


def test_points_become_boxes_but_a_broken_box_does_not(sam, tmp_path):
    run = write_run(tmp_path, [cat((25.0, 20.0))])
    assert [each["bbox"] for each in annotations(run, masks=True)] == [[20, 10, 40, 40]]
    assert len(labels_in(exported(run, "seg", "yolo-seg")[0])) == 1
    run = write_run(tmp_path, [cat(), cat(TIGHT)], [cat((26.0, 20.0))])
    assert "points in place of boxes: 1" in exported(run, masks=True)[1] and sam.prompts == 3


@pytest.mark.parametrize("logit", [-1.0, 1.0], ids=["nothing", "background"])
def test_a_point_with_no_mask_keeps_its_image_out_of_a_training_set(sam, tmp_path, monkeypatch, logit):
    run = write_run(tmp_path, [cat((25.0, 20.0))], [])
    monkeypatch.setattr(sam, "encode", lambda _: np.full((256, 256), logit))
    assert "points in place of boxes: 1" in exported(run, masks=True)[1]


def test_drawings_show_masks(sam, tmp_path):
    folder, _ = exported(write_run(tmp_path, [cat()]), "drawn", "images", masks=True)
    red, green, _ = Image.open(next(folder.rglob("*.jpg"))).getpixel((3 * 40, 3 * 45))
    assert red > green + 50


def test_no_mask_is_computed_twice_or_for_what_is_left_out(sam, tmp_path):
    whole = Detection("cat", (0, 0, *SIZE), 0.9, 0, whole_image=True)
    run = write_run(tmp_path, [cat(), cat(TIGHT, 0.2)], [cat()], [cat()], [whole])
    sam.dies_after = 2
    with pytest.raises(KeyboardInterrupt):
        exported(run, "seg", "yolo-seg", min_confidence=0.5)
    sam.dies_after = None
    exported(run, "seg", "yolo-seg", min_confidence=0.5)
    assert sam.prompts == 3
    first = annotations(run, masks=True)
    assert sam.prompts == 4
    sam.models.clear()
    moved = (tmp_path / "data").rename(tmp_path / "moved")
    exported(run, "obb", "yolo-obb", images=moved, tighten=True)
    assert annotations(run, masks=True, keep_missing=True) == first and sam.models == []
    with pytest.raises(InputError, match="missing or have changed: 3"):
        exported(run, masks=True, keep_missing=True, mask_model="other/sam")
    exported(run, masks=True, images=moved, mask_model="other/sam")
    assert sam.prompts == 8


def test_each_page_has_its_own_masks(sam, tmp_path):
    pages = [ELL, np.roll(ELL, 1, axis=0)]
    path = write_pages(tmp_path / "a.tif", [picture(each) for each in pages])
    origins = [Origin(image=path.name, path=str(path), sha256=sha256_of(path), page=page, parts=2) for page in (1, 2)]
    (run := tmp_path / "r.jsonl").write_bytes(
        b"".join(json_line(Line(each, found(cat(), image_size=SIZE)).to_dict()) for each in origins)
    )
    assert np.array_equal(
        [Mask.from_coco(each["segmentation"]).pixels() for each in annotations(run, masks=True)], pages
    )


def test_exports_share_the_cache_and_a_damaged_one_is_named(sam, tmp_path):
    run = write_run(tmp_path, *[[cat()]] * 6)
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda name: annotations(run, name=name, masks=True), ["a.json", "b.json"])
    assert first == second and len(first) == 6
    (tmp_path / "cache/la-neuron/masks.sqlite").write_text("damaged " * 99)
    with pytest.raises(StorageError, match=r"masks\.sqlite.*Delete it"):
        exported(run, masks=True)


def test_one_polygon_holds_pieces_and_holes():
    pixels = ELL.copy()
    pixels[5:60, 80:128], pixels[20:40, 90:110], pixels[25:35, 95:105] = True, False, True
    corners = polygon_of(Detection("", TIGHT, mask=Mask.from_pixels(pixels)), SIZE)
    assert iou(filled(corners), pixels) > 0.995  # OpenCV draws the cuts as thin lines
    jutting = Mask(SIZE, polygons=((-20, 0, 20, 0, -20, 40),))
    assert sorted(polygon_of(Detection("", TIGHT, mask=jutting), SIZE).tolist()) == [[0, 0], [0, 20], [20, 0]]


def test_a_rotated_box_fits_its_mask_and_stays_in_the_image():
    corners = np.array([[40, 4], [100, 44], [92, 56], [32, 16]])
    box = rotated_box_of(Detection("", TIGHT, mask=Mask.from_pixels(filled(corners))), SIZE)
    assert all(np.abs(box - each).max(axis=1).min() < 1.5 for each in corners)
    cut = rotated_box_of(Detection("", TIGHT, mask=Mask.from_pixels(filled(corners - [0, 15]))), SIZE)
    assert cut.shape == (4, 2) and cut.min() == 0


@pytest.mark.parametrize("format", ["coco", "cvat", "yolo-seg", "yolo-obb"])
def test_our_own_masks_come_back_unchanged_as_corrections(sam, tmp_path, format):
    def shapes(folder):
        files = (json.loads(each.read_text()) for each in folder.rglob("[!.]*.json"))
        return labels_in(folder) or [each["segmentation"] for file in files for each in file["annotations"]]

    run = write_run(tmp_path, [cat()])
    first, _ = exported(run, "first", format, masks=True)
    shutil.rmtree(tmp_path / "cache")
    second, _ = exported(run, "second", format, masks=True, corrections=first)
    assert shapes(first) == shapes(second) != [] and sam.prompts == 1
    if format == "yolo-seg":
        assert (filled(np.array(shapes(first)[0].split()[1:], float).reshape(-1, 2) * SIZE) == ELL).all()


def test_polygons_stay_as_drawn_and_a_corrected_box_gets_its_own_mask(sam, tmp_path):
    run, box = write_run(tmp_path, [cat()]), (18, 9, 61, 52)
    crossing = [[20, 10, 22, 10, 60, 50], [60, 10, 58, 10, 20, 50]]
    drawn = [("cat", TIGHT, {"segmentation": [each]}) for each in (TRIANGLE, *crossing)]
    fixes = write_coco(tmp_path / "fixes.json", {"0.png": [*drawn, ("cat", box)]}, ["cat"], SIZE)
    polygons = [[each] for each in (TRIANGLE, *crossing)]
    assert [each["segmentation"] for each in annotations(run, corrections=fixes)] == [*polygons, []] and not sam.models
    *kept, own = annotations(run, corrections=fixes, masks=True, tighten=True, classes="pet=cat,pet=dog")
    assert [each["segmentation"] for each in kept] == polygons and kept[0]["area"] == pytest.approx(787.5469)
    assert (own["bbox"], own["area"], sam.prompts) == ([18, 9, 43, 43], ELL.sum(), 1)
    assert [box.mask for box in read_truth(fixes).images[0].boxes] == [None] * 4  # as scoring reads it


def test_a_persons_outline_outlives_a_box_of_a_merged_class(tmp_path):
    run = write_run(tmp_path, [Detection("dog", LOOSE, 0.9, 1)])
    fixes = write_coco(
        tmp_path / "fixes.json", {"0.png": [("cat", TIGHT, {"segmentation": [TRIANGLE]})]}, ["cat"], SIZE
    )
    assert [each["segmentation"] for each in annotations(run, corrections=fixes, classes="pet=cat,pet=dog")] == [
        [TRIANGLE]
    ]


def png(image):
    image.save(buffer := io.BytesIO(), "PNG")
    return base64.b64encode(buffer.getvalue()).decode()


def in_cvat(shapes):
    return "a.xml", f'<annotations><image name="0.png" width="64" height="32">{shapes}</image></annotations>'


def in_labelme(kind, points, **more):
    shape = {"label": "cat", "shape_type": kind, "points": points} | more
    return "0.json", json.dumps({"shapes": [shape], "imageWidth": 64, "imageHeight": 32})


def in_studio(**value):
    region = {"original_width": 64, "original_height": 32, "value": value | {"labels": ["cat"]}}
    return "a.json", json.dumps([{"data": {"image": "/0.png"}, "annotations": [{"result": [region]}]}])


def in_coco(**more):
    images, box = [{"id": 1, "file_name": "0.png", "width": 64, "height": 32}], {"image_id": 1, "category_id": 1}
    return "a.json", json.dumps(
        {"images": images, "categories": [{"id": 1, "name": "cat"}], "annotations": [box | more]}
    )


HALF, (ROWS, COLUMNS) = ELL[::2, ::2], np.mgrid[:64, :128] + 0.5
CORNERS = np.array([[10, 5], [15, 5], [15, 20], [30, 20], [30, 25], [10, 25]])
UPRIGHT, DISC = filled(np.array([[30, 10], [50, 10], [50, 50], [30, 50]])), np.hypot(COLUMNS - 40, ROWS - 30) < 20
OVAL = np.hypot(2 * (COLUMNS - 40), ROWS - 30) < 20
BRUSH = '<mask label="cat" group_id="1" left="10" top="{}" width="20" height="{}" rle="{}"/>'
DRAWN = {  # on a copy of half the size
    "cvat polygon": (in_cvat('<polygon label="cat" points="10,5;15,5;15,20;30,20;30,25;10,25"/>'), ELL),
    "cvat brush": (in_cvat(BRUSH.format(5, 20, "0, " + "5, 15, " * 15 + "100")), ELL),
    "cvat group": (
        in_cvat(BRUSH.format(20, 5, "0, 100") + '<polygon label="cat" group_id="1" points="10,5;15,5;15,20;10,20"/>'),
        ELL,
    ),
    "cvat box": (in_cvat('<box label="cat" xtl="10" ytl="10" xbr="30" ybr="20" rotation="90"/>'), UPRIGHT),
    "cvat ellipse": (in_cvat('<ellipse label="cat" cx="20" cy="15" rx="10" ry="5" rotation="90"/>'), OVAL),
    "cvat coco": (
        in_coco(segmentation=Mask.from_pixels(HALF).to_coco(), iscrowd=1, attributes={"occluded": False}),
        ELL,
    ),
    "coco box": (in_coco(bbox=[10, 10, 20, 10], attributes={"rotation": 90}), UPRIGHT),
    "labelme polygon": (in_labelme("polygon", CORNERS.tolist()), ELL),
    "labelme circle": (in_labelme("circle", [[20, 15], [30, 15]]), DISC),
    "labelme mask": (
        in_labelme("mask", [[10, 5], [29, 24]], mask=png(Image.fromarray(np.uint8(HALF[5:25, 10:30])))),
        ELL,
    ),
    "studio polygon": (in_studio(points=(CORNERS / [0.64, 0.32]).tolist()), ELL),
    "studio brush": (in_studio(rle=mask2rle(np.uint8(HALF) * 255)), ELL),
    "studio box": (in_studio(x=25 / 0.64, y=5 / 0.32, width=20 / 0.64, height=10 / 0.32, rotation=90), UPRIGHT),
    "studio ellipse": (in_studio(x=20 / 0.64, y=15 / 0.32, radiusX=5 / 0.64, radiusY=10 / 0.32), OVAL),
    "yolo": (("0.txt", "0 " + " ".join(map(str, (CORNERS / [64, 32]).flat))), ELL),
}


@pytest.mark.parametrize(("file", "pixels"), DRAWN.values(), ids=DRAWN)
def test_every_reader_keeps_what_was_drawn(tmp_path, file, pixels):
    (folder := tmp_path / "fixes").mkdir()
    (folder / file[0]).write_text(file[1])
    [each] = annotations(write_run(tmp_path, [cat()]), corrections=folder)
    drawn = each["segmentation"]
    kept = Mask.from_coco(drawn).pixels() if isinstance(drawn, dict) else filled(np.reshape(drawn, (-1, 2)))
    assert iou(kept, pixels) > 0.98 and each["area"] == pytest.approx(pixels.sum(), rel=0.02)
    assert read_truth(folder, {"cat": 0}).images[0].boxes[0].mask is None


@pytest.mark.parametrize(
    "segmentation",
    [
        [[1, 2, 3, 4, 5, 6, 7]],
        [["a"] * 6],
        {"size": [2, 2], "counts": [9]},
        {"size": [2**20] * 2, "counts": [0, 2**40]},
    ],
)
def test_a_damaged_outline_is_refused(tmp_path, segmentation):
    fixes = write_coco(tmp_path / "fixes.json", {"0.png": [("cat", TIGHT, {"segmentation": segmentation})]})
    with pytest.raises(InputError, match=r"cannot read the annotations in .*fixes\.json"):
        exported(write_run(tmp_path, [cat()]), corrections=fixes)


def test_a_frame_of_the_same_number_and_another_time_has_its_own_mask(sam, tmp_path, reader):
    frames = [picture(np.roll(ELL, 4 * (number % 10), axis=1)) for number in range(54)]
    path = write_video_that_loses_frames(tmp_path / "v.mp4", frames)

    def left_edge(**paging):
        detect_dataset(reader, path, "cat", out=(run := tmp_path / f"{len(paging)}.jsonl"), stride=50, **paging)
        [line] = [each for each in read_results(run) if each.origin.frame == 50]
        run.write_bytes(json_line(Line(line.origin, found(cat((10.0, 5.0, 80.0, 55.0)), image_size=SIZE)).to_dict()))
        return Mask.from_coco(annotations(run, masks=True, partial=True)[0]["segmentation"]).bounds()[0]

    assert [left_edge(start=5), left_edge()] == [20, 28]


@pytest.mark.parametrize("box", [[90, 10, 30, 20], [40, 8, 45, 45], [18, 9, 14, 43]], ids=["far", "moved", "shrunk"])
def test_a_box_that_was_corrected_without_its_outline_loses_that(sam, tmp_path, box):
    run = write_run(tmp_path, [cat()])
    own, _ = exported(run, "own.json", masks=True)
    document = json.loads(own.read_text())
    document["annotations"][0]["bbox"] = box
    (fixes := tmp_path / "fixes.json").write_text(json.dumps(document))
    assert [each["segmentation"] for each in annotations(run, corrections=fixes)] == [[]]
    assert [each["bbox"] for each in annotations(run, corrections=fixes, masks=True)] == [box] and sam.prompts == 2


@pytest.mark.parametrize("box", [LOOSE, (0.0, 0.0, 120.0, 64.0), (28.0, 18.0, 52.0, 42.0), BLANK])
def test_any_mask_of_sams_fits_its_own_box(sam, tmp_path, box):
    run = write_run(tmp_path, [cat(box)])
    [first] = annotations(run, name="own.json", masks=True)
    assert [each["segmentation"] for each in annotations(run, corrections=tmp_path / "own.json")] == [
        first["segmentation"]
    ]


def test_a_persons_point_becomes_a_box_only_where_no_point_fits(sam, tmp_path):
    run, (name, text) = write_run(tmp_path, [cat()]), in_labelme("point", [[12.5, 10]])
    (fixes := tmp_path / name).write_text(text)
    [row] = csv.DictReader(exported(run, "a.csv", corrections=fixes, tighten=True)[0].read_text().splitlines())
    assert [row[key] for key in ("x1", "y1", "x2", "y2")] == ["25.0", "20.0", "", ""]
    assert [each["bbox"] for each in annotations(run, corrections=fixes, tighten=True)] == [[20, 10, 40, 40]]
