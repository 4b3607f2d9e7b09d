"""Prometheus metrics of one worker.

The counters start from 0 in each process, so the ledger, and not these metrics, is the record of what was
spent.
"""

from __future__ import annotations

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from rondel_activities.observing import Observer, RequestReport
from rondel_core.units import from_picodollars
from rondel_store.runs.runs import RunRow

_SECONDS = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 900)

_TOKEN_KINDS = ("input", "cached", "output", "reasoning", "cache_write", "hour_write")


class Metrics(Observer):
    def __init__(self, in_flight: Callable[[], float]) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"rondel_{name}", meaning, labels, registry=registry)

        def histogram(name: str, meaning: str, *labels: str) -> Histogram:
            return Histogram(f"rondel_{name}_seconds", meaning, labels, registry=registry, buckets=_SECONDS)

        self._turns = counter("turns", "Turns added to transcripts.", "flow", "model")
        self._requests = counter(
            "requests", "Requests, by their state on the ledger.", "flow", "model", "state"
        )
        self._tokens = counter(
            "tokens",
            "Cached and cache_write are part of input, and reasoning of output.",
            "flow",
            "model",
            "type",
        )
        self._dollars = counter("cost_usd", "Dollars spent on priced requests.", "flow", "model")
        self._unpriced = counter("unpriced_requests", "Answered requests of unknown cost.", "flow", "model")
        self._retries = counter("retries", "Requests that were not a turn's first.", "flow", "model")
        self._errors = counter("request_errors", "Requests that failed, by error code.", "model", "code")
        self._runs = counter("runs_ended", "Runs that ended.", "flow", "stop_reason")
        self._durations = histogram("request_duration", "From a request to its last byte.", "model")
        self._waits = histogram("queue_wait", "How long a turn or a function waited for a worker.")
        Gauge("rondel_in_flight", "Turns and functions open now.", registry=registry).set_function(in_flight)

    def work_arrived(self, waited: float) -> None:
        self._waits.observe(waited)

    def request_ended(self, report: RequestReport) -> None:
        model, settlement = report.route.name, report.settlement
        self._requests.labels(report.flow, model, settlement.state).inc()
        self._retries.labels(report.flow, model).inc(report.attempt > 1)
        self._durations.labels(model).observe(report.seconds)
        if report.error:
            self._errors.labels(model, report.error).inc()
        for kind in _TOKEN_KINDS if settlement.usage else ():
            self._tokens.labels(report.flow, model, kind).inc(getattr(settlement.usage, f"{kind}_tokens"))
        if settlement.usd is not None:
            self._dollars.labels(report.flow, model).inc(float(from_picodollars(settlement.usd)))
        elif settlement.state == "answered":
            self._unpriced.labels(report.flow, model).inc()

    def turn_recorded(self, flow: str, model: str) -> None:
        self._turns.labels(flow, model).inc()

    def run_ended(self, run: RunRow) -> None:
        self._runs.labels(run.flow, run.stop_reason).inc()
