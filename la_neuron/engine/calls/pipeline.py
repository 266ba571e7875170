"""The prompts that answer one call, and the one result that their completions make.

A pipeline is a generator: it yields a round of prompts that may run side by side, and is sent their completions.
"""

from collections import defaultdict
from dataclasses import replace
from typing import get_args

from la_neuron.core.errors import SettingsError
from la_neuron.core.images.picture import Picture
from la_neuron.core.images.sizing import Region, Size, moved, size_of, window_in
from la_neuron.core.queries.tasks import TASKS, Task, TaskSpec, label_groups
from la_neuron.core.results.boxes import Detection, as_boxes, coincides, found_twice, without_repeats
from la_neuron.core.results.result import Result
from la_neuron.core.settings import Settings
from la_neuron.core.stats import Stats, StopReason
from la_neuron.engine.calls.completions import Completion, Pipeline, SubPrompt
from la_neuron.engine.calls.crops import Crops
from la_neuron.engine.calls.notices import answer_notices, view_notices
from la_neuron.engine.calls.tiling import TileDetection, Tiling, merge_tiles, tile_count

MAX_PROMPTS = 20_000
ECHO_IOU = 0.8


def prompt_count(size: Size, spec: TaskSpec, settings: Settings) -> int:
    """How many prompts the first round has, if what is searched has this size."""
    tiles = tile_count(size, settings.tile, settings.tile_overlap) if settings.tile else 1
    return (tiles + (tiles > 1)) * len(label_groups(len(spec.labels), settings.labels_per_prompt))


def run_task(picture: Picture, spec: TaskSpec, settings: Settings, unscaled_side: int) -> Pipeline[Result]:
    """`unscaled_side` is that of the largest square that the model sees at full resolution."""
    task, window = TASKS[spec.task], window_in(picture.size, settings.region, picture.name)
    groups = label_groups(len(spec.labels), settings.labels_per_prompt)
    overviews = [SubPrompt(window, "overview", labels) for labels in groups]
    tiling, tiles = _tiled(window, spec, settings)
    completions = yield from _answered(overviews + tiles, spec, settings)
    is_scaled = completions[0].shrunk_to is not None
    if task.looks_closer and is_scaled and not tiling:
        tiling, tiles = _tiled(window, spec, settings.model_copy(update={"tile": unscaled_side}))
        completions += yield from _answered(tiles, spec, settings)

    unanswered = [each for each in completions if each.unanswered]
    found = afar = [found for each in completions if each.prompt.view == "overview" for found in each.detections]
    if tiling:
        found = _with_tiles(afar, [each for each in completions if each.prompt.view == "tile"], tiling, window, task)
    crops = Crops(overviews[0], unscaled_side)
    if task.looks_closer and tiling:
        found = yield from crops.elements(found, afar)
    elif settings.refine and is_scaled:
        found = yield from crops.refined(found)
    completions, unanswered = completions + crops.completions, unanswered + crops.unanswered(found)
    if task.on_screen and settings.region and completions[0].strays and not found:  # an element can fill a region
        unanswered.append(replace(completions[0], unanswered=overviews[0].labels))
    result = _result(picture, spec, without_repeats(found), completions, unanswered)
    if not task.looks_closer:  # a doubtful match is what keeps an agent from a wrong click
        result = result.filter(settings.min_confidence, None, settings.drop_whole_image, settings.dedupe_iou)
    return replace(result, notices=result.notices + crops.notices + answer_notices(result, completions, task))


def _tiled(window: Region, spec: TaskSpec, settings: Settings) -> tuple[Tiling | None, list[SubPrompt]]:
    size = size_of(window)
    if (count := prompt_count(size, spec, settings)) > MAX_PROMPTS:
        raise SettingsError(
            f"these tiles and labels would take {count:,} prompts, over the limit of {MAX_PROMPTS:,}. "
            "Use larger tiles or fewer labels"
        )
    if not settings.tile or settings.tile >= max(size):
        return None, []
    tiling = Tiling(size, settings.tile, settings.tile_overlap)
    groups = label_groups(len(spec.labels), settings.labels_per_prompt)
    return tiling, [SubPrompt(moved(each, *window[:2]), "tile", labels) for each in tiling.regions for labels in groups]


def _answered(prompts: list[SubPrompt], spec: TaskSpec, settings: Settings) -> Pipeline[list[Completion]]:
    completions = (yield from retry_missing_labels(prompts)) if settings.ask_again else (yield prompts)
    return _each_object_once(completions, spec)


def retry_missing_labels(prompts: list[SubPrompt]) -> Pipeline[list[Completion]]:
    """A completion for every prompt and retry. Each lists as unanswered only the labels that were given up on."""
    attempts: list[list[Completion]] = [[] for _ in prompts]  # for each first prompt
    pending = list(zip(attempts, prompts, strict=True))
    while pending:
        completions = yield [prompt for _, prompt in pending]
        asked, pending = pending, []
        for (attempt, prompt), completion in zip(asked, completions, strict=True):
            again = _groups_to_retry(completion)
            attempt.append(replace(completion, unanswered=[]) if again else completion)
            pending += [(attempt, replace(prompt, labels=labels)) for labels in again]
    return [completion for each in attempts for completion in (_without_echoes(each) if len(each) > 1 else each)]


def _groups_to_retry(completion: Completion) -> list[list[int]]:
    """Every group is smaller than the one before it, so retrying ends."""
    asked, left = completion.prompt.labels, completion.unanswered
    if not left or len(asked) == 1 or completion.stop_reason == "deadline":
        return []
    return [left] if len(left) < len(asked) else [left[:1], left[1:]]


def _without_echoes(attempts: list[Completion]) -> list[Completion]:
    """A box that came under a garbled label may come again. The one with a class stays, or else the first."""
    cleaned = []
    for at, completion in enumerate(attempts):
        earlier = [each for other in attempts[:at] for each in other.detections]
        later = [each for other in attempts[at + 1 :] for each in other.detections if each.class_id is not None]
        rivals = as_boxes(earlier + later)
        own = [
            each
            for each in completion.detections
            if each.class_id is not None or not coincides(each, rivals, ECHO_IOU).any()
        ]
        cleaned.append(replace(completion, detections=own))
    return cleaned


def _each_object_once(completions: list[Completion], spec: TaskSpec) -> list[Completion]:
    """A class that has several phrases, or that the model spells in several ways, may list an object several times."""
    lists: dict[Region, dict[Detection, object]] = defaultdict(dict)
    for number, completion in enumerate(completions):
        for each in completion.detections:
            has_phrases = each.class_id is not None and len(spec.classes[each.class_id].phrases) > 1
            lists[completion.prompt.region][each] = (number, completion.lists[each]) if has_phrases else each.spelling
    sizes = {each.prompt.region: each.prompt.size for each in completions}
    twice = {region: found_twice(lists[region], size) for region, size in sizes.items()}
    return [
        replace(each, detections=[found for found in each.detections if found not in twice[each.prompt.region]])
        for each in completions
    ]


def _with_tiles(
    overview: list[Detection], completions: list[Completion], tiling: Tiling, window: Region, task: Task
) -> list[Detection]:
    left, top = window[:2]  # the tiling is in the window's own pixels
    number = {moved(region, left, top): index for index, region in enumerate(tiling.regions)}
    seen = [
        TileDetection(found.moved(-left, -top), number[each.prompt.region])
        for each in completions
        for found in each.detections
    ]
    tiling.searched[[number[each.prompt.region] for each in completions if each.stop_reason == "deadline"]] = False
    overview = [each.moved(-left, -top) for each in overview]
    merged = merge_tiles(seen, overview, tiling, by_label=task.query is not None)
    found = [each.moved(left, top) for each in merged]
    if task.single_answer:
        return sorted(found, key=lambda each: (each.whole_image, each.class_id is None, -(each.confidence or 0)))[:1]
    return found


def _result(
    picture: Picture,
    spec: TaskSpec,
    found: list[Detection],
    completions: list[Completion],
    unanswered: list[Completion],
) -> Result:
    stop_reason = max((each.stop_reason for each in completions), key=get_args(StopReason).index)
    missed = {spec.labels[index].class_id for each in unanswered for index in each.unanswered}
    names = [spec.classes[index].name for index in sorted(missed)]
    return Result(
        tuple(found),
        picture.size,
        answer="".join(each.answer for each in completions),
        token_ids=[token for each in completions for token in each.token_ids],
        stop_reason=stop_reason,
        classes=[each.name for each in spec.classes],
        unanswered=names,
        notices=picture.notices + view_notices(picture.size, completions, stop_reason, names, unanswered),
        tokens=[token for each in completions for token in each.tokens],
        stats=sum((each.stats for each in completions if each.stats), Stats()),
        preview=picture.preview(),
        category_ids=[each.id for each in spec.classes if each.id is not None],
        spare_categories={each.id: each.name for each in spec.categories if each.id is not None and not each.phrases},
    )
