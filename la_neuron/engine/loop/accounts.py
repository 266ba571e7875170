"""Books each pass: in the statistics of the engine and of its requests, and in the trace."""

import logging

from la_neuron.core.stats import Stats
from la_neuron.engine.backends.base import DecoderOutput, Timed
from la_neuron.engine.checkpoint.tokenizer import Tokenizer
from la_neuron.engine.decoding.logits import Logits
from la_neuron.engine.graphs import DTYPE_BYTES, PHASES, Graph
from la_neuron.engine.loop.scheduler import DecoderBatch, VisionBatch

TRACE = logging.getLogger("la_neuron.trace")  # every pass, which `--trace` turns on
if TRACE.level == logging.NOTSET:
    TRACE.setLevel(logging.WARNING)  # an application that logs at INFO has not asked for every pass


def add_times(accounts: list[Stats], ran: list[Timed], on_host: float) -> None:
    for stats in accounts:
        stats.add_time("host", on_host)
    for graph, seconds in ran:
        name, phase = graph.name, PHASES[graph.family]
        for stats in accounts:
            stats.add_pass(name, phase, seconds)


def add_vision(totals: Stats, batch: VisionBatch, graph: Graph) -> None:
    """Images that share a pass share its padding too."""
    TRACE.info("%s: %s patches", graph.name, ", ".join("{}×{}".format(*image.grid) for image in batch.images))
    used = sum(image.patches for image in batch.images)
    totals.patches_used += used
    totals.patches_padded += graph.rows
    for request, image in zip(batch.requests, batch.images, strict=False):
        if request.ended_at is None:
            request.sequence.stats.patches_used += image.patches
            request.sequence.stats.patches_padded += graph.rows * image.patches // used


def add_decoder(totals: Stats, batch: DecoderBatch, output: DecoderOutput, logits: Logits, dtype: str) -> None:
    """What the pass needed and what it computed. A graph with no cache length reads only what each entry needs."""
    graph, first = output.ran.graph, 0
    used, cached = sum(each.step.rows for each in batch.entries), sum(each.step.start for each in batch.entries)
    is_packed = graph.batch < len(batch.entries)
    full_row_bytes = logits.vocabulary.size * DTYPE_BYTES[dtype]
    row_bytes = output.logits.shape[1] * output.logits.itemsize if output.fetch_row else full_row_bytes

    def add(stats: Stats, rows: int, padded_rows: int, cache: int, padded_cache: int, logit_rows: range) -> None:
        stats.forward_passes += 1
        stats.rows_used += rows
        stats.rows_padded += padded_rows
        stats.cache_used += cache
        stats.cache_padded += padded_cache or cache
        stats.bytes_fetched += len(logit_rows) * row_bytes
        if not output.fetch_row:
            stats.full_logit_fetches += 1
        elif logits.fetched:
            fetches = sum(row in logit_rows for row in logits.fetched)
            stats.full_logit_fetches += fetches
            stats.bytes_fetched += fetches * full_row_bytes

    for request, (_, step, *_) in zip(batch.requests, batch.entries, strict=True):
        own, first = range(first, first + step.logit_rows), first + step.logit_rows
        if request.ended_at is None:
            padded = graph.rows * step.rows // used if is_packed else graph.rows
            add(request.sequence.stats, step.rows, padded, step.start, graph.length, own)
    if is_packed and graph.length:  # its prompts share their prefix
        cached = batch.entries[0].step.start
    add(totals, used, graph.batch * graph.rows, cached, graph.batch * graph.length, range(first))


def trace_decoder(batch: DecoderBatch, output: DecoderOutput, known: list[int], tokenizer: Tokenizer) -> None:
    """`known` counts each request's tokens before the pass."""
    for copy, (graph, _) in zip(batch.copies, output.copies, strict=True):
        TRACE.info("%s: slot %d from slot %d", graph.name, copy.slot, copy.source)
    for request, (slot, step, *_), count in zip(batch.requests, batch.entries, known, strict=True):
        positions, tokens = (
            f"{step.start}-{step.end - 1}{' + window' * len(step.windows)}",
            request.sequence.tokens[count:],
        )
        where = f"{output.ran.graph.name}: request {request.number}, slot {slot}, positions {positions}"
        TRACE.info("%s -> %r %s", where, tokenizer.decode(tokens), tokens)
