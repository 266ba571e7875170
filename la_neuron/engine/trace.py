"""The log of every pass, which `--trace` turns on."""

import logging

from la_neuron.checkpoint.tokenizer import Tokenizer
from la_neuron.decoding.sequence import Step
from la_neuron.engine.job import Job

TRACE = logging.getLogger("la_neuron.trace")
if TRACE.level == logging.NOTSET:
    TRACE.setLevel(logging.WARNING)  # an application that logs at INFO has not asked for every pass


def trace_step(graph: str, job: Job, step: Step, committed_from: int, tokenizer: Tokenizer) -> None:
    if not TRACE.isEnabledFor(logging.INFO):
        return
    committed = job.sequence.tokens[committed_from:]
    TRACE.info(
        "%s: request %d, slot %s, positions %d-%d%s -> %r %s",
        graph,
        job.number,
        job.slot,
        step.start,
        step.start + len(step.tokens) - 1,
        " + window" if step.window else "",
        tokenizer.decode(committed),
        committed,
    )
