import numpy as np
import pytest
import torch

from la_neuron import NeuronDetector
from la_neuron.engine.checkpoint.config import read_config
from scripts.train_demo import Student, train
from tests.support.recorded import SAMPLE, TINY

pytestmark = pytest.mark.slow


def test_a_short_run_learns_and_writes_a_checkpoint(tmp_path):
    torch.manual_seed(0)
    student = Student(read_config(TINY))
    losses = list(train(student, steps=40, batch=2))
    assert np.mean(losses[-10:]) < 0.6 * losses[0]
    student.save(tmp_path / "model")
    assert NeuronDetector.from_checkpoint(tmp_path / "model").detect(SAMPLE, ["circle"], max_new_tokens=6).token_ids
