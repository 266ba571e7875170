"""Where to click: close looks, answers that cannot be right, and `find_element`."""

from dataclasses import replace

import pytest
from PIL import Image, ImageDraw

from la_neuron import Detection, NeuronDetector, Result, SettingsError
from la_neuron.client import Client
from la_neuron.core.results.element import element_in
from scripts.measure_elements import outcome, screens
from scripts.scenes import COLOURS
from tests.support.recorded import SAMPLE, TINY
from tests.support.scripted import box, scripted

NONE = "<box>None</box>"
SMALL = Image.new("RGB", (384, 384), "grey")


def dark_screen():
    """Only a crop around its middle is white."""
    screen = Image.new("RGB", (1792, 1792), "black")
    screen.paste("white", (672, 672, 1120, 1120))
    return screen


def with_circles(*boxes):
    screen = Image.new("RGB", (1344, 784), "whitesmoke")
    for each in boxes:
        ImageDraw.Draw(screen).ellipse(each, COLOURS["circle"])
    return screen


def test_the_close_look_decides_and_is_mapped_back():
    detector = scripted(lambda _, light: "<ref>OK</ref>" + (box(250, 750) if light > 0.9 else box(500, 500)))
    assert detector.point(dark_screen(), "OK").points.tolist() == [[896, 896]]
    assert detector.point(dark_screen(), "OK", refine=True).points.tolist() == [[672 + 112, 672 + 336]]


@pytest.mark.parametrize("refusal", [NONE, box(0, 0, 1000, 1000)])
@pytest.mark.parametrize(("task", "rough"), [("point", box(500, 500)), ("ground_gui", box(490, 490, 510, 510))])
def test_what_the_close_look_refutes_is_dropped_and_unknown(task, rough, refusal):
    detector = scripted(lambda _, light: "<ref>OK</ref>" + (refusal if light > 0.9 else rough))
    result = detector.run(dark_screen(), "OK", task, refine=True)
    assert (len(result), result.unanswered, result.stats.passes_of("vision")) == (0, ["OK"], 2)
    assert result.notices[-1].startswith("a closer look found nothing at (8")


def test_one_refuted_point_leaves_the_other():
    def script(_, light):
        return "<ref>OK</ref>" + (
            box(500, 500) if light > 0.9 else box(100, 100) + box(500, 500) if light > 0.01 else NONE
        )

    result = scripted(script).point(dark_screen(), "OK", refine=True)
    assert (result.points.tolist(), result.unanswered) == ([[896, 896]], [])
    assert result.notices[-1] == "a closer look found nothing at (179, 179), so that was dropped"


def test_a_close_look_with_no_answer_refutes_nothing_and_confirms_nothing():
    detector = scripted(lambda _, light: "" if light > 0.9 else "<ref>OK</ref>" + box(500, 500))
    result = detector.point(dark_screen(), "OK", refine=True)
    assert (result.points.tolist(), result.unanswered) == ([[896, 896]], ["OK"])


@pytest.mark.parametrize("task", ["ground_gui", "find_element"])
def test_a_box_over_the_whole_screen_is_no_element(task):
    [result] = scripted("<ref>OK</ref>" + box(0, 0, 950, 1000)).stream(SMALL, "OK", task)
    assert (len(result), result.unanswered) == (0, [])
    assert result.notices[-1] == "a box over the whole screen means 'none', so it was dropped"


def test_boxes_beside_a_point_are_slips():
    slips = box(433, 729, 1000, 731) + box(433, 729, 1000, 729)
    detector = scripted("<ref>can</ref>" + box(420, 730) + slips)
    result = detector.point(SMALL, "can")
    assert (len(result), result.points.round().tolist(), result.unanswered) == (1, [[161, 280]], [])
    assert "boxes at (166, 280, 384, 281), (166, 280, 384, 280) were dropped" in result.notices[-1]
    assert len(detector.point(SMALL, "can", guards=False)) == 3
    only_boxes = scripted("<ref>can</ref>" + slips).point(SMALL, "can")
    assert len(only_boxes.xyxy) == 2 and "asked for points and gave boxes" in only_boxes.notices[-1]


SURE = Detection("the OK key", (380, 10, 384, 21), 1, 0, "OK key", certainty=0.95)
OTHER = replace(SURE, coordinates=(0, 0, 9, 9))


@pytest.mark.parametrize(
    ("found", "fields", "status"),
    [
        ([SURE], {}, "found"),
        ([], {}, "absent"),
        ([SURE, OTHER], {}, "ambiguous"),
        ([SURE, replace(OTHER, certainty=0.4)], {}, "unsure"),
        ([replace(SURE, certainty=0.8)], {}, "unsure"),
        ([replace(SURE, spelling="Cancel")], {}, "unsure"),
        ([replace(SURE, whole_image=True)], {}, "unsure"),
        ([SURE], {"stop_reason": "deadline"}, "unsure"),
        ([], {"unanswered": ["the OK key"]}, "unsure"),
    ],
)
def test_only_one_sure_match_of_a_whole_answer_has_a_point(found, fields, status):
    element = element_in(Result(tuple(found), SMALL.size, **fields))
    assert (element.status, bool(element)) == (status, status == "found")
    assert element.point == ((382, 16) if element else None)


def test_a_screen_that_was_not_scaled_takes_one_prompt(eager):
    element = eager.find_element(SAMPLE, "square")
    assert (element.status, element.result.stats.requests) == ("found", 1)
    assert eager.find_element(SAMPLE, "square", min_certainty=1).status == "unsure"
    assert eager.find_element(SAMPLE, "circle").status == "ambiguous"
    with pytest.raises(SettingsError, match="min_certainty should be a number from 0 to 1"):
        eager.find_element(SAMPLE, "square", min_certainty=90)


def test_small_targets_on_large_screens_are_hit(eager):
    cases = screens(4, side=60, copies=1, seed=1)
    outcomes = [outcome(eager.find_element(scene.image, phrase).point, targets) for scene, phrase, targets in cases]
    assert outcomes == ["rightly no click", "hit", "hit", "hit"]


def test_a_large_element_is_not_shattered_by_tiles(eager):
    _, (scene, phrase, targets) = screens(2, side=300, copies=1, seed=7)
    assert outcome(eager.find_element(scene.image, phrase).point, targets) == "hit"


def test_neighbours_that_look_like_one_from_afar_are_ambiguous(eager):
    screen = with_circles((600, 300, 670, 370), (690, 300, 760, 370))
    assert eager.find_element(screen, "circle").status == "ambiguous"
    assert eager.find_element(screen, "circle", region=(380, 150, 680, 450)).point == pytest.approx((635, 335), abs=15)


def test_a_client_finds_what_the_detector_finds(eager, server):
    screen = with_circles((1200, 40, 1260, 100))
    with Client(server.url) as client:
        element = client.find_element(screen, "circle")
    assert element.point == eager.find_element(screen, "circle").point == pytest.approx((1230, 70), abs=15)


def test_the_demo_model_sees_a_large_picture_at_the_size_that_it_knows(eager):
    with Image.open(SAMPLE) as sample:
        large = sample.resize((4000, 3000))
    result, expected = (eager.detect(each, "circle, square", temperature=0) for each in (large, SAMPLE))
    assert result.labels == expected.labels and not any("larger" in each for each in result.notices)
    assert result.xyxy / ([4000, 3000] * 2) == pytest.approx(expected.xyxy / 448, abs=0.05)
    with NeuronDetector.open(TINY, max_patches=2048) as forced:
        assert "knows only images of up to 1,024 patches" in forced.detect(large, "circle").notices[0]
