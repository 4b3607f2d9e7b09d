"""Hooks on HTTP libraries, at the point where each would open a connection.

A client's own retries, event hooks and mock transports sit above that point, and work as they always do.
"""

from __future__ import annotations

import io
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from wrapt import wrap_function_wrapper

from rondel_activities.gateway.server import Event
from rondel_activities.hooks.intercepting import Reply, incoming_for, meter_for
from rondel_activities.protocols.native_transport import RondelsRequest
from rondel_activities.protocols.transport import RONDELS_OWN


def hook_httpx(httpx: ModuleType) -> None:
    """Hook `httpx` or `httpx2`, which have the same interface."""

    @contextmanager
    def as_httpx_errors(reply: Reply, request: Any) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            reply.give_up()
            if isinstance(error, TimeoutError):
                raise httpx.ReadTimeout("timed out", request=request) from None
            if isinstance(error, ConnectionError):
                raise httpx.ReadError(str(error), request=request) from None
            raise

    class Body(httpx.SyncByteStream, httpx.AsyncByteStream):  # type: ignore[misc,name-defined]
        def __init__(self, reply: Reply, request: Any) -> None:
            self._reply, self._request = reply, request

        def __iter__(self) -> Iterator[bytes]:
            event: Event = {"more_body": True}
            while event["more_body"]:
                with as_httpx_errors(self._reply, self._request):
                    event = self._reply.next(_read_timeout(self._request))
                yield event["body"]

        async def __aiter__(self) -> AsyncIterator[bytes]:
            event: Event = {"more_body": True}
            while event["more_body"]:
                with as_httpx_errors(self._reply, self._request):
                    event = await self._reply.next_awaited(_read_timeout(self._request))
                yield event["body"]

        def close(self) -> None:
            self._reply.close()

        async def aclose(self) -> None:
            self._reply.close()

        def __del__(self) -> None:
            self._reply.close()

    def send(original: Any, transport: Any, args: Any, kwargs: Any) -> Any:
        request = args[0] if args else kwargs["request"]
        found = meter_for(request.method, url := str(request.url), proxy=_proxy_of(transport))
        if not (
            found
            and (incoming := incoming_for(*found, url, request.headers, request.read(), is_awaited=False))
        ):
            return original(*args, **kwargs)
        reply = Reply(found[0], incoming, is_awaited=False)
        with as_httpx_errors(reply, request):
            start = reply.next(_read_timeout(request))
        return httpx.Response(start["status"], headers=start["headers"], stream=Body(reply, request))

    async def send_awaited(original: Any, transport: Any, args: Any, kwargs: Any) -> Any:
        request = args[0] if args else kwargs["request"]
        found = RONDELS_OWN not in request.extensions and meter_for(
            request.method, url := str(request.url), proxy=_proxy_of(transport)
        )
        if not (
            found
            and (
                incoming := incoming_for(*found, url, request.headers, await request.aread(), is_awaited=True)
            )
        ):
            return await original(*args, **kwargs)
        reply = Reply(found[0], incoming, is_awaited=True)
        with as_httpx_errors(reply, request):
            start = await reply.next_awaited(_read_timeout(request))
        return httpx.Response(start["status"], headers=start["headers"], stream=Body(reply, request))

    wrap_function_wrapper(httpx.HTTPTransport, "handle_request", send)
    wrap_function_wrapper(httpx.AsyncHTTPTransport, "handle_async_request", send_awaited)


def _proxy_of(transport: Any) -> str | None:
    """httpx has no public way to ask a transport for its proxy."""
    url = getattr(getattr(transport, "_pool", None), "_proxy_url", None)
    return bytes(url).decode() if url else None


def _read_timeout(request: Any) -> float | None:
    seconds: float | None = request.extensions.get("timeout", {}).get("read")
    return seconds


class _BodyFile(io.RawIOBase):
    """A reply's body as a file, which is how `requests` reads one."""

    def __init__(self, reply: Reply, seconds: float | None) -> None:
        self._reply, self._seconds = reply, seconds
        self._unread, self._has_more = b"", True

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while self._has_more and not self._unread:
            event = self._reply.next(self._seconds)
            self._unread, self._has_more = event["body"], event["more_body"]
        piece, self._unread = self._unread[: len(buffer)], self._unread[len(buffer) :]
        buffer[: len(piece)] = piece
        if not (self._has_more or self._unread):
            self._reply.close()
        return len(piece)

    def close(self) -> None:
        self._reply.close()
        super().close()


def hook_requests(requests: ModuleType) -> None:
    def send(original: Any, adapter: Any, args: Any, kwargs: Any) -> Any:
        request = args[0] if args else kwargs["request"]
        body = request.body.encode() if isinstance(request.body, str) else request.body
        proxy = requests.utils.select_proxy(request.url, kwargs.get("proxies"))
        found = isinstance(body, bytes) and meter_for(request.method, request.url, proxy=proxy)
        if not (
            found and (incoming := incoming_for(*found, request.url, request.headers, body, is_awaited=False))
        ):
            return original(*args, **kwargs)
        timeout = kwargs.get("timeout")
        seconds = timeout[1] if isinstance(timeout, tuple) else getattr(timeout, "read_timeout", timeout)
        file = _BodyFile(reply := Reply(found[0], incoming, is_awaited=False), seconds)
        try:
            start = reply.next(seconds)
        except OSError as error:
            reply.give_up()
            kind = requests.ReadTimeout if isinstance(error, TimeoutError) else requests.ConnectionError
            raise kind(error, request=request) from None
        headers = {name.decode(): value.decode() for name, value in start["headers"]}
        raw = requests.packages.urllib3.HTTPResponse(file, headers, start["status"], preload_content=False)
        return adapter.build_response(request, raw)

    wrap_function_wrapper(requests.adapters.HTTPAdapter, "send", send)


def hook_http_client(client: ModuleType) -> None:
    """See the requests of `urllib`, `urllib3` and `boto3`, which all go through `http.client`."""

    def put_request(original: Any, connection: Any, args: Any, kwargs: Any) -> Any:
        method, target = args[:2] if len(args) > 1 else ("", "")
        host = f"[{connection.host}]" if ":" in connection.host else connection.host
        meter_for(
            method, target if "://" in target else f"http://{host}:{connection.port}{target}", "http.client"
        )
        return original(*args, **kwargs)

    wrap_function_wrapper(client.HTTPConnection, "putrequest", put_request)


def hook_aiohttp(aiohttp: ModuleType) -> None:
    def send(original: Any, request: Any, args: Any, kwargs: Any) -> Any:
        if not isinstance(request, RondelsRequest):
            meter_for(request.method, str(request.url), "aiohttp")
        return original(*args, **kwargs)

    wrap_function_wrapper(aiohttp.ClientRequest, "send", send)
