"""The decoder's masks and indices come from the host, so a pass can carry more than one prompt or window."""

import numpy as np
import pytest

from la_neuron import NeuronDetector, compile_model
from la_neuron.checkpoint.config import WINDOW
from la_neuron.decoding.sequence import Step
from la_neuron.engine.model_runner import BatchEntry, InputBuilder
from la_neuron.graphs import GraphPlan
from la_neuron.profiles import Profile, load_profile, shipped_profiles
from tests.support.recorded import GENERATIONS, SAMPLE, SHAPES, TINY, request

PREFIX = list(range(40, 60))


def prefill(backend, slot, step):
    graph = backend.plan.prefill(step.rows, step.start)
    feeds = InputBuilder(backend.source.config.text_config, backend.plan.cache)
    inputs = feeds.inputs(graph, [BatchEntry(slot, step, 1.0)]) | feeds.image_inputs(graph, step, [])
    return backend.decode(graph, inputs).fetch_logits(0)


def packed_pass(backend, segments):
    """Each segment is (slot, start, tokens, the earlier rows that it sees, whether it is a window). Reads slot 0."""
    graph, cache = backend.plan.prefill(32, len(PREFIX)), backend.plan.cache
    feeds, idle = InputBuilder(backend.source.config.text_config, cache), Step(len(PREFIX), [], window=False)
    inputs = feeds.inputs(graph, [BatchEntry(0, idle, 1.0)]) | feeds.image_inputs(graph, idle, [])
    first, window_rows = 0, []
    for slot, start, tokens, sees, is_window in segments:
        rows, positions = slice(first, first + len(tokens)), np.arange(start, start + len(tokens))
        inputs["tokens"][0, rows] = tokens
        inputs["cos"][0, rows], inputs["sin"][0, rows] = feeds._cos[positions], feeds._sin[positions]
        inputs["row_mask"][0, rows, sees] = 1
        inputs["row_mask"][0, rows, rows] = 1 if is_window else np.tri(len(tokens))
        if is_window:
            window_rows += range(rows.start, rows.stop)
        else:
            inputs["write_slot"][0, rows], inputs["write_position"][0, rows] = slot, positions
        first = rows.stop
    inputs["logit_rows"][0] = window_rows
    return backend.decode(graph, inputs).fetch_logits(0)


@pytest.fixture
def backend(detector):
    detector.clear_caches()
    prefill(detector.engine.backend, 0, Step(0, PREFIX, window=False))
    return detector.engine.backend


def window_after(backend, token):
    return [token, *[backend.source.config.text_config.text_mask_token_id] * (WINDOW - 1)]


def test_one_pass_carries_a_chain_of_windows(backend):
    pending, draft, at = [7, 8], [9, 10, 11], len(PREFIX)
    apart = [prefill(backend, 0, Step(at, tokens, window=True))[-WINDOW:] for tokens in (pending, pending + draft)]
    chain = [
        (0, at, pending + draft, [], False),
        (0, at + 1, window_after(backend, 8), [0], True),
        (0, at + 4, window_after(backend, 11), [0, 1, 2, 3], True),
    ]
    assert np.abs(packed_pass(backend, chain) - np.concatenate(apart)).max() < 1e-3


def test_one_pass_prefills_two_prompts_on_one_prefix_into_their_own_slots(backend):
    prompts, at = ([7, 8, 9], [20, 21]), len(PREFIX)
    apart = [prefill(backend, 0, Step(at, tokens, window=True))[-WINDOW:] for tokens in prompts]
    next_step = prefill(backend, 0, Step(at + 2, [5], window=False))[-1]
    prefill(backend, 1, Step(0, [3] * 30, window=False))
    backend.copy(backend.plan.copy(at), {"source": np.array([0], np.int32), "slot": np.array([1], np.int32)})
    together = [
        (0, at, prompts[0], [], False),
        (1, at, prompts[1], [], False),
        (0, at + 2, window_after(backend, 9), [0, 1], True),
        (1, at + 1, window_after(backend, 21), [3], True),
    ]
    assert np.abs(packed_pass(backend, together) - np.concatenate(apart)).max() < 1e-3
    assert np.abs(prefill(backend, 1, Step(at + 2, [5], window=False))[-1] - next_step).max() < 1e-3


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
