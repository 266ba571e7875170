"""Which class each of the model's boxes belongs to."""

import re

import pytest
from PIL import Image

from la_neuron import LaNeuronWarning, Result
from la_neuron.core.results.matching import matching_phrases
from la_neuron.datasets.saved.doubt import faults_of
from tests.support.recorded import SAMPLE, SHARED, read_lines
from tests.support.scripted import box, scripted

PUBLISHED = SHARED / "reference" / "answers.jsonl"
A, NEAR_A, B = box(100, 100, 400, 400), box(110, 100, 400, 410), box(500, 500, 900, 900)


@pytest.mark.parametrize(
    ("spelling", "asked", "expected"),
    [
        ("tv monitor", ["cat", "tv_monitor"], [1]),
        (" Traffic-Light.", ["traffic light", "traffic sign"], [0]),
        ("垃圾桶。", ["电脑", "垃圾桶"], [1]),
        ("Cat", ["cat", "Cat"], [1]),
        ("C++", ["C", "C++", "C#"], [1]),
        ("cats", ["cat", "dog"], [0]),
        ("box", ["boxes", "dog"], [0]),
        ("horse", ["houses", "horses"], [1]),
        ("shoes", ["shoe"], [0]),
        ("berry", ["berries", "tomatoes"], [0]),
        ("tomato", ["berries", "tomatoes"], [1]),
        ("bus", ["buses"], [0]),
        ("+ button", ["- button"], []),
        ("fraccturture", ["fracture"], [0]),
        ("bicycel", ["bicycle", "person"], [0]),
        ("the helmet", ["helmet", "vest"], [0]),
        ("circle", ["red circle", "green square"], [0]),
        ("circle", ["red circle", "circle"], [1]),
        ("circle", ["red circle", "blue circle"], [0, 1]),
        ("man", ["a man with a dog", "cat"], [0]),
        ("圆", ["红色的圆", "方块"], [0]),
        ("The red ball.", ["The red ball. It is not flat.", "cat"], [0]),
        ("It is not flat", ["The red ball. It is not flat.", "cat"], [0]),
        ("", ["cat"], [0]),
        ("", ["cat", "dog"], [0, 1]),
        ("dog", ["a man with a dog", "cat"], []),
        ("dog", ["the man who walks a dog", "cat"], []),
        ("triangle", ["the button left of the triangle"], []),
        ("can", ["cane", "cat"], []),
        ("cat", ["caterpillar"], []),
        ("caterpillar", ["cat"], []),
        ("cat", ["caterpillar", "dog"], []),
        ("car", ["carpet"], []),
        ("car", ["cat", "dog"], []),
        ("car", ["cat"], []),
        ("cart", ["cat"], []),
        ("horse", ["house"], []),
        ("horse", ["house", "tree"], []),
        ("monkey", ["donkey"], []),
        ("big red car", ["big red cat"], []),
        ("红色的车", ["红色的猫"], []),
        ("gate 13", ["gate 12"], []),
        ("red car", ["blue car"], []),
        ("woman", ["man"], []),
        ("female", ["male", "dog"], []),
        ("unripe apple", ["ripe apple", "leaf"], []),
        ("no helmet", ["helmet"], []),
        ("helmet", ["no helmet"], []),
        ("Hardhat", ["NO-Hardhat", "vest"], []),
        ("安全帽", ["未戴安全帽"], []),
        ("person with helmet", ["person without helmet"], []),
        ("assistant", ["rectangle"], []),
    ],
)
def test_the_models_spelling_maps_back_only_when_it_is_clear(spelling, asked, expected):
    assert matching_phrases(spelling, asked) == expected


@pytest.mark.skipif(not PUBLISHED.exists(), reason="needs the real model's published answers, which are not ours")
def test_every_published_label_maps_to_its_own_phrase():
    checked = 0
    for row in filter(lambda row: row["prompt"], read_lines(PUBLISHED)):
        asked = re.sub(r"^.*(description:|Point to:|referred as) ", "", row["prompt"]).split("</c>")
        spellings = re.findall("<ref>(.*?)</ref>", row["answer"])
        expected = [[]] if spellings == ["balf"] else [[at] for at in range(len(asked))]  # too short to be a garbling
        assert [matching_phrases(each, asked) for each in spellings] == expected, row
        checked += len(spellings)
    assert checked > 70


@pytest.mark.parametrize("task", ["ground_multi", "point"])
def test_every_box_of_a_phrase_is_that_phrases(eager, task):
    result = eager.run(SAMPLE, "the yellow diamond", task, temperature=0)
    assert [(each.label, each.class_id) for each in result] == [("the yellow diamond", 0)]
    assert not result.unanswered and bool(result.notices) == result[0].guessed == (result[0].spelling == "diamond")
    [found] = scripted(f"<ref>by</ref>{box(5, 5) if task == 'point' else A}").run(SAMPLE, "owl", task)
    assert (found.class_id, found.guessed) == (0, True)


@pytest.mark.parametrize(
    ("spelling", "phrase", "is_guess"),
    [
        ("circle", "circle saw", True),
        ("circle", "red circle", True),
        ("semicirlce", "semicircle", True),
        ("The Circles.", "circle", False),
        ("", "circle", False),
    ],
)
def test_a_guessed_class_has_a_notice_and_is_doubtful_once_saved(spelling, phrase, is_guess):
    *streamed, result = scripted(f"<ref>{spelling}</ref>{A}").stream(SAMPLE, [phrase])
    saved = Result.from_json(result.to_json())
    assert [(each.label, each.guessed) for each in (*streamed, *saved)] == [(phrase, is_guess)] * 2
    assert (
        result.notices
        == [f"the model may have found something else, as it wrote {spelling!r} for {phrase!r}"] * is_guess
    )
    assert faults_of(saved) == ["guessed class"] * is_guess


def test_shortened_labels_get_their_classes(eager):
    result = eager.detect(SAMPLE, "red circle, green square", temperature=0)
    assert (result.labels, result.class_id.tolist()) == (["red circle"] * 2 + ["green square"], [0, 0, 1])
    assert result[0].spelling == "circle" and not result.unanswered
    both = scripted(f"<ref>circle</ref>{A}<ref>square</ref>{B}").detect(SAMPLE, "red circle, green square")
    assert both.class_id.tolist() == [0, 1]


def test_a_phrase_of_two_sentences_is_one_class():
    detector = scripted(f"<ref>An owl.</ref>{A}<ref>It sleeps.</ref><box>None</box><ref>elk</ref>{B}")
    result = detector.detect(SAMPLE, {"owl": "An owl. It sleeps.", "elk": None})
    assert (result.labels, result.class_id.tolist(), result.unanswered) == (["owl", "elk"], [0, 1], [])


@pytest.mark.parametrize("labels_per_prompt", [1, 10])
def test_an_object_that_two_phrases_find_counts_once(labels_per_prompt):
    answers = {"elk": A + B, "wapiti": NEAR_A + B, "owl": A}

    def answer(prompt, _):
        return "".join(f"<ref>{phrase}</ref>{boxes}" for phrase, boxes in answers.items() if phrase in prompt)

    result = scripted(answer).detect(SAMPLE, [["elk", "wapiti"], ["owl"]], labels_per_prompt=labels_per_prompt)
    assert (result.classes, result.labels, result.class_id.tolist()) == (
        ["elk", "owl"],
        ["elk"] * 2 + ["owl"],
        [0, 0, 1],
    )


def test_two_phrases_that_the_model_spells_alike_find_an_object_once():
    detector = scripted(f"<ref>vest</ref>{A}{B}<ref>vest</ref>{NEAR_A}")
    assert len(detector.detect(SAMPLE, {"steward": ["orange vest", "yellow vest"]})) == 2


def test_points_that_two_phrases_put_close_together_are_one():
    detector = scripted(f"<ref>elk</ref>{box(100, 100)}{box(200, 100)}<ref>wapiti</ref>{box(105, 95)}{box(800, 800)}")
    assert len(detector.detect(SAMPLE, [["elk", "wapiti"]]).points) == 3


def test_a_stutter_counts_once_and_two_close_objects_twice():
    *streamed, result = scripted(f"<ref>owl</ref>{A}{A}{NEAR_A}{B}{A}").stream(SAMPLE, "owl")
    assert len(streamed) == len(result) == 3


def test_a_word_of_two_phrases_of_one_class_is_that_class():
    result = scripted(f"<ref>vest</ref>{A}").detect(SAMPLE, {"steward": ["orange vest", "yellow vest"]})
    assert (result.labels, result.unanswered) == (["steward"], [])


def test_the_notice_names_the_tile_that_left_a_label_out():
    image = Image.new("RGB", (112, 56))
    image.paste("white", (56, 0, 112, 56))
    detector = scripted(lambda _, brightness: "" if brightness > 0.9 else f"<ref>owl</ref>{A}")
    with pytest.warns(LaNeuronWarning, match=r"no answer for 'owl' in the tile \(56, 0, 112, 56\)$"):
        assert detector.detect(image, "owl", tile=56, tile_overlap=0).unanswered == ["owl"]


def test_supervision_is_told_of_the_points_that_it_cannot_hold(eager):
    pytest.importorskip("supervision")
    with pytest.warns(LaNeuronWarning, match="points .* are left out"):
        eager.point(SAMPLE, "circle").to_supervision()
