"""The CUDA back end's own code, recorded once a bucket and replayed on the CPU, on fixed buffers that are poisoned."""

import random

import numpy as np
import pytest
import torch
from PIL import Image

from la_neuron import NeuronDetector, NumericalError
from la_neuron.cli.tools.verify import mean_box_iou
from la_neuron.core.images.picture import Picture
from la_neuron.engine.backends.base import Entry
from la_neuron.engine.backends.cuda.layout import bucket
from la_neuron.engine.backends.eager import PlainBackend
from la_neuron.engine.backends.placement import eager_profile
from la_neuron.engine.checkpoint.source import Checkpoint
from la_neuron.engine.decoding.sequence import Step
from scripts.scenes import make_scene
from tests.support.recorded import FIXTURES, GENERATIONS, SAMPLE, SHAPES, TINY, answer, request
from tests.support.scripted import token_ids

pytest.importorskip("triton")

from tests.engine.cuda.simulated import SimulatedCard, on_a_card

pytestmark = pytest.mark.usefixtures("kernels")
RECORDED = [case["token_ids"] for case in GENERATIONS]
IMAGES = sorted({FIXTURES / case["image"] for case in GENERATIONS})[:16]


@pytest.fixture(scope="module")
def card(kernels):
    with on_a_card() as detector:
        yield detector


def plain(slots, quantize=None):
    return NeuronDetector(PlainBackend(Checkpoint(TINY), "cpu", "float32", eager_profile("cpu", None, slots), quantize))


def test_the_recorded_answers_alone(card):
    assert [answer(card, case).token_ids for case in GENERATIONS] == RECORDED


def test_the_recorded_answers_32_at_a_time_and_with_no_second_capture(card):
    card.clear_caches()
    before = card.stats
    assert [each.token_ids for each in card.predict_batch([request(case) for case in GENERATIONS])] == RECORDED
    stats, backend = card.stats - before, card.engine.backend
    assert stats.passes_of("vision") < len({case["image"] for case in GENERATIONS}) and stats.passes_of("copy")
    assert stats.forward_passes < len(GENERATIONS) and backend._card.captures == len(backend._graphs)
    assert all(rows == bucket(rows) for _, rows in backend._graphs)  # which of them are met depends on timing


@pytest.mark.parametrize("slots", [1, 32])
def test_plain_pytorch_with_sdpa_gives_the_recorded_answers(slots, monkeypatch):
    monkeypatch.setattr("la_neuron.engine.backends.eager.MAX_SCORE_BYTES", 2**20)  # several blocks
    assert [each.token_ids for each in plain(slots).predict_batch([request(case) for case in GENERATIONS])] == RECORDED


def test_images_of_any_shape_share_a_pass_and_get_their_own_features(card, eager):
    sizes = [(28, 28), (1400, 28), (28, 980), (252, 140), (112, 308), *[(56, 28)] * 11]
    pixels = np.random.default_rng(0).integers(0, 256, (980, 1400, 3), np.uint8)
    pictures = [Picture(pixels[at : at + height, :width]) for at, (width, height) in enumerate(sizes)]
    images = [each.for_model(card.engine.source.config.patching, 1024) for each in pictures]
    output = card.engine.backend.run_vision(images)
    for picture, features in zip(pictures, output.features, strict=True):
        assert np.abs(card.engine.backend.read_features(features) - eager.encode(picture).features).max() < 1e-3


def test_chunks_full_rows_and_unverified_drafts_give_what_the_cpu_gives(eager):
    """Each of these reads something that an earlier pass made, after later passes have been replayed."""
    images = [make_scene(random.Random(seed), (280, 252), 4).image for seed in range(3)]
    choices = [
        {"temperature": 0, "top_p": None, "top_k": 1400, "alternatives": 20},  # more than the summary lists
        {"generation_mode": "slow", "accept_above": 0.3, "alternatives": 20},
        {"temperature": 0},
    ]
    requests = [(image, SHAPES, each | {"ask_again": False}) for image in images for each in choices]
    with on_a_card(context_rows=[48], slots=4) as chunked:
        ours, theirs = chunked.detect_batch(requests), eager.detect_batch(requests)
        assert chunked.stats.full_logit_fetches
    for first, second in zip(ours, theirs, strict=True):
        assert first.token_ids == second.token_ids and first.certainty == pytest.approx(second.certainty, abs=1e-3)
        assert [each.probability for each in first.tokens] == pytest.approx(
            [e.probability for e in second.tokens], abs=1e-3
        )


def test_a_passes_logits_outlive_the_next_replay_and_clearing_reaches_the_graphs_cache(card):
    backend = card.engine.backend
    card.clear_caches()
    first = backend.run_decoder([Entry(0, Step(0, [5, 6], (2,)))])
    row, summary = first.fetch_row(3), first.logits.copy()
    backend.run_decoder([Entry(0, Step(0, [7, 8], (2,)))])
    assert np.array_equal(first.fetch_row(3), row) and np.array_equal(first.logits, summary)
    backend.clear_cache()
    assert not any(each.entries.any() for each in backend.text.caches)


def test_a_nan_fails_one_request():
    detector = on_a_card(slots=4)
    requests = [(SAMPLE, SHAPES), (SAMPLE, ["circle", "a~b"]), (IMAGES[0], SHAPES), (IMAGES[1], SHAPES)]
    expected = [each.token_ids for each in detector.detect_batch(requests)]
    detector.engine.backend.text.embed_tokens.weight[token_ids("~")] = torch.nan
    detector.clear_caches()
    outcomes = detector.detect_batch(requests, return_errors=True)
    assert type(outcomes.pop(1)) is NumericalError
    assert [each.token_ids for each in outcomes] == expected[:1] + expected[2:]


def test_an_image_that_gives_nan_fails_alone_though_it_shared_its_pass():
    detector = on_a_card(slots=4)
    detector.engine.backend.vision.patch_projection.weight[0] = 0
    detector.engine.backend.vision.patch_projection.weight[0, [0, 14]] = 3e38  # it overflows unless two lines cancel
    striped = np.zeros((56, 56, 3), np.uint8)
    striped[::2] = 255
    images = [Image.new("RGB", (56, 56), "white"), Image.fromarray(striped)]
    failed, fine = detector.detect_batch(images, ["circle"], return_errors=True)
    assert type(failed) is NumericalError and "image features" in str(failed)
    assert not isinstance(fine, Exception)


@pytest.mark.parametrize("options", [{"dtype": "bfloat16"}, {"quantize": "int8"}], ids=str)
def test_narrow_forms_keep_the_boxes(eager, options):
    expected = eager.detect_batch(IMAGES, SHAPES, temperature=0)
    with on_a_card(**options, slots=8) as narrow:
        assert mean_box_iou(narrow.detect_batch(IMAGES, SHAPES, temperature=0), expected) >= 0.95
        assert (narrow.engine.backend.text.lm_head.weight.dtype == torch.int8) == ("quantize" in options)


def test_int8_runs_in_plain_pytorch_too(eager):
    found, expected = (each.detect_batch(IMAGES, SHAPES, temperature=0) for each in (plain(4, "int8"), eager))
    assert mean_box_iou(found, expected) >= 0.95


@pytest.mark.parametrize("work", [lambda x: x.sum().item(), lambda x: x[x > 0], lambda x: x + torch.tensor([1.0])])
def test_the_simulated_card_refuses_what_a_capture_would(work):
    with pytest.raises(AssertionError):
        SimulatedCard().capture(lambda: work(torch.ones(3)))
