"""The memory that a build takes on each core, or in the host for the cpu target."""

import math
from dataclasses import dataclass

from la_neuron.checkpoint.tensors import POSITION_TABLE, is_quantized, tensor_shapes
from la_neuron.compiler.manifest import Build
from la_neuron.compiler.weights import is_key_or_value
from la_neuron.errors import ProfileError
from la_neuron.shapes import DTYPE_BYTES, MAX_SCORE_BYTES, Graph

# Estimates: only a device can tell what the compiler keeps alive, and how large its code is.
LIVE_COPIES = 3
CODE_BYTES_PER_GRAPH = 64 * 2**20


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
            f"{memory.weights / 2**30:.1f}, cache {memory.cache / 2**30:.1f}), and a core has "
            f"{build.chip.core_memory_bytes // 2**30}. Lower slots or cache_length, raise --tp, or use bfloat16"
        )
