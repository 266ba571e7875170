"""Lines of the official evaluation's files, and their scores."""

import json

from la_neuron.datasets.formats.official_evaluation import Case
from la_neuron.datasets.scoring.official_metrics import score

A, B, C = [0, 0, 100, 100], [200, 0, 300, 100], [400, 0, 500, 100]
NEAR_A = [0, 0, 100, 72]  # IoU 0.72: a hit at five of the ten thresholds


def line(gt, predictions=None, **fields):
    names = {"image_path": "1.png", "dataset_name": "set", "task_name": "common_object_detection"}
    return names | {"gt": gt, "extracted_predictions": predictions} | fields


def scored(*lines):
    return score([Case.model_validate(each) for each in lines])


def write_lines(path, *lines):
    path.write_text("".join(json.dumps(each) + "\n" for each in lines))
    return path


def f1(precision, recall):
    return 2 * precision * recall / (precision + recall)
