"""Runs passes without waiting for them. It changes no request."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from la_neuron.core.threads import DaemonPool
from la_neuron.engine.backends.base import ANY_TIME, Backend, DecoderOutput, Turn, VisionOutput
from la_neuron.engine.decoding.logits import Logits, Vocabulary
from la_neuron.engine.decoding.sampling import Sampler
from la_neuron.engine.loop.scheduler import Batch, VisionBatch

THREAD_NAME = "la-neuron-pass"
LINGER_SECONDS = 0.2


class PassOutput(NamedTuple):
    output: VisionOutput | DecoderOutput
    sampler: Sampler | None  # of a decoder pass whose logits are finite


class ModelRunner:
    """Each pass in flight has a thread, which makes its inputs, takes its turn on the device, and sweeps its logits.

    So all of that but the turn overlaps with the other pass. With one pass in flight, the caller's thread does it.
    """

    def __init__(self, backend: Backend, vocabulary: Vocabulary) -> None:
        self._backend, self._vocabulary = backend, vocabulary
        self._threads = DaemonPool(backend.passes_in_flight, THREAD_NAME, LINGER_SECONDS)
        self._latest_turn = threading.Event()
        self._latest_turn.set()

    def launch(self, batch: Batch) -> Future[PassOutput]:
        if self._backend.passes_in_flight > 1:
            earlier, self._latest_turn = self._latest_turn, threading.Event()
            return self._threads.submit(partial(_in_turn, partial(self._run, batch), earlier, self._latest_turn))
        ended: Future[PassOutput] = Future()
        try:
            ended.set_result(self._run(batch, ANY_TIME))
        except Exception as error:
            ended.set_exception(error)
        return ended

    def _run(self, batch: Batch, turn: Turn) -> PassOutput:
        if isinstance(batch, VisionBatch):
            return PassOutput(self._backend.run_vision(batch.images, turn), None)
        output = self._backend.run_decoder(batch.entries, batch.copies, turn)
        if output.non_finite:
            return PassOutput(output, None)
        sampler, first = Sampler(Logits(self._vocabulary, output.logits, output.fetch_row)), 0
        for request, entry in zip(batch.requests, batch.entries, strict=True):
            request.sequence.expect(entry.step, sampler, first)
            first += entry.step.logit_rows
        sampler.sweep()
        return PassOutput(output, sampler)


def _in_turn(run: Callable[[Turn], PassOutput], earlier: threading.Event, own: threading.Event) -> PassOutput:
    @contextmanager
    def turn() -> Iterator[None]:
        earlier.wait()
        yield
        own.set()

    try:
        return run(turn())
    finally:  # a pass that fails before its turn must not let the next one jump the queue
        earlier.wait()
        own.set()
