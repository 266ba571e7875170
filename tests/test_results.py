import io
import warnings

import numpy as np
import pytest
from PIL import Image

from la_neuron import Detection, LaNeuronWarning, Result
from la_neuron.results import drawing
from tests.support.recorded import SAMPLE, SHAPES

RESULT = Result(
    (
        Detection("owl", (10, 20, 60, 80), 0.9, 0),
        Detection("elk", (30, 30), 0.8, 1),
        Detection("owl", (11, 20, 60, 81), 0.4, 0),
        Detection("elk", (10, 20, 60, 80), 0.6, 1),
        Detection("yak", (0, 0, 100, 100), 0.2, whole_image=True),
    ),
    (100, 100),
    classes=["owl", "elk"],
)


def test_length_indexing_and_repr():
    assert (len(RESULT), RESULT.labels, RESULT.point_labels) == (5, ["owl", "owl", "elk", "yak"], ["elk"])
    assert RESULT[RESULT.confidence > 0.5].labels == ["owl", "elk"] and RESULT[-1].is_point
    assert repr(RESULT) == "Result(2 × 'owl', 2 × 'elk', 1 × 'yak'; 100×100 image; 1 unmatched)"
    empty = RESULT.filter(min_confidence=1)
    assert (empty.xyxy.shape, empty.points.shape, len(empty[empty.confidence > 0])) == ((0, 4), (0, 2), 0)


def test_filtering():
    assert RESULT.filter(dedupe_iou=0.9).confidence.tolist() == [0.9, 0.6, 0.2]  # one box may carry two labels
    assert RESULT.filter(labels="elk").labels == ["elk"]
    assert "yak" not in RESULT.filter(drop_whole_image=True).labels


def test_json_both_ways(eager):
    result = eager.detect(SAMPLE, SHAPES, alternatives=2)
    for each in (RESULT, result):
        assert Result.from_json(each.to_json()) == each
    assert Result.from_json(result.to_json()).stats == result.stats


def test_supervision():
    pytest.importorskip("supervision")
    converted = RESULT.to_supervision()
    assert np.array_equal(converted.xyxy, RESULT.xyxy) and converted.class_id.tolist() == [0, 0, 1, 2]
    assert list(converted["class_name"]) == RESULT.labels
    assert len(RESULT.filter(1).to_supervision()) == 0


def test_a_notebook_shows_the_picture(eager):
    assert Image.open(io.BytesIO(eager.detect(Image.open(SAMPLE), SHAPES)._repr_png_())).size == (448, 448)
    assert RESULT._repr_png_() is None


def ink(label, side):
    """The share of a white image that a drawing covers."""
    result = Result((Detection(label, (20, 40, 60, 80), 0.5, 0), Detection(label, (80, 20), 0.5, 0)), (100, 100))
    return (np.asarray(result.draw(Image.new("RGB", (side, side), "white")).convert("L")) < 200).mean()


def test_a_drawing_is_as_legible_at_any_size():
    assert ink("owl", 4000) == pytest.approx(ink("owl", 600), rel=0.25)
    assert ink("owl", 10) > ink("owl", 600) > 0.005


def test_cjk_is_drawn_if_a_font_has_it_and_otherwise_warns(monkeypatch):
    if drawing._font_name("垃圾")[1]:
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            assert ink("垃圾", 600) != ink("桶猫", 600)
    monkeypatch.setattr(drawing, "_candidates", lambda letters: [None])
    with pytest.warns(LaNeuronWarning, match="fonts-noto-cjk"):
        assert ink("犬", 600) > 0
