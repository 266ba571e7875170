"""Shrinks each row of logits to the few that decoding is likely to need. `shapes.py` has the layout."""

import torch
from torch import Tensor

from la_neuron.checkpoint.config import Markup
from la_neuron.shapes import ABSENT_LOGIT, BEST_PER_GROUP, CANDIDATE_GROUPS


def summarise(logits: Tensor, temperature: Tensor, markup: Markup, vocabulary: int) -> Tensor:
    """The head's outputs [batch, rows, padded vocabulary] and temperatures [batch, rows] to [batch, rows, summary].

    Neuron refuses `sort` and has an open fault in top-k, so candidates are found with max and select alone. Every
    reduction is along the last axis.
    """
    grouped = logits.float().unflatten(-1, (CANDIDATE_GROUPS, -1))
    ids = torch.arange(logits.shape[-1], dtype=torch.int32, device=logits.device).reshape(-1, CANDIDATE_GROUPS).T
    is_token = ids < vocabulary
    is_text = is_token & ((ids < markup.coordinates.start) | (ids >= markup.coordinates.stop))
    for token in markup.structural:
        is_text = is_text & (ids != token)
    absent, no_id = grouped.new_full((), ABSENT_LOGIT), grouped.new_full((), vocabulary)

    rest, candidates, candidate_ids = torch.where(is_text, grouped, absent), [], []
    for _ in range(BEST_PER_GROUP):
        best = rest.amax(dim=-1)
        best_id = torch.where(rest == best[..., None], ids.float(), no_id).amin(dim=-1)
        rest = torch.where(ids.float() == best_id[..., None], absent, rest)
        candidates.append(best)
        candidate_ids.append(best_id)

    best_omitted, omitted_weight = _peak_and_weight(rest, temperature[..., None, None])
    peak, weight = _peak_and_weight(torch.where(is_token, grouped, absent))
    ranges = [markup.coordinates, *(range(token, token + 1) for token in markup.structural)]
    totals = [best_omitted, omitted_weight, peak + torch.log(weight)]
    return torch.cat([*(_logits_of(each, grouped) for each in ranges), *candidates, *candidate_ids, *totals], dim=-1)


def _peak_and_weight(grouped: Tensor, temperature: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The best logit m of all the groups, and the sum of exp((logit - m) / temperature)."""
    peak = grouped.amax(dim=-1).amax(dim=-1, keepdim=True)
    below = grouped - peak[..., None]
    weights = torch.exp(below if temperature is None else below / temperature)
    return peak, weights.sum(dim=-1).sum(dim=-1, keepdim=True)


def _logits_of(tokens: range, grouped: Tensor) -> Tensor:
    """Static slices. Consecutive tokens lie in consecutive groups, so only a few columns need turning."""
    first_column, offset = divmod(tokens.start, CANDIDATE_GROUPS)
    columns = grouped[..., first_column : tokens[-1] // CANDIDATE_GROUPS + 1]
    return columns.transpose(-1, -2).flatten(-2)[..., offset : offset + len(tokens)]
