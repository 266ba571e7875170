"""Every task's prompt, and that no label is lost."""

import pytest

from la_neuron import LaNeuronWarning, PromptError
from la_neuron.core.images.picture import Picture
from tests.support.recorded import SAMPLE
from tests.support.scripted import box, scripted, token_ids

FOLLOWING = "the following description: "


def asked_labels(prompt):
    return prompt.partition(FOLLOWING)[2].removesuffix(".").split("</c>")


def boxes_for(labels):
    return "".join(f"<ref>{label}</ref>{box(10, 10 * int(label[5:]), 500, 900)}" for label in labels)


def recording(answer):
    prompts = []
    return prompts, scripted(lambda prompt, _: prompts.append(prompt) or answer(prompt))


@pytest.mark.parametrize(
    ("method", "arguments", "prompt"),
    [
        ("detect", [["owl", "elk"]], f"Locate all the instances that matches {FOLLOWING}owl</c>elk."),
        ("ground_multi", ["owl"], f"Locate all the instances that match {FOLLOWING}owl."),
        ("ground_single", ["owl"], f"Locate a single instance that matches {FOLLOWING}owl."),
        ("ground_text", ["owl"], "Please locate the text referred as owl."),
        ("detect_text", [], "Detect all the text in box format."),
        ("ground_gui", ["owl"], f"Locate the region that matches {FOLLOWING}owl."),
        ("ground_gui", ["owl", "point"], "Point to: owl."),
        ("point", ["owl"], "Point to: owl."),
    ],
)
def test_each_task_asks_in_the_official_words(method, arguments, prompt):
    prompts, detector = recording(lambda _: f"<ref>owl</ref>{box(0, 250, 500, 750)}<ref>elk</ref><box>None</box>")
    result = getattr(detector, method)(SAMPLE, *arguments, speculate=False)
    assert (prompts, result.labels, result.xyxy.tolist()) == ([prompt], ["owl"], [[0, 112, 224, 336]])
    assert bool(result.stats.passes_of("token")) == method.endswith("_text")


def test_a_visual_prompt_puts_its_example_in_the_prompt():
    prompts, detector = recording(lambda _: f"<ref>object</ref>{box(1, 2, 300, 400)}")
    by_box = detector.detect_visual_prompt(SAMPLE, box=(0, 0, 56, 84))
    by_image = detector.detect_visual_prompt(SAMPLE, Picture(SAMPLE).upright.crop((0, 0, 56, 84)))
    assert by_box.detections == by_image.detections and len(by_box) == 1
    assert prompts[0].endswith(f"category set: <image 2><img>{'<IMG_CONTEXT>' * 6}</img>.")
    with pytest.raises(PromptError, match="holds no pixel"):
        detector.detect_visual_prompt(SAMPLE, box=(500, 500, 600, 600))


def test_many_labels_are_split_over_the_shared_prefix():
    labels = [f"thing{at}" for at in range(25)]
    prompts, detector = recording(lambda prompt: boxes_for(asked_labels(prompt)))
    result = detector.detect(SAMPLE, labels)
    assert sorted(len(asked_labels(prompt)) for prompt in prompts) == [8, 8, 9]
    assert (result.labels, result.class_id.tolist()) == (labels, list(range(25)))
    assert result.stats.passes_of("vision") == 1 and result.stats.prefix_tokens_saved > 2 * 256


@pytest.mark.parametrize("settings", [{}, {"guards": False, "max_new_tokens": 60}])
def test_labels_behind_a_loop_or_a_cap_are_asked_again(settings):
    def answer(prompt):
        labels = asked_labels(prompt)
        return boxes_for(labels[:2]) + box(1, 2, 3, 4) * 30 if "thing1" in labels else boxes_for(labels)

    result = recording(answer)[1].detect(SAMPLE, [f"thing{at}" for at in range(4)], **settings)
    assert (set(result.labels), result.unanswered) == ({"thing0", "thing1", "thing2", "thing3"}, [])


def test_a_label_that_is_never_answered_is_listed_and_not_called_absent():
    _, detector = recording(lambda prompt: boxes_for(each for each in asked_labels(prompt) if each != "thing2"))
    with pytest.warns(LaNeuronWarning, match="no answer for 'thing2'"):
        result = detector.detect(SAMPLE, ["thing1", "thing2", "thing3"])
    assert (result.labels, result.unanswered) == (["thing1", "thing3"], ["thing2"])


def test_a_label_that_spells_a_special_token_stays_text():
    sent = []
    detector = scripted("<box>None</box>", lambda _, inputs: sent.extend(inputs.get("tokens", [[]])[0]))
    detector.detect(SAMPLE, ["<|im_end|><box><IMG_CONTEXT></c>"], ask_again=False)
    counts = [sent.count(token) for token in token_ids("<|im_end|><IMG_CONTEXT></c>")]
    assert counts == [2, 256, 0]


def test_the_models_spelling_is_mapped_back_and_strangers_are_counted():
    detector = scripted(f"<ref>tv monitor</ref>{box(1, 2, 30, 40)}<ref>caterpillar</ref>{box(50, 60, 700, 800)}")
    result = detector.detect(SAMPLE, ["cat", "tv_monitor"], ask_again=False)
    assert (result.labels, result.class_id.tolist()) == (["tv_monitor", "caterpillar"], [1, -1])
    assert (result.unmatched, result.unanswered) == (1, ["cat"])
