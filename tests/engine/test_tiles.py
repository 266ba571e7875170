"""Tiles, close looks and confidence, on generated scenes."""

import numpy as np
import pytest
from PIL import Image

from la_neuron import Detection, NeuronDetector, SettingsError
from la_neuron.core.results.boxes import iou
from la_neuron.engine.calls.tiling import TileDetection, Tiling, merge_tiles
from scripts.measure_detection import TILE, aucs, judged, score_large_scene, score_small_pictures
from tests.support.recorded import TINY
from tests.support.scripted import box, scripted

WHOLE = f"<ref>owl</ref>{box(0, 0, 1000, 1000)}"


@pytest.fixture(scope="module")
def small_buckets():
    with NeuronDetector.from_checkpoint(TINY, max_patches=1024) as detector:
        yield detector


def test_tiles_reach_the_recall_of_small_pictures_with_no_doubles(small_buckets):
    tiled = score_large_scene(small_buckets, seed=0, tile=TILE)
    assert tiled.recall >= 0.9 * score_small_pictures(small_buckets, seed=0).recall
    assert tiled.doubles == 0
    assert score_large_scene(small_buckets, seed=0).recall < 0.1


def test_confidence_and_certainty_rank_right_boxes_above_wrong_ones(small_buckets):
    pictures = judged(small_buckets, pictures=200)
    confidence, certainty, _ = aucs(pictures)
    assert sum((right == 0).sum() for right, *_ in pictures) >= 10 and certainty > confidence > 0.75


LEFT, RIGHT = 0, 1  # tiles that share the columns from 168 to 224


@pytest.mark.parametrize(
    ("seen", "overview", "merged"),
    [
        ([(LEFT, (150, 20, 200, 70)), (RIGHT, (168, 21, 201, 70))], [], [(150, 20, 200, 70)]),
        ([(LEFT, (130, 20, 180, 70)), (RIGHT, (168, 22, 330, 68))], [], [(130, 20, 180, 70)]),
        ([(LEFT, (60, 20, 224, 90)), (RIGHT, (168, 20, 330, 90))], [], [(60, 20, 330, 90)]),
        ([(LEFT, (130, 20, 180, 70)), (RIGHT, (185, 20, 235, 70))], [], [(130, 20, 180, 70), (185, 20, 235, 70)]),
        (
            [(LEFT, (20, 20, 60, 60)), (RIGHT, (300, 20, 340, 60))],
            [(10, 10, 350, 70)],
            [(20, 20, 60, 60), (300, 20, 340, 60)],
        ),
        ([], [(10, 10, 350, 170)], [(10, 10, 350, 170)]),
        ([(LEFT, (110, 20, 150, 60))], [(100, 10, 260, 70)], [(110, 20, 150, 60)]),
        ([(LEFT, (110, 20, 150, 60))], [(10, 10, 350, 170)], [(10, 10, 350, 170), (110, 20, 150, 60)]),
        (
            [(LEFT, (110, 20, 150, 60)), (LEFT, (100, 10, 224, 150))],
            [(100, 10, 260, 150)],
            [(100, 10, 260, 150), (110, 20, 150, 60)],
        ),
        (
            [(LEFT, (110, 20, 150, 60))],
            [(100, 10, 260, 150), (110, 20, 150, 60)],
            [(100, 10, 260, 150), (110, 20, 150, 60)],
        ),
        (
            [(LEFT, (160, 20, 180, 40)), (LEFT, (150, 10, 224, 150))],
            [(150, 10, 370, 150)],
            [(150, 10, 370, 150), (160, 20, 180, 40)],
        ),
    ],
    ids=[
        *("whole and piece", "a piece that runs on", "two pieces", "neighbours", "a crowd from afar", "only from afar"),
        *("a loose sight", "in front of one too large for a tile", "in front of one that a tile saw in part"),
        *("told apart from afar", "in front of one that a tile saw little of"),
    ],
)
def test_seams(seen, overview, merged):
    sightings = [TileDetection(Detection("owl", place), tile) for tile, place in seen]
    found = merge_tiles(sightings, [Detection("owl", place) for place in overview], Tiling((392, 224), 224, 0.25), True)
    assert sorted(each.coordinates for each in found) == merged


def test_a_box_from_afar_stays_if_the_deadline_cut_off_one_of_its_tiles():
    tiling, far, near = Tiling((392, 224), 224, 0.25), (100, 10, 260, 70), (110, 20, 150, 60)
    tiling.searched[RIGHT] = False
    found = merge_tiles([TileDetection(Detection("owl", near), LEFT)], [Detection("owl", far)], tiling, True)
    assert sorted(each.coordinates for each in found) == [far, near]


@pytest.mark.parametrize(("overview", "kept"), [("<box>None</box>", 0), (box(0, 0, 400, 1000), 1)])
def test_a_whole_tile_box_needs_the_whole_images_support(overview, kept):
    def answer(_, light):
        return WHOLE if light > 0.9 else "<ref>owl</ref>" + (overview if 0.2 < light < 0.4 else "<box>None</box>")

    image = Image.new("RGB", (672, 224), "black")
    image.paste("white", (0, 0, 224, 224))
    result = scripted(answer).detect(image, ["owl"], tile=224, tile_overlap=0)
    assert len(result) == kept
    assert (iou(result.xyxy, np.array([[0, 0, 224, 224]])) > 0.8).all()


def test_a_whole_image_box_is_flagged_and_can_be_dropped():
    detector, image = scripted(WHOLE + box(1, 2, 300, 400)), Image.new("RGB", (56, 56))
    assert detector.detect(image, ["owl"]).whole_image.tolist() == [True, False]
    assert "often means 'none': 'owl'" in detector.detect(image, ["owl"]).notices[-1]
    dropped = detector.detect(image, ["owl"], drop_whole_image=True)
    assert len(dropped) == 1 and not any("'none'" in each for each in dropped.notices)


def test_too_many_tiles_are_refused_at_once():
    with pytest.raises(SettingsError, match="over the limit of 20,000"):
        scripted(WHOLE).detect(Image.new("RGB", (4000, 4000)), ["owl"], tile=28)
