"""Traces and compiles the graphs with neuronx-distributed's ModelBuilder. It needs no device."""

import hashlib
import os
import re
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch

from la_neuron.backends.examples import example_inputs
from la_neuron.backends.neuron.failures import explain_compile_failure
from la_neuron.backends.neuron.layers import parallel_part, parallel_state
from la_neuron.backends.neuron.sdk import import_nxd, installed_versions
from la_neuron.compiler.artifact import GRAPHS, neuron_graphs_file
from la_neuron.compiler.hlo import parse_hlo
from la_neuron.compiler.lint import check_graph
from la_neuron.compiler.manifest import Build
from la_neuron.compiler.options import CompilerOptions
from la_neuron.compiler.plan import GraphPlan
from la_neuron.compiler.staging import Stage
from la_neuron.errors import CompileError
from la_neuron.progress import progress_bar
from la_neuron.shapes import PARTS, Graph, Part
from la_neuron.version import __version__

FLAGS = "--auto-cast=none --model-type=transformer --enable-saturate-infinity"  # ours replace the SDK's defaults
VISION_FLAGS = "--internal-max-instruction-limit=15000000"  # as AWS's own vision models pass
LARGE_VISION_PATCHES = 4096  # past this, the usual limit of five million instructions is likely to be met
BYTES_PER_WORKER = 24 * 2**30  # an estimate: AWS gives no figure for one compiler process
_LEVEL = re.compile(r"(?<!\S)(?:-O ?|--optlevel[= ])(\d)")


@dataclass(frozen=True)
class Attempt:
    flags: tuple[str, ...]  # for each graph
    optimizes_layouts: bool


def export_graphs(build: Build, stage: Stage, options: CompilerOptions) -> None:
    (stage.folder / GRAPHS).mkdir()
    identity = f"{build.model_dump_json()}{installed_versions()}{__version__}{options.compiler_args}"
    for part in PARTS:
        # The SDK caches nothing and one failed graph loses them all, so each finished part is kept for the next run.
        work = (
            stage.work / f"{part}-{hashlib.sha256(f'{identity}{options.optimize_layouts}'.encode()).hexdigest()[:12]}"
        )
        finished = work / "finished.pt"
        if finished.exists():
            _say(options, f"Reusing the {part} graphs that an earlier run finished")
        else:
            _compile_part(part, build, work, options).save(str(work / "saving.pt"))
            (work / "saving.pt").rename(finished)
        shutil.copyfile(finished, stage.folder / neuron_graphs_file(part))
        for log in sorted(work.glob("*/*/log-neuron-cc.txt")):  # the last attempt's is copied last
            (stage.folder / "logs").mkdir(exist_ok=True)
            shutil.copyfile(log, stage.folder / "logs" / f"{log.parents[1].name}.txt")


def _compile_part(part: Part, build: Build, work: Path, options: CompilerOptions) -> Any:
    graphs = [graph for graph in GraphPlan(build.buckets).graphs() if graph.part == part]
    workers = options.workers or worker_count()
    attempts = _attempts(graphs, options)
    work.mkdir(parents=True, exist_ok=True)
    while True:
        attempt = attempts.pop(0)
        with parallel_state(build):
            builder = _traced(graphs, build, options)  # anew each time, as compiling rewrites the traces
            _say(options, f"Compiling {len(graphs)} {part} graphs, {workers} at a time. Logs: {work}")
            try:
                return builder.compile(
                    # Weight layouts are chosen for the one-token graph, which reads every weight.
                    priority_model_key=_first(graphs, "token") if attempt.optimizes_layouts else None,
                    compiler_workdir=str(work),
                    compiler_args={graph.name: flags for graph, flags in zip(graphs, attempt.flags, strict=True)},
                    max_workers=workers,
                )
            except RuntimeError as cause:
                failure = explain_compile_failure(cause, graphs, work)
        if not attempts:
            raise CompileError(failure)
        layouts = " without layout optimisation" if attempt.optimizes_layouts > attempts[0].optimizes_layouts else ""
        _say(options, f"{failure.partition(chr(10))[0]} Trying again at -O1{layouts}.")


def _first(graphs: list[Graph], family: str) -> str:
    return next(graph.name for graph in graphs if graph.family == family)


def _traced(graphs: list[Graph], build: Build, options: CompilerOptions) -> Any:
    builder = import_nxd().ModelBuilder(parallel_part(graphs[0].part, build))
    from la_neuron.backends.xla.calls import hlo_text  # after the SDK, which sets torch-xla up its own way

    cache = GraphPlan(build.buckets).cache
    for graph in progress_bar(graphs, f"Tracing the {graphs[0].part} graphs", options.progress):
        example = {name: torch.from_numpy(array) for name, array in example_inputs(graph, build.model, cache).items()}
        try:
            builder.trace(kwargs=example, tag=graph.name)
        except RuntimeError as cause:
            raise CompileError(f"the graph {graph.name} could not be traced: {cause}") from cause
        if options.check:
            hlo = builder.trace_artifacts_collection[graph.name].hlo.SerializeToString()
            check_graph(graph.name, parse_hlo(hlo_text(hlo)))
    return builder


def _attempts(graphs: list[Graph], options: CompilerOptions) -> list[Attempt]:
    """As asked; then at -O1; then also without layout optimisation, as AWS's own example compiles."""
    asked = _LEVEL.search(options.compiler_args)
    extra = _LEVEL.sub("", options.compiler_args).strip()

    def flags(graph: Graph, level: str | None) -> str:
        level = level or ("2" if graph.family in ("window", "token") else "1")
        large = graph.part == "vision" and graph.rows > LARGE_VISION_PATCHES
        return " ".join([FLAGS, *[VISION_FLAGS] * large, f"-O{level}", extra]).strip()

    layouts = options.optimize_layouts and graphs[0].part == "text"
    ladder = [(asked[1] if asked else None, layouts), ("1", layouts), ("1", False)]
    return list(dict.fromkeys(Attempt(tuple(flags(graph, level) for graph in graphs), each) for level, each in ladder))


def worker_count() -> int:
    return max(1, min(os.cpu_count() or 1, psutil.virtual_memory().available // BYTES_PER_WORKER))


def _say(options: CompilerOptions, message: str) -> None:
    if options.progress:
        print(message, file=sys.stderr)
