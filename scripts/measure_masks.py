"""Measures masks and `--tighten` with the real SAM on generated scenes. docs/reference/performance.md has the figures.

python -m scripts.measure_masks [--scenes 50] [--mask-model MODEL] [--small]
"""

import argparse
import json
import random
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import numpy as np

from la_neuron import Detection, NeuronDetector, Result, demo, detect_dataset, export_results
from la_neuron.core.results import segmenting
from la_neuron.core.results.boxes import iou
from la_neuron.core.results.masks import DEFAULT_SAM, Mask
from la_neuron.datasets.export import mask_cache
from scripts.labelled_scenes import MOST_SHAPES, SIDES
from scripts.scenes import KINDS, Scene, Shape, draw_scene, make_scene

RIGHT_IOU = 0.5
LARGE_SIDE = 4096
SMALL_SIDES = (16, 32, 64, 120, 160)


def true_mask(scene: Scene, shape: Shape) -> np.ndarray:
    alone, ground = (np.asarray(draw_scene(random.Random(0), scene.image.size, each).image) for each in ([shape], []))
    return np.any(alone != ground, axis=2)


def mask_iou(first: np.ndarray, second: np.ndarray) -> float:
    return float((first & second).sum() / (first | second).sum())


def _box_ious(annotation: dict, boxes: list) -> np.ndarray:
    x, y, width, height = annotation["bbox"]
    return iou(np.array([[x, y, x + width, y + height]]), np.array(boxes, float))[0]


def measure_scenes(folder: Path, count: int, model: str) -> None:
    rng, images, results = random.Random(0), folder / "images", folder / "results.jsonl"
    scenes = [
        make_scene(rng, (rng.randint(*SIDES), rng.randint(*SIDES)), rng.randint(1, MOST_SHAPES)) for _ in range(count)
    ]
    images.mkdir()
    for number, scene in enumerate(scenes):
        scene.image.save(images / f"{number}.png")
    with NeuronDetector.from_checkpoint(demo.CHECKPOINT) as detector:
        detect_dataset(detector, images, KINDS, out=results)
    documents = []
    for tighten in (False, True):
        start, out = time.perf_counter(), folder / f"{tighten}.json"
        written = export_results(results, out, masks=True, tighten=tighten, mask_model=model)
        print(f"{'From the cache' if tighten else 'With SAM'}: {written} images in {time.perf_counter() - start:.1f} s")
        documents.append(json.loads(out.read_text()))
    scene_of = {each["id"]: scenes[int(Path(each["file_name"]).stem)] for each in documents[0]["images"]}
    rows = []
    for loose, tight in zip(*(each["annotations"] for each in documents), strict=True):
        scene = scene_of[loose["image_id"]]
        masks = [true_mask(scene, each) for each in scene.shapes]
        before, after = (
            _box_ious(each, [Mask.from_pixels(mask).bounds() for mask in masks]) for each in (loose, tight)
        )
        best = before.argmax()
        rows.append((mask_iou(Mask.from_coco(loose["segmentation"]).pixels(), masks[best]), before[best], after[best]))
    every = np.array(rows)
    for name, chosen in (("All boxes", every), ("Boxes on a shape", every[every[:, 1] >= RIGHT_IOU])):
        print(
            "{}: {}, mask IoU {:.3f}, box IoU {:.3f}, tightened {:.3f}".format(name, len(chosen), *chosen.mean(axis=0))
        )


def measure_small(model: str) -> None:
    """From true boxes, a row of shapes for each size."""
    shapes = [
        Shape(kind, (left, top, left + side, top + side))
        for top, side in zip(range(31, 1000, 171), SMALL_SIDES, strict=False)
        for left, kind in zip(range(41, 1000, 203), KINDS, strict=False)
    ]
    scene = draw_scene(random.Random(0), (LARGE_SIDE, LARGE_SIDE), shapes)
    for name, large in (("One view", LARGE_SIDE), ("Closer views", segmenting.LARGE_IMAGE)):
        with patch.object(segmenting, "LARGE_IMAGE", large):
            result = Result(tuple(Detection(each.kind, each.box) for each in shapes), scene.image.size)
            masks = result.masks(scene.image, model)
        ious = [mask_iou(mask, true_mask(scene, each)) for mask, each in zip(masks, shapes, strict=True)]
        means = np.reshape(ious, (len(SMALL_SIDES), -1)).mean(axis=1)
        print(f"{name}:", ", ".join(f"{side} pixels {mean:.3f}" for side, mean in zip(SMALL_SIDES, means, strict=True)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scenes", type=int, default=50)
    parser.add_argument("--mask-model", default=DEFAULT_SAM)
    parser.add_argument("--small", action="store_true", help="measure small shapes in a large image instead")
    arguments = parser.parse_args()
    if arguments.small:
        measure_small(arguments.mask_model)
    else:
        with tempfile.TemporaryDirectory() as folder, patch.object(mask_cache, "cache_folder", lambda: Path(folder)):
            measure_scenes(Path(folder), arguments.scenes, arguments.mask_model)
