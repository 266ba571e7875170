"""Scores or counts a saved run class by class. To score a model, it first runs it on the truth's images."""

import tempfile
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from pydantic import Field
from typing_extensions import Unpack

from la_neuron.core.errors import InputError, SettingsError
from la_neuron.core.keywords import ScoringKeywords
from la_neuron.core.queries.tasks import TASKS
from la_neuron.core.results.boxes import UNMATCHED_LABEL
from la_neuron.core.settings import Share
from la_neuron.core.signatures import takes
from la_neuron.core.storage.files import failing_as
from la_neuron.core.storage.locations import Location, absolute, is_file
from la_neuron.core.storage.publishing import check_replaceable
from la_neuron.core.storage.s3 import is_remote
from la_neuron.core.validation import Schema, validated
from la_neuron.datasets.export.classes import runs_ids
from la_neuron.datasets.export.thresholds import write_thresholds
from la_neuron.datasets.formats.pairing import EXPORTED, ImageRef, pair
from la_neuron.datasets.formats.readers import read_truth
from la_neuron.datasets.formats.truth import TrueImage, TruthSet
from la_neuron.datasets.runs.run import detect_dataset
from la_neuron.datasets.runs.runner import Runner
from la_neuron.datasets.saved.account import Account
from la_neuron.datasets.saved.dataset import Dataset, open_dataset
from la_neuron.datasets.saved.images import hash_or_blank
from la_neuron.datasets.saved.result_file import Line
from la_neuron.datasets.saved.result_folder import Results
from la_neuron.datasets.scoring.class_counts import Counting, RunCounts
from la_neuron.datasets.scoring.class_scores import RunScores, Scoring
from la_neuron.datasets.scoring.report import write_counts_report, write_scores_report
from la_neuron.datasets.sources.listing import MEDIA_SUFFIXES, list_files, resolved

FOLDERS_OF_TRUTH = ("annotations", "labels")  # the images are beside such a folder


class ScoringOptions(Schema):
    iou: Share = Field(default=0.5, description="the IoU with a true box at which a box counts as right")
    precision: Share | None = Field(default=None, description="choose thresholds for this precision, not the best F1")
    thresholds: str | Path | None = Field(default=None, description="save the thresholds to this file, for `export`")
    report: str | Path | None = Field(default=None, description="write a report to this HTML file")
    images: str | Path | None = Field(default=None, description="the images' folder, if they have moved")
    partial: bool = Field(default=False, description="score or count a run that is not finished")


def scoring_options(options: Mapping[str, Any]) -> ScoringOptions:
    """Refuses an output that cannot be written before the work is done."""
    chosen = validated(ScoringOptions, options, SettingsError, "scoring")
    if "=" in Path(chosen.thresholds or "").name:
        raise InputError(
            "eval chooses the thresholds itself, and --thresholds names the file to save them in. "
            "To apply your own, such as cat=0.9, give them to `la-neuron export --thresholds`"
        )
    if Path(chosen.report or "").suffix.lower() not in ("", ".html", ".htm"):
        raise InputError(f"the report is a web page, so name it .html, not {chosen.report}")
    for out in filter(None, (chosen.report, chosen.thresholds)):
        check_replaceable(out)
    return chosen


@takes(ScoringOptions)
def score_results(
    results: Results,
    truth: Location,
    *,
    on_account: Callable[[Account], None] | None = None,
    **options: Unpack[ScoringKeywords],
) -> RunScores:
    """Each class's precision, recall, F1, AP and best confidence threshold, on the images that `truth` holds."""
    chosen = scoring_options(options)
    with open_dataset(results, chosen.images, chosen.partial) as dataset:
        scores = _score(dataset, read_truth(truth, runs_ids(dataset)), chosen)
    (on_account or Account.warn)(scores.account)
    return scores


def _score(dataset: Dataset, truth: TruthSet, options: ScoringOptions) -> RunScores:
    scoring = Scoring(dataset, truth, options.iou)
    scores = scoring.scores(options.precision)
    if options.thresholds is not None:
        write_thresholds(scores.thresholds, options.thresholds)
    if options.report is not None:
        title = f"{dataset.name} against {truth.name}"
        write_scores_report(options.report, title, scoring, scores, options.precision, options.images)
    return scores


def count_results(
    results: Results,
    *,
    report: Location | None = None,
    images: Location | None = None,
    partial: bool = False,
    on_account: Callable[[Account], None] | None = None,
) -> RunCounts:
    """How much a run found of each class, and how confidently. `report` also shows its most doubtful images."""
    scoring_options({"report": report, "images": images})
    with open_dataset(results, images, partial) as dataset:
        counting = Counting(dataset)
    counts = counting.counts()
    if report is not None:
        write_counts_report(report, dataset.name, counting, counts, images)
    (on_account or Account.warn)(counts.account)
    return counts


def score_model(
    runner: Runner,
    location: Location,
    options: ScoringOptions,
    task: str = "detect",
    limit: int | None = None,
    out: Location | None = None,
    **settings: Any,
) -> RunScores:
    """`out` keeps the results: a JSON Lines file, or a folder for results.jsonl."""
    if TASKS[task].query not in ("labels", None):
        raise SettingsError(f"the task {task} takes no list of classes. Run `la-neuron detect`, and score its results")
    if limit is not None and limit < 1:
        raise SettingsError(f"limit should be at least 1, not {limit}")
    truth = read_truth(location)
    labels = [label for label in truth.all_classes() if label != UNMATCHED_LABEL] if TASKS[task].query else None
    with tempfile.TemporaryDirectory(prefix="la-neuron-") as temporary:
        found = islice(_image_files(truth, absolute(location), options.images, Path(temporary)).items(), limit)
        truth.images = [replace(image, name=ref.path, content=None, file=None) for ref, image in found]
        results = str(out) if str(out).endswith(".jsonl") else f"{str(out or temporary).rstrip('/')}/results.jsonl"
        paths = [image.name for image in truth.images]
        errors: list[str] = []

        def note_error(line: Line) -> None:
            errors.extend(filter(None, [line.origin.error]))

        detect_dataset(runner, paths, labels, out=results, task=task, progress=True, on_line=note_error, **settings)
        truth.notes += [f"{len(errors):,} images failed. The first: {errors[0]}"] if errors else []
        with open_dataset(results, None, partial=True, name=None if out else "the model's run") as dataset:
            return _score(dataset, truth, options)


def _image_files(truth: TruthSet, where: str, images: Location | None, scratch: Path) -> dict[ImageRef, TrueImage]:
    """Those that lie with the truth or where its paths lead, if all do, and otherwise their matches in the folder."""
    if images is None and all(image.file for image in truth.images):
        return {ImageRef(_on_disk(image.file, scratch)): image for image in truth.images if image.file}
    root = _folder_of_set(where) if images is None else absolute(images).rstrip("/")
    named = {ImageRef(resolved(image.name, root)): image for image in truth.images}
    is_there = (ref.path.lower().endswith(MEDIA_SUFFIXES) and is_file(ref.path) for ref in named)
    is_elsewhere = images is not None and not all(ref.path.startswith(f"{root}/") for ref in named)
    if len(named) == len(truth.images) and not is_elsewhere and all(is_there):
        return named
    try:
        are_ours = not is_remote(root) and any(EXPORTED.fullmatch(image.name) for image in truth.images)
        refs = [ImageRef(each.path, hash_or_blank(each.path) if are_ours else None) for each in list_files(root)]
        return pair(truth, refs, f"files in {images or root}")
    except InputError as cause:
        raise InputError(f"{cause}. Give the images' own folder with --images") from None


def _on_disk(file: Path | zipfile.Path, scratch: Path) -> str:
    if isinstance(file, Path):
        return str(file)
    with failing_as(f"unzip {file}"):
        return str(file.root.extract(file.at, scratch))


def _folder_of_set(where: str) -> str:
    folder = where.rstrip("/") if Path(where).is_dir() else where.rpartition("/")[0]
    for steps in (1, 2):
        above, name, *_ = *folder.rsplit("/", steps), ""
        if name.lower() in FOLDERS_OF_TRUTH:
            return above
    return folder
