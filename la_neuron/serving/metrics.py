"""What `/metrics` shows. docs/serving.md has the table."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from la_neuron.serving.admission import Admission
from la_neuron.serving.pool import Pool

SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2, 4, 8, 15, 30, 60, 120, 480)


class Metrics(Collector):
    def __init__(self, pool: Pool, admission: Admission) -> None:
        self._pool = pool
        self._admission = admission
        self.registry = registry = CollectorRegistry()
        self.requests = Counter("la_neuron_requests", "Requests, by HTTP status", ["status"], registry=registry)
        self.results = Counter("la_neuron_results", "Results, by how they ended", ["stop_reason"], registry=registry)
        self.seconds = Histogram(
            "la_neuron_request_seconds", "Of answered requests", buckets=SECONDS, registry=registry
        )
        registry.register(self)

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("la_neuron_admitted_prompts", "Prompts held", self._admission.held.prompts)
        yield GaugeMetricFamily("la_neuron_admitted_bytes", "Bodies and images held", self._admission.held.bytes)
        by_replica = [
            (GaugeMetricFamily, "replica_ready", "1 if it can serve", lambda each: bool(each.loaded)),
            (GaugeMetricFamily, "free_slots", "Slots with no request", lambda each: each.pulse.free_slots),
            (CounterMetricFamily, "replica_restarts", "Times it was started again", lambda each: each.restarts),
            (CounterMetricFamily, "prompts", "Prompts run", lambda each: each.pulse.stats.requests),
            (CounterMetricFamily, "answer_tokens", "Tokens decoded", lambda each: each.pulse.stats.answer_tokens),
            (CounterMetricFamily, "decoder_passes", "Decoder passes", lambda each: each.pulse.stats.forward_passes),
            (CounterMetricFamily, "vision_passes", "Images encoded", lambda each: each.pulse.stats.passes_of("vision")),
        ]
        for kind, name, meaning, read in by_replica:
            family = kind(f"la_neuron_{name}", meaning, labels=["replica"])
            for replica in self._pool.replicas:
                family.add_metric([str(replica.index)], read(replica))
            yield family
