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
from la_neuron.engine.trace import TRACE, trace_step
from la_neuron.errors import NumericalError
from la_neuron.records import Stats
from la_neuron.shapes import DTYPE_BYTES, Graph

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
        plan, sequence = self.backend.plan, job.sequence
        if job.copy_from is not None:
            self._copy_prefix(job)
        step, most_rows = sequence.next_step(), plan.profile.context_rows[-1]
        is_last = step.rows <= most_rows
        if not is_last:
            length = min(most_rows, len(sequence.tokens) - 1 - step.start)
            step = Step(step.start, step.tokens[:length], window=False)
        images = [
            (start, self.features.features(image, [self.totals, sequence.stats]))
            for start, image in job.prompt.images
            if start < step.start + len(step.tokens) and step.start < start + image.tokens
        ]
        started = time.perf_counter()
        graph = plan.context(step.rows, step.start)
        self._run(graph, {job: step}, self._feeds.image_inputs(graph, step, images), started, meanwhile, is_last)
        return len(step.tokens)

    def _copy_prefix(self, job: Job) -> None:
        started, graph = time.perf_counter(), self.backend.plan.copy(job.sequence.cached)
        source, job.copy_from = job.copy_from, None
        self.backend.copy(graph, {"source": np.array([source], np.int32), "slot": np.array([job.slot], np.int32)})
        TRACE.info("%s: request %d, slot %s from slot %s", graph.name, job.number, job.slot, source)
        for stats in (job.sequence.stats, self.totals):
            stats.add_pass(graph.name, "context", time.perf_counter() - started)

    def step(self, jobs: list[Job], meanwhile: HostWork) -> None:
        started = time.perf_counter()
        steps = {job: job.sequence.next_step() for job in jobs}
        rows, cached = max(step.rows for step in steps.values()), max(step.start for step in steps.values())
        graph = self.backend.plan.step([_slot(job) for job in jobs], rows, cached)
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
        rows = dict(zip(steps, batch_rows(graph, lanes), strict=True))
        logits = {job: self._logits_on_demand(output, row, job.sequence.stats) for job, row in rows.items()}
        if summary is None:
            finite = {job: np.isfinite(logits[job]()).all() for job in steps}
        else:  # any NaN or infinity shows in the log-sum-exp
            by_row = np.isfinite(summary[:, :, -1]).all(axis=1)
            finite = {job: by_row[row] for job, row in rows.items()}
        on_device = time.perf_counter() - sent
        if spoiled := [job for job in steps if not finite[job]]:
            raise NonFiniteLogitsError(graph, spoiled)
        for job, step in steps.items():
            sequence, before = job.sequence, len(job.sequence.tokens)
            if advances:
                sequence.advance(step, partial(self._row, None if summary is None else summary[rows[job]], logits[job]))
            else:
                sequence.cached = step.keys
            trace_step(graph.name, job, step, before, self.backend.source.tokenizer)
        on_host = time.perf_counter() - started - on_device
        summary_bytes = 0 if summary is None else summary[0].nbytes
        for job, step in steps.items():
            _account(job.sequence.stats, graph, [step], 1, summary_bytes, on_device, on_host)
        _account(self.totals, graph, list(steps.values()), graph.batch, summary_bytes, on_device, on_host)

    def _logits_on_demand(self, output: DecoderOutput, batch_row: int, stats: Stats) -> Callable[[], np.ndarray]:
        fetched: list[np.ndarray] = []

        def logits() -> np.ndarray:
            if not fetched:
                fetched.append(output.fetch_logits(batch_row))
                for account in (stats, self.totals):
                    account.full_logit_fetches += 1
                    account.bytes_fetched += fetched[0].size * DTYPE_BYTES[self.backend.dtype]
            return fetched[0]

        return logits

    def _row(self, summary: np.ndarray | None, logits: Callable[[], np.ndarray], index: int) -> LogitRow:
        return LogitRow(self.vocabulary, None if summary is None else summary[index], lambda: logits()[index])


def _slot(job: Job) -> int:
    assert job.slot is not None
    return job.slot


def _account(
    stats: Stats, graph: Graph, steps: list[Step], lanes: int, summary_bytes: int, on_device: float, on_host: float
) -> None:
    stats.forward_passes += 1
    stats.add_pass(graph.name, "context" if graph.family == "context" else "decode", on_device)
    stats.add_time("host", on_host)
    for step in steps:
        stats.rows_used += step.rows
        stats.cache_used += step.start
    stats.rows_padded += lanes * graph.rows
    stats.cache_padded += lanes * graph.length
    stats.bytes_fetched += lanes * summary_bytes
