"""From logits to tokens: the official window rules, the summary, and sampling."""

from functools import partial

import numpy as np
import pytest
from scipy.stats import chisquare

from la_neuron.core.settings import DecodeSettings
from la_neuron.engine.checkpoint.config import RELEASE, WINDOW, read_config
from la_neuron.engine.decoding.logits import Logits, Vocabulary
from la_neuron.engine.decoding.sequence import CAUSAL, Sequence
from la_neuron.engine.decoding.window import decide
from la_neuron.engine.graphs import CANDIDATE_GROUPS
from tests.support.logits import distributions, official_probabilities, summarised
from tests.support.recorded import FIXTURES, TINY, read_lines

NARROW, WIDE = Vocabulary(read_config(TINY)), Vocabulary(RELEASE)
SETTINGS = [
    DecodeSettings(),
    DecodeSettings(temperature=0),
    DecodeSettings(temperature=0, top_p=None, repetition_penalty=1),
    DecodeSettings(temperature=1.5, top_p=None, generation_mode="fast"),
    DecodeSettings(top_k=3, top_p=None, repetition_penalty=3),
    DecodeSettings(top_k=500, top_p=0.99, repetition_penalty=0.5),
]


def decision(logits, seen, settings, uniforms):
    hybrid = settings.generation_mode == "hybrid"
    return decide(distributions(logits, settings, seen), uniforms.__getitem__, logits.vocabulary.markup, hybrid)


def test_every_recorded_window():
    for number, case in enumerate(read_lines(FIXTURES / "windows.jsonl")):
        logits = np.full((WINDOW, NARROW.size), -20, np.float32)
        for row, pairs in zip(logits, case["logits"], strict=True):
            row[[token for token, _ in pairs]] = [value for _, value in pairs]
        settings = DecodeSettings(**case["settings"])
        found = decision(summarised(logits, NARROW, settings), case["seen"], settings, [0.5] * WINDOW)
        assert (found.kind, found.tokens) == (case["kind"], case["tokens"]), number


def synthetic_window(kind, rng):
    """Six rows as wide as the release's vocabulary, and the tokens seen."""
    markup = WIDE.markup
    logits = rng.normal(0, 0.01 if kind == "flat" else 1, (WINDOW, WIDE.size)).astype(np.float32)
    seen = rng.integers(0, 150_000, 40).tolist()
    for row in logits:
        # Colliding tokens share a group, so the summary can hold only two of them.
        step = CANDIDATE_GROUPS if kind in ("colliding", "penalised") else 997
        text = rng.integers(1000) + step * np.arange(8)
        if kind != "flat":
            row[text] = 16 if kind == "tied" else 16 + rng.normal(0, 0.5, 8)
            row[rng.choice(markup.coordinates, 3)] = 16 if kind == "tied" else 15 + rng.normal(0, 1, 3)
        if kind == "penalised":
            seen += text[np.argsort(-row[text])[:3]].tolist()
    if kind != "flat":
        logits[0, rng.choice([markup.ref, markup.box, 0])] = 22
        logits[5, rng.choice([markup.box_end, 0])] = 19
    return logits, seen


@pytest.mark.parametrize("kind", ["flat", "tied", "colliding", "penalised", "plain"])
def test_the_summary_decides_as_the_full_logits_do(kind):
    rng = np.random.default_rng(0)
    for settings in SETTINGS * (1 if kind == "flat" else 3):
        logits, seen = synthetic_window(kind, rng)
        uniforms = rng.random(WINDOW).tolist()
        short, full = summarised(logits, WIDE, settings), Logits(WIDE, logits, None)
        assert decision(short, seen, settings, uniforms) == decision(full, seen, settings, uniforms)
        ours, theirs = (distributions(each, settings, seen) for each in (short, full))
        for row, uniform in enumerate(uniforms):
            assert ours(row).pick(partial(float, uniform)) == theirs(row).pick(partial(float, uniform))


@pytest.mark.parametrize("settings", [each for each in SETTINGS if each.top_p or each.top_k])
def test_a_row_after_drafts_is_penalised_for_them_too(settings):
    logits, seen = synthetic_window("plain", np.random.default_rng(3))
    drafted = logits.argmax(axis=1).tolist()
    rows = distributions(summarised(logits, WIDE, settings), settings, seen, drafted)
    for row in range(WINDOW):
        expected = official_probabilities(logits[row], seen + drafted, settings)
        assert rows(row).tokens == np.argsort(-expected, kind="stable")[: np.count_nonzero(expected)].tolist()


def test_a_confident_row_needs_no_full_logits():
    logits, seen = synthetic_window("plain", np.random.default_rng(1))
    logits[:, 77] = 30
    for settings in SETTINGS[:5]:
        rows = summarised(logits, WIDE, settings)
        assert decision(rows, seen, settings, [0.5] * WINDOW).tokens == [77] * WINDOW
        assert not rows.fetched


@pytest.mark.parametrize(
    "settings",
    [DecodeSettings(), DecodeSettings(temperature=1, top_p=None), DecodeSettings(temperature=2, top_k=6, top_p=None)],
)
def test_draws_follow_the_models_distribution(settings):
    logits = np.random.default_rng(2).normal(0, 1, (1, NARROW.size)).astype(np.float32)
    likely = [5, 5 + CANDIDATE_GROUPS, 5 + 2 * CANDIDATE_GROUPS, 9, 500, 501, 900, NARROW.markup.none]
    logits[0, likely] = [9.0, 8.8, 8.6, 8.0, 9.2, 7.5, 8.3, 7.9]
    seen, draws = [5, 500], []
    row = distributions(summarised(logits, NARROW, settings), settings, seen)(0)
    for seed in range(3000):
        sequence = Sequence(seen, b"one image", settings.model_copy(update={"seed": seed}), NARROW, 512)
        draws.append(row.pick(partial(sequence.uniform, len(seen), CAUSAL)))
    expected = official_probabilities(logits[0], seen, settings) * len(draws)
    counts = np.bincount(draws, minlength=NARROW.size)
    assert not counts[expected == 0].any()
    bins = [[token] for token in likely] + [np.setdiff1d(np.arange(NARROW.size), likely)]
    bins = [tokens for tokens in bins if expected[tokens].sum()]
    assert chisquare([counts[each].sum() for each in bins], [expected[each].sum() for each in bins]).pvalue > 0.001


def test_flat_logits_score_low_at_any_setting():
    flat = np.zeros((1, NARROW.size), np.float32)
    for settings in (DecodeSettings(top_k=1), DecodeSettings(temperature=0.01, top_p=0.01)):
        row = summarised(flat, NARROW, settings)
        assert row.scored(0, NARROW.markup.box).support == pytest.approx(1 / NARROW.size, rel=1e-4)
        assert row.scored(0, NARROW.markup.coordinates[500]).support == pytest.approx(41 / NARROW.size, rel=1e-4)
