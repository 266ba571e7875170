"""Sampling: each row's distribution after the repetition penalty, the temperature, top-p and top-k.

The summary leaves tokens out, but bounds both their best logit and their total weight. A question is answered from
the summary when every row within those bounds would give the same answer, and otherwise from the full row.

This is most of the host's work in a step. A numpy call costs more than a short Python loop, so a pass's rows are
ranked in one sweep, and the few tokens that can be drawn are then kept in lists.
"""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache, lru_cache, partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from la_neuron.core.settings import DecodeSettings
from la_neuron.engine.decoding.logits import Listing, Logits, Vocabulary
from la_neuron.engine.graphs import CANDIDATE_GROUPS

RANKS_READ = 5  # no window rule looks past a row's best five
ROUNDING = 1e-5  # generous, for a float32 log-sum-exp


class Sampling(NamedTuple):
    """The settings that shape a distribution. Rows that share them are ranked together."""

    penalty: float
    temperature: float  # what logits are divided by
    top_p: float | None
    top_k: int | None
    is_greedy: bool
    odds_limit: float  # below these log-odds against the best token, top-p keeps it alone

    @classmethod
    def of(cls, settings: DecodeSettings) -> "Sampling":
        penalty, temperature, top_p = settings.repetition_penalty, settings.sampling_temperature, settings.top_p
        limit = -math.inf
        if top_p is not None and penalty >= 1 and temperature <= 1:  # a penalty and cooling only lower the rest
            limit = math.log(1 / max(top_p, 0.5) - 1) * temperature
        return cls(penalty, temperature, top_p, settings.top_k, not settings.temperature, limit)


class SeenTokens:
    """The committed tokens, which the repetition penalty applies to."""

    def __init__(self, vocabulary: Vocabulary, tokens: Iterable[int]) -> None:
        self.tokens: set[int] = set()
        self.text_count = 0
        self._markup = vocabulary.place
        self._flags = bytearray(vocabulary.size + CANDIDATE_GROUPS)  # an empty group names a padded id
        self._mask = np.frombuffer(self._flags, bool)
        self.update(set(tokens))

    def update(self, tokens: Iterable[int]) -> None:
        for token in tokens:
            if token not in self.tokens:
                self.tokens.add(token)
                self._flags[token] = True
                self.text_count += token not in self._markup

    def mark(self, ids: np.ndarray, drafted: Sequence[int], out: np.ndarray) -> None:
        """Which of `ids` will have been seen once those drafts are committed."""
        for token in drafted:
            self._flags[token] = True
        self._mask.take(ids, out=out, mode="clip")
        for token in drafted:
            self._flags[token] = token in self.tokens


class Distribution:
    """The tokens that can be drawn from one row, best first, with their weights."""

    __slots__ = ("_exact", "_is_greedy", "_least", "_markup_weights", "_most", "_sure", "_weights", "tokens")

    def __init__(self, tokens: list[int], weights: list[float], is_greedy: bool) -> None:
        self.tokens, self._weights, self._is_greedy = tokens, weights, is_greedy
        self._least = self._most = sum(weights)  # what all the weights can add up to
        self._sure = math.inf  # this many of the best are certain to outrank every omitted token
        self._markup_weights: Callable[[int], float] | None = None  # of tokens that are not in the lists too
        self._exact: Callable[[], Distribution] | None = None

    def probability(self, tokens: tuple[int, ...], compared_with: float) -> float:
        """The markup tokens' total probability, exact enough to be compared with that threshold."""
        weight = 0.0
        for token in tokens:
            if self._markup_weights:
                weight += self._markup_weights(token)
            elif token in self.tokens:
                weight += self._weights[self.tokens.index(token)]
        if self._exact and self._least < self._most and weight / self._most <= compared_with <= weight / self._least:
            return self._exact().probability(tokens, compared_with)
        return weight / self._most

    def text_probability(self, token: int) -> float:
        """Of a token that the summary may omit. It may be 0 for one that is not among the best five."""
        row = self._exact() if self._exact else self
        return row._weights[row.tokens.index(token)] / row._most if token in row.tokens else 0.0

    def coordinates_among_best(self, count: int, coordinates: range) -> list[int]:
        found = [token for token in self.tokens[:count] if token in coordinates]
        if self._exact and found and self.tokens.index(found[-1]) >= self._sure:
            return self._exact().coordinates_among_best(count, coordinates)
        return found

    def non_coordinate_among_best(self, count: int, coordinates: range) -> int | None:
        rank, found = count - 1, None
        for at, token in enumerate(self.tokens[:count]):
            if token not in coordinates:
                rank, found = at, token
                break
        if self._exact and rank >= self._sure:
            return self._exact().non_coordinate_among_best(count, coordinates)
        return found

    def pick(self, uniform: Callable[[], float]) -> int:
        """The best token at temperature 0, and otherwise the draw for a number from [0, 1)."""
        if self._is_greedy or (len(self.tokens) == 1 and self._sure == math.inf):
            return self.tokens[0]
        running, share = list(accumulate(self._weights)), uniform()
        drawn = bisect_right(running, share * self._most)
        if self._exact and (drawn >= self._sure or drawn != bisect_right(running, share * self._least)):
            return self._exact().pick(uniform)
        return self.tokens[min(drawn, len(running) - 1)]


@lru_cache(4096)
def _certain(token: int) -> Distribution:
    return Distribution([token], [1.0], is_greedy=True)


class _Rows(NamedTuple):
    """Rows that follow the same tokens: those of `seen`, and then some drafts."""

    numbers: list[int]
    seen: SeenTokens
    drafted: Sequence[int]


class Sampler:
    """Makes the distributions of one pass. Say which rows to `expect`, `sweep` them, and then read them."""

    def __init__(self, logits: Logits) -> None:
        self.logits = logits
        self.distributions: list[Distribution | None] = [None] * len(logits.likeliest)
        self._unranked: dict[Sampling, list[_Rows]] = defaultdict(list)
        best, total = np.array(logits.best_logit), np.array(logits.log_total)
        self._log_rest = (np.log(np.abs(np.expm1(best - total)) + ROUNDING * (1 + np.abs(best))) + total).tolist()

    def expect(self, rows: range, sampling: Sampling, seen: SeenTokens, drafted: Sequence[int] = ()) -> None:
        """These rows are read only if `drafted` is committed first. Most have one token, by their totals alone."""
        likeliest, best, log_rest, unranked = self.logits.likeliest, self.logits.best_logit, self._log_rest, []
        penalty, limit, committed = sampling.penalty, sampling.odds_limit, seen.tokens
        for row in rows:
            token, logit = likeliest[row], best[row]
            if token in committed or token in drafted:
                logit = logit / penalty if logit > 0 else logit * penalty
            if log_rest[row] - logit < limit:
                self.distributions[row] = _certain(token)
            else:
                unranked.append(row)
        if unranked:
            self._unranked[sampling].append(_Rows(unranked, seen, drafted))

    def sweep(self) -> None:
        while self._unranked:
            sampling, groups = self._unranked.popitem()
            ranked = iter(_rank(self.logits.listing, groups, sampling, self.logits.vocabulary))
            for numbers, seen, _ in groups:
                for row in numbers:
                    distribution = self.distributions[row] = next(ranked)
                    if distribution and distribution._markup_weights:
                        distribution._exact = cache(partial(_exact, self.logits, row, sampling, seen))

    def complete(self, row: int, sampling: Sampling, seen: SeenTokens) -> Distribution:
        """For a row that the sweep left open. `seen` must be just the tokens that the row follows."""
        distribution = self.distributions[row] = _exact(self.logits, row, sampling, seen)
        return distribution


def _exact(logits: Logits, row: int, sampling: Sampling, seen: SeenTokens) -> Distribution:
    [distribution] = _rank(logits.complete(row), [_Rows([0], seen, ())], sampling, logits.vocabulary)
    assert distribution
    return distribution


def _rank(
    listing: Listing, groups: list[_Rows], sampling: Sampling, vocabulary: Vocabulary
) -> list[Distribution | None]:
    """For each row, in order. None where the listing cannot tell which tokens can be drawn."""
    penalty, temperature, top_p, top_k, is_greedy, _ = sampling
    rows = [row for group in groups for row in group.numbers]
    scores, ids, width = listing.logits[rows], listing.ids(rows, vocabulary), listing.logits.shape[1]
    best_omitted = ceiling = listing.best_omitted[rows].astype(float)  # no omitted token scores more than the ceiling
    if penalty != 1:  # a positive logit is divided by it, and any other multiplied
        is_seen, first = np.empty(scores.shape, bool), 0
        for numbers, seen, drafted in groups:
            own, first = slice(first, first + len(numbers)), first + len(numbers)
            seen.mark(ids[own], drafted, is_seen[own])
        places = np.flatnonzero(is_seen)
        plain = scores.take(places)
        scores.put(places, (np.minimum if penalty > 1 else np.maximum)(plain / penalty, plain * penalty))
        ceiling = ceiling if penalty > 1 else np.maximum(ceiling / penalty, ceiling * penalty)
    peak = scores.max(axis=1)
    weights = scores - peak[:, None]
    np.exp(np.multiply(weights, 1 / temperature, out=weights), out=weights)
    known = weights.sum(axis=1).astype(float)
    omitted = listing.omitted_weight[rows] * np.exp(np.minimum(best_omitted - peak, 0) / temperature)
    ceiling_weight = np.exp(np.minimum(ceiling - peak, 0) / temperature)
    # The most that penalising omitted tokens moves their weight.
    shift = ceiling_weight * [seen.text_count + len(drafted) for numbers, seen, drafted in groups for _ in numbers]
    least = known + (np.maximum(omitted - shift, 0) if penalty > 1 else omitted)
    most = known + omitted + (shift if penalty < 1 else 0.0)

    # Tokens this light cannot together be needed to pass top-p, so they need no sorting.
    lightest = np.zeros(len(rows)) if top_p is None else np.maximum(0.5 * (known - top_p * most) / width, 0)
    eligible = weights > np.where(ceiling < peak, lightest, 1).astype(np.float32)[:, None]
    if (count := top_k or (RANKS_READ if top_p is None and is_greedy else width)) < width:
        eligible &= scores >= np.partition(scores, -count, axis=1)[:, -count, None]  # a tie with the k-th stays
    places = np.flatnonzero(eligible)
    owners = places // width
    places = places.take(np.lexsort((ids.take(places), -scores.take(places), owners)))  # ties go to the lowest id
    sorted_ids, sorted_weights, sorted_scores = (each.take(places).tolist() for each in (ids, weights, scores))

    ranked: list[Distribution | None] = []
    end = 0
    by_row = (np.bincount(owners, minlength=len(rows)), least, most, ceiling, ceiling_weight)
    for row, (size, low, high, limit, limit_weight) in enumerate(zip(*(each.tolist() for each in by_row), strict=True)):
        start, end = end, end + size
        kept, distribution = sorted_weights[start:end], None
        if size and top_p is None and top_k is None:
            distribution = Distribution(sorted_ids[start:end], kept, is_greedy)
            distribution._least, distribution._most = low, high
            distribution._sure = sum(score > limit for score in sorted_scores[start:end]) if limit_weight else math.inf
            distribution._markup_weights = partial(_weight_of, weights[row], vocabulary)
        else:
            length = size if top_p is None else _nucleus(kept, top_p * low, top_p * high)
            if length and sorted_scores[start + length - 1] > limit:
                distribution = Distribution(sorted_ids[start : start + length], kept[:length], is_greedy)
        ranked.append(distribution)
    return ranked


def _nucleus(weights: list[float], least: float, most: float) -> int:
    """The shortest run of the best whose weight exceeds a threshold between those two. 0 if they disagree on it."""
    running = list(accumulate(weights))
    length = min(len(weights), bisect_right(running, least) + 1)
    return length if length == min(len(weights), bisect_right(running, most) + 1) else 0


def _weight_of(weights: np.ndarray, vocabulary: Vocabulary, token: int) -> float:
    return weights.item(vocabulary.place[token])
