"""Several windows in one pass, and several prompts in one prefill: fewer passes, and nothing else changed."""

import random
from collections import Counter
from functools import cache

import pytest
from hypothesis import given, settings, strategies as st
from PIL import Image

from la_neuron import NeuronDetector, SettingsError
from la_neuron.cli.tools.cost import inf2_seconds
from la_neuron.engine.artifact.options import choose_build
from la_neuron.engine.checkpoint.config import RELEASE
from la_neuron.engine.graphs import GraphPlan
from la_neuron.engine.hardware import CPU_PASS_COST
from la_neuron.engine.profiles import load_profile
from scripts.scenes import make_scene
from tests.support.recorded import GENERATIONS, SAMPLE, SHAPES, TINY, answer
from tests.support.scripted import ScriptedBackend, box, scripted

DOT = Image.new("RGB", (56, 56))
LABELS = [f"n{number}" for number in range(80)]
CROWD = "<ref>n0</ref>" + "".join(box(9 * at, at, 9 * at + 300, 500) for at in range(60))
CROWD += "<ref>n1</ref><box>None</box>"
INF2 = choose_build(RELEASE, "inf2")


def nothing_there(prompt, _):
    return "".join(f"<ref>{label}</ref><box>None</box>" for label in prompt.partition(": ")[2][:-1].split("</c>"))


def essence(result):
    return result.token_ids, result.stop_reason, result.stats.fallbacks


def test_sixty_four_rows_halve_the_official_passes(detector):
    ours, official = Counter(), Counter()
    with NeuronDetector(detector.engine.backend, draft_rows=64) as ahead:
        for case in GENERATIONS:
            result, mode = answer(ahead, case), case["settings"]["generation_mode"]
            assert result.token_ids == case["token_ids"], case["case"]
            ours[mode] += result.stats.forward_passes
            official[mode] += len(case["steps"])
    detector.clear_caches()
    assert ours["hybrid"] <= 0.5 * official["hybrid"] and ours["slow"] <= 0.18 * official["slow"]


@cache
def with_budget(rows):
    return NeuronDetector.from_checkpoint(TINY, draft_rows=rows)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    scene=st.integers(0, 99),
    labels=st.lists(st.sampled_from([*SHAPES, "red circle", "an owl in a barn"]), min_size=1, max_size=5, unique=True),
    rows=st.sampled_from([None, 0, 21, 32, 64, 1000]),
    chosen=st.fixed_dictionaries(
        {
            "generation_mode": st.sampled_from(["hybrid", "fast", "slow"]),
            "temperature": st.sampled_from([0, 0.7, 1.5]),
            "top_p": st.sampled_from([None, 0.9]),
            "max_new_tokens": st.sampled_from([3, 11, 25, 80]),
            "seed": st.integers(0, 9),
            "guards": st.booleans(),
            "labels_per_prompt": st.sampled_from([2, 10]),
        }
    ),
)
def test_answers_confidences_and_stop_reasons_do_not_depend_on_the_budget(scene, labels, rows, chosen):
    image = make_scene(random.Random(scene), (168, 140), 3).image
    plain = with_budget(0).detect(image, labels, **chosen, speculate=False)
    ahead = with_budget(rows).detect(image, labels, **chosen)
    assert essence(ahead) == essence(plain) and ahead.confidence == pytest.approx(plain.confidence, abs=1e-4)
    assert ahead.certainty == pytest.approx(plain.certainty, abs=1e-4)


@pytest.mark.parametrize("mode", ["hybrid", "slow"])
def test_unverified_drafts_do_not_depend_on_the_budget_either(mode):
    images = [make_scene(random.Random(scene), (168, 140), 3).image for scene in range(16)]
    chosen = {"generation_mode": mode, "temperature": 0, "accept_above": 0.3}
    plain, ahead = (map(essence, with_budget(rows).detect_batch(images, SHAPES, **chosen)) for rows in (0, 64))
    assert list(ahead) == list(plain)


@pytest.mark.parametrize("mode", ["hybrid", "fast", "slow"])
@pytest.mark.parametrize(
    "said",
    [
        "<ref>n0</ref><box>None</box><ref>n2</ref>" + box(1, 2, 3, 4),  # a label is skipped
        "<ref>n2</ref>" + box(5, 6) + "<ref>n0</ref><box>None</box><ref>n1</ref><box>None</box>",
        "<ref>something else, and long</ref>" + box(1, 2, 3, 4) + "<ref>n1</ref><box>None</box>",
        "<ref>n0</ref>" + box(1, 2, 3, 4) * 5 + "<ref>n1</ref><box>None</box>",  # a loop
        "",
    ],
)
def test_an_answer_that_leaves_the_drafts_is_followed(said, mode):
    options = {"generation_mode": mode, "ask_again": False}
    plain = scripted(said).detect(DOT, LABELS[:3], **options, speculate=False)
    assert essence(scripted(said, options={"draft_rows": 256}).detect(DOT, LABELS[:3], **options)) == essence(plain)


def test_drafts_stop_at_the_end_of_the_cache():
    sizes = {"context_rows": [128], "cache_length": [140], "answer_tokens": 20}
    plain, ahead = (scripted(nothing_there, options={"draft_rows": rows}, **sizes) for rows in (0, 256))
    results = [each.detect(DOT, LABELS[:10], ask_again=False) for each in (plain, ahead)]
    assert essence(results[0]) == essence(results[1]) and results[1].stop_reason == "cache_full"


@pytest.mark.parametrize("rows", [12, 30, 64])
def test_draft_rows_is_a_requests_budget(rows):
    widths = []
    detector = scripted(nothing_there, lambda graph, _: widths.append(graph.rows), {"draft_rows": rows})
    detector.detect(DOT, LABELS[:10])
    assert rows - 12 < max(widths[2:]) <= rows
    with pytest.raises(SettingsError, match="draft_rows"):
        scripted("", options={"draft_rows": -1})


def test_a_crowd_soon_stops_paying_for_drafts_on_a_cpu():
    rows = []
    for budget in (12, None, 64):
        backend = ScriptedBackend(CROWD)
        backend.pass_cost = CPU_PASS_COST
        rows.append(NeuronDetector(backend, draft_rows=budget).detect(DOT, LABELS[:2]).stats.rows_padded)
    assert rows[1] < 1.05 * rows[0] < rows[2] / 1.5


def on_an_inf2(script, draft_rows, requests):
    """The estimated time of the default profile's passes, and the passes."""
    backend = scripted(script, **load_profile("default").model_dump()).engine.backend
    backend.plan, backend.pass_cost = GraphPlan(backend.plan.profile), INF2.pass_cost
    detector = NeuronDetector(backend, draft_rows=draft_rows)
    results = detector.detect_batch(requests)
    assert not any(result.unanswered for result in results)
    return inf2_seconds(backend.plan, detector.stats.passes), detector.stats


def test_absent_labels_take_little_more_than_half_the_chips_time():
    (plain, _), (ahead, stats) = (on_an_inf2(nothing_there, rows, [(SAMPLE, LABELS)]) for rows in (12, None))
    assert ahead < 0.65 * plain and stats.passes_of("context") <= 3


def test_a_full_queue_of_crowds_is_no_slower_on_the_chip():
    requests = [(Image.new("L", (56, 56), level), LABELS[:2]) for level in range(16)]
    (plain, _), (ahead, _) = (on_an_inf2(CROWD, rows, requests) for rows in (12, None))
    assert ahead <= plain


def test_the_prompts_of_one_image_are_prefilled_together(detector):
    queries = [[label] for label in SHAPES] + [SHAPES[:2], SHAPES[::-1], ["red circle"], ["green square"]]
    alone = [detector.clear_caches() or detector.detect(SAMPLE, labels) for labels in queries]
    detector.clear_caches()
    before = detector.stats
    together = detector.detect_batch([(SAMPLE, labels) for labels in queries])
    assert [each.token_ids for each in together] == [each.token_ids for each in alone]
    assert (detector.stats - before).passes_of("context") == 2
