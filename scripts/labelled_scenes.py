"""Writes generated scenes and their true boxes in the official evaluation's format, to try `la-neuron eval` on."""

import argparse
import json
import random
from pathlib import Path

from scripts.scenes import KINDS, make_scene

SIDES = (112, 448)  # what the demo model was trained on
MOST_SHAPES = 5


def write_labelled_scenes(folder: Path, count: int, seed: int = 0, most_shapes: int = MOST_SHAPES) -> Path:
    rng = random.Random(seed)
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "labelled.jsonl").open("x") as file:
        for index in range(count):
            scene = make_scene(rng, (rng.randint(*SIDES), rng.randint(*SIDES)), rng.randint(1, most_shapes))
            scene.image.save(folder / f"{index:05}.png")
            truth: dict[str, list[list[float]]] = {}
            for shape in scene.shapes:
                truth.setdefault(shape.kind, []).append([round(at, 1) for at in shape.box])
            names = {"dataset_name": "shapes", "task_name": "common_object_detection"}
            print(json.dumps({"image_path": f"{index:05}.png", "categories": KINDS, "gt": truth, **names}), file=file)
    return folder / "labelled.jsonl"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--most-shapes", type=int, default=MOST_SHAPES, help="the demo model errs on crowded scenes")
    parser.add_argument("--seed", type=int, default=0, help="another number gives other scenes")
    arguments = parser.parse_args()
    print(f"Wrote {write_labelled_scenes(arguments.folder, arguments.count, arguments.seed, arguments.most_shapes)}")
