"""One row of raw logits, read from the graph's summary and completed from the device only on demand."""

import math
from collections.abc import Callable
from functools import cached_property

import numpy as np

from la_neuron.checkpoint.config import Markup, ModelConfig
from la_neuron.shapes import CANDIDATES

NEARBY = 20  # thousandths: a coordinate's support is the probability of a value this close to it


class Vocabulary:
    """A row lists the markup tokens first, always at the same places, and then text tokens."""

    def __init__(self, config: ModelConfig) -> None:
        self.markup = Markup(config)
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
