"""Compares an artifact with the float32 eager model of its checkpoint, by running the very same passes on both."""

from __future__ import annotations

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from la_neuron.core.errors import CheckpointError, DeviceError, PassError
from la_neuron.core.progress import progress_bar
from la_neuron.core.results.boxes import iou
from la_neuron.core.results.result import Result
from la_neuron.demo import sample_requests
from la_neuron.engine.artifact.manifest import Build
from la_neuron.engine.artifact.store import Artifact
from la_neuron.engine.backends.base import on_device
from la_neuron.engine.backends.registry import load_compiled, open_source
from la_neuron.engine.checkpoint.source import ModelSource, PathLike
from la_neuron.engine.checkpoint.tensors import is_quantized, release_name, tensor_shapes
from la_neuron.engine.detector import NeuronDetector
from la_neuron.engine.graphs import Graph

if TYPE_CHECKING:
    from la_neuron.cli.tools.passes import Outputs, Pass
    from la_neuron.cli.tools.probes import Effects, Prober
    from la_neuron.engine.backends.tensors import TensorBackend

Request = tuple[Any, Any]  # an image and its labels

SETTINGS: dict[str, Any] = {"temperature": 0, "max_new_tokens": 96, "ask_again": False}
NEAR_TIE = 0.25  # of a logit: two steps of bfloat16 at the size that the best logits have
WEIGHT_ERROR = {"float32": 1e-6, "bfloat16": 2**-8, "int8": 2**-7}  # of a tensor's largest value: rounding, no more


@dataclass(frozen=True)
class Limits:
    image_error: float
    probe_error: float
    summary_error: float
    token_agreement: float
    box_iou: float


# Those for bfloat16 and int8 are about twice what the demo model shows. For the real weights they are estimates.
LIMITS = {
    "float32": Limits(1e-3, 1e-3, 1e-3, 0.99, 0.95),
    "bfloat16": Limits(0.1, 0.2, 0.02, 0.95, 0.8),
    "int8": Limits(0.15, 0.3, 0.02, 0.9, 0.8),
}


@dataclass
class GraphCheck:
    # The first four are of its made-up pass: the worst batch entry, and the worst buffer of the cache.
    output_error: float = 0.0
    summary_error: float = 0.0
    write_error: float = 0.0
    misplaced: int = 0
    image_rows: list[float] = field(default_factory=list)  # the error of each row of the images' passes
    failure: str | None = None  # why it could not be compared

    @property
    def image_error(self) -> float | None:
        return float(np.sqrt(np.square(self.image_rows).mean())) if self.image_rows else None

    def add_image_pass(self, found: Outputs, expected: Outputs) -> None:
        if expected.values:
            self.image_rows += _row_errors(np.concatenate(found.values), np.concatenate(expected.values)).tolist()
            self.summary_error = _worst([self.summary_error, found.summary_error])

    def writes_wrongly(self, limits: Limits) -> bool:
        return bool(self.misplaced) or not self.write_error <= limits.probe_error

    def faults(self, limits: Limits) -> Iterator[str]:
        if self.failure:
            yield f"could not be compared: {self.failure}"
        if not self.output_error <= limits.probe_error:
            yield f"has a relative error of {self.output_error:.2g}"
        elif not (self.image_error or 0.0) <= limits.image_error:
            yield f"has a relative error of {self.image_error:.2g} on the images"
        if not self.summary_error <= limits.summary_error:
            yield "summarises its logits wrongly"
        if self.writes_wrongly(limits):
            yield "writes the KV cache wrongly"


@dataclass
class Verification:
    limits: Limits
    differing_weights: list[str]
    graphs: dict[Graph, GraphCheck]
    # For each row of the images' logits: how far the reference puts the artifact's best token below its own.
    gaps: list[float] = field(default_factory=list)
    same_answers: int = 0
    answers: int = 0
    box_iou: float = 0.0
    failure: str | None = None  # why the artifact gave no answers

    @property
    def near_ties(self) -> int:
        """Rows whose best token differs, where the reference itself could hardly tell the two apart."""
        return sum(0 < gap <= NEAR_TIE for gap in self.gaps)

    @property
    def token_agreement(self) -> float:
        return sum(gap <= NEAR_TIE for gap in self.gaps) / max(1, len(self.gaps))

    @property
    def faults(self) -> list[str]:
        limits, weights = self.limits, self.differing_weights
        faults = [f"{len(weights)} tensors differ from the checkpoint's, first {weights[0]}"] if weights else []
        faults += [f"{graph.name} {fault}" for graph, check in self.graphs.items() for fault in check.faults(limits)]
        faults += ["too few tokens agree"] * (self.token_agreement < limits.token_agreement)
        if self.failure:
            return [*faults, f"it gave no answers: {self.failure}"]
        return faults + ["the boxes differ"] * (self.box_iou < limits.box_iou)


@dataclass(frozen=True)
class Expected:
    """All that the reference computed."""

    results: list[Result]
    passes: list[Pass]
    prober: Prober
    effects: dict[Graph, Effects]


def verify(
    artifact_folder: PathLike,
    checkpoint: PathLike,
    requests: Sequence[Request] = (),
    lora: PathLike | None = None,
    cores: object = None,
    progress: bool = False,
) -> Verification:
    """On `requests` and the built-in samples. The two models are loaded in turn, as a host may not hold both."""
    artifact, reference = Artifact(artifact_folder), open_source(checkpoint, lora)
    depth = max(artifact.config.vision_config.num_hidden_layers, artifact.config.text_config.num_hidden_layers)
    reference.config = reference.config.with_none_token_of(artifact.config)
    is_whole = reference.config == artifact.config
    reference.config = reference.config.with_layers(depth)
    if reference.config != artifact.config:
        raise CheckpointError(
            f"{checkpoint} has other sizes or token ids than the model that {artifact_folder} was compiled from. Give "
            "that model's checkpoint"
        )
    manifest, requests = artifact.manifest, [*requests, *sample_requests()]
    load = cache(partial(load_compiled, artifact_folder, cores, progress))
    if manifest.chip:  # it takes little of the host's memory, and a fault of the device should not wait
        load()
    checks = {graph: GraphCheck() for graph in manifest.plan.graphs()}
    limits = LIMITS[manifest.quantize or manifest.dtype]
    limits = limits if is_whole else replace(limits, box_iou=0)  # a few layers' boxes are noise
    report = Verification(limits, _differing_weights(artifact, reference), checks)
    expected = _run_reference(reference, manifest, requests, progress)
    gc.collect()
    backend = cast("TensorBackend", load())
    _compare_probes(report, backend, expected, progress)
    _compare_passes(report, backend, expected.passes)
    _compare_answers(report, backend, requests, expected.results)
    return report


def _run_reference(source: ModelSource, build: Build, requests: Sequence[Request], progress: bool) -> Expected:
    from la_neuron.cli.tools.passes import Recorder
    from la_neuron.cli.tools.probes import Prober
    from la_neuron.engine.backends.eager import EagerBackend

    eager = EagerBackend(source, "float32", build.buckets)
    recorder = Recorder(eager, build)
    with NeuronDetector(recorder) as detector:
        results = detector.detect_batch(requests, progress=progress, **SETTINGS)
    prober, graphs = Prober(eager, recorder.passes), progress_bar(build.plan.graphs(), "Float32 passes", progress)
    return Expected(results, recorder.passes, prober, {graph: prober.run(eager, graph) for graph in graphs})


def _compare_probes(report: Verification, backend: TensorBackend, expected: Expected, progress: bool) -> None:
    for graph in progress_bar(report.graphs, "Comparing graphs", progress):
        check, wanted = report.graphs[graph], expected.effects[graph]
        with _noting_failure(check):
            found = expected.prober.run(backend, graph)
            check.output_error = _worst([0.0, *map(_probe_error, found.outputs.values, wanted.outputs.values)])
            check.summary_error = found.outputs.summary_error
            check.write_error = _worst([0.0, *map(_probe_error, found.written, wanted.written)])
            check.misplaced = found.misplaced


def _compare_passes(report: Verification, backend: TensorBackend, passes: list[Pass]) -> None:
    """In their order, as each reads the cache that the earlier ones wrote."""
    from la_neuron.cli.tools.passes import run_pass

    # A graph is not to blame for reading what another has spoiled.
    is_cache_sound = not any(each.writes_wrongly(report.limits) or each.failure for each in report.graphs.values())
    with _noting_failure(report):
        backend.clear_cache()
    for graph, inputs, expected in passes:
        check = report.graphs[graph] if is_cache_sound or graph.part == "vision" else GraphCheck()
        with _noting_failure(check):
            found = run_pass(backend, graph, inputs)
            check.add_image_pass(found, expected)
            for ours, theirs in zip(found.values, expected.values, strict=True) if graph.has_logits else ():
                report.gaps += (theirs.max(axis=1) - theirs[np.arange(len(ours)), ours.argmax(axis=1)]).tolist()
        if check.failure:
            return


def _compare_answers(
    report: Verification, backend: TensorBackend, requests: Sequence[Request], expected: list[Result]
) -> None:
    report.answers = len(expected)
    with _noting_failure(report), NeuronDetector(backend) as detector:
        backend.clear_cache()
        results = detector.detect_batch(requests, progress=False, **SETTINGS)
        report.same_answers = sum(a.token_ids == b.token_ids for a, b in zip(results, expected, strict=True))
        report.box_iou = mean_box_iou(results, expected)


@contextmanager
def _noting_failure(subject: GraphCheck | Verification) -> Iterator[None]:
    try:
        with on_device():
            yield
    except (PassError, DeviceError) as error:
        subject.failure = subject.failure or str(error)


def _row_errors(found: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Each row's RMS error, over the RMS spread of the reference's rows."""
    return np.sqrt(np.square(found - expected, dtype=float).mean(axis=-1) / expected.var(axis=-1).mean())


def _probe_error(found: np.ndarray, expected: np.ndarray) -> float:
    """Rounding alone can upset a row of made-up text, so one row counts for less than an error that many have."""
    errors = _row_errors(found, expected)
    return _worst([np.quantile(errors, 0.75), errors.max() / 3])


def _worst(errors: list[float]) -> float:
    return float(np.max(errors))  # unlike `max`, it keeps a NaN


def _differing_weights(artifact: Artifact, reference: ModelSource) -> list[str]:
    """Names the very tensor, and sees a fault in a layer that these images happen not to exercise."""
    manifest, differing = artifact.manifest, []
    for name in tensor_shapes(artifact.config):
        expected, found = reference.read(name), artifact.read(name)
        if found.dtype == expected.dtype and found.equal(expected):
            continue
        allowed = WEIGHT_ERROR["int8" if manifest.quantize and is_quantized(name) else manifest.dtype]
        if (
            found.shape != expected.shape
            or not (found.float() - expected).abs().max() <= allowed * expected.abs().max()
        ):
            differing.append(release_name(name))
    return differing


def mean_box_iou(first: Sequence[Result], second: Sequence[Result]) -> float:
    """Boxes of one label are paired, best first. A box without a partner counts as 0."""
    scores: list[float] = []
    for ours, theirs in zip(first, second, strict=True):
        is_same = (ours.xyxy[:, None] == theirs.xyxy).all(axis=-1)  # which may have no area to overlap
        overlaps = np.maximum(iou(ours.xyxy, theirs.xyxy), is_same)
        overlaps *= np.array(ours.labels, str)[:, None] == np.array(theirs.labels, str)
        paired = 0
        while overlaps.size and overlaps.max() > 0:
            row, column = np.unravel_index(overlaps.argmax(), overlaps.shape)
            scores.append(float(overlaps[row, column]))
            overlaps[row], overlaps[:, column], paired = 0, 0, paired + 1
        scores += [0.0] * (sum(overlaps.shape) - 2 * paired)
    return float(np.mean(scores)) if scores else 1.0
