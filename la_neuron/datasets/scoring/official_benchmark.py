"""Asks a model about labelled images as the official evaluation does, and gives its speed beside its accuracy."""

import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import IO, Annotated, Any

from PIL import Image
from pydantic import Field
from typing_extensions import Unpack

from la_neuron.core.base_call import in_order, warn_notices
from la_neuron.core.errors import ImageError, InputError, LaNeuronError, LaNeuronWarning, PromptError, SettingsError
from la_neuron.core.images.picture import Picture
from la_neuron.core.images.reading import Decoded, open_file, opened, orientation, refuse_oversized
from la_neuron.core.keywords import SettingsKeywords
from la_neuron.core.progress import is_interactive, progress_bar
from la_neuron.core.queries.tasks import TASKS, TaskSpec, parse_query, parse_settings
from la_neuron.core.queries.wording import LABEL_SEPARATOR, raw_wording, written
from la_neuron.core.results.result import Result
from la_neuron.core.settings import Settings
from la_neuron.core.signatures import takes
from la_neuron.core.storage.files import same_file
from la_neuron.core.storage.locations import Location, absolute, is_file, local_copy
from la_neuron.core.storage.publishing import check_replaceable, publishing
from la_neuron.core.storage.s3 import is_remote
from la_neuron.core.storage.text import json_line
from la_neuron.core.validation import Schema, suggestion, validated
from la_neuron.datasets.formats.official_evaluation import SCREENSPOT, Case, by_set, is_pointing, read_cases
from la_neuron.datasets.runs.runner import FAULTS_OF_THE_RUN, PICTURES_PER_SLOT
from la_neuron.datasets.scoring.official_metrics import ACCURACY_TASKS, Scores, read_annotations, score
from la_neuron.datasets.sources.listing import resolved
from la_neuron.engine.calls.call import Call
from la_neuron.engine.detector import NeuronDetector

TEXT_SETS = ("TotalText", "SROIE", "IC15", "HierText")
CLASS_BY_CLASS_POINTING_SETS = ("COCO", "LVIS_fullval", "VisDrone")
PHRASE_TASKS = {"HumanRef": "detect", "RefCOCOg_test": "ground_single", "RefCOCOg_val": "ground_single"}

TOKEN_CAP = 8192
SHORT_TOKEN_CAP = 4096  # for the boxes of COCO and LVIS, and for ScreenSpot

EVALUATED_TASKS = [name for name, task in TASKS.items() if task.query in ("labels", "phrase", None)]
MODES = ("fast", "hybrid", "slow")
# Every other turn undoes itself.
TURNS_BACK = {
    Image.Transpose.ROTATE_90: Image.Transpose.ROTATE_270,
    Image.Transpose.ROTATE_270: Image.Transpose.ROTATE_90,
}


@dataclass(frozen=True)
class Prompts:
    task: str
    specs: list[TaskSpec]
    token_cap: int
    kept_lengths: tuple[int, ...]  # of the predictions that are saved: 2 for points, 4 for boxes


def plan_prompts(case: Case, pointing: bool, task: str | None = None) -> Prompts:
    """`task` replaces the official prompts by that task's own."""
    name = case.dataset_name
    is_coco_boxes = name.lower().startswith(("coco", "lvis")) and not (task == "point" if task else pointing)
    cap = SHORT_TOKEN_CAP if is_coco_boxes or name.lower().startswith("screenspot") else TOKEN_CAP
    entries = [each for each in case.categories or [] if each.strip()]
    split = list(dict.fromkeys(part.strip() for each in entries for part in each.split(",") if part.strip()))
    reads_text = task == "detect_text" if task else name in TEXT_SETS and not pointing
    if not split and not reads_text:
        raise PromptError(f"the line for {case.image_path} has no categories. List what to find under that key")
    if task:
        entries = list(dict.fromkeys(map(str.strip, entries)))
        queries: list[Any] = [None] if reads_text else [entries] if task == "detect" else entries
        return Prompts(task, [parse_query(task, query) for query in queries], cap, (2,) if task == "point" else (4,))
    if name == SCREENSPOT:
        return Prompts("point", [_joined("point", entries)], cap, (2, 4))
    if pointing and name in CLASS_BY_CLASS_POINTING_SETS:
        return Prompts("point", [_joined("point", [each]) for each in split], cap, (2,))
    if pointing:
        return Prompts("point", [_joined("point", split)], cap, (2, 4))
    kept = (2, 4) if case.task_name in ACCURACY_TASKS else (4,)
    if reads_text:  # the categories come after the full stop, and get another
        wording = raw_wording(f"{TASKS['detect_text'].opening}.{', '.join(split)}.")
        return Prompts("detect_text", [TaskSpec("detect_text", fixed_wording=wording)], cap, kept)
    if name in PHRASE_TASKS:
        return Prompts(PHRASE_TASKS[name], [_joined(PHRASE_TASKS[name], split)], cap, kept)
    return Prompts("detect", [_joined("detect", entries if is_coco_boxes else split, "</c>")], cap, kept)


def _joined(task: str, categories: list[str], separator: str = ", ") -> TaskSpec:
    """With classes where those give this very prompt. Otherwise it is written out, and boxes get the model's labels."""
    prompt = f"{TASKS[task].opening}{separator.join(categories)}."
    has_classes = len(categories) == 1 or separator == LABEL_SEPARATOR.spelling
    if has_classes and not any(LABEL_SEPARATOR.spelling in each for each in categories):
        with suppress(PromptError):
            spec = parse_query(task, categories if task == "detect" else categories[0])
            if prompt_text(spec) == prompt:
                return spec
    return TaskSpec(task, fixed_wording=raw_wording(prompt))


def prompt_text(spec: TaskSpec) -> str:
    return written(spec.wording(list(range(len(spec.labels)))))


@dataclass(frozen=True)
class Trial:
    case: Case
    path: str
    prompts: Prompts


def predict(
    detector: NeuronDetector, trials: Sequence[Trial], short_side: int | None, settings: Mapping[str, Any]
) -> Iterator[dict[str, Any] | LaNeuronError]:
    """In order, each trial's output line, or why it has none."""

    def calls() -> Iterator[tuple[float, Call | LaNeuronError]]:
        for trial in trials:
            try:
                picture, scale = _picture(trial.path, short_side)
            except ImageError as error:
                yield from [(1.0, error)] * len(trial.prompts.specs)
            else:
                capped = {"max_new_tokens": trial.prompts.token_cap, **settings}
                yield from ((scale, detector.submit(picture, spec, **capped)) for spec in trial.prompts.specs)

    with closing(in_order(calls(), PICTURES_PER_SLOT * detector.engine.slots)) as outcomes:
        for trial in trials:
            scales, results = zip(*islice(outcomes, len(trial.prompts.specs)), strict=True)
            error = next((each for each in results if isinstance(each, LaNeuronError)), None)
            if isinstance(error, FAULTS_OF_THE_RUN):
                raise error
            yield error or _output_line(trial, [warn_notices(each) for each in results], scales[0])


def _picture(path: str, short_side: int | None) -> tuple[Picture, float]:
    """And the factor that it was resized by. It is not turned upright, as the truth is in its stored pixels."""
    with local_copy(path) as copy, open_file(copy, path) as file:
        picture = _unturned(file.read(), path)
    if not short_side:
        return picture, 1.0
    scale = short_side / min(picture.size)
    width, height = (max(short_side, int(side * scale)) for side in picture.size)
    refuse_oversized((width, height), f"{path}, resized to that short side,")
    resized = picture.upright.resize((width, height), Image.Resampling.BILINEAR)
    return Picture(Decoded(resized, picture.notices), path), scale


def _unturned(data: bytes, path: str) -> Picture:
    """Read as any image is, and then turned back. Pillow itself turns a TIFF, so the official code sees it upright."""
    picture, turn = Picture(data, path), None
    with suppress(ImageError), opened(data, path) as image:  # another library may read what Pillow cannot
        turn = None if image.format == "TIFF" else orientation(image)
    if turn is None:
        return picture
    message = "an image has an EXIF orientation, which evaluation ignores, as the official code does"
    warnings.warn(message, LaNeuronWarning, stacklevel=2)
    return Picture(Decoded(picture.upright.transpose(TURNS_BACK.get(turn, turn)), picture.notices), path)


def _output_line(trial: Trial, results: list[Result], scale: float) -> dict[str, Any]:
    places: dict[str, list[list[float]]] = {}
    confidence: dict[str, list[float | None]] = {}
    for result in results:
        for each in result:
            # A phrase's answer is that phrase's, however the model spells it.
            label = result.classes[0] if len(result.classes) == 1 else each.label
            if label and len(each.coordinates) in trial.prompts.kept_lengths:
                axes = zip(each.coordinates, result.image_size * 2, strict=False)
                places.setdefault(label, []).append([min(at, side - 1) / scale for at, side in axes])
                confidence.setdefault(label, []).append(each.confidence)
    return trial.case.as_official_line() | {
        "extracted_predictions": places,
        "question": " | ".join(map(prompt_text, trial.prompts.specs)),
        "raw_response": "\n".join(result.answer for result in results),
        "confidence": confidence,
    }


class _Sizes(Schema):
    short_side: Annotated[int, Field(ge=1)] | None
    limit: Annotated[int, Field(ge=1)] | None


class Evaluation:
    """Making one checks the file and the settings, so that a mistake shows before a model is loaded."""

    @takes(Settings)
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
        annotations: Location | None = None,
        **settings: Unpack[SettingsKeywords],
    ) -> None:
        """`images` is the folder that image paths start from; left out, the file's own. `out` gets MODE.jsonl.

        `annotations` is a COCO or LVIS annotation file, which COCO F1 and AP are then scored against.
        """
        self._sizes = validated(_Sizes, {"short_side": short_side, "limit": limit}, SettingsError, "evaluation")
        if task not in (None, *EVALUATED_TASKS):
            raise SettingsError(f"unknown task {task!r:.40}: {suggestion(str(task), EVALUATED_TASKS)}")
        if settings.get("region") is not None:
            raise SettingsError("the official evaluation scores whole images. Leave region out")
        modes = [settings["generation_mode"]] if "generation_mode" in settings else modes
        self._settings = {
            mode: {**settings, "generation_mode": mode} for mode in ([modes] if isinstance(modes, str) else modes)
        }
        root = absolute(labelled).rpartition("/")[0] if images is None else absolute(images).rstrip("/")
        sets = [cases[: self._sizes.limit] for cases in by_set(read_cases(labelled, "categories"))]
        self._sets = [self._trials(cases, root, task) for cases in sets]
        self._annotations = read_annotations(annotations, [] if task == "point" else sets)
        if out is not None and is_remote(str(out)):
            raise InputError(f"predictions are written to a local folder, not to {out}")
        self._outputs = {} if out is None else {mode: Path(absolute(out)) / f"{mode}.jsonl" for mode in self._settings}
        if any(same_file(str(path), absolute(labelled)) for path in self._outputs.values()):
            raise InputError(f"the predictions would replace {labelled}. Choose another folder")
        for path in self._outputs.values():
            check_replaceable(path)

    def _trials(self, cases: list[Case], root: str, task: str | None) -> list[Trial]:
        pointing = is_pointing(cases)
        trials = [Trial(case, resolved(case.image_path, root), plan_prompts(case, pointing, task)) for case in cases]
        for settings in self._settings.values():
            parse_settings(trials[0].prompts.task, settings)
        if not any(is_file(trial.path) for trial in trials):
            raise InputError(f"none of the images was found, such as {trials[0].path}. Give their folder with --images")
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
                    file = stack.enter_context(stack.enter_context(publishing(self._outputs[mode])).path.open("wb"))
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
            score([Case.model_validate(line) for line in lines], self._annotations, whole=not self._sizes.limit),
            mode=mode,
            skipped=len(errors),
            images_per_second=len(lines) / seconds,
            boxes_per_second=sum(line["raw_response"].count("<box>") for line in lines) / seconds,
        )
