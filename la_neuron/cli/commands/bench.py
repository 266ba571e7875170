"""`la-neuron bench`."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np

from la_neuron.cli.options import add_model_flags, add_settings_flags, given_settings, model_options, start_trace
from la_neuron.cli.tables import table
from la_neuron.cli.tools.bench import USUAL_WORKLOADS, WORKLOADS, Run, Timing, Trial, is_gpu, time_baseline, time_model
from la_neuron.cli.tools.verify import LIMITS, mean_box_iou
from la_neuron.core.errors import DeviceError, SettingsError, require, require_engine
from la_neuron.core.queries.tasks import parse_settings
from la_neuron.core.results.parsing import parse_answer
from la_neuron.core.settings import AUTO
from la_neuron.core.storage.s3 import refuse_remote
from la_neuron.core.threads import in_own_process
from la_neuron.core.validation import suggestion
from la_neuron.engine.artifact.store import Artifact
from la_neuron.engine.backends.registry import holds_artifact, plan_variant
from la_neuron.engine.graphs import PHASES
from la_neuron.engine.hardware import has_nvidia_driver

# The official token stream, from the one prompt that the official worker would send.
AS_OFFICIAL = {"guards": False, "ask_again": False, "labels_per_prompt": 1000}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser)
    parser.add_argument(
        "--workloads",
        help=f"any of {','.join(WORKLOADS)}; picture:slow also sets the generation mode "
        "(default: all but scenes, or picture,prompts with --baseline)",
    )
    parser.add_argument("--repeats", type=int, default=3, help="how many times to run each workload (default 3)")
    parser.add_argument(
        "--baseline",
        metavar="CHECKPOINT",
        nargs="?",
        const="",
        help="also time the official code in this checkpoint (default: MODEL's). It is run, so you must trust it",
    )
    parser.add_argument(
        "--rehearse",
        metavar="PROFILE",
        help="run the padded passes that an inf2 would with this bucket profile, to estimate its time",
    )
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    add_settings_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    require_engine()
    refuse_remote(arguments.json, "--json")
    compared = arguments.baseline is not None
    trials, options = _trials(arguments, compared), model_options(arguments)
    baselines, device = [], "cpu"
    if compared and arguments.lora is not None:
        raise SettingsError("the baseline's code cannot load an adapter, so leave out --lora or --baseline")
    if compared:
        require("transformers", "baseline", "--baseline")
        manifest = Artifact(arguments.model).manifest if holds_artifact(arguments.model) else None
        checkpoint = arguments.baseline or (manifest.source.name if manifest else arguments.model)
        if options.get("device", AUTO) == AUTO and not (manifest or arguments.rehearse) and has_nvidia_driver():
            options = in_own_process(plan_variant, arguments.model, options)[1]  # so that both take the same device
        device = options.get("device", "cpu").replace(AUTO, "cpu")
        baselines = _baselines(checkpoint, device, trials)
        # Each has a process of its own, and so the whole host and its own peak of memory.
        ours = in_own_process(time_model, arguments.model, options, trials, arguments.rehearse)
    else:
        start_trace(arguments)
        ours = time_model(arguments.model, options, trials, arguments.rehearse)
    figures = {
        trial.name: _figures(ours.timings[at])
        | (_comparison(ours.timings[at], baselines, at, device) if compared else {})
        for at, trial in enumerate(trials)
    }
    totals = {"peak host memory, GiB": ours.peak_bytes / 2**30, "first answer, s": ours.first_answer}
    if compared:
        fastest = min(baselines, key=lambda run: sum(sum(timing.seconds) for timing in run.timings))
        totals |= {"baseline's": fastest.peak_bytes / 2**30, "share": ours.peak_bytes / fastest.peak_bytes}
        totals["baseline's first answer, s"] = fastest.first_answer
    rows = [[row, *(_cell(each[row]) for each in figures.values())] for row in figures[trials[0].name]]
    processes = [
        ["ours" if run is ours else run.description, _cell(run.peak_bytes / 2**30), _cell(run.first_answer)]
        for run in (ours, *baselines)
    ]
    print(f"{ours.description}\n\n{table(['', *figures], rows)}\n")
    print(table(["", "peak host memory, GiB", "from the start to a first answer, s"], processes))
    if arguments.json:
        arguments.json.write_text(json.dumps({"model": ours.description, "workloads": figures, **totals}, indent=1))
    if compared and not all(each["answers agree"] for each in figures.values()):
        print("The answers differ, so the times are not comparable. Was an image scaled, or a dtype narrower?")
        return 1
    return 0


def _baselines(checkpoint: str, device: str, trials: list[Trial]) -> list[Run]:
    """On a CPU, which dtype is faster depends on the processor, and float32 may not fit in its memory."""
    runs = [in_own_process(time_baseline, checkpoint, "bfloat16", device, trials)]
    if is_gpu(device):
        return runs
    try:
        runs.append(in_own_process(time_baseline, checkpoint, "float32", device, trials))
    except DeviceError as error:
        print(f"The baseline is left out in float32: {error}", file=sys.stderr)
    return runs


def _trials(arguments: argparse.Namespace, compared: bool) -> list[Trial]:
    if arguments.repeats < 1:
        raise SettingsError(f"--repeats should be at least 1, not {arguments.repeats}")
    common = {"generation_mode": "hybrid", "temperature": 0, **(AS_OFFICIAL if compared else {})}
    trials = []
    for entry in (arguments.workloads or ("picture,prompts" if compared else ",".join(USUAL_WORKLOADS))).split(","):
        name, _, mode = entry.strip().partition(":")
        if name not in WORKLOADS:
            raise SettingsError(f"unknown workload {name!r}: {suggestion(name, list(WORKLOADS))}")
        settings = common | given_settings(arguments) | ({"generation_mode": mode} if mode else {})
        parse_settings("detect", settings)
        trials.append(Trial(name, settings, arguments.repeats))
    return trials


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
        "device busy, %": 100 * sum(stats.seconds.get(phase, 0) for phase in set(PHASES.values())) / total,
        "decoder passes": stats.forward_passes / repeats,
        "real model on an inf2, ms (estimate)": timing.inf2_seconds and 1000 * timing.inf2_seconds / repeats,
        **{f"{phase}, s": stats.seconds.get(phase, 0) / repeats for phase in ("vision", "context", "decode", "host")},
        "host time a pass, ms": 1000 * stats.seconds.get("host", 0) / max(1, stats.forward_passes),
        **{
            f"padding of {name}, %": 100 * (padded / used - 1) if used else None
            for name, (padded, used) in padding.items()
        },
    }


def _comparison(ours: Timing, baselines: list[Run], trial: int, device: str) -> dict[str, Any]:
    """Against the baseline's faster dtype."""
    seconds = {f"{run.description}, s": float(np.median(run.timings[trial].seconds)) for run in baselines}
    return seconds | {
        "baseline, s": min(seconds.values()),
        "times the baseline's speed": min(seconds.values()) / float(np.median(ours.seconds)),
        "answers agree": any(_agree(ours.answers, run.timings[trial].answers, device) for run in baselines),
    }


def _agree(ours: list[str], theirs: list[str], device: str) -> bool:
    """On a GPU, bfloat16 rounds differently in every kernel, so the boxes are compared and not the tokens."""
    if not is_gpu(device):
        return ours == theirs
    first, second = ([parse_answer(answer, (1000, 1000)) for answer in each] for each in (ours, theirs))
    return mean_box_iou(first, second) >= LIMITS["bfloat16"].box_iou


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.3g}" if value < 1000 else f"{value:.0f}"
    return "-" if value is None else "yes" if value else "NO"
