import argparse
import json
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any

import numpy as np

from la_neuron.backends.loading import holds_artifact
from la_neuron.cli.options import add_model_flags, add_settings_flags, given_settings, model_options, start_trace
from la_neuron.cli.tables import table
from la_neuron.compiler.artifact import Artifact
from la_neuron.errors import DeviceError, SettingsError
from la_neuron.performance.baseline import time_baseline
from la_neuron.performance.timing import Run, Timing, Trial, time_model
from la_neuron.performance.workloads import WORKLOADS
from la_neuron.tasks.settings import read_settings
from la_neuron.validation import suggestion

# The official token stream, from the one prompt that the official worker would send.
AS_OFFICIAL = {"guards": False, "ask_again": False, "labels_per_prompt": 1000}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser)
    parser.add_argument(
        "--workloads",
        help=f"from {','.join(WORKLOADS)}, each with an optional :MODE (default: all; with a baseline, two)",
    )
    parser.add_argument("--repeats", type=int, default=3, help="of each workload (default 3)")
    parser.add_argument(
        "--baseline",
        metavar="CHECKPOINT",
        nargs="?",
        const="",
        help="also time the code that this checkpoint carries (default: MODEL's). That runs its code: trust it first",
    )
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    add_settings_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    compared = arguments.baseline is not None
    trials, options = _trials(arguments, compared), model_options(arguments)
    baseline = None
    if compared:
        manifest = Artifact(arguments.model).manifest if holds_artifact(arguments.model) else None
        checkpoint = arguments.baseline or (manifest.source.name if manifest else arguments.model)
        device = options.get("device", "cpu")
        dtype = options.get("dtype", "float32" if device == "cpu" else "bfloat16")
        baseline = _in_own_process(time_baseline, checkpoint, dtype, device, trials)
        ours = _in_own_process(time_model, arguments.model, options, trials)
    else:
        start_trace(arguments)
        ours = time_model(arguments.model, options, trials)
    figures = {trial.name: _figures(timing) for trial, timing in zip(trials, ours.timings, strict=True)}
    memory = {"peak host memory, GiB": ours.peak_bytes / 2**30}
    if baseline:
        for trial, timing, theirs in zip(trials, ours.timings, baseline.timings, strict=True):
            figures[trial.name] |= _comparison(timing, theirs)
        memory |= {"baseline's": baseline.peak_bytes / 2**30, "share": ours.peak_bytes / baseline.peak_bytes}
    print(ours.description + (f" against {baseline.description}" if baseline else "") + "\n")
    rows = [[row, *(_cell(each[row]) for each in figures.values())] for row in figures[trials[0].name]]
    print(table(["", *figures], rows) + "\n\n" + "; ".join(f"{name} {value:.2f}" for name, value in memory.items()))
    if arguments.json:
        arguments.json.write_text(json.dumps({"model": ours.description, "workloads": figures, **memory}, indent=1))
    if baseline and not all(each["answers agree"] for each in figures.values()):
        print("The answers differ, so the times are not comparable. Was an image scaled, or a dtype narrower?")
        return 1
    return 0


def _trials(arguments: argparse.Namespace, compared: bool) -> list[Trial]:
    if arguments.repeats < 1:
        raise SettingsError(f"--repeats should be at least 1, not {arguments.repeats}")
    common = {"generation_mode": "hybrid", "temperature": 0, **(AS_OFFICIAL if compared else {})}
    trials = []
    for entry in (arguments.workloads or ("picture,prompts" if compared else ",".join(WORKLOADS))).split(","):
        name, _, mode = entry.strip().partition(":")
        if name not in WORKLOADS:
            raise SettingsError(f"unknown workload {name!r}: {suggestion(name, list(WORKLOADS))}")
        settings = common | given_settings(arguments) | ({"generation_mode": mode} if mode else {})
        read_settings("detect", settings)
        trials.append(Trial(name, settings, arguments.repeats))
    return trials


def _in_own_process(measure: Callable[..., Run], *arguments: Any) -> Run:
    """So that each has the whole host, and a peak memory of its own."""
    try:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            return process.submit(measure, *arguments).result()
    except BrokenProcessPool:
        raise DeviceError("a measuring process was killed, most likely for want of memory") from None


def _figures(timing: Timing) -> dict[str, Any]:
    stats, total, repeats = timing.stats, sum(timing.seconds), len(timing.seconds)
    padding = {
        "patches": (stats.patches_padded, stats.patches_used),
        "rows": (stats.rows_padded, stats.rows_used),
        "cache": (stats.cache_padded, stats.cache_used),
    }
    return {
        "whole workload, s": float(np.median(timing.seconds)),
        "first box, s": float(np.median(timing.first_boxes)) if timing.first_boxes else None,
        "latency p50, s": float(np.percentile(timing.latencies, 50)),
        "latency p95, s": float(np.percentile(timing.latencies, 95)),
        "boxes a second": timing.boxes / total,
        "images a second": len(timing.latencies) / total,
        "decoder passes": stats.forward_passes / repeats,
        **{f"{phase}, s": stats.seconds.get(phase, 0) / repeats for phase in ("vision", "context", "decode", "host")},
        "host time a pass, ms": 1000 * stats.seconds.get("host", 0) / max(1, stats.forward_passes),
        **{
            f"padding of {name}, %": 100 * (padded / used - 1) if used else None
            for name, (padded, used) in padding.items()
        },
    }


def _comparison(ours: Timing, theirs: Timing) -> dict[str, Any]:
    seconds = float(np.median(theirs.seconds))
    return {
        "baseline, s": seconds,
        "times the baseline's speed": seconds / float(np.median(ours.seconds)),
        "answers agree": ours.answers == theirs.answers,
    }


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.3g}" if value < 1000 else f"{value:.0f}"
    return "-" if value is None else "yes" if value else "NO"
