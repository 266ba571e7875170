"""An image is known by its contents, each of its classes has one verdict, and a run knows whether it is whole."""

import csv
import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from PIL import Image

from la_neuron import (
    Detection,
    InputError,
    LaNeuronWarning,
    count_results,
    detect_dataset,
    export_results,
    read_results,
    score_results,
)
from la_neuron.datasets.saved import dataset
from tests.support.folders import read_records, write_grey
from tests.support.media import greys, write_pages, write_video
from tests.support.saved import exported_boxes, found, write_coco, write_saved

pytestmark = pytest.mark.usefixtures("in_tmp_path")
CAT, DOG = Detection("cat", (7, 14, 28, 42), 0.9, 0), Detection("dog", (14, 7, 56, 28), 0.6, 1)
MOVED_CAT = replace(CAT, coordinates=(8, 14, 28, 42))


def saved(name, *results):
    return write_saved(Path.cwd(), results).rename(name)


def as_boxes(*detections):
    return sorted((each.label, each.coordinates) for each in detections)


def pictures(folder, count, first=0):
    for number in range(first, first + count):
        write_grey(Path(folder, f"{number}.png"), 1, (56 + number, 56))


def interrupted(reader, inputs, out, after=1, **options):
    lines = []

    def stop(line):
        lines.append(line)
        if len(lines) == after:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        detect_dataset(reader, inputs, "cat", out=out, on_line=stop, **options)


def test_a_class_goes_to_the_last_run_that_answered_for_it():
    first = saved("a.jsonl", *[found(CAT, DOG)] * 4)
    faulty = [found(unanswered=["cat", "dog"]), found(MOVED_CAT, stop_reason="loop")]
    second = saved("b.jsonl", found(MOVED_CAT, classes=["cat"]), found(), *faulty)
    both = as_boxes(CAT, DOG)
    assert exported_boxes([first, second]) == {
        "0.png": as_boxes(MOVED_CAT, DOG),
        "1.png": [],
        "2.png": both,
        "3.png": both,
    }
    assert exported_boxes([second, first]) == dict.fromkeys(("0.png", "1.png", "2.png", "3.png"), both)
    truth = write_coco(Path("t.json"), {"0.png": as_boxes(MOVED_CAT, DOG)})
    assert score_results([first, second], truth).total.f1 == 1


def test_runs_of_two_tasks_on_two_copies_of_the_folder_are_joined(reader):
    pictures("one", 2)
    detect_dataset(reader, "one", "cat", out="a.jsonl")
    detect_dataset(reader, shutil.copytree("one", "two"), "a dog", task="ground_multi", out="b.jsonl")
    assert (
        export_results(["a.jsonl", "b.jsonl"], "yolo", "yolo") == export_results(["a.jsonl", "b.jsonl"], "t.csv") == 2
    )
    assert [[line[0] for line in path.read_text().splitlines()] for path in Path().glob("yolo/labels/*/*")] == [
        ["0", "1"]
    ] * 2
    export_results(["a.jsonl", "b.jsonl"], "tuning", "locateanything")
    prompts = [each["conversations"][0]["value"] for each in read_records(Path("tuning/train.jsonl"))]
    assert [each.split()[5:] for each in prompts[:2]] == [
        ["matches", "the", "following", "description:", "cat."],
        ["match", "the", "following", "description:", "a", "dog."],
    ]


def test_pages_drawn_at_two_sizes_get_boxes_of_one(reader):
    write_pages(Path("doc.pdf"), greys(1))
    detect_dataset(reader, "doc.pdf", "cat", out="a.jsonl", dpi=150)
    detect_dataset(reader, "doc.pdf", {"dog": "cat"}, out="b.jsonl", dpi=100)
    export_results(["a.jsonl", "b.jsonl"], "set", "coco")
    document = json.loads(Path("set/annotations.json").read_text())
    [image], (cat, dog) = document["images"], document["annotations"]
    assert cat["bbox"] == pytest.approx(dog["bbox"], abs=0.01)
    assert Image.open(f"set/images/{image['file_name']}").size == (image["width"], image["height"])


def test_a_correction_follows_a_picture_that_is_renamed(reader):
    pictures("data", 2)
    detect_dataset(reader, "data", "cat", out="r.jsonl")
    export_results("r.jsonl", "review.zip")
    shutil.unpack_archive("review.zip", "review")
    document = json.loads(Path("review/annotations/instances_default.json").read_text())
    document["annotations"] = document["annotations"][1:]
    Path("fixed.json").write_text(json.dumps(document))  # all that CVAT hands back
    Path("data/0.png").rename("data/2.png")
    Path("data/1.png").rename("data/0.png")
    detect_dataset(reader, "data", "cat", out="r.jsonl")
    boxes = exported_boxes("r.jsonl", corrections="fixed.json")
    assert {name: len(each) for name, each in boxes.items()} == {"2.png": 0, "0.png": 1}


def test_copies_share_a_verdict_and_only_a_table_lists_each(reader):
    pictures("data", 1)
    shutil.copy("data/0.png", "data/copy.png")
    detect_dataset(reader, "data", "cat", out="r.jsonl")
    truth = write_coco(Path("t.json"), {"copy.png": as_boxes(CAT)}, ["cat"])
    assert exported_boxes("r.jsonl", corrections=truth) == {"0.png": as_boxes(CAT)}
    assert export_results("r.jsonl", "t.csv", corrections=truth) == 2
    assert [row["x1"] for row in csv.DictReader(Path("t.csv").read_text().splitlines())] == ["7.0", "7.0"]


def test_shards_on_two_mounts_name_their_images_from_the_given_folder(reader):
    pictures("node0/photos", 6)
    shutil.copytree("node0", "node1")
    for number in range(2):
        detect_dataset(reader, f"node{number}/photos", "cat", out="run/", shard=(number, 2))
    Path("node0/photos").rename("photos")
    assert set(exported_boxes("run", images="photos")) == {f"{number}.png" for number in range(6)}


def test_a_changed_file_is_in_no_table_and_no_score(reader):
    pictures("data", 2)
    detect_dataset(reader, "data", "cat", out="a.jsonl")
    write_grey(Path("data/0.png"), 5)
    truth = write_coco(Path("t.json"), {"0.png": [], "1.png": []}, ["cat"])
    with pytest.warns(LaNeuronWarning, match="0.png has changed"):
        assert export_results("a.jsonl", "t.csv") == score_results("a.jsonl", truth).images == 1
    detect_dataset(reader, "data", "cat", out="b.jsonl")
    for runs in (["a.jsonl", "b.jsonl"], ["b.jsonl", "a.jsonl"]):
        assert export_results(runs, "t.csv") == score_results(runs, truth).images == 2


def test_a_box_over_the_whole_image_is_reviewed_first_and_not_trained_on():
    everything = replace(CAT, coordinates=(0, 0, 56, 56), confidence=1, whole_image=True)
    results = saved("r.jsonl", found(DOG, stop_reason="loop"), found(CAT), found(everything, DOG))
    assert list(exported_boxes(results, doubtful=1)) == ["2.png"]
    with pytest.warns(LaNeuronWarning, match="a box over nearly all of them: 1"):
        assert list(exported_boxes(results)) == ["1.png"]
    assert exported_boxes(results, keep_whole_image=True)["2.png"] == as_boxes(everything, DOG)
    assert exported_boxes(results, drop_whole_image=True)["2.png"] == as_boxes(DOG)
    confirmed = write_coco(Path("t.json"), {"2.png": as_boxes(everything)})
    assert exported_boxes(results, corrections=confirmed)["2.png"] == as_boxes(everything)


def test_a_class_that_a_reviewer_added_is_unknown_elsewhere():
    results = saved("r.jsonl", found(CAT), found(CAT))
    truth = write_coco(Path("t.json"), {"0.png": [("owl", DOG.coordinates)]}, ["cat", "dog", "owl"])
    with pytest.warns(LaNeuronWarning, match="'owl' is unknown"):
        assert list(exported_boxes(results, corrections=truth)) == ["0.png"]
    assert exported_boxes(results, corrections=truth, classes="cat,dog") == {"0.png": [], "1.png": as_boxes(CAT)}


def test_what_lies_outside_a_searched_region_is_unknown(reader):
    pictures("data", 1)
    detect_dataset(reader, "data", "cat", out="part.jsonl", region=(0, 0, 28, 28))
    with pytest.raises(InputError, match="only a region was searched: 1"):
        export_results("part.jsonl", "set.json")
    detect_dataset(reader, "data", "cat", out="all.jsonl")
    assert exported_boxes(["all.jsonl", "part.jsonl"]) == exported_boxes("all.jsonl")


def test_a_review_names_no_place_on_the_earth_or_the_disk(reader):
    exif = Image.Exif()
    exif.get_ifd(0x8825)[2] = (51.0, 30.0, 0.0)
    Path("private/a").mkdir(parents=True)
    Image.new("RGB", (56, 56)).save("private/a/home.jpg", exif=exif, comment=b"private")
    detect_dataset(reader, [Path("private").absolute(), write_grey(Path("far/1.png"), 1)], "cat", out="r.jsonl")
    for format, options in (("cvat", {}), ("label-studio", {"image_url": "/images"}), ("yolo", {"sample": 2})):
        export_results("r.jsonl", format, format, **options)
        files = [each for each in Path(format).rglob("*") if each.is_file()]
        assert not any(b"private" in each.read_bytes() or b"Exif" in each.read_bytes() for each in files)
        assert score_results("r.jsonl", format if format != "label-studio" else "cvat").total.f1 == 1


def is_whole(results):
    try:
        count_results(results)
    except InputError as error:
        assert "--partial" in str(error)
        with pytest.warns(LaNeuronWarning, match="lacks"):
            export_results(results, "part.csv", partial=True)
        return False
    return True


@pytest.mark.parametrize("out", ["r.jsonl", "run/"])
def test_an_interrupted_run_is_refused_until_it_is_finished(reader, out):
    pictures("jan", 4)
    interrupted(reader, "jan", out)
    with pytest.raises(InputError, match="lacks 3 of the 4 files"):
        export_results(out, "set.json")
    detect_dataset(reader, "jan", "cat", out=out, limit=2)
    assert not is_whole(out)
    pictures("feb", 2, first=4)
    for inputs in ("feb", "feb", "jan/1.png"):
        detect_dataset(reader, inputs, "cat", out=out)
        assert not is_whole(out)
    detect_dataset(reader, "jan", "cat", out=out)
    assert is_whole(out)
    pictures("jan", 3, first=6)
    interrupted(reader, "jan", out)
    assert not is_whole(out)
    for number in (7, 8):
        Path(f"jan/{number}.png").unlink()
    assert detect_dataset(reader, "jan", "cat", out=out).results == 0 and is_whole(out)


def test_a_trial_is_whole_and_a_copy_of_an_unfinished_file_is_not(reader):
    pictures("data", 3)
    Path("data/1.png").write_text("junk")
    detect_dataset(reader, "data", "cat", out="trial.jsonl", limit=1)
    detect_dataset(reader, "data", "cat", out="whole.jsonl")
    interrupted(reader, "data", "r.jsonl")
    assert is_whole(["trial.jsonl", "whole.jsonl"]) and not is_whole([shutil.copy("r.jsonl", "copy"), "whole.jsonl"])


@pytest.mark.parametrize("outs", [["run/"] * 3, ["0.jsonl", "1.jsonl", "2.jsonl"]])
def test_a_job_is_whole_when_every_shard_has_done_the_latest_inputs(reader, outs):
    def shards(inputs, *numbers, labels="cat"):
        for number in numbers:
            detect_dataset(reader, inputs, labels, out=outs[number], shard=(number, 3))
        return is_whole([each for each in outs if Path(each).exists()])

    pictures("jan", 9)
    pictures("feb", 9, first=9)
    assert not shards("jan", 1)
    with pytest.raises(InputError, match="lacks shard 0/3, 2/3"):
        export_results(outs[1], "set.json")
    assert shards("jan", 0, 2) and not shards("feb", 0) and shards("feb", 1, 2)
    assert not shards("feb", 2, labels="cat,dog") and shards("feb", 0, 1, labels="cat,dog")


def test_shards_with_no_files_or_no_work_are_not_missing(reader):
    pictures("data", 2)
    detect_dataset(reader, "data", "cat", out="run/")
    for total in (7, 2):
        for number in range(total):
            assert detect_dataset(reader, "data", "cat", out="run/", shard=(number, total)).results == 0
        assert is_whole("run")


def without_plans(folder):
    """As version 0.2 wrote them."""
    for path in Path(folder).glob("*.jsonl"):
        records = [{key: value for key, value in each.items() if key != "run_plan"} for each in read_records(path)]
        path.write_text("".join(json.dumps(each) + "\n" for each in records))


def test_results_with_no_plan_go_by_their_parts_names_and_their_last_frames(reader):
    pictures("data", 6)
    detect_dataset(reader, "data", "cat", out="run/", shard="0/2")
    interrupted(reader, write_video(Path("clip.mp4"), greys(4)), "old/r.jsonl", after=2)
    without_plans("run"), without_plans("old")
    assert not is_whole("old/r.jsonl")
    with pytest.warns(LaNeuronWarning, match="lacks shard 1/2, unless they had nothing to do"):
        count_results("run")


def test_shards_that_began_with_different_settings_are_refused(reader):
    pictures("data", 6)
    for number, out in enumerate(("run/", "other/")):
        detect_dataset(reader, "data", "cat", out=out, shard=(number, 2), min_confidence=number)
    assert not is_whole(["run", "other"])
    shutil.copytree("other", "run", dirs_exist_ok=True)
    with pytest.raises(InputError, match="min_confidence was the default and is now 1"):
        export_results("run", "set.json", partial=True)


def test_a_cut_video_is_not_counted_as_if_whole(reader):
    whole = write_video(Path("clip.mkv"), greys(10) * 4).read_bytes()
    Path("clip.mkv").write_bytes(whole[: len(whole) * 3 // 4])
    assert detect_dataset(reader, "clip.mkv", "cat", out="r.jsonl").errors == 1
    with pytest.raises(InputError, match=r"clip.mkv has no results past .*cut short.*--partial"):
        export_results("r.jsonl", "t.csv", track=True)
    with pytest.warns(LaNeuronWarning, match="counted only that far"):
        export_results("r.jsonl", "t.csv", track=True, partial=True)


def test_a_folders_files_named_one_by_one_are_read_as_the_folder(reader):
    pictures("data", 3)
    detect_dataset(reader, "data", "cat", out="run/first.ndjson", limit=1)
    detect_dataset(reader, "data", "cat", out="run/")
    for number in range(2):
        write_grey(Path(f"data/{number}.png"), 5 + number)
    detect_dataset(reader, "data", "cat", out="run/")
    shutil.copy("run/first.ndjson", "run/first.ndjson.bak")
    named = [*sorted(Path("run").glob("*.jsonl"), reverse=True), Path("run/first.ndjson")]
    assert list(read_results(named)) == list(read_results("run")) and len(list(read_results("run"))) == 3


def test_each_unfinished_job_is_remembered_until_it_is_done_or_its_files_are_gone(reader):
    pictures("jan", 6)
    pictures("feb", 6, first=6)
    detect_dataset(reader, "jan", "cat", out="run/", shard="0/2")
    for number in range(2):
        detect_dataset(reader, "feb", "cat", out="run/", shard=(number, 2))
    interrupted(reader, "jan", "two/jan.jsonl")
    detect_dataset(reader, "feb", "cat", out="two/feb.jsonl")
    assert not is_whole("run") and not is_whole("two")
    shutil.rmtree("jan")
    for out in ("run", "two"):
        assert detect_dataset(reader, "feb", "cat", out=out).results == 0 and is_whole(out)


def test_a_trial_or_a_withdrawn_file_leaves_a_whole_run_whole(reader):
    pictures("data", 3)
    detect_dataset(reader, "data", "cat", out="r.jsonl")
    write_grey(Path("data/0.png"), 5)
    assert detect_dataset(reader, "data", "cat", out="r.jsonl", limit=1).results == 1 and is_whole("r.jsonl")
    for extra in range(3, 7):
        for change in (lambda at=extra: pictures("data", 1, at), Path(f"data/{extra}.png").unlink):
            change()
            for number in range(8):
                detect_dataset(reader, "data", "cat", out="run/", shard=(number, 8))
            assert is_whole("run")


@pytest.mark.parametrize("options", [{}, {"keep_unmatched": True}])
def test_an_unmatched_box_is_reviewed_in_label_studio_and_never_displaces_a_real_one(options):
    stray = replace(DOG, class_id=None, confidence=1)
    first = saved("a.jsonl", found(stray, classes=["cat"]))
    export_results(first, "tasks", "label-studio", **options)
    [region] = json.loads(Path("tasks/tasks.json").read_text())[0]["predictions"][0]["result"]
    assert region["value"]["rectanglelabels"] == ["dog" if options else "(unmatched)"]
    for dog in (DOG, replace(DOG, coordinates=(15, 7, 56, 28))):
        second = saved("b.jsonl", found(replace(dog, class_id=0), classes=["dog"]))
        assert exported_boxes([first, second], **options) == {"0.png": as_boxes(dog)}


def test_a_class_that_a_cut_off_answer_never_reached_stays_unknown():
    first = saved("a.jsonl", found(DOG, stop_reason="loop"))
    second = saved("b.jsonl", found(CAT, stop_reason="loop", unanswered=["dog"]))
    with pytest.raises(InputError, match="'dog' is unknown"):
        export_results(second, "set.json", keep_cut_off=True)
    assert exported_boxes([first, second], keep_cut_off=True) == {"0.png": as_boxes(CAT, DOG)}


def test_a_new_class_is_checked_wherever_it_was_listed_in_any_order():
    results, classes = saved("r.jsonl", found(), found()), ["cat", "dog", "owl"]
    listed = write_coco(Path("1.json"), {"0.png": []}, classes)
    boxed = write_coco(Path("2.json"), {"1.png": [("owl", CAT.coordinates)]}, classes)
    assert len(exported_boxes(results, corrections=[listed, boxed])) == 2


def test_many_copies_are_decided_once_and_like_answers_share_their_verdicts(monkeypatch):
    results = saved("r.jsonl", *(found(Detection(f"word {n}", CAT.coordinates), classes=[]) for n in range(20)))
    results.write_text(
        results.read_text()
        + "".join(
            json.dumps(
                read_records(results)[0]
                | {"path": str(Path(shutil.copy("data/0.png", f"data/copy {n}.png")).absolute())}
            )
            + "\n"
            for n in range(20)
        )
    )
    decide, decided = dataset._decided, []
    monkeypatch.setattr(dataset, "_decided", lambda *given: decided.append(decide(*given)) or decided[-1])
    assert export_results(results, "t.csv") == 40
    assert len(decided) == 20 and len({id(each.verdicts) for each in decided}) == 1


def test_shards_of_two_folders_with_the_same_names_are_two_jobs(reader):
    pictures("cam1", 6)
    for number in range(6):
        write_grey(Path(f"cam2/{number}.png"), 2, (56 + number, 56))
    for inputs, number in (("cam1", 0), ("cam1", 1), ("cam2", 0)):
        detect_dataset(reader, inputs, "cat", out="run/", shard=(number, 2))
    with pytest.raises(InputError, match=r"lacks shard 1/2 of .*cam2"):
        count_results("run")


def test_only_the_same_inputs_or_as_many_files_finish_a_job(reader):
    pictures("data", 4)
    Path("list.txt").write_text("".join(f"data/{number}.png\n" for number in range(4)))
    interrupted(reader, "list.txt", "r.jsonl")
    detect_dataset(reader, "data/0.png", "cat", out="r.jsonl")
    assert not is_whole("r.jsonl")
    detect_dataset(reader, "data", "cat", out=shutil.copy("r.jsonl", "copy.jsonl"))
    Path("list.txt").write_text("data/1.png\ndata/2.png\n")
    detect_dataset(reader, "list.txt", "cat", out="r.jsonl")
    assert is_whole("r.jsonl") and is_whole("copy.jsonl")


def test_a_job_that_was_taken_over_does_not_come_back(reader):
    pictures("old", 8)
    detect_dataset(reader, "old", "cat", out="run/", shard="0/2")
    next(Path(each.origin.path) for each in read_results("run")).unlink()  # its line stays, with the first plan
    for number in (0, 1):
        detect_dataset(reader, "old", "cat", out="run/", shard=(number, 2))
    pictures("old", 1, first=8)
    detect_dataset(reader, "old", "cat", out="run/", shard="1/2")
    detect_dataset(reader, "old", "cat,dog", out="run/")
    assert is_whole("run")
