"""Sending httpx2's requests with aiohttp, whose parser is in C. That halves the CPU of a streamed reply.

Errors are raised as httpx2's own, and a connect error means that nothing was sent. The ledger depends on that.
"""

from __future__ import annotations

import asyncio
import ssl
import urllib.request
from collections.abc import AsyncIterator
from typing import Any

import aiohttp
import httpx2
from yarl import URL

_IDLE_SECONDS = 5
_LONGEST_HEADER = 64 * 1024
_LARGEST_WRITTEN_AT_ONCE = 1024 * 1024
_ADDED_BY_AIOHTTP = ("Accept", "Accept-Encoding", "Content-Type", "User-Agent")


class RondelsRequest(aiohttp.ClientRequest):
    """By this class, the hook on aiohttp tells Rondel's own requests from those of a user's function."""


def transport_unless_proxied() -> httpx2.AsyncBaseTransport | None:
    """With a proxy in the environment, httpx2's own transport is used, so that its rules for proxies hold."""
    return None if urllib.request.getproxies().keys() & {"http", "https", "all"} else NativeTransport()


class NativeTransport(httpx2.AsyncBaseTransport):
    def __init__(self) -> None:
        self._session: aiohttp.ClientSession | None = None
        self._trust: ssl.SSLContext | None = None
        self._loading_trust = asyncio.Lock()

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        url, seconds = request.url, request.extensions.get("timeout", {})
        trust = await self._trusted_authorities() if url.scheme == "https" else True
        try:
            response = await self._open_session().request(
                request.method,
                # httpx2 has already made a header of any user name and password in the address.
                URL(f"{url.scheme}://{url.netloc.decode()}{url.raw_path.decode()}", encoded=True),
                headers=[(name.decode(), value.decode()) for name, value in request.headers.raw],
                data=_body_of(request),
                allow_redirects=False,
                ssl=trust,
                timeout=aiohttp.ClientTimeout(connect=seconds.get("connect"), sock_read=seconds.get("read")),
            )
        except aiohttp.ConnectionTimeoutError as error:
            raise httpx2.ConnectTimeout(str(error)) from error
        except (aiohttp.ClientConnectorError, aiohttp.InvalidURL, aiohttp.NonHttpUrlClientError) as error:
            raise httpx2.ConnectError(str(error)) from error
        except aiohttp.ServerDisconnectedError as error:
            raise httpx2.ReadError("the server hung up before it answered") from error
        except (aiohttp.ClientError, OSError) as error:
            raise httpx2.ReadError(str(error)) from error
        return httpx2.Response(response.status, headers=response.raw_headers, stream=_Body(response))

    async def aclose(self) -> None:
        if self._session:
            await self._session.close()

    def _open_session(self) -> aiohttp.ClientSession:
        self._session = self._session or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),
            request_class=RondelsRequest,
            auto_decompress=False,
            skip_auto_headers=_ADDED_BY_AIOHTTP,
            max_field_size=_LONGEST_HEADER,
        )
        return self._session

    async def _trusted_authorities(self) -> ssl.SSLContext:
        """Those that httpx2 trusts: the system's, or the ones in SSL_CERT_FILE or SSL_CERT_DIR."""
        async with self._loading_trust:
            try:
                self._trust = self._trust or await asyncio.to_thread(httpx2.create_ssl_context)
            except OSError as error:
                raise httpx2.ConnectError(f"SSL_CERT_FILE or SSL_CERT_DIR cannot be read: {error}") from error
            return self._trust


def _body_of(request: httpx2.Request) -> Any:
    # After a redirect, a request has its stream and no `content`.
    if (
        isinstance(request.stream, httpx2.ByteStream)
        and len(content := b"".join(request.stream)) <= _LARGEST_WRITTEN_AT_ONCE
    ):
        return content or None
    return request.stream


class _Body(httpx2.AsyncByteStream):
    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self._response = response

    async def __aiter__(self) -> AsyncIterator[bytes]:
        content = self._response.content
        try:
            while block := await content.readany():
                yield block
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as error:
            # aiohttp reports a broken connection before the bytes that came ahead of the break. Those may be
            # the rest of a reply that is paid for, so the error is cleared to get at them.
            content.set_exception(None)  # type: ignore[arg-type]
            if rest := content.read_nowait():
                yield rest
            raise httpx2.ReadError(str(error)) from error

    async def aclose(self) -> None:
        # This closes the connection unless the whole body has come, which is what stops a provider.
        self._response.release()
