"""Measures what the host adds to the device's work. docs/reference/performance.md has the figures.

python -m scripts.measure_host [jpeg] [slots] [queue] [memory] [files]
"""

import argparse
import io
import multiprocessing
import random
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import torch
from PIL import Image, ImageFilter

from la_neuron import LaNeuronWarning, NeuronDetector, compile_model, demo, detect_dataset
from la_neuron.cli.tools.bench import peak_bytes
from la_neuron.core.images.picture import Picture
from la_neuron.engine.backends.patches import PatchMaker
from la_neuron.engine.backends.static import StaticBackend
from la_neuron.engine.backends.tensors import example_inputs
from la_neuron.engine.checkpoint.config import RELEASE, STEP_ROWS
from la_neuron.engine.profiles import Profile
from scripts.scenes import KINDS, make_scene

SMALL = Profile(patches=(128,), context_rows=(96,), cache_length=(192,), slots=8, answer_tokens=64)


def timed(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def medians_in_turn(actions: list[Callable[[], object]], rounds: int) -> list[float]:
    times = [[timed(action) for action in actions] for _ in range(rounds)]
    return [statistics.median(each) for each in zip(*times, strict=True)]


def scenes(count: int) -> Iterator[Image.Image]:
    rng = random.Random(0)
    return (make_scene(rng, (rng.choice([112, 140]), 112), rng.randint(1, 4)).image for _ in range(count))


def small_detector(profile: Profile = SMALL) -> NeuronDetector:
    with tempfile.TemporaryDirectory() as folder:
        return NeuronDetector(compile_model(demo.CHECKPOINT, Path(folder) / "model", buckets=profile, progress=False))


def jpeg() -> None:
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (3024, 4032, 3), np.uint8))
    scene = make_scene(random.Random(0), noise.size, 5).image
    Image.blend(scene, noise.filter(ImageFilter.GaussianBlur(1.5)), 0.5).save(file := io.BytesIO(), "JPEG", quality=92)
    vision = RELEASE.vision_config
    maker = PatchMaker(RELEASE, np.zeros((64, 64, vision.hidden_size), np.float32))

    def ours(patches: int) -> None:
        maker.inputs(Picture(file.getvalue()).for_model(RELEASE.patching, patches, exact=False), patches)

    def official(patches: int) -> None:
        Picture(file.getvalue()).for_model(RELEASE.patching, patches)

    for patches in (1024, 4096):
        quick, full = medians_in_turn([partial(ours, patches), partial(official, patches)], 9)
        print(
            f"a 12-megapixel JPEG of {file.tell() / 1e6:.1f} MB to {patches:,} patches: {1000 * quick:.0f} ms; a full "
            f"decode and the official resize alone: {1000 * full:.0f} ms; ratio {quick / full:.2f}"
        )


def slots() -> None:
    def step(detector: NeuronDetector) -> Callable[[], object]:
        backend = detector.engine.backend
        assert isinstance(backend, StaticBackend)
        graph = backend.plan.decode([0], STEP_ROWS, 1)
        inputs = example_inputs(graph, backend.source.config, backend.plan.cache)
        return lambda: backend.decode(graph, inputs).wait()

    profiles = [SMALL.model_copy(update={"slots": count, "cache_length": (2048,)}) for count in (1, 64)]
    one, many = medians_in_turn([step(small_detector(profile)) for profile in profiles], 300)
    print(f"a batch-1 step: {1000 * one:.2f} ms with 1 slot, {1000 * many:.2f} ms with 64; ratio {many / one:.2f}")


def queue() -> None:
    detector, images = small_detector(), list(scenes(2000))

    def all_at_once(count: int) -> None:
        detector.clear_caches()
        for call in [detector.submit(image, KINDS) for image in images[:count]]:
            call.result()

    all_at_once(50)
    before, long, after = (timed(partial(all_at_once, count)) for count in (200, 2000, 200))
    short = (before + after) / 2
    print(f"a queue of 200: {short:.1f} s; of 2,000: {long:.1f} s; ratio {long / short:.2f}")


def memory() -> None:
    from la_neuron.engine.backends.xla.calls import compile_count

    detector, marks = small_detector(), []
    modes = [{"generation_mode": mode} for mode in ("hybrid", "fast", "slow")]
    requests = ((image, KINDS, modes[at % 3]) for at, image in enumerate(scenes(5000)))
    for count, _result in enumerate(detector.iterate(requests), 1):
        if count in (500, 5000):
            marks.append((psutil.Process().memory_info().rss / 2**20, compile_count()))
    (early, compiles), (late, compiles_later) = marks
    print(
        f"memory at the 500th request: {early:,.0f} MiB; at the 5,000th: {late:,.0f} MiB ({late / early - 1:+.1%}); "
        f"{compiles_later - compiles} compiles between them"
    )


def folder_run(count: int) -> tuple[float, int]:
    warnings.simplefilter("ignore", LaNeuronWarning)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder, NeuronDetector.from_checkpoint(demo.CHECKPOINT) as detector:
        for at, image in enumerate(scenes(count)):
            image.save(Path(folder) / f"{at}.png")
        seconds = timed(lambda: detect_dataset(detector, folder, KINDS, out=Path(folder) / "results.jsonl"))
    return seconds, peak_bytes()


def files() -> None:
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as process:
        (short, small), (long, large) = process.map(folder_run, [500, 5000], chunksize=1)
    print(
        f"500 files: {short:.1f} s and {small / 2**20:,.0f} MiB; 5,000 files: {long:.1f} s and {large / 2**20:,.0f} "
        f"MiB; {long / short:.2f} times the time, {large / small - 1:+.1%} memory"
    )


MEASURES = {measure.__name__: measure for measure in (jpeg, slots, queue, memory, files)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Measures what the host adds to the device's work.")
    parser.add_argument("measures", nargs="+", choices=MEASURES)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", LaNeuronWarning)
    for name in arguments.measures:
        MEASURES[name]()
