"""OpenTelemetry spans, by the GenAI conventions.

A run is one trace. The ids of the trace and of its root span are derived from the run's id, so every worker
adds to the same trace, and no trace context has to pass through Temporal.
"""

from __future__ import annotations

import hashlib
import time
from typing import Any
from urllib.parse import urlsplit

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator
from opentelemetry.sdk.trace.sampling import TraceIdRatioBased
from opentelemetry.trace import SpanContext, SpanKind, StatusCode
from opentelemetry.util.re import parse_env_headers

from rondel_activities.observing import Observer, RequestReport
from rondel_activities.protocols.fields import LIMIT_NAMES
from rondel_core.config.settings import Settings
from rondel_core.messages.codec import decode
from rondel_core.messages.endings import Failure
from rondel_core.messages.tasks import StepTask
from rondel_core.units import from_picodollars
from rondel_store.runs.runs import RunRow

_PROVIDERS = {"azure": "azure.ai.openai", "gemini": "gcp.gemini"}
_EXPORT_SECONDS = 3


class _Ids(RandomIdGenerator):
    """An id generator that gives the trace id and span id in `chosen` if that is set, or else random ids.

    A run's root span must have the ids derived from the run, and the SDK takes no ids when a span is started.
    """

    chosen: tuple[int, int] | None = None

    def generate_trace_id(self) -> int:
        return self.chosen[0] if self.chosen else super().generate_trace_id()

    def generate_span_id(self) -> int:
        return self.chosen[1] if self.chosen else super().generate_span_id()


class Tracing(Observer):
    def __init__(self, settings: Settings, endpoint: str) -> None:
        headers = settings.get("OTEL_EXPORTER_OTLP_TRACES_HEADERS") or settings.get(
            "OTEL_EXPORTER_OTLP_HEADERS"
        )
        exporter = OTLPSpanExporter(
            endpoint, headers=dict(parse_env_headers(headers or "", liberal=True)), timeout=_EXPORT_SECONDS
        )
        self._ids = _Ids()
        self._provider = TracerProvider(
            # Sample by the trace's id, so that all workers keep or drop the same runs.
            sampler=TraceIdRatioBased(min(1, max(0, settings.number("OTEL_TRACES_SAMPLER_ARG", 1)))),
            resource=Resource.create({"service.name": settings.get("OTEL_SERVICE_NAME") or "rondel"}),
            id_generator=self._ids,
            shutdown_on_exit=False,
        )
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("rondel")

    def request_ended(self, report: RequestReport) -> None:
        route, body, reply, settlement = report.route, report.body, report.completion, report.settlement
        usage, server = settlement.usage, urlsplit(route.base_url or "")
        attributes = {
            "gen_ai.provider.name": _PROVIDERS.get(route.provider, route.provider),
            "gen_ai.request.model": route.model,
            "gen_ai.request.stream": True,
            "gen_ai.request.temperature": body.get("temperature"),
            "gen_ai.request.max_tokens": next(filter(None, map(body.get, LIMIT_NAMES)), None),
            "gen_ai.output.type": "json"
            if body.keys() & {"response_format", "text"} or "format" in body.get("output_config", ())
            else None,
            "gen_ai.response.id": reply.id,
            "gen_ai.response.model": reply.model,
            "gen_ai.response.finish_reasons": reply.finish_reason and [reply.finish_reason],
            "gen_ai.usage.input_tokens": usage and usage.input_tokens,
            "gen_ai.usage.cache_read.input_tokens": usage and usage.cached_tokens,
            "gen_ai.usage.cache_creation.input_tokens": usage and usage.cache_write_tokens,
            "gen_ai.usage.output_tokens": usage and usage.output_tokens,
            "gen_ai.usage.reasoning.output_tokens": usage and usage.reasoning_tokens,
            "server.address": server.hostname,
            "server.port": server.port or (443 if server.scheme == "https" else 80),
            "error.type": report.error,
            "rondel.step": report.step,
            "rondel.attempt": report.attempt,
            "rondel.call.state": settlement.state,
            "rondel.cost.usd": None if settlement.usd is None else float(from_picodollars(settlement.usd)),
        }
        self._emit("chat", route.model, time.time() - report.seconds, attributes, report.task)

    def tool_ended(self, task: StepTask, name: str, seconds: float) -> None:
        attributes = {"gen_ai.tool.name": name, "gen_ai.tool.type": "function"}
        self._emit("execute_tool", name, time.time() - seconds, attributes, task)

    def run_ended(self, run: RunRow) -> None:
        attributes = {
            "gen_ai.workflow.name": run.flow,
            "gen_ai.conversation.id": run.id,
            "rondel.stop_reason": run.stop_reason,
            "error.type": run.failure and decode(Failure, run.failure).code,
        }
        self._ids.chosen = _ids_of(run.id, run.stamp, run.epoch)
        try:
            self._emit("invoke_workflow", run.flow, run.created_at, attributes, None)
        finally:
            self._ids.chosen = None

    def close(self) -> None:
        self._provider.shutdown()

    def _emit(
        self, operation: str, subject: str, began: float, attributes: dict[str, Any], task: StepTask | None
    ) -> None:
        """Emit a span that ends now. With a `task`, the span is a child of the root span of the task's run."""
        kind = SpanKind.CLIENT if operation == "chat" else SpanKind.INTERNAL
        parent = Context()
        if task:
            root = SpanContext(*_ids_of(task.run, task.stamp, task.epoch), is_remote=True)
            parent = trace.set_span_in_context(trace.NonRecordingSpan(root))
            place = {"rondel.path": task.path, "rondel.iteration": task.iteration}
            attributes = attributes | {"gen_ai.conversation.id": task.run, **place}
        known = {name: value for name, value in attributes.items() if value is not None}
        known["gen_ai.operation.name"] = operation
        span = self._tracer.start_span(
            f"{operation} {subject}", parent, kind, known, start_time=int(began * 1e9)
        )
        if "error.type" in known:
            span.set_status(StatusCode.ERROR)
        span.end()


def _ids_of(run_id: str, stamp: str, epoch: int) -> tuple[int, int]:
    digest = hashlib.sha256(f"{run_id} {stamp}".encode()).digest()
    return int.from_bytes(digest[:16]), int.from_bytes(digest[16:23]) + epoch
