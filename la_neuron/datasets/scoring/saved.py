"""`score_results` and `count_results`: what `la-neuron eval` does with a saved run."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import Field
from typing_extensions import Unpack

from la_neuron.core.errors import InputError, SettingsError
from la_neuron.core.keywords import ScoringKeywords
from la_neuron.core.settings import Share
from la_neuron.core.signatures import takes
from la_neuron.core.storage.files import refuse_replacing
from la_neuron.core.storage.locations import Location, absolute
from la_neuron.core.storage.s3 import is_remote
from la_neuron.core.validation import Schema, validated
from la_neuron.datasets.export.thresholds import THRESHOLDS_MARK, write_thresholds
from la_neuron.datasets.formats.readers import read_truth
from la_neuron.datasets.formats.truth import TruthSet
from la_neuron.datasets.saved.result_folder import Results
from la_neuron.datasets.saved.saved_run import SavedRun, opened_run
from la_neuron.datasets.scoring.counting import Counting, RunCounts
from la_neuron.datasets.scoring.report import REPORT_MARK, write_counts_report, write_scores_report
from la_neuron.datasets.scoring.scores import RunScores, Scoring


class ScoringOptions(Schema):
    iou: Share = Field(default=0.5, description="the IoU with a true box at which a box counts as right")
    precision: Share | None = Field(default=None, description="choose thresholds for this precision, not the best F1")
    thresholds: str | Path | None = Field(default=None, description="save the thresholds to this file, for `export`")
    report: str | Path | None = Field(default=None, description="write a report to this HTML file")
    images: str | Path | None = Field(default=None, description="the images' folder, if they have moved")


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
    for out, mark in ((chosen.report, REPORT_MARK), (chosen.thresholds, THRESHOLDS_MARK)):
        if out is not None and is_remote(str(out)):
            raise InputError(f"reports and thresholds are written to this machine, not to {out}")
        if out is not None:
            refuse_replacing(Path(absolute(out)), mark)
    return chosen


@takes(ScoringOptions)
def score_results(results: Results, truth: Location, **options: Unpack[ScoringKeywords]) -> RunScores:
    """Each class's precision, recall, F1, AP and best confidence threshold, on the images that `truth` holds."""
    chosen = scoring_options(options)
    with opened_run(results) as run:
        return score_run(run, read_truth(truth, run.class_ids()), chosen)


def score_run(run: SavedRun, truth: TruthSet, options: ScoringOptions) -> RunScores:
    scoring = Scoring(run, truth, options.iou)
    scores = scoring.scores(options.precision)
    if options.thresholds is not None:
        write_thresholds(scores.thresholds, Path(absolute(options.thresholds)))
    if options.report is not None:
        title, out = f"{run.name} against {truth.name}", Path(absolute(options.report))
        write_scores_report(out, title, scoring, scores, options.precision, options.images)
    return scores


def count_results(results: Results, *, report: Location | None = None, images: Location | None = None) -> RunCounts:
    """How much a run found of each class, and how confidently. `report` also shows its most doubtful images."""
    scoring_options({"report": report, "images": images})
    with opened_run(results) as run:
        counting = Counting(run)
    counts = counting.counts()
    if report is not None:
        write_counts_report(Path(absolute(report)), run.name, counting, counts, images)
    return counts
