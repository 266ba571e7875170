"""Scoring a saved run class by class, and its report."""

import json
import random
import re
import shutil

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from la_neuron import Detection, InputError, LaNeuronWarning, count_results, export_results, score_results
from la_neuron.core.results.drawing import percent_text
from la_neuron.datasets.scoring.matching import Curve
from scripts.labelled_scenes import write_labelled_scenes
from tests.support.recorded import FIXTURES, TINY
from tests.support.saved import found, write_coco, write_saved

CLASSES = ["cat", "dog", "owl"]
MARKUP = '</title></svg><img src=x onerror="document.title=1">&amp;{{7*7}}'
HERE, THERE = (2, 2, 20, 20), (30, 30, 50, 50)


def cat(place, confidence=0.9):
    return Detection("cat", place, confidence, 0)


def random_run(folder, seed):
    """Whole pixels and few confidences, so that overlaps and scores are often equal."""
    rng = random.Random(seed)

    def box():
        x, y = rng.randrange(0, 16, 2), rng.randrange(0, 16, 2)
        return x, y, x + rng.randrange(16, 40, 4), y + rng.randrange(16, 40, 4)

    def detection(name, place):
        near = tuple(at + rng.choice([0, 0, 1, 2]) for at in place)
        return Detection(name, near, rng.choice([0.3, 0.9, 0.99, rng.random()]), CLASSES.index(name))

    truth, results = {}, []
    for number in range(40):
        boxes = [(rng.choice(CLASSES), box(), {"iscrowd": int(rng.random() < 0.1)}) for _ in range(rng.randrange(8))]
        truth[f"{number}.png"] = boxes
        guesses = [each[:2] for each in boxes * 2 if rng.random() < 0.5] + [(rng.choice(CLASSES), box())]
        results.append(
            found(*{(each := detection(*guess)).coordinates: each for guess in guesses}.values(), classes=CLASSES)
        )
    sample = dict(rng.sample(list(truth.items()), 30))
    predicted = [
        {
            "image_id": id_,
            "category_id": 3 * each.class_id + 1,
            "score": each.confidence,
            "bbox": [x, y, x2 - x, y2 - y],
        }
        for id_, name in enumerate(sample, 1)
        for each in results[int(name.removesuffix(".png"))]
        for x, y, x2, y2 in [each.coordinates]
    ]
    return write_saved(folder, results), write_coco(folder / "truth.json", sample, CLASSES), predicted


@pytest.mark.parametrize(("seed", "iou"), [(0, 0.5), (1, 0.75), (2, 0.5)])
def test_each_classs_figures_are_those_of_pycocotools(tmp_path, seed, iou):
    results, truth, predicted = random_run(tmp_path, seed)
    reference = COCOeval(coco := COCO(truth), coco.loadRes(predicted), "bbox")
    reference.params.areaRng = reference.params.areaRng[:1]
    reference.evaluate()
    reference.accumulate()
    at, scores = round((iou - 0.5) / 0.05), score_results(results, truth, iou=iou)
    assert scores.images == 30
    for index, each in enumerate(scores.classes):
        curves = reference.eval["precision"][:, :, index, 0, -1]
        images = [image for image in reference.evalImgs if image and image["category_id"] == 3 * index + 1]
        is_right = np.concatenate([image["dtMatches"][at][image["dtIgnore"][at] == 0] > 0 for image in images])
        expected = curves.mean(), curves[0].mean(), is_right.mean(), reference.eval["recall"][at, index, 0, -1]
        assert (each.ap, each.ap50, each.precision, each.recall) == pytest.approx(expected, abs=1e-12)
        assert 0 < each.ap < each.ap50 < 1
    assert scores.total.ap == pytest.approx(reference.eval["precision"][..., 0, -1].mean())


@pytest.mark.parametrize("precision", [None, 0.6])
def test_no_threshold_is_better_than_the_chosen_one_and_an_export_applies_it(tmp_path, precision):
    results, truth, predicted = random_run(tmp_path, 3)
    scores = score_results(results, truth, precision=precision, thresholds=tmp_path / "t.json")
    assert any(scores.thresholds.values())
    export_results(results, tmp_path / "kept.json", thresholds=tmp_path / "t.json")
    kept, coco = COCO(tmp_path / "kept.json"), COCO(truth)
    for index, each in enumerate(scores.classes):
        reference = COCOeval(coco, coco.loadRes(predicted), "bbox")
        vars(reference.params).update(catIds=[3 * index + 1], areaRng=[[0, 1e9]])
        reference.evaluate()
        images = list(filter(None, reference.evalImgs))
        counted = [image["dtIgnore"][0] == 0 for image in images]
        confidence = np.concatenate(
            [np.array(image["dtScores"])[mask] for image, mask in zip(images, counted, strict=True)]
        )
        is_right = np.concatenate(
            [image["dtMatches"][0][mask] > 0 for image, mask in zip(images, counted, strict=True)]
        )
        cuts = [is_right[confidence >= low] for low in confidence]
        if precision is None:
            assert each.f1_at_threshold == max(2 * cut.sum() / (len(cut) + each.true_boxes) for cut in cuts)
        else:
            assert each.precision_at_threshold >= precision
            assert (
                each.recall_at_threshold == max(cut.sum() for cut in cuts if cut.mean() >= precision) / each.true_boxes
            )
        exported = [box["score"] for box in kept.loadAnns(kept.getAnnIds(catIds=[index + 1]))]
        assert each.threshold <= min(exported) <= confidence[confidence >= each.threshold].min()


def test_a_threshold_has_as_few_digits_as_part_the_boxes(tmp_path):
    results = write_saved(tmp_path, [found(cat(HERE, 0.999876543), cat(THERE, 0.99971), Detection("dog", HERE, 1, 1))])
    truth = write_coco(tmp_path / "t.json", {"0.png": [("cat", HERE)]})
    with pytest.warns(LaNeuronWarning, match="no threshold gives a precision of 0.95 for 'dog'"):
        assert score_results(results, truth, precision=0.95).thresholds == {"cat": 0.9998, "dog": 1}


@pytest.mark.parametrize("precision", [None, 0.9])
def test_a_class_that_misses_the_target_gets_the_nearest_threshold(tmp_path, precision):
    cats = cat(THERE, 0.95), cat(HERE, 0.85), cat((0, 30, 20, 50), 0.5)
    results = write_saved(tmp_path, [found(*cats, Detection("dog", HERE, 0.97, 1), classes=CLASSES)])
    truth = write_coco(tmp_path / "t.json", {"0.png": [("cat", HERE), ("dog", THERE), ("owl", THERE)]}, CLASSES)
    missed = "a precision of 0.9 for 'cat', 'dog'" if precision else "a right box for 'dog'"
    with pytest.warns(LaNeuronWarning, match=f"no threshold gives {missed}\\."):
        scores = score_results(results, truth, precision=precision, report=tmp_path / "report.html")
    assert scores.thresholds == {"cat": 0.8, "dog": 0.98, "owl": None}
    with pytest.warns(LaNeuronWarning, match="no threshold for 'owl'"):
        export_results(results, tmp_path / "kept.json", thresholds=scores.thresholds)
    assert [box["score"] for box in COCO(tmp_path / "kept.json").anns.values()] == [0.95, 0.85]


def test_a_higher_precision_never_keeps_more_boxes():
    rng = np.random.default_rng(0)
    for _ in range(300):
        scores = np.sort(rng.random(rng.integers(1, 30)).round(rng.integers(1, 4)))[::-1]
        curve = Curve(scores, rng.random(len(scores)) < rng.random(), 30)
        best, targets = max(curve.rates(each).precision for each in scores), np.linspace(0, 1, 21)
        kept = [curve.rates(curve.threshold(target) or 0) for target in targets]
        counts = [each.right + each.false for each in kept]
        assert counts == sorted(counts, reverse=True)
        assert all((each.precision or 0) >= min(target, best) for each, target in zip(kept, targets, strict=True))
        assert best or counts[0] == (scores == 1).sum()


def test_a_precision_that_is_just_met_counts_and_equal_overlaps_go_to_the_later_true_box(tmp_path):
    results = write_saved(tmp_path, [found(cat((2, 0, 22, 20)), cat((0, 0, 12, 20), 0.8), cat(THERE, 0.95))])
    truth = write_coco(tmp_path / "t.json", {"0.png": [("cat", (0, 0, 20, 20)), ("cat", (4, 0, 24, 20))]})
    scores = score_results(results, truth, precision=2 / 3)
    assert (scores.total.recall, scores.thresholds["cat"]) == (1, 0)


def test_a_point_is_right_in_a_box_and_a_page_may_have_hundreds_of_boxes(tmp_path):
    grid = [(x, y, x + 2, y + 2) for x in range(0, 54, 3) for y in range(0, 54, 3)]
    results = write_saved(
        tmp_path, [found(cat((9, 9)), cat((10, 10)), cat((25, 25)), cat((55, 55))), found(*map(cat, grid))]
    )
    truth = {"0.png": [("cat", (0, 0, 28, 28)), ("cat", HERE)], "1.png": [("cat", place) for place in grid]}
    total = score_results(results, write_coco(tmp_path / "t.json", truth)).total
    assert (total.recall, total.detections - total.true_boxes) == (1, 2)


def test_only_classes_that_both_sides_know_are_scored(tmp_path):
    results = write_saved(tmp_path, [found(cat(HERE), Detection("dog", THERE, 0.9, 1), Detection("a rock", HERE, 0.9))])
    truth = write_coco(tmp_path / "t.json", {"0.png": [("Cat", HERE), ("owl", THERE)]}, ["Cat", "owl"])
    with pytest.warns(LaNeuronWarning) as caught:
        scores = score_results(results, truth)
    assert [(each.name, each.f1) for each in scores.classes] == [("cat", 1)]
    assert "did not look for 'owl'" in str(caught[0].message) and "has no class 'dog'" in str(caught[2].message)
    assert str(caught[1].message) == "left out unmatched boxes, whose label is none of the classes: 1"
    with pytest.raises(InputError, match=r"has the classes 'owl', and .* has 'cat', 'dog'"):
        score_results(results, write_coco(truth, {"0.png": [("owl", HERE)]}, ["owl"]))


def test_lvis_judges_only_what_it_looked_for(tmp_path):
    results = write_saved(tmp_path, [found(cat(HERE), cat(THERE))] * 3)
    truth = write_coco(tmp_path / "t.json", {"0.png": [("cat", HERE)], "1.png": [], "2.png": []})
    document = json.loads(truth.read_text())
    for image, absent in zip(document["images"], ([], [], [1]), strict=True):
        image.update(neg_category_ids=absent, not_exhaustive_category_ids=[1] if image["id"] == 1 else [])
    truth.write_text(json.dumps(document))
    assert score_results(results, truth).total.precision == 1 / 3


def test_a_model_is_scored_on_any_truth_as_its_saved_run_is(cli, tmp_path):
    official = write_labelled_scenes(tmp_path / "scenes", 3)
    status, printed, _ = cli("eval", TINY, "--truth", official, "--json", "--out", tmp_path / "run")
    assert status == 0 and json.loads(printed.splitlines()[-1])["f1"] == 1
    assert cli("eval", tmp_path / "run/results.jsonl", official, "--json")[1] == printed
    for format, truth in [("yolo", "data.yaml"), ("cvat", "annotations/instances_default.json"), ("coco", "")]:
        export_results(tmp_path / "run/results.jsonl", tmp_path / format, format)
        total = json.loads(cli("eval", TINY, tmp_path / format / truth, "--json", "--limit", 2)[1].splitlines()[-1])
        assert (total["images"], total["ap"]) == (2, 1)
    shutil.rmtree(tmp_path / "coco/images")
    assert "folder with --images" in cli("eval", TINY, "--truth", tmp_path / "coco")[2]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("r.jsonl --precision 0.9", "needs --truth"),
        ("r.jsonl --truth t.json --precision 95", "precision should be less than or equal to 1"),
        ("r.jsonl --truth t.json --temperature 0", "is for running a model"),
        ("r.jsonl --truth t.json --report t.json", "name it .html"),
        ("r.jsonl --truth t.json --thresholds cat=0.9", "eval chooses the thresholds"),
        ("r.jsonl --truth t.json --device cuda", "is for running a model"),
        ("r.jsonl --truth t.json --thresholds r.jsonl", "not an earlier export"),
        ("r.jsonl --truth data", "no labelled image"),
        ("r.jsonl --truth r.jsonl", "holds the model's results"),
        ("r.jsonl --truth gone.json", "gone.json"),
        ("gone.jsonl --truth t.json", "cannot open .*gone.jsonl"),
        ("t.json --truth t.json", "which t.json is not"),
        ("model --truth t.json --modes fast", "for the official evaluation"),
    ],
)
def test_mistakes_are_named(cli, tmp_path, monkeypatch, arguments, cause):
    write_saved(tmp_path, [found(cat(HERE))])
    write_coco(tmp_path / "t.json", {"0.png": [("cat", HERE)]})
    monkeypatch.chdir(tmp_path)
    status, _, errors = cli("eval", *arguments.split())
    assert status == 1 and re.search(cause, errors), errors


def test_a_run_with_no_class_to_score_still_gets_its_report(tmp_path):
    saved, truth = write_saved(tmp_path, [found(classes=[])]), write_coco(tmp_path / "t.json", {"0.png": []}, [])
    assert score_results(saved, truth, report=tmp_path / "r.html").classes == [] and (tmp_path / "r.html").exists()


def test_a_released_file_is_counted_and_reported_without_its_images(tmp_path):
    with pytest.warns(LaNeuronWarning, match="without their images"):
        counts = count_results(FIXTURES / "stored/results-1.jsonl", report=tmp_path / "r.html")
    assert counts.faults["failed"] == 1 and sum(each.detections for each in counts.classes) > 0
    assert "<rect" in (tmp_path / "r.html").read_text()


def test_the_report_shows_errors_and_keeps_markup_as_text(browser, tmp_path):
    marked, classes = Detection(MARKUP, HERE, 0.6, 1), ["cat", MARKUP]
    results = [found(cat(HERE), classes=classes), found(marked, cat(THERE, 0.95), classes=classes)]
    saved = write_saved(tmp_path, results, ["fine.png", "<b>bad.png"])
    truth = {"fine.png": [("cat", HERE), (MARKUP, THERE)], "<b>bad.png": [("cat", HERE)]}
    score_results(saved, write_coco(tmp_path / "t.json", truth, classes), report=tmp_path / "scores.html")
    count_results(saved, report=tmp_path / "counts.html")
    with browser.new_page() as page:
        requests = []
        page.on("request", lambda request: requests.append(request.url))

        def cells(table):
            return [row.locator("th, td").all_inner_texts() for row in page.locator(f"#{table} tr").all()]

        page.goto((tmp_path / "scores.html").as_uri())
        assert cells("confusions")[1:] == [["cat", "1", "1", ""], [MARKUP, "", "", "1"], ["No object", "1", "", ""]]
        assert cells("scores")[2][:6] == ["cat", "2", "2", "50.0", "50.0", "50.0"]
        assert page.locator("figure:has(image) figcaption").all_inner_texts() == [
            "<b>bad.png\n1 missed, 2 false, 0 right",
            "fine.png\n1 missed, 0 false, 1 right",
        ]
        assert page.locator("g.false title").first.text_content() == f"{MARKUP} 0.60"
        assert (page.locator("polyline").count(), page.locator("img, script").count()) == (2, 0)
        page.goto((tmp_path / "counts.html").as_uri())
        assert cells("counts")[2][:2] == [MARKUP, "1"] and [row[1] for row in cells("spread")[1:4]] == ["0", "1", "2"]
        assert page.locator("figcaption").first.inner_text() == "<b>bad.png\nlowest certainty 0.60"
        assert not page.locator("img, script").count()
        assert [url for url in requests if not url.startswith(("data:", tmp_path.as_uri()))] == []


def test_a_report_on_a_part_opens_with_every_warning_and_fits_a_phone(browser, cli, tmp_path):
    stray = Detection("<780>", THERE, 0.9)
    saved = write_saved(tmp_path, [found(cat(HERE, 0.985), stray, classes=["cat"]), found(cat(HERE), classes=["cat"])])
    saved.write_bytes(saved.read_bytes() + saved.read_bytes()[:40])
    truth = write_coco(tmp_path / "t.json", {f"{each}.png": [("cat", HERE), ("dog", THERE)] for each in range(4)})
    status, _, errors = cli("eval", saved, "--truth", truth, "--partial", "--report", tmp_path / "scores.html")
    warned = [line.removeprefix("warning: ") for line in errors.splitlines() if line.startswith("warning: ")]
    causes = ("did not look for 'dog'", "unmatched boxes", "cut short", "2.png")
    assert status == 0 and [sum(cause in each for each in warned) for cause in causes] == [1] * 4, errors
    cli("eval", saved, "--partial", "--report", tmp_path / "counts.html")
    overflowing = "[...document.querySelectorAll('html, .scroll')].filter(each => each.scrollWidth > each.clientWidth)"
    with browser.new_page(viewport={"width": 360, "height": 740}) as page:
        page.goto((tmp_path / "scores.html").as_uri())
        assert page.locator("h1 + #warnings li").all_inner_texts() == warned
        assert "In the 2 scored images, the scored classes have no missed object" in page.inner_text("body")
        assert page.locator("[data-name=Threshold]").first.is_visible() and page.evaluate(overflowing) == []
        page.goto((tmp_path / "counts.html").as_uri())
        assert page.locator("svg text").all_text_contents()[:2] == ["cat 0.98", "<780> (unmatched) 0.90"]
        assert page.evaluate(overflowing) == []


def test_no_score_is_rounded_up_to_a_whole_number():
    shown = {0: "0.0", 0.29: "29.0", 2 / 3: "66.7", 0.8996: "89.9", 0.9999: "99.9", 1: "100.0"}
    assert {share: percent_text(share) for share in shown} == shown
