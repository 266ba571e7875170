"""bfloat16 and int8 against float32."""

import numpy as np
import pytest
import torch

from la_neuron import NeuronDetector, compile_model
from la_neuron.cli.tools.verify import verify
from la_neuron.demo import sample_requests
from la_neuron.engine.backends.base import Entry
from la_neuron.engine.backends.eager import EagerBackend
from la_neuron.engine.backends.input_builder import InputBuilder
from la_neuron.engine.checkpoint.source import Checkpoint
from la_neuron.engine.decoding.sequence import Step
from la_neuron.engine.graphs import Graph, GraphPlan
from la_neuron.engine.profiles import Profile
from tests.support.recorded import TINY

pytestmark = pytest.mark.slow

LONG = Profile(patches=(4,), context_rows=(512,), cache_length=(8192,))


@pytest.fixture
def logits(monkeypatch):
    """A bfloat16 product is summed in float32 either way, and many processors are far quicker if it starts so."""
    bmm = torch.bmm
    monkeypatch.setattr(torch, "bmm", lambda left, right: bmm(left.float(), right.float()).to(left.dtype))
    return last_logits


def last_logits(dtype, passes):
    backend = EagerBackend(Checkpoint(TINY), dtype, LONG)
    feeds = InputBuilder(backend.source.config.text_config, GraphPlan(LONG).cache)
    outputs = [backend.decode(graph, feeds.build(graph, [Entry(0, step, 1.0)])[0]) for graph, step in passes]
    assert np.isfinite(outputs[-1].wait()).all()
    return outputs[-1].fetch_logits(0)


def test_logits_stay_close_past_position_4096(logits):
    """bfloat16 cannot tell positions 16 apart there, so this fails if an angle is ever made in it."""
    tokens = np.random.default_rng(0).integers(0, 400, 4608).tolist()
    steps = [Step(start, tokens[start : start + 512]) for start in range(0, len(tokens), 512)]
    passes = [(Graph("window", 512, 512 * count), step) for count, step in enumerate(steps, 1)]
    narrow, wide = (logits(dtype, passes) for dtype in ("bfloat16", "float32"))
    assert np.sqrt(np.square(narrow - wide).mean()) < 0.03 * wide.std()


def test_the_shortest_prompt_in_the_largest_bucket_is_finite(logits):
    assert np.isfinite(logits("bfloat16", [(Graph("window", 512, 8192), Step(0, [5], (1,)))])).all()


def test_sums_and_softmax_are_float32_in_a_bfloat16_graph(needs_xla):
    from la_neuron.cli.tools.cost import traced_modules
    from la_neuron.engine.artifact.options import choose_build

    build = choose_build(Checkpoint(TINY).config, "cpu", dtype="bfloat16")
    for module in traced_modules(build, [Graph("vision", 256), Graph("context", 32, 128)]).values():
        kinds = {(each.opcode, each.results[0].dtype) for each in module.entry.instructions.values()}
        assert ("dot", "bf16") in kinds and ("rsqrt", "f32") in kinds
        assert not {(opcode, "bf16") for opcode in ("rsqrt", "exponential", "reduce", "sine", "cosine")} & kinds


@pytest.mark.parametrize("options", [{"quantize": "int8"}, {"dtype": "bfloat16"}])
def test_a_narrower_cpu_artifact_passes_verify(needs_xla, tmp_path, options):
    profile = Profile(patches=(1024,), context_rows=(320,), cache_length=(512,), answer_tokens=128)
    out = compile_model(TINY, tmp_path / "model", buckets=profile, progress=False, **options)
    report = verify(out, TINY)
    assert report.faults == [] and max(check.output_error for check in report.graphs.values()) > 1e-4


def test_a_large_models_narrow_weights_give_float32s_answer(eager, monkeypatch):
    monkeypatch.setattr("la_neuron.engine.backends.eager.LARGE_MODEL", 0)
    monkeypatch.setattr("la_neuron.engine.model.layers.WIDENED_BLOCK", 5000)
    small = NeuronDetector.from_checkpoint(TINY, dtype="float32")
    assert small.engine.backend.parts["text"].lm_head.weight.dtype == torch.bfloat16
    ours, reference = (each.detect(*sample_requests()[0]) for each in (small, eager))
    assert ours.token_ids == reference.token_ids
    assert ours.confidence == pytest.approx(reference.confidence, abs=1e-4)
