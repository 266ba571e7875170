"""One request's state machine: what its next pass must compute, and what to commit from the result."""

import hashlib
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from la_neuron.checkpoint.config import WINDOW
from la_neuron.decoding.distribution import Distribution, SeenTokens
from la_neuron.decoding.guards import LoopGuard
from la_neuron.decoding.guesses import Guess, after_correction, ends_unit, guess_rest
from la_neuron.decoding.logits import LogitRow, Vocabulary
from la_neuron.decoding.settings import DecodeSettings
from la_neuron.decoding.window import decide
from la_neuron.records import Stats, StopReason
from la_neuron.shapes import STEP_ROWS

CAUSAL = -1  # in place of a window row's index, in the key of a random number


class Step:
    """Causal rows for `tokens`, from position `start`, and then perhaps a window."""

    def __init__(self, start: int, tokens: list[int], window: bool) -> None:
        self.start, self.tokens, self.window = start, tokens, window
        self.rows = len(tokens) + WINDOW * window
        self.keys = start + self.rows


class Committed(NamedTuple):
    token: int
    support: float  # see `LogitRow.support`
    probability: float | None = None  # with `alternatives`, only on request
    alternatives: tuple[tuple[int, float], ...] = ()


class Sequence:
    def __init__(
        self, prompt: list[int], identity: bytes, settings: DecodeSettings, vocabulary: Vocabulary, cache_length: int
    ) -> None:
        self.settings = settings
        self.tokens = list(prompt)
        self.answer: list[Committed] = []
        self.cached = 0  # the tokens before this have their keys and values in the cache; the rest are pending
        self.stop_reason: StopReason | None = None
        self.stats = Stats(requests=1, prompt_tokens=len(prompt))
        self._prompt_length = len(prompt)
        self._full_at = cache_length - STEP_ROWS
        self._markup = vocabulary.markup
        self._seen = SeenTokens(vocabulary, prompt)
        self._guard = LoopGuard(self._markup) if settings.guards else None
        self._random_key = b"%d:%s" % (settings.seed, identity)
        self._slow = settings.generation_mode == "slow"
        self._causal = self._slow  # one token at a time: slow mode, or a fall-back of hybrid mode
        self._guesses: list[Guess] = []

    def next_step(self) -> Step:
        guessed = [guess.token for guess in self._guesses]
        if self._slow:
            window = self.settings.speculate and ends_unit(self.tokens[self._prompt_length :] + guessed, self._markup)
        else:
            window = not self._causal or guessed[-1:] == [self._markup.box_end]
        return Step(self.cached, self.tokens[self.cached :] + guessed, window)

    def advance(self, step: Step, row_from_end: Callable[[int], LogitRow]) -> None:
        """Commits what the pass of `next_step` has shown. Rows are named by negative index."""
        guesses, self._guesses = self._guesses, []
        window_start = len(self.tokens) + len(guesses)
        self.cached = len(self.tokens)
        confirmed = True
        if self._causal:
            first = -WINDOW * step.window - len(guesses) - 1
            confirmed = self._read_causal_rows(guesses, lambda index: row_from_end(first + index))
        if step.window and confirmed and self.stop_reason is None:
            window = _Window(self, window_start, row_from_end)
            if self._slow:
                self._guesses = guess_rest(self.tokens[window_start:], window.guess, self._markup)
            elif not self._causal and len(self.tokens) == window_start:
                self._read_window(window)
        self.cached = min(self.cached, len(self.tokens) - 1)

    def _read_causal_rows(self, guesses: list[Guess], row_at: Callable[[int], LogitRow]) -> bool:
        """Commits confirmed guesses and then one more token. False if that token corrects a guess."""
        threshold = self.settings.accept_above
        self.stats.guesses_made += len(guesses)
        for index, guess in enumerate([*guesses, None]):
            if guess and guess.row and threshold is not None and guess.row.probability(guess.token) >= threshold:
                token, row = guess.token, guess.row
            else:
                row = row_at(index)
                token = self.weigh(row).pick(self.chance(len(self.tokens), CAUSAL))
            self._commit_causal(token, row)
            if guess and token != guess.token:
                self._guesses = after_correction(token, guesses[index + 1 :], self._markup)
                return False
            if guess:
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
        self._commit([token], lambda _: row, ends)

    def _read_window(self, window: "_Window") -> None:
        markup = self._markup
        hybrid = self.settings.generation_mode == "hybrid"
        decision = decide(window.weighed, partial(self.chance, window.start), markup, hybrid)
        if self._guard and decision.tokens[0] == markup.box and window.weighed(0).best in (markup.end, markup.null):
            self._commit([markup.end], window.raw, ends=True)
            return
        if decision.kind == "error_box":
            self._causal = True
            self.stats.fallbacks += 1
            if self.settings.speculate:
                self._guesses = guess_rest(decision.tokens, window.guess, markup)
        self._commit(decision.tokens, window.raw, ends=decision.kind == "im_end")

    def _commit(self, tokens: list[int], row_at: Callable[[int], LogitRow], ends: bool) -> None:
        """One step of the official loop, which checks its limits only between steps."""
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

    def weigh(self, row: LogitRow) -> Distribution:
        return Distribution(row, self.settings, self._seen)

    def chance(self, position: int, row: int) -> float:
        """A number in [0, 1) that depends on nothing else, so speculation and batching cannot change a draw."""
        digest = hashlib.blake2b(b"%d:%d:%s" % (position, row, self._random_key), digest_size=8).digest()
        return (int.from_bytes(digest, "big") >> 11) / 2**53


class _Window:
    """The last six rows of a pass, each read and weighed at most once."""

    def __init__(self, sequence: Sequence, start: int, row_from_end: Callable[[int], LogitRow]) -> None:
        self.start = start
        self._sequence = sequence
        self._row_from_end = row_from_end
        self._raw: dict[int, LogitRow] = {}
        self._weighed: dict[int, Distribution] = {}

    def raw(self, index: int) -> LogitRow:
        if index not in self._raw:
            self._raw[index] = self._row_from_end(index - WINDOW)
        return self._raw[index]

    def weighed(self, index: int) -> Distribution:
        if index not in self._weighed:
            self._weighed[index] = self._sequence.weigh(self.raw(index))
        return self._weighed[index]

    def guess(self, index: int) -> Guess:
        row = self.raw(index)
        if self._sequence.settings.temperature and row.likeliest in row.vocabulary.markup.coordinates:
            # Drawn with the causal row's own random number, it is confirmed whenever the two rows are alike.
            return Guess(self.weighed(index).pick(self._sequence.chance(self.start + index, CAUSAL)), row)
        return Guess(row.likeliest, row)
