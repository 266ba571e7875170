"""The same answer whichever bucket serves it. The eager back end, which has no buckets, is the reference."""

import logging
import re

import numpy as np
import pytest
from PIL import Image

from la_neuron import LaNeuronWarning, NeuronDetector
from la_neuron.core.images.picture import Picture
from la_neuron.engine.checkpoint.config import STEP_ROWS, WINDOW
from tests.support.recorded import SAMPLE, SHAPES, TINY
from tests.support.scripted import box, scripted

DETECT = "Locate all the instances that matches the following description: circle</c>square</c>diamond."
TOKEN_SIDE = 28


def picture(columns, rows):
    """In image tokens."""
    return Picture(SAMPLE).upright.resize((columns * TOKEN_SIDE, rows * TOKEN_SIDE))


def prompt_of_length(eager, image, tokens):
    short = eager.predict(image, DETECT, max_new_tokens=1).stats.prompt_tokens
    return "!" * (tokens - short) + DETECT


def same_answer(compiled, eager, image, prompt, **settings):
    """Returns the graphs that served it."""
    compiled.clear_caches()
    settings |= {"max_new_tokens": 30, "guards": False, "alternatives": 0}
    ours, reference = (each.predict(image, prompt, **settings) for each in (compiled, eager))
    assert ours.token_ids == reference.token_ids
    assert [t.probability for t in ours.tokens] == pytest.approx([t.probability for t in reference.tokens], abs=1e-3)
    return ours.stats


@pytest.mark.parametrize(
    ("grid", "bucket"),
    [((9, 7), 256), ((8, 8), 256), ((13, 5), 512), ((127, 1), 512), ((16, 8), 512), ((43, 3), 1024), ((16, 16), 1024)],
)
def test_vision_edges(compiled, eager, grid, bucket):
    assert f"vision_p{bucket}" in same_answer(compiled, eager, picture(*grid), DETECT).passes


@pytest.mark.parametrize("mode", ["hybrid", "slow"])
@pytest.mark.parametrize(("edge", "grid"), [(128, (7, 7)), (320, (15, 15))])
def test_prompts_on_each_side_of_an_edge(compiled, eager, mode, edge, grid):
    """From where the first window just fits, through its straddling the edge, to one token over."""
    image, used = picture(*grid), []
    for tokens in (edge - WINDOW - 1, edge - WINDOW, edge - WINDOW + 1, edge - 3, edge - 1, edge, edge + 1, edge + 9):
        prompt = prompt_of_length(eager, image, tokens)
        stats = same_answer(compiled, eager, image, prompt, generation_mode=mode, speculate=mode == "hybrid")
        assert stats.prompt_tokens == tokens
        used.append({name: count for name, count in stats.passes.items() if name.startswith("context")})
    assert used[0] != used[-1]


@pytest.mark.parametrize("speculate", [True, False])
@pytest.mark.parametrize("mode", ["hybrid", "fast", "slow"])
@pytest.mark.parametrize(("edge", "grid"), [(128, (7, 7)), (256, (13, 13))])
def test_an_answer_moves_up_a_bucket(compiled, eager, mode, speculate, edge, grid):
    """Six prompt lengths, so that some step starts one under the edge, on it, and one over."""
    image = picture(*grid)
    for tokens in range(edge - 14, edge - 14 + WINDOW):
        prompt = prompt_of_length(eager, image, tokens)
        passes = same_answer(compiled, eager, image, prompt, generation_mode=mode, speculate=speculate).passes
        assert {name[-3:] for name in passes if "_b1_" in name} == {str(edge), str(2 * edge)}


def test_a_prefill_chunk_that_cuts_through_the_image(compiled, eager, monkeypatch):
    backend = compiled.engine.backend
    for holder in (backend, backend.plan):
        monkeypatch.setattr(holder, "profile", holder.profile.model_copy(update={"context_rows": (32,)}))
    with NeuronDetector(compiled.engine.backend) as short_chunks:
        assert same_answer(short_chunks, eager, picture(10, 10), DETECT).passes_of("context") >= 5
    compiled.clear_caches()


def test_a_slot_that_a_longer_request_has_used(compiled, eager):
    with NeuronDetector(compiled.engine.backend, slots=1) as one_slot:
        one_slot.detect(SAMPLE, SHAPES)
        same_answer(one_slot, eager, picture(5, 5), DETECT)
    compiled.clear_caches()


def test_nothing_compiles_and_the_cache_stays_in_place(compiled):
    from la_neuron.engine.backends.xla import calls

    def addresses():
        held = compiled.engine.backend.held["text"]
        return {name: calls.buffer_address(tensor) for name, tensor in held.items() if name.endswith("entries")}

    compiled.clear_caches()
    compiles, places, before = calls.compile_count(), addresses(), compiled.stats
    requests = [
        (picture(*grid), labels, {"generation_mode": mode, "speculate": mode != "slow", "temperature": 2})
        for grid in ((4, 4), (14, 6), (16, 16))
        for labels, mode in zip((SHAPES, SHAPES[1:], SHAPES[2:]), ("hybrid", "fast", "slow"), strict=True)
    ]
    compiled.detect_batch(requests, max_new_tokens=24)
    compiled.detect(*requests[-1][:2], **requests[-1][2])
    assert all(map((compiled.stats - before).passes_of, ("vision", "context", "copy", "window", "token")))
    assert (calls.compile_count(), addresses()) == (compiles, places)
    assert len(places) == 6


@pytest.mark.parametrize("size", [(1, 1), (4000, 60), (1080, 12000)])
def test_odd_sizes(detector, size):
    result = detector.detect(Image.new("RGB", size, "white"), ["circle"], max_new_tokens=12)
    assert result.image_size == size
    assert ((result.xyxy >= 0) & (result.xyxy <= size * 2)).all()
    too_large = (size[0] // 14) * (size[1] // 14) > detector.engine.backend.plan.profile.patches[-1]
    assert any("scaled down" in notice for notice in result.notices) == too_large


def test_a_scaled_image_warns_and_answers_in_its_own_pixels(compiled):
    with pytest.warns(LaNeuronWarning, match="scaled down from 1792×1792"):
        large = compiled.detect(Picture(SAMPLE).upright.resize((1792, 1792)), SHAPES, temperature=0)
    assert np.abs(large.xyxy / 4 - compiled.detect(SAMPLE, SHAPES, temperature=0).xyxy).max() < 20


def test_an_image_is_scaled_to_leave_room_for_the_answer():
    detector = scripted("<box>None</box>", cache_length=[512], answer_tokens=300)
    with pytest.warns(LaNeuronWarning, match="scaled down"):
        assert detector.detect(SAMPLE, ["circle"]).stats.prompt_tokens <= 512 - 300 - STEP_ROWS


@pytest.mark.parametrize("mode", ["hybrid", "fast", "slow"])
def test_a_full_cache_keeps_the_boxes_so_far(mode):
    answer = "<ref>circle</ref>" + "".join(box(at, at, at + 300, at + 200) for at in range(100))
    detector = scripted(answer, context_rows=[128], cache_length=[256], answer_tokens=64)
    with pytest.warns(LaNeuronWarning, match="full KV cache"):
        result = detector.detect(picture(4, 4), ["circle"], generation_mode=mode)
    assert result.stop_reason == "cache_full"
    assert 256 - STEP_ROWS <= result.stats.prompt_tokens + len(result.token_ids) < 256 - WINDOW
    assert len(result) == (len(result.token_ids) - 3) // 6 > 20


def test_the_trace_shows_each_pass(cli, monkeypatch):
    trace = logging.getLogger("la_neuron.trace")
    monkeypatch.setattr(trace, "handlers", [])
    try:
        log = cli("detect", TINY, SAMPLE, "--labels", "circle", "--trace", "--draft-rows", "12")[2]
    finally:
        trace.setLevel(logging.WARNING)
    assert "vision_p1024: 32×32 patches" in log
    assert re.search(r"context_r301_l0: request \d+, slot 0, positions 0-294 \+ window -> '<ref>circle</ref>'", log)
