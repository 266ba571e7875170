"""What the official code computes with the demo model. tests/fixtures/README.md describes the files."""

import json
from pathlib import Path

from la_neuron import demo

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests" / "fixtures"
SHARED = ROOT.parent / "shared"  # NVIDIA's own files, which may not be copied; tests that need them skip without
TINY = demo.CHECKPOINT
SAMPLE = demo.SAMPLE_PICTURE
SHAPES = list(demo.LABELS)


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()]


GENERATIONS = read_lines(FIXTURES / "generations.jsonl")


def request(case, **settings):
    return FIXTURES / case["image"], case["prompt"], {**case["settings"], "guards": False, **settings}


def answer(detector, case, **settings):
    image, prompt, settings = request(case, **settings)
    return detector.predict(image, prompt, **settings)
