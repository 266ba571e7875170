"""`la-neuron eval`."""

import argparse
import json
import sys
import warnings
from contextlib import ExitStack
from dataclasses import asdict
from typing import Any

from la_neuron.cli.options import (
    SERVER_FLAGS,
    add_flags,
    add_model_flags,
    add_server_flags,
    add_settings_flags,
    given,
    given_settings,
    local_runner,
    model_options,
    open_detector,
)
from la_neuron.cli.tables import print_account, table
from la_neuron.client.client import is_server
from la_neuron.core.errors import InputError, NoticeWarning
from la_neuron.core.results.drawing import confidence_text, percent_text
from la_neuron.core.storage.locations import absolute, first_line, is_file
from la_neuron.core.urls import without_secrets
from la_neuron.core.validation import counted
from la_neuron.datasets.formats.official_evaluation import is_official
from la_neuron.datasets.saved.result_folder import holds_results
from la_neuron.datasets.scoring.class_counts import RunCounts
from la_neuron.datasets.scoring.class_scores import RunScores
from la_neuron.datasets.scoring.official_benchmark import EVALUATED_TASKS, MODES, Evaluation
from la_neuron.datasets.scoring.official_metrics import Scores, score_predictions
from la_neuron.datasets.scoring.score_results import (
    ScoringOptions,
    count_results,
    score_model,
    score_results,
    scoring_options,
)
from la_neuron.datasets.sources.listing import JSON_LINES

SHARES = {"f1": "F1", "accuracy": "accuracy", "coco_f1": "COCO F1", "ap": "AP", "ap50": "AP50"}
SPEEDS = {"images_per_second": "images/s", "boxes_per_second": "boxes/s"}
BY_CLASS = ("iou", "precision", "thresholds", "report", "partial")
AS_OFFICIAL = ("annotations", "modes", "short_side")
USAGE = """\
%(prog)s RESULTS... [--truth TRUTH] [options]      what `detect` saved, class by class
       %(prog)s MODEL --truth TRUTH [options]             a model, class by class
       %(prog)s MODEL LABELLED.jsonl [options]            a model, as the official code scores it
       %(prog)s PREDICTIONS.jsonl [options]               predictions in the official format"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = USAGE
    add_model_flags(parser)
    parser.add_argument(
        "labelled",
        metavar="LABELLED.jsonl",
        nargs="*",
        help="labelled images in the official evaluation's format, or more result files to score together",
    )
    parser.add_argument("--images", metavar="DIR", help="the images' folder (default: where the files say)")
    parser.add_argument(
        "--task",
        choices=EVALUATED_TASKS,
        metavar="TASK",
        help="the task to run the model with (default: the one that fits the labelled data)",
    )
    parser.add_argument("--limit", type=int, metavar="N", help="only the first N images of each data set")
    parser.add_argument("--out", metavar="DIR", help="save the model's answers here")
    parser.add_argument("--json", action="store_true", help="print the scores as JSON Lines")
    group = parser.add_argument_group("scoring class by class")
    group.add_argument(
        "--truth", help="the true boxes: COCO, YOLO, a labelling tool's export, or the official JSON Lines"
    )
    add_flags(group, ScoringOptions, *BY_CLASS)
    group = parser.add_argument_group("scoring as the official code does")
    group.add_argument("--annotations", metavar="FILE", help="COCO or LVIS JSON to score COCO F1 and AP against")
    group.add_argument("--modes", type=_names, help=f"the generation modes to score (default {','.join(MODES)})")
    group.add_argument(
        "--short-side",
        type=int,
        metavar="PIXELS",
        help="first resize each image so that its short side has this length; the official COCO runs use 840",
    )
    add_server_flags(parser)
    add_settings_flags(parser)


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def run(arguments: argparse.Namespace) -> None:
    source = arguments.model
    named = [source, *arguments.labelled]
    is_run = not is_server(source) and _may_be_results(source) and any(map(holds_results, named))
    further = [each for each in arguments.labelled if is_run and _may_be_results(each)]
    truths = [each for each in (*arguments.labelled, arguments.truth) if each is not None and each not in further]
    if len(truths) > 1:
        second = truths[1] if arguments.truth is None else "--truth"
        raise InputError(f"both {truths[0]} and {second} would give the truth, as neither holds results. Leave one out")
    truth = next(iter(truths), None)
    # Scaled-down images and cut-off answers are part of what is measured.
    warnings.filterwarnings("ignore", category=NoticeWarning)
    if is_run:
        _score_a_run(arguments, [source, *further], truth)
    elif is_server(source) or not (is_file(absolute(source)) or source.lower().endswith(JSON_LINES)):
        _score_a_model(arguments, truth)
    elif truth is not None and not first_line(source):  # which says that it is gone or empty
        _score_a_run(arguments, [source], truth)
    else:
        _refuse(given(arguments, "truth", *BY_CLASS), f"what `la-neuron detect --out` wrote, which {source} is not")
        _refuse(_for_a_model(arguments) | given(arguments, "images"), "running a model")
        if truth is not None:
            raise InputError(f"{source} is neither a model nor what `la-neuron detect --out` wrote")
        _print_official(score_predictions(source, annotations=arguments.annotations), arguments.json)
    for file in given(arguments, "thresholds", "report").values():
        print(f"Wrote {file}", file=sys.stderr)


def _may_be_results(location: str) -> bool:
    """A shard that had no files leaves an empty one."""
    return holds_results(location) or (is_file(absolute(location)) and not first_line(location))


def _for_a_model(arguments: argparse.Namespace) -> dict[str, Any]:
    return (
        given(arguments, "modes", "task", "short_side", "limit", "out", *SERVER_FLAGS)
        | model_options(arguments)
        | given_settings(arguments)
    )


def _refuse(flags: dict[str, Any], purpose: str) -> None:
    if flags:
        raise InputError(f"--{next(iter(flags)).replace('_', '-')} is for {purpose}. See la-neuron eval --help")


def _score_a_run(arguments: argparse.Namespace, results: list[str], truth: str | None) -> None:
    _refuse(_for_a_model(arguments), "running a model")
    _refuse(given(arguments, "annotations"), "predictions in the official format. For saved results, give --truth")
    if truth is None:
        _refuse(given(arguments, "iou", "precision", "thresholds"), "scoring, which needs --truth")
        options = given(arguments, "report", "images", "partial")
        _print_counts(count_results(results, on_account=lambda _: None, **options), arguments.json)
    else:
        options = given(arguments, *BY_CLASS, "images")
        _print_scores(score_results(results, truth, on_account=lambda _: None, **options), arguments)


def _score_a_model(arguments: argparse.Namespace, truth: str | None) -> None:
    if truth is None:
        raise InputError(f"{without_secrets(arguments.model)} holds no results. To score a model, give --truth too")
    options = given(arguments, "task", "limit", "out") | given_settings(arguments)
    if given(arguments, "truth", *BY_CLASS) or not is_official(truth):
        _refuse(given(arguments, *AS_OFFICIAL), "the official evaluation, not for scoring class by class")
        chosen = scoring_options(given(arguments, *BY_CLASS, "images"))
        with ExitStack() as stack:
            _print_scores(score_model(local_runner(arguments, stack), truth, chosen, **options), arguments)
    elif is_server(arguments.model):
        raise InputError("the official evaluation needs a model that runs here. To score a server, use --truth")
    else:
        _refuse(given(arguments, *SERVER_FLAGS), "a server")
        evaluation = Evaluation(truth, **options | given(arguments, "images", *AS_OFFICIAL))
        with open_detector(arguments) as detector:
            _print_official(evaluation.run(detector, progress=True), arguments.json)


def _print_scores(scores: RunScores, arguments: argparse.Namespace) -> None:
    lines = (json.dumps(asdict(each) | {"images": scores.images}) for each in (*scores.classes, scores.total))
    print("\n".join(lines) if arguments.json else _class_table(scores, arguments.precision))
    print_account(scores.account)


def _class_table(scores: RunScores, precision: float | None) -> str:
    rows = [
        [
            "all classes" if each.name is None else each.name,
            f"{each.true_boxes:,}",
            f"{each.detections:,}",
            *_percents(each.precision, each.recall, each.f1, each.ap, each.ap50),
            "-" if each.threshold is None else each.threshold or 0,
            *_percents(each.precision_at_threshold, each.recall_at_threshold, each.f1_at_threshold),
        ]
        for each in (*scores.classes, scores.total)
    ]
    rates = ["precision", "recall", "F1"]
    goal = f"a precision of {precision:g}" if precision else "the best F1"
    heading = f"{counted(scores.images, 'image')}. Thresholds are for {goal}, and the last three columns apply them."
    return f"{heading}\n\n" + table(["class", "true", "found", *rates, "AP", "AP50", "threshold", *rates], rows)


def _percents(*shares: float | None) -> list[str]:
    return ["-" if share is None else percent_text(share) for share in shares]


def _print_counts(counts: RunCounts, as_json: bool) -> None:
    print("\n".join(json.dumps(asdict(each)) for each in counts.classes) if as_json else _counts_table(counts))
    print_account(counts.account)


def _counts_table(counts: RunCounts) -> str:
    rows = [
        [each.name, f"{each.detections:,}", f"{each.images:,}"]
        + [
            "-" if value is None else confidence_text(value)
            for value in (each.lowest_confidence, each.median_confidence)
        ]
        for each in counts.classes
    ]
    faults = ", ".join(f"{count:,} {fault}" for fault, count in counts.faults.items())
    heading = f"{counted(counts.images, 'image')}{faults and f' ({faults})'}. To score them, give --truth."
    return f"{heading}\n\n" + table(["class", "found", "images", "lowest confidence", "median confidence"], rows)


def _print_official(scores: list[Scores], as_json: bool) -> None:
    print("\n".join(json.dumps(asdict(each)) for each in scores) if as_json else _scores_table(scores))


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
