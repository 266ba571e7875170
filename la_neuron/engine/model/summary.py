"""The logit summary, which a graph returns in place of the full logits. `graphs.py` gives the layout of its rows.

Neuron refuses `sort` and has an open fault in top-k, so candidates are found with max and select alone. Every
reduction is along the last axis.
"""

import torch
from torch import Tensor

from la_neuron.engine.checkpoint.config import SpecialTokens
from la_neuron.engine.graphs import ABSENT_LOGIT, BEST_PER_GROUP, CANDIDATE_GROUPS
from la_neuron.engine.model.layers import Ranks

ONE_RANK = Ranks()


def summarise(
    logits: Tensor, temperature: Tensor, markup: SpecialTokens, vocabulary: int, ranks: Ranks = ONE_RANK
) -> Tensor:
    """A rank's share of the head's outputs [..., tokens] and temperatures [...] to the whole [..., summary].

    A rank holds whole groups. It reduces each to a few figures, and only those are gathered.
    """
    grouped, heat = logits.float().unflatten(-1, (CANDIDATE_GROUPS // ranks.count, -1)), temperature[..., None]
    groups, depth = (torch.arange(size, dtype=torch.int32, device=logits.device) for size in grouped.shape[-2:])
    ids = (groups + ranks.index() * len(groups))[:, None] + CANDIDATE_GROUPS * depth
    is_text = (ids < vocabulary) & ((ids < markup.coordinates.start) | (ids >= markup.coordinates.stop))
    for token in markup.structural:
        is_text = is_text & (ids != token)
    # Consecutive tokens lie in consecutive groups, so a few columns hold all the markup.
    columns = sorted({token // CANDIDATE_GROUPS for token in markup.ids})
    figures = [
        *(grouped[..., each] for each in columns),
        *_reduce_groups(grouped, ids.float(), is_text, vocabulary, heat),
    ]
    gathered = ranks.gather(torch.stack(figures, dim=-2))  # [..., figures, groups]

    listed = gathered[..., :-3, :].flatten(-2)
    ranges = [markup.coordinates, *(range(token, token + 1) for token in markup.structural)]
    places = (divmod(each.start, CANDIDATE_GROUPS) for each in ranges)
    starts = [columns.index(column) * CANDIDATE_GROUPS + offset for column, offset in places]
    of_markup = torch.cat([listed[..., at : at + len(each)] for at, each in zip(starts, ranges, strict=True)], dim=-1)
    omitted, omitted_weight, text_total = (gathered[..., at, :] for at in (-3, -2, -1))
    best_omitted = omitted.amax(dim=-1, keepdim=True)
    weight = (omitted_weight * torch.exp((omitted - best_omitted) / heat)).sum(dim=-1, keepdim=True)
    parts = torch.cat([of_markup, text_total], dim=-1)
    total = _log_sum_exp(parts, parts.amax(dim=-1))[..., None]
    return torch.cat([of_markup, listed[..., len(columns) * CANDIDATE_GROUPS :], best_omitted, weight, total], dim=-1)


def _reduce_groups(grouped: Tensor, ids: Tensor, is_text: Tensor, vocabulary: int, heat: Tensor) -> list[Tensor]:
    """Of each group's text tokens: the best logits, their ids, and the three figures that end a summary's row."""
    absent, no_id = grouped.new_full((), ABSENT_LOGIT), grouped.new_full((), vocabulary)
    text = torch.where(is_text, grouped, absent)
    rest, candidates, candidate_ids = text, [], []
    for _ in range(BEST_PER_GROUP):
        best = rest.amax(dim=-1)
        best_id = torch.where(rest == best[..., None], ids, no_id).amin(dim=-1)
        rest = torch.where(ids == best_id[..., None], absent, rest)
        candidates.append(best)
        candidate_ids.append(best_id)
    omitted = rest.amax(dim=-1)
    omitted_weight = torch.exp((rest - omitted[..., None]) / heat[..., None]).sum(dim=-1)
    return [*candidates, *candidate_ids, omitted, omitted_weight, _log_sum_exp(text, candidates[0])]


def _log_sum_exp(values: Tensor, peak: Tensor) -> Tensor:
    return peak + torch.log(torch.exp(values - peak[..., None]).sum(dim=-1))
