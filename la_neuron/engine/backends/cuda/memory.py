"""Fits the slots, the KV cache and the largest image into a card's free memory. The workspace is an estimate."""

import math
from dataclasses import dataclass
from functools import cached_property

from la_neuron.core.images.sizing import PATCHES_PER_TOKEN
from la_neuron.engine.checkpoint.config import MAX_SEQUENCE, STEP_ROWS, ModelConfig
from la_neuron.engine.checkpoint.tensors import is_quantized, tensor_shapes
from la_neuron.engine.graphs import DTYPE_BYTES, VOCABULARY_MULTIPLE, round_up
from la_neuron.engine.profiles import MAX_PATCHES, MAX_WINDOW_ROWS

GIB = 2**30
MOST_SLOTS, MOST_PLAIN_SLOTS = 64, 8
FEW_SLOTS = 4  # for fewer, the largest image shrinks first
SMALLER_IMAGES = (20_480, 16_384, 12_288, 8192, 4096)  # patches. A 1920×1080 screen has 10,764
ROUNDED_UP_PATCHES = 2048  # the most that the official rounding of an image's sides adds to the checkpoint's limit
ANSWER_TOKENS, TEXT_TOKENS = 2048, 512
CHUNK_ROWS = 2048
SUMMARISED_ROWS = 64  # at a time, as each takes several rows of float32 logits
USED_SHARE = 0.95  # of the free memory
OVERHEAD_BYTES = 0.25 * GIB  # the libraries' workspace, kernels and the graphs themselves
CONTEXT_BYTES = 0.5 * GIB  # that CUDA itself takes for each process
PLAIN_BYTES = 0.75 * GIB  # more without Triton: blocks of attention scores, or a widened int8 matrix
ACTIVATION_COPIES = 2.5  # the graphs' pool, the run before a capture, and fragments


def logit_rows_for(slots: int) -> int:
    return max(MAX_WINDOW_ROWS, STEP_ROWS * slots)


def full_size(config: ModelConfig) -> int:
    """The patches with which no image is smaller than the official code makes it."""
    return min(MAX_PATCHES, round_up(config.preprocessor.in_token_limit + ROUNDED_UP_PATCHES, PATCHES_PER_TOKEN))


@dataclass(frozen=True)
class Fit:
    patches: int
    slots: int
    cache_length: int


@dataclass(frozen=True)
class Footprint:
    """Of a model on a card, in bytes. `max_patches` and `slots` are None where the user has left them open."""

    config: ModelConfig
    dtype: str
    quantize: str | None
    max_patches: int | None
    slots: int | None
    is_tuned: bool
    feature_cache_bytes: int

    @cached_property
    def weights(self) -> int:
        return sum(
            math.prod(shape) * (1 if self.quantize and is_quantized(name) else DTYPE_BYTES[self.dtype])
            for name, shape in tensor_shapes(self.config).items()
        )

    @property
    def position(self) -> int:
        text = self.config.text_config
        return 2 * text.num_hidden_layers * text.num_key_value_heads * text.head_size * DTYPE_BYTES[self.dtype]

    def workspace(self, patches: int, slots: int) -> float:
        vision, text, width = self.config.vision_config, self.config.text_config, DTYPE_BYTES[self.dtype]
        logit_rows, vocabulary = logit_rows_for(slots), round_up(text.vocab_size, VOCABULARY_MULTIPLE)
        activations = max(  # the passes share their memory
            patches * (3 * vision.hidden_size + 2 * vision.intermediate_size) * width,
            (CHUNK_ROWS + logit_rows) * (3 * text.hidden_size + 3 * text.intermediate_size) * width,
            vocabulary * max(logit_rows * width, 5 * SUMMARISED_ROWS * 4),
        )
        logits = 3 * logit_rows * vocabulary * width  # the graphs' own, and a copy for each pass in flight
        features = self.feature_cache_bytes + 4 * patches // PATCHES_PER_TOKEN * text.hidden_size * width
        return ACTIVATION_COPIES * activations + logits + features + OVERHEAD_BYTES + PLAIN_BYTES * (not self.is_tuned)

    def total(self, fit: Fit) -> float:
        cache = fit.slots * (fit.cache_length + MAX_WINDOW_ROWS) * self.position
        return (self.weights + self.workspace(fit.patches, fit.slots) + cache) / USED_SHARE

    @property
    def least(self) -> float:
        return self.total(_shortest(self._fewest_patches, self.slots or 1))

    @property
    def _fewest_patches(self) -> int:
        return min(self.max_patches or SMALLER_IMAGES[-1], full_size(self.config))

    def fit(self, free: int) -> Fit | None:
        """The image's size changes answers, so it comes first. Then the slots, and then longer answers."""
        if self.least > free:
            return None
        full, slots = full_size(self.config), self.slots
        sizes = [] if self.max_patches else [size for size in (full, *SMALLER_IMAGES) if size <= full]
        fitting = (size for size in sizes if self.total(_shortest(size, slots or FEW_SLOTS)) <= free)
        patches = next(fitting, self._fewest_patches)
        counts = [slots] if slots else range(MOST_SLOTS if self.is_tuned else MOST_PLAIN_SLOTS, 0, -1)
        fit = next(fit for count in counts if self.total(fit := _shortest(patches, count)) <= free)
        longer = int((free - self.total(fit)) * USED_SHARE / (fit.slots * self.position))
        return Fit(patches, fit.slots, min(MAX_SEQUENCE, fit.cache_length + longer // 16 * 16))


def _shortest(patches: int, slots: int) -> Fit:
    return Fit(patches, slots, round_up(patches // PATCHES_PER_TOKEN + TEXT_TOKENS + ANSWER_TOKENS, 16))
