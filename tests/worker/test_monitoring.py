"""Metrics, spans and health, as their consumers get them."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx2
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families

from rondel.testing import Reply
from support import TAGLINE, eventually, flow, free_port, tagline_answer

pytestmark = pytest.mark.team


@pytest.fixture
def collector():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.posts.append(
                (self.path, self.headers, self.rfile.read(int(self.headers["content-length"])))
            )
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.posts = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.long
def test_metrics_equal_the_ledger_and_health_follows_the_servers(cli, client, model, postgres, temporal):
    port = free_port()
    worker = cli.worker("--monitor", port)
    model.script(Reply.error(429, retry_after=0.1), tagline_answer(5, 10))
    cost = client.start(TAGLINE).result().cost

    def total(name, **labels):
        families = text_string_to_metric_families(httpx2.get(f"http://127.0.0.1:{port}/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        return sum(
            each.value
            for each in samples
            if each.name == f"rondel_{name}" and labels.items() <= each.labels.items()
        )

    def health():
        reply = httpx2.get(f"http://127.0.0.1:{port}/healthz", timeout=10)
        return reply.status_code, " ".join(reply.json()["troubles"])

    eventually(lambda: total("runs_ended_total", flow="tagline", stop_reason="passed") == 1)
    assert total("turns_total", flow="tagline", model="gpt-4o-mini") == 4
    assert (total("requests_total"), total("requests_total", state="refused")) == (cost.calls, 1)
    assert total("tokens_total", type="input") == cost.input_tokens
    assert total("tokens_total", type="output") == cost.output_tokens
    assert total("cost_usd_total") == pytest.approx(float(cost.usd))
    assert (total("retries_total"), total("request_errors_total", code="RATE_LIMITED")) == (1, 1)
    assert (total("queue_wait_seconds_count"), total("in_flight")) == (5, 0)

    eventually(lambda: health() == (200, ""))
    postgres.crash(lambda: eventually(lambda: health() == (503, "The store cannot be written.")))
    temporal.crash(lambda: eventually(lambda: health() == (503, "Temporal does not answer.")))
    eventually(lambda: health() == (200, ""))
    assert "Address already in use" in cli("worker", "--monitor", port, status=2).stderr
    model.script(Reply("slow", hold=threading.Event()))
    client.start(TAGLINE)
    eventually(lambda: len(model.requests) == 6)
    worker.terminate()
    eventually(lambda: health() == (503, "It is finishing its calls, to stop."))


@pytest.mark.long
def test_a_run_is_one_trace_of_genai_spans_with_no_text(cli, model, collector):
    cli.file("import rondel\n@rondel.function\ndef look(word: str) -> str:\n    return word\n", "tools.py")
    model.script(Reply.error(500, "SECRET"), Reply(tool_calls=[("look", {"word": "SECRET"})]), "SECRET")
    traced = cli.but(
        OTEL_EXPORTER_OTLP_ENDPOINT=f"http://127.0.0.1:{collector.server_port}",
        OTEL_EXPORTER_OTLP_HEADERS="x-team=blue",
    )
    asking = flow({"id": "ask", "prompt": "SECRET", "tools": ["look"], "max_tokens": 50}, name="lookup")
    run = traced.json("run", cli.file(asking), "--app", "tools.py")

    assert {(path, headers["x-team"]) for path, headers, _ in collector.posts} == {("/v1/traces", "blue")}
    assert not any(b"SECRET" in body for _, _, body in collector.posts)
    *children, root = spans = [
        span
        for _, _, body in collector.posts
        for resource in ExportTraceServiceRequest.FromString(body).resource_spans
        for scope in resource.scope_spans
        for span in scope.spans
    ]
    assert [span.name for span in spans] == [
        *["chat gpt-4o-mini"] * 2,
        "execute_tool look",
        "chat gpt-4o-mini",
        "invoke_workflow lookup",
    ]
    assert {(span.trace_id, span.parent_span_id) for span in children} == {(root.trace_id, root.span_id)}
    failed, *_, last = (
        {each.key: each.value.ListFields()[0][1] for each in span.attributes} for span in children
    )
    assert (failed["error.type"], children[0].status.code) == ("PROVIDER_UNAVAILABLE", 2)
    expected = {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "openai",
        "gen_ai.request.model": "gpt-4o-mini",
        "gen_ai.request.max_tokens": 50,
        "gen_ai.response.id": "scripted-3",
        "gen_ai.conversation.id": run["id"],
        "gen_ai.usage.input_tokens": model.requests[-1].usage["prompt_tokens"],
        "gen_ai.usage.output_tokens": model.requests[-1].usage["completion_tokens"],
    }
    assert {name: last[name] for name in expected} == expected
