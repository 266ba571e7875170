"""Traces and compiles the graphs with neuronx-distributed. It needs no device.

The SDK's ModelBuilder keeps nothing when one graph fails. So the functions beneath it are called here, and each graph
is kept, retried and reported alone.
"""

import copy
import hashlib
import os
import pickle
import re
import shutil
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil

from la_neuron.core.errors import CompileError, LaNeuronWarning
from la_neuron.core.progress import progress_bar
from la_neuron.engine.artifact.hlo import check_graph
from la_neuron.engine.artifact.manifest import Build
from la_neuron.engine.artifact.options import CompilerOptions
from la_neuron.engine.artifact.store import GRAPHS, Stage, neuron_graphs_file
from la_neuron.engine.backends.neuron.layers import parallel_part, parallel_state
from la_neuron.engine.backends.neuron.sdk import (
    explain_compile_failure,
    import_nxd,
    installed_versions,
    ran_out_of_memory,
)
from la_neuron.engine.backends.tensors import example_tensors
from la_neuron.engine.graphs import PARTS, Graph
from la_neuron.engine.hardware import CHIPS

# These replace the SDK's defaults, and are those of AWS's own Qwen ports.
FLAGS = (
    "--auto-cast=none --model-type=transformer --enable-saturate-infinity "
    "--tensorizer-options='--enable-ccop-compute-overlap --cc-pipeline-tiling-factor={tiling} --vectorize-strided-dma' "
    "--internal-hlo2tensorizer-options='--verify-hlo=true' --lnc={lnc}"
)
VISION_FLAGS = "--internal-max-instruction-limit=15000000"
BYTES_PER_WORKER = 24 * 2**30  # an estimate: AWS gives no figure for one compiler process
LAYOUT_GRAPH = "weight_layouts"
WITHOUT_COPY = "The artifact works without that graph, but concurrent prompts on one image will each prefill it again."
WITHOUT_LAYOUTS = "The text graphs compiled with the weights' plain layout instead, which may decode more slowly."
_LEVEL = re.compile(r"(?<!\S)(?:-O ?|--optlevel[= ])(\d)")


@dataclass(frozen=True)
class Attempt:
    """One run of the compiler on one graph."""

    name: str
    how: str  # for people: its level and layout
    folder: Path  # named after all that decides the result
    run: Callable[[Path], Any]  # returns the SDK's record of the files that it wrote there

    @property
    def record(self) -> Path:
        return self.folder / "finished.pickle"


@dataclass(frozen=True)
class Outcome:
    name: str
    how: str
    seconds: float = 0.0
    files: Any = None
    log: Path | None = None
    failure: str | None = None


def write_graphs(build: Build, stage: Stage, options: CompilerOptions) -> Build:
    parts = [CompiledPart(graphs, build, stage.work, options) for graphs in graphs_by_part(build)]
    if failures := [failure for part in parts for failure in part.failures(part.graphs)]:
        kept = "The graphs that compiled are kept, and will be reused when you run the command again with your change."
        raise CompileError("\n".join([*failures, kept]))
    (stage.folder / GRAPHS).mkdir()
    (stage.folder / "logs").mkdir()
    for part in parts:
        part.save(stage.folder / neuron_graphs_file(part.graphs[0].part))
        logs = {outcome.name: outcome.log for outcome in part.outcomes.values() if not outcome.failure}
        logs |= {f"{outcome.name}-failed-{n}": outcome.log for n, outcome in enumerate(part.failed_attempts, 1)}
        for name, log in logs.items():
            if log:
                shutil.copyfile(log, stage.folder / "logs" / f"{name}.txt")
        for loss in part.losses():
            warnings.warn(f"{loss} The artifact's logs/ has the compiler's log.", LaNeuronWarning, stacklevel=4)
        if any(outcome.failure for outcome in part.outcomes.values()):  # only the copy graph can have, by now
            build = build.model_copy(update={"slot_copy": False})
    return build


def graphs_by_part(build: Build) -> list[list[Graph]]:
    return [[graph for graph in build.plan.graphs() if graph.part == part] for part in PARTS]


class CompiledPart:
    """Compiles graphs that share weights and state. What an earlier run finished in `work` is reused."""

    def __init__(self, graphs: list[Graph], build: Build, work: Path, options: CompilerOptions) -> None:
        self.graphs = graphs
        self.outcomes: dict[str, Outcome] = {}  # each graph's last, by name
        self._why_plain: str | None = None  # the failure that made it give up the weights' layouts
        self._build, self._work, self._options = build, work, options
        self._traces: dict[Graph, Any] = {}
        self._tried: dict[Path, Outcome] = {}
        self._nxd = import_nxd("trace.functions")
        work.mkdir(parents=True, exist_ok=True)
        with parallel_state(build), _working_in(work), _quietly():  # SDK 2.31 writes into the current folder
            self._trace()
            self._compile()

    @property
    def failed_attempts(self) -> list[Outcome]:
        """Those that a later attempt mended too."""
        return [outcome for outcome in self._tried.values() if outcome.failure]

    def failures(self, graphs: list[Graph]) -> list[str]:
        """Of those that the engine cannot do without."""
        outcomes = [self.outcomes[graph.name] for graph in graphs if graph.family != "copy"]
        return [
            f"{each.failure}\nThe compiler's log: {each.log}" if each.log else each.failure
            for each in outcomes
            if each.failure
        ]

    def losses(self) -> Iterator[str]:
        """The failures that the engine works in spite of, and what each costs."""
        for graph in self.graphs:
            if graph.family == "copy" and (failure := self.outcomes[graph.name].failure):
                yield f"{failure}\n{WITHOUT_COPY}"
        if self._why_plain and not self.failures(self.graphs):
            yield f"{self._why_plain}\n{WITHOUT_LAYOUTS}"

    def save(self, path: Path) -> None:
        transformer = self.outcomes[LAYOUT_GRAPH].files if LAYOUT_GRAPH in self.outcomes else None
        model = import_nxd().NxDModel(world_size=self._build.tensor_parallel, layout_transformer=transformer)
        for graph, trace in self._traces.items():
            if not self.outcomes[graph.name].failure:
                model.add(graph.name, trace, self.outcomes[graph.name].files)
                _drop_examples(model, graph.name)
        with _quietly():
            model.save(str(path))

    def _trace(self) -> None:
        from la_neuron.engine.backends.xla.calls import hlo_text  # after the SDK, which sets torch-xla up its own way

        build, part = self._build, self.graphs[0].part
        module = parallel_part(part, build)
        for graph in progress_bar(self.graphs, f"Tracing the {part} graphs", self._options.progress):
            example = example_tensors(graph, build)
            try:
                trace = self._nxd.trace(module, kwargs=example)
                if self._options.check:
                    check_graph(graph.name, hlo_text(trace.hlo.SerializeToString()))
            except (RuntimeError, CompileError) as cause:
                failure = f"The graph {graph.name} did not reach the compiler: {cause}"
                self.outcomes[graph.name] = Outcome(graph.name, "tracing", failure=failure)
                self._say(failure)
            else:
                self._traces[graph] = trace

    def _compile(self) -> None:
        """The compiler can choose the weights' layouts for one graph. The others are then rewritten to take them."""
        graphs = list(self._traces)
        self._say(f"Compiling the {self.graphs[0].part} graphs ({len(graphs)}). The logs are in {self._work}")
        # The one-token graph is bound by reading weights, and reads them all.
        priority = next((graph for graph in graphs if graph.family == "token"), None)
        if priority and self._options.optimize_layouts:
            failure = self._choose_layouts(priority)
            if failure is None:
                others = [graph for graph in graphs if graph != priority]
                self._at_each_level(others, partial(self._with_layouts, priority))
                if not (failed := [graph for graph in others if self.failures([graph])]):
                    return
                # Graphs share the weights, so all or none have the layouts. They go only if that mends every failure.
                failure = self.outcomes[failed[0].name].failure
                self._at_each_level(failed, self._plain)
                if self.failures(failed):
                    return
            self._why_plain = failure
            self.outcomes.pop(LAYOUT_GRAPH, None)
        self._at_each_level(graphs, self._plain)

    def _choose_layouts(self, priority: Graph) -> str | None:
        """Returns the failure, if there is one."""
        self._at_each_level([priority], self._choosing_layouts)
        chosen = self.outcomes[priority.name]
        if chosen.failure:
            return chosen.failure

        def run(folder: Path) -> Any:  # ModelBuilder always passes 1 here, which is wrong for a trn2
            weights, lnc = (
                self._traces[priority].weight_name_to_idx,
                CHIPS[self._build.target].physical_per_logical_core,
            )
            return self._nxd.compile_layout_transformer(chosen.files, weights, str(folder), logical_nc_config=lnc)

        attempt = Attempt(LAYOUT_GRAPH, "run at loading", self._folder(LAYOUT_GRAPH, chosen.files.neff_filepath), run)
        self.outcomes[LAYOUT_GRAPH] = self._outcome(attempt)
        return self.outcomes[LAYOUT_GRAPH].failure

    def _at_each_level(self, graphs: list[Graph], attempt_at: Callable[[Graph, str], Attempt]) -> None:
        """AWS's ports differ on the optimisation level, so a graph that fails at one is tried at the other."""
        asked = _LEVEL.findall(self._options.compiler_args)[-1:]
        ladders = []
        for graph in graphs:
            levels = dict.fromkeys([*asked, *("21" if _is_step(graph) else "12")])
            attempts = [attempt_at(graph, level) for level in levels]
            # One that an earlier run finished comes first, unless the user has named a level.
            ladders.append(attempts if asked else sorted(attempts, key=lambda each: not each.record.exists()))
        while ladders:
            outcomes = self._side_by_side([ladder.pop(0) for ladder in ladders])
            self.outcomes |= {outcome.name: outcome for outcome in outcomes}
            ladders = [ladder for ladder, each in zip(ladders, outcomes, strict=True) if ladder and each.failure]

    def _side_by_side(self, attempts: list[Attempt]) -> list[Outcome]:
        """One that is killed for lack of memory runs again alone, as the others may have taken it."""
        fresh = [attempt for attempt in attempts if attempt.folder not in self._tried]
        workers = self._options.workers or worker_count()
        with ThreadPoolExecutor(workers) as pool:
            outcomes = list(pool.map(self._outcome, fresh))
        for attempt, outcome in zip(fresh, outcomes, strict=True):
            if min(workers, len(fresh)) > 1 and ran_out_of_memory(outcome.failure or ""):
                del self._tried[attempt.folder]
        return [self._outcome(attempt) for attempt in attempts]

    def _plain(self, graph: Graph, level: str) -> Attempt:
        return self._attempt(graph, level, "plain layout", self._nxd.compile)

    def _choosing_layouts(self, graph: Graph, level: str) -> Attempt:
        def mark(trace: Any) -> None:
            import_nxd("trace.hlo_utils").mark_weights_for_wlo(trace, trace.weight_names_to_skip)

        return self._attempt(graph, level, "choosing layouts", self._nxd.compile_wlo, mark)

    def _with_layouts(self, priority: Graph, graph: Graph, level: str) -> Attempt:
        if not self._traces[graph].weight_name_to_idx:  # the SDK refuses to rewrite a graph that reads no weight
            return self._plain(graph, level)
        chosen = self.outcomes[priority.name].files

        def rewrite(trace: Any) -> None:
            import_nxd("trace.hlo_utils").apply_layout_transformation(trace, self._traces[priority], chosen, graph.name)

        return self._attempt(graph, level, "chosen layouts", self._nxd.compile, rewrite, chosen.neff_filepath)

    def _attempt(
        self,
        graph: Graph,
        level: str,
        layout: str,
        compile_hlo: Callable[..., Any],
        edit: Callable[[Any], None] | None = None,
        layouts_from: str = "",
    ) -> Attempt:
        lnc = CHIPS[self._build.target].physical_per_logical_core
        ours = FLAGS.format(tiling=1 if _is_step(graph) else 2, lnc=lnc)
        theirs = _LEVEL.sub("", self._options.compiler_args)
        flags = " ".join([ours, *[VISION_FLAGS] * (graph.part == "vision"), f"-O{level}", theirs]).strip()

        def run(folder: Path) -> Any:
            trace = copy.copy(self._traces[graph])
            trace.hlo = copy.deepcopy(trace.hlo)  # the SDK edits it in place, and the next attempt needs it as it was
            if edit:
                edit(trace)
            return compile_hlo(trace.hlo, trace.metaneff, str(folder), flags, graph.name)

        folder = self._folder(graph.name, self._identity(graph), flags, layout, layouts_from)
        return Attempt(graph.name, f"-O{level}, {layout}", folder, run)

    def _identity(self, graph: Graph) -> str:
        """What decides the trace. The HLO's bytes would not do: they hold a count of the graphs traced before it."""
        build = self._build
        of_text = (build.plan.cache, build.quantize, build.logit_summary) if graph.part == "text" else None
        weights = self._traces[graph].weight_name_to_idx  # in the order that the compiled graph takes them
        return _digest(graph, build.model, build.dtype, build.tensor_parallel, of_text, weights, _code_digest())

    def _folder(self, name: str, *identity: str) -> Path:
        return self._work / f"{name}-{_digest(*identity, installed_versions(), self._build.chip, self._work)}"

    def _outcome(self, attempt: Attempt) -> Outcome:
        if attempt.folder not in self._tried:
            started, is_kept = time.monotonic(), attempt.record.exists()
            files, error = None, None
            try:
                files = pickle.loads(attempt.record.read_bytes()) if is_kept else _run(attempt)
            except RuntimeError as cause:
                error = cause
            log = max(attempt.folder.glob("*/*/log-neuron-cc.txt"), default=None)
            failure = explain_compile_failure(error, attempt.name, log) if error else None
            outcome = Outcome(attempt.name, attempt.how, time.monotonic() - started, files, log, failure)
            verdict = "kept from an earlier run" if is_kept else "FAILED" if error else "compiled"
            self._say(f"{attempt.name} ({attempt.how}): {verdict}, {outcome.seconds:.0f} s")
            self._tried[attempt.folder] = outcome
        return self._tried[attempt.folder]

    def _say(self, message: str) -> None:
        if self._options.progress:
            print(message, file=sys.stderr)


def _run(attempt: Attempt) -> Any:
    shutil.rmtree(attempt.folder, ignore_errors=True)
    attempt.folder.mkdir()
    files = attempt.run(attempt.folder)
    (attempt.folder / "record").write_bytes(pickle.dumps(files))
    (attempt.folder / "record").rename(attempt.record)
    return files


def _drop_examples(model: Any, name: str) -> None:
    """The SDK saves a graph's example inputs and outputs whole, up to 80 MB of them, and needs only their shapes."""
    for examples in (model.reserved_example_inputs, model.reserved_example_outputs):
        examples[name] = [each.new_zeros(()).expand(each.shape) for each in examples[name]]


@cache
def _code_digest() -> str:
    """Of the whole package, so that no list of the files that shape a graph can fall behind."""
    sources = sorted(Path(__file__).parents[3].rglob("*.py"))
    return _digest(version("torch"), version("torch-xla"), *(path.read_bytes() for path in sources))


def _is_step(graph: Graph) -> bool:
    return graph.family in ("window", "token")


def _digest(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]


@contextmanager
def _working_in(folder: Path) -> Iterator[None]:
    before = Path.cwd()
    os.chdir(folder)
    try:
        yield
    finally:
        os.chdir(before)


@contextmanager
def _quietly() -> Iterator[None]:
    """torch warns of two things in the SDK's own code, which a user can do nothing about."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(torch.cuda.amp|instance-level annotations)")
        yield


def worker_count() -> int:
    return max(1, min(os.cpu_count() or 1, psutil.virtual_memory().available // BYTES_PER_WORKER))
