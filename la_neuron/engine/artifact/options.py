"""From what a user asked for to a `Build`, refusing at once what cannot work or will not fit in memory."""

import math
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from la_neuron.core.errors import ProfileError, SettingsError
from la_neuron.core.validation import Schema, suggestion, validated
from la_neuron.engine.artifact.manifest import Build, checked_dtype
from la_neuron.engine.artifact.weights import is_key_or_value
from la_neuron.engine.checkpoint.config import ModelConfig
from la_neuron.engine.checkpoint.demo import is_demo_model
from la_neuron.engine.checkpoint.source import PathLike
from la_neuron.engine.checkpoint.tensors import POSITION_TABLE, is_quantized, tensor_shapes
from la_neuron.engine.graphs import DTYPE_BYTES, MAX_SCORE_BYTES, Graph
from la_neuron.engine.hardware import DEFAULT_TARGET, TARGETS
from la_neuron.engine.profiles import Profile, load_profile

# Estimates: only a device can tell what the compiler keeps alive, and how large its code is.
LIVE_COPIES = 3
CODE_BYTES_PER_GRAPH = 64 * 2**20


class CompilerOptions(Schema):
    """How the graphs are compiled. They compute the same whatever these are."""

    compiler_args: str = Field(default="", description='more flags for neuronx-cc, as --compiler-args="-O1"')
    workers: Annotated[int, Field(ge=1)] | None = Field(
        default=None, description="compiler processes at once (default: what memory allows)"
    )
    optimize_layouts: bool = Field(default=True, description="let the compiler choose the weights' layout in memory")
    check: bool = Field(
        default=True, description="check each graph for operations that the compiler is known to refuse"
    )
    progress: bool = Field(default=True, description="show progress")


def choose_build(
    config: ModelConfig,
    target: str | None = None,
    buckets: PathLike | Profile | None = None,
    dtype: object = None,
    tp: int | None = None,
    quantize: str | None = None,
    layers: int | None = None,
    logit_summary: bool = True,
    slot_copy: bool = True,
) -> Build:
    """What is left out follows the model and the target."""
    target = target or DEFAULT_TARGET
    if target not in TARGETS:
        raise SettingsError(f"unknown target {target!r}: {suggestion(str(target), list(TARGETS))}")
    if layers is not None and (not isinstance(layers, int) or layers < 1):
        raise SettingsError(f"layers should be a whole number of at least 1, not {layers!r}")
    choices = {
        "target": target,
        "dtype": checked_dtype(dtype or TARGETS[target].dtype),
        "tensor_parallel": _checked_degree(config, target, tp),
        "quantize": quantize,
        "logit_summary": logit_summary,
        "slot_copy": slot_copy,
        "buckets": load_profile(buckets or ("demo" if is_demo_model(config) else "default")),
        "model": config.with_layers(layers) if layers else config,
    }
    return validated(Build, choices, SettingsError, "options")


def _checked_degree(config: ModelConfig, target: str, tp: int | None) -> int:
    chip, allowed = TARGETS[target].chip, TARGETS[target].degrees
    degree = (chip.cores if chip else 1) if tp is None else tp
    if degree not in allowed:
        raise SettingsError(f"tp = {degree!r} is not possible on {target}. Choose from {', '.join(map(str, allowed))}")
    vision, text = config.vision_config, config.text_config
    shared_out = {
        "vision heads": vision.num_attention_heads,
        "decoder heads": text.num_attention_heads,
        "vision MLP channels": vision.intermediate_size,
        "decoder MLP channels": text.intermediate_size,
    }
    if degree % text.num_key_value_heads:
        shared_out["key/value heads"] = text.num_key_value_heads
    for what, count in shared_out.items():
        if count % degree:
            raise SettingsError(
                f"tp = {degree} does not divide this model's {count} {what}. Use a lower tensor-parallel degree (--tp)"
            )
    return degree


@dataclass(frozen=True)
class Memory:
    weights: int
    cache: int
    working: int  # an estimate

    @property
    def total(self) -> int:
        return self.weights + self.cache + self.working


def memory_per_core(build: Build) -> Memory:
    plan, text, degree = build.plan, build.model.text_config, build.tensor_parallel
    width = DTYPE_BYTES[build.dtype]
    weights = 0
    for name, shape in tensor_shapes(build.model).items():
        ranks = min(degree, text.num_key_value_heads) if is_key_or_value(name) else degree
        size = math.prod(shape) * (1 if build.quantize and is_quantized(name) else width)
        weights += 0 if name == POSITION_TABLE else size // ranks if len(shape) == 2 else size
    _, key_heads = text.heads_per_rank(degree)
    cache = 2 * text.num_hidden_layers * key_heads * plan.cache.slots * plan.cache.positions * text.head_size * width
    graphs = plan.graphs()
    working = LIVE_COPIES * max(_largest_tensors(graph, build) for graph in graphs)
    return Memory(weights, cache, working + (CODE_BYTES_PER_GRAPH * len(graphs) if build.chip else 0))


def _largest_tensors(graph: Graph, build: Build) -> int:
    tower = build.model.vision_config if graph.part == "vision" else build.model.text_config
    rows = graph.batch * graph.rows
    scores = 4 * tower.num_attention_heads * rows * (graph.length + graph.rows) // build.tensor_parallel
    inner = 4 * rows * tower.intermediate_size // build.tensor_parallel
    logits = 4 * graph.batch * graph.logit_rows * build.model.text_config.vocab_size
    return min(scores, MAX_SCORE_BYTES) + inner + (logits if graph.part == "text" else 0)


def check_fits(build: Build) -> None:
    memory = memory_per_core(build)
    if build.chip and memory.total > build.chip.core_memory_bytes:
        raise ProfileError(
            f"this build needs about {memory.total / 2**30:.1f} GiB on each NeuronCore (weights "
            f"{memory.weights / 2**30:.1f}, KV cache {memory.cache / 2**30:.1f}), and a core has "
            f"{build.chip.core_memory_bytes // 2**30} GiB. Lower slots or cache_length in the bucket profile, raise "
            "--tp, or use bfloat16"
        )
