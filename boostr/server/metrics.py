"""Prometheus metrics. No label holds anything that a client wrote."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from boostr.generation import Engine

_SECONDS = 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300
_GAUGES = {
    "running": "Answers that have a row.",
    "waiting": "Answers that wait for a row.",
    "prefix_bytes": "The memory that kept prefixes take.",
    "cache_bytes": "The memory that kept prefixes may take.",
}
_TOTALS = {
    "completed": "Prompts that were answered.",
    "failed": "Prompts that failed in the engine.",
    "cancelled": "Prompts whose client left.",
    "prompt_tokens": "Tokens of prompts, including those that were cached.",
    "cached_tokens": "Tokens of prompts that were not read again.",
    "generated_tokens": "Tokens of answers.",
}


class Metrics(Collector):
    def __init__(self, engine: Engine) -> None:
        self._engine, self.registry = engine, CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)
        self.requests = Counter(
            "boostr_requests", "Requests that ended.", ["route", "status"], registry=self.registry
        )
        self.duration = self._histogram("request", "From a request's arrival to its end.")
        self.first_token = self._histogram("first_token", "From arrival to a stream's first token.")

    def collect(self) -> Iterator[Metric]:
        for name, value in self._engine.stats().items():
            if name in _GAUGES:
                yield GaugeMetricFamily(f"boostr_{name}", _GAUGES[name], value)
            elif name in _TOTALS:
                yield CounterMetricFamily(f"boostr_{name}", _TOTALS[name], value)

    def _histogram(self, name: str, text: str) -> Histogram:
        return Histogram(f"boostr_{name}_seconds", text, buckets=_SECONDS, registry=self.registry)
