"""One request's state machine: what its next pass must compute, which tokens it drafts, and what it commits."""

import hashlib
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cached_property, partial
from itertools import islice
from typing import NamedTuple

from la_neuron.checkpoint.config import STEP_ROWS, WINDOW
from la_neuron.decoding.drafts import DraftToken, LabelDrafter, after_correction, draft_rest
from la_neuron.decoding.guards import LoopGuard
from la_neuron.decoding.sampling import Distribution, LogitRow, SeenTokens, Vocabulary
from la_neuron.decoding.sharpness import SharpnessMeter
from la_neuron.decoding.window import decide
from la_neuron.settings import DecodeSettings
from la_neuron.stats import Stats, StopReason

CAUSAL = -1  # in place of a window row's index, in the key of a random number


class Step:
    """One request's rows in a pass: a causal row for each of `tokens`, from position `start`, and then its windows.

    `windows` are the positions that each window predicts from, and `reads` those of the causal rows that are sampled.
    A prefill chunk that is not the last has neither.
    """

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
    support: float  # see `LogitRow.support`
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
        self.stats = Stats(requests=1, prompt_tokens=len(prompt))
        self._prompt_length = len(prompt)
        self._cache_length = cache_length
        self._markup = vocabulary.markup
        self._vocabulary = vocabulary
        self._guard = LoopGuard(self._markup) if settings.guards else None
        self._sharpness = SharpnessMeter(self._markup)
        self._random_key = b"%d:%s" % (settings.seed, identity)
        self._slow = settings.generation_mode == "slow"
        self._causal = self._slow  # one token at a time: slow mode, or a fall-back of hybrid mode
        self._drafts: list[DraftToken] = []  # the rest of the current unit
        self._drafter = LabelDrafter(labels, self._markup)

    @cached_property
    def _seen(self) -> SeenTokens:
        """Made at the first draw, as it is the size of the vocabulary and a waiting request should be small."""
        return SeenTokens(self._vocabulary, self.tokens)

    @property
    def settled(self) -> list[Committed]:
        """The part of the answer that the loop guard can no longer take back."""
        return self.answer[: self._guard.settled if self._guard else None]

    def start(self, cached: int, waited: float) -> None:
        """In a slot that already holds that many of its tokens."""
        self.cached = cached
        self.stats.prefix_tokens_saved += cached
        self.stats.add_time("queue", waited)

    def rewind(self, cached: int) -> None:
        """Before its first pass, gives up the end of the prefix that it started with."""
        self.stats.prefix_tokens_saved -= self.cached - cached
        self.cached = cached

    def next_chunk(self, max_rows: int) -> Step:
        """As much of what is pending as those rows hold, short of the last token."""
        return Step(self.cached, self.tokens[self.cached : min(self.cached + max_rows, len(self.tokens) - 1)])

    def next_step(self) -> Step:
        """The plain step: what is pending, the rest of the current unit, and at most one window."""
        drafted = [draft.token for draft in self._drafts]
        if self._slow:
            has_window = self.settings.speculate and self._drafter.ends_unit(drafted)
        else:
            has_window = not self._causal or drafted[-1:] == [self._markup.box_end]
        end = len(self.tokens) + len(drafted)
        reads = range(len(self.tokens) - 1, end - (has_window and not self._slow))
        return Step(self.cached, self.tokens[self.cached :] + drafted, (end,) * has_window, reads)

    def look_ahead(self, step: Step) -> Iterator[Step]:
        """Ever longer steps than that plain one. Each adds a drafted unit, and a window after it."""
        if not self.settings.speculate or not (self._slow or step.windows):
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

    def advance(self, step: Step, row_at: Callable[[int], LogitRow]) -> None:
        """Runs the official loop for as long as the pass holds the rows that it needs. `row_at` counts logit rows.

        A row depends only on the tokens before it. So while the answer equals the drafts, each row is the one that
        plain decoding would have computed, and the first decision that differs from them is as good as the rest.
        """
        if not step.logit_rows:
            self.cached = step.end
            return
        known, drafts, self._drafts = len(self.tokens), self._drafts, []
        drafted, kept = step.tokens[known - step.start :], 0
        firsts = range(len(step.reads), step.logit_rows, WINDOW)
        windows = {at: _Window(self, at, row_at, first) for at, first in zip(step.windows, firsts, strict=True)}
        while self.stop_reason is None and (at := len(self.tokens)) == known + kept:
            if self._causal and at - 1 in step.reads:
                self._read_causal_row(partial(row_at, at - known), drafts[kept:])
            elif not self._causal and at in windows:
                self._read_window(windows[at])
            else:
                break
            while kept < len(drafted) and self.tokens[known + kept : known + kept + 1] == [drafted[kept]]:
                kept += 1
        self.stats.guesses_made += len(drafted)
        self.stats.guesses_kept += kept
        self.cached = min(known + kept, len(self.tokens) - 1)
        if self.stop_reason is None:
            self._draft_from(windows.values(), step)

    def _draft_from(self, windows: Collection["_Window"], step: Step) -> None:
        """What the pass's windows suggest beyond what they decided."""
        reached = [window for window in windows if window.start <= self.cached]
        if self._slow and reached:
            self._drafts = draft_rest(self.tokens[reached[-1].start :], reached[-1].draft, self._markup)
        for window in islice(windows, len(reached), None):
            self._drafter.glimpse(step.tokens[: window.start - step.start], window.likeliest)

    def _read_causal_row(self, read: Callable[[], LogitRow], drafts: list[DraftToken]) -> None:
        """Commits one token. `drafts` begin with the one for its place."""
        threshold, (token, row) = self.settings.accept_above, drafts[0] if drafts else (None, None)
        if token is None or row is None or threshold is None or row.probability(token) < threshold:
            row = read()
            token = self.distribution(row).pick(self.uniform(len(self.tokens), CAUSAL))
        self._commit_causal(token, row)
        if drafts and token != drafts[0].token:
            self._drafts = after_correction(token, drafts[1:], self._markup)

    def _commit_causal(self, token: int, row: LogitRow) -> None:
        markup = self._markup
        if self._slow:
            ends = token == markup.end
        else:
            self._causal = token != markup.box_end
            ends = self._causal and token != markup.none and token not in markup.coordinates
        self._commit([token], lambda _: row, ends, is_window=False)

    def _read_window(self, window: "_Window") -> None:
        markup = self._markup
        hybrid = self.settings.generation_mode == "hybrid"
        decision = decide(window.distribution, partial(self.uniform, window.start), markup, hybrid)
        if (
            self._guard
            and decision.tokens[0] == markup.box
            and window.distribution(0).best in (markup.end, markup.null)
        ):
            self._commit([markup.end], window.raw, ends=True)
            return
        if decision.kind == "error_box":
            self._causal = True
            self.stats.fallbacks += 1
            if self.settings.speculate:
                self._drafts = draft_rest(decision.tokens, window.draft, markup)
        self._commit(decision.tokens, window.raw, ends=decision.kind == "im_end")

    def _commit(self, tokens: list[int], row_at: Callable[[int], LogitRow], ends: bool, is_window: bool = True) -> None:
        """One step of the official loop, which checks its limits only between steps."""
        self.steps.append((is_window, len(tokens)))
        for index, token in enumerate(tokens):
            self.tokens.append(token)
            self._seen.add(token)
            self._drafter.add(token)
            self.answer.append(self._record(token, row_at(index)))
            loop_start = self._guard.loop_start(token) if self._guard else None
            if loop_start is not None:
                del self.answer[loop_start:], self.tokens[self._prompt_length + loop_start :]
                self.stop_reason = "loop"
                return
        if ends:
            self.stop_reason = "end"
        elif len(self.answer) >= self.settings.max_new_tokens:
            self.stop_reason = "max_new_tokens"
        elif len(self.tokens) >= self._cache_length - STEP_ROWS:
            self.stop_reason = "cache_full"

    def _record(self, token: int, row: LogitRow) -> Committed:
        count, sharpness = self.settings.alternatives, self._sharpness.add(token, row)
        if count is None:
            return Committed(token, row.support(token), sharpness)
        others = [other for other in row.best(count + 1) if other[0] != token] if count else []
        return Committed(token, row.support(token), sharpness, row.probability(token), tuple(others[:count]))

    def distribution(self, row: LogitRow) -> Distribution:
        return Distribution(row, self.settings, self._seen)

    def uniform(self, position: int, row: int) -> float:
        """A number in [0, 1) that depends on nothing else, so speculation and batching cannot change a draw."""
        digest = hashlib.blake2b(b"%d:%d:%s" % (position, row, self._random_key), digest_size=8).digest()
        return (int.from_bytes(digest, "big") >> 11) / 2**53


class _Window:
    """Six logit rows of a pass, from `first`, each read and turned into a distribution at most once."""

    def __init__(self, sequence: Sequence, start: int, row_at: Callable[[int], LogitRow], first: int) -> None:
        self.start = start
        self._sequence = sequence
        self._row_at, self._first = row_at, first
        self._raw: dict[int, LogitRow] = {}
        self._distributions: dict[int, Distribution] = {}

    def raw(self, index: int) -> LogitRow:
        if index not in self._raw:
            self._raw[index] = self._row_at(self._first + index)
        return self._raw[index]

    def distribution(self, index: int) -> Distribution:
        if index not in self._distributions:
            self._distributions[index] = self._sequence.distribution(self.raw(index))
        return self._distributions[index]

    def likeliest(self, index: int) -> int:
        return self.raw(index).likeliest

    def draft(self, index: int) -> DraftToken:
        row = self.raw(index)
        if self._sequence.settings.temperature and row.likeliest in row.vocabulary.markup.coordinates:
            # Drawn with the causal row's own random number, it is confirmed whenever the two rows are alike.
            return DraftToken(self.distribution(index).pick(self._sequence.uniform(self.start + index, CAUSAL)), row)
        return DraftToken(row.likeliest, row)
