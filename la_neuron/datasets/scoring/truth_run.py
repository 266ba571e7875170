"""Runs a model on the images of any ground truth, so that its results can be scored as a saved run's are."""

import tempfile
import warnings
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from la_neuron.core.errors import InputError, LaNeuronWarning, SettingsError
from la_neuron.core.queries.tasks import TASKS
from la_neuron.core.storage.locations import Location, absolute, is_file
from la_neuron.datasets.formats.pairing import ImageRef, pair
from la_neuron.datasets.formats.readers import read_truth
from la_neuron.datasets.formats.truth import UNMATCHED_LABEL, TrueImage, TruthSet
from la_neuron.datasets.runs.run import detect_dataset
from la_neuron.datasets.runs.runner import Runner
from la_neuron.datasets.saved.result_file import Line
from la_neuron.datasets.saved.saved_run import opened_run
from la_neuron.datasets.scoring.saved import ScoringOptions, score_run
from la_neuron.datasets.scoring.scores import RunScores
from la_neuron.datasets.sources.listing import MEDIA_SUFFIXES, list_files, resolved

FOLDERS_OF_TRUTH = ("annotations", "labels")  # the images are beside such a folder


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
    found = islice(_image_files(truth, absolute(location), options.images).items(), limit)
    truth.images = [replace(image, name=ref.path, content=None) for ref, image in found]
    with tempfile.TemporaryDirectory(prefix="la-neuron-") as temporary:
        results = str(out) if str(out).endswith(".jsonl") else f"{str(out or temporary).rstrip('/')}/results.jsonl"
        paths = [image.name for image in truth.images]
        errors: list[str] = []

        def note_error(line: Line) -> None:
            errors.extend(filter(None, [line.origin.error]))

        detect_dataset(runner, paths, labels, out=results, task=task, progress=True, on_line=note_error, **settings)
        if errors:
            warnings.warn(f"{len(errors):,} images failed. The first: {errors[0]}", LaNeuronWarning, stacklevel=2)
        with opened_run(results, None if out else "the model's run") as run:
            return score_run(run, truth, options)


def _image_files(truth: TruthSet, where: str, images: Location | None) -> dict[ImageRef, TrueImage]:
    """Where the truth's own paths lead, if all do, and otherwise by name in the images' folder."""
    root = _folder_of_set(where) if images is None else absolute(images).rstrip("/")
    named = {ImageRef(resolved(image.name, root)): image for image in truth.images}
    is_there = (ref.path.lower().endswith(MEDIA_SUFFIXES) and is_file(ref.path) for ref in named)
    is_elsewhere = images is not None and not all(ref.path.startswith(f"{root}/") for ref in named)
    if len(named) == len(truth.images) and not is_elsewhere and all(is_there):
        return named
    try:
        return pair(truth, [ImageRef(each.path) for each in list_files(root)], f"files in {images or root}")
    except InputError as cause:
        raise InputError(f"{cause}. Give the images' own folder with --images") from None


def _folder_of_set(where: str) -> str:
    folder = where.rstrip("/") if Path(where).is_dir() else where.rpartition("/")[0]
    for steps in (1, 2):
        above, name, *_ = *folder.rsplit("/", steps), ""
        if name.lower() in FOLDERS_OF_TRUTH:
            return above
    return folder
