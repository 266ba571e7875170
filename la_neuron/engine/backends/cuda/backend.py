"""Runs passes on a card. Each queues one upload, the replay of its bucket's graph and one download, and then waits.

A replay overwrites the last one's outputs, so whatever outlives a pass is copied out in the same queue.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate, pairwise
from typing import cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from la_neuron.core.errors import DeviceError
from la_neuron.core.images.sizing import MERGE, PATCHES_PER_TOKEN, ModelImage
from la_neuron.engine.backends.base import (
    ANY_TIME,
    Backend,
    DecoderOutput,
    Entry,
    Features,
    SlotCopy,
    Timed,
    Turn,
    VisionOutput,
)
from la_neuron.engine.backends.cuda import kernels
from la_neuron.engine.backends.cuda.card import Card
from la_neuron.engine.backends.cuda.images import PackedImages
from la_neuron.engine.backends.cuda.layout import FEATURE, PACKED_IMAGES, FlatGraph, TextLayout, bucket, feature_runs
from la_neuron.engine.backends.cuda.memory import SUMMARISED_ROWS, logit_rows_for
from la_neuron.engine.backends.eager import FusedLayers, filled_on, load_parts
from la_neuron.engine.backends.input_builder import rotary_tables
from la_neuron.engine.checkpoint.source import ModelSource
from la_neuron.engine.checkpoint.tensors import POSITION_TABLE
from la_neuron.engine.decoding.sequence import Step
from la_neuron.engine.graphs import CANDIDATES, CacheShape, Graph, head_token_ids, in_token_order
from la_neuron.engine.hardware import GPU_PASS_COST
from la_neuron.engine.model.decoder import Decoder, SelfAttention
from la_neuron.engine.model.layers import Int8Linear
from la_neuron.engine.model.summary import summarise
from la_neuron.engine.model.vision import VisionEncoder
from la_neuron.engine.profiles import MAX_WINDOW_ROWS, Profile

PACKED_PATCHES = 8192  # enough to occupy the largest card. More would only keep the running requests waiting
PATCH_STEP = 128


class TritonInt8Linear(Int8Linear):
    def forward(self, x: Tensor) -> Tensor:
        y = kernels.int8_product(x, self.weight, self.scale)
        return y if self.bias is None else y.add_(self.bias)


class CudaLayers(FusedLayers):
    int8_linear = TritonInt8Linear

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        return F.rms_norm(x, weight.shape, weight, epsilon)

    def gate(self, gate: Tensor, up: Tensor) -> Tensor:
        return kernels.gate(gate, up)


class CudaBackend(Backend):
    pass_cost = GPU_PASS_COST
    passes_in_flight = 2
    is_ragged = True

    def __init__(
        self, source: ModelSource, card: Card, dtype: str, limits: Profile, quantize: str | None = None
    ) -> None:
        super().__init__(
            f"cuda ({card.device}, {card.name}, {dtype}{', int8' * bool(quantize)})", source, limits, dtype
        )
        self.quantize, self._card, self._dtype = quantize, card, getattr(torch, dtype)
        self._logit_rows = bucket(logit_rows_for(limits.slots))
        self._rows = bucket(limits.context_rows[-1] + self._logit_rows)  # so that every decode step can ride on a chunk
        self._patches = bucket(limits.patches[-1], PATCH_STEP)
        self._shape = CacheShape(limits.slots, limits.cache_length[-1], spare=MAX_WINDOW_ROWS)
        self._layout = TextLayout(source.config.text_config, self._shape, self._logit_rows)
        self._graphs: dict[tuple[str, int], Callable[[], None]] = {}
        layers = CudaLayers(self._dtype)
        parts = load_parts(source, self._shape, layers, partial(filled_on, card.device, layers, quantize))
        self.vision, self.text = cast(VisionEncoder, parts["vision"]), cast(Decoder, parts["text"])
        card.settle()
        with card.queueing():
            self._allocate()
            self._capture_first()
            card.settle()

    def _allocate(self) -> None:
        """Every tensor that a graph reads or writes, besides the weights."""
        config, device = self.source.config, self._card.device
        text, zeros = config.text_config, partial(torch.zeros, dtype=self._dtype, device=device)
        # One tensor for all the layers, so that copying a slot is one operation.
        self._cache = zeros(len(self.text.caches), *self.text.caches[0].entries.shape)
        for cache, entries in zip(self.text.caches, self._cache, strict=True):
            cache.entries = entries
        self._cos, self._sin = (
            torch.from_numpy(each).to(device) for each in rotary_tables(text, self._shape.positions)
        )
        self._images = PackedImages(config, self.source.read(POSITION_TABLE).to(device), self._patches, self._dtype)
        self._encoded = zeros(self._patches // PATCHES_PER_TOKEN, text.hidden_size)
        self._is_finite = zeros(len(self._encoded), dtype=torch.bool)
        self._table = zeros(max(map(self._layout.size, range(self._rows + 1))), dtype=torch.int32)
        self._features, self._hidden = zeros(2, self._rows, text.hidden_size)
        self._logits = zeros(self._logit_rows, head_token_ids(text.vocab_size).size)
        self._summary = zeros(self._logit_rows, len(self.text.markup.ids) + 2 * CANDIDATES + 3, dtype=torch.float32)

    def _capture_first(self) -> None:
        """The largest buckets size the graphs' pool, or fail now. Then those of a lone request's steps."""
        side = MERGE * self.source.config.vision_config.patch_size
        blank = ModelImage(np.zeros((side, side, 3), np.uint8), (MERGE, MERGE), shrunk=False)
        self._send_images(self._staged_images([blank]))
        self._graph(self._run_vision, self._patches)
        for rows, logit_rows in ((self._rows, self._logit_rows), *((each, each) for each in (64, 48, 32, 16))):
            self._send_entries(self._staged_entries([Entry(0, Step(0, [0]))], rows), [])
            self._graph(self._run_layers, rows)
            self._graph(self._run_head, logit_rows)

    def _graph(self, run: Callable[[int], None], rows: int) -> Callable[[], None]:
        """A bucket is captured when it is first met, with that pass's inputs already sent."""
        if (run.__name__, rows) not in self._graphs:
            self._graphs[run.__name__, rows] = self._card.capture(partial(run, rows))
        return self._graphs[run.__name__, rows]

    def vision_share(self, image: ModelImage) -> float:
        return min(1.0, max(image.patches / min(PACKED_PATCHES, self._patches), 1 / PACKED_IMAGES))

    def cost(self, entries: Sequence[Entry]) -> float | None:
        rows, logit_rows = sum([each.step.rows for each in entries]), [each.step.logit_rows for each in entries]
        if rows > self._rows or sum(logit_rows) > self._logit_rows or max(logit_rows) > self._shape.spare:
            return None
        return self.pass_cost(bucket(rows), bucket(sum(logit_rows)))

    def run_vision(self, images: Sequence[ModelImage], turn: Turn = ANY_TIME) -> VisionOutput:
        card, graph = self._card, Graph("vision", bucket(sum(image.patches for image in images), PATCH_STEP))
        spans = [slice(*each) for each in pairwise(accumulate((image.tokens for image in images), initial=0))]
        staged = self._staged_images(images)
        with turn, card.queueing():
            self._send_images(staged)
            replay, start = self._graph(self._run_vision, graph.rows), card.mark()
            replay()
            features: list[Features] = [self._encoded[span].clone() for span in spans]
            downloaded, end = self._download(self._is_finite[: spans[-1].stop]), card.mark()
        ran, is_finite = Timed(graph, card.seconds_between(start, end)), downloaded.numpy()
        return VisionOutput(ran, features, [number for number, span in enumerate(spans) if not is_finite[span].all()])

    def run_decoder(
        self, entries: Sequence[Entry], copies: Sequence[SlotCopy] = (), turn: Turn = ANY_TIME
    ) -> DecoderOutput:
        card, ends = self._card, list(accumulate([each.step.logit_rows for each in entries]))
        graph = FlatGraph("context" if entries[0].is_prefill else "window", bucket(sum([e.step.rows for e in entries])))
        staged, logit_rows = self._staged_entries(entries, graph.rows), bucket(ends[-1])
        with turn, card.queueing():
            marks = [card.mark()] if copies else []
            for source, slot, length in copies:
                self._cache[:, slot, :, :length] = self._cache[:, source, :, :length]
                marks.append(card.mark())
            self._send_entries(staged, entries)
            replays = [self._graph(self._run_layers, graph.rows)]
            replays += [self._graph(self._run_head, logit_rows)] if logit_rows else []
            start = card.mark()
            for replay in replays:
                replay()
            logits = self._logits[:logit_rows].clone()  # a bucket's worth, so that the allocator meets few sizes
            downloaded, end = self._download(self._summary[: ends[-1]]), card.mark()
        ran, summary = Timed(graph, card.seconds_between(start, end)), downloaded.numpy()
        copied = [Timed(Graph("copy", 0, self._shape.length), card.seconds_between(*each)) for each in pairwise(marks)]
        # Any NaN or infinity shows in the summary's log-sum-exp.
        spoiled = np.searchsorted(ends, np.flatnonzero(~np.isfinite(summary[:, -1])), side="right").tolist()
        return DecoderOutput(ran, copied, summary, partial(self._fetch_row, logits), sorted(set(spoiled)))

    def _fetch_row(self, logits: Tensor, row: int) -> np.ndarray:
        return in_token_order(self._card.fetch(logits[row : row + 1]), self.text.vocabulary)[0]

    def read_features(self, features: Features) -> np.ndarray:
        return self._card.fetch(features) if isinstance(features, Tensor) else cast(np.ndarray, features)

    def clear_cache(self) -> None:
        with self._card.queueing():
            self._cache.zero_()

    def release(self) -> None:
        self._graphs.clear()
        for name in [name for name, held in vars(self).items() if isinstance(held, Tensor | nn.Module | PackedImages)]:
            delattr(self, name)
        with suppress(DeviceError):  # a card that has failed has nothing to give back
            self._card.settle()

    def _staged_images(self, images: Sequence[ModelImage]) -> Tensor:
        staged = self._card.pinned((self._images.size(sum(image.patches for image in images)),), torch.uint8)
        self._images.fill(staged.numpy(), images)
        return staged

    def _send_images(self, staged: Tensor) -> None:
        self._images.buffer[: len(staged)].copy_(staged, non_blocking=True)

    def _staged_entries(self, entries: Sequence[Entry], rows: int) -> Tensor:
        staged = self._card.pinned((self._layout.size(rows),), torch.int32)
        self._layout.fill(staged.numpy(), rows, entries)
        return staged

    def _send_entries(self, staged: Tensor, entries: Sequence[Entry]) -> None:
        self._table[: len(staged)].copy_(staged, non_blocking=True)
        for row, first, length, features in feature_runs(entries):
            own = features[first : first + length]
            self._features[row : row + length].copy_(own if isinstance(own, Tensor) else torch.tensor(own))

    def _download(self, tensor: Tensor) -> Tensor:
        return self._card.pinned(tuple(tensor.shape), tensor.dtype).copy_(tensor, non_blocking=True)

    def _run_vision(self, patches: int) -> None:
        features = self.vision.features(*self._images.inputs(patches))
        self._encoded[: len(features)] = features
        self._is_finite[: len(features)] = features.isfinite().all(dim=1)

    def _run_layers(self, rows: int) -> None:
        table, tile_rows = self._layout.row_table(self._table, rows), self._layout.tile_rows(rows)
        cos, sin = self._cos.index_select(0, table.position), self._sin.index_select(0, table.position)

        def attention(layer: SelfAttention, fused: Tensor) -> Tensor:
            keys, values = layer.key_cache.entries, layer.value_cache.entries
            queries = kernels.rotate(fused, cos, sin, table.place, keys, values, self._shape.positions)
            read = kernels.attend(queries, keys, values, table.tiles, tile_rows, table.sees_below, table.window_start)
            return read.flatten(1)

        tokens, is_image = table.token.clamp(min=0), table.token == FEATURE
        self._hidden[:rows] = self.text.hidden(tokens, self._features[:rows], is_image, attention)

    def _run_head(self, rows: int) -> None:
        wanted, temperature = (each[:rows] for each in self._layout.head_table(self._table))
        logits, temperature = self._logits[:rows], temperature.view(torch.float32)
        logits[:] = self.text.logits(self._hidden.index_select(0, wanted))
        for some in (slice(start, min(start + SUMMARISED_ROWS, rows)) for start in range(0, rows, SUMMARISED_ROWS)):
            self._summary[some] = summarise(logits[some], temperature[some], self.text.markup, self.text.vocabulary)
