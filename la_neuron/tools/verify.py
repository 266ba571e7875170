"""Compares an artifact with the float32 eager model of its checkpoint, by replaying the very same passes."""

import gc
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from la_neuron.artifact.store import Artifact
from la_neuron.backends.input_builder import Inputs
from la_neuron.backends.registry import load_compiled, open_source
from la_neuron.backends.static import GraphOutput, StaticBackend
from la_neuron.checkpoint.source import ModelSource, PathLike
from la_neuron.checkpoint.tensors import is_quantized, release_name, tensor_shapes
from la_neuron.detector import NeuronDetector
from la_neuron.errors import CheckpointError
from la_neuron.graphs import Graph
from la_neuron.results.boxes import iou
from la_neuron.results.result import Result

SETTINGS: dict[str, Any] = {"temperature": 0, "max_new_tokens": 96, "ask_again": False}
NEAR_TIE = 0.25  # of a logit: two steps of bfloat16 at the size that the best logits have
WEIGHT_ERROR = {"float32": 1e-6, "bfloat16": 2**-8, "int8": 2**-7}  # of a tensor's largest value: rounding, no more


@dataclass(frozen=True)
class Pass:
    graph: Graph
    inputs: Inputs
    rows: np.ndarray | None  # features or logits, without the padding; a copy has neither


def real_features(inputs: Inputs, features: np.ndarray) -> np.ndarray:
    return features[inputs["is_patch"][:: len(inputs["is_patch"]) // len(features)] > 0]


def real_logits(inputs: Inputs, output: GraphOutput) -> np.ndarray:
    is_real = inputs["row_mask"].sum(axis=-1) > 0
    if "logit_rows" in inputs:
        is_real = is_real.take(inputs["logit_rows"])
    return np.concatenate([output.fetch_logits(index)[rows] for index, rows in enumerate(is_real) if rows.any()])


class Recorder(StaticBackend):
    def __init__(self, backend: StaticBackend) -> None:
        super().__init__(backend.name, backend.source, backend.plan, backend.dtype)
        if backend.pass_cost.free_rows:  # a CPU keeps an accelerator's cost, so that its wide graphs are run too
            self.pass_cost = backend.pass_cost
        self.passes: list[Pass] = []
        self._backend = backend

    def encode(self, graph: Graph, inputs: Inputs) -> np.ndarray:
        features = self._backend.encode(graph, inputs)
        self.passes.append(Pass(graph, inputs, real_features(inputs, features)))
        return features

    def _decode(self, graph: Graph, inputs: Inputs) -> GraphOutput:
        output = self._backend.decode(graph, inputs)
        self.passes.append(Pass(graph, inputs, real_logits(inputs, output)))
        return output

    def _copy(self, graph: Graph, inputs: Inputs) -> None:
        self._backend.copy(graph, inputs)
        self.passes.append(Pass(graph, inputs, None))

    def clear_cache(self) -> None:
        self._backend.clear_cache()


def replay(recorded: Pass, backend: StaticBackend) -> np.ndarray | None:
    """Passes must be replayed in their order, as each reads the cache that the earlier ones wrote."""
    if recorded.graph.family == "copy":
        backend.copy(recorded.graph, recorded.inputs)
        return None
    if recorded.graph.family == "vision":
        return real_features(recorded.inputs, backend.encode(recorded.graph, recorded.inputs))
    return real_logits(recorded.inputs, backend.decode(recorded.graph, recorded.inputs))


@dataclass(frozen=True)
class Limits:
    error: float
    token_agreement: float
    box_iou: float


# Those for bfloat16 and int8 are at least twice what the demo model shows. For the real weights they are estimates.
LIMITS = {"float32": Limits(1e-3, 0.99, 0.95), "bfloat16": Limits(0.1, 0.95, 0.8), "int8": Limits(0.15, 0.9, 0.8)}


@dataclass(frozen=True)
class Verification:
    limits: Limits
    differing_weights: list[str]
    errors: dict[str, float]  # by graph: the worst pass's RMS error, over the RMS spread of the reference's values
    largest_logit_error: float
    rows: int
    near_ties: int  # rows whose best token differs, where the reference itself could hardly tell the two apart
    disagreements: int  # the other rows whose best token differs
    same_answers: int
    answers: int
    box_iou: float

    @property
    def token_agreement(self) -> float:
        return 1 - self.disagreements / self.rows

    @property
    def faults(self) -> list[str]:
        limits, weights = self.limits, self.differing_weights
        faults = [f"{len(weights)} tensors differ from the checkpoint's, first {weights[0]}"] if weights else []
        faults += [
            f"{graph} has a relative error of {error:.2g}"
            for graph, error in self.errors.items()
            if not error <= limits.error
        ]
        faults += ["too few tokens agree"] * (self.token_agreement < limits.token_agreement)
        return faults + ["the boxes differ"] * (self.box_iou < limits.box_iou)


def verify(
    artifact_folder: PathLike,
    checkpoint: PathLike,
    requests: Sequence[tuple[Any, Any]],
    lora: PathLike | None = None,
    cores: object = None,
    progress: bool = False,
) -> Verification:
    """`requests` are (image, labels). The two models are loaded in turn, as a host may not hold both."""
    artifact, reference = Artifact(artifact_folder), open_source(checkpoint, lora)
    depth = max(artifact.config.vision_config.num_hidden_layers, artifact.config.text_config.num_hidden_layers)
    reference.config = reference.config.with_layers(depth)
    if reference.config != artifact.config:
        raise CheckpointError(
            f"{checkpoint} has other sizes or token ids than the model that {artifact_folder} was compiled from. Give "
            "that model's checkpoint"
        )
    precision = artifact.manifest.quantize or artifact.manifest.dtype
    differing = _differing_weights(artifact, reference)
    theirs, passes = _run_compiled(artifact_folder, requests, cores, progress)
    gc.collect()

    from la_neuron.backends.eager import EagerBackend

    eager = EagerBackend(reference, "float32", artifact.manifest.buckets)
    errors: dict[str, float] = {}
    largest, gaps = 0.0, []
    for recorded in passes:
        expected = replay(recorded, eager)
        if expected is None or recorded.rows is None:  # a wrong copy shows in the passes that read it
            continue
        error = np.sqrt(np.square(recorded.rows - expected).mean() / expected.var(axis=1).mean())
        name = recorded.graph.name
        errors[name] = float(np.maximum(errors.get(name, 0.0), error))  # unlike `max`, it keeps a NaN
        if recorded.graph.part == "text":
            largest = float(np.maximum(largest, np.abs(recorded.rows - expected).max()))
            gaps += (expected.max(axis=1) - expected[np.arange(len(expected)), recorded.rows.argmax(axis=1)]).tolist()
    with NeuronDetector(eager) as detector:
        ours = detector.detect_batch(requests, progress=False, **SETTINGS)
    return Verification(
        LIMITS[precision],
        differing,
        errors,
        largest,
        rows=len(gaps),
        near_ties=sum(0 < gap <= NEAR_TIE for gap in gaps),
        disagreements=sum(gap > NEAR_TIE for gap in gaps),
        same_answers=sum(first.token_ids == second.token_ids for first, second in zip(theirs, ours, strict=True)),
        answers=len(ours),
        box_iou=mean_box_iou(theirs, ours),
    )


def _run_compiled(
    folder: PathLike, requests: Sequence[tuple[Any, Any]], cores: object, progress: bool
) -> tuple[list[Result], list[Pass]]:
    recorder = Recorder(load_compiled(folder, cores, progress))
    with NeuronDetector(recorder) as detector:
        results = detector.detect_batch(requests, progress=progress, **SETTINGS)
        image, labels = requests[0]
        one_by_one: dict[str, Any] = SETTINGS | {"generation_mode": "slow", "speculate": False, "max_new_tokens": 4}
        detector.submit(image, labels, **one_by_one).future.result()  # reaches the token graph; its cut-off is no news
    return results, recorder.passes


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
        overlaps = iou(ours.xyxy, theirs.xyxy) * (np.array(ours.labels, str)[:, None] == np.array(theirs.labels, str))
        paired = 0
        while overlaps.size and overlaps.max() > 0:
            row, column = np.unravel_index(overlaps.argmax(), overlaps.shape)
            scores.append(float(overlaps[row, column]))
            overlaps[row], overlaps[:, column], paired = 0, 0, paired + 1
        scores += [0.0] * (sum(overlaps.shape) - 2 * paired)
    return float(np.mean(scores)) if scores else 1.0
