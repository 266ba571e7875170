"""Finding each labelled image among a run's: by contents first, and by name only where that is clear."""

import hashlib
import shutil
import time

import pytest

from la_neuron import InputError
from la_neuron.core.storage.files import sha256_of
from la_neuron.datasets.formats.pairing import ImageRef, exported_stem, pair
from la_neuron.datasets.formats.readers import read_truth
from la_neuron.datasets.formats.truth import TrueBox, TrueImage, TruthSet
from tests.support.folders import write_grey
from tests.support.saved import write_coco

ROBOFLOW = "_png.rf.0123456789abcdef0123456789abcdef.jpg"
A, B = (hashlib.sha256(each).hexdigest() for each in (b"a", b"b"))


def named(*names):
    return TruthSet([TrueImage(name, []) for name in names])


def paired(truth, *refs, sizes=None):
    refs = [ImageRef(each) if isinstance(each, str) else each for each in refs]
    return {image.name: ref.path + ref.part for ref, image in pair(truth, refs, "results", sizes).items()}


def ref_of(path):
    return ImageRef(str(path), sha256_of(path))


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("a/1.jpg", "/data/a/1.jpg"),
        ("C:\\photos\\b\\1.jpg", "/data/b/1.jpg"),
        ("labels/b/1.txt", "/data/b/1.jpg"),
        ("elsewhere/2.png", "/data/a/2.png"),
        (f"2{ROBOFLOW}", "/data/a/2.png"),
        ("/data/upload/3/0a1b2c3d-3.png", "/data/a/3.png"),
        ("/data/upload/3/83749201-3.png", "/data/a/3.png"),
        ("/data/upload/3/0a1b2c3d-20260101-3.png", "/data/a/20260101-3.png"),
        ("labels/4e5f6a7b__0a1b2c3d-3.txt", "/data/a/3.png"),
        ("/data/local-files/?d=photos/b%2F1.jpg", "/data/b/1.jpg"),
        (f"0a1b2c3d-3{ROBOFLOW}", "/data/a/3.png"),
        ("0a1b2c3d-yard_cam_3.png", "/yard cam 3.png"),
        ("0a1b2c3d-gate_2.png", "/gate (2).png"),
        ("0a1b2c3d-h%C3%A9ron.txt", "/héron.png"),
        ("he\u0301ron.png", "/héron.png"),
        (f"h-ron{ROBOFLOW}", "/héron.png"),
        (f"heron{ROBOFLOW}", "/héron.png"),
        (f"shot-9-41-07{ROBOFLOW}", "/shot 9.41.07.png"),
        ("shot 9.41.07", "/shot 9.41.07.png"),
        ("a.pdf.page0002", "/a.pdf.page0002"),
        ("a.pdf.page0002.png", "/a.pdf.page0002"),
    ],
)
def test_an_image_is_found_by_its_name_and_folders(name, path):
    paths = [f"/data/{each}" for each in ("a/1.jpg", "b/1.jpg", "a/2.jpg", "a/2.png", "a/3.png", "a/20260101-3.png")]
    paths += ["/yard cam 3.png", "/gate (2).png", "/héron.png", "/shot 9.41.07.png"]
    pages = [ImageRef("/a.pdf", A, f".page000{number}") for number in (1, 2)]
    assert paired(named(name), *paths, *pages) == {name: path}


@pytest.mark.parametrize(
    ("names", "paths", "cause"),
    [
        (["x.jpg"], ["/a/1.jpg"], "have no results, such as 'x.jpg'"),
        (["1.jpg"], ["/a/1.jpg", "/b/1.jpg"], "share a name.*'/a/1.jpg', '/b/1.jpg'"),
        (["1.txt"], ["/1.jpg", "/1.png"], "share a name"),
        (["0a1b2c3d-a_b.png"], ["/a b.png", "/a_b.png"], "share a name"),
        ([f"a{ROBOFLOW}", f"a{ROBOFLOW.replace('0', '1')}"], ["/a.png"], "share a name"),
        (["a_b.png"], ["/a b.png"], "have no results"),
        (["20260101-3.png"], ["/3.png"], "have no results"),
        (["0a1b2c3d-1-11.png"], ["/11-1.png"], "have no results"),
        (["0a1b2c3d-猫.png"], ["/犬.png"], "have no results"),
        ([f"a{ROBOFLOW}"], ["/b.png"], "have no results"),
        (["train2017/1.jpg"], ["/set/test/images/1.jpg"], "another split"),
        (["train/labels/1.txt"], ["/set/test/images/1.jpg"], "another split"),
        ([f"train/1{ROBOFLOW}"], ["/set/test/1.png"], "another split"),
        (["frame_000000.PNG"], ["/lane.mp4"], r"like clip\.mp4\.frame000030"),
        ([f"a-{B[:12]}.png"], [ImageRef("/a.png", A)], "have changed since their export"),
    ],
)
def test_a_name_that_could_be_another_images_is_refused(names, paths, cause):
    with pytest.raises(InputError, match=f"{cause}.*no image is left"):
        paired(named(*names), *paths)


def test_folders_tell_namesakes_apart():
    assert paired(truth := named("camA/images/1.jpg"), "/camB/images/1.jpg")
    assert "'camA/images/1.jpg' is taken for '/camB/images/1.jpg'" in truth.notes[0]
    assert paired(truth := named("a/1.jpg", "b/2.jpg"), "/a/1.jpg", "/a/2.jpg") == {"a/1.jpg": "/a/1.jpg"}
    assert "in another folder" in truth.notes[0]
    assert paired(named("valid/labels/1.txt"), "/set/images/val/1.jpg", "/set/images/train/1.jpg") == {
        "valid/labels/1.txt": "/set/images/val/1.jpg"
    }
    assert paired(named("1.jpg", "sub/1.jpg"), "/a/sub/1.jpg", "/a/1.jpg") == {
        "1.jpg": "/a/1.jpg",
        "sub/1.jpg": "/a/sub/1.jpg",
    }


@pytest.mark.parametrize("file", ["train/_annotations.coco.json", "annotations/instances_train2017.json"])
def test_the_split_may_be_only_in_the_files_own_place(tmp_path, file):
    write_coco(tmp_path / "set" / file, {"0.png": []})
    for given in (
        tmp_path / "set" / file,
        tmp_path / "set",
        shutil.make_archive(tmp_path / "z", "zip", tmp_path / "set"),
    ):
        assert paired(read_truth(given), "/data/test/0.png", "/data/train/0.png") == {"0.png": "/data/train/0.png"}
        with pytest.raises(InputError, match="another split"):
            paired(read_truth(given), "/data/test/0.png")


@pytest.mark.parametrize("spelling", ["{}.png", "train/0a1b2c3d-{}.png", "{}" + ROBOFLOW, "{} (1).txt"])
def test_our_names_pair_by_their_hash_alone(spelling):
    stem = exported_stem(ImageRef("/old/my clip.mp4", A, ".frame000030"))
    assert stem == f"my_clip-{A[:12]}-frame000030"
    refs = [ImageRef("/old/my clip.mp4", B, ".frame000030")]
    refs += [ImageRef("/test/new.mp4", A, part) for part in (".frame000000", ".frame000030")]
    assert list(paired(named(spelling.format(stem)), *refs).values()) == ["/test/new.mp4.frame000030"]
    assert (
        paired(named(spelling.format(exported_stem(ImageRef("/a/1.png")))), "/b/1.png", "/a/1.png").popitem()[1]
        == "/a/1.png"
    )


@pytest.mark.parametrize("for_review", [True, False])
def test_the_names_of_earlier_releases_still_pair(for_review):
    hashed = {name: name + sha256 * for_review for name, sha256 in (("1.png", A), ("sub/1.png", B))}
    names = [f"1-{hashlib.sha256(each.encode()).hexdigest()[:12]}.png" for each in hashed.values()]
    found = paired(named(*names), ImageRef("/moved/sub/1.png", B), ImageRef("/moved/1.png", A))
    assert list(found.values()) == ["/moved/1.png", "/moved/sub/1.png"]


def test_copies_of_a_file_are_one_image():
    copies = ImageRef("/a/1.png", A), ImageRef("/b/1.png", A)
    assert len(paired(truth := named("1.png"), *copies)) == 1 and not truth.notes
    assert list(paired(truth := named("a/1.png", "b/1.png"), *copies)) == ["b/1.png"]
    assert "labelled again" in truth.notes[0]


@pytest.mark.parametrize("layout", ["coco", "cvat", "yolo", "voc"])
def test_images_that_lie_with_the_truth_pair_by_contents_whatever_their_names(tmp_path, layout):
    refs = [ref_of(write_grey(tmp_path / f"data/{name}.png", 1, (56 + at, 56))) for at, name in enumerate("ab")]
    root, images = tmp_path / "set", {"cvat": "images/default", "voc": "JPEGImages"}.get(layout, "images")
    (root / images).mkdir(parents=True)
    for ref, name in zip(refs, "ba", strict=True):
        shutil.copy(ref.path, root / images / f"{name}.png")
        if layout in ("yolo", "voc"):
            file = root / (f"labels/{name}.txt" if layout == "yolo" else f"Annotations/{name}.xml")
            file.parent.mkdir(exist_ok=True)
            file.write_text("" if layout == "yolo" else "<annotation/>")
    if layout in ("coco", "cvat"):
        file = root / ("annotations.json" if layout == "coco" else "annotations/instances_default.json")
        write_coco(file, {"a.png": [], "b.png": []})
    for given in (root, shutil.make_archive(tmp_path / "z", "zip", root)):
        assert list(pair(read_truth(given), refs, "results")) == refs[::-1]


def test_a_namesake_with_other_bytes_is_another_image_unless_it_was_resized(tmp_path):
    write_grey(tmp_path / "set/a.png", 2)
    ref, file = ImageRef("/data/a.png", A), write_coco(tmp_path / "set/t.json", {"a.png": []})
    with pytest.raises(InputError, match="are other files"):
        paired(read_truth(file), ref, sizes={ref: (56, 56)})
    assert paired(read_truth(file), ref, sizes={ref: (112, 112)})


def test_sizes_and_units_are_checked():
    def checked(place, size):
        truth, ref = TruthSet([TrueImage("a.png", [TrueBox("cat", place)], size)]), ImageRef("/a.png")
        return pair(truth, [ref], "results", {ref: (60, 50)})[ref].boxes_on((60, 50))[0].place, " ".join(truth.notes)

    place, notes = checked((10, 20, 60, 80), (120, 100))
    assert place == (5, 10, 30, 40) and "another size" in notes
    assert "far outside their image" in checked((30, 30, 80, 80), (60, 50))[1]
    with pytest.raises(InputError, match="without their EXIF rotation"):
        checked((1, 1, 9, 9), (50, 60))


def test_many_namesakes_take_linear_time():
    def seconds(count):
        paths, start = [f"/set/{number}/0.png" for number in range(count)], time.process_time()
        assert len(paired(named(*(path[5:] for path in paths)), *paths)) == count
        return time.process_time() - start

    assert seconds(10_000) < 40 * seconds(1_000)
