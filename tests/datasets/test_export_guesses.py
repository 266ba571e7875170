"""Boxes whose class is a guess, in exports."""

from dataclasses import replace

import pyarrow.parquet
import pytest

from la_neuron import export_results
from la_neuron.core.errors import LaNeuronWarning
from tests.datasets.test_tracking import at, line, save


@pytest.mark.parametrize("name", ["coco.json", "boxes.csv", "boxes.parquet"])
def test_the_guesses_that_went_in_are_counted(tmp_path, name):
    guesses = [replace(at(x, 0, confidence=score), guessed=True) for x, score in ((50, 0.9), (100, 0.1))]
    results = save(tmp_path / "r.jsonl", [line("a.png", at(0, 0), *guesses)])
    with pytest.warns(LaNeuronWarning) as warned:
        export_results(results, tmp_path / name, keep_missing=True, min_confidence=0.5)
    assert "boxes that went in with a class guessed from the model's words: 1" in [str(each.message) for each in warned]
    if name.endswith(".parquet"):
        assert pyarrow.parquet.read_table(tmp_path / name)["guessed"].to_pylist() == [False, True]
