"""`<image-1>` in a prompt, against the text that the official processor makes of it."""

import pytest
from PIL import Image

from la_neuron import NeuronDetector, PromptError
from la_neuron.compat import LocateAnythingWorker
from la_neuron.engine.loop.engine import Engine
from tests.support.recorded import SAMPLE, TINY
from tests.support.scripted import scripted, token_ids

BLANK = Image.new("RGB", (56, 56), "white")
FIRST, SECOND = (f"<image {number}><img>{'<IMG_CONTEXT>' * 4}</img>" for number in (1, 2))


def official_ids(text):
    system = "<|im_start|>system\nYou are a helpful assistant.\n<|im_end|>\n"
    return token_ids(f"{system}<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n")


@pytest.fixture
def prompts(monkeypatch):
    seen, new = [], Engine.new_sequence
    monkeypatch.setattr(Engine, "new_sequence", lambda *given: seen.append(given[1].token_ids) or new(*given))
    return seen


@pytest.fixture(scope="module")
def worker():
    with scripted("<ref>a</ref><box>None</box>") as detector:
        yield LocateAnythingWorker(detector)


@pytest.mark.parametrize("prompt", ["<image-1>Find a</c>b.", "<image-1>\nFind it.", "Detect all objects in <image-1>."])
def test_the_image_stands_at_the_marker(worker, prompts, prompt):
    worker.detector.predict(BLANK, prompt)
    worker.predict(BLANK, prompt)
    assert prompts == [official_ids(prompt.replace("<image-1>", FIRST))] * 2


def test_beside_a_visual_prompt(worker, prompts):
    worker.predict(BLANK, "In <image-1>, find <visual_prompt>.", visual_prompt=BLANK)
    assert prompts == [official_ids(f"In {FIRST}, find {SECOND}.")]
    for prompt in ("Find <visual_prompt> in <image-1>.", "<image-1> <visual_prompt> <image-1>"):
        with pytest.raises(PromptError, match="may only come before"):
            worker.predict(BLANK, prompt, visual_prompt=BLANK)


def test_in_a_label_or_a_phrase_it_is_text(worker, prompts):
    text = "a <image-1> <image-2>"
    for each in (worker, worker.detector):
        each.point(BLANK, text)
        each.detect(BLANK, [text], **({} if each is worker else {"ask_again": False}))
    worker.detect_batch([(BLANK, [text])])
    point = official_ids(f"{FIRST}Point to: {text}.")
    detect = official_ids(f"{FIRST}Locate all the instances that matches the following description: {text}.")
    assert prompts == [point, detect, point, detect, detect]


@pytest.mark.parametrize("prompt", ["<image-2> a", "<image-1> a <image-1>", "a <video-1>", "<image-0>"])
def test_a_marker_with_no_image_is_refused(worker, prompt):
    for each in (worker, worker.detector):
        with pytest.raises(PromptError, match="no image to put at"):
            each.predict(BLANK, prompt)


def test_prompts_that_place_one_image_differently_share_only_what_is_equal():
    asked = [f"{start}Point to: {shape}." for start in ("", "A <image-1>", "B <image-1>") for shape in ("circle", "a")]
    settings = {"max_new_tokens": 6, "alternatives": 0, "temperature": 0}
    with NeuronDetector.from_checkpoint(TINY) as detector:
        together = detector.predict_batch([(SAMPLE, prompt) for prompt in asked], **settings)
        assert all(each.stats.prefix_tokens_saved > 256 for each in together[1::2])
        for prompt, result in zip(asked, together, strict=True):
            detector.clear_caches()
            alone = [each.probability for each in detector.predict(SAMPLE, prompt, **settings).tokens]
            assert [each.probability for each in result.tokens] == pytest.approx(alone, abs=1e-3)
