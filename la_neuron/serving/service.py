"""What the requests of one server share: admission control, the way to a replica, and the Prometheus metrics."""

import asyncio
import hashlib
import os
import time
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing
from dataclasses import dataclass
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from la_neuron.core.errors import InputError, LaNeuronError
from la_neuron.core.protocol import (
    ERROR_STATUSES,
    BusyError,
    DeadlineError,
    Record,
    TooLargeError,
    error_from,
    error_record,
)
from la_neuron.core.settings import MIB, ServerOptions
from la_neuron.core.stats import StopReason
from la_neuron.engine.calls.call import PROMPTS_AHEAD_PER_SLOT
from la_neuron.engine.calls.pipeline import MAX_PROMPTS
from la_neuron.serving.replica_worker import EstimateCost, Loaded, RunRequest
from la_neuron.serving.replicas import ReplicaPlacement, ReplicaPool
from la_neuron.serving.replies import Envelope, WholeReply, whole_reply
from la_neuron.serving.requests import Cost, InferenceRequest, calls_at_once, cost_of, image_size

PROMPTS_PER_SLOT = 16
CLIENT_LEFT = 499  # as nginx logs it

LATENCY_BUCKETS = (0.05, 0.1, 0.25, 0.5, 1, 2, 4, 8, 15, 30, 60, 120, 480)  # seconds


@dataclass
class Ticket:
    """One request's share."""

    prompts: int = 0
    bytes: int = 0
    large_prompts: int = 0  # those of `prompts` that belong to large requests


class Admission:
    """Used from the event loop only."""

    def __init__(self, max_bytes: int) -> None:
        self.held = Ticket()
        self._max_bytes = max_bytes

    def take_bytes(self, ticket: Ticket, count: int) -> None:
        self.refuse_if_too_large(0, ticket.bytes + count)
        if self.held.bytes + count > self._max_bytes:
            raise BusyError(f"the server is busy: it holds {self.held.bytes // MIB:,} MiB of images. Try again shortly")
        ticket.bytes += count
        self.held.bytes += count

    def take_prompts(self, ticket: Ticket, count: int, limit: int, window: int) -> None:
        """A large request counts as the `window` of prompts that a call holds. Room is always left for small ones."""
        self.refuse_if_too_large(count, 0)
        charge = min(count, window, max(1, limit // 2))
        large = charge if charge < count else 0
        if large and self.held.large_prompts + large > max(limit - charge, charge):
            raise BusyError("the server is busy with other requests of many tiles, pages or queries. Try again shortly")
        self.refuse_if_full(limit, charge)
        for each in (ticket, self.held):
            each.prompts += charge
            each.large_prompts += large

    def refuse_if_too_large(self, prompts: int, decoded_bytes: int) -> None:
        if prompts > MAX_PROMPTS:
            raise TooLargeError(
                f"this request would take {prompts:,} prompts, over the limit of {MAX_PROMPTS:,}. "
                "Use larger tiles, or fewer labels, queries or pages"
            )
        if decoded_bytes > self._max_bytes:
            raise TooLargeError(
                f"this request would take {decoded_bytes // MIB:,} MiB once decoded, over the limit of "
                f"{self._max_bytes // MIB:,}. Send a smaller image or fewer tiles, or raise --max-decoded-mib"
            )

    def refuse_if_full(self, limit: int, charge: int = 1) -> None:
        if self.held.prompts + charge > limit:
            raise BusyError(f"the server is busy: it holds {self.held.prompts} of {limit} prompts. Try again shortly")

    def release(self, ticket: Ticket) -> None:
        self.held.prompts -= ticket.prompts
        self.held.large_prompts -= ticket.large_prompts
        self.held.bytes -= ticket.bytes


@dataclass(frozen=True)
class CostedRequest:
    request: InferenceRequest
    cost: Cost
    image_key: bytes


class Service:
    def __init__(self, placement: ReplicaPlacement, options: ServerOptions) -> None:
        self.options = options
        self.in_batch_job = os.environ.get("SAGEMAKER_BATCH") == "true"
        self.is_stopping: Callable[[], bool] = lambda: False
        self.pool = ReplicaPool(
            placement.loaders, options.stall_seconds or placement.stall_seconds, placement.loads_at_once
        )
        self.admission = Admission(options.max_decoded_mib * MIB * len(placement.loaders))
        self.metrics = Metrics(self.pool, self.admission)

    @property
    def prompt_limit(self) -> int:
        """It shrinks while a replica is down. Raises if none can serve."""
        each = PROMPTS_PER_SLOT * self.pool.serving().slots
        return (self.options.max_prompts or each) * len(self.pool.ready)

    @property
    def calls_at_once(self) -> int:
        return calls_at_once(self.pool.serving().slots)

    def deadline(self, arrived: float, stream: bool) -> float:
        return arrived + max(self.options.deadline, self.options.stream_deadline if stream else 0)

    async def with_cost(self, request: InferenceRequest) -> CostedRequest:
        key = await asyncio.to_thread(lambda: hashlib.sha256(request.image).digest())
        if not request.is_document:
            size = await asyncio.to_thread(image_size, request.image)
            return CostedRequest(
                request, await asyncio.to_thread(cost_of, request, size, self.pool.serving().slots), key
            )
        [record] = [event async for event in self.pool.events(EstimateCost(request), key, 1)]
        if "error" in record:
            raise error_from(record)
        return CostedRequest(request, Cost(**record), key)

    def admit(self, ticket: Ticket, costs: list[Cost], at_once: int = 1) -> None:
        window = PROMPTS_AHEAD_PER_SLOT * self.pool.serving().slots
        self.admission.take_prompts(ticket, sum(cost.prompts for cost in costs), self.prompt_limit, window)
        self.admission.take_bytes(ticket, sum(sorted(cost.decoded_bytes for cost in costs)[-at_once:]))

    async def events(
        self, costed: CostedRequest, arrived: float, calls: int, envelope: Record
    ) -> AsyncGenerator[Record, None]:
        """Before the first event, `envelope` is filled with what the reply says besides its results."""

        def describe(loaded: Loaded) -> None:
            slots = loaded.slots * len(self.pool.replicas)
            said = Envelope(model=loaded.model, model_variant=loaded.variant, slots=slots, id=costed.request.id)
            envelope.update(said.model_dump(exclude_none=True))

        work = RunRequest(costed.request, arrived, self.deadline(arrived, costed.request.stream), calls)
        async with aclosing(self.pool.events(work, costed.image_key, costed.cost.prompts, describe)) as events:
            async for event in events:
                if "result" in event:
                    self.metrics.results.labels(event["result"]["stop_reason"]).inc()
                yield event

    async def reply(self, costed: CostedRequest, arrived: float, calls: int) -> WholeReply:
        envelope: Record = {}
        events = [event async for event in self.events(costed, arrived, calls, envelope)]
        return whole_reply(costed.request, events, envelope)

    async def reply_to_lines(
        self, ticket: Ticket, requests: list[InferenceRequest | LaNeuronError], arrived: float
    ) -> list[object]:
        """One reply for each line, in order. They are admitted together, and run a few at a time."""
        lines = [await self._costed_line(request) for request in requests]
        at_once = self.calls_at_once * len(self.pool.ready)
        self.admit(ticket, [line.cost for line in lines if isinstance(line, CostedRequest)], at_once)
        replies: list[object] = list(lines)
        turns = ((index, line) for index, line in enumerate(lines) if isinstance(line, CostedRequest))

        async def take_turns() -> None:
            for index, line in turns:
                try:
                    if time.monotonic() > self.deadline(arrived, stream=False):
                        raise DeadlineError("the deadline passed before this line was begun. Send it again")
                    replies[index] = await self.reply(line, arrived, calls=1)
                except LaNeuronError as error:
                    replies[index] = _failed_line(error, line.request)

        await asyncio.gather(*(take_turns() for _ in range(at_once)))
        return replies

    async def _costed_line(self, request: InferenceRequest | LaNeuronError) -> CostedRequest | Record:
        if isinstance(request, LaNeuronError):
            return error_record(request)
        try:
            costed = await self.with_cost(request)
            self.admission.refuse_if_too_large(costed.cost.prompts, costed.cost.decoded_bytes)
            return costed
        except InputError as error:
            return _failed_line(error, request)


def _failed_line(error: LaNeuronError, request: InferenceRequest) -> Record:
    return error_record(error) | ({} if request.id is None else {"id": request.id})


class Metrics(Collector):
    def __init__(self, pool: ReplicaPool, admission: Admission) -> None:
        self._pool = pool
        self._admission = admission
        self.registry = registry = CollectorRegistry()
        self.requests = Counter("la_neuron_requests", "Requests, by HTTP status", ["status"], registry=registry)
        self.results = Counter("la_neuron_results", "Results, by stop reason", ["stop_reason"], registry=registry)
        self.seconds = Histogram(
            "la_neuron_request_seconds",
            "Latency of the requests answered with status 200",
            buckets=LATENCY_BUCKETS,
            registry=registry,
        )
        registry.register(self)
        # Each series starts at 0, or `rate()` would miss its first event.
        for status in (200, CLIENT_LEFT, *ERROR_STATUSES):
            self.requests.labels(status)
        for reason in get_args(StopReason):
            self.results.labels(reason)

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("la_neuron_admitted_prompts", "Prompts queued or running", self._admission.held.prompts)
        yield GaugeMetricFamily(
            "la_neuron_admitted_bytes",
            "Memory reserved for request bodies and decoded images",
            self._admission.held.bytes,
        )
        by_replica = [
            (GaugeMetricFamily, "replica_ready", "1 if the replica can serve", lambda each: bool(each.loaded)),
            (GaugeMetricFamily, "free_slots", "KV cache slots not in use", lambda each: each.heartbeat.free_slots),
            (CounterMetricFamily, "replica_restarts", "Restarts of the replica", lambda each: each.restarts),
            (CounterMetricFamily, "prompts", "Prompts run", lambda each: each.heartbeat.stats.requests),
            (CounterMetricFamily, "answer_tokens", "Tokens decoded", lambda each: each.heartbeat.stats.answer_tokens),
            (CounterMetricFamily, "decoder_passes", "Decoder passes", lambda each: each.heartbeat.stats.forward_passes),
            (
                CounterMetricFamily,
                "vision_passes",
                "Images encoded",
                lambda each: each.heartbeat.stats.passes_of("vision"),
            ),
        ]
        for kind, name, meaning, read in by_replica:
            family = kind(f"la_neuron_{name}", meaning, labels=["replica"])
            for replica in self._pool.replicas:
                family.add_metric([str(replica.index)], read(replica))
            yield family
