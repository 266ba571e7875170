"""NVIDIA's trainer saves the id of `none`, whether the model learnt that or `None`."""

import numpy as np
import pytest

from la_neuron import LaNeuronWarning, NeuronDetector
from la_neuron.core.settings import DecodeSettings
from la_neuron.engine.checkpoint import config
from la_neuron.engine.checkpoint.config import NONE_TOKENS, RELEASE, WINDOW, read_config
from la_neuron.engine.decoding.drafts import LabelDrafter
from la_neuron.engine.decoding.logits import Vocabulary
from la_neuron.engine.decoding.sequence import Sequence
from la_neuron.engine.graphs import CANDIDATE_GROUPS
from tests.support.checkpoints import altered_checkpoint
from tests.support.logits import advance, summarised
from tests.support.recorded import SAMPLE, TINY

MARKUP = Vocabulary(RELEASE).markup
COORDINATE = MARKUP.coordinates[500]


@pytest.fixture
def tuned(tmp_path, monkeypatch):
    """The demo model has no token `none`, so another stands for it."""
    monkeypatch.setattr(config, "NONE_TOKENS", (read_config(TINY).none_token_id, 7))
    return altered_checkpoint(tmp_path / "tuned", config=lambda data: data.update(none_token_id=7))


def test_a_fine_tune_answers_past_an_absent_class(tuned, eager):
    labels = ["triangle", "circle"]
    with NeuronDetector.from_checkpoint(tuned) as detector:
        for mode in ("slow", "fast", "hybrid"):
            expected, found = (each.detect(SAMPLE, labels, generation_mode=mode) for each in (eager, detector))
            assert found.answer == expected.answer and "<box>None</box><ref>circle" in found.answer
            assert len(found) == 2 and found.stats.fallbacks == expected.stats.fallbacks
        with pytest.warns(LaNeuronWarning):
            official = detector.detect(SAMPLE, labels, guards=False, ask_again=False)
    assert official.answer == "<ref>triangle</ref><box>None"


def test_lookahead_drafts_the_spelling_that_the_model_uses():
    markup, (_, other) = Vocabulary(RELEASE).guarded_markup, NONE_TOKENS
    drafter, absent = LabelDrafter([[8], [9]], markup), [markup.box, other, markup.box_end]
    for token in (markup.ref, 8, markup.ref_end, *absent):
        drafter.add(token)
    assert [unit for unit, _ in drafter.chain([])] == [[markup.ref, 9, markup.ref_end], absent]


def answer_to(passes, saved, **options):
    """Each pass is its rows' probabilities, at the real model's token ids."""
    vocabulary = Vocabulary(RELEASE.model_copy(update={"none_token_id": saved}))
    settings = DecodeSettings(temperature=0, repetition_penalty=1, speculate=False, **options)
    sequence = Sequence([1, 2], b"", settings, vocabulary, 100)
    for rows in passes:
        logits = np.full((len(rows), vocabulary.size), -30, np.float32)
        for row, probabilities in zip(logits, rows, strict=True):
            row[list(probabilities)] = np.log(list(probabilities.values()))
        advance(sequence, summarised(logits, vocabulary, settings))
    return sequence.tokens[2:], sequence.stop_reason


@pytest.mark.parametrize("top_p", [0.9, None])
@pytest.mark.parametrize("saved", NONE_TOKENS)
@pytest.mark.parametrize("learnt", NONE_TOKENS)
def test_each_rule_reads_either_spelling_only_with_guards(learnt, saved, top_p):
    opening, closing, unused = {MARKUP.box: 1}, {MARKUP.box_end: 1}, [{MARKUP.null: 1}] * (WINDOW - 3)
    hidden = {learnt + CANDIDATE_GROUPS: 0.36, learnt + 2 * CANDIDATE_GROUPS: 0.34, learnt: 0.3}  # from the summary
    by_rule = [[opening, {COORDINATE: 0.7, learnt: 0.3}, closing, *unused]]
    by_full_row = [[opening, hidden, closing, *unused]]
    by_picks = [[opening, {learnt: 1}, {9: 1}, *unused]]
    by_fall_back = [[opening, {9: 1}, {9: 1}, *unused], [{learnt: 1}]]
    absent = [MARKUP.box, learnt, MARKUP.box_end]
    for passes, tokens in ((by_rule, absent), (by_full_row, absent), (by_picks, absent), (by_fall_back, absent[:2])):
        assert answer_to(passes, saved, top_p=top_p) == (tokens, None)
        assert (answer_to(passes, saved, top_p=top_p, guards=False) == (tokens, None)) == (learnt == saved)
