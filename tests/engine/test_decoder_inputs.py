"""The decoder's masks and indices come from the host, so a pass can carry several prompts or windows."""

import numpy as np
import pytest

from la_neuron import NeuronDetector, compile_model
from la_neuron.engine.backends.base import Entry, SlotCopy
from la_neuron.engine.decoding.sequence import Step
from la_neuron.engine.graphs import GraphPlan
from la_neuron.engine.profiles import Profile, load_profile, shipped_profiles
from tests.support.recorded import GENERATIONS, SAMPLE, SHAPES, TINY, request

PREFIX = list(range(40, 60))


def prefill(backend, steps, copies=()):
    """The logits of each slot's step."""
    output = backend.run_decoder([Entry(slot, step, is_prefill=True) for slot, step in steps.items()], copies)
    return np.array([output.fetch_row(row) for row in range(len(output.logits))])


def with_window(tokens):
    return Step(len(PREFIX), tokens, (len(PREFIX) + len(tokens),))


@pytest.fixture
def backend(detector):
    detector.clear_caches()
    prefill(detector.engine.backend, {0: Step(0, PREFIX)})
    return detector.engine.backend


def test_one_pass_carries_a_chain_of_windows(backend):
    pending, draft, at = [7, 8], [9, 10, 11], len(PREFIX)
    apart = [prefill(backend, {0: with_window(tokens)}) for tokens in (pending, pending + draft)]
    chain = prefill(backend, {0: Step(at, pending + draft, (at + 2, at + 5))})
    assert np.abs(chain - np.concatenate(apart)).max() < 1e-3


def test_one_pass_prefills_two_prompts_on_one_prefix_into_their_own_slots(backend):
    prompts, at = ([7, 8, 9], [20, 21]), len(PREFIX)
    apart = [prefill(backend, {0: with_window(tokens)}) for tokens in prompts]
    next_step = Step(at + 2, [5], reads=range(at + 2, at + 3))
    expected = prefill(backend, {0: next_step})
    prefill(backend, {1: Step(0, [3] * 30)})
    together = prefill(backend, dict(enumerate(map(with_window, prompts))), [SlotCopy(0, 1, at)])
    assert np.abs(together - np.concatenate(apart)).max() < 1e-3
    assert np.abs(prefill(backend, {1: next_step}) - expected).max() < 1e-3


@pytest.mark.parametrize("name", shipped_profiles())
def test_every_row_that_is_not_kept_has_a_spare_place_of_its_own(name):
    plan = GraphPlan(load_profile(name))
    rows = max(graph.batch * graph.rows for graph in plan.graphs() if graph.part == "text")
    slots, positions = plan.cache.spare_places(rows)
    assert len(set(zip(slots, positions, strict=True))) == rows and slots.max() < plan.cache.slots
    assert plan.cache.length <= positions.min() <= positions.max() < plan.cache.positions


def test_without_the_logit_summary_or_the_copy_graph_the_answers_are_the_same(needs_xla, eager, tmp_path):
    profile = Profile(patches=(1024,), context_rows=(128,), cache_length=(512,), slots=2, answer_tokens=128)
    out = compile_model(TINY, tmp_path / "model", buckets=profile, logit_summary=False, slot_copy=False, progress=False)
    with NeuronDetector(out) as detector:
        results = detector.predict_batch([request(case) for case in GENERATIONS[:30]])
        ours, reference = (each.detect(SAMPLE, SHAPES, temperature=1.5) for each in (detector, eager))
    assert [result.token_ids for result in results] == [case["token_ids"] for case in GENERATIONS[:30]]
    assert ours.token_ids == reference.token_ids and ours.confidence == pytest.approx(reference.confidence, abs=1e-3)
    assert ours.stats.full_logit_fetches == ours.stats.forward_passes and not detector.stats.passes_of("copy")
