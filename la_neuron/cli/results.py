"""The commands that turn results into other formats and into scores: `export` and `eval`."""

import argparse
import json
import warnings
from dataclasses import asdict

from la_neuron.cli.options import add_flags, add_model_flags, add_settings_flags, given, given_settings, open_detector
from la_neuron.cli.tables import counted, table
from la_neuron.errors import InputError, NoticeWarning
from la_neuron.evaluation.metrics import Scores, score_predictions
from la_neuron.evaluation.run import EVALUATED_TASKS, MODES, Evaluation
from la_neuron.export.run import WRITERS, export_results
from la_neuron.export.selection import ExportOptions

SHARES = {"f1": "F1", "accuracy": "accuracy", "coco_f1": "COCO F1", "ap": "AP", "ap50": "AP50"}
SPEEDS = {"images_per_second": "images/s", "boxes_per_second": "boxes/s"}


def add_export_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("results", metavar="RESULTS", help="what `la-neuron detect --out` wrote, local or s3://")
    parser.add_argument("--format", choices=list(WRITERS), help="default: follows a .json, .csv or .mp4 name")
    parser.add_argument("--out", required=True, help="a file; for yolo, images, or coco with its images, a folder")
    add_flags(parser, ExportOptions)


def run_export(arguments: argparse.Namespace) -> None:
    options = given(arguments, *ExportOptions.model_fields)
    count = export_results(arguments.results, arguments.out, arguments.format, **options)
    print(f"Wrote {arguments.out}: {counted(count, 'image')}.")


def add_eval_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL LABELLED.jsonl [options]\n       %(prog)s PREDICTIONS.jsonl [options]"
    add_model_flags(parser)
    parser.add_argument("labelled", metavar="LABELLED.jsonl", nargs="?", help="in the official evaluation's format")
    parser.add_argument("--images", metavar="DIR", help="where image paths start (default: the file's folder)")
    parser.add_argument("--annotations", metavar="FILE", help="COCO or LVIS JSON to score COCO F1 and AP against")
    parser.add_argument("--modes", type=_names, help=f"default {','.join(MODES)}")
    parser.add_argument("--task", choices=EVALUATED_TASKS, metavar="TASK", help="default: as the official code picks")
    parser.add_argument("--short-side", type=int, metavar="PIXELS", help="resize first; the official COCO runs use 840")
    parser.add_argument("--limit", type=int, metavar="N", help="only the first N images of each data set")
    parser.add_argument("--out", metavar="DIR", help="save each mode's predictions here, in the official format")
    parser.add_argument("--json", action="store_true", help="print the scores as JSON Lines")
    add_settings_flags(parser)


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def run_eval(arguments: argparse.Namespace) -> None:
    options = given(arguments, "images", "modes", "task", "short_side", "limit", "out") | given_settings(arguments)
    if arguments.labelled is None:
        if options:
            flag = next(iter(options)).replace("_", "-")
            raise InputError(f"--{flag} is for running a model. Give both: la-neuron eval MODEL LABELLED.jsonl")
        scores = score_predictions(arguments.model, annotations=arguments.annotations)
    else:
        evaluation = Evaluation(arguments.labelled, annotations=arguments.annotations, **options)
        # Scaled-down images and cut-off answers are part of what is measured.
        warnings.filterwarnings("ignore", category=NoticeWarning)
        with open_detector(arguments) as detector:
            scores = evaluation.run(detector, progress=True)
    print("\n".join(json.dumps(asdict(each)) for each in scores) if arguments.json else _scores_table(scores))


def _scores_table(scores: list[Scores]) -> str:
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
    tables = [table(header, [["-" if row[title] is None else row[title] for title in header] for row in rows])]
    grouped = [each for each in scores if each.accuracy_by_group]
    return "\n\n".join(tables + [_groups_table(each) for each in grouped])


def _groups_table(scores: Scores) -> str:
    rows = [[group, _figure(share, 100)] for group, share in (scores.accuracy_by_group or {}).items()]
    return table([", ".join(filter(None, (scores.dataset, scores.mode))), "accuracy"], rows)


def _figure(value: float | None, scale: int) -> str | None:
    return None if value is None else f"{value * scale:.{2 if scale == 1 else 1}f}"
