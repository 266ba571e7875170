"""`doctor --compile`: a build's graphs through the real compiler, with no weights, and timed if there is a device."""

import gc
import shutil
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch

from la_neuron.cli.tools.doctor import Finding
from la_neuron.core.errors import CompileError, DeviceError
from la_neuron.engine.artifact.manifest import Build
from la_neuron.engine.artifact.options import CompilerOptions, memory_per_core
from la_neuron.engine.backends.neuron import device
from la_neuron.engine.backends.neuron.export import CompiledPart, graphs_by_part
from la_neuron.engine.backends.neuron.layers import empty_parallel_part, parallel_state
from la_neuron.engine.backends.neuron.runtime import LoadedPart
from la_neuron.engine.backends.registry import toolchain
from la_neuron.engine.backends.tensors import example_tensors
from la_neuron.engine.graphs import TILE, Graph
from la_neuron.engine.hardware import CHIPS
from la_neuron.engine.profiles import Profile

TIMED_PASSES = 9
PROBE_LAYERS = 2
PROBE_SLOTS = (2, 128)  # far apart, so that with two layers a copy of the cache still outweighs the weights
PROBE_LENGTH = 4096


class Trial:
    def __init__(self, build: Build, options: CompilerOptions, cores: object) -> None:
        self._build, self._options = build, options
        self._work = Path(tempfile.mkdtemp(prefix="la-neuron-trial-")).resolve()
        self._failed_attempts = 0
        self.why_not_timed = _claim_cores(build, cores)
        toolchain(build).require_tools(build, self._work)
        self._parts = [self._compiled(graphs, build) for graphs in graphs_by_part(build)]
        self.outcomes = {name: outcome for part in self._parts for name, outcome in part.outcomes.items()}

    def examine_graphs(self) -> Iterator[Finding]:
        for part in self._parts:
            for graph in part.graphs:
                yield from (Finding("FAIL", graph.name, failure) for failure in part.failures([graph]))
            yield from (Finding("note", "compiler", loss) for loss in part.losses())

    def finish(self) -> Iterator[Finding]:
        if self._failed_attempts:
            yield Finding("note", "logs", f"{self._failed_attempts} of the compiler's runs failed. See {self._work}")
        else:
            shutil.rmtree(self._work)

    def _compiled(self, graphs: list[Graph], build: Build) -> CompiledPart:
        part = CompiledPart(graphs, build, self._work, self._options)
        self._failed_attempts += len(part.failed_attempts)
        return part

    def time_graphs(self) -> dict[str, float]:
        """The seconds of a pass, transfers included. A part that lacks a graph which it needs is not loaded."""
        whole = [part for part in self._parts if not part.failures(part.graphs)]
        return {name: seconds for part in whole for name, seconds in self._timed(part, self._build).items()}

    def examine_cache(self) -> Finding:
        """One token's pass reads one slot. If more slots make it slower, the compiler copies the cache."""
        few, many = PROBE_SLOTS
        try:
            (small, small_bytes), (large, large_bytes) = (self._probe(slots, PROBE_LENGTH) for slots in PROBE_SLOTS)
            times = f"{1000 * small:.2f} ms with {few} slots and {1000 * large:.2f} ms with {many} slots"
            # A copy reads and writes every byte, so even at the chip's limit it takes twice as long as this.
            copying = (large_bytes - small_bytes) / CHIPS[self._build.target].bytes_per_second
            if large - small < copying:
                return Finding("ok", "KV cache", f"it is updated in place: a pass takes {times}")
            # Only a read's copy shrinks with the bucket: it is the slice of all slots, made before one is picked.
            short, _ = self._probe(many, TILE)
        except CompileError as failure:
            return Finding("note", "KV cache", f"a graph that tests it failed. {failure}")
        return Finding(
            "note",
            "KV cache",
            f"it is copied when it is {'read' if short - small < copying else 'written'}: a pass takes {times}, or "
            f"{1000 * short:.2f} ms if it reads only {TILE} positions. Answers are still right, and fewer slots or a "
            "shorter cache_length make the copy cheaper. Please report this",
        )

    def _probe(self, slots: int, cached: int) -> tuple[float, int]:
        """The seconds of one token's pass, and the bytes of the whole cache."""
        profile = Profile(patches=(TILE,), context_rows=(TILE,), cache_length=(TILE, PROBE_LENGTH), slots=slots)
        build = self._build.model_copy(
            update={"buckets": profile, "model": self._build.model.with_layers(PROBE_LAYERS)}
        )
        graph = build.plan.decode([0], 1, cached)
        part = self._compiled([graph], build)
        if failures := part.failures([graph]):
            raise CompileError(failures[0])
        return self._timed(part, build)[graph.name], memory_per_core(build).cache

    def _timed(self, part: CompiledPart, build: Build) -> dict[str, float]:
        with parallel_state(build):
            shapes = empty_parallel_part(part.graphs[0].part, build).named_parameters()
            shard = {name: torch.zeros(each.shape, dtype=each.dtype) for name, each in shapes}
        gc.collect()  # frees the cores' memory of the part before
        part.save(self._work / "trial.pt")
        loaded = LoadedPart(self._work / "trial.pt", [dict(shard) for _ in range(build.tensor_parallel)])
        seconds = {}
        for graph in part.graphs:
            if part.outcomes[graph.name].failure:
                continue
            tensors = example_tensors(graph, build)
            passes = []
            for _ in range(1 + TIMED_PASSES):
                started = time.perf_counter()
                loaded.start(graph, tensors)(-1)
                passes.append(time.perf_counter() - started)
            seconds[graph.name] = statistics.median(passes[1:])
        return seconds


def _claim_cores(build: Build, cores: object) -> str | None:
    """Returns why the graphs cannot run here, if they cannot."""
    if not device.device_count():
        return "this machine has no Neuron device"
    if device.family() not in (None, build.target):
        return f"they are for {build.target}, and this machine is a {device.instance_type()}"
    try:
        device.claim_cores(build, cores)
    except DeviceError as busy:
        return str(busy)
    return None
