"""Times Neuron artifacts on the first chip, each with as many replicas as the chip holds, all working at once.

python scripts/measure_replicas.py ARTIFACT-TP2 ARTIFACT-TP1
"""

import argparse
import multiprocessing
import statistics
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from threading import Barrier, BrokenBarrierError

from la_neuron import LaNeuronError, LaNeuronWarning, NeuronDetector
from la_neuron.cli.tables import table
from la_neuron.cli.tools.bench import WORKLOADS, Trial, time_trial
from la_neuron.core.errors import SettingsError
from la_neuron.engine.artifact.store import Artifact

SETTINGS = {"generation_mode": "hybrid", "temperature": 0, "max_new_tokens": 96}
LONE_REPEATS = 5


def time_replica(artifact: str, cores: range, workload: str, barrier: Barrier) -> tuple[float, float, int] | None:
    """A lone picture's seconds, and then the seconds and the images of the workload. None if another replica failed."""
    warnings.simplefilter("ignore", LaNeuronWarning)
    try:
        with NeuronDetector(artifact, cores=cores) as detector:
            lone = time_trial(detector, Trial("picture", SETTINGS, LONE_REPEATS))
            busy = time_trial(detector, Trial(workload, SETTINGS, 1), before_each=barrier.wait)
            return statistics.median(lone.seconds), busy.seconds[0], len(busy.latencies)
    except BrokenBarrierError:
        return None
    except BaseException:
        barrier.abort()
        raise


def time_chip(artifact: str, workload: str) -> tuple[int, int, float, float]:
    """The degree, the replicas, a lone picture's seconds, and all the replicas' images a second."""
    manifest = Artifact(artifact).manifest
    if manifest.chip is None or manifest.tensor_parallel > manifest.chip.cores:
        raise SettingsError(f"{artifact} is not for one Neuron chip, so it cannot be compared here")
    degree, context = manifest.tensor_parallel, multiprocessing.get_context("spawn")
    shares = [range(first, first + degree) for first in range(0, manifest.chip.cores, degree)]
    with context.Manager() as manager, ProcessPoolExecutor(len(shares), context) as pool:
        barrier = manager.Barrier(len(shares))
        futures = [pool.submit(time_replica, artifact, cores, workload, barrier) for cores in shares]
        lone, seconds, images = zip(*filter(None, [future.result() for future in futures]), strict=True)
    return degree, len(shares), statistics.median(lone), sum(images) / max(seconds)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("artifacts", metavar="ARTIFACT", nargs="+", help="the ratios are to the first one")
    parser.add_argument("--workload", choices=WORKLOADS, default="scenes", help="for each replica (default scenes)")
    arguments = parser.parse_args(argv)
    try:
        figures = [time_chip(artifact, arguments.workload) for artifact in arguments.artifacts]
    except LaNeuronError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    *_, first_lone, first_rate = figures[0]
    rows = [
        [tp, replicas, f"{1000 * lone:.0f}", f"{lone / first_lone:.2f}", f"{rate:.2f}", f"{rate / first_rate:.2f}"]
        for tp, replicas, lone, rate in figures
    ]
    print(table(["tp", "replicas", "a lone picture, ms", "ratio", "the chip's images a second", "ratio"], rows))
    return 0


if __name__ == "__main__":
    sys.exit(main())
