"""The rounds of prompts that answer one call, and the one result that their replies make."""

from typing import get_args

from la_neuron.errors import SettingsError
from la_neuron.inputs.picture import Picture
from la_neuron.inputs.tiles import Tiling, tile_count
from la_neuron.records import Stats, StopReason
from la_neuron.results.detection import Detection
from la_neuron.results.result import Result
from la_neuron.results.seams import merge_tiles
from la_neuron.results.sightings import Sighting
from la_neuron.tasks.asking import Ask, Reply, Rounds, View
from la_neuron.tasks.coverage import ask_until_answered, label_groups
from la_neuron.tasks.question import Question
from la_neuron.tasks.refining import look_closely
from la_neuron.tasks.settings import Settings

MAX_PROMPTS = 20_000
SINGLE_ANSWER_TASKS = ("ground_single", "ground_gui")

_CUT_OFF = {
    "loop": "the model began to loop, so the answer was stopped there",
    "max_new_tokens": "the answer was cut off at max_new_tokens, so boxes may be missing",
    "cache_full": "the answer was cut off by a full cache, so boxes may be missing. Use tiles or a longer cache_length",
    "deadline": "the answer was cut off at the deadline, so boxes may be missing",
}


def prompt_count(size: tuple[int, int], question: Question, settings: Settings) -> int:
    """How many prompts the first round has."""
    tiles = tile_count(size, settings.tile, settings.tile_overlap) if settings.tile else 1
    return (tiles + (tiles > 1)) * len(label_groups(len(question.labels), settings.labels_per_prompt))


def inquire(picture: Picture, question: Question, settings: Settings) -> Rounds[Result]:
    if (count := prompt_count(picture.size, question, settings)) > MAX_PROMPTS:
        raise SettingsError(
            f"these tiles and labels would take {count:,} prompts, over the limit of {MAX_PROMPTS:,}. "
            "Use larger tiles or fewer labels"
        )
    whole = View(picture, (0, 0, *picture.size))
    tiling = None
    if settings.tile and settings.tile < max(picture.size):
        tiling = Tiling(picture.size, settings.tile, settings.tile_overlap)
    views = [whole, *(View.of(picture, region) for region in (tiling.regions if tiling else []))]
    groups = label_groups(len(question.labels), settings.labels_per_prompt)
    asks = [Ask(view, question, classes) for view in views for classes in groups]
    replies = (yield from ask_until_answered(asks)) if settings.ask_again else (yield asks)

    unanswered = {index for reply in replies for index in reply.unanswered}
    found = [each for reply in replies if not reply.ask.view.is_part for each in reply.detections]
    if tiling:
        found = _with_tiles(found, [reply for reply in replies if reply.ask.view.is_part], tiling, question.task)
    elif settings.refine:
        found, close_replies = yield from look_closely(replies[0])
        replies += close_replies
    result = _result(picture, question, found, replies, unanswered)
    return result.filter(settings.min_confidence, None, settings.drop_whole_image, settings.dedupe_iou)


def _with_tiles(overview: list[Detection], replies: list[Reply], tiling: Tiling, task: str) -> list[Detection]:
    number = {region: index for index, region in enumerate(tiling.regions)}
    sightings = [Sighting(each, number[reply.ask.view.region]) for reply in replies for each in reply.detections]
    found = merge_tiles(sightings, overview, tiling, by_label=task != "detect_text")
    if task in SINGLE_ANSWER_TASKS:
        return sorted(found, key=lambda each: (each.whole_image, each.class_id is None, -(each.confidence or 0)))[:1]
    return found


def _result(
    picture: Picture, question: Question, found: list[Detection], replies: list[Reply], unanswered: set[int]
) -> Result:
    stop_reason = max((reply.stop_reason for reply in replies), key=get_args(StopReason).index)
    names = [question.labels[index].name for index in sorted(unanswered)]
    notices = _shrunk_notices([reply for reply in replies if reply.ask.view.is_part] or replies)
    notices += [_CUT_OFF[stop_reason]] if stop_reason in _CUT_OFF else []
    notices += [f"the model gave no answer for {', '.join(map(repr, names)):.300}"] if names else []
    return Result(
        tuple(found),
        picture.size,
        answer="".join(reply.answer for reply in replies),
        token_ids=[token for reply in replies for token in reply.token_ids],
        stop_reason=stop_reason,
        classes=[label.name for label in question.labels],
        unanswered=names,
        notices=notices,
        tokens=[token for reply in replies for token in reply.tokens],
        stats=sum((reply.stats for reply in replies), Stats()),
        preview=picture.preview(),
    )


def _shrunk_notices(closest: list[Reply]) -> list[str]:
    """One at most."""
    for reply in closest:
        if reply.shrunk_to:
            view = reply.ask.view
            subject, way_out = ("a tile", "smaller tiles") if view.is_part else ("the image", "tiles")
            sizes = "{}×{} to {}×{}".format(*view.picture.size, *reply.shrunk_to)
            return [
                f"{subject} was scaled down from {sizes} to fit the buckets. Boxes are still in the image's own "
                f"pixels. For small objects, use {way_out} or larger buckets"
            ]
    return []
