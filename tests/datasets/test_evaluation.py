import json
import random

import numpy as np
import pytest
from pycocotools import mask as coco_masks
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from la_neuron import Evaluation, InputError, LaNeuronError, LaNeuronWarning, demo, score_predictions
from la_neuron.core.results.masks import Mask
from scripts.labelled_scenes import write_labelled_scenes
from tests.support.folders import write_grey
from tests.support.labelled import NEAR_A, A, B, C, f1, line, scored, write_lines
from tests.support.mutations import mutations
from tests.support.scripted import scripted

SQUARE_MASK = {"size": [4, 4], "counts": [5, 2, 2, 2, 5]}
TRIANGLE = [0, 0, 100, 0, 0, 100]  # half of A
POLYGONS = "task4_detect_all_in_polygon"


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ([line({"cat": [A]}, {"cat": [NEAR_A]})], 0.5),
        ([line({"cat": [A]}, {"cat": [[0, 0, 100, 85]]})], 0.8),  # at the threshold is a hit
        ([line({"cat": [A]}, {})], 0),
        ([line({"cat": [A]}, {"cat": [A]}, data_type=3, data_source={"camera": 1})], 1),
        ([line({"nose": [A]}, {"nose": [[50, 50]]}, task_name="keypoint")], 1),  # with true boxes it is pointing
        ([line({}, {})], 1),
        ([line({"cat": []}, {})], 1),  # officially 0
        ([line({}, {"cat": [A]})], 0),
        ([line({"cat": [A]}, {"cat": [None, A, "None"]})], 1),
        ([line({"cat": [A]}, {"cat": [A, [50, 50]]})], f1(1 / 2, 1)),  # a point among boxes is a miss
        ([line({"cat": [A]}, {"cat": [A]}), line({"cat": [A]}, {"cat": [[50, 50]]})], 0.5),
        ([line([A], {"other": [A]}, task_name="referring_object_detection")], 1),
        ([line({"cat": [A]}, {"dog": [A]}, task_name="referring")], 0),  # only that exact name ignores labels
        ([line({"cat": [A]}, {"cat": [A, A]})], f1(1 / 2, 1)),
        ([line({"cat": [A], "dog": [B]}, {"cat": [B], "dog": [A]})], 1),  # any label of the truth will do
        ([line({"cat": [A, B]}, {"cat": [A], "cow": [B]})], 0.5),  # other labels only lower precision
        ([line({"T-shirt 2": [A]}, {"tshirt": [A]})], 1),
        ([line({"T-shirt": [A]}, {"tshirt": [A]}, task_name="layout")], 0),
        ([line({"TV monitor": [A]}, {"tv_monitor": [A]}, task_name="layout")], 1),
        ([line({"the left one": [A]}, {"other": [A]}, task_name="referring_object_detection")], 1),
        # A takes its best prediction (IoU 0.74, against 0.72), which leaves the exact one to the second true box.
        ([line({"cat": [A, NEAR_A]}, {"cat": [NEAR_A, [0, 0, 100, 135]]})], (5 * 1 + 5 * 0.5) / 10),
        # Precision and recall are averaged over images before they meet.
        (
            [line({"cat": [A, B]}, {"cat": [A]}), line({"cat": [A]}, {"cat": [NEAR_A, B, C]})],
            (f1((1 + 1 / 3) / 2, (1 / 2 + 1) / 2) + f1(1 / 2, 1 / 4)) / 2,
        ),
        ([line({"cat": [A], "dog": [B]}, {"cat": [[50, 50], [60, 60], [250, 50]]})], f1(1 / 3, 1 / 2)),
        ([line({"gt_mask": {"cat": [SQUARE_MASK]}}, {"cat": [[1.5, 2.5], [0, 0]]})], f1(1 / 2, 1)),
        ([line({"Cat": [[100, 100, 0, 0]]}, {"cat": [A, [100, 100]]}, task_name="pointing")], f1(1 / 2, 1)),
        ([line({"hot dog": [A]}, {"hot_dog": [[50, 50]]}, task_name="pointing")], 0),
        (
            [line({"him": [A, B]}, {"man": [[50, 50]], "boy": [[250, 50]]}, task_name="pointing_referring")],
            f1(1, 1 / 2),
        ),
        ([line({"cat": [TRIANGLE]}, {"cat": [[80, 80], [20, 20]]}, task_name="pointing")], f1(1 / 2, 1)),
        ([line({"text": [TRIANGLE]}, {"text": [[0, 0, 100, 0, 0, 72]]}, task_name=POLYGONS)], 0.5),  # IoU 0.72
        ([line({"text": [TRIANGLE]}, {"text": [A]}, task_name=POLYGONS)], 0.1),  # IoU 0.5; officially a box never hits
        ([line({"text": [[0, 0, 9, 9, 9, 0, 0, 9]]}, {"text": [[0, 0, 9, 9]]}, task_name=POLYGONS)], 0),  # a bow tie
    ],
)
def test_f1_of_most_sets(lines, expected):
    assert scored(*lines).f1 == pytest.approx(expected)


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        # Precision 1 at five thresholds, and reused at the five with no hit.
        ([line({"cat": [A]}, {"cat": [NEAR_A]})], f1(1, 0.5)),
        # A miss, a hit, a miss: the last interpolated precision is 1/2, whatever the confidence says.
        ([line({"cat": [A]}, {"cat": [B, A, C]}, confidence={"cat": [0.1, 0.9, 0.1]})], f1(1 / 2, 1)),
        # An unknown label, and a class that this annotated image lacks, are dropped.
        ([line({"cat": [A]}, {"cat": [A], "dog": [B], "cow": [C]}), line({"dog": [A]}, {"dog": [A]})], 1),
        ([line({}, {"cat": [A]}), line({"cat": [A]}, {"cat": [A]})], f1(1 / 2, 1)),
        # The class that scores zero is left out of both means.
        ([line({"cat": [A, B], "dog": [C], "cow": [A]}, {"cat": [A], "dog": [A, C]})], f1(3 / 4, 3 / 4)),
        ([line({"cat": [A], "dog": [B]}, {"cat": [B], "dog": [A]})], 0),
        ([line({"cat": [A]}, {"cat": [B] * 100 + [A]}, dataset_name="COCO")], 0),
        ([line({"cat": [A]}, {"cat": [B] * 100 + [A]}, dataset_name="LVIS")], f1(1 / 101, 1)),
        # The recall ends at exactly 0.01, so the last precision that is read is the one just above a recall of 0.
        ([line({"cat": [A] * 200}, {"cat": [A, B, A]})], f1(1, 0.01)),
        ([line({"hot_dog": [A, B]}, {"Hot dog": [A], "hotdog": [B]})], f1(1, 1 / 2)),
        ([line({" cat": [A, B]}, {"cat": [A], "cat ": [B]})], 1),
    ],
)
def test_f1_of_coco_and_lvis(lines, expected):
    assert scored(*lines).coco_f1 == pytest.approx(expected)


def test_of_labels_that_become_one_f1_keeps_the_last_and_warns():
    with pytest.warns(LaNeuronWarning, match="leaves out 2 true or predicted shapes, first in 1.png"):
        assert scored(line({"Total": [A, B], "TOTAL": [C]}, {"total": [A, C]})).f1 == pytest.approx(f1(1 / 2, 1))


@pytest.mark.parametrize(
    ("task", "truth", "predictions", "right"),
    [
        ("gui", A, {"any": [[250, 50], [100, 100]]}, True),
        ("gui", A, {"any": [[60, 60, 130, 130]]}, True),  # its centre is inside
        ("gui", A, {"any": [[80, 80, 130, 130]]}, False),
        ("gui", A, {}, False),
        ("gui", [], {"any": [[0, 0]]}, False),
        ("hallucination", {"cat": [A]}, {"cat": []}, True),
        ("hallucination", {}, {"cat": [A]}, False),
    ],
)
def test_lines_that_are_right_or_wrong(task, truth, predictions, right):
    scores = scored(line(truth, predictions, task_name=task))
    assert (scores.accuracy, scores.f1, scores.coco_f1) == (right, right, None)


def test_screenspot_predictions_are_scored_by_source_and_type(cli, tmp_path):
    def shot(name, kind, point):
        names = {"image_name": name, "data_type": kind, "data_source": "CAD", "instruction": "save"}
        return names | {"gt": A, "extracted_predictions": {"save": [point]}}

    hit, miss = [50, 50], [150, 50]
    shots = [shot("a", "icon", hit), shot("b", "icon", miss), shot("c", "text", hit), shot("web_d", "text", hit)]
    path = write_lines(tmp_path / "p.jsonl", *shots)
    [scores] = score_predictions(path)
    assert (scores.dataset, scores.accuracy) == ("ScreenSpot-Pro", 0.75)
    assert scores.accuracy_by_group == {"CAD-icon": 0.5, "CAD-text": 1, "Web-text": 1}
    assert ["CAD-icon", "50.0"] in [row.split() for row in cli("eval", path)[1].splitlines()]
    with pytest.raises(InputError, match="line of ScreenSpot-Pro, but 'answer' is missing"):
        Evaluation(write_lines(path, {"file_name": "a.png", "instruction": "save"}))


def test_ap_is_what_pycocotools_gives_for_the_whole_set():
    rng, lines, truths, found = random.Random(0), [], [], []
    for image_id in range(1, 21):
        lines.append(line({}, {}, confidence={}))
        for _ in range(6):
            x, y, shift, confidence = rng.uniform(0, 300), rng.uniform(0, 300), rng.uniform(0, 20), rng.random()
            true_id, found_id = rng.choice([(1, 1), (2, 2), (3, 3), (1, 2), (3, 4)])
            lines[-1]["gt"].setdefault("abcde"[true_id], []).append([x, y, x + 50, y + 50])
            lines[-1]["extracted_predictions"].setdefault("abcde"[found_id], []).append([x + shift, y, x + 50, y + 50])
            lines[-1]["confidence"].setdefault("abcde"[found_id], []).append(confidence)
            truth = {"category_id": true_id, "bbox": [x, y, 50, 50], "area": 2500, "iscrowd": 0}
            truths.append({"id": len(truths) + 1, "image_id": image_id, **truth})
            place = [x + shift, y, 50 - shift, 50]
            found.append({"image_id": image_id, "category_id": found_id, "bbox": place, "score": confidence})
    coco, ids = COCO(), [{"id": number} for number in range(1, 21)]
    coco.dataset = {"info": {}, "images": ids, "categories": ids[:4], "annotations": truths}
    coco.createIndex()
    reference = COCOeval(coco, coco.loadRes(found), "bbox")
    reference.evaluate()
    reference.accumulate()
    reference.summarize()
    ours = scored(*lines)
    assert 0.1 < ours.ap < 0.9
    assert (ours.ap, ours.ap50) == pytest.approx(tuple(reference.stats[:2]))


def test_masks_agree_with_pycocotools():
    pixels = np.random.default_rng(0).random((40, 30)) < np.linspace(-0.3, 1.3, 30)
    coded = coco_masks.encode(np.asfortranarray(pixels.astype(np.uint8)))
    mask = Mask.from_coco({"size": coded["size"], "counts": coded["counts"].decode()})
    assert [[mask.contains(x, y) for x in range(30)] for y in range(40)] == pixels.tolist()


def test_the_command_scores_each_mode_and_its_saved_predictions_score_the_same(cli, tmp_path):
    labelled = write_labelled_scenes(tmp_path, 5)
    (tmp_path / "00004.png").unlink()
    status, printed, errors = cli("eval", demo.CHECKPOINT, labelled, "--out", tmp_path / "out", "--json")
    rows = [json.loads(row) for row in printed.splitlines()]
    assert (status, [row["mode"] for row in rows]) == (0, ["fast", "hybrid", "slow"])
    assert "skipped 1 of 5 images" in errors
    for row in rows:
        assert row["f1"] > 0.6
        assert row["boxes_per_second"] >= 4 * row["images_per_second"] > 0
        [again] = score_predictions(tmp_path / "out" / f"{row['mode']}.jsonl")
        assert (again.images, again.f1, again.coco_f1, again.ap) == (4, row["f1"], row["coco_f1"], row["ap"])
    assert f"{100 * again.f1:.1f}" in cli("eval", tmp_path / "out/slow.jsonl")[1]


def test_no_mode_is_timed_on_another_modes_image_features(tmp_path):
    write_grey(tmp_path / "1.png", 1, (112, 112))
    labelled = write_lines(tmp_path / "set.jsonl", line({"cat": [A]}, categories=["cat"]))
    graphs = []
    with scripted("<ref>cat</ref><box>None</box>", lambda graph, _: graphs.append(graph.name)) as detector:
        Evaluation(labelled).run(detector)
    assert graphs.count("vision_p64") == 3


@pytest.mark.parametrize(
    ("fields", "options", "message"),
    [
        ({"categories": None}, {}, "line 1 .* has no 'categories'"),
        ({"categories": [" "]}, {}, "has no categories"),
        ({"gt": {"cat": [[1, 2, 3]]}}, {}, "four numbers"),
        ({"gt": {"cat": [[1, 2, 3, 4, 5]]}}, {}, "a polygon"),
        ({"task_name": "keypoint", "gt": {"hand": [{"bbox": A, "keypoints": {}}]}}, {}, "gives no keypoints"),
        ({"gt": {"cat": [{"size": [4, 4], "counts": [3]}]}}, {}, "do not add up"),
        ({"image_path": "absent.png"}, {}, "none of the images was found"),
        ({}, {"modes": ["quick"]}, "generation_mode"),
        ({}, {"limit": 0}, "limit"),
    ],
)
def test_mistakes_are_refused_before_any_model(tmp_path, fields, options, message):
    write_grey(tmp_path / "1.png", 1)
    with pytest.raises(InputError, match=message):
        Evaluation(write_lines(tmp_path / "set.jsonl", line({}, categories=["cat"]) | fields), **options)


def test_boxes_given_by_width_and_height_warn(tmp_path):
    with pytest.warns(LaNeuronWarning, match="not x, y, w, h"):
        score_predictions(write_lines(tmp_path / "p.jsonl", line({"cat": [[50, 50, 10, 10]]}, {})))


def test_damaged_files_raise_only_our_errors(tmp_path):
    write_grey(tmp_path / "1.png", 1)
    path = write_lines(
        tmp_path / "set.jsonl",
        line({"cat": [A, B]}, {"cat": [NEAR_A]}, confidence={"cat": [0.5]}, categories=["cat"]),
        line({"cat": [SQUARE_MASK, {"size": [4, 4], "counts": "52203"}]}, {"cat": [[1, 1]]}, categories=["cat"]),
        line({"cat": [TRIANGLE]}, {"cat": [A, TRIANGLE]}, categories=["cat"], task_name=POLYGONS),
        line(A, {"cat": [[1, 1]]}, categories=["cat"], task_name="gui"),
    )
    score_predictions(path)
    refused = 0
    for damaged in mutations(path.read_bytes(), 600):
        path.write_bytes(damaged)
        try:
            assert all(0 <= each.f1 <= 1 for each in score_predictions(path))
            Evaluation(path)
        except LaNeuronError:
            refused += 1
    assert 0 < refused < 600
