"""How many replicas a machine runs, and on which NeuronCores."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import psutil

from la_neuron.backends.loading import holds_artifact
from la_neuron.backends.neuron.machine import parse_cores, visible_cores
from la_neuron.compiler.artifact import Artifact
from la_neuron.detector import NeuronDetector
from la_neuron.engine.trace import TRACE
from la_neuron.errors import DeviceError, SettingsError
from la_neuron.serving.worker import Loader

NEURON_STALL_SECONDS = 60  # the runtime itself gives up on a graph after 30
CPU_STALL_SECONDS = 900  # the real model's largest vision pass takes a small CPU minutes


@dataclass(frozen=True)
class Layout:
    loaders: Sequence[Loader]  # one for each replica
    loads_at_once: int
    stall_seconds: float = CPU_STALL_SECONDS


def plan_layout(model: str, replicas: int | None, options: Mapping[str, Any], trace: bool = False) -> Layout:
    """`options` are those of `NeuronDetector.open`. Its `cores` are shared out between the replicas."""
    load = partial(_load, model, trace, **options)
    manifest = Artifact(model).manifest if holds_artifact(model) else None
    if manifest is None or manifest.chip is None:
        return Layout([load] * (replicas or 1), loads_at_once=replicas or 1)
    cores = parse_cores(options["cores"]) if "cores" in options else visible_cores(manifest.chip)
    sets = core_sets(cores, manifest.tensor_parallel)
    if not sets:
        raise DeviceError(
            f"this {manifest.target} artifact needs {manifest.tensor_parallel} neighbouring NeuronCores, and "
            f"{len(cores)} are visible. In a container, pass --device /dev/neuron0. `la-neuron doctor` says more"
        )
    if (replicas or 0) > len(sets):
        raise SettingsError(f"replicas = {replicas}, but the {len(cores)} NeuronCores hold only {len(sets)}")
    # Weights pass through the host on their way to the cores, and a small host cannot hold several copies.
    fitting = psutil.virtual_memory().available // (2 * sum(file.size for file in manifest.files.values()))
    return Layout([partial(load, cores=each) for each in sets[:replicas]], max(1, fitting), NEURON_STALL_SECONDS)


def _load(model: str, trace: bool, **options: Any) -> NeuronDetector:
    if trace:
        TRACE.setLevel(logging.INFO)
    return NeuronDetector.open(model, **options)


def core_sets(cores: list[int], size: int) -> list[str]:
    """Runs of `size` cores that start at a multiple of it, so that none straddles a chip that it need not."""
    starts = [core for core in cores if core % size == 0 and set(range(core, core + size)) <= set(cores)]
    return [f"{start}-{start + size - 1}" if size > 1 else str(start) for start in starts]
