"""A made-up pass for each graph, on a KV cache of known contents, so that what it shows is that graph's own doing."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from la_neuron.cli.tools.passes import Outputs, Pass, run_pass
from la_neuron.core.images.sizing import PATCHES_PER_TOKEN
from la_neuron.engine.backends.base import Entry
from la_neuron.engine.backends.input_builder import InputBuilder, Inputs
from la_neuron.engine.backends.tensors import TensorBackend, cache_names
from la_neuron.engine.checkpoint.config import STEP_ROWS, WINDOW
from la_neuron.engine.decoding.sequence import Step
from la_neuron.engine.graphs import Graph

# It fills the places that a pass must write. One that is left behind, or read, outweighs all the right values.
UNWRITTEN = 2.0**14
SAMPLED_ROWS = 1024  # of the real cache
KEPT_LOGITS = 20_000  # about so many of each row, as all the graphs' logits together would take gigabytes
TEMPERATURE = 0.7


@dataclass(frozen=True)
class Effects:
    outputs: Outputs
    written: list[np.ndarray]  # for each buffer of the cache, [copies, rows, heads, head size]
    misplaced: int  # the cache's other values that are not as they should be


class Prober:
    """Its passes are made of what real ones held, as rounding errors are only known for such values."""

    def __init__(self, reference: TensorBackend, passes: Sequence[Pass]) -> None:
        """`passes` have just run on `reference`."""
        config, self._cache = reference.source.config, reference.plan.cache
        self._builder = InputBuilder(config.text_config, self._cache)
        self._logit_stride = config.text_config.vocab_size // KEPT_LOGITS | 1
        self._image = next(each for each in passes if each.graph.family == "vision")
        decoded = [each.inputs for each in passes if each.graph.has_logits]
        tokens = np.concatenate([inputs["tokens"][inputs["row_mask"].any(axis=-1)] for inputs in decoded])
        self._tokens = np.setdiff1d(tokens, [config.image_token_index])
        slots, positions = np.unique(np.hstack([self._kept(inputs) for inputs in decoded]), axis=1)[:, :SAMPLED_ROWS]
        # In bfloat16, which every artifact holds exactly.
        self._rows = {
            name: reference.read_cache(name)[0, slots, :, positions].bfloat16() for name in cache_names(config)
        }
        self._row_at = torch.from_numpy(self._arrange(len(slots)))

    def _kept(self, inputs: Inputs) -> np.ndarray:
        """The slots and the positions that a pass writes, other than spare ones."""
        if "write_slot" not in inputs:
            return np.zeros((2, 0), int)
        places = np.stack([inputs["write_slot"].ravel(), inputs["write_position"].ravel()]).astype(int)
        return places[:, places[1] < self._cache.length]

    def _arrange(self, rows: int) -> np.ndarray:
        """Each slot, and each stretch of it, draws on other rows, so that reading a wrong one changes the outputs."""
        slot, position = np.indices((self._cache.slots, self._cache.positions))
        start = rows * (slot / self._cache.slots + position / self._cache.positions / 2)
        drawn = (start.astype(int) + np.random.default_rng(0).integers(rows // 8 + 1, size=slot.shape)) % rows
        return np.where(position == 0, 0, drawn)  # a trained decoder leans on its first token

    def _inputs(self, graph: Graph) -> Inputs:
        if graph.family == "vision":
            return self._vision_inputs(graph.rows)
        if graph.family == "copy":
            return {"source": np.array([self._cache.slots - 1], np.int32), "slot": np.array([0], np.int32)}
        random = np.random.default_rng([graph.rows, graph.length, graph.batch])
        inputs, _ = self._builder.build(graph, [self._entry(graph, index, random) for index in range(graph.batch)])
        # The rows go all over their slot, and read all the rest of the bucket, so that no part of either is left out.
        for positions, sees in zip(inputs["write_position"], inputs["cache_mask"], strict=True):
            is_kept = positions < self._cache.length
            positions[is_kept] = 1 + random.choice(self._cache.length - 1, is_kept.sum(), replace=False)
            sees[:] = ~np.isin(np.arange(graph.length), positions)
        return inputs

    def _vision_inputs(self, rows: int) -> Inputs:
        """An eighth is padding that holds real patches too, so that it would show if it were not masked."""
        real = np.resize(np.flatnonzero(self._image.inputs["is_patch"]), rows)
        inputs = {name: values[real] for name, values in self._image.inputs.items()}
        inputs["is_patch"][rows - rows // (8 * PATCHES_PER_TOKEN) * PATCHES_PER_TOKEN :] = 0
        return inputs

    def _entry(self, graph: Graph, index: int, random: np.random.Generator) -> Entry:
        """It fills the graph's rows."""
        window = WINDOW * (graph.rows >= STEP_ROWS)
        count = min(graph.rows, self._cache.length) - window
        start = min(graph.length, self._cache.length - count - window)
        tokens = random.choice(self._tokens, count).tolist()
        reads = min(count, graph.logit_rows - window)
        step = Step(
            start, tokens, (start + count,) if window else (), range(start, start + count, count // reads)[:reads]
        )
        [features] = self._image.outputs.values
        images = [(start, np.resize(features, (count // 2, features.shape[1])))]
        return Entry(self._cache.slots - 1 if graph.takes_slots else index, step, TEMPERATURE, images=images)

    def run(self, backend: TensorBackend, graph: Graph) -> Effects:
        inputs = self._inputs(graph)
        if graph.family == "vision":
            return Effects(run_pass(backend, graph, inputs), [], 0)
        slots, positions = self._kept(inputs)
        for name in self._rows:
            before = self._filled(name)
            before[slots, :, positions] = UNWRITTEN
            backend.write_cache(name, before)
        outputs, written, misplaced = self._outputs(backend, graph, inputs), [], 0
        for name in self._rows:
            found, expected = backend.read_cache(name), self._filled(name)
            if graph.family == "copy":
                expected[inputs["slot"].item()] = expected[inputs["source"].item()]
            differs = found != expected
            differs[:, slots, :, positions] = False
            misplaced += int(differs[..., : self._cache.length, :].count_nonzero())
            if len(slots):
                written.append(found[:, slots, :, positions].transpose(0, 1).float().numpy())
        return Effects(outputs, written, misplaced)

    def _outputs(self, backend: TensorBackend, graph: Graph, inputs: Inputs) -> Outputs:
        """One row is too few to tell a fault from rounding, so the token graph is run with several tokens."""
        others = np.random.default_rng(0).choice(self._tokens, (STEP_ROWS, graph.batch, 1))
        variants = [inputs | {"tokens": each} for each in others] if graph.family == "token" else [inputs]
        values, errors = zip(*(run_pass(backend, graph, each) for each in variants), strict=True)
        joined = [
            np.concatenate([each[:, :: self._logit_stride] for each in entry]) for entry in zip(*values, strict=True)
        ]
        return Outputs(joined, float(np.max(errors)))

    def _filled(self, name: str) -> Tensor:
        return self._rows[name][self._row_at].transpose(1, 2).contiguous()
