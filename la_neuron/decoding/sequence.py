"""One request's state machine: what its next pass must compute, which tokens it drafts, and what it commits."""

import hashlib
from collections.abc import Callable
from functools import cached_property, partial
from typing import NamedTuple

from la_neuron.checkpoint.config import STEP_ROWS, WINDOW, SpecialTokens
from la_neuron.decoding.guards import LoopGuard
from la_neuron.decoding.sampling import Distribution, LogitRow, SeenTokens, Vocabulary
from la_neuron.decoding.window import decide
from la_neuron.settings import DecodeSettings
from la_neuron.stats import Stats, StopReason

CAUSAL = -1  # in place of a window row's index, in the key of a random number


class Step:
    """Causal rows for `tokens`, from position `start`, and then perhaps a window."""

    def __init__(self, start: int, tokens: list[int], window: bool, samples: bool = True) -> None:
        self.start, self.tokens, self.window = start, tokens, window
        self.samples = samples  # false of a prefill chunk that is not the last
        self.rows = len(tokens) + WINDOW * window
        self.keys = start + self.rows


class Committed(NamedTuple):
    token: int
    support: float  # see `LogitRow.support`
    probability: float | None = None  # with `alternatives`, only on request
    alternatives: tuple[tuple[int, float], ...] = ()


class DraftToken(NamedTuple):
    """A token of speculative decoding, which a causal row of the next pass verifies."""

    token: int
    row: LogitRow | None = None  # the window row that it came from, if it was not implied by the grammar


class Sequence:
    def __init__(
        self, prompt: list[int], identity: bytes, settings: DecodeSettings, vocabulary: Vocabulary, cache_length: int
    ) -> None:
        self.settings = settings
        self.tokens = list(prompt)
        self.answer: list[Committed] = []
        self.steps: list[tuple[bool, int]] = []  # of the official loop: whether it was a window, and its tokens
        self.cached = 0  # the tokens before this have their keys and values in the cache; the rest are pending
        self.stop_reason: StopReason | None = None
        self.stats = Stats(requests=1, prompt_tokens=len(prompt))
        self._prompt_length = len(prompt)
        self._full_at = cache_length - STEP_ROWS
        self._markup = vocabulary.markup
        self._vocabulary = vocabulary
        self._guard = LoopGuard(self._markup) if settings.guards else None
        self._random_key = b"%d:%s" % (settings.seed, identity)
        self._slow = settings.generation_mode == "slow"
        self._causal = self._slow  # one token at a time: slow mode, or a fall-back of hybrid mode
        self._drafts: list[DraftToken] = []

    @cached_property
    def _seen(self) -> SeenTokens:
        """Made at the first draw, as it is the size of the vocabulary and a waiting request should be small."""
        return SeenTokens(self._vocabulary, self.tokens)

    def start(self, cached: int, waited: float) -> None:
        """In a slot that already holds that many of its tokens."""
        self.cached = cached
        self.stats.prefix_tokens_saved += cached
        self.stats.add_time("queue", waited)

    def next_chunk(self, max_rows: int) -> Step:
        """The next step, or as much of what is pending as those rows hold."""
        step = self.next_step()
        if step.rows <= max_rows:
            return step
        length = min(max_rows, len(self.tokens) - 1 - step.start)
        return Step(step.start, step.tokens[:length], window=False, samples=False)

    def next_step(self) -> Step:
        drafted = [draft.token for draft in self._drafts]
        if self._slow:
            window = self.settings.speculate and _ends_unit(self.tokens[self._prompt_length :] + drafted, self._markup)
        else:
            window = not self._causal or drafted[-1:] == [self._markup.box_end]
        return Step(self.cached, self.tokens[self.cached :] + drafted, window)

    def advance(self, step: Step, row_from_end: Callable[[int], LogitRow]) -> None:
        """Commits what the step's pass has shown. Rows are named by negative index."""
        if not step.samples:
            self.cached = step.keys
            return
        drafts, self._drafts = self._drafts, []
        window_start = len(self.tokens) + len(drafts)
        self.cached = len(self.tokens)
        confirmed = True
        if self._causal:
            first = -WINDOW * step.window - len(drafts) - 1
            confirmed = self._read_causal_rows(drafts, lambda index: row_from_end(first + index))
        if step.window and confirmed and self.stop_reason is None:
            window = _Window(self, window_start, row_from_end)
            if self._slow:
                self._drafts = draft_rest(self.tokens[window_start:], window.draft, self._markup)
            elif not self._causal and len(self.tokens) == window_start:
                self._read_window(window)
        self.cached = min(self.cached, len(self.tokens) - 1)

    def _read_causal_rows(self, drafts: list[DraftToken], row_at: Callable[[int], LogitRow]) -> bool:
        """Commits verified drafts and then one more token. False if that token corrects a draft."""
        threshold = self.settings.accept_above
        self.stats.guesses_made += len(drafts)
        for index, draft in enumerate([*drafts, None]):
            if draft and draft.row and threshold is not None and draft.row.probability(draft.token) >= threshold:
                token, row = draft.token, draft.row
            else:
                row = row_at(index)
                token = self.distribution(row).pick(self.uniform(len(self.tokens), CAUSAL))
            self._commit_causal(token, row)
            if draft and token != draft.token:
                self._drafts = _after_correction(token, drafts[index + 1 :], self._markup)
                return False
            if draft:
                self.cached += 1
                self.stats.guesses_kept += 1
            if self.stop_reason or not self._causal:  # after a fall-back's </box>, the next unit is the window's
                break
        return True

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
        elif len(self.tokens) >= self._full_at:
            self.stop_reason = "cache_full"

    def _record(self, token: int, row: LogitRow) -> Committed:
        count = self.settings.alternatives
        if count is None:
            return Committed(token, row.support(token))
        others = [other for other in row.best(count + 1) if other[0] != token] if count else []
        return Committed(token, row.support(token), row.probability(token), tuple(others[:count]))

    def distribution(self, row: LogitRow) -> Distribution:
        return Distribution(row, self.settings, self._seen)

    def uniform(self, position: int, row: int) -> float:
        """A number in [0, 1) that depends on nothing else, so speculation and batching cannot change a draw."""
        digest = hashlib.blake2b(b"%d:%d:%s" % (position, row, self._random_key), digest_size=8).digest()
        return (int.from_bytes(digest, "big") >> 11) / 2**53


class _Window:
    """The last six rows of a pass, each read and turned into a distribution at most once."""

    def __init__(self, sequence: Sequence, start: int, row_from_end: Callable[[int], LogitRow]) -> None:
        self.start = start
        self._sequence = sequence
        self._row_from_end = row_from_end
        self._raw: dict[int, LogitRow] = {}
        self._distributions: dict[int, Distribution] = {}

    def raw(self, index: int) -> LogitRow:
        if index not in self._raw:
            self._raw[index] = self._row_from_end(index - WINDOW)
        return self._raw[index]

    def distribution(self, index: int) -> Distribution:
        if index not in self._distributions:
            self._distributions[index] = self._sequence.distribution(self.raw(index))
        return self._distributions[index]

    def draft(self, index: int) -> DraftToken:
        row = self.raw(index)
        if self._sequence.settings.temperature and row.likeliest in row.vocabulary.markup.coordinates:
            # Drawn with the causal row's own random number, it is confirmed whenever the two rows are alike.
            return DraftToken(self.distribution(index).pick(self._sequence.uniform(self.start + index, CAUSAL)), row)
        return DraftToken(row.likeliest, row)


def draft_rest(begun: list[int], draft_at: Callable[[int], DraftToken], markup: SpecialTokens) -> list[DraftToken]:
    """Continues a unit whose first tokens are committed, from the rows of the window that began with it."""
    if begun[-1] in (markup.box_end, markup.ref_end):
        return []
    drafts: list[DraftToken] = []
    in_box = begun[0] == markup.box
    for index in range(len(begun), WINDOW - 1 if in_box else WINDOW):
        draft = draft_at(index)
        if draft.token in (markup.null, markup.end, markup.box_end):
            break
        drafts.append(draft)
        if draft.token == markup.ref_end or (in_box and draft.token == markup.none):
            break
    return [*drafts, DraftToken(markup.box_end)] if in_box else drafts


def _after_correction(token: int, later: list[DraftToken], markup: SpecialTokens) -> list[DraftToken]:
    """One wrong coordinate leaves the later ones as likely as before. A change of structure does not."""
    if token in (markup.box_end, markup.ref_end):
        return []
    if token == markup.none or (token in markup.coordinates and not later):
        return [DraftToken(markup.box_end)]
    return later


def _ends_unit(answer: list[int], markup: SpecialTokens) -> bool:
    """Whether a window may start here: the model was trained on windows at the starts of units only."""
    closers = (markup.box_end, markup.ref_end)
    since = next((count for count, token in enumerate(reversed(answer)) if token in closers), len(answer))
    return since % WINDOW == 0
