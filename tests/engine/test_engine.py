"""Batching, shared prefixes, speculation and failure."""

import pickle
import random
import threading
import time
from contextlib import suppress

import numpy as np
import pytest
from PIL import Image

from la_neuron import DeviceError, ImageError, NeuronDetector, NumericalError, RequestCancelledError
from la_neuron.core.errors import PassError
from la_neuron.core.images.picture import Picture
from la_neuron.core.protocol import error_record
from la_neuron.engine.backends.patches import PatchMaker
from la_neuron.engine.decoding.sequence import Sequence
from scripts.scenes import make_scene
from tests.support.recorded import GENERATIONS, SAMPLE, SHAPES, TINY, answer, request
from tests.support.scripted import box, scripted, token_ids

EIGHT = [*SHAPES, "red circle", "green square", "blue triangle", "yellow diamond"]
LONG_ANSWER = "<ref>circle</ref>" + "".join(box(at, at, at + 300, at + 200) for at in range(40))


def random_request(rng, images):
    settings = {
        "generation_mode": rng.choice(["hybrid", "fast", "slow"]),
        "temperature": rng.choice([0, 0.7, 1.3]),
        "top_p": rng.choice([None, 0.9]),
        "top_k": rng.choice([None, None, 3]),
        "repetition_penalty": rng.choice([1, 1.1]),
        "max_new_tokens": rng.choice([1, 7, 20, 50]),
        "seed": rng.randrange(3),
        "guards": rng.random() < 0.5,
    }
    return rng.choice(images), rng.sample(SHAPES, rng.randint(1, 4)), settings


@pytest.mark.parametrize("seed", range(3))
def test_every_request_gets_what_it_gets_alone(detector, seed, monkeypatch):
    """Arrivals and cancellations are timed by the passes, so that a seed is one schedule, more or less."""
    rng = random.Random(seed)
    images = [make_scene(rng, (rng.randint(100, 260), rng.randint(100, 260)), 4).image for _ in range(4)]
    requests = [random_request(rng, images) for _ in range(24)]
    expected = []
    for image, labels, settings in requests:
        detector.clear_caches()
        expected.append(detector.detect(image, labels, **settings, speculate=False).token_ids)

    passes, backend = threading.Semaphore(0), detector.engine.backend
    decode = backend.decode
    monkeypatch.setattr(backend, "decode", lambda *given: passes.release() or decode(*given))
    calls, before = [], detector.stats
    for image, labels, settings in requests:
        calls.append(detector.submit(image, labels, **settings, speculate=rng.random() < 0.8))
        for _ in range(rng.choice([0, 0, 0, 1, 4])):
            passes.acquire(timeout=0.05)
        if rng.random() < 0.2:
            rng.choice(calls).cancel()
    answered = 0
    for call, tokens in zip(calls, expected, strict=True):
        with suppress(RequestCancelledError):
            assert call.result(60).token_ids == tokens
            answered += 1
    detector.clear_caches()  # waits for the engine to have seen every cancellation
    assert answered >= 12 and detector.engine.free_slots == detector.engine.slots
    assert any("_b" in name and "_b1_" not in name for name in (detector.stats - before).passes)


def test_eight_slots_need_a_quarter_of_the_steps(compiled):
    def steps(slots):
        with NeuronDetector(compiled.engine.backend, slots=slots) as detector:
            detector.predict_batch([request(case) for case in GENERATIONS])
            return detector.stats.passes_of("window", "token")

    assert steps(8) <= steps(1) / 4
    compiled.clear_caches()


def test_eight_prompts_share_the_image_and_their_passes(detector):
    detector.clear_caches()
    before = detector.stats
    results = detector.detect_batch([(SAMPLE, [label]) for label in EIGHT], ask_again=False)
    stats = detector.stats - before
    assert stats.passes_of("vision") == 1
    assert sorted(result.stats.prefix_tokens_saved > 256 for result in results) == [False] + [True] * 7
    assert stats.passes_of("window", "token") == max(each.stats.passes_of("window", "token") for each in results)


def test_a_later_call_reuses_the_prefix_of_the_same_pixels(detector):
    detector.clear_caches()
    first = detector.detect(SAMPLE, ["circle"])
    again = detector.detect(np.asarray(Picture(SAMPLE).upright), ["square"])
    assert (first.stats.passes_of("vision"), again.stats.passes_of("vision")) == (1, 0)
    assert again.stats.prefix_tokens_saved > 256
    changed = np.array(Picture(SAMPLE).upright)
    changed[-1, -1] ^= 1
    assert detector.detect(changed, ["square"]).stats.passes_of("vision") == 1


def test_the_feature_cache_is_bounded_and_encoded_images_outlive_it():
    detector = NeuronDetector.from_checkpoint(TINY, slots=1, feature_cache_bytes=20_000)
    images = [make_scene(random.Random(seed), (112, 112), 2).image for seed in range(4)]  # 8,192 bytes each
    encoded = detector.encode(SAMPLE)
    detector.detect_batch(images, ["circle"])
    assert [detector.detect(images[at], ["circle"]).stats.passes_of("vision") for at in (2, 0)] == [0, 1]
    result = detector.detect(encoded, SHAPES)
    assert (result.stats.passes_of("vision"), len(result)) == (0, 4)


def test_where_the_cache_limits_an_image_its_size_does_not_follow_the_text():
    detector = scripted("<ref>owl</ref><box>None</box>", cache_length=[512], answer_tokens=256)
    encoded = detector.encode(SAMPLE)
    results = [detector.detect(encoded, labels, ask_again=False) for labels in (["owl"], ["owl", "barn owl" * 3])]
    assert any("scaled down" in notice for notice in results[0].notices)
    assert detector.stats.passes_of("vision") == 1 and results[1].stats.prefix_tokens_saved > 100


def test_preparing_the_next_image_is_not_booked_as_device_time(monkeypatch):
    clock, cut = [0.0], PatchMaker.inputs

    def cut_for_a_minute(*given):
        clock[0] += 60
        return cut(*given)

    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    monkeypatch.setattr(PatchMaker, "inputs", cut_for_a_minute)
    detector = scripted(LONG_ANSWER, slots=1)
    detector.detect_batch([Image.new("L", (56, 56), level) for level in range(3)], ["circle"])
    assert {phase: each for phase, each in detector.stats.seconds.items() if phase != "queue"} == {"host": 180}


def test_a_request_joins_while_another_runs():
    detector, has_begun = scripted(LONG_ANSWER, lambda *_: time.sleep(0.01)), threading.Event()
    first = detector.submit(SAMPLE, ["circle"], on_detection=lambda _: has_begun.set())
    assert has_begun.wait(30)
    second = detector.submit(Picture(SAMPLE).upright.rotate(90), ["circle"])
    assert len(first.result()) == len(second.result()) == 40
    assert any(name.startswith("window_b2") for name in detector.stats.passes)


def test_the_token_graph_serves_a_step_that_needs_no_more(compiled):
    stats = compiled.detect(SAMPLE, ["circle"], generation_mode="slow", speculate=False).stats
    assert (stats.passes_of("window"), stats.passes_of("token")) == (0, stats.answer_tokens - 1)


def test_accept_above_leaves_draft_tokens_unverified():
    slow = [case for case in GENERATIONS if case["settings"]["generation_mode"] == "slow"][:15]
    with NeuronDetector.from_checkpoint(TINY, draft_rows=12) as plain:  # no lookahead, as accept_above has none
        checked, trusting, strict = ([answer(plain, case, accept_above=at) for case in slow] for at in (None, 0, 1))
    assert [each.token_ids for each in strict] == [each.token_ids for each in checked]
    assert sum(each.stats.forward_passes for each in trusting) < sum(each.stats.forward_passes for each in checked)


def test_statistics_and_alternatives(compiled):
    compiled.clear_caches()
    before = compiled.stats
    result = compiled.detect(SAMPLE, SHAPES, temperature=0, generation_mode="slow", alternatives=3)
    stats = result.stats
    assert (compiled.stats - before).passes == stats.passes and stats.passes["context_r320_l512"] == 1
    assert stats.forward_passes == stats.passes_of("context", "window", "token")
    assert stats.rows_used < stats.rows_padded and stats.cache_used < stats.cache_padded
    assert "requests" in stats and "other" not in stats and dict(stats) == stats.to_dict()
    assert 0 < stats.guesses_kept <= stats.guesses_made
    assert stats.seconds.keys() == {"prepare", "queue", "vision", "context", "decode", "host"}
    assert [token.token_id for token in result.tokens] == result.token_ids
    for token in result.tokens:
        rivals = [other.probability for other in token.alternatives]
        assert len(rivals) == 3 and rivals == sorted(rivals, reverse=True) and token.probability + sum(rivals) < 1.001


def test_one_bad_request_fails_alone(eager):
    requests = [(SAMPLE, ["circle"]), (b"no image", ["circle"]), (SAMPLE, ["square"], {"top_p": 7}), (SAMPLE, SHAPES)]
    outcomes = eager.detect_batch(requests, return_errors=True)
    assert [type(each).__name__ for each in outcomes] == ["Result", "ImageError", "SettingsError", "Result"]
    with pytest.raises(ImageError) as raised:
        eager.detect_batch(requests)
    assert len(raised.value.results[3]) == 4


def test_after_a_nan_the_cache_is_zeroed_and_the_others_run_again():
    detector = NeuronDetector.from_checkpoint(TINY)
    requests = [(SAMPLE, SHAPES), (SAMPLE, ["circle", "!" * 150 + "~"]), (SAMPLE, SHAPES[::-1])]
    expected = detector.detect_batch(requests)
    text = detector.engine.backend.parts["text"]
    text.embed_tokens.weight[token_ids("~")] = float("nan")
    detector.clear_caches()
    outcomes = detector.detect_batch(requests, return_errors=True)
    assert type(pickle.loads(pickle.dumps(outcomes[1]))) is NumericalError
    assert error_record(outcomes[1])["type"] == "NumericalError"
    assert [outcomes[at].token_ids for at in (0, 2)] == [expected[at].token_ids for at in (0, 2)]
    assert text.layers[0].self_attn.key_cache.entries.isfinite().all()
    assert detector.engine.free_slots == detector.engine.slots


def test_a_failed_vision_pass_costs_the_others_nothing():
    def before_pass(graph, inputs):
        if graph.family == "vision" and graph.rows == 16:
            raise PassError("refused")

    requests = [(SAMPLE, ["circle"]), (Image.new("RGB", (56, 56)), ["circle"])]
    running, failed = scripted(LONG_ANSWER, before_pass).detect_batch(requests, return_errors=True)
    assert (len(running), running.stats.passes_of("context"), type(failed)) == (40, 1, PassError)


def test_an_error_of_the_host_fails_one_request_and_not_the_device(monkeypatch):
    advance = Sequence.advance

    def advance_or_fail(sequence, *given):
        if sequence.settings.seed == 1 and sequence.answer:
            raise ZeroDivisionError
        advance(sequence, *given)

    monkeypatch.setattr(Sequence, "advance", advance_or_fail)
    detector = scripted(LONG_ANSWER)
    first, failing, last = (detector.submit(SAMPLE, ["circle"], seed=seed) for seed in range(3))
    with pytest.raises(ZeroDivisionError):
        failing.result(30)
    assert len(first.result(30)) == len(last.result(30)) == len(detector.detect(SAMPLE, ["circle"])) == 40


def test_a_pass_that_fails_for_several_is_traced_to_the_one():
    def before_pass(graph, inputs):
        if graph.family == "window" and 2 in inputs["temperature"]:
            raise PassError("refused")

    requests = [(SAMPLE, ["circle"], {"temperature": heat}) for heat in (0, 2, 0.5)]
    outcomes = scripted(LONG_ANSWER, before_pass).detect_batch(requests, return_errors=True)
    assert [type(each).__name__ for each in outcomes] == ["Result", "PassError", "Result"]


def test_when_the_device_fails_no_caller_hangs():
    everyone_is_waiting = threading.Event()

    def before_pass(graph, inputs):
        if graph.family == "window" and everyone_is_waiting.wait(30):
            raise RuntimeError("the chip fell off")

    detector = scripted(LONG_ANSWER, before_pass, slots=2)
    calls = [detector.submit(SAMPLE, ["circle"], seed=seed) for seed in range(6)]
    everyone_is_waiting.set()
    for call in [*calls, detector.submit(SAMPLE, ["circle"])]:
        with pytest.raises(DeviceError, match="the chip fell off"):
            call.result(30)
