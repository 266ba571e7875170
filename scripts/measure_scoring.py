"""Measures the memory and time that `la-neuron eval` takes on a large generated run, with truth for every image."""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from la_neuron import Detection, Result
from la_neuron.core.storage.text import json_line
from la_neuron.datasets.saved.result_file import Line, Origin

CLASSES = [f"class {number}" for number in range(80)]
SIZE = (640, 480)


def write_run(folder: Path, count: int, boxes: int) -> None:
    rng = random.Random(0)
    with (folder / "results.jsonl").open("wb") as results, (folder / "truth.json").open("w") as truth:
        images = [{"id": at, "file_name": f"{at:012}.jpg", "width": SIZE[0], "height": SIZE[1]} for at in range(count)]
        categories = [{"id": at, "name": name} for at, name in enumerate(CLASSES)]
        truth.write(json.dumps({"images": images, "categories": categories})[:-1] + ', "annotations": [')
        for image in range(count):
            detections = []
            for number in range(image * boxes, (image + 1) * boxes):
                class_id, (x, y, width, height) = rng.randrange(80), (round(rng.uniform(20, 200), 2) for _ in range(4))
                box = {"id": number, "image_id": image, "category_id": class_id, "bbox": [x, y, width, height]}
                truth.write("," * (number > 0) + json.dumps(box | {"area": width * height, "iscrowd": 0}))
                place = tuple(at + rng.gauss(0, 8) for at in (x, y, x + width, y + height))
                detections.append(Detection(CLASSES[class_id], place, 1 - rng.random() ** 4, class_id))
            name = f"photos/{image:012}.jpg"
            origin = Origin(image=name, path=str(folder / name), sha256=f"{rng.getrandbits(256):064x}")
            results.write(json_line(Line(origin, Result(tuple(detections), SIZE, classes=CLASSES)).to_dict()))
        truth.write("]}")


def measure(folder: Path, *arguments: str) -> tuple[float, float]:
    """The command's peak resident GiB, and its seconds."""
    started = time.perf_counter()
    command = [sys.executable, "-m", "la_neuron", "eval", "results.jsonl", "--report", "report.html", *arguments]
    process = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{' '.join(command)} failed")
    return usage.ru_maxrss / 2**20, time.perf_counter() - started


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=int, default=200_000)
    parser.add_argument("--boxes", type=int, default=7, help="in each image, as in COCO")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        write_run(Path(temporary), given.results, given.boxes)
        counting, scoring = measure(Path(temporary)), measure(Path(temporary), "--truth", "truth.json")
    print(f"without truth: {counting[0]:.2f} GiB, {counting[1]:.0f} s")
    print(f"with truth:    {scoring[0]:.2f} GiB, {scoring[1] / counting[1]:.1f} times as long")
