import argparse
import json
import warnings
from dataclasses import asdict

from la_neuron.cli.options import add_model_flags, add_settings_flags, given_settings, open_detector
from la_neuron.cli.tables import table
from la_neuron.errors import InputError, LaNeuronWarning
from la_neuron.evaluation.predicting import EVALUATED_TASKS
from la_neuron.evaluation.run import MODES, Evaluation
from la_neuron.evaluation.scores import Scores, score_predictions

SHARES = {"f1": "F1", "coco_f1": "COCO F1", "ap": "AP", "ap50": "AP50"}
SPEEDS = {"images_per_second": "images/s", "boxes_per_second": "boxes/s"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL LABELLED.jsonl [options]\n       %(prog)s PREDICTIONS.jsonl [--json]"
    add_model_flags(parser)
    parser.add_argument("labelled", metavar="LABELLED.jsonl", nargs="?", help="in the official evaluation's format")
    parser.add_argument("--images", metavar="DIR", help="where image paths start (default: the file's folder)")
    parser.add_argument("--modes", type=_names, help=f"default {','.join(MODES)}")
    parser.add_argument("--task", choices=EVALUATED_TASKS, metavar="TASK", help="default: as the official code picks")
    parser.add_argument("--short-side", type=int, metavar="PIXELS", help="resize first; the official COCO runs use 840")
    parser.add_argument("--limit", type=int, metavar="N", help="only the first N images of each data set")
    parser.add_argument("--out", metavar="DIR", help="save each mode's predictions here, in the official format")
    parser.add_argument("--json", action="store_true", help="print the scores as JSON Lines")
    add_settings_flags(parser)


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def run(arguments: argparse.Namespace) -> None:
    names = ("images", "modes", "task", "short_side", "limit", "out")
    options = {name: value for name in names if (value := getattr(arguments, name)) is not None}
    options |= given_settings(arguments)
    if arguments.labelled is None:
        if options:
            flag = next(iter(options)).replace("_", "-")
            raise InputError(f"--{flag} is for running a model. Give both: la-neuron eval MODEL LABELLED.jsonl")
        scores = score_predictions(arguments.model)
    else:
        evaluation = Evaluation(arguments.labelled, **options)
        # Scaled-down images and cut-off answers are part of what is measured.
        warnings.filterwarnings("ignore", category=LaNeuronWarning, module=r"la_neuron\.tasks\.")
        with open_detector(arguments) as detector:
            scores = evaluation.run(detector, progress=True)
    print("\n".join(json.dumps(asdict(each)) for each in scores) if arguments.json else _table(scores))


def _table(scores: list[Scores]) -> str:
    rows = [
        {
            "data set": each.dataset,
            "task": each.task,
            "mode": each.mode,
            "images": each.images,
            "skipped": each.skipped or None,
            **{title: _figure(getattr(each, name), 100) for name, title in SHARES.items()},
            **{title: _figure(getattr(each, name), 1) for name, title in SPEEDS.items()},
        }
        for each in scores
    ]
    header = [title for title in rows[0] if any(row[title] is not None for row in rows)]
    return table(header, [["-" if row[title] is None else row[title] for title in header] for row in rows])


def _figure(value: float | None, scale: int) -> str | None:
    return None if value is None else f"{value * scale:.{2 if scale == 1 else 1}f}"
