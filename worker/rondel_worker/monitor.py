"""A worker's own HTTP server, for `/metrics` and `/healthz`.

The server runs on its own threads, so it answers even when the worker's event loop is stuck.
"""

from __future__ import annotations

import asyncio
import json
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import TYPE_CHECKING, Any

from prometheus_client.exposition import choose_encoder

from rondel_worker.telemetry.metrics import Metrics

if TYPE_CHECKING:
    from rondel_worker.host import WorkerHost

_PATIENCE_SECONDS = 5


@contextmanager
def monitoring(listener: socket.socket) -> Iterator[Callable[[WorkerHost], None]]:
    """Serve `/metrics` and `/healthz` on `listener` for as long as the block lasts.

    Yields a function to call with the `WorkerHost` once that exists. Until then, `/healthz` reports that the
    worker is starting.
    """
    host: WorkerHost | None = None
    loop, metrics = asyncio.get_running_loop(), Metrics(lambda: host.in_flight() if host else 0)

    def attach(started: WorkerHost) -> None:
        nonlocal host
        if host is None:
            host = started
            host.observe(metrics)

    def troubles() -> list[str]:
        if host is None:
            return ["It is starting. If that lasts, its log says what it waits for."]
        asked = asyncio.run_coroutine_threadsafe(host.troubles(), loop)
        try:
            return asked.result(_PATIENCE_SECONDS)
        except TimeoutError:
            asked.cancel()
            return ["The worker does not respond."]

    class Handler(BaseHTTPRequestHandler):
        timeout = _PATIENCE_SECONDS

        def do_GET(self) -> None:
            path = self.path.partition("?")[0]
            if path == "/metrics":
                encode, kind = choose_encoder(self.headers.get("Accept", ""))
                self._send(200, kind, encode(metrics.registry))
            elif path == "/healthz":
                found = troubles()
                body = json.dumps({"ok": not found, "troubles": found}).encode()
                self._send(503 if found else 200, "application/json", body)
            else:
                self._send(404, "text/plain", b"Try /metrics or /healthz.\n")

        def log_message(self, *_: Any) -> None:
            """Log nothing, because a line for each request would drown the worker's log."""

        def _send(self, status: int, kind: str, body: bytes) -> None:
            self.send_response(status)
            self.send_header("Content-Type", kind)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    with ThreadingHTTPServer(("", 0), Handler, bind_and_activate=False) as server:
        server.socket.close()
        server.socket = listener
        threading.Thread(target=server.serve_forever, args=(0.1,), name="rondel-monitor", daemon=True).start()
        try:
            yield attach
        finally:
            server.shutdown()
