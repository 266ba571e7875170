import io
import warnings

import numpy as np
import pytest
from PIL import Image, ImageDraw

from la_neuron import Detection, LaNeuronWarning, Result, SettingsError
from la_neuron.core.results import fonts
from la_neuron.core.results.boxes import iou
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
    if fonts._font_name("垃圾")[1]:
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            assert ink("垃圾", 600) != ink("桶猫", 600)
    monkeypatch.setattr(fonts, "_candidates", lambda letters: [None])
    with pytest.warns(LaNeuronWarning, match="fonts-noto-cjk"):
        assert ink("犬", 600) > 0


@pytest.fixture
def plates(monkeypatch):
    """The text and the bounds of each caption that is drawn."""
    written, text = [], ImageDraw.ImageDraw.text

    def record(pen, place, words, fill, font):
        written.append((words, pen.textbbox(place, words, font)))
        text(pen, place, words, fill, font)

    monkeypatch.setattr(ImageDraw.ImageDraw, "text", record)
    return written


def test_captions_in_a_crowd_do_not_cover_each_other_and_name_every_label(plates):
    corners = np.random.default_rng(0).uniform(0, 200, (150, 2))
    crowd = [Detection("person", (x, y, x + 30, y + 60), 0.99, 0) for x, y in corners]
    Result((*crowd, Detection("dog", (100, 100, 120, 120), 0.3, 1)), (400, 400)).draw(Image.new("RGB", (400, 400)))
    bounds = np.array([place for _, place in plates])
    assert len(plates) > 20 and np.count_nonzero(iou(bounds, bounds)) == len(plates)
    assert {"dog 0.30", "person 0.99", "person"} == {words for words, _ in plates}
    assert bounds.min() >= 0 and bounds.max() <= 400


def test_the_models_tokens_are_not_drawn_as_a_label_and_a_users_own_words_are(plates):
    stray, read = Detection("<12><340>cat</c><|im_start|>", (0, 50, 9, 99)), Detection("<b>", (0, 150, 9, 199))
    Result((stray, read, Detection("<12>", (0, 250, 9, 299), None, 0)), (400, 400)).draw(Image.new("RGB", (400, 400)))
    assert [words for words, _ in plates] == ["cat", "<b>", "<12>"]


def test_an_unmatched_box_is_grey_and_marked(plates):
    cat, dog = Detection("cat", (20, 50, 90, 99), 0.985, 0), Detection("dog", (20, 150, 90, 199), 0.5)
    result = Result((cat, dog, Detection("<780>", (20, 250, 90, 299), 0.4)), (400, 400), classes=["cat"])
    drawn = result.draw(Image.new("RGB", (400, 400)))
    assert [words for words, _ in plates] == ["cat 0.98", "dog (unmatched) 0.50", "(unmatched) 0.40"]
    assert drawn.getpixel((20, 190)) == drawn.getpixel((20, 290)) == (117, 117, 117) != drawn.getpixel((20, 90))


def test_the_options_of_a_drawing(plates):
    result, blank = Result((Detection("cat", (100, 100, 300, 300), 0.5, 0),), (400, 400)), Image.new("RGB", (400, 400))
    drawn = result.draw(blank, labels=False, confidence=False, line_width=9, colours={"cat": (0, 255, 0)})
    assert not plates and (np.asarray(drawn)[200] == (0, 255, 0)).all(axis=1).sum() == 2 * 9
    assert result.draw(blank, labels=False, colours="yellow").getpixel((100, 200)) == (255, 255, 0)
    result.draw(blank, confidence=False, font_size=60)
    assert [words for words, _ in plates] == ["0.50", "cat"] and plates[1][1][2] - plates[1][1][0] > 70
    with pytest.raises(SettingsError, match="did you mean 'colours'"):
        result.draw(blank, colors="red")


@pytest.mark.parametrize("colours", ["reddish", ["red", "blue"], (0, 0, 256), {"cat": "reddish"}], ids=str)
def test_what_is_no_colour_is_refused_in_plain_words(colours):
    with pytest.raises(SettingsError, match=r"^drawing: colours: give a name, [^;]*$"):
        RESULT.draw(SAMPLE, colours=colours)


@pytest.mark.parametrize("place", [(200, 5), (0, 0), (200, 399), (196, 0, 206, 10)], ids=str)
def test_a_caption_does_not_hide_its_own_point_or_small_box_at_an_edge(place, plates):
    found = Detection("File menu", place, 0.5, 0)
    Result((found,), (400, 400)).draw(Image.new("RGB", (400, 400)))
    [(_, (_, top, _, bottom))] = plates
    assert not top - 2 <= found.centre[1] <= bottom + 2
