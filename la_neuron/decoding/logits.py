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

    def __init__(self, vocabulary: Vocabulary, summary: np.ndarray, fetch: Callable[[], np.ndarray]) -> None:
        self.vocabulary = vocabulary
        self._fetch = fetch
        known = len(vocabulary.markup_ids) + CANDIDATES
        self.logits = summary[:known]
        self.ids = np.concatenate([vocabulary.markup_ids, summary[known : known + CANDIDATES].astype(np.intp)])
        self.best_omitted, self.omitted_weight, self.log_total = summary[-3:].tolist()
        self.is_complete = False

    def complete(self) -> None:
        if not self.is_complete:
            self.ids = self.vocabulary.all_ids
            self.logits = self._fetch()[self.ids]
            self.best_omitted, self.omitted_weight, self.is_complete = -math.inf, 0.0, True

    @property
    def likeliest(self) -> int:
        return int(self.ids[self.logits.argmax()])

    def probability(self, token: int) -> float:
        place = self.vocabulary.place.get(token)
        if place is None:
            if token not in self.ids:
                self.complete()
            return math.exp(min(0.0, self.logits[self.ids == token].max() - self.log_total))
        return math.exp(min(0.0, self.logits[place] - self.log_total))

    def support(self, token: int) -> float:
        """What confidence is made of: a markup token's probability, a coordinate's together with its neighbours'."""
        coordinates = self.vocabulary.markup.coordinates
        if token not in coordinates:
            return self.probability(token) if token in self.vocabulary.place else math.nan
        place = token - coordinates.start
        near = self.logits[max(0, place - NEARBY) : min(place + NEARBY + 1, len(coordinates))]
        return min(1.0, float(np.exp(near - self.log_total).sum()))

    def best(self, count: int) -> list[tuple[int, float]]:
        """The likeliest tokens and their probabilities."""
        order = rank(self.ids, self.logits, np.flatnonzero(self.logits >= kth_largest(self.logits, count)))[:count]
        if self.logits[order[-1]] <= self.best_omitted:
            self.complete()
            return self.best(count)
        return [(token, self.probability(token)) for token in self.ids[order].tolist()]


def rank(ids: np.ndarray, scores: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Those places, best first. Ties go to the lowest id."""
    return places[np.lexsort((ids[places], -scores[places]))]


def kth_largest(scores: np.ndarray, k: int) -> float:
    return np.partition(scores, -k)[-k] if k <= len(scores) else -math.inf
