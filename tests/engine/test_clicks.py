"""Where to click: close looks, answers that cannot be right, and `find_element`."""

from dataclasses import replace

import httpx
import pytest
from PIL import Image, ImageDraw

from la_neuron import Detection, NeuronDetector, Result, SettingsError
from la_neuron.client import Client
from la_neuron.core.images.picture import Picture
from la_neuron.core.queries.tasks import parse_query, parse_settings
from la_neuron.core.results.element import element_in
from la_neuron.engine.calls.completions import Completion
from la_neuron.engine.calls.pipeline import run_task
from la_neuron.serving.requests import Body, cost_of, parse_request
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
    assert result.notices[-1] == "a box over all that was searched is no place to click, so it was dropped"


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
        *(([replace(SURE, spelling=each, guessed=True)], {}, "unsure") for each in ("Cancel", "OK", "the 0K key")),
        ([replace(SURE, spelling="key", guessed=True)], {}, "found"),
        ([replace(SURE, whole_image=True)], {}, "unsure"),
        ([SURE], {"stop_reason": "deadline"}, "unsure"),
        ([], {"unanswered": ["the OK key"]}, "unsure"),
    ],
)
def test_only_one_sure_match_of_a_whole_answer_has_a_point(found, fields, status):
    element = element_in(Result(tuple(found), SMALL.size, **fields))
    assert (element.status, bool(element), bool(element.reason)) == (status, status == "found", status == "unsure")
    assert element.point == ((382, 16) if element else None)


def found_among(afar, near, **settings):
    """On a 1080p screen, by a model that sees `afar` in the whole of it, and `near` in any part that holds them."""

    def seen(prompt):
        boxes = afar if prompt.size == screen.size else [each for each in near if holds(prompt.region, each)]
        found = [
            Detection("OK", each, 0.4 if each == FAINT else 1, 0, "OK", certainty=0.4 if each == FAINT else 1)
            for each in boxes
        ]
        return Completion(prompt, "end", [], found, shrunk_to=(448, 252) if max(prompt.size) > 448 else None)

    def holds(region, inner):
        return region[0] <= inner[0] and region[1] <= inner[1] and inner[2] <= region[2] and inner[3] <= region[3]

    screen = Picture(Image.new("RGB", (1920, 1080)))
    pipeline = run_task(screen, parse_query("find_element", "OK"), parse_settings("find_element", settings), 448)
    with pytest.raises(StopIteration) as end:
        prompts = next(pipeline)
        while True:
            prompts = pipeline.send(list(map(seen, prompts)))
    return element_in(end.value.value)


LEFT, RIGHT, FAINT = (610, 310, 670, 370), (1230, 630, 1290, 690), (100, 100, 160, 160)


@pytest.mark.parametrize(
    ("afar", "near", "status", "point"),
    [
        ([(600, 300, 1300, 700)], [LEFT, RIGHT], "ambiguous", None),
        ([(600, 300, 1300, 700)], [LEFT], "found", (640, 340)),
        ([LEFT], [], "unsure", None),
        ([], [LEFT, FAINT], "unsure", None),
        ([], [], "absent", None),
    ],
)
def test_the_close_looks_decide_between_what_was_seen_from_afar_and_in_tiles(afar, near, status, point):
    element = found_among(afar, near, min_confidence=0.5)
    assert (element.status, element.point) == (status, point)


def test_an_element_that_fills_its_region_is_not_called_absent():
    detector = scripted("<ref>OK</ref>" + box(0, 0, 1000, 1000))
    assert [detector.find_element(SMALL, "OK", region=each).status for each in (None, (9, 9, 99, 69))] == [
        "absent",
        "unsure",
    ]


def test_a_server_counts_the_tiles_that_it_will_search():
    request = parse_request(Body(SAMPLE.read_bytes()), "task=find_element&phrase=OK")
    assert [cost_of(request, size, slots=8).prompts for size in ((640, 480), (1920, 1080))] == [1, 7]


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


def test_plain_http_and_the_command_give_the_status_too(eager, server, cli):
    point = eager.find_element(SAMPLE, "square").point
    reply = httpx.post(f"{server.url}/invocations?task=find_element&phrase=square", content=SAMPLE.read_bytes())
    assert reply.json()["element"] == {"status": "found", "point": list(point), "reason": ""}
    printed = [
        cli("detect", server.url, SAMPLE, "--task", "find_element", "--phrase", each)[1]
        for each in ("square", "circle")
    ]
    assert f"sample.png: found at {point}\n" in printed[0] and "sample.png: ambiguous\n" in printed[1]


def test_the_demo_model_sees_a_large_picture_at_the_size_that_it_knows(eager):
    with Image.open(SAMPLE) as sample:
        large = sample.resize((4000, 3000))
    result, expected = (eager.detect(each, "circle, square", temperature=0) for each in (large, SAMPLE))
    assert result.labels == expected.labels and not any("larger" in each for each in result.notices)
    assert result.xyxy / ([4000, 3000] * 2) == pytest.approx(expected.xyxy / 448, abs=0.05)
    with NeuronDetector.open(TINY, max_patches=2048) as forced:
        assert "knows only images of up to 1,024 patches" in forced.detect(large, "circle").notices[0]
