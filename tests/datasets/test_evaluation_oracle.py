"""COCO F1, AP and AP50 on random sets, against the curves that pycocotools gives for the whole set."""

import json
import random

import numpy as np
import pytest
from pycocotools import mask as coco_masks
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from la_neuron import score_predictions
from tests.support.labelled import f1, line, scored, write_lines

CLASSES = ["cat", "dog", "cow", "hen", "never_there"]
OFFICIAL_GRID = {"iouThrs": np.arange(50, 100, 5) / 100, "recThrs": np.nextafter(np.arange(101) * 0.01, np.inf)}


def random_image(rng, number, kind):
    """Boxes lie on a coarse grid, so that IoUs tie and fall on thresholds, where rounding decides."""
    step = rng.choice([1, 0.1, 0.64, 7.3, 40])  # from COCO's small objects to its large ones

    def box(cells):
        return [round(each * step, 2) for each in cells]

    truths, found = [], []
    for _ in range(rng.choice([0, 1, 3, 12])):
        name, cells = rng.choice(CLASSES[:4]), [rng.randrange(8), rng.randrange(8), *rng.choices([4, 5, 10, 20], k=2)]
        if kind != "lines" and rng.random() < 0.05:
            cells[2] *= rng.choice([0, -1])
        truths.append((name, box(cells), kind != "lines" and rng.random() < 0.15))
        for _ in range(rng.choice([0, 1, 1, 3])):
            found.append((rng.choice([name] * 8 + CLASSES), box(each + rng.choice([0, 0, 0, -1, 1]) for each in cells)))
    strays = rng.choice([0, 0, 2, 2, 5, 250])  # the last passes the limit of 100 for a class
    found += [(rng.choice(CLASSES[:2]), box(rng.choices(range(-1, 12), k=4))) for _ in range(strays)]
    rng.shuffle(found)
    return {
        "id": number,
        "truths": truths,
        "found": [(name, corners(place), rng.choice([0.5, 0.9, rng.random()])) for name, place in found],
        "absent": rng.sample(CLASSES, 2),
        "partly": rng.sample(CLASSES, 1) if kind == "lvis" else [],
    }


def corners(box):
    return [box[0], box[1], box[0] + box[2], box[1] + box[3]]


def sides(box):
    return [box[0], box[1], box[2] - box[0], box[3] - box[1]]


def document(images, kind):
    records, annotations = [], []
    for image in images:
        records.append({"id": image["id"], "file_name": f"{image['id']}.png"})
        if kind == "lvis":
            records[-1]["neg_category_ids"] = list(map(CLASSES.index, image["absent"]))
            records[-1]["not_exhaustive_category_ids"] = list(map(CLASSES.index, image["partly"]))
        for name, box, is_crowd in image["truths"]:
            where = {"id": len(annotations) + 1, "image_id": image["id"], "category_id": CLASSES.index(name)}
            box = sides(corners(box)) if kind == "lines" else box
            annotations.append(where | {"bbox": box, "area": abs(box[2] * box[3]), "iscrowd": int(is_crowd)})
    categories = [{"id": at, "name": name} for at, name in enumerate(CLASSES)]
    return {"images": records, "annotations": annotations, "categories": categories}


def as_line(image):
    truth, places, confidence = {}, {}, {}
    for name, box, _ in image["truths"]:
        truth.setdefault(name, []).append(corners(box))
    for name, place, score in image["found"]:
        places.setdefault(name, []).append(place)
        confidence.setdefault(name, []).append(score)
    return line(truth, places, confidence=confidence, image_path=f"{image['id']}.png")


def reference(images, kind, official):
    """Precision [thresholds, recalls, classes] and recall [thresholds, classes]; -1 for a class with no true box."""
    images = [image | {"id": number} for number, image in enumerate(images)]  # equal scores rank in the file's order
    truth, found = document(images, kind), []
    for each in truth["annotations"] if kind == "lvis" else []:
        each["iscrowd"] = 0
    for image in images:
        boxed = {name for name, *_ in image["truths"]}
        judged = boxed if official and boxed else boxed | set(image["absent"] if kind == "lvis" else CLASSES)
        for name, place, score in (each for each in image["found"] if each[0] in judged):
            where = {"id": len(found) + 1, "image_id": image["id"], "category_id": CLASSES.index(name)}
            area = -1 if name in image["partly"] else 1  # out of range, which forgives a box that matches nothing
            found.append(where | {"bbox": sides(place), "area": area, "score": 0.2 if official else score})
    sets = COCO(), COCO()
    for each, dataset in zip(sets, (truth, truth | {"annotations": found}), strict=True):
        each.dataset = dataset
        each.createIndex()
    evaluation = COCOeval(*sets, "bbox")
    limit = 10_000 if official and kind == "lvis" else 100
    vars(evaluation.params).update(OFFICIAL_GRID if official else {}, maxDets=[limit], areaRng=[[0, 1e10]])
    evaluation.evaluate()
    evaluation.accumulate()
    return evaluation.eval["precision"][..., 0, 0], evaluation.eval["recall"][..., 0, 0]


def official_f1(precision, recall, kind):
    """Each curve's last precision, or the one before it where it has no hit. Classes that score 0 are left out."""
    lasts = np.zeros(recall.T.shape)
    latest = 0
    for name, threshold in np.ndindex(lasts.shape):
        if kind == "lines" and not threshold:
            latest = 0
        lasts[name, threshold] = latest = [latest, *(each for each in precision[threshold, :, name] if each > 0)][-1]
    means = [each[each > 0].mean() for each in (lasts.mean(1), recall.mean(0)) if (each > 0).any()]
    return f1(*means) if len(means) == 2 else 0


@pytest.mark.filterwarnings("ignore:.*(have no predictions|ends before it starts)")
@pytest.mark.parametrize("kind", ["lines", "coco", "lvis"])
@pytest.mark.parametrize("seed", range(12))
def test_the_official_figures_are_those_of_pycocotools(tmp_path, seed, kind):
    rng = random.Random(seed)
    images = [random_image(rng, number, kind) for number in rng.sample(range(99), 12)]
    annotations, lines = None, list(map(as_line, images))
    if kind != "lines":
        annotations = tmp_path / "instances.json"
        annotations.write_text(json.dumps(document(images, kind)))
        images[0]["found"], lines = [], rng.sample(lines[1:], len(lines) - 1)  # one image has no line
    [ours] = score_predictions(write_lines(tmp_path / "p.jsonl", *lines), annotations=annotations)

    precision, _ = reference(images, kind, official=False)
    expected = precision[precision >= 0].mean(), precision[0][precision[0] >= 0].mean()
    assert (ours.ap, ours.ap50) == pytest.approx(expected, abs=1e-12)
    assert ours.coco_f1 == pytest.approx(official_f1(*reference(images, kind, official=True), kind), abs=1e-12)
    assert 0 < ours.ap < ours.ap50 < 1


@pytest.mark.parametrize("spans", [((0.2, 0.9), (0.3, 1.4)), ((0.3, 0.9), (0.5, 1.1))])
def test_an_iou_of_a_half_rounds_as_in_pycocotools(spans):
    truth, found = ([left, 0, right, 1] for left, right in spans)
    [[overlap]] = coco_masks.iou([sides(found)], [sides(truth)], [0])
    assert scored(line({"cat": [truth]}, {"cat": [found]})).ap50 == pytest.approx(float(overlap >= 0.5))
