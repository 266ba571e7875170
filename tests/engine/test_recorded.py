"""Token for token with the official code."""

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file

from la_neuron import NeuronDetector, compile_model
from la_neuron.core.images.picture import Picture
from la_neuron.core.images.sizing import official_sizes
from la_neuron.core.queries.wording import raw_wording
from la_neuron.engine.checkpoint.config import read_config
from la_neuron.engine.checkpoint.tokenizer import read_tokenizer
from la_neuron.engine.profiles import Profile
from la_neuron.engine.prompts import PromptBuilder
from tests.support.recorded import FIXTURES, GENERATIONS, SHARED, TINY, answer, read_lines, request
from tests.support.speed import optimised_graphs


def test_every_generation_takes_the_official_steps(detector):
    for case in GENERATIONS:
        result = answer(detector, case, speculate=False)
        assert (result.token_ids, result.answer) == (case["token_ids"], case["answer"]), case["case"]
        assert result.stats.forward_passes == len(case["steps"]), case["case"]
        assert not any("scaled" in notice for notice in result.notices)


def test_speculation_keeps_the_tokens_and_saves_passes(detector):
    ours, official = {}, {}
    for case in sorted(GENERATIONS, key=lambda case: case["settings"]["generation_mode"]):
        result, mode = answer(detector, case), case["settings"]["generation_mode"]
        assert result.token_ids == case["token_ids"], case["case"]
        ours[mode] = ours.get(mode, 0) + result.stats.forward_passes
        official[mode] = official.get(mode, 0) + len(case["steps"])
    assert ours["slow"] <= 0.35 * official["slow"]
    assert ours["hybrid"] <= 0.87 * official["hybrid"]


def test_every_generation_as_one_batch(detector):
    results = detector.predict_batch([request(case) for case in GENERATIONS])
    assert [result.token_ids for result in results] == [case["token_ids"] for case in GENERATIONS]


@pytest.mark.parametrize("target", [None, pytest.param("cpu", marks=pytest.mark.slow)])
def test_every_generation_32_at_a_time(target, tmp_path):
    model = TINY
    if target:
        pytest.importorskip("la_neuron.engine.backends.xla.calls", exc_type=ImportError)
        profile = Profile(patches=1024, context_rows=128, cache_length=512, slots=32, answer_tokens=128)
        model = compile_model(TINY, tmp_path / "model", target, profile, progress=False)
    with optimised_graphs(), NeuronDetector.open(model, slots=32) as detector:
        results = detector.predict_batch([request(case) for case in GENERATIONS])
    assert [result.token_ids for result in results] == [case["token_ids"] for case in GENERATIONS]
    assert max(int(name.split("_")[1][1:]) for name in detector.stats.passes if name.startswith("window")) > 16


@pytest.mark.parametrize("name", ["11-hybrid", "21-hybrid", "22-hybrid"])
def test_features_and_logits(detector, name, monkeypatch):
    case = next(case for case in GENERATIONS if case["case"] == name)
    recorded = load_file(FIXTURES / "tensors.safetensors")
    backend, passes = detector.engine.backend, []
    decode = backend.decode

    def recording(graph, inputs):
        output = decode(graph, inputs)
        passes.append(output.fetch_logits(0))
        return output

    monkeypatch.setattr(backend, "decode", recording)
    answer(detector, case, speculate=False)
    rows = [logits[-6 if kind == "window" else -1 :] for logits, (kind, _) in zip(passes, case["steps"], strict=True)]
    assert np.abs(np.concatenate(rows) - recorded[f"{name}.logits"]).max() < 1e-3
    features = detector.encode(FIXTURES / case["image"]).features
    assert np.abs(features - recorded[f"{name}.image_features"]).max() < 1e-3


def test_resizing():
    for row in read_lines(FIXTURES / "resize.jsonl"):
        sizes = official_sizes(tuple(row["size"]), row["patch_limit"], 14)
        assert (sizes and list(sizes[1])) == row["resized"], row


@pytest.mark.skipif(not (SHARED / "release").exists(), reason="needs the release's tokenizer")
def test_prompts_with_the_release_tokenizer():
    config = read_config(SHARED / "release")
    builder = PromptBuilder(config, read_tokenizer(SHARED / "release"), 25_600, 16_384)
    for row in read_lines(FIXTURES / "prompts.jsonl"):
        prompt = builder.build(Picture(Image.new("RGB", row["image_size"])), raw_wording(row["prompt"]))
        image = [config.image_token_index] * row["image_tokens"]
        assert prompt.token_ids == row["ids_before_image"] + image + row["ids_after_image"], row["prompt"]
