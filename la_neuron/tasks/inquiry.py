"""The rounds of prompts that answer one call: label groups, tiles, second askings and close looks.

An inquiry is a generator. It yields the prompts of a round, which run side by side, and is sent their replies.
"""

import math
from collections.abc import Generator
from typing import TypeVar, get_args

from la_neuron.errors import SettingsError
from la_neuron.inputs.picture import Picture
from la_neuron.inputs.tiles import region_around, tile_count, tile_regions
from la_neuron.records import Stats, StopReason
from la_neuron.results.detection import Detection
from la_neuron.results.result import Result
from la_neuron.results.seams import Sighting, merge_tiles
from la_neuron.tasks.asking import Ask, Reply, View
from la_neuron.tasks.question import Question
from la_neuron.tasks.settings import Settings

MAX_PROMPTS = 20_000
MAX_CLOSE_LOOKS = 32
SINGLE_ANSWER_TASKS = ("ground_single", "ground_gui")

T = TypeVar("T")
Rounds = Generator[list[Ask], list[Reply], T]

_CUT_OFF = {
    "loop": "the model began to loop, so the answer was stopped there",
    "max_new_tokens": "the answer was cut off at max_new_tokens, so boxes may be missing",
    "cache_full": "the answer was cut off by a full cache, so boxes may be missing. Use tiles or a longer cache_length",
    "deadline": "the answer was cut off at the deadline, so boxes may be missing",
}


def prompt_count(size: tuple[int, int], question: Question, settings: Settings) -> int:
    """How many prompts the first round has."""
    tiles = tile_count(size, settings.tile, settings.tile_overlap) if settings.tile else 1
    return (tiles + (tiles > 1)) * len(_label_groups(question, settings))


def inquire(picture: Picture, question: Question, settings: Settings) -> Rounds[Result]:
    size = picture.size
    if (count := prompt_count(size, question, settings)) > MAX_PROMPTS:
        raise SettingsError(
            f"these tiles and labels would take {count:,} prompts, over the limit of {MAX_PROMPTS:,}. "
            "Use larger tiles or fewer labels"
        )
    whole = View(picture, (0, 0, *size))
    regions = tile_regions(size, settings.tile, settings.tile_overlap) if settings.tile else []
    tiles = [View(picture.crop(region), region) for region in regions if region != whole.region]
    groups = _label_groups(question, settings)
    asks = [Ask(view, question, classes) for view in [whole, *tiles] for classes in groups]
    replies, unanswered = yield from _ask_until_answered(asks, settings)
    found = [each for reply in replies if reply.ask.view is whole for each in reply.detections]
    seen_in_detail = [reply for reply in replies if (reply.ask.view is not whole) == bool(tiles)]
    if tiles and settings.tile:
        sightings = [Sighting(each, reply.ask.view.region) for reply in seen_in_detail for each in reply.detections]
        found = merge_tiles(sightings, found, size, settings.tile)
        if question.task in SINGLE_ANSWER_TASKS:
            found = sorted(found, key=lambda each: -(each.confidence or 0))[:1]
    elif settings.refine and replies[0].shrunk_to and found:
        found, seen_in_detail = yield from _look_closely(replies[0], found)
        replies += seen_in_detail
    result = _result(picture, question, found, replies, unanswered, seen_in_detail)
    return result.filter(settings.min_confidence, None, settings.drop_whole_image, settings.dedupe_iou)


def _label_groups(question: Question, settings: Settings) -> list[list[int]]:
    """As few groups as `labels_per_prompt` allows, and of even size."""
    count = len(question.labels)
    groups = max(1, -(-count // settings.labels_per_prompt))
    return [list(range(count * index // groups, count * (index + 1) // groups)) for index in range(groups)]


def _ask_until_answered(asks: list[Ask], settings: Settings) -> Rounds[tuple[list[Reply], set[int]]]:
    replies: list[Reply] = []
    unanswered: set[int] = set()
    while asks:
        round_replies = yield asks
        replies += round_replies
        asks = []
        for reply in round_replies:
            again = _groups_to_ask_again(reply) if settings.ask_again else []
            asks += [Ask(reply.ask.view, reply.ask.question, classes) for classes in again]
            unanswered.update([] if again else reply.unanswered)
    return replies, unanswered


def _groups_to_ask_again(reply: Reply) -> list[list[int]]:
    """Every group is smaller than the one before it, so asking again ends."""
    asked, left = reply.ask.classes, reply.unanswered
    # In a finished answer, a label that matches nothing is probably the missing one, misspelt.
    misspelt = reply.stop_reason == "end" and reply.has_strange_label
    if not left or len(asked) == 1 or misspelt or reply.stop_reason == "deadline":
        return []
    return [left] if len(left) < len(asked) else [left[:1], left[1:]]


def _look_closely(coarse: Reply, found: list[Detection]) -> Rounds[tuple[list[Detection], list[Reply]]]:
    """Asks again about a full-resolution crop around each coarse answer. Where that finds nothing, the coarse stays."""
    assert coarse.shrunk_to
    picture, extent = coarse.ask.view.picture, coarse.shrunk_to  # what fitted the buckets once fits them unscaled
    fitting = [index for index, each in enumerate(found) if _fits(each, extent)][:MAX_CLOSE_LOOKS]
    if not fitting:
        return found, []
    regions = [region_around(_centre(found[index]), extent, picture.size) for index in fitting]
    views = [View(picture.crop(region), region) for region in regions]
    replies = yield [Ask(view, coarse.ask.question, coarse.ask.classes) for view in views]
    refined = list(found)
    for index, reply in zip(fitting, replies, strict=True):
        # With several targets in one crop, each close answer belongs to the coarse one nearest to it.
        own = [each for each in reply.detections if not each.whole_image and _nearest(each, found) is found[index]]
        if own:
            refined[index] = _nearest(found[index], own)
    return refined, replies


def _centre(detection: Detection) -> tuple[float, float]:
    xs, ys = detection.coordinates[0::2], detection.coordinates[1::2]
    return sum(xs) / len(xs), sum(ys) / len(ys)


def _fits(detection: Detection, extent: tuple[int, int]) -> bool:
    place = detection.coordinates
    return place[-2] - place[0] <= 0.9 * extent[0] and place[-1] - place[1] <= 0.9 * extent[1]


def _nearest(detection: Detection, others: list[Detection]) -> Detection:
    return min(others, key=lambda other: math.dist(_centre(detection), _centre(other)))


def _result(
    picture: Picture,
    question: Question,
    found: list[Detection],
    replies: list[Reply],
    unanswered: set[int],
    seen_in_detail: list[Reply],
) -> Result:
    stop_reason = max((reply.stop_reason for reply in replies), key=get_args(StopReason).index)
    names = [question.labels[index].name for index in sorted(unanswered)]
    notices = [_shrunk_notice(reply) for reply in seen_in_detail if reply.shrunk_to][:1]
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


def _shrunk_notice(reply: Reply) -> str:
    assert reply.shrunk_to
    return (
        "the image was scaled down from {}×{} to {}×{} to fit the buckets. Boxes are still in its own pixels. "
        "For small objects, use tiles or larger buckets"
    ).format(*reply.ask.view.picture.size, *reply.shrunk_to)
