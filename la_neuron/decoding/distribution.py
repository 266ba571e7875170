"""A row's probabilities after penalty, temperature, top-p and top-k.

The summary leaves tokens out, but bounds both their best logit and their total weight. A question is answered from
the summary when every row within those bounds would give the same answer, and otherwise from the full row.
"""

import math

import numpy as np

from la_neuron.decoding.logits import LogitRow, Vocabulary, kth_largest, rank
from la_neuron.decoding.settings import DecodeSettings
from la_neuron.shapes import CANDIDATE_GROUPS

RANKS_READ = 5  # no window rule looks past a row's best five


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


class Distribution:
    """Read it before the next token is committed: it depends on the tokens seen."""

    def __init__(self, row: LogitRow, settings: DecodeSettings, seen: SeenTokens) -> None:
        self.row = row
        self._settings = settings
        self._seen = seen
        self._coordinates = row.vocabulary.markup.coordinates
        if not self._weigh():
            self._complete()

    def _complete(self) -> None:
        self.row.complete()
        self._weigh()

    def _weigh(self) -> bool:
        """Ranks the tokens that can be drawn. False if the summary cannot tell which those are."""
        row, settings = self.row, self._settings
        penalty, divisor = settings.repetition_penalty, settings.divisor
        scores = row.logits
        ceiling = row.best_omitted  # no omitted token scores more
        if penalty != 1:
            seen = self._seen.mask[row.ids].nonzero()
            scores = scores.copy()
            scores[seen] = _penalised(scores[seen], penalty)
            ceiling = max(ceiling, ceiling / penalty if ceiling > 0 else ceiling * penalty)
        top = int(scores.argmax())
        peak = float(scores[top])
        if ceiling >= peak:
            return False
        weights = np.exp((scores - peak) / divisor)
        known = float(weights.sum())
        omitted = row.omitted_weight * math.exp((row.best_omitted - peak) / divisor)
        ceiling_weight = math.exp((ceiling - peak) / divisor)
        shift = self._seen.text_count * ceiling_weight  # the most that penalising omitted tokens moves their weight
        least = known + (max(0.0, omitted - shift) if penalty > 1 else omitted)
        most = known + omitted + (shift if penalty < 1 else 0.0)

        if settings.top_p is None and settings.top_k is None:
            floor = -math.inf if settings.temperature else kth_largest(scores, RANKS_READ)
            order = rank(row.ids, scores, np.flatnonzero((scores >= floor) & (weights > 0)))
            self._total, self._weights = (least, most), weights
            self._sure = int((scores[order] > ceiling).sum()) if ceiling_weight else math.inf
        elif settings.top_p is not None and max(settings.top_p, 0.5) * most < 1:  # the usual case: one token is enough
            order = np.array([top])
            self._keep_only(order, weights)
        else:
            order = self._truncated(scores, weights, known, least, most)
            if not row.is_complete and (len(order) == 0 or scores[order[-1]] <= ceiling):
                return False
            order = order[weights[order] > 0]
            self._keep_only(order, weights)
        self._order = order
        self._ranked: list[int] = row.ids[order[:RANKS_READ]].tolist()
        return True

    def _truncated(
        self, scores: np.ndarray, weights: np.ndarray, known: float, least: float, most: float
    ) -> np.ndarray:
        """What top-p and then top-k keep, best first; nothing, if that depends on the omitted weight."""
        top_p, top_k = self._settings.top_p, self._settings.top_k
        eligible = scores >= (kth_largest(scores, top_k) if top_k else -math.inf)  # a tie with the k-th stays
        if top_p is None:
            return rank(self.row.ids, scores, np.flatnonzero(eligible))
        # Tokens this light cannot together be needed to pass top-p, so they need no sorting.
        eligible &= weights >= min(1.0, 0.5 * (known - top_p * most) / len(weights))
        order = rank(self.row.ids, scores, np.flatnonzero(eligible))
        fewest, greatest = np.searchsorted(weights[order].cumsum(dtype=float), [top_p * least, top_p * most], "right")
        return order[: fewest + 1] if min(greatest, len(order) - 1) <= fewest else order[:0]

    def _keep_only(self, order: np.ndarray, weights: np.ndarray) -> None:
        self._weights = np.zeros(len(weights), np.float32)
        self._weights[order] = kept = weights[order]
        total = float(kept.sum())
        self._total, self._sure = (total, total), math.inf

    @property
    def best(self) -> int:
        return self._ranked[0]

    def probability(self, tokens: tuple[int, ...], compared_with: float) -> float:
        """The markup tokens' total probability, exact enough to be compared with that threshold."""
        weight = sum(float(self._weights[self.row.vocabulary.place[token]]) for token in tokens)
        least, most = self._total
        if weight / most <= compared_with <= weight / least and not self.row.is_complete and least < most:
            self._complete()
            return self.probability(tokens, compared_with)
        return weight / most

    def coordinates_among_best(self, count: int) -> list[int]:
        ranks = [rank_ for rank_, token in enumerate(self._ranked[:count]) if token in self._coordinates]
        if ranks and ranks[-1] >= self._sure:
            self._complete()
            return self.coordinates_among_best(count)
        return [self._ranked[rank_] for rank_ in ranks]

    def non_coordinate_among_best(self, count: int) -> int | None:
        found = next((at for at, token in enumerate(self._ranked[:count]) if token not in self._coordinates), None)
        if (count - 1 if found is None else found) >= self._sure:
            self._complete()
            return self.non_coordinate_among_best(count)
        return None if found is None else self._ranked[found]

    def pick(self, chance: float) -> int:
        """The best token at temperature 0, and otherwise the draw for this number from [0, 1)."""
        if not self._settings.temperature or (len(self._order) == 1 and self._sure == math.inf):
            return self.best
        running = self._weights[self._order].cumsum(dtype=float)
        first, last = np.searchsorted(running, [chance * total for total in self._total], "right")
        if first != last or last >= self._sure:
            self._complete()
            return self.pick(chance)
        return int(self.row.ids[self._order[min(first, len(running) - 1)]])


def _penalised(logits: np.ndarray, penalty: float) -> np.ndarray:
    """A positive logit is divided by the penalty, and any other multiplied."""
    return np.where(logits > 0, logits / penalty, logits * penalty)
