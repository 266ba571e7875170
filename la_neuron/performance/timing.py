"""Times workloads on a detector."""

import resource
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from la_neuron.detector import NeuronDetector
from la_neuron.errors import LaNeuronWarning
from la_neuron.performance.workloads import WORKLOADS, Request
from la_neuron.records import Stats
from la_neuron.results.result import Result


@dataclass(frozen=True)
class Trial:
    workload: str
    settings: dict[str, Any]
    repeats: int

    @property
    def name(self) -> str:
        return f"{self.workload}:{self.settings['generation_mode']}"


@dataclass
class Timing:
    """Over all the repeats of a trial. A request's times count from when the whole workload arrived."""

    seconds: list[float] = field(default_factory=list)  # of each repeat
    latencies: list[float] = field(default_factory=list)
    first_boxes: list[float] = field(default_factory=list)
    answers: list[str] = field(default_factory=list)
    boxes: int = 0
    stats: Stats = field(default_factory=Stats)


@dataclass(frozen=True)
class Run:
    description: str
    timings: list[Timing]
    peak_bytes: int


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def time_model(model: str, options: dict[str, Any], trials: list[Trial]) -> Run:
    with NeuronDetector.open(model, progress=True, **options) as detector, warnings.catch_warnings():
        warnings.simplefilter("ignore", LaNeuronWarning)
        detector.detect(*WORKLOADS["picture"]().requests[0], max_new_tokens=1, ask_again=False)  # pages in the code
        return Run(repr(detector), [time_trial(detector, trial) for trial in trials], peak_bytes())


def time_trial(detector: NeuronDetector, trial: Trial) -> Timing:
    workload, timing = WORKLOADS[trial.workload](), Timing()

    def follow(request: Request, started: float) -> Result:
        first_box = None
        for event in detector.stream(*request, **trial.settings):
            if first_box is None and not isinstance(event, Result):
                first_box = time.perf_counter() - started
        timing.latencies.append(time.perf_counter() - started)
        timing.first_boxes += [] if first_box is None else [first_box]
        assert isinstance(event, Result)
        return event

    for _ in range(trial.repeats):
        detector.clear_caches()
        detector.detect_batch(workload.earlier, progress=False, **trial.settings)
        before, count = detector.stats, len(workload.requests)
        with ThreadPoolExecutor(count) as callers:
            started = time.perf_counter()
            results = list(callers.map(follow, workload.requests, [started] * count))
            timing.seconds.append(time.perf_counter() - started)
        timing.answers += [result.answer for result in results]
        timing.boxes += sum(map(len, results))
        timing.stats += detector.stats - before
    return timing
