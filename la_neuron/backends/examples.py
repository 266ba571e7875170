"""Valid inputs that mean nothing, for tracing and warming graphs."""

import numpy as np

from la_neuron.backends.protocol import Inputs
from la_neuron.checkpoint.config import ModelConfig
from la_neuron.shapes import CacheShape, Graph


def example_inputs(graph: Graph, config: ModelConfig, cache: CacheShape) -> Inputs:
    """Every row is padding, so a pass changes no slot."""
    inputs = {name: np.zeros(shape, dtype) for name, (shape, dtype) in graph.inputs(config).items()}
    if graph.part == "vision":
        inputs["is_patch"] += 1
    else:
        inputs["write_at"].flat[:] = cache.slots * cache.length + np.arange(graph.batch * graph.rows)
        inputs["key_index"].flat[:] = np.arange(graph.length)
        inputs["temperature"] += 1
    return inputs
