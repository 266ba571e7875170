"""Sampling: a row of logits, read from the graph's summary, and its distribution after the sampling settings.

The summary leaves tokens out, but bounds both their best logit and their total weight. A question is answered from
the summary when every row within those bounds would give the same answer, and otherwise from the full row.

This is most of the host's work in a step. A numpy call costs more than a short Python loop, so the few tokens that can
be drawn are kept in lists.
"""

import math
from bisect import bisect_right
from collections.abc import Callable
from functools import cached_property, lru_cache
from itertools import accumulate

import numpy as np

from la_neuron.checkpoint.config import ModelConfig, SpecialTokens
from la_neuron.graphs import CANDIDATE_GROUPS, CANDIDATES
from la_neuron.settings import DecodeSettings

NEARBY = 20  # thousandths: a coordinate's support is the probability of a value this close to it

RANKS_READ = 5  # no window rule looks past a row's best five
ROUNDING = 1e-5  # generous, for a float32 log-sum-exp


class Vocabulary:
    """A row lists the markup tokens first, always at the same places, and then text tokens."""

    def __init__(self, config: ModelConfig) -> None:
        self.markup = SpecialTokens(config)
        self.size = config.text_config.vocab_size
        self.markup_ids = np.array(self.markup.ids)
        self.place = {token: place for place, token in enumerate(self.markup.ids)}

    @cached_property
    def all_ids(self) -> np.ndarray:
        return np.concatenate([self.markup_ids, np.setdiff1d(np.arange(self.size), self.markup_ids)])


class LogitRow:
    """Logits before penalty, temperature and truncation. Every token that is left out is a text token."""

    def __init__(self, vocabulary: Vocabulary, summary: np.ndarray | None, fetch: Callable[[], np.ndarray]) -> None:
        """Without a summary, the row is complete from the start."""
        self.vocabulary = vocabulary
        self._fetch = fetch
        self._ids: np.ndarray | None = None  # most rows never need them
        self.is_complete = False
        if summary is None:
            self.complete()
            peak = self.logits.max()
            self.log_total = float(peak) + math.log(np.exp(self.logits - peak).sum())
        else:
            self._summary = summary
            self.logits: np.ndarray = summary[: len(vocabulary.markup_ids) + CANDIDATES]
            self.best_omitted, self.omitted_weight, self.log_total = summary[-3:].tolist()
        place, markup_ids = self.logits.argmax(), vocabulary.markup_ids
        self.likeliest: int = (markup_ids if place < len(markup_ids) else self.ids).item(place)
        self.best_logit: float = self.logits.item(place)

    @property
    def ids(self) -> np.ndarray:
        if self._ids is None:
            candidates = self._summary[len(self.logits) : len(self.logits) + CANDIDATES]
            self._ids = np.concatenate([self.vocabulary.markup_ids, candidates], dtype=np.intp, casting="unsafe")
        return self._ids

    def complete(self) -> None:
        if not self.is_complete:
            self._ids = self.vocabulary.all_ids
            self.logits = self._fetch()[self.ids]
            self.best_omitted, self.omitted_weight, self.is_complete = -math.inf, 0.0, True

    def probability(self, token: int) -> float:
        if token == self.likeliest:
            return math.exp(min(0.0, self.best_logit - self.log_total))
        place = self.vocabulary.place.get(token)
        if place is None:
            if token not in self.ids:
                self.complete()
            return math.exp(min(0.0, self.logits[self.ids == token].max() - self.log_total))
        return math.exp(min(0.0, self.logits.item(place) - self.log_total))

    def support(self, token: int) -> float:
        """What confidence is made of: a markup token's probability, a coordinate's together with its neighbours'."""
        coordinates = self.vocabulary.markup.coordinates
        if token not in coordinates:
            return self.probability(token) if token in self.vocabulary.place else math.nan
        place = token - coordinates.start
        near = self.logits[max(0, place - NEARBY) : min(place + NEARBY + 1, len(coordinates))]
        return min(1.0, sum(np.exp(near - self.log_total).tolist()))

    def coordinate_probabilities(self) -> np.ndarray:
        return np.exp(self.logits[: len(self.vocabulary.markup.coordinates)] - self.log_total)

    def best(self, count: int) -> list[tuple[int, float]]:
        """The likeliest tokens and their probabilities."""
        order = ranked(self.ids, self.logits, self.logits >= kth_largest(self.logits, count))[:count]
        if self.logits[order[-1]] <= self.best_omitted:
            self.complete()
            return self.best(count)
        return [(token, self.probability(token)) for token in self.ids[order].tolist()]


def ranked(ids: np.ndarray, scores: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """The places where `chosen` is true, best first. Ties go to the lowest id."""
    [places] = chosen.nonzero()
    return places.take(np.lexsort((ids.take(places), -scores.take(places))))


def kth_largest(scores: np.ndarray, k: int) -> float:
    return np.partition(scores, -k)[-k] if k <= len(scores) else -math.inf


class SeenTokens:
    """The committed tokens, which the repetition penalty applies to."""

    def __init__(self, vocabulary: Vocabulary, tokens: list[int]) -> None:
        self._markup = vocabulary.place
        self.mask = np.zeros(vocabulary.size + CANDIDATE_GROUPS, dtype=bool)  # an empty group names a padded id
        self.text_count = 0
        for token in set(tokens):
            self.add(token)

    def add(self, token: int) -> None:
        if not self.mask[token]:
            self.mask[token] = True
            self.text_count += token not in self._markup


@lru_cache
def _odds_limit(top_p: float, temperature: float) -> float:
    """Below these log-odds against the best token, before the temperature, top-p keeps it alone."""
    return math.log(1 / max(top_p, 0.5) - 1) * (temperature or 1)


class Distribution:
    """Read it before the next token is committed: it depends on the tokens seen."""

    _tokens: list[int]  # those that can be drawn, best first
    _weights: list[float]
    _total: tuple[float, float]  # the least and the most that all the weights can add up to
    _sure: float  # this many of the best are certain to outrank every omitted token
    _untruncated: np.ndarray | None  # with neither top-p nor top-k: the weight at each place of the row

    def __init__(self, row: LogitRow, settings: DecodeSettings, seen: SeenTokens) -> None:
        self.row = row
        self._settings = settings
        self._seen = seen
        if not (self._is_plainly_one_token() or self._apply_sampling()):
            self._complete()

    def _complete(self) -> None:
        self.row.complete()
        self._apply_sampling()

    def _keep(self, tokens: list[int], weights: list[float]) -> None:
        total = sum(weights)
        self._tokens, self._weights, self._total, self._sure = tokens, weights, (total, total), math.inf
        self._untruncated = None

    def _is_plainly_one_token(self) -> bool:
        """Whether top-p keeps one token, by the row's total alone: a penalty only lowers the rest, as cooling does."""
        row, settings = self.row, self._settings
        penalty, temperature, top_p = settings.repetition_penalty, settings.temperature, settings.top_p
        if top_p is None or penalty < 1 or temperature > 1:
            return False
        token, logit = row.likeliest, row.best_logit
        rest = abs(math.expm1(logit - row.log_total)) + ROUNDING * (1 + abs(logit))
        if self._seen.mask[token]:
            logit = logit / penalty if logit > 0 else logit * penalty
        if math.log(rest) + row.log_total - logit >= _odds_limit(top_p, temperature):
            return False
        self._keep([token], [1.0])
        return True

    def _apply_sampling(self) -> bool:
        """Ranks the tokens that can be drawn. False if the summary cannot tell which those are."""
        row, settings = self.row, self._settings
        penalty, temperature = settings.repetition_penalty, settings.sampling_temperature
        top_p, top_k = settings.top_p, settings.top_k
        scores, ids = row.logits, row.ids
        ceiling = row.best_omitted  # no omitted token scores more
        if penalty != 1:  # a positive logit is divided by it, and any other multiplied
            [places] = self._seen.mask.take(ids).nonzero()
            scores, seen = scores.copy(), scores.take(places)
            scores.put(places, (np.minimum if penalty > 1 else np.maximum)(seen / penalty, seen * penalty))
            ceiling = max(ceiling, ceiling / penalty if ceiling > 0 else ceiling * penalty)
        peak = scores.item(scores.argmax())
        if ceiling >= peak:
            return False
        weights = scores - peak
        np.exp(np.multiply(weights, 1 / temperature, out=weights), out=weights)
        known = float(np.add.reduce(weights))
        omitted = row.omitted_weight * math.exp((row.best_omitted - peak) / temperature)
        ceiling_weight = math.exp((ceiling - peak) / temperature)
        shift = self._seen.text_count * ceiling_weight  # the most that penalising omitted tokens moves their weight
        least = known + (max(0.0, omitted - shift) if penalty > 1 else omitted)
        most = known + omitted + (shift if penalty < 1 else 0.0)

        # Tokens this light cannot together be needed to pass top-p, so they need no sorting.
        lightest = 0.0 if top_p is None else min(1.0, 0.5 * (known - top_p * most) / len(weights))
        eligible = weights >= lightest if lightest > 0 else weights > 0
        if count := top_k or (RANKS_READ if top_p is None and not settings.temperature else None):
            eligible &= scores >= kth_largest(scores, count)  # a tie with the k-th stays
        order = ranked(ids, scores, eligible)
        tokens, kept = ids.take(order).tolist(), weights.take(order).tolist()
        if top_p is None and top_k is None:
            self._tokens, self._weights, self._total, self._untruncated = tokens, kept, (least, most), weights
            self._sure = int((scores[order] > ceiling).sum()) if ceiling_weight else math.inf
            return True
        length = len(order)
        if top_p is not None:
            running = list(accumulate(kept))
            length = min(length, bisect_right(running, top_p * least) + 1)
            if length < min(len(order), bisect_right(running, top_p * most) + 1):
                return False
        self._keep(tokens[:length], kept[:length])
        return scores.item(order[length - 1]) > ceiling

    @property
    def best(self) -> int:
        return self._tokens[0]

    def probability(self, tokens: tuple[int, ...], compared_with: float) -> float:
        """The markup tokens' total probability, exact enough to be compared with that threshold."""
        weight = 0.0
        for token in tokens:
            if self._untruncated is not None:
                weight += self._untruncated.item(self.row.vocabulary.place[token])
            elif token in self._tokens:
                weight += self._weights[self._tokens.index(token)]
        least, most = self._total
        if least < most and weight / most <= compared_with <= weight / least and not self.row.is_complete:
            self._complete()
            return self.probability(tokens, compared_with)
        return weight / most

    def coordinates_among_best(self, count: int) -> list[int]:
        coordinates = self.row.vocabulary.markup.coordinates
        found = [token for token in self._tokens[:count] if token in coordinates]
        if found and self._tokens.index(found[-1]) >= self._sure:
            self._complete()
            return self.coordinates_among_best(count)
        return found

    def non_coordinate_among_best(self, count: int) -> int | None:
        coordinates = self.row.vocabulary.markup.coordinates
        found = next((at for at, token in enumerate(self._tokens[:count]) if token not in coordinates), None)
        if (count - 1 if found is None else found) >= self._sure:
            self._complete()
            return self.non_coordinate_among_best(count)
        return None if found is None else self._tokens[found]

    def pick(self, uniform: float) -> int:
        """The best token at temperature 0, and otherwise the draw for this number from [0, 1)."""
        if not self._settings.temperature or (len(self._tokens) == 1 and self._sure == math.inf):
            return self.best
        running, (least, most) = list(accumulate(self._weights)), self._total
        drawn = bisect_right(running, uniform * most)
        if drawn >= self._sure or drawn != bisect_right(running, uniform * least):
            self._complete()
            return self.pick(uniform)
        return self._tokens[min(drawn, len(running) - 1)]
