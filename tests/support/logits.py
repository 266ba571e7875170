"""Rows of logits as decoding gets them, and the official sampling rule written out plainly to compare with."""

import numpy as np
import torch

from la_neuron.engine.decoding.logits import Logits
from la_neuron.engine.decoding.sampling import Sampler, Sampling, SeenTokens
from la_neuron.engine.graphs import head_token_ids
from la_neuron.engine.model.summary import summarise


def summary_of(logits, temperature, markup):
    """Of logits [batch, rows, vocabulary] in the tokens' order. The padding would win if it were not masked."""
    size = logits.shape[-1]
    ids = head_token_ids(size).ravel()
    outputs = np.where(ids < size, logits.take(ids, axis=-1, mode="clip"), np.float32(99))
    return summarise(torch.from_numpy(outputs), torch.from_numpy(temperature), markup, size).numpy()


def summarised(logits, vocabulary, settings):
    heat = np.full((1, len(logits)), settings.sampling_temperature, np.float32)
    return Logits(vocabulary, summary_of(logits[None], heat, vocabulary.markup)[0], logits.__getitem__)


def distributions(logits, settings, seen, drafted=()):
    """A function from each row's number to its distribution."""
    sampler, sampling, rows = Sampler(logits), Sampling.of(settings), range(len(logits.likeliest))
    sampler.expect(rows, sampling, SeenTokens(logits.vocabulary, seen), drafted)
    sampler.sweep()
    committed = SeenTokens(logits.vocabulary, [*seen, *drafted])
    return lambda row: sampler.distributions[row] or sampler.complete(row, sampling, committed)


def advance(sequence, logits):
    """By its plain step."""
    step, sampler = sequence.next_step(), Sampler(logits)
    sequence.expect(step, sampler, 0)
    sampler.sweep()
    sequence.advance(step, sampler, 0)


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
