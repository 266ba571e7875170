"""Calls of thousands of tiles. These tests count work; `scripts/measure_load.py` times it."""

import threading
import time
from types import SimpleNamespace

import pytest
from PIL import Image

from la_neuron import RequestCancelledError
from la_neuron.core.images.picture import Picture
from la_neuron.core.results import boxes
from la_neuron.engine.calls import tiling
from la_neuron.engine.calls.call import PROMPTS_AHEAD_PER_SLOT
from scripts.measure_load import grid_of_objects
from tests.support.scripted import box, scripted

IMAGE, TILES = Image.new("RGB", (2000, 2000)), 9025  # with tile=28
OWL = "<ref>owl</ref>" + box(400, 400, 500, 500)
SLOTS = 2
WINDOW = PROMPTS_AHEAD_PER_SLOT * SLOTS


@pytest.fixture
def held(monkeypatch):
    """A detector whose device stands still until `go` is set, and the tiles that have been cropped for it."""
    state, crop = SimpleNamespace(go=threading.Event(), waiting=threading.Event(), crops=[]), Picture.crop
    monkeypatch.setattr(Picture, "crop", lambda picture, region: state.crops.append(region) or crop(picture, region))
    with scripted(OWL, lambda *_: state.waiting.set() or state.go.wait(60), slots=SLOTS) as state.detector:
        yield state
        state.go.set()


def test_after_the_deadline_no_further_tile_is_prepared(held):
    call = held.detector.submit(IMAGE, ["owl"], tile=28, deadline=1)
    time.sleep(1)
    held.go.set()
    result = call.result(60)
    assert (result.stop_reason, result.unanswered) == ("deadline", ["owl"])
    assert len(held.crops) < WINDOW and len(call.completions) == TILES + 1


def test_cancelled_calls_leave_no_work_behind(held):
    calls = [held.detector.submit(IMAGE, ["owl"], tile=28) for _ in range(4)]
    assert held.waiting.wait(60) and all(call.cancel() for call in calls)
    held.go.set()
    assert len(held.detector.detect(Image.new("RGB", (56, 56)), ["owl"])) == 1
    assert len(held.crops) < 4 * WINDOW and held.detector.stats.answer_tokens < 20
    with pytest.raises(RequestCancelledError):
        calls[0].result()


def test_a_call_holds_only_a_window_of_tiles(monkeypatch):
    crops, crop, ahead = [], Picture.crop, []
    monkeypatch.setattr(Picture, "crop", lambda picture, region: crops.append(region) or crop(picture, region))
    detector = scripted(OWL, lambda *_: ahead.append(len(crops) - detector.stats.requests), slots=SLOTS)
    detector.detect(Image.new("RGB", (280, 280)), ["owl"], tile=28, tile_overlap=0)
    assert len(crops) == 100 and max(ahead) <= WINDOW


def test_the_whole_images_boxes_stay_where_the_deadline_left_tiles_unsearched():
    def hold_the_tiles(graph, _):
        if graph.family == "vision" and graph.rows < 100:
            time.sleep(2)

    small_owl = "<ref>owl</ref>" + box(905, 905, 915, 915)  # in full view of the last tile
    result = scripted(small_owl, hold_the_tiles, slots=1).detect(
        Image.new("RGB", (448, 448)), "owl", tile=112, deadline=2
    )
    assert (result.stop_reason, result.xyxy.round().tolist()) == ("deadline", [[405, 405, 410, 410]])


def test_merging_compares_each_box_only_with_its_neighbours(monkeypatch):
    compared, intersections = [], boxes.intersections

    def counted(first, second):
        compared.append(len(first) * len(second))
        return intersections(first, second)

    for module in (boxes, tiling):
        monkeypatch.setattr(module, "intersections", counted)
    for_each_box = []
    for side in (10, 32):
        compared.clear()
        scene = grid_of_objects(side)
        assert len(tiling.merge_tiles(*scene, by_label=True)) == side * side
        for_each_box.append(sum(compared) / len(scene[0]))
    assert for_each_box[1] < 1.5 * for_each_box[0]
