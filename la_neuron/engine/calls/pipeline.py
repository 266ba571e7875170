"""The prompts that answer one call, and the one result that their completions make.

A pipeline is a generator: it yields a round of prompts that may run side by side, and is sent their completions.
"""

import math
from collections import defaultdict
from collections.abc import Generator
from dataclasses import dataclass, field, replace
from typing import TypeVar, get_args

from la_neuron.core.errors import SettingsError
from la_neuron.core.images.picture import Picture
from la_neuron.core.images.sizing import Region, Size, moved, size_of, window_in
from la_neuron.core.queries.tasks import TASKS, TaskSpec, label_groups
from la_neuron.core.results.boxes import Detection, TokenDetail, as_boxes, coincides, found_twice, without_repeats
from la_neuron.core.results.matching import matching_phrases
from la_neuron.core.results.parsing import AnswerParser
from la_neuron.core.results.result import Result
from la_neuron.core.settings import Settings
from la_neuron.core.stats import Stats, StopReason
from la_neuron.engine.calls.tiling import TileDetection, Tiling, merge_tiles, region_around, tile_count
from la_neuron.engine.checkpoint.config import SpecialTokens
from la_neuron.engine.checkpoint.source import ModelSource
from la_neuron.engine.decoding.sequence import Committed
from la_neuron.engine.loop.request import EngineRequest

MAX_PROMPTS = 20_000
ECHO_IOU = 0.8
TILES_NAMED = 3  # in a notice
MAX_REFINED = 32  # detections, each of which costs a prompt
LARGEST_REFINED = 0.9  # of a crop's side: a larger box might be cut by it

_CUT_OFF = {
    "loop": "the model began to loop, so the answer was stopped there",
    "max_new_tokens": "the answer was cut off at max_new_tokens, so boxes may be missing",
    "cache_full": (
        "the answer was cut off by a full KV cache, so boxes may be missing. Use tiles or a longer cache_length, "
        "which on a GPU comes with fewer slots"
    ),
    "deadline": "the answer was cut off at the deadline, so boxes may be missing",
}


@dataclass(frozen=True)
class SubPrompt:
    """Some of a call's labels, asked about the whole image or its `region`, a tile or a crop. It holds no pixels."""

    region: Region  # in the whole image's pixels
    is_part: bool  # a tile or a crop
    labels: list[int]  # indices into `TaskSpec.labels`

    @property
    def size(self) -> Size:
        return size_of(self.region)


@dataclass(frozen=True)
class Completion:
    prompt: SubPrompt
    stop_reason: StopReason
    unanswered: list[int]
    detections: list[Detection] = field(default_factory=list)  # in the whole image's pixels
    lists: dict[Detection, int] = field(default_factory=dict)  # see `AnswerParser.lists`
    answer: str = ""
    token_ids: list[int] = field(default_factory=list)
    tokens: list[TokenDetail] = field(default_factory=list)
    steps: list[tuple[bool, int]] = field(default_factory=list)  # see `Sequence.steps`
    shrunk_to: Size | None = None
    stats: Stats | None = None
    span: tuple[float, float] = (0, 0)  # from getting a slot to the end, on the clock of time.monotonic

    @classmethod
    def not_run(cls, prompt: SubPrompt) -> "Completion":
        return cls(prompt, "deadline", prompt.labels)


_Outcome = TypeVar("_Outcome")
Pipeline = Generator[list[SubPrompt], list[Completion], _Outcome]


def prompt_count(size: Size, spec: TaskSpec, settings: Settings) -> int:
    """How many prompts the first round has, if what is searched has this size."""
    tiles = tile_count(size, settings.tile, settings.tile_overlap) if settings.tile else 1
    return (tiles + (tiles > 1)) * len(label_groups(len(spec.labels), settings.labels_per_prompt))


def run_task(picture: Picture, spec: TaskSpec, settings: Settings) -> Pipeline[Result]:
    window = window_in(picture.size, settings.region, picture.name)
    size = size_of(window)
    if (count := prompt_count(size, spec, settings)) > MAX_PROMPTS:
        raise SettingsError(
            f"these tiles and labels would take {count:,} prompts, over the limit of {MAX_PROMPTS:,}. "
            "Use larger tiles or fewer labels"
        )
    tiling = Tiling(size, settings.tile, settings.tile_overlap) if settings.tile and settings.tile < max(size) else None
    groups = label_groups(len(spec.labels), settings.labels_per_prompt)
    tiles = [moved(region, *window[:2]) for region in tiling.regions] if tiling else []
    prompts = [SubPrompt(window, False, labels) for labels in groups]
    prompts += [SubPrompt(region, True, labels) for region in tiles for labels in groups]
    completions = (yield from retry_missing_labels(prompts)) if settings.ask_again else (yield prompts)
    completions = _each_object_once(completions, spec)

    unanswered = [each for each in completions if each.unanswered]  # before any crops, whose silence means nothing
    found = [detection for each in completions if not each.prompt.is_part for detection in each.detections]
    if tiling:
        found = _with_tiles(found, [each for each in completions if each.prompt.is_part], tiling, window, spec.task)
    elif settings.refine:
        found, of_crops = yield from refine_on_crops(completions[0])
        completions += of_crops
    result = _result(picture, spec, without_repeats(found), completions, unanswered)
    return result.filter(settings.min_confidence, None, settings.drop_whole_image, settings.dedupe_iou)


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


def refine_on_crops(coarse: Completion) -> Pipeline[tuple[list[Detection], list[Completion]]]:
    """Asks again about a full-resolution crop around each answer. Where that finds nothing, the coarse one stays."""
    found, extent = coarse.detections, coarse.shrunk_to  # what fitted the buckets once fits them unscaled
    if not extent or not (chosen := [each for each in found if _fits(each, extent)][:MAX_REFINED]):
        return found, []
    regions = [region_around(each.centre, extent, coarse.prompt.region) for each in chosen]
    completions = yield [SubPrompt(region, True, coarse.prompt.labels) for region in regions]
    refined = {}
    for rough, completion in zip(chosen, completions, strict=True):
        close = [each for each in completion.detections if each.class_id is not None and not each.whole_image]
        # With several targets in one crop, each close answer belongs to the coarse one nearest to it.
        if own := [each for each in close if each.is_point == rough.is_point and _nearest(each, found) == rough]:
            refined[rough] = _nearest(rough, own)
    return [refined.get(each, each) for each in found], completions


def _fits(detection: Detection, extent: Size) -> bool:
    place = detection.coordinates
    return all(place[axis - 2] - place[axis] <= LARGEST_REFINED * extent[axis] for axis in (0, 1))


def _nearest(detection: Detection, others: list[Detection]) -> Detection:
    return min(others, key=lambda other: math.dist(detection.centre, other.centre))


def _with_tiles(
    overview: list[Detection], completions: list[Completion], tiling: Tiling, window: Region, task: str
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
    merged = merge_tiles(seen, overview, tiling, by_label=TASKS[task].query is not None)
    found = [each.moved(left, top) for each in merged]
    if TASKS[task].single_answer:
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
    is_whole = completions[0].prompt.size == picture.size
    closest = [each for each in completions if each.prompt.is_part] or completions
    notices = picture.notices + _shrunk_notices(closest, "the image" if is_whole else "the region")
    notices += [_CUT_OFF[stop_reason]] if stop_reason in _CUT_OFF else []
    if names:
        overview = "the whole image" if is_whole else "the region"
        where = _where([each.prompt for each in unanswered], overview) if closest[0].prompt.is_part else ""
        notices.append(f"the model gave no answer for {', '.join(map(repr, names)):.300}{where}")
    return Result(
        tuple(found),
        picture.size,
        answer="".join(each.answer for each in completions),
        token_ids=[token for each in completions for token in each.token_ids],
        stop_reason=stop_reason,
        classes=[each.name for each in spec.classes],
        unanswered=names,
        notices=notices,
        tokens=[token for each in completions for token in each.tokens],
        stats=sum((each.stats for each in completions if each.stats), Stats()),
        preview=picture.preview(),
        category_ids=[each.id for each in spec.classes if each.id is not None],
        spare_categories={each.id: each.name for each in spec.categories if each.id is not None and not each.phrases},
    )


def _where(prompts: list[SubPrompt], overview: str) -> str:
    places = [f"the tile {each.region}" if each.is_part else overview for each in prompts]
    places = list(dict.fromkeys(places))
    more = f" and {len(places) - TILES_NAMED:,} more tiles" if len(places) > TILES_NAMED else ""
    return f" in {', '.join(places[:TILES_NAMED])}{more}"


def _shrunk_notices(closest: list[Completion], searched: str) -> list[str]:
    """One at most."""
    for each in closest:
        if each.shrunk_to:
            subject, way_out = ("a tile", "smaller tiles") if each.prompt.is_part else (searched, "tiles, a region")
            sizes = "{}×{} to {}×{}".format(*each.prompt.size, *each.shrunk_to)
            return [
                f"{subject} was scaled down from {sizes} to fit the model's largest input. Boxes are still in the "
                f"image's own pixels. For small objects, use {way_out} or a larger input (buckets or max_patches)"
            ]
    return []


class AnswerReader:
    """Reads tokens, not text, so a label that spells a special token cannot pass for one."""

    def __init__(self, prompt: SubPrompt, spec: TaskSpec, source: ModelSource) -> None:
        special = SpecialTokens(source.config)
        self._prompt, self._spec, self._tokenizer = prompt, spec, source.tokenizer
        self._markup_ids, self._coordinates = set(special.structural) - {special.none}, special.coordinates
        self._parser = AnswerParser(prompt.size)
        self._text: list[int] = []  # decoded together, as one character may span tokens
        self._given: set[tuple[str, tuple[float, ...]]] = set()
        self._lists: dict[Detection, int] = {}

    def read(self, tokens: list[Committed]) -> list[Detection]:
        """The detections that these further tokens complete."""
        known = len(self._parser.detections)
        for each in tokens:
            if each.token not in self._markup_ids and each.token not in self._coordinates:
                self._text.append(each.token)
                continue
            if self._text:
                self._parser.text(self._tokenizer.decode(self._text))
                self._text = []
            self._parser.markup(self._tokenizer.decode([each.token]), each.support, each.sharpness)
        found = self._parser.detections[known:]
        labels = {spelling: self._labels_meant(spelling) for spelling in {each.spelling for each in found}}
        new = []
        for detection, number in zip(found, self._parser.lists[known:], strict=True):
            placed = self._placed(detection, labels[detection.spelling])
            if (placed.label, placed.coordinates) not in self._given:
                self._given.add((placed.label, placed.coordinates))
                self._lists[placed] = number
                new.append(placed)
        return new

    def completion(self, request: EngineRequest) -> Completion:
        """Call it on a fresh reader: the loop guard may have taken back tokens that were streamed."""
        sequence, image = request.sequence, request.prompt.images[0][1]
        assert sequence.stop_reason and request.ended_at
        detections, token_ids = self.read(sequence.answer), [each.token for each in sequence.answer]
        answered = {index for spelling in self._parser.answered for index in self._labels_meant(spelling)}
        detailed = [(e.token, e.probability, e.alternatives) for e in sequence.answer if e.probability is not None]
        return Completion(
            self._prompt,
            sequence.stop_reason,
            unanswered=[index for index in self._prompt.labels if index not in answered],
            detections=detections,
            lists=self._lists,
            answer=self._tokenizer.decode(token_ids),
            token_ids=token_ids,
            tokens=[self._detail(*each) for each in detailed],
            steps=sequence.steps,
            shrunk_to=(image.pixels.shape[1], image.pixels.shape[0]) if image.shrunk else None,
            stats=sequence.stats,
            span=(request.started_at or request.ended_at, request.ended_at),
        )

    def _labels_meant(self, spelling: str) -> list[int]:
        """Of this prompt's labels. They are all one class's, or there is none."""
        asked, labels = self._prompt.labels, self._spec.labels
        if TASKS[self._spec.task].query != "labels":  # one phrase has every box, whatever the model calls it
            return asked
        meant = [asked[at] for at in matching_phrases(spelling, [labels[index].phrase for index in asked])]
        return meant if len({labels[index].class_id for index in meant}) == 1 else []

    def _placed(self, detection: Detection, labels: list[int]) -> Detection:
        if labels:
            class_id = self._spec.labels[labels[0]].class_id
            detection = replace(detection, label=self._spec.classes[class_id].name, class_id=class_id)
        return detection.moved(*self._prompt.region[:2])

    def _detail(self, token: int, probability: float, others: tuple[tuple[int, float], ...] = ()) -> TokenDetail:
        alternatives = tuple(self._detail(*other) for other in others)
        return TokenDetail(token, self._tokenizer.decode([token]), probability, alternatives)
