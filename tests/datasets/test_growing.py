"""A data set's second week: added classes, new pictures, and exports that are made again."""

import json
import shutil
from collections import Counter
from pathlib import Path

import pytest
import yaml
from PIL import Image
from pycocotools.coco import COCO

from la_neuron import (
    ImageError,
    InputError,
    LaNeuronWarning,
    SettingsError,
    detect_dataset,
    export_results,
    read_results,
)
from la_neuron.datasets.runs import runner
from tests.support.folders import boxes_of, class_reader, read_records, write_level
from tests.support.media import greys, write_pages, write_video
from tests.support.recorded import FIXTURES
from tests.support.saved import exported_boxes, write_coco

pytestmark = pytest.mark.usefixtures("in_tmp_path")
ASKED = set()


@pytest.fixture(scope="module")
def detector():
    with class_reader(ASKED) as detector:
        yield detector


@pytest.fixture
def run(detector):
    def run(labels, inputs="data", out="r.jsonl", **options):
        detector.forget()
        return detect_dataset(detector, inputs, labels, out=out, **options)

    return run


def pictures(folder, levels):
    for level in levels:
        write_level(Path(folder, f"{level}.png"), level)


def stop_after(count):
    lines = []

    def note(line):
        lines.append(line)
        if len(lines) == count:
            raise KeyboardInterrupt

    return note


def comparable(out):
    records = (line.to_dict() for line in read_results(out))
    unlike = dict.fromkeys(("stats", "run_plan", "saved_in", "answer", "token_ids", "notices"))
    return sorted((each | unlike for each in records), key=lambda each: (each["path"], each.get("page")))


@pytest.mark.parametrize("out", ["r.jsonl", "parts/"])
@pytest.mark.parametrize(
    ("first", "then"),
    [
        ("cat,dog", "cat,dog,owl"),
        ({3: "cat", 7: "dog"}, {3: "cat", 7: "dog", 9: "owl"}),
        (["cat", "unused", "dog"], ["cat", "unused", "dog", "owl"]),
        (["cat", "dog", "unused"], ["cat", "dog", "owl", "unused"]),
    ],
)
def test_an_added_class_is_all_that_is_asked_and_the_lines_are_those_of_one_run(run, out, first, then):
    pictures("data", [1, 2])
    write_pages(Path("data/doc.tiff"), [Image.new("RGB", (100, 100), (5 * level,) * 3) for level in (3, 4, 5)])
    run(first, out=out)
    pictures("data", [6])
    with pytest.raises(KeyboardInterrupt):
        run(then, out=out, on_line=stop_after(4))  # in the middle of the document
    summary = run(then, out=out)
    assert (summary.added_classes, summary.results, ASKED) == (["owl"], 2, {(4, "owl"), (5, "owl")})
    run(then, out="at once.jsonl")
    assert comparable(out) == comparable("at once.jsonl")
    assert (run(then, out=out).already_done, ASKED) == (4, set())


def test_a_line_that_gains_a_class_keeps_its_users_keys_and_gets_a_new_drawing(run):
    pictures("data", [2])
    run("cat", draw="drawn")
    before = Path("drawn/2.png.boxes.jpg").read_bytes()
    Path("r.jsonl").write_text(Path("r.jsonl").read_text().replace('"path"', '"batch": 7, "path"'))
    run("owl,cat", draw="drawn")
    [record] = read_records(Path("r.jsonl"))
    assert (record["batch"], record["classes"]) == (7, ["owl", "cat"]) and len(set(record["labels"])) == 2
    assert [record["classes"][at] for at in record["class_id"]] == record["labels"]
    assert Path("drawn/2.png.boxes.jpg").read_bytes() != before


def test_an_image_that_fails_keeps_its_earlier_classes(run, monkeypatch):
    pictures("data", [1, 2])
    run("cat")
    real = runner._picture
    with monkeypatch.context() as patch:
        patch.setattr(runner, "_picture", lambda part, name: ImageError("no") if "2" in name else real(part, name))
        assert run("cat,owl").errors == 1
    with pytest.warns(LaNeuronWarning, match="unanswered labels: 1 .*'owl'"):
        assert export_results("r.jsonl", "set.json") == 1
    run("cat,owl")
    assert {(2, "owl")} == ASKED and len(read_records(Path("r.jsonl"))) == 2


@pytest.mark.parametrize(
    ("labels", "cause"),
    [("cat,owl", "it has 'dog', and classes can be added but not dropped"), ("cat = kitten,dog,owl", "other labels")],
)
def test_a_class_cannot_be_dropped_or_reworded(run, labels, cause):
    pictures("data", [1])
    run("cat,dog")
    with pytest.raises(InputError, match=cause):
        run(labels)


def test_corrections_cover_only_the_classes_that_were_checked(run):
    pictures("data", range(1, 7))
    run("cat")
    export_results("r.jsonl", "review", "cvat", doubtful=6)
    with pytest.raises(InputError, match="no image left"):
        export_results("r.jsonl", "next", "cvat", doubtful=6, corrections="review")
    run("cat,owl")
    boxes = exported_boxes("r.jsonl", corrections="review")
    assert boxes == {
        f"{level}.png": sorted((name, place) for name in ("cat", "owl") for place in boxes_of(level, name))
        for level in range(1, 7)
    }
    assert export_results("r.jsonl", "next", "cvat", doubtful=6, corrections="review") == 6


def files_of(folder):
    return {path.relative_to(folder).as_posix(): path.stat().st_ino for path in Path(folder).glob("*/*/*")}


def test_a_set_is_updated_in_place_with_its_names_ids_and_split(run):
    pictures("data/jan", range(1, 21))
    run("cat,dog", "data/jan", "old.jsonl")
    export_results("old.jsonl", "yolo", "yolo")
    export_results("old.jsonl", "set.json")
    before, ids = files_of("yolo"), {each["file_name"]: id_ for id_, each in COCO("set.json").imgs.items()}
    Path("yolo/labels/train.cache").write_text("what ultralytics read")
    Path("yolo/notes.txt").write_text("mine")
    pictures("data/feb", range(21, 31))
    Path("data/jan/1.png").rename("data/jan/one.png")
    run("owl,dog,cat", "data", "new.jsonl")
    export_results(["new.jsonl", "old.jsonl"], "yolo", "yolo")
    after = files_of("yolo")
    assert before.keys() < after.keys() and len(after) == 60
    assert all(after[name] == inode for name, inode in before.items() if name.startswith("images"))
    assert yaml.safe_load(Path("yolo/data.yaml").read_text())["names"] == ["cat", "dog", "owl"]
    assert Path("yolo/notes.txt").exists() and not Path("yolo/labels/train.cache").exists()
    export_results(["new.jsonl", "old.jsonl"], "set.json")
    coco, ids["one.png"] = COCO("set.json"), ids.pop("1.png")
    assert ids.items() < {each["file_name"]: id_ for id_, each in coco.imgs.items()}.items()
    assert all(Path("data/jan", each["file_name"]).is_file() for each in coco.imgs.values())
    assert {each["name"]: id_ for id_, each in coco.cats.items()} == {"cat": 1, "dog": 2, "owl": 3}


def test_an_image_that_leaves_the_set_leaves_the_folder_and_an_edit_is_never_lost(run):
    pictures("data", [1, 2, 3])
    run("cat")
    export_results("r.jsonl", "yolo", "yolo")
    Path("data/1.png").unlink()
    assert export_results("r.jsonl", "yolo", "yolo") == len(files_of("yolo")) / 2 == 2
    (label := next(Path("yolo").glob("labels/*/2-*"))).write_text("0 0.5 0.5 0.1 0.1\n")
    with pytest.raises(InputError, match=f"{label} has been edited"):
        export_results("r.jsonl", "yolo", "yolo")
    assert exported_boxes("r.jsonl", corrections="yolo")["2.png"] == [("cat", (45, 45, 55, 55))]


@pytest.mark.parametrize("classes", ["dog, pet = cat, pet = OWL", {"dog": "dog", "pet": ["cat", "owl"]}])
def test_classes_are_selected_ordered_renamed_and_merged(run, classes):
    pictures("data", range(1, 5))
    run("cat,dog,elk,owl")
    with pytest.warns(LaNeuronWarning, match="boxes of other classes"):
        export_results("r.jsonl", "yolo", "yolo", classes=classes)
    assert yaml.safe_load(Path("yolo/data.yaml").read_text())["names"] == ["dog", "pet"]
    new_names = {"cat": "pet", "owl": "pet", "dog": "dog"}
    expected = {
        f"{level}.png": sorted((new, place) for name, new in new_names.items() for place in boxes_of(level, name))
        for level in range(1, 5)
    }
    assert exported_boxes("r.jsonl", classes=classes) == expected
    next(Path("yolo").glob("labels/*/2-*")).write_text("1 0.5 0.5 0.1 0.1\n")
    corrected = exported_boxes("r.jsonl", classes=classes, corrections="yolo")
    assert corrected == expected | {"2.png": [("pet", (45, 45, 55, 55))]}
    emptied = write_coco(Path("later.json"), {"2.png": []}, ["cat", "dog", "owl"], (100, 100))
    assert exported_boxes("r.jsonl", classes=classes, corrections=["yolo", emptied]) == expected | {"2.png": []}
    nothing = write_coco(Path("none.json"), {"2.png": []}, ["dog", "pet"], (100, 100))
    assert exported_boxes("r.jsonl", classes=classes, corrections=nothing)["2.png"] == []


def test_a_merged_class_has_an_object_once_and_is_unknown_where_a_member_is(run):
    pictures("data", [1, 2])
    run({"cat": "act"}, out="a.jsonl")  # the same letters, and so the same boxes
    run({"kitten": "tac"}, "data/2.png", "b.jsonl")
    merged = exported_boxes(["a.jsonl", "b.jsonl"], classes="pet=cat,pet=kitten")
    assert merged == {"2.png": [("pet", place) for place in boxes_of(2, "cat")]} and boxes_of(2, "cat")
    assert len(exported_boxes(["a.jsonl", "b.jsonl"], classes="cat")) == 2


def test_classes_from_a_file_bring_their_ids_and_mistakes_are_named(run, cli):
    pictures("data", [1])
    run("cat,dog")
    Path("theirs.yaml").write_text("names: {2: dog, 5: cat}")
    assert cli("export", "r.jsonl", "--classes", "theirs.yaml", "--out", "set.json")[0] == 0
    assert {id_: each["name"] for id_, each in COCO("set.json").cats.items()} == {2: "dog", 5: "cat"}
    with pytest.raises(InputError, match="did you mean 'cat'"):
        export_results("r.jsonl", "x.json", classes="cta")
    with pytest.raises(InputError, match="a review keeps the run's class names"):
        export_results("r.jsonl", "x.zip", classes="cat,cat=dog")
    with pytest.raises(SettingsError, match="give only one"):
        export_results("r.jsonl", "x.zip", sample=1, doubtful=1)


def test_a_sample_is_random_repeatable_and_passes_over_what_is_checked(run):
    pictures("data", range(1, 41))
    run("cat")
    small, large = (set(exported_boxes("r.jsonl", sample=count)) for count in (5, 10))
    assert len(small) == 5 and small < large != {f"{level}.png" for level in range(1, 11)}
    export_results("r.jsonl", "truth", "cvat", sample=5)
    assert set(exported_boxes("r.jsonl", sample=5, corrections="truth")) == large - small


def val_of(folder):
    return {Path(each["image"]).name for each in read_records(Path(folder, "sources.jsonl")) if "/val/" in each["file"]}


@pytest.mark.parametrize("format", ["yolo", "coco"])
def test_checked_images_fill_the_validation_split_first_and_none_moves_later(run, format):
    pictures("data", range(1, 41))
    run("cat")
    export_results("r.jsonl", "plain", format, val_share=0.25)
    by_lot = val_of("plain")
    checked = sorted({f"{level}.png" for level in range(1, 41)} - by_lot)[:4]
    truth = write_coco(Path("t.json"), dict.fromkeys(checked, ()), ["cat"], (100, 100))
    for out in ("plain", "new"):
        export_results("r.jsonl", out, format, val_share=0.25, corrections=truth)
    assert val_of("plain") == by_lot and len(val_of("new")) == len(by_lot) and set(checked) < val_of("new")
    export_results("r.jsonl", "plain", format)
    assert val_of("plain") == by_lot
    export_results("r.jsonl", "plain", format, corrections=Path("plain").rename("edited"))
    assert val_of("plain") == by_lot
    export_results("r.jsonl", "plain", format, val_share=0.5)
    assert len(val_of("plain")) > len(by_lot)


def test_a_coco_folder_is_split_and_a_coco_file_cannot_be(run):
    pictures("data", range(1, 21))
    run("cat")
    export_results("r.jsonl", "set", "coco", val_share=0.3)
    sets = {split: COCO(f"set/annotations/instances_{split}.json") for split in ("train", "val")}
    files = [Path("set/images", split, each["file_name"]) for split in sets for each in sets[split].imgs.values()]
    assert len(files) == 20 and all(map(Path.is_file, files)) and all(each.anns for each in sets.values())
    with pytest.raises(InputError, match="a folder"):
        export_results("r.jsonl", "set.json", val_share=0.3)


def test_the_account_says_where_boxes_came_from(run, cli):
    pictures("data", [1, 2, 3])
    shutil.copy("data/1.png", "data/copy.png")
    Path("data/bad.png").write_text("junk")
    run("cat,owl")
    write_coco(Path("t.json"), {"2.png": [("cat", (1, 1, 9, 9))]}, ["cat"], (100, 100))
    counts = Counter({(level, name): len(boxes_of(level, name)) for level in (1, 2, 3) for name in ("cat", "owl")})
    _, printed, said = cli("export", "r.jsonl", "--corrections", "t.json", "--out", "set.json")
    [error] = [each["error"] for each in read_records(Path("r.jsonl")) if "error" in each]
    assert printed == "Wrote set.json: 3 images.\n"
    assert said.splitlines() == [
        f"From r.jsonl: 3 images, {counts.total() - counts[2, 'cat']} boxes",
        "From t.json (checked by a person): 1 image, 1 box",
        f"Boxes that a later run or a person replaced: {counts[2, 'cat']}",
        "warning: left out copies of another image: 1",
        f"warning: left out files or pages that failed: 1 (the first: {error})",
        "warning: t.json says nothing of 'owl', so it corrects no such box",
    ]
    _, printed, said = cli("eval", "r.jsonl", "--truth", "t.json", "--json", "--report", "r.html")
    assert json.loads(printed.splitlines()[-1])["images"] == 1
    account = [line.removeprefix("warning: ") for line in said.splitlines()[:-1]]
    assert "From t.json (the truth): 1 image, 1 box" in account and any("no class 'owl'" in each for each in account)
    opening = Path("r.html").read_text().partition("<table")[0].replace("&#39;", "'")
    assert all(each in opening for each in account)


@pytest.mark.parametrize("tool", ["cvat", "cvat's names alone", "label-studio"])
def test_a_run_and_a_review_of_the_release_go_on_with_a_new_class(eager, tool):
    shutil.copytree(FIXTURES / "stored/review-1", ".", dirs_exist_ok=True)
    Path("pictures").mkdir()
    for name in ("01.png", "02.png"):
        shutil.copy(FIXTURES / "images" / name, "pictures")
    corrections = "cvat" if tool == "cvat" else shutil.copy("cvat/annotations/instances_default.json", "back.json")
    if tool == "label-studio":
        tasks = json.loads(Path("label-studio/tasks.json").read_text())
        Path(corrections).write_text(json.dumps([each | {"annotations": each["predictions"]} for each in tasks]))
    detect_dataset(eager, "pictures", "circle,square,triangle,diamond", out="results.jsonl", temperature=0)
    accounts = []
    export_results("results.jsonl", "set.json", corrections=corrections, on_account=accounts.append)
    by_source = Counter(
        label in ("circle", "square") for line in read_results("results.jsonl") for label in line.result.labels
    )
    assert accounts[0].boxes_by_source == {
        f"{corrections} (checked by a person)": by_source[True],
        "results.jsonl": by_source[False],
    }
    assert len(by_source) == 2


def test_the_stored_ledger_and_plan_still_count():
    shutil.copytree(FIXTURES / "stored/ledger-1", ".", dirs_exist_ok=True)
    first, second = (FIXTURES / "stored/results-1-plan.jsonl").read_text().splitlines(keepends=True)
    Path("r.jsonl").write_text(second)
    with pytest.raises(InputError, match="lacks 1 of the 2 files"):
        export_results("r.jsonl", "boxes.json")
    Path("r.jsonl").write_text(second + first)
    export_results("r.jsonl", "boxes.json")
    assert [(id_, each["file_name"]) for id_, each in COCO("boxes.json").imgs.items()] == [(2, "02.png"), (1, "01.png")]


def test_an_added_class_that_is_cut_off_spoils_no_other(run):
    pictures("data", [2])
    run("cat", max_new_tokens=24)
    run(["cat", long := "a very " * 9 + "long name"], max_new_tokens=24)
    with pytest.raises(InputError, match="cut off: 1"):
        export_results("r.jsonl", "set.json", classes=[long])
    assert exported_boxes("r.jsonl", classes="cat") == {"2.png": [("cat", place) for place in boxes_of(2, "cat")]}


def test_a_file_that_breaks_off_or_is_half_extended_has_each_line_once(run):
    whole = write_video(Path("clip.mkv"), greys(10) * 2).read_bytes()
    Path("clip.mkv").write_bytes(whole[: len(whole) * 9 // 10])
    lines = run("cat", "clip.mkv").results
    assert run("cat,owl", "clip.mkv").results == lines == len(read_records(Path("r.jsonl"))) - 1 > 0
    run("cat", write_pages(Path("doc.tiff"), greys(3)), "doc.jsonl")
    with pytest.raises(KeyboardInterrupt):
        run("cat,owl", "doc.tiff", "doc.jsonl", on_line=stop_after(1))
    with pytest.raises(InputError, match="lacks 1 of the 1 files"):
        export_results("doc.jsonl", "t.csv")


@pytest.mark.parametrize("out", ["r.jsonl", "parts/"])
@pytest.mark.parametrize("bring", [shutil.copytree, shutil.move])
def test_a_project_that_is_copied_or_moved_goes_on_with_its_own_pictures(run, tmp_path, monkeypatch, out, bring):
    pictures("first/data", range(1, 6))
    monkeypatch.chdir("first")
    run("cat", out=out)
    export_results(out, "set.json")
    monkeypatch.chdir(bring(tmp_path / "first", tmp_path / "second"))
    export_results(out, "set.json")
    assert {each["file_name"] for each in COCO("set.json").imgs.values()} == {f"{level}.png" for level in range(1, 6)}
    Path("data/1.png").unlink()
    write_level(Path("data/2.png"), 8)
    pictures("data", [6])
    assert run("cat", out=out).results == 2
    export_results(out, "set.json")
    assert sorted(each["file_name"] for each in COCO("set.json").imgs.values()) == [f"{at}.png" for at in range(2, 7)]
    assert exported_boxes(out)["2.png"] == [("cat", place) for place in boxes_of(8, "cat")]


def test_results_that_are_moved_beside_other_pictures_keep_their_own(run, monkeypatch):
    write_level(Path("jan/data/1.png"), 1), write_level(Path("feb/data/1.png"), 2)
    monkeypatch.chdir("jan")
    run("cat")
    monkeypatch.chdir(Path("r.jsonl").rename("../feb/r.jsonl").parent)
    run("cat")
    assert set(exported_boxes("r.jsonl")) == {"jan/data/1.png", "feb/data/1.png"}


def test_an_image_moved_to_the_other_split_is_refused_and_a_deleted_one_is_announced(run):
    pictures("data", range(1, 11))
    run("cat")
    export_results("r.jsonl", "data/yolo", "yolo")
    image = next(Path("data/yolo/images/train").iterdir())
    moved = image.rename(f"data/yolo/images/val/{image.name}")
    with pytest.raises(InputError, match="would be in the folder twice"):
        export_results("r.jsonl", "data/yolo", "yolo")
    moved.unlink()
    with pytest.warns(LaNeuronWarning, match="deleted are back: 1"):
        export_results("r.jsonl", "data/yolo", "yolo")
    assert run("cat").files == run("cat", "data/yolo", "copies.jsonl").files == 10  # an export is no new input


def test_drawings_keep_their_names_beside_a_new_folder(run):
    for folder, level in (("jan", 1), ("feb", 2)):
        pictures(f"data/{folder}", [level])
        run("cat")
        export_results("r.jsonl", "drawn", "images")
    assert sorted(map(str, Path("drawn").rglob("*.jpg"))) == ["drawn/1.png.boxes.jpg", "drawn/feb/2.png.boxes.jpg"]


@pytest.mark.parametrize("name", ["pet", "cat"])
def test_an_edited_set_corrects_just_the_classes_that_were_merged_in_it(run, name):
    pictures("data", [2])
    run("cat,owl")
    export_results("r.jsonl", "yolo", "yolo", classes={name: ["cat", "owl"]})
    next(Path("yolo").glob("labels/*/2-*")).write_text("")
    run("cat,owl,elk")
    corrected = exported_boxes("r.jsonl", classes={name: ["cat", "owl", "elk"]}, corrections="yolo/data.yaml")
    assert corrected == {"2.png": [(name, place) for place in boxes_of(2, "elk")]} and boxes_of(2, "elk")
    with pytest.raises(InputError, match="cannot be told apart again"):
        exported_boxes("r.jsonl", corrections="yolo")


def test_a_moved_project_keeps_the_lines_of_folders_with_the_same_names(run, tmp_path, monkeypatch):
    for level in (1, 2):
        monkeypatch.chdir(write_level(tmp_path / f"old/cam{level}/0.png", level).parent)
        run("cat", ".", "../r.jsonl")
    monkeypatch.chdir(shutil.copytree(tmp_path / "old", tmp_path / "new") / "cam1")
    assert run("cat", ".", "../r.jsonl").already_done == 1
    assert [each["path"] for each in read_records(Path("../r.jsonl"))] == [
        f"{tmp_path}/new/cam{n}/0.png" for n in (1, 2)
    ]


def test_only_an_exports_own_copies_are_passed_over(run):
    pictures("data/jan", [1, 2])
    run("cat")
    export_results("r.jsonl", "data/jan", "label-studio")
    assert run("cat").files == run("cat", "data/**/*.png").files == 2
