"""Certainty: its formula, its way into results, and what is saved and sent."""

import json
from dataclasses import replace

import numpy as np
import pytest

from la_neuron import Detection, InputError, Result, parse_answer, read_results
from la_neuron.core.protocol import detection_from, detection_record
from la_neuron.core.queries.tasks import TaskSpec
from la_neuron.core.settings import DecodeSettings
from la_neuron.engine.calls.completions import AnswerReader, SubPrompt
from la_neuron.engine.checkpoint.config import read_config
from la_neuron.engine.decoding.logits import Vocabulary
from la_neuron.engine.decoding.sequence import Sequence
from tests.support.logits import advance, summarised
from tests.support.recorded import FIXTURES, SAMPLE, TINY
from tests.support.scripted import box, tiny

VOCABULARY = Vocabulary(read_config(TINY))
MARKUP = VOCABULARY.markup
STORED = FIXTURES / "stored"
OWL = Detection("owl", (1, 2, 3, 4), 0.9, spelling="owls", certainty=0.5)
ELK = Detection("elk", (5, 6), 0.8, certainty=0.25)


def decoded(*units):
    """The detections of an answer in slow mode. Each coordinate is {value: probability}, and `<box>` has 0.8."""
    rows = []
    for unit in units:
        coordinates = [{MARKUP.coordinates[value]: share for value, share in each.items()} for each in unit]
        rows += [{MARKUP.box: 0.8, MARKUP.end: 0.2}, *coordinates, {MARKUP.box_end: 1}]
    logits = np.full((len(rows), VOCABULARY.size), -40, np.float32)
    for row, shares in zip(logits, rows, strict=True):
        row[list(shares)] = np.log(list(shares.values()))
    settings = DecodeSettings(generation_mode="slow", temperature=0, repetition_penalty=1, speculate=False)
    sequence = Sequence([0], b"", settings, VOCABULARY, 1024)
    for row in logits:
        advance(sequence, summarised(row[None], VOCABULARY, settings))
    reader = AnswerReader(SubPrompt((0, 0, 1000, 1000), False, []), TaskSpec("predict"), tiny()[0])
    return reader.read(sequence.answer)


def sure(*values):
    return [{value: 1} for value in values]


@pytest.mark.parametrize(
    ("unit", "confidence", "sharpness"),
    [
        (sure(0, 0, 400, 1000), 0.8, 1),
        (sure(7, 7, 7, 7), 0.8, 1),
        # A width of 400 tolerates 100, and a height of 40 tolerates 10.
        ([{100: 0.6, 0: 0.15, 200: 0.15, 201: 0.1}, *sure(0, 500, 40)], 0.8 * 0.6**0.25, 0.9),
        ([*sure(100, 0, 500), {40: 0.6, 50: 0.1, 29: 0.3}], 0.8, 0.7),
        ([{500: 0.9, 900: 0.1}, {40: 0.6, 55: 0.4}, {100: 1}, {0: 0.8, 10: 0.2}], 0.8 * 0.9**0.25, 0.9 * 0.6),
        ([{300: 0.6, 350: 0.3, 249: 0.1}, {300: 1}], 0.8 * 0.6**0.5, 0.9),
    ],
)
def test_certainty_is_confidence_times_the_probability_of_staying_within_tolerance(unit, confidence, sharpness):
    [found] = decoded(unit)
    assert (found.confidence, found.certainty) == pytest.approx((confidence, confidence * sharpness), abs=1e-5)


def test_a_unit_owes_nothing_to_those_before_it():
    vague = [{10: 0.6, 900: 0.4}] * 4
    found = decoded(vague, sure(1, 2), vague[:3], sure(3, 4))
    assert [each.certainty for each in found[1:]] == pytest.approx([0.8, 0.8])


@pytest.mark.parametrize("settings", [{}, {"generation_mode": "fast"}, {"generation_mode": "slow"}, {"tile": 280}])
def test_every_box_and_point_has_one(eager, settings):
    boxes = eager.detect(SAMPLE, {"ball": "circle"}, alternatives=1, **settings)
    points = eager.point(SAMPLE, "circle", **settings)
    assert boxes.certainty.size and points.point_certainty.size
    for found in (boxes, points):  # a very sharp one may round to its confidence
        assert all(0 < each.certainty <= each.confidence for each in found)
        assert any(each.certainty < each.confidence for each in found)


def test_a_parsed_answer_has_none():
    result = parse_answer(box(1, 2, 3, 4) + box(5, 6), (9, 9))
    assert [each.certainty for each in result] == [None, None] and np.isnan(result.certainty).all()


def test_it_is_saved_as_a_track_id_is():
    result = Result((replace(OWL, track_id=3), replace(OWL, certainty=None), ELK), (9, 9))
    assert list(Result.from_json(result.to_json())) == [replace(OWL, track_id=3), replace(OWL, certainty=None), ELK]
    with pytest.raises(InputError, match="point_certainty"):
        Result.from_dict(result.to_dict() | {"point_certainty": [1.5]})


def test_a_list_that_an_earlier_program_left_stale_is_ignored():
    record = Result((OWL, ELK), (9, 9)).to_dict() | {"certainty": [0.1, 0.5]}
    assert list(Result.from_dict(record)) == [replace(OWL, certainty=None), ELK]


def test_the_stored_samples_open_with_it_and_without():
    boxes, points = (line.result for line in read_results(STORED / "results-1-certainty.jsonl"))
    assert boxes.certainty == pytest.approx([0.999757, 0.999096, 0.999482], abs=1e-6)
    assert points.point_certainty == pytest.approx([0.998002, 0.993632], abs=1e-6)
    assert {each.certainty for line in read_results(STORED / "results-1-ids.jsonl") for each in line.result} == {None}


def test_a_streamed_detection_keeps_the_keys_that_released_clients_and_servers_know():
    released = {"label": "owl", "coordinates": [1, 2, 3, 4], "confidence": 0.9}
    released |= {"class_id": None, "spelling": "owls", "whole_image": False}
    line = json.loads(json.dumps(detection_record(replace(OWL, track_id=3))))
    assert line == {"detection": released, "certainty": 0.5, "guessed": False} and detection_from(line) == OWL
    assert detection_from({"detection": released}) == replace(OWL, certainty=None)
