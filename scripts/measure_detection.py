"""Measures tiling, confidence and certainty on generated scenes. docs/reference/performance.md has the figures.

python -m scripts.measure_detection [--model MODEL] [--seeds 5] [--pictures 500]
"""

import argparse
import random
import warnings
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from la_neuron import LaNeuronWarning, NeuronDetector, Result, demo
from la_neuron.core.results.boxes import areas, intersections, iou
from scripts.scenes import KINDS, Scene, make_scene

TILE = 224
SHAPE_SIDE = 50
LARGE_SCENE = (2000, 2000)
SHAPES_IN_LARGE_SCENE = 200  # about as crowded as the small pictures
RIGHT_IOU = 0.5
ON_SHAPE = 0.5  # of a box's area
RESAMPLES = 1000


@dataclass(frozen=True)
class Score:
    shapes: int = 0
    found: int = 0
    boxes: int = 0
    doubles: int = 0  # boxes that lie on a shape of their label which has another

    def __add__(self, other: "Score") -> "Score":
        return Score(*(getattr(self, each.name) + getattr(other, each.name) for each in fields(self)))

    @property
    def recall(self) -> float:
        return self.found / self.shapes

    def __str__(self) -> str:
        precision = self.found / max(1, self.boxes)
        return f"{self.shapes} shapes, recall {self.recall:.3f}, precision {precision:.3f}, {self.doubles} doubles"


def _against_truth(result: Result, scene: Scene) -> tuple[np.ndarray, np.ndarray]:
    """The true boxes, and for each box found and each of those, whether their labels agree."""
    truth = np.array([shape.box for shape in scene.shapes]).reshape(-1, 4)
    kinds = np.array([shape.kind for shape in scene.shapes], str)
    return truth, np.array(result.labels, str)[:, None] == kinds


def is_right(result: Result, scene: Scene) -> np.ndarray:
    """Each shape makes one box right at most: the one of its label that fits it best."""
    truth, same_label = _against_truth(result, scene)
    right = np.zeros(len(result.xyxy), bool)
    for overlaps in (iou(result.xyxy, truth) * same_label).T:
        if overlaps.max(initial=0) >= RIGHT_IOU:
            right[overlaps.argmax()] = True
    return right


def score(result: Result, scene: Scene) -> Score:
    truth, same_label = _against_truth(result, scene)
    on_shape = same_label & (intersections(result.xyxy, truth) > ON_SHAPE * areas(result.xyxy)[:, None])
    doubles = (on_shape.sum(axis=0) - 1).clip(min=0).sum()
    return Score(len(truth), int(is_right(result, scene).sum()), len(result.xyxy), int(doubles))


def score_small_pictures(detector: NeuronDetector, seed: int, pictures: int = 80) -> Score:
    rng = random.Random(seed)
    scenes = [make_scene(rng, (TILE, TILE), rng.randint(1, 4), SHAPE_SIDE) for _ in range(pictures)]
    return sum(map(score, detector.detect_batch([scene.image for scene in scenes], KINDS), scenes), Score())


def score_large_scene(detector: NeuronDetector, seed: int, **settings: Any) -> Score:
    scene = make_scene(random.Random(seed), LARGE_SCENE, SHAPES_IN_LARGE_SCENE, SHAPE_SIDE)
    return score(detector.detect(scene.image, KINDS, **settings), scene)


def is_right_point(result: Result, scene: Scene) -> np.ndarray:
    """Each shape makes one point right at most: the first of its label inside its box."""
    right, labels = np.zeros(len(result.points), bool), np.array(result.point_labels, str)
    for shape in scene.shapes:
        inside = ((result.points >= shape.box[:2]) & (result.points <= shape.box[2:])).all(axis=1)
        right[np.flatnonzero(inside & (labels == shape.kind))[:1]] = True
    return right


def judged(detector: NeuronDetector, pictures: int, points: bool = False, **settings: Any) -> list[np.ndarray]:
    """For each picture, three rows: whether each detection is right, its confidence and its certainty.

    Many shapes are smaller or larger than the demo model knows. Certainty's formula was chosen on seeds 101 to 109.
    """
    rng = random.Random(0)
    scenes = [make_scene(rng, (TILE, TILE), rng.randint(1, 6), rng.randint(20, 110)) for _ in range(pictures)]
    if points:
        found = ((detector.point(scene.image, scene.shapes[0].kind, **settings), scene) for scene in scenes)
        return [np.array([is_right_point(r, scene), r.point_confidence, r.point_certainty]) for r, scene in found]
    results = detector.detect_batch([scene.image for scene in scenes], KINDS, **settings)
    return [np.array([is_right(r, scene), r.confidence, r.certainty]) for r, scene in zip(results, scenes, strict=True)]


def ranking(right: np.ndarray, wrong: np.ndarray) -> float:
    """The chance that a right box scores above a wrong one: the area under the ROC curve."""
    return float((np.sign(right[:, None] - wrong).mean() + 1) / 2)


def aucs(pictures: list[np.ndarray]) -> tuple[float, float, float]:
    """That of confidence, that of certainty, and the gain."""
    right, *scores = np.concatenate(pictures, axis=1)
    confidence, certainty = (ranking(each[right == 1], each[right == 0]) for each in scores)
    return confidence, certainty, certainty - confidence


def ranking_report(pictures: list[np.ndarray]) -> str:
    """With 95% bootstrap intervals. Whole pictures are resampled, since a picture's mistakes come together."""
    rng = random.Random(0)
    resampled = [aucs(rng.choices(pictures, k=len(pictures))) for _ in range(RESAMPLES)]
    intervals = np.nanpercentile(resampled, [2.5, 97.5], axis=0).T
    figures = zip(("confidence", "certainty", "gain"), aucs(pictures), intervals, strict=True)
    right, *scores = np.concatenate(pictures, axis=1)
    medians = [" and ".join(f"{np.median(each[right == kind]):.3f}" for each in scores) for kind in (1, 0)]
    return (
        ", ".join(f"{name} {auc:.3f} ({low:.3f} to {high:.3f})" for name, auc, (low, high) in figures)
        + f"; {(right == 1).sum()} right, medians {medians[0]}; {(right == 0).sum()} wrong, medians {medians[1]}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description="Measures tiling, confidence and certainty on generated scenes.")
    parser.add_argument(
        "--model", default=demo.CHECKPOINT, help="an artifact or a checkpoint (default: the demo model)"
    )
    parser.add_argument("--seeds", type=int, default=5, help="large scenes (default 5)")
    parser.add_argument("--pictures", type=int, default=500, help="pictures for each AUC (default 500)")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", LaNeuronWarning)
    seeds = range(arguments.seeds)
    with NeuronDetector.open(arguments.model) as detector:
        print(f"{TILE}×{TILE} pictures:", sum((score_small_pictures(detector, seed) for seed in seeds), Score()))
        for tile in (None, TILE):
            total = sum((score_large_scene(detector, seed, tile=tile) for seed in seeds), Score())
            print("{}×{} scenes,".format(*LARGE_SCENE), f"tile={tile}:", total, flush=True)
        for points, mode in ((False, "hybrid"), (False, "fast"), (False, "slow"), (True, "hybrid")):
            pictures = judged(detector, arguments.pictures, points, generation_mode=mode)
            print(f"AUC, {'points' if points else 'boxes'}, {mode}: {ranking_report(pictures)}", flush=True)


if __name__ == "__main__":
    main()
