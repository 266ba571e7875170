"""Measures tiling and confidence on generated scenes. docs/detecting.md has the figures.

python -m scripts.measure_detection [--model MODEL] [--seeds 5]
"""

import argparse
import random
import warnings
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from la_neuron import LaNeuronWarning, NeuronDetector, Result, demo
from la_neuron.results.boxes import areas, intersections, iou
from scripts.scenes import KINDS, Scene, make_scene

TILE = 224
SHAPE_SIDE = 50
LARGE_SCENE = (2000, 2000)
SHAPES_IN_LARGE_SCENE = 200  # about as crowded as the small pictures
RIGHT_IOU = 0.5
ON_SHAPE = 0.5  # of a box's area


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


def confidences(detector: NeuronDetector, pictures: int, **settings: Any) -> tuple[np.ndarray, np.ndarray]:
    """Those of the right boxes and of the wrong ones. Many shapes are smaller or larger than the demo model knows."""
    rng = random.Random(0)
    scenes = [make_scene(rng, (TILE, TILE), rng.randint(1, 6), rng.randint(20, 110)) for _ in range(pictures)]
    results = detector.detect_batch([scene.image for scene in scenes], KINDS, **settings)
    right = np.concatenate([is_right(result, scene) for result, scene in zip(results, scenes, strict=True)])
    confidence = np.concatenate([result.confidence for result in results])
    return confidence[right], confidence[~right]


def ranking(right: np.ndarray, wrong: np.ndarray) -> float:
    """The chance that a right box scores above a wrong one: the area under the ROC curve."""
    return float((np.sign(right[:, None] - wrong).mean() + 1) / 2)


def main() -> None:
    parser = argparse.ArgumentParser(description="Measures tiling and confidence on generated scenes.")
    parser.add_argument(
        "--model", default=demo.CHECKPOINT, help="an artifact or a checkpoint (default: the demo model)"
    )
    parser.add_argument("--seeds", type=int, default=5, help="large scenes (default 5)")
    parser.add_argument("--pictures", type=int, default=500, help="pictures for confidence (default 500)")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", LaNeuronWarning)
    seeds = range(arguments.seeds)
    with NeuronDetector.open(arguments.model) as detector:
        print(f"{TILE}×{TILE} pictures:", sum((score_small_pictures(detector, seed) for seed in seeds), Score()))
        for tile in (None, TILE):
            total = sum((score_large_scene(detector, seed, tile=tile) for seed in seeds), Score())
            print("{}×{} scenes,".format(*LARGE_SCENE), f"tile={tile}:", total, flush=True)
        for mode in ("hybrid", "fast", "slow"):
            right, wrong = confidences(detector, arguments.pictures, generation_mode=mode)
            print(
                f"confidence, {mode}: AUC {ranking(right, wrong):.3f}; {len(right)} right boxes, median "
                f"{np.median(right):.2f}; {len(wrong)} wrong, median {np.median(wrong):.2f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
