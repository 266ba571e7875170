"""Rows of logits as decoding gets them, and the official sampling rule written out plainly to compare with."""

import numpy as np
import torch

from la_neuron.decoding.sampling import LogitRow
from la_neuron.graphs import head_token_ids
from la_neuron.model.decoder import summarise


def summary_of(logits, temperature, markup):
    """Of logits [batch, rows, vocabulary] in the tokens' order. The padding would win if it were not masked."""
    size = logits.shape[-1]
    ids = head_token_ids(size).ravel()
    outputs = np.where(ids < size, logits.take(ids, axis=-1, mode="clip"), np.float32(99))
    return summarise(torch.from_numpy(outputs), torch.from_numpy(temperature), markup, size).numpy()


def summarised_rows(logits, vocabulary, settings):
    [summary] = summary_of(
        logits[None], np.full((1, len(logits)), settings.sampling_temperature, np.float32), vocabulary.markup
    )
    return [LogitRow(vocabulary, summary[at], lambda at=at: logits[at]) for at in range(len(logits))]


def official_probabilities(logits, seen, settings):
    """Penalty, temperature, top-p, top-k, softmax, over the whole vocabulary and in float64."""
    scores, penalty = logits.astype(float), settings.repetition_penalty
    scores[seen] = np.where(scores[seen] > 0, scores[seen] / penalty, scores[seen] * penalty)
    weights = np.exp((scores - scores.max()) / (settings.temperature or 1))
    if settings.top_p:
        order = np.argsort(-scores, kind="stable")
        past = np.searchsorted(weights[order].cumsum(), settings.top_p * weights.sum(), "right") + 1
        weights[order[past:]] = 0
    if settings.top_k:
        weights[scores < np.sort(scores)[-settings.top_k]] = 0
    return weights / weights.sum()
