"""Shrinks each row of logits to the few that decoding is likely to need. `shapes.py` has the layout."""

import torch
import torch.nn.functional as F
from torch import Tensor

from la_neuron.checkpoint.config import Markup
from la_neuron.shapes import ABSENT_LOGIT, BEST_PER_GROUP, CANDIDATE_GROUPS


def summarise(logits: Tensor, temperature: Tensor, markup: Markup) -> Tensor:
    """Float32 logits [batch, rows, vocabulary] to [batch, rows, summary].

    Neuron refuses `sort` and has an open fault in top-k, so candidates are found with max and select alone.
    """
    vocabulary = logits.shape[-1]
    padded = F.pad(logits, (0, -vocabulary % CANDIDATE_GROUPS))
    ids = torch.arange(padded.shape[-1], dtype=torch.int32, device=logits.device)
    is_text = (ids < vocabulary) & ((ids < markup.coordinates.start) | (ids >= markup.coordinates.stop))
    for token in markup.structural:
        is_text = is_text & (ids != token)
    absent = logits.new_full((), ABSENT_LOGIT)
    # Groups are strided, so that tokens with neighbouring ids, such as digits, do not crowd each other out.
    rest = torch.where(is_text, padded, absent).reshape(*logits.shape[:2], -1, CANDIDATE_GROUPS)
    group_ids = ids.float().reshape(-1, CANDIDATE_GROUPS)
    no_id = logits.new_full((), vocabulary)
    candidates, candidate_ids = [], []
    for _ in range(BEST_PER_GROUP):
        best = rest.amax(dim=2, keepdim=True)
        best_id = torch.where(rest == best, group_ids, no_id).amin(dim=2, keepdim=True)
        rest = torch.where(group_ids == best_id, absent, rest)
        candidates.append(best[:, :, 0])
        candidate_ids.append(best_id[:, :, 0])

    omitted = rest.flatten(2)
    best_omitted = omitted.amax(dim=-1, keepdim=True)
    omitted_weight = torch.exp((omitted - best_omitted) / temperature[:, None, None]).sum(dim=-1, keepdim=True)
    peak = logits.amax(dim=-1, keepdim=True)
    log_total = peak + torch.log(torch.exp(logits - peak).sum(dim=-1, keepdim=True))
    coordinates = logits[..., markup.coordinates.start : markup.coordinates.stop]
    structural = [logits[..., token : token + 1] for token in markup.structural]
    return torch.cat(
        [coordinates, *structural, *candidates, *candidate_ids, best_omitted, omitted_weight, log_total], dim=-1
    )
