"""The server's JSON log and its Prometheus metrics. A request's image, labels and prompt stay out of both."""

import json
import logging
from collections.abc import Iterator
from datetime import datetime, timezone
from typing import TYPE_CHECKING, Any

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

if TYPE_CHECKING:
    from la_neuron.serving.replicas import ReplicaPool
    from la_neuron.serving.service import Admission

LOG = logging.getLogger("la_neuron.serving")

SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2, 4, 8, 15, 30, 60, 120, 480)


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, timezone.utc).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "event": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        return json.dumps(entry | ({"traceback": self.formatException(record.exc_info)} if record.exc_info else {}))


def log(event: str, level: int = logging.INFO, **fields: Any) -> None:
    LOG.log(level, event, extra={"fields": fields})


def log_as_json() -> None:
    """For the whole process, so that uvicorn's warnings and Python's have the same form."""
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter())
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
    LOG.setLevel(logging.INFO)


class Metrics(Collector):
    def __init__(self, pool: "ReplicaPool", admission: "Admission") -> None:
        self._pool = pool
        self._admission = admission
        self.registry = registry = CollectorRegistry()
        self.requests = Counter("la_neuron_requests", "Requests, by HTTP status", ["status"], registry=registry)
        self.results = Counter("la_neuron_results", "Results, by stop reason", ["stop_reason"], registry=registry)
        self.seconds = Histogram(
            "la_neuron_request_seconds",
            "Latency of the requests answered with status 200",
            buckets=SECONDS,
            registry=registry,
        )
        registry.register(self)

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
