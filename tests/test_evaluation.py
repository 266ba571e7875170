import json
import random

import numpy as np
import pytest
from pycocotools import mask as coco_masks
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from la_neuron import Evaluation, InputError, LaNeuronError, LaNeuronWarning, demo, score_predictions
from la_neuron.evaluation.cases import Case, Mask
from la_neuron.evaluation.metrics import score
from scripts.labelled_scenes import write_labelled_scenes
from tests.support.folders import read_records, write_grey
from tests.support.mutations import mutations
from tests.support.scripted import box, scripted

A, B, C = [0, 0, 100, 100], [200, 0, 300, 100], [400, 0, 500, 100]
NEAR_A = [0, 0, 100, 72]  # IoU 0.72: a hit at five of the ten thresholds
SQUARE_MASK = {"size": [4, 4], "counts": [5, 2, 2, 2, 5]}


def line(gt, predictions=None, **fields):
    names = {"image_path": "1.png", "dataset_name": "set", "task_name": "common_object_detection"}
    return names | {"gt": gt, "extracted_predictions": predictions} | fields


def scored(*lines):
    return score([Case.model_validate(each) for each in lines])


def write_lines(path, *lines):
    path.write_text("".join(json.dumps(each) + "\n" for each in lines))
    return path


def f1(precision, recall):
    return 2 * precision * recall / (precision + recall)


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ([line({"cat": [A]}, {"cat": [NEAR_A]})], 0.5),
        ([line({"cat": [A]}, {"cat": [[0, 0, 100, 85]]})], 0.8),  # at the threshold is a hit
        ([line({"cat": [A]}, {})], 0),
        ([line({}, {})], 1),
        ([line({}, {"cat": [A]})], 0),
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
    ],
)
def test_f1_of_coco_and_lvis(lines, expected):
    assert scored(*lines).coco_f1 == pytest.approx(expected)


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
    ("fields", "answer", "question", "expected"),
    [
        ({}, box(1, 1, 9, 9) + "<ref>a</ref>" + box(1000, 1000, 500, 0), "a</c>b.", {"a": [[50, 0, 99, 49]]}),
        ({"dataset_name": "SROIE"}, "<ref>Sum</ref>" + box(0, 0, 100, 100), "box format.", {"Sum": [[0, 0, 10, 5]]}),
        ({"task_name": "pointing"}, box(500, 500), "Point to: a. | Point to: b.", {"a": [[50, 25]], "b": [[50, 25]]}),
    ],
)
def test_predictions_are_saved_as_the_official_code_saves_them(tmp_path, fields, answer, question, expected):
    write_grey(tmp_path / "root/1.png", 1, (100, 50))
    labelled = write_lines(tmp_path / "set.jsonl", line({"a": [A]}, categories=["a", "b"], **fields))
    with scripted(answer) as detector:
        evaluation = Evaluation(
            labelled, images=tmp_path / "root", modes=["slow"], short_side=84, out=tmp_path, ask_again=False
        )
        evaluation.run(detector)
    [saved] = read_records(tmp_path / "slow.jsonl")
    assert saved["extracted_predictions"] == expected
    assert saved["question"].endswith(question)
    assert {"image_path", "gt", "dataset_name", "raw_response", "task_name"} < saved.keys()


@pytest.mark.parametrize(
    ("fields", "options", "message"),
    [
        ({"categories": None}, {}, "line 1 .* has no 'categories'"),
        ({"categories": [" "]}, {}, "has no categories"),
        ({"gt": {"cat": [[1, 2, 3]]}}, {}, "four numbers"),
        ({"gt": {"cat": [{"size": [4, 4], "counts": [3]}]}}, {}, "do not add up"),
        ({"image_path": "absent.png"}, {}, "none of the images is there"),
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
