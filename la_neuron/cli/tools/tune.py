"""Finds the buckets that take the least estimated time on a sample of a user's requests, within a budget of graphs."""

import random
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice

import numpy as np

from la_neuron.cli.tools.cost import LeastCost, decode_seconds, pass_seconds, prompt_graphs
from la_neuron.core.errors import ImageError, InputError, LaNeuronWarning, MissingPackageError, SettingsError
from la_neuron.core.images.pages import open_pages
from la_neuron.core.images.picture import Picture
from la_neuron.core.images.sizing import PATCHES_PER_TOKEN, Size, fitted_patches, written_size
from la_neuron.core.queries.tasks import TaskSpec, label_groups
from la_neuron.core.settings import Paging, Settings
from la_neuron.core.storage.locations import local_copy
from la_neuron.datasets.sources.listing import list_files
from la_neuron.engine.artifact.manifest import Build
from la_neuron.engine.checkpoint.config import MAX_SEQUENCE, STEP_ROWS, WINDOW
from la_neuron.engine.checkpoint.tokenizer import Tokenizer
from la_neuron.engine.graphs import TILE, Graph, GraphPlan, UnpaddedPlan, round_up
from la_neuron.engine.profiles import Profile
from la_neuron.engine.prompts import PromptBuilder, common_length

AXES = ("patches", "context_rows", "cache_length")
MAX_CONTEXT_ROWS = 1024  # a longer prefill chunk would keep running requests waiting, and is slow to compile
USUAL_ROWS = {16, 32, 64, 128, 256, 512}
CPU_MULTIPLES = {"patches": PATCHES_PER_TOKEN, "context_rows": 16, "cache_length": 64}
MOST_CANDIDATES = 48
TYPICAL_STEPS = 8
LOOKAHEAD_ROWS = 32  # the most that eight requests can each have
WORTHWHILE = 0.002  # of the time: a graph that saves less is not worth its compile

MOST_IMAGES = 500
MOST_PARTS_READ = 5000  # shared among the files, as a frame must be decoded to be counted


@dataclass(frozen=True)
class Sampled:
    """An image's first prompt, or all its further `prompts`, which reuse its features and `reused` of its tokens."""

    patches: int
    tokens: int
    reused: int = 0
    prompts: int = 1


class Tuner:
    def __init__(self, build: Build, sample: list[Sampled]) -> None:
        self._build = build
        self._sample = Counter(sample)
        self._least = LeastCost(build)
        self._multiples = dict.fromkeys(AXES, TILE) if build.chip else CPU_MULTIPLES
        self._seconds = lru_cache(maxsize=None)(self._graph_seconds)

    def _graph_seconds(self, graph: Graph) -> float:
        return pass_seconds(graph, self._least.of(graph), self._build)

    def _total(self, plan: GraphPlan, measure: Callable[[Graph], float]) -> float:
        def of(each: Sampled) -> float:
            vision = [] if each.reused else [plan.vision(each.patches)]
            before = sum(map(measure, [*vision, *prompt_graphs(plan, each.tokens, each.reused, each.prompts)]))
            return before + decode_seconds(plan, measure, 1, each.tokens + WINDOW * TYPICAL_STEPS, TYPICAL_STEPS)

        return sum(count * of(each) for each, count in self._sample.items())

    def seconds(self, profile: Profile) -> float:
        """An estimate for the whole sample, one request at a time."""
        return self._total(GraphPlan(profile), self._seconds)

    def fits(self, profile: Profile) -> bool:
        """Whether that profile would take the sample's images at the same size."""
        return all(each.patches <= profile.patches[-1] and each.tokens <= profile.prompt_room for each in self._sample)

    def padding(self, profile: Profile) -> float:
        """The operations that padding adds to the sample, as a share of those without it."""
        plans = GraphPlan(profile), UnpaddedPlan(profile)
        padded, exact = (self._total(plan, lambda graph: self._least.of(graph).operations) for plan in plans)
        return padded / exact - 1

    def best_profile(self, budget: int, slots: int, answer_tokens: int) -> Profile:
        """Adds the bucket that saves most for its graphs, moves each to its best place, and repeats."""
        needed = max(each.tokens for each in self._sample) + answer_tokens + STEP_ROWS
        longest = min(MAX_SEQUENCE, round_up(needed, self._multiples["cache_length"]))
        profile = Profile(
            patches=(round_up(max(each.patches for each in self._sample), self._multiples["patches"]),),
            context_rows=(min(128, longest),),
            cache_length=(longest,),
            slots=slots,
            answer_tokens=answer_tokens,
        )
        if _graph_count(profile) > budget:
            raise SettingsError(
                f"{slots} slots need at least {_graph_count(profile)} graphs, not {budget}. Raise --graphs, or lower "
                "--slots"
            )
        candidates = self._candidates(longest)
        while True:
            profile = self._settled(profile, candidates, budget)
            seconds, count = self.seconds(profile), _graph_count(profile)
            grown = [_with(profile, axis, size) for axis in AXES for size in candidates[axis]]
            grown.append(_with(profile, "window_rows", LOOKAHEAD_ROWS))
            gains = {
                each: (seconds - self.seconds(each)) / (_graph_count(each) - count)
                for each in grown
                if count < _graph_count(each) <= budget
            }
            if not gains or max(gains.values()) < WORTHWHILE * seconds:
                return profile
            profile = max(gains, key=gains.__getitem__)

    def _settled(self, profile: Profile, candidates: dict[str, list[int]], budget: int) -> Profile:
        for axis, old in list(_movable(profile)):
            moved = [_with(profile, axis, size, instead_of=old) for size in candidates[axis]]
            profile = min([profile, *(each for each in moved if _graph_count(each) <= budget)], key=self.seconds)
        return profile

    def _candidates(self, longest: int) -> dict[str, list[int]]:
        rows = {each.prompts * (each.tokens - each.reused + WINDOW) for each in self._sample}
        chunks = {-(-size // parts) for size in rows for parts in (1, 2, 3)} | USUAL_ROWS
        wanted = {
            "patches": {each.patches for each in self._sample},
            "context_rows": {size for size in chunks if size <= min(MAX_CONTEXT_ROWS, longest)},
            "cache_length": {min(longest, each.tokens + 2 * WINDOW * TYPICAL_STEPS) for each in self._sample},
        }
        sizes = {axis: {round_up(size, self._multiples[axis]) for size in wanted[axis]} for axis in AXES}
        return {axis: sorted(values)[:: -(-len(values) // MOST_CANDIDATES)] for axis, values in sizes.items()}


def _movable(profile: Profile) -> Iterator[tuple[str, int]]:
    """The largest vision bucket and cache length are the profile's limits, so they stay."""
    for axis in AXES:
        sizes = getattr(profile, axis)
        yield from ((axis, size) for size in (sizes if axis == "context_rows" else sizes[:-1]))


def _with(profile: Profile, axis: str, size: int, instead_of: int | None = None) -> Profile:
    return profile.model_copy(update={axis: tuple(sorted({*getattr(profile, axis)} - {instead_of} | {size}))})


def _graph_count(profile: Profile) -> int:
    return len(GraphPlan(profile).graphs())


def sample_sizes(inputs: list[str], paging: Paging) -> list[Size]:
    """Each page and frame counts as an image, as it does in a run."""
    written, paths = [], []
    for entry in inputs:
        if size := written_size(entry):
            written.append(size)
        else:
            paths += [listed.path for listed in list_files(entry)]
    chance, found = random.Random(0), []
    for path in chance.sample(paths, min(len(paths), MOST_IMAGES)):
        try:
            with local_copy(path) as file, open_pages(file, paging, path) as parts:
                for part in islice(parts, min(MOST_IMAGES, max(1, MOST_PARTS_READ // len(paths)))):
                    found.append(part.size)
        except (ImageError, MissingPackageError) as error:
            warnings.warn(f"left out of the sample: {error}", LaNeuronWarning, stacklevel=2)
    found = [size for size in found if min(size) > 0]  # a damaged page has none
    if not written and not found:
        raise InputError("the sample has no image, page or frame that can be read")
    return written + chance.sample(found, min(len(found), MOST_IMAGES))


def sampled_requests(build: Build, tokenizer: Tokenizer, sizes: list[Size], specs: list[TaskSpec]) -> list[Sampled]:
    """Every query about every image. After an image's first prompt, the others copy its prefix."""
    config, profile = build.model, build.buckets
    builder = PromptBuilder(config, tokenizer, PATCHES_PER_TOKEN, profile.prompt_room)
    dot = Picture(np.zeros((1, 1, 3), np.uint8))  # one image token
    wordings = [
        spec.wording(group) for spec in specs for group in label_groups(len(spec.labels), Settings().labels_per_prompt)
    ]
    prompts = [builder.build(dot, wording).identity for wording in wordings]
    sample = []
    for size in sizes:
        patches = fitted_patches(size, config.patching, profile.patches[-1])
        more = patches // PATCHES_PER_TOKEN - 1
        sample.append(Sampled(patches, len(prompts[0]) + more))
        if further := prompts[1:]:
            shared = min(common_length(prompts[0], ids[:-1]) for ids in further)
            sample.append(Sampled(patches, max(map(len, further)) + more, shared + more, len(further)))
    return sample
