"""One request's state machine: what its next pass must compute, which tokens it drafts, and what it commits."""

import hashlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from la_neuron.core.settings import DecodeSettings
from la_neuron.core.stats import Stats, StopReason
from la_neuron.engine.checkpoint.config import STEP_ROWS, WINDOW
from la_neuron.engine.decoding.drafts import DraftToken, LabelDrafter, after_correction, draft_rest
from la_neuron.engine.decoding.guards import LoopGuard
from la_neuron.engine.decoding.logits import Scored, Vocabulary
from la_neuron.engine.decoding.sampling import Distribution, Sampler, Sampling, SeenTokens
from la_neuron.engine.decoding.sharpness import sharpness
from la_neuron.engine.decoding.window import decide

CAUSAL = -1  # in place of a window row's index, in the key of a random number


class Step:
    """One request's rows in a pass: a causal row for each of `tokens`, from position `start`, and then its windows.

    `windows` are the positions that each window predicts from, and `reads` those of the causal rows that are sampled.
    Its logit rows are those of `reads`, and then the windows'. A prefill chunk that is not the last has neither.
    """

    __slots__ = ("end", "logit_rows", "reads", "rows", "start", "steps_saved", "tokens", "windows")

    def __init__(
        self, start: int, tokens: list[int], windows: tuple[int, ...] = (), reads: range = range(0), saved: float = 0
    ) -> None:
        self.start, self.tokens, self.windows, self.reads = start, tokens, windows, reads
        self.steps_saved = saved  # that its drafted units are expected to save
        self.end = start + len(tokens)
        self.rows = len(tokens) + WINDOW * len(windows)
        self.logit_rows = len(reads) + WINDOW * len(windows)


class Committed(NamedTuple):
    token: int
    support: float  # see `Scored`
    sharpness: float | None = None  # of the box or point that this token closes
    probability: float | None = None  # with `alternatives`, only on request
    alternatives: tuple[tuple[int, float], ...] = ()


class Sequence:
    def __init__(
        self,
        prompt: list[int],
        identity: bytes,
        settings: DecodeSettings,
        vocabulary: Vocabulary,
        cache_length: int,
        labels: Iterable[list[int]] = (),
    ) -> None:
        """`labels` are the tokens of those that the answer is expected to repeat."""
        self.settings = settings
        self.tokens = list(prompt)
        self.answer: list[Committed] = []
        self.steps: list[tuple[bool, int]] = []  # of the official loop: whether it was a window, and its tokens
        self.cached = 0  # the tokens before this have their keys and values in the cache; the rest are pending
        self.stop_reason: StopReason | None = None
        self.find_stop: Callable[[list[int], int], int | None] | None = None  # see `Stops.end_in`
        self.stats = Stats(requests=1, prompt_tokens=len(prompt))
        self._prompt_length = len(prompt)
        self._cache_length = cache_length
        self._markup = vocabulary.guarded_markup if settings.guards else vocabulary.markup
        self._vocabulary = vocabulary
        self._guard = LoopGuard(self._markup) if settings.guards else None
        self.sampling = Sampling.of(settings)
        self._open_box: deque[tuple[int, np.ndarray]] = deque(maxlen=4)  # its size is known only when it closes
        self._random_key = b"%d:%s" % (settings.seed, identity)
        self._slow = settings.generation_mode == "slow"
        self._causal = self._slow  # one token at a time: slow mode, or a fall-back of hybrid mode
        self._drafts: list[DraftToken] = []  # the rest of the current unit
        self._label_drafter = LabelDrafter(labels, self._markup)
        self._told_drafter = len(prompt)

    @cached_property
    def _seen(self) -> SeenTokens:
        """Made at the first draw, as it is the size of the vocabulary and a waiting request should be small."""
        return SeenTokens(self._vocabulary, self.tokens)

    @property
    def _drafter(self) -> LabelDrafter:
        """It catches up only when it is asked, which in a large batch is never."""
        for token in self.tokens[self._told_drafter :]:
            self._label_drafter.add(token)
        self._told_drafter = len(self.tokens)
        return self._label_drafter

    @property
    def settled(self) -> list[Committed]:
        """The part of the answer that the loop guard can no longer take back."""
        return self.answer[: self._guard.settled if self._guard else None]

    def start(self, cached: int) -> None:
        """In a slot that already holds that many of its tokens."""
        self.cached = cached
        self.stats.prefix_tokens_saved += cached

    def rewind(self, cached: int) -> None:
        """Gives up the end of what is cached, to share a pass with prompts that part from it there."""
        self.stats.prefix_tokens_saved -= self.cached - cached
        self.cached = cached

    def next_chunk(self, max_rows: int) -> Step:
        """As much of what is pending as those rows hold, short of the last token."""
        return Step(self.cached, self.tokens[self.cached : min(self.cached + max_rows, len(self.tokens) - 1)])

    def next_step(self, start: int | None = None) -> Step:
        """The plain step: what is pending (or all from `start`), the rest of the current unit, and at most a window."""
        start = self.cached if start is None else start
        drafted = [draft.token for draft in self._drafts] if self._drafts else []
        if self._slow:
            has_window = self.settings.speculate and self._drafter.ends_unit(drafted)
        else:
            has_window = not self._causal or drafted[-1:] == [self._markup.box_end]
        end = len(self.tokens) + len(drafted)
        reads = range(len(self.tokens) - 1, end - (has_window and not self._slow))
        return Step(start, self.tokens[start:] + drafted, (end,) * has_window, reads)

    def look_ahead(self, step: Step) -> Iterator[Step]:
        """Ever longer steps than that plain one. Each adds a drafted unit, and a window after it."""
        if not (self.settings.speculate and step.logit_rows and (self._slow or step.windows)):
            return
        if self._slow and self.settings.accept_above is not None:  # a chain would verify what a window lets through
            return
        for unit, probability in self._drafter.chain([draft.token for draft in self._drafts]):
            end = step.end + len(unit)
            if end + WINDOW > self._cache_length:
                return
            reads = range(step.reads.start, end) if self._slow else step.reads
            step = Step(step.start, step.tokens + unit, (*step.windows, end), reads, step.steps_saved + probability)
            yield step

    def expect(self, step: Step, sampler: Sampler, first: int) -> None:
        """Tells the sampler which tokens each of the step's logit rows follows. They begin at the row `first`."""
        known = len(self.tokens) - step.start
        for count in range(len(step.reads)):
            drafted = step.tokens[known : known + count]
            sampler.expect(range(first + count, first + count + 1), self.sampling, self._seen, drafted)
        if self._slow and self.sampling.is_greedy:  # its windows only give their likeliest tokens as drafts
            return
        row = first + len(step.reads)
        for start in step.windows:
            sampler.expect(range(row, row + WINDOW), self.sampling, self._seen, step.tokens[known : start - step.start])
            row += WINDOW

    def advance(self, step: Step, sampler: Sampler, first: int) -> None:
        """After `expect` and the sweep, runs the official loop for as long as the pass holds the rows that it needs.

        A row depends only on the tokens before it. So while the answer equals the drafts, each row is the one that
        plain decoding would have computed, and the first decision that differs from them is as good as the rest.
        """
        if not step.logit_rows:
            self.cached = step.end
            return
        tokens, known, drafts, self._drafts = self.tokens, len(self.tokens), self._drafts, []
        drafted, kept, first_window = step.tokens[known - step.start :], 0, first + len(step.reads)
        while self.stop_reason is None and (at := len(tokens)) == known + kept:
            if self._causal and at - 1 in step.reads:
                self._read_causal_row(sampler, first + at - known, drafts[kept:])
            elif not self._causal and at in step.windows:
                self._read_window(sampler, first_window + WINDOW * step.windows.index(at))
            else:
                break
            while kept < len(drafted) and known + kept < len(tokens) and tokens[known + kept] == drafted[kept]:
                kept += 1
        self.stats.guesses_made += len(drafted)
        self.stats.guesses_kept += kept
        self.cached = min(known + kept, len(tokens) - 1)
        if self.stop_reason is None and (self._slow or drafted):
            self._draft_from_windows(step, sampler, first_window)

    def _draft_from_windows(self, step: Step, sampler: Sampler, first: int) -> None:
        """What the pass's windows suggest beyond what they decided."""
        windows = list(zip(step.windows, range(first, first + step.logit_rows, WINDOW), strict=False))
        reached = sum(start <= self.cached for start in step.windows)
        if self._slow and reached:
            start, row = windows[reached - 1]
            self._drafts = draft_rest(self.tokens[start:], partial(self._draft, sampler, row, start), self._markup)
        for start, row in windows[reached:]:
            self._label_drafter.note_predicted_box(
                step.tokens[: start - step.start], sampler.logits.likeliest[row : row + WINDOW]
            )

    def _draft(self, sampler: Sampler, first: int, start: int, index: int) -> DraftToken:
        """From one row of the window at `start`. It holds no row, as it is used after the next pass."""
        row, threshold = first + index, self.settings.accept_above
        token = sampler.logits.likeliest[row]
        if self.settings.temperature and token in self._markup.coordinates:
            # Drawn with the causal row's own random number, it is confirmed whenever the two rows are alike.
            token = self._distribution(sampler, first, index).pick(partial(self.uniform, start + index, CAUSAL))
        if threshold is None or sampler.logits.probability(row, token) < threshold:
            return DraftToken(token)
        return DraftToken(token, sampler.logits.scored(row, token, self.settings.alternatives))

    def _read_causal_row(self, sampler: Sampler, row: int, drafts: list[DraftToken]) -> None:
        """Commits one token. `drafts` begin with the one for its place."""
        markup, scored = self._markup, drafts[0].trusted if drafts else None
        if scored is None:
            drawn = self._distribution(sampler, row, 0).pick(partial(self.uniform, len(self.tokens), CAUSAL))
            scored = sampler.logits.scored(row, drawn, self.settings.alternatives)
        token = scored.token
        if self._slow:
            ends = token == markup.end
        else:
            self._causal = token != markup.box_end
            ends = self._causal and token not in markup.nones and token not in markup.coordinates
        self._commit([token], [scored], ends, is_window=False)
        if drafts and token != drafts[0].token:
            self._drafts = after_correction(token, drafts[1:], markup)

    def _read_window(self, sampler: Sampler, first: int) -> None:
        markup, start, settings = self._markup, len(self.tokens), self.settings
        row = partial(self._distribution, sampler, first)
        kind, tokens = decide(row, partial(self.uniform, start), markup, settings.generation_mode == "hybrid")
        if self._guard and tokens[0] == markup.box and row(0).tokens[0] in (markup.end, markup.null):
            kind, tokens = "im_end", [markup.end]
        if kind == "error_box":
            self._causal = True
            self.stats.fallbacks += 1
            if settings.speculate:
                self._drafts = draft_rest(tokens, partial(self._draft, sampler, first, start), markup)
        scored, count = sampler.logits.scored, settings.alternatives
        self._commit(tokens, [scored(at, token, count) for at, token in enumerate(tokens, first)], kind == "im_end")

    def _commit(self, tokens: list[int], scores: list[Scored], ends: bool, is_window: bool = True) -> None:
        """One step of the official loop, which checks its limits only between steps."""
        markup, open_box = self._markup, self._open_box
        self.steps.append((is_window, len(tokens)))
        self.tokens += tokens
        self._seen.update(tokens)
        for token, support, cumulative, probability, alternatives in scores:
            of_box = None
            if cumulative is not None:
                open_box.append((token - markup.coordinates.start, cumulative))
            elif open_box and token in (markup.box, markup.box_end):
                of_box = sharpness(open_box) if token == markup.box_end else None
                open_box.clear()
            self.answer.append(Committed(token, support, of_box, probability, alternatives))
        loop_start = self._guard.loop_start(tokens) if self._guard else None
        if loop_start is None and self.find_stop:
            length = self.find_stop(self.tokens[self._prompt_length :], len(self.answer) - len(tokens))
            if length is not None:
                del self.answer[length:], self.tokens[self._prompt_length + length :]
                ends = True
        if loop_start is not None:
            del self.answer[loop_start:], self.tokens[self._prompt_length + loop_start :]
            self.stop_reason = "loop"
        elif ends:
            self.stop_reason = "end"
        elif len(self.answer) >= self.settings.max_new_tokens:
            self.stop_reason = "max_new_tokens"
        elif len(self.tokens) >= self._cache_length - STEP_ROWS:
            self.stop_reason = "cache_full"

    def _distribution(self, sampler: Sampler, first: int, index: int) -> Distribution:
        row = first + index
        return sampler.distributions[row] or sampler.complete(row, self.sampling, self._seen)

    def uniform(self, position: int, row: int) -> float:
        """A number in [0, 1) that depends on nothing else, so speculation and batching cannot change a draw."""
        digest = hashlib.blake2b(b"%d:%d:%s" % (position, row, self._random_key), digest_size=8).digest()
        return (int.from_bytes(digest, "big") >> 11) / 2**53
