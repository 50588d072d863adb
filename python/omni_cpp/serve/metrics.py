"""What /metrics shows. docs/serving.md lists the names."""

from __future__ import annotations

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.metrics_core import CounterMetricFamily, Metric
from prometheus_client.registry import Collector

from omni_cpp._native import runtime
from omni_cpp.serve.admission import KINDS, Admission

_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 0.75, 1, 1.5, 2.5, 5, 10, 30)


class _Stages(Collector):
    def __init__(self, scheduler: runtime.Scheduler) -> None:
        self._scheduler = scheduler

    def collect(self) -> Iterator[Metric]:
        totals = self._scheduler.totals
        for name, text in (
            ("seconds", "The model's time"),
            ("passes", "Passes over a network's weights"),
            ("steps", "Callers' steps, several of which may share a pass"),
        ):
            family = CounterMetricFamily(f"omni_stage_{name}", text, labels=["stage"])
            for stage, total in zip(runtime.STAGES, totals, strict=True):
                family.add_metric([stage], getattr(total, name))
            yield family


class Metrics:
    def __init__(self, scheduler: runtime.Scheduler, admission: Admission) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(_Stages(scheduler))

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"omni_{name}", text, labels, registry=registry)

        def gauge(name: str, text: str, *labels: str) -> Gauge:
            return Gauge(f"omni_{name}", text, labels, registry=registry)

        def histogram(name: str, text: str) -> Histogram:
            return Histogram(f"omni_{name}", text, buckets=_BUCKETS, registry=registry)

        gauge("calls", "Live calls").set_function(lambda: len(admission.seated["call"]))
        gauge("replies", "Replies under way").set_function(lambda: len(admission.seated["reply"]))
        gauge("load", "The share of time promised to calls").set_function(lambda: admission.load)
        queue = gauge("queue_length", "Callers who wait", "kind")
        for kind in KINDS:
            queue.labels(kind).set_function(admission.waiting[kind].__len__)

        self.unit_seconds = histogram("unit_seconds", "From a second's arrival to its answer")
        self.missed_deadlines = counter("missed_deadlines", "Seconds that were answered late")
        self.first_event_seconds = histogram("first_event_seconds", "From a request to its reply")
        self.media_wait_seconds = histogram("media_wait_seconds", "A request's wait for its media")
        self.encodings = counter("encodings", "Views and pieces of sound", "source")
        self.encoder_failures = counter("encoder_failures", "Jobs that a worker failed")
        self.tokens = counter("tokens", "Tokens of replies", "kind")
        self.requests = counter("http_requests", "Answers over HTTP", "status")
        self.endings = counter("connections_ended", "WebSocket conversations", "reason")
