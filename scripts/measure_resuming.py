"""Times resuming a finished run, and exporting it, at one size and at ten times that."""

import argparse
import hashlib
import io
import json
import tempfile
import time
from pathlib import Path

from PIL import Image

from la_neuron import NeuronDetector, demo, detect_dataset, export_results

ROUNDS = 3


def write_finished_run(detector: NeuronDetector, root: Path, count: int) -> tuple[Path, Path]:
    """A folder of small pictures that all differ, and their result file. One real answer stands for all of them."""
    folder, out = root / "pictures", root / "results.jsonl"
    folder.mkdir(parents=True)
    detect_dataset(detector, demo.SAMPLE_PICTURE, ["circle"], out=out)
    line = json.loads(out.read_text())
    line["run_plan"]["files"] = count
    Image.new("RGB", (8, 8)).save(picture := io.BytesIO(), "PNG")
    with out.open("w") as file:
        for number in range(count):
            path, data = folder / f"{number}.png", picture.getvalue() + str(number).encode()
            path.write_bytes(data)
            origin = {"image": str(path), "path": str(path), "sha256": hashlib.sha256(data).hexdigest()}
            file.write(json.dumps(line | origin) + "\n")
    return folder, out


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=10_000, help="the smaller size")
    sizes = [times * parser.parse_args().files for times in (1, 10)]
    with tempfile.TemporaryDirectory() as temporary, NeuronDetector.open(demo.CHECKPOINT) as detector:
        runs = {size: write_finished_run(detector, Path(temporary, str(size)), size) for size in sizes}
        steps = {
            "resume": lambda folder, out: detect_dataset(detector, folder, ["circle"], out=out).already_done,
            "export as CSV": lambda _, out: export_results(out, out.with_suffix(".csv")),
        }
        for name, step in steps.items():
            seconds: dict[int, list[float]] = {size: [] for size in sizes}
            for size in sizes * ROUNDS:
                started = time.perf_counter()
                assert step(*runs[size]) == size
                seconds[size].append(time.perf_counter() - started)
            small, large = (sorted(seconds[size])[ROUNDS // 2] for size in sizes)
            print(
                f"{name}: {sizes[0]:,} files take {small:.1f} s, and ten times as many {large / small:.1f} times that"
            )


if __name__ == "__main__":
    main()
