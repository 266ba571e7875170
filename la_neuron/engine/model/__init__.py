"""LocateAnything in PyTorch, written once for every back end. It knows no device."""

import torch
from torch import nn

from la_neuron.engine.checkpoint.config import ModelConfig
from la_neuron.engine.graphs import CacheShape, Part
from la_neuron.engine.model.decoder import Decoder
from la_neuron.engine.model.layers import Layers
from la_neuron.engine.model.vision import VisionEncoder


def build_part(part: Part, config: ModelConfig, cache: CacheShape, layers: Layers, logit_summary: bool) -> nn.Module:
    return (VisionEncoder(config, layers) if part == "vision" else Decoder(config, cache, layers, logit_summary)).eval()


def build_empty_part(
    part: Part, config: ModelConfig, cache: CacheShape, layers: Layers, logit_summary: bool = True
) -> nn.Module:
    """Its tensors have shapes and take no memory."""
    with torch.device("meta"):
        return build_part(part, config, cache, layers, logit_summary)
