"""The logits of one pass, read from the graph's summary: how likely the model found a token, before any setting."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from la_neuron.core.results.boxes import MAX_COORDINATE
from la_neuron.engine.checkpoint.config import ModelConfig, SpecialTokens
from la_neuron.engine.graphs import CANDIDATES

NEARBY = 20  # thousandths: a coordinate's support is the probability of a value this close to it


class Vocabulary:
    """A row lists the markup tokens first, always at the same places, and then text tokens."""

    def __init__(self, config: ModelConfig) -> None:
        self.markup = SpecialTokens(config)
        self.guarded_markup = SpecialTokens(config, either_none=True)
        self.size = config.text_config.vocab_size
        self.markup_ids = np.array(self.markup.ids)
        self.place = {token: place for place, token in enumerate(self.markup.ids)}

    @cached_property
    def all_ids(self) -> np.ndarray:
        return np.concatenate([self.markup_ids, np.setdiff1d(np.arange(self.size), self.markup_ids)])


class Listing(NamedTuple):
    """Rows of logits. Every token that a row leaves out is a text token."""

    logits: np.ndarray  # [rows, listed tokens]
    text_ids: np.ndarray  # of the listed tokens that follow the markup
    best_omitted: np.ndarray  # [rows]
    omitted_weight: np.ndarray  # the sum of exp((logit - best_omitted) / temperature)

    @classmethod
    def of_summary(cls, summary: np.ndarray) -> "Listing":
        return cls(summary[:, : -CANDIDATES - 3], summary[:, -CANDIDATES - 3 : -3], summary[:, -3], summary[:, -2])

    @classmethod
    def of_every_token(cls, logits: np.ndarray, vocabulary: Vocabulary) -> "Listing":
        text_ids, rows = vocabulary.all_ids[len(vocabulary.markup_ids) :], len(logits)
        listed = logits.take(vocabulary.all_ids, axis=1)
        return cls(listed, np.broadcast_to(text_ids, (rows, len(text_ids))), np.full(rows, -np.inf), np.zeros(rows))

    def ids(self, rows: list[int], vocabulary: Vocabulary) -> np.ndarray:
        ids, markup = np.empty((len(rows), self.logits.shape[1]), np.intp), len(vocabulary.markup_ids)
        ids[:, :markup], ids[:, markup:] = vocabulary.markup_ids, self.text_ids[rows]
        return ids


class Scored(NamedTuple):
    """A token, with all that the answer keeps of its row."""

    token: int
    support: float  # what confidence is made of: a markup token's probability, a coordinate's with its neighbours'
    cumulative: np.ndarray | None = None  # for a coordinate: the probability of each value or a lower one
    probability: float | None = None  # with `alternatives`, only on request
    alternatives: tuple[tuple[int, float], ...] = ()


class Logits:
    """Whatever most rows need is computed for all of them at once, as a numpy call costs more than its arithmetic.

    Keep no `Logits` past the recording of its pass: the device may then reuse the memory that `fetch` reads.
    """

    def __init__(self, vocabulary: Vocabulary, summary: np.ndarray, fetch: Callable[[int], np.ndarray] | None) -> None:
        """`fetch` gives one row in full. Without it, `summary` is itself the full logits."""
        self.vocabulary = vocabulary
        self.fetched: dict[int, Listing] = {}
        self._fetch = fetch
        self.listing = Listing.of_summary(summary) if fetch else Listing.of_every_token(summary, vocabulary)
        logits, every, markup = self.listing.logits, np.arange(len(summary)), len(vocabulary.markup_ids)
        places = logits.argmax(axis=1)
        best = logits[every, places]
        total = summary[:, -1] if fetch else best + np.log(np.exp(logits - best[:, None]).sum(axis=1))
        text = self.listing.text_ids[every, np.maximum(places - markup, 0)].astype(np.intp)
        self.likeliest: list[int] = np.where(
            places < markup, vocabulary.markup_ids.take(places, mode="clip"), text
        ).tolist()
        self.best_logit: list[float] = best.tolist()
        self.log_total: list[float] = total.tolist()
        self._log_total = total
        self._cumulative: dict[int, np.ndarray] = {}
        self._accumulate(np.flatnonzero(places < len(vocabulary.markup.coordinates)).tolist())

    def _accumulate(self, rows: list[int]) -> None:
        logits = self.listing.logits[rows, : len(self.vocabulary.markup.coordinates)]
        logits -= self._log_total[rows, None]
        self._cumulative.update(zip(rows, np.exp(logits, out=logits).cumsum(axis=1, dtype=float), strict=True))

    def complete(self, row: int) -> Listing:
        """That row alone, with no token left out."""
        if self._fetch is None:
            return Listing(*(each[row : row + 1] for each in self.listing))
        if row not in self.fetched:
            self.fetched[row] = Listing.of_every_token(self._fetch(row)[None], self.vocabulary)
        return self.fetched[row]

    def probability(self, row: int, token: int) -> float:
        if token == self.likeliest[row]:
            logit = self.best_logit[row]
        elif (place := self.vocabulary.place.get(token)) is not None:
            logit = self.listing.logits.item(row, place)
        else:
            listing, at = (self.listing, row) if token in self.listing.text_ids[row] else (self.complete(row), 0)
            logit = listing.logits[at, len(self.vocabulary.markup_ids) :][listing.text_ids[at] == token].max()
        return math.exp(logit - self.log_total[row]) if logit < self.log_total[row] else 1.0

    def scored(self, row: int, token: int, alternatives: int | None = None) -> Scored:
        coordinates, cumulative = self.vocabulary.markup.coordinates, None
        if token in coordinates:
            if row not in self._cumulative:
                self._accumulate([row])
            cumulative = self._cumulative[row]
            support = probability_near(cumulative, token - coordinates.start, NEARBY)
        else:
            support = self.probability(row, token) if token in self.vocabulary.place else math.nan
        if alternatives is None:
            return Scored(token, support, cumulative)
        others = [other for other in self._best(row, alternatives + 1) if other[0] != token] if alternatives else []
        return Scored(token, support, cumulative, self.probability(row, token), tuple(others[:alternatives]))

    def _best(self, row: int, count: int) -> list[tuple[int, float]]:
        """The likeliest tokens and their probabilities."""
        listing, at = self.listing, row
        if np.count_nonzero(listing.logits[at] > listing.best_omitted[at]) < count:
            listing, at = self.complete(row), 0
        logits, [ids] = listing.logits[at], listing.ids([at], self.vocabulary)
        [places] = (logits >= np.partition(logits, -count)[-count]).nonzero()
        order = places[np.lexsort((ids[places], -logits[places]))][:count]  # ties go to the lowest id
        return [(token, self.probability(row, token)) for token in ids[order].tolist()]


def probability_near(cumulative: np.ndarray, value: int, distance: int) -> float:
    """That a coordinate is within that distance of the value."""
    within = cumulative.item(value + distance if value + distance < MAX_COORDINATE else MAX_COORDINATE)
    if value > distance:
        within -= cumulative.item(value - distance - 1)
    return within if within < 1 else 1.0
