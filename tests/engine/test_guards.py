"""Guards stop loops and keep real boxes."""

import pytest

from la_neuron import LaNeuronWarning, parse_answer
from la_neuron.engine.checkpoint.config import SpecialTokens
from la_neuron.engine.decoding.guards import LoopGuard
from tests.support.recorded import GENERATIONS, SAMPLE, SHARED, answer, read_lines
from tests.support.scripted import box, scripted, tiny, token_ids

PUBLISHED = SHARED / "reference" / "answers.jsonl"
A, B, C = box(10, 20, 300, 400), box(500, 600, 700, 800), box(50, 700, 90, 900)
OWL = "<ref>owl</ref>"


def boxes(places):
    return "".join(box(*place) for place in places)


LOOPS = {
    "one box": (OWL + A + B * 20, 2),
    "label and box": ((OWL + A) * 20, 1),
    "a cycle of three": (OWL + (A + B + C) * 10, 3),
    "a cycle of labels": ((OWL + A + "<ref>elk</ref>" + B) * 10, 2),
    "slivers along a row": (OWL + box(0, 300, 90, 500) + boxes((x, 300, x + 5, 500) for x in range(90, 400, 5)), 1),
    "slivers down a column": (OWL + A + boxes((10, y, 300, y + 12) for y in range(400, 700, 12)), 1),
    "None": (OWL + A + "<ref>elk</ref><box>None</box>" * 20, 1),
    "digits in a label": (OWL + A + "<ref>2021" + "0" * 200 + "</ref>" + B, 1),
    "words in a label": (OWL + A + "<ref>" + "and so on, " * 40 + "</ref>" + B, 1),
}
NOT_LOOPS = {
    "two labels on one box": OWL + A + "<ref>bird</ref>" + A + "<ref>animal</ref>" + A,
    "one stutter": OWL + A + A + B + C,
    "lines of text": "".join(f"<ref>line {y}</ref>" + box(100, y, 900, y + 12) for y in range(0, 400, 13)),
    "lines under one label": "<ref>text</ref>" + boxes((100, y, 900, y + 12) for y in range(0, 600, 13)),
    "books on a shelf": "<ref>book</ref>" + boxes((x, 300, x + 15, 500) for x in range(0, 900, 15)),
    "cells that say the same": "".join("<ref>0.00</ref>" + box(100, y, 160, y + 18) for y in range(0, 600, 20)),
    "a long number": "<ref>1" + "0" * 24 + "</ref>" + A,
}


@pytest.mark.parametrize("mode", ["hybrid", "slow"])
@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_is_stopped_and_what_came_before_it_kept(name, mode):
    text, real = LOOPS[name]
    detector = scripted(text)
    with pytest.warns(LaNeuronWarning, match="loop"):
        result = detector.predict(SAMPLE, "Look.", generation_mode=mode)
    assert (result.stop_reason, len(result)) == ("loop", real)
    assert detector.predict(SAMPLE, "Look.", generation_mode=mode, speculate=False).token_ids == result.token_ids
    assert detector.predict(SAMPLE, "Look.", guards=False).answer == text + "<|im_end|>"


@pytest.mark.parametrize("name", NOT_LOOPS)
def test_real_repetition_is_kept(name):
    assert scripted(NOT_LOOPS[name]).predict(SAMPLE, "Look.").answer == NOT_LOOPS[name] + "<|im_end|>"


@pytest.mark.skipif(not PUBLISHED.exists(), reason="needs the real model's published answers")
def test_the_real_models_answers():
    for row in read_lines(PUBLISHED):
        guard, tokens = LoopGuard(SpecialTokens(tiny()[0].config)), token_ids(row["answer"])
        start = guard.loop_start(tokens)
        assert (start is not None) == ("loop" in row["note"] or "forced to run" in row["note"]), row
        kept, whole = (
            parse_answer(tiny()[0].tokenizer.decode(each), (1000, 1000)) for each in (tokens[:start], tokens)
        )
        assert {each.coordinates for each in kept} == {each.coordinates for each in whole}, row


def test_an_end_in_row_0_stops_the_boxes_that_the_official_rule_invents():
    detector = scripted(OWL + A + B)
    backend, markup = detector.engine.backend, SpecialTokens(tiny()[0].config)
    unit = backend._unit
    backend._unit = lambda tokens: [markup.end, *tokens[1:]] if tokens == token_ids(B) else unit(tokens)
    guarded = detector.predict(SAMPLE, "Look.")
    assert (len(guarded), guarded.stop_reason) == (1, "end")
    assert len(detector.predict(SAMPLE, "Look.", guards=False)) == 2


def test_guards_only_ever_shorten_a_recorded_answer(eager):
    for case in GENERATIONS[::3]:
        tokens = answer(eager, case, guards=True).token_ids[:-1]
        assert tokens == case["token_ids"][: len(tokens)]
