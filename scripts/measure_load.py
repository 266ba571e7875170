"""Measures how a detector takes calls of thousands of tiles: python -m scripts.measure_load [MEASURE ...]"""

import argparse
import statistics
import threading
import time
import warnings
from collections.abc import Callable

import psutil
from PIL import Image

from la_neuron import Detection, LaNeuronWarning, NeuronDetector, demo
from la_neuron.engine.calls.tiling import TileDetection, Tiling, merge_tiles

REPEATS = 5
TILE, OBJECT, PITCH = 224, 40, 70  # pixels


def seconds(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def deadline(detector: NeuronDetector) -> None:
    image = Image.open(demo.SAMPLE_PICTURE).resize((2000, 2000))
    times = [seconds(lambda: detector.detect(image, "circle", tile=28, deadline=0.1)) for _ in range(REPEATS)]
    print(
        f"9,025 tiles with a deadline of 0.1 s return after {statistics.median(times):.2f} s, at most {max(times):.2f}"
    )


def cancel(detector: NeuronDetector) -> None:
    image = Image.open(demo.SAMPLE_PICTURE).resize((2000, 2000))

    def small_call(cancelled: int) -> float:
        detector.clear_caches()
        calls = [detector.submit(image, "circle", tile=28) for _ in range(cancelled)]
        time.sleep(0.5)
        for call in calls:
            call.cancel()
        return seconds(lambda: detector.detect(demo.SAMPLE_PICTURE, demo.LABELS))

    alone, after = map(statistics.median, zip(*[(small_call(0), small_call(4)) for _ in range(REPEATS)], strict=True))
    print(f"After four such calls are cancelled, a small one takes {after / alone:.2f} times its usual {alone:.2f} s")


def memory(detector: NeuronDetector) -> None:
    image, process, ended = Image.new("RGB", (12_000, 9000), "white"), psutil.Process(), threading.Event()

    def peak(**settings: float) -> int:
        before = most = process.memory_info().rss
        ended.clear()
        detector.submit(image, "circle", **settings).future.add_done_callback(lambda _: ended.set())  # type: ignore[arg-type]
        while not ended.wait(0.005):
            most = max(most, process.memory_info().rss)
        return most - before

    whole, tiled = peak(), peak(tile=448, deadline=5)
    print(f"108 megapixels take {tiled / 2**20:.0f} MiB in tiles, {tiled / whole:.2f} times what they take whole")


def grid_of_objects(side: int) -> tuple[list[TileDetection], list[Detection], Tiling]:
    """What perfect tiles see of `side` × `side` squares, cut where they cross an edge; and a tenth seen from afar."""
    tiling, seen = Tiling((side * PITCH, side * PITCH), TILE, 0.25), []
    for tile, (left, top, right, bottom) in enumerate(tiling.regions):
        for x in range(left - left % PITCH, right, PITCH):
            for y in range(top - top % PITCH, bottom, PITCH):
                box = (max(x, left), max(y, top), min(x + OBJECT, right), min(y + OBJECT, bottom))
                if box[0] < box[2] and box[1] < box[3]:
                    seen.append(TileDetection(Detection("square", box, 0.9), tile))
    return seen, [each.detection for each in seen[::10]], tiling


def merge(_: NeuronDetector) -> None:
    scenes = [grid_of_objects(side) for side in (30, 94)]
    few, many = (min(seconds(lambda: merge_tiles(*scene, True)) for _ in range(2)) for scene in scenes)  # noqa: B023
    counts = [len(scene[0]) for scene in scenes]
    print(
        f"Merging {counts[1]:,} boxes takes {many:.1f} s: {counts[1] / counts[0]:.1f} times the boxes "
        f"take {many / few:.1f} times as long"
    )


MEASURES = {measure.__name__: measure for measure in (deadline, cancel, memory, merge)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measures", nargs="*", metavar="MEASURE", help=f"{', '.join(MEASURES)} (default: all)")
    warnings.simplefilter("ignore", LaNeuronWarning)
    with NeuronDetector.from_checkpoint(demo.CHECKPOINT, max_patches=1024) as detector:
        detector.detect(demo.SAMPLE_PICTURE, demo.LABELS, tile=224)
        for name in parser.parse_args().measures or MEASURES:
            MEASURES[name](detector)


if __name__ == "__main__":
    main()
