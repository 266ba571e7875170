"""Runs one decoder pass: picks its graph, feeds it, and hands each request its rows."""

import time
from collections.abc import Callable
from functools import partial

import numpy as np

from la_neuron.backends.protocol import Backend, DecoderOutput, Inputs
from la_neuron.checkpoint.config import WINDOW
from la_neuron.decoding.logits import LogitRow, Vocabulary
from la_neuron.decoding.sequence import Step
from la_neuron.engine.features import FeatureStore
from la_neuron.engine.feeds import FeedMaker, Lane, batch_rows
from la_neuron.engine.job import Job
from la_neuron.engine.trace import trace_step
from la_neuron.errors import NumericalError
from la_neuron.records import Stats
from la_neuron.shapes import Graph

HostWork = Callable[[], None]  # done while the device runs a pass


class NonFiniteLogitsError(NumericalError):
    def __init__(self, graph: Graph, jobs: list[Job]) -> None:
        super().__init__(
            f"{graph.name} gave non-finite logits (NaN or infinity). The weights may be damaged; "
            "`la-neuron verify` compares them with their checkpoint"
        )
        self.jobs = jobs


class PassRunner:
    def __init__(self, backend: Backend, feature_cache_bytes: int) -> None:
        self.backend = backend
        self.vocabulary = Vocabulary(backend.source.config)
        self.features = FeatureStore(backend, feature_cache_bytes)
        self.totals = Stats()
        self._feeds = FeedMaker(backend.source.config.text_config, backend.plan.cache)

    def needs_context(self, job: Job) -> bool:
        """Whether more is pending than a window graph carries."""
        sequence, (start, image) = job.sequence, job.prompt.images[-1]
        in_image = sequence.cached < start + image.tokens
        return job.copy_from is not None or in_image or len(sequence.next_step().tokens) > WINDOW

    def context(self, job: Job, meanwhile: HostWork) -> int:
        """Runs the next piece of a prompt, and returns its length. The last piece also takes the first step."""
        plan, sequence, copying = self.backend.plan, job.sequence, job.copy_from is not None
        step = sequence.next_step()
        is_last = step.rows <= plan.piece_rows(copying)
        if not is_last:
            length = min(plan.piece_rows(copying), len(sequence.tokens) - 1 - step.start)
            step = Step(step.start, step.tokens[:length], window=False)
        images = [
            (start, self.features.features(image, [self.totals, sequence.stats]))
            for start, image in job.prompt.images
            if start < step.start + len(step.tokens) and step.start < start + image.tokens
        ]
        started = time.perf_counter()
        graph = (plan.copy if copying else plan.context)(step.rows, step.keys)
        extra = self._feeds.image_inputs(graph, step, images)
        if copying:
            extra["source"], job.copy_from = np.array([job.copy_from], np.int32), None
        self._run(graph, {job: step}, extra, started, meanwhile, advances=is_last)
        return len(step.tokens)

    def step(self, jobs: list[Job], meanwhile: HostWork) -> None:
        started = time.perf_counter()
        steps = {job: job.sequence.next_step() for job in jobs}
        rows, keys = max(step.rows for step in steps.values()), max(step.keys for step in steps.values())
        graph = self.backend.plan.step([_slot(job) for job in jobs], rows, keys)
        self._run(graph, steps, {}, started, meanwhile, advances=True)

    def _run(
        self, graph: Graph, steps: dict[Job, Step], extra: Inputs, started: float, meanwhile: HostWork, advances: bool
    ) -> None:
        lanes = [Lane(_slot(job), step, job.sequence.settings.divisor) for job, step in steps.items()]
        inputs = self._feeds.inputs(graph, lanes) | extra
        sent = time.perf_counter()
        output = self.backend.decode(graph, inputs)
        meanwhile()
        summary = output.wait()
        on_device = time.perf_counter() - sent
        rows = dict(zip(steps, batch_rows(graph, lanes), strict=True))
        finite = np.isfinite(summary[:, :, -1]).all(axis=1)  # any NaN or infinity shows in the log-sum-exp
        if spoiled := [job for job in steps if not finite[rows[job]]]:
            raise NonFiniteLogitsError(graph, spoiled)
        for job, step in steps.items():
            sequence, before = job.sequence, len(job.sequence.tokens)
            if advances:
                sequence.advance(step, self._row_reader(output, summary, rows[job], sequence.stats))
            else:
                sequence.cached = step.keys
            trace_step(graph.name, job, step, before, self.backend.source.tokenizer)
        on_host = time.perf_counter() - started - on_device
        for job, step in steps.items():
            _account(job.sequence.stats, graph, [step], 1, summary, on_device, on_host)
        _account(self.totals, graph, list(steps.values()), graph.batch, summary, on_device, on_host)

    def _row_reader(
        self, output: DecoderOutput, summary: np.ndarray, batch_row: int, stats: Stats
    ) -> Callable[[int], LogitRow]:
        fetched: list[np.ndarray] = []

        def full_row(index: int) -> np.ndarray:
            if not fetched:
                fetched.append(output.fetch_logits(batch_row))
                for account in (stats, self.totals):
                    account.full_logit_fetches += 1
                    account.bytes_fetched += fetched[0].nbytes
            return fetched[0][index]

        return lambda index: LogitRow(self.vocabulary, summary[batch_row, index], partial(full_row, index))


def _slot(job: Job) -> int:
    assert job.slot is not None
    return job.slot


def _account(
    stats: Stats, graph: Graph, steps: list[Step], lanes: int, summary: np.ndarray, on_device: float, on_host: float
) -> None:
    stats.forward_passes += 1
    stats.add_pass(graph.name, "context" if graph.reads_prompt else "decode", on_device)
    stats.add_time("host", on_host)
    for step in steps:
        stats.rows_used += step.rows
        stats.cache_used += step.keys
    stats.rows_padded += lanes * graph.rows
    stats.cache_padded += lanes * graph.length
    stats.bytes_fetched += lanes * summary[0].nbytes
