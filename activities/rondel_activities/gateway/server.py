"""The gateway's HTTP server. It listens on loopback, and hands each request to the step whose key it carries."""

from __future__ import annotations

import asyncio
import json
import secrets
import socket
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rondel_activities.gateway.replays import Origin
from rondel_core import limits
from rondel_core.logs import log

if TYPE_CHECKING:
    from starlette.types import Receive, Scope, Send
    from uvicorn import Server

Event = dict[str, Any]
_WAITING_CONNECTIONS = 2048
_LARGEST_BODY = 2 * limits.VALUE_BYTES


@dataclass(frozen=True)
class Incoming:
    method: str
    path: str
    """Without `/v1`."""
    query: str
    headers: Mapping[str, str]
    body: bytes
    origin: Origin | None = None
    """Which task or thread of the step made the request. None if it came over the gateway's socket."""
    addressed_to: tuple[str, str] | None = None
    """The URL and the provider, if the user's client has chosen them. Otherwise the gateway chooses."""


class Responder:
    """Writes the response to a program's request. If the program has hung up, a write does nothing."""

    def __init__(self, send: Callable[[Event], Awaitable[None]]) -> None:
        self._send = send
        self.has_begun = self.has_ended = self.is_gone = False
        self.closed: Future[None] = Future()
        """For a client in this process: becomes done when that client has finished with the response."""
        self.gave_up_after: float | None = None
        """If that client timed out or was cancelled: after how many seconds."""

    async def begin(self, status: int, headers: Mapping[str, str]) -> None:
        self.has_begun = True
        encoded = [(name.encode(), value.encode()) for name, value in headers.items()]
        await self._send({"type": "http.response.start", "status": status, "headers": encoded})

    async def write(self, data: bytes, *, is_last: bool = False) -> None:
        self.has_ended = is_last
        await self._send({"type": "http.response.body", "body": data, "more_body": not is_last})

    async def whole(self, status: int, headers: Mapping[str, str], data: bytes) -> None:
        await self.begin(status, {**headers, "content-length": str(len(data))})
        await self.write(data, is_last=True)

    async def error(self, status: int, message: str, code: str = "REQUEST_REJECTED") -> None:
        """Send an error that OpenAI's and Anthropic's SDKs both raise as an exception, even in mid-stream."""
        detail = {"type": "api_error" if status >= 500 else "invalid_request_error", "code": code}
        data = json.dumps({"type": "error", "error": detail | {"message": f"Rondel: {message}"}}).encode()
        if not self.has_begun:
            headers = {"content-type": "application/json", "x-should-retry": str(status >= 500).lower()}
            await self.whole(status, headers, data)
        elif not self.has_ended:
            await self.write(b"event: error\ndata: %b\n\n" % data, is_last=True)


Handler = Callable[[Incoming, Responder], Awaitable[None]]


class Gateway:
    """The HTTP server for all the steps on a worker. It starts when a step first asks for a key."""

    def __init__(self) -> None:
        self._handlers: dict[str, Handler] = {}
        self._serving: asyncio.Task[None] | None = None
        self._server: Server | None = None
        self.url = ""

    async def issue_key(self, handler: Handler) -> str:
        self._server = self._server or self._start()
        self._handlers[key := f"sk-rondel-{secrets.token_hex(16)}"] = handler
        return key

    def revoke(self, key: str) -> None:
        del self._handlers[key]

    async def close(self) -> None:
        if self._server and self._serving:
            self._server.should_exit = self._server.force_exit = True
            await self._serving

    def _start(self) -> Server:
        from rondel_activities.http_server import GuestServer

        listener = socket.socket(proto=socket.IPPROTO_TCP)
        listener.bind(("127.0.0.1", 0))
        listener.listen(_WAITING_CONNECTIONS)
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        # A program may think for long between two calls, and must not find its connection closed.
        server = GuestServer.of(self._serve, timeout_keep_alive=3600)
        self._serving = asyncio.create_task(server.serve([listener]))
        return server

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        from starlette.requests import ClientDisconnect, Request

        request, responder, body = Request(scope, receive), Responder(send), bytearray()
        headers = dict(request.headers.items())
        key = headers.get("x-api-key") or headers.get("authorization", "").removeprefix("Bearer ")
        if "websocket" in headers.get("upgrade", "").lower():
            return await responder.error(426, "The gateway has no WebSocket. Use HTTP.")
        if key not in self._handlers:
            message = (
                "This is not the key of a running step. Use the one in OPENAI_API_KEY or ANTHROPIC_API_KEY."
            )
            return await responder.error(401, message, "AUTHENTICATION_FAILED")
        handler = self._handlers[key]
        try:
            async for block in request.stream():
                body += block
                if len(body) > _LARGEST_BODY:
                    return await responder.error(
                        413, f"A request may have up to {_LARGEST_BODY // limits.MEGABYTE} MB."
                    )
        except ClientDisconnect:
            return None

        async def watch() -> None:
            await receive()
            responder.is_gone = not responder.has_ended

        watching = asyncio.create_task(watch())
        path = "/" + scope["path"].strip("/").removeprefix("v1/").removeprefix("v1/")
        try:
            await handler(
                Incoming(request.method, path, request.url.query, headers, bytes(body)),
                responder,
            )
        except Exception as error:
            log.error("the gateway raised", exc_info=True)
            await responder.error(500, f"The gateway raised {type(error).__name__}.", "INTERNAL_ERROR")
        finally:
            watching.cancel()
        return None
