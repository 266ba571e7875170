"""`parse_answer` keeps each whole box and invents none."""

import random
import re
import warnings

import numpy as np
import pytest

from la_neuron import InputError, LaNeuronWarning, parse_answer
from tests.support.recorded import SHARED, read_lines
from tests.support.scripted import box

PUBLISHED = SHARED / "reference" / "answers.jsonl"
THOUSANDTHS = (1000, 1000)
A, B, END = (10, 20, 300, 400), (500, 600, 700, 800), "<|im_end|>"


def found(answer):
    return [(each.label, each.coordinates) for each in parse_answer(answer, THOUSANDTHS)]


def whole_units(answer, count):
    """An independent reading: each well-formed box or point, with its corners in order."""
    units = [list(map(int, unit)) for unit in re.findall("<box>" + r"<(\d+)>" * count + "</box>", answer)]
    return [np.sort(np.reshape(unit, (-1, 2)), axis=0).ravel().tolist() for unit in units if max(unit) <= 1000]


@pytest.mark.skipif(
    not PUBLISHED.exists(), reason="needs the real model's published answers, which are not ours to copy"
)
def test_every_published_answer():
    rows = read_lines(PUBLISHED)
    assert len(rows) > 100
    for row in rows:
        answer, result = row["answer"], parse_answer(row["answer"], THOUSANDTHS)
        assert result.xyxy.tolist() == whole_units(answer, 4), answer
        assert result.points.tolist() == whole_units(answer, 2), answer
        groups = re.findall(r"<ref>([^<]*)</ref>((?:<box>(?:<\d+>){4}</box>)+)", answer)
        assert [label for label in result.labels if label] == [
            label.strip() for label, boxes in groups for _ in range(boxes.count("<box>"))
        ]
        assert result.cut_off != answer.endswith((END, "</box>")), answer
        if "whole-image box" in row["note"]:
            assert result.whole_image.any(), answer


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (f"<ref>owl</ref>{box(*A)}{box(*B)}<ref>猫</ref>{box(*A)}{END}", [("owl", A), ("owl", B), ("猫", A)]),
        (f"<ref>owl</ref><box>None</box><ref> elk</ref>{box(*B)}", [("elk", B)]),
        (f"<box>none</box>{END}", []),
        (f"<ref>owl</ref>{box(5, 6)}{box(*A)}", [("owl", A), ("owl", (5, 6))]),
        (f"<ref>owl</ref>{box(300, 400, 10, 20)}{box(7, 7, 7, 9)}", [("owl", A), ("owl", (7, 7, 7, 9))]),
        (f"<ref>owl</ref>{box(*A) * 3}<box><10><20>", [("owl", A)] * 3),
        (f"<ref>owl</ref>{box(1, 2, 3)}{box(1, 2, 3, 4, 5)}{box(1, 2, 3, 1001)}{box()}{box(*B)}", [("owl", B)]),
        (f"<ref>owl</ref><box><1><2>{box(*A)}<box><1>x<2></box><box><1><2><null><null></box>", [("owl", A)]),
        (f"<null>{box(*A)}<ref>owl</ref></ref>{box(*B)}<ref><null>{box(*A)}", [("", A), ("owl", B), ("", A)]),
        (f"<ref>owl{box(*A)}<ref>90000000", [("owl", A)]),
        (f"<ref>a <b> & <12> None</ref>\n<box> <10> <20> <300> <400> </box>{END}", [("a <b> & <12> None", A)]),
        (f"<ref>owl</ref>{box(*A)}{END}{box(*B)}", [("owl", A), ("", B)]),
        ("<10><20><300><400></box>", []),
        ("", []),
    ],
)
def test_answers_that_stray(answer, expected):
    assert found(answer) == expected


def test_boxes_are_in_pixels_and_whole_image_boxes_are_flagged():
    result = parse_answer(f"<ref>sky</ref>{box(0, 0, 998, 999)}{box(0, 0, 1000, 500)}{box(250, 500)}", (640, 480))
    assert result.xyxy[1].tolist() == [0, 0, 640, 240]
    assert result.points.tolist() == [[160, 240]]
    assert result.whole_image.tolist() == [True, False]
    assert np.isnan(result.confidence).all()


def test_a_cut_off_or_stripped_answer_warns():
    with pytest.warns(LaNeuronWarning, match="cut off"):
        assert parse_answer(f"<ref>owl</ref>{box(*A)}<ref>el", THOUSANDTHS).stop_reason == "max_new_tokens"
    with pytest.warns(LaNeuronWarning, match="special tokens"):
        assert not parse_answer("owl", THOUSANDTHS).cut_off
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert not parse_answer(f"<ref>owl</ref>{box(*A)}{END}<|endoftext|>\n", np.array([9, 9])).cut_off


@pytest.mark.parametrize("size", [None, 5, (5,), (0, 5), ("5", "5"), (5, 5, 3), (np.nan, 5), np.array(5), (10**400, 1)])
def test_a_bad_size_is_refused(size):
    with pytest.raises(InputError, match="width, height"):
        parse_answer("", size)


def test_any_jumble_of_tokens_gives_its_whole_units_and_no_more():
    rng, boxes = random.Random(0), 0
    pieces = ["<ref>", "</ref>", "<box>", "</box>", "<5>", "<1000>", "<1001>", "<null>", END, "None", "é<", "\udcff"]
    pieces += ["<box><1><2>", "<3><0></box>", "<" + "9" * 30 + ">"]
    for _ in range(3000):
        answer = "".join(rng.choices(pieces, k=rng.randrange(16)))
        result = parse_answer(answer, THOUSANDTHS)
        assert (result.xyxy.tolist(), result.points.tolist()) == (whole_units(answer, 4), whole_units(answer, 2))
        boxes += len(result.xyxy)
    assert boxes > 50
