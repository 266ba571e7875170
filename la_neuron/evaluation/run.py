"""Runs a model over labelled images in each mode, and gives its speed beside its accuracy."""

import time
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import IO, Annotated, Any

from PIL import Image
from pydantic import Field

from la_neuron.datasets.manifests import resolved
from la_neuron.datasets.storage import Location, absolute, is_file, is_remote, same_file
from la_neuron.datasets.text_files import json_line
from la_neuron.detector import NeuronDetector
from la_neuron.errors import InputError, LaNeuronError, LaNeuronWarning, SettingsError
from la_neuron.evaluation.cases import Case, read_cases
from la_neuron.evaluation.coco_metrics import require_pycocotools
from la_neuron.evaluation.predicting import EVALUATED_TASKS, Trial, plan_trial, predict
from la_neuron.evaluation.scores import Scores, by_set, score
from la_neuron.export.destinations import export_file
from la_neuron.progress import is_interactive, progress_bar
from la_neuron.tasks.settings import read_settings
from la_neuron.validation import Schema, suggestion, validated

MODES = ("fast", "hybrid", "slow")
OFFICIAL_TOKEN_CAP = 4096
OUR_OUTPUT_MARK = b'"confidence": {'


class _Sizes(Schema):
    short_side: Annotated[int, Field(ge=1)] | None
    limit: Annotated[int, Field(ge=1)] | None


class Evaluation:
    """Making one checks the file and the settings, so that a mistake shows before a model is loaded."""

    def __init__(
        self,
        labelled: Location,
        *,
        images: Location | None = None,
        modes: Sequence[str] = MODES,
        task: str | None = None,
        short_side: int | None = None,
        limit: int | None = None,
        out: Location | None = None,
        **settings: Any,
    ) -> None:
        """`images` is the folder that image paths start from; left out, the file's own. `out` gets MODE.jsonl."""
        require_pycocotools()
        self._sizes = validated(_Sizes, {"short_side": short_side, "limit": limit}, SettingsError, "evaluation")
        if task not in (None, *EVALUATED_TASKS):
            raise SettingsError(f"unknown task {task!r:.40}: {suggestion(str(task), list(EVALUATED_TASKS))}")
        modes = [settings["generation_mode"]] if "generation_mode" in settings else modes
        self._settings = {
            mode: {"max_new_tokens": OFFICIAL_TOKEN_CAP, **settings, "generation_mode": mode}
            for mode in ([modes] if isinstance(modes, str) else modes)
        }
        root = absolute(labelled).rpartition("/")[0] if images is None else absolute(images).rstrip("/")
        self._sets = [
            self._trials(cases[: self._sizes.limit], root, task) for cases in by_set(read_cases(labelled, "categories"))
        ]
        if out is not None and is_remote(str(out)):
            raise InputError(f"predictions are written to a local folder, not to {out}")
        self._outputs = {} if out is None else {mode: Path(absolute(out)) / f"{mode}.jsonl" for mode in self._settings}
        if any(same_file(str(path), absolute(labelled)) for path in self._outputs.values()):
            raise InputError(f"the predictions would replace {labelled}. Choose another folder")

    def _trials(self, cases: list[Case], root: str, task: str | None) -> list[Trial]:
        # One task for a set, even where only some of its lines show that it is about pointing.
        task = task or ("point" if any(case.is_pointing for case in cases) else None)
        trials = [plan_trial(case, resolved(case.image_path, root), task) for case in cases]
        for settings in self._settings.values():
            read_settings(trials[0].task, settings)
        if not any(is_file(trial.path) for trial in trials):
            raise InputError(f"none of the images is there, such as {trials[0].path}. Give their folder with --images")
        return trials

    def run(self, detector: NeuronDetector, progress: bool | None = None) -> list[Scores]:
        """Make no other calls on the detector meanwhile."""
        shown = is_interactive() if progress is None else progress
        scores = []
        detector.submit(Image.new("RGB", (56, 56)), "warm-up", max_new_tokens=6).future.result()
        for mode in self._settings:
            with ExitStack() as stack:
                file = None
                if mode in self._outputs:
                    draft = stack.enter_context(export_file(self._outputs[mode], OUR_OUTPUT_MARK))
                    file = stack.enter_context(draft.open("wb"))
                detector.clear_caches()  # or a later mode would be timed on features that an earlier one made
                scores += [self._run_set(detector, trials, mode, file, shown) for trials in self._sets]
        return scores

    def _run_set(
        self, detector: NeuronDetector, trials: list[Trial], mode: str, file: IO[bytes] | None, shown: bool
    ) -> Scores:
        lines, errors = [], []
        started = time.perf_counter()
        outcomes = predict(detector, trials, self._sizes.short_side, self._settings[mode])
        for outcome in progress_bar(outcomes, f"{trials[0].case.dataset_name!r}, {mode}", shown, len(trials)):
            if isinstance(outcome, LaNeuronError):
                errors.append(outcome)
            else:
                lines.append(outcome)
        seconds = time.perf_counter() - started
        if not lines:
            raise errors[0]
        if errors:
            message = f"skipped {len(errors):,} of {len(trials):,} images. The first: {errors[0]}"
            warnings.warn(message, LaNeuronWarning, stacklevel=3)
        if file:
            file.writelines(map(json_line, lines))
        return replace(
            score([Case.model_validate(line) for line in lines]),
            mode=mode,
            skipped=len(errors),
            images_per_second=len(lines) / seconds,
            boxes_per_second=sum(line["raw_response"].count("<box>") for line in lines) / seconds,
        )
