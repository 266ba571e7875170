"""Measures each way of finding where to click, on generated 1920×1080 screens, with the demo model."""

import argparse
import random
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace

from la_neuron import NeuronDetector, Result, demo
from scripts.scenes import KINDS, Box, Scene, draw_scene, make_scene

SCREEN = (1920, 1080)
SHAPES = 8
NAMES = {kind: f"the {colour} {kind}" for kind, colour in zip(KINDS, ("red", "green", "blue", "yellow"), strict=True)}

Click = tuple[float, float] | None


def screens(count: int, side: int, copies: int, seed: int) -> Iterator[tuple[Scene, str, list[Box]]]:
    """Each with a phrase and its matches. Every fourth has none, and the others have `copies` among other shapes."""
    rng = random.Random(seed)
    for index in range(count):
        shapes, kind = make_scene(rng, SCREEN, SHAPES, side).shapes, rng.choice(KINDS)
        targets = rng.sample(shapes, copies if index % 4 else 0)
        others = [each for each in KINDS if each != kind]
        shapes = [replace(each, kind=kind if each in targets else rng.choice(others)) for each in shapes]
        yield draw_scene(rng, SCREEN, shapes), NAMES[kind], [each.box for each in targets]


def _only(result: Result) -> Click:
    return result[0].centre if len(result) == 1 else None


def ways(detector: NeuronDetector) -> dict[str, Callable[..., Click]]:
    return {
        "ground_gui": lambda *asked: _only(detector.ground_gui(*asked, temperature=0)),
        "ground_gui, refine": lambda *asked: _only(detector.ground_gui(*asked, temperature=0, refine=True)),
        "ground_gui, tile": lambda *asked: _only(detector.ground_gui(*asked, temperature=0, tile=448)),
        "ground_multi, tile": lambda *asked: _only(detector.ground_multi(*asked, temperature=0, tile=448)),
        "find_element": lambda *asked: detector.find_element(*asked).point,
    }


def outcome(click: Click, targets: list[Box]) -> str:
    """With several matches, any click is wrong."""
    if click is None:
        return "missed" if len(targets) == 1 else "rightly no click"
    is_hit = len(targets) == 1 and all(targets[0][axis] <= click[axis] <= targets[0][axis + 2] for axis in (0, 1))
    return "hit" if is_hit else "wrong click"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--side", type=int, default=60, help="of each shape, in pixels")
    parser.add_argument("--copies", type=int, default=1, help="of the target; with more, the phrase is ambiguous")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", help="the name of one way")
    given = parser.parse_args()
    warnings.simplefilter("ignore")
    with NeuronDetector.open(demo.CHECKPOINT) as model:
        for name, click in ways(model).items():
            if given.only in (None, name):
                before, cases = model.stats.requests, screens(given.count, given.side, given.copies, given.seed)
                counts = Counter(outcome(click(scene.image, phrase), targets) for scene, phrase, targets in cases)
                prompts = (model.stats.requests - before) / given.count
                print(f"{name}: {dict(sorted(counts.items()))}, {prompts:.1f} prompts a screen", flush=True)
