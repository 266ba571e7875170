"""What a caller should know before trusting a result."""

from la_neuron.core.images.sizing import Size
from la_neuron.core.queries.tasks import Task
from la_neuron.core.results.boxes import Detection
from la_neuron.core.results.result import Result
from la_neuron.core.stats import StopReason
from la_neuron.engine.calls.completions import Completion

MOST_NAMED = 3  # things in one notice

_CUT_OFF = {
    "loop": "the model began to loop, so the answer was stopped there",
    "max_new_tokens": "the answer was cut off at max_new_tokens, so boxes may be missing",
    "cache_full": (
        "the answer was cut off by a full KV cache, so boxes may be missing. Use tiles or a longer cache_length, "
        "which on a GPU comes with fewer slots"
    ),
    "deadline": "the answer was cut off at the deadline, so boxes may be missing",
}


def view_notices(
    size: Size, completions: list[Completion], stop_reason: StopReason, missed: list[str], unanswered: list[Completion]
) -> list[str]:
    """Of what the model could not see or did not get to. `missed` names the classes that those prompts left open."""
    is_whole = completions[0].prompt.size == size
    notices = _shrunk_notices(completions, "the image" if is_whole else "the region")
    notices += [_CUT_OFF[stop_reason]] if stop_reason in _CUT_OFF else []
    if missed:
        overview = "the whole image" if is_whole else "the region"
        prompts = [each.prompt for each in unanswered]
        views = [overview if each.view == "overview" else f"the {each.view} {each.region}" for each in prompts]
        where = f" in {_some(views)}" if any(each.prompt.view != "overview" for each in completions) else ""
        notices.append(f"the model gave no answer for {', '.join(map(repr, missed)):.300}{where}")
    return notices


def _shrunk_notices(completions: list[Completion], searched: str) -> list[str]:
    """One at most, and none of the overview if the model also had a closer look."""
    for each in completions:
        is_tile = each.prompt.view == "tile"
        if each.shrunk_to and (is_tile or all(other.prompt.view == "overview" for other in completions)):
            subject, way_out = ("a tile", "smaller tiles") if is_tile else (searched, "tiles or a region")
            sizes = "{}×{} to {}×{}".format(*each.prompt.size, *each.shrunk_to)
            return [
                f"{subject} was scaled down from {sizes} to fit the model's largest input. Boxes are still in the "
                f"image's own pixels. For small objects, use {way_out}"
            ]
    return []


def answer_notices(result: Result, completions: list[Completion], task: Task) -> list[str]:
    """Of what the model wrote, where that was not what it was asked for."""
    notices, strays = [], [each for completion in completions for each in completion.strays]
    if slips := [each for each in strays if not each.whole_image]:
        notices.append(f"the model was asked for points, so its boxes at {places(slips)} were dropped")
    if task.points and len(result.xyxy):
        notices.append("the model was asked for points and gave boxes, which are in xyxy and not in points")
    if any(each.whole_image for completion in completions[:1] for each in completion.strays):
        notices.append("a box over all that was searched is no place to click, so it was dropped")
    if vast := [f"{each.label!r:.60}" for each in result if each.whole_image and not task.reads_text]:
        notices.append(f"a box covers nearly all that was searched, which often means 'none': {_some(vast)}")
    if guesses := [f"{each.spelling!r:.60} for {each.label!r:.60}" for each in result if each.guessed]:
        notices.append(f"the model may have found something else, as it wrote {_some(guesses)}")
    return notices


def places(detections: list[Detection]) -> str:
    return _some([str(tuple(map(round, each.coordinates))) for each in detections])


def _some(things: list[str]) -> str:
    distinct = list(dict.fromkeys(things))
    more = f" and {len(distinct) - MOST_NAMED:,} more" if len(distinct) > MOST_NAMED else ""
    return ", ".join(distinct[:MOST_NAMED]) + more
