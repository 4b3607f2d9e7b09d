"""One request through its maker's SDK, which never retries by itself."""

from __future__ import annotations

import asyncio
import os
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import aclosing, asynccontextmanager, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from typing import Any, cast

import httpx2
from pydantic_core import to_json

from rondel_activities.open_files import is_out_of_files, out_of_files_message
from rondel_activities.protocols import provider_errors
from rondel_activities.protocols.completion import Completion
from rondel_activities.protocols.demo import answer_demo
from rondel_activities.protocols.fields import Body
from rondel_activities.protocols.native_transport import transport_unless_proxied
from rondel_activities.protocols.provider_errors import ProviderError
from rondel_activities.protocols.registry import PROTOCOLS
from rondel_activities.protocols.stream import ReplyStream, noting_how_it_ends
from rondel_core.config.providers import DEMO_HOST, ModelRoute
from rondel_core.redaction import redact
from rondel_core.text import compact_json

_NOT_SENT = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError, httpx2.PoolTimeout)
# A gateway has stopped waiting for the model, which may go on and be charged for. 524 is Cloudflare's status.
_GATEWAY_TIMEOUTS = (504, 524)
# The turn has its own deadline. The client's timeout is for each read, which bounds nothing.
_TIMEOUT = httpx2.Timeout(None, connect=10)
STORE_HEADER, PROVIDER_HEADER = "x-rondel-store", "x-rondel-provider"
"""The headers by which a run inside a metered command tells the gateway its store and its provider."""
RONDELS_OWN = "rondel"
"""The extension that marks Rondel's own requests, so that the hook on HTTP clients leaves them alone."""
KEY_HEADERS = ("authorization", "x-api-key", "api-key", "x-goog-api-key")
_LIMITS = httpx2.Limits(max_connections=None, max_keepalive_connections=64)


@dataclass(frozen=True)
class Endpoint:
    route: ModelRoute
    sdk: Any
    client: Any
    headers: Mapping[str, str]

    async def request(
        self, body: Body, completion: Completion, max_silence: float | None, on_data: Callable[[], None]
    ) -> None:
        """Fills in `completion` as the reply arrives."""
        protocol = PROTOCOLS[self.route.protocol]
        async with self.replying(
            protocol.path, encoded(body), protocol.headers_for(body), completion
        ) as response:
            stream = ReplyStream(completion, self.route, max_silence, on_data)
            await stream.read(response.aiter_bytes(), response.headers.get("content-type", ""))

    @asynccontextmanager
    async def replying(
        self, path: str, content: bytes | None, headers: Mapping[str, str], completion: Completion
    ) -> AsyncIterator[httpx2.Response]:
        """Send a request and yield the response.

        An HTTP or connection error is raised as a `ProviderError`, even if it comes while the response is
        read.
        """
        try:
            with noting_how_it_ends(completion):
                async with aclosing(await self._send(path, content, headers)) as response:
                    yield response
        except httpx2.HTTPError as error:
            completion.was_refused = isinstance(error, _NOT_SENT)
            raise _connection_error(error, self.route) from None
        except _RefusedError as refused:
            answer = refused.response
            completion.was_refused = answer.status_code not in _GATEWAY_TIMEOUTS
            found = provider_errors.from_response(
                answer.status_code, refused.body, answer.headers, self.route
            )
            moved = f" The request was redirected to {redact(str(answer.url))}." if answer.history else ""
            raise replace(found, message=found.message + moved, response=answer) from None

    @contextmanager
    def errors(self) -> Iterator[None]:
        """Raise the errors of the SDK's own methods as a `ProviderError`."""
        try:
            with _as_httpx_errors(self.sdk):
                yield
        except httpx2.HTTPError as error:
            raise _connection_error(error, self.route) from None
        except self.sdk.APIStatusError as error:
            found = provider_errors.from_response(
                error.status_code, error.body or "", error.response.headers, self.route
            )
            raise replace(found, response=error.response) from None

    async def _send(self, path: str, content: bytes | None, headers: Mapping[str, str]) -> httpx2.Response:
        options = {"headers": {"Content-Type": "application/json", **self.headers, **headers}}
        # Posted as bytes: the SDKs' `create` would walk every message to check its type.
        send = self.client.get if content is None else partial(self.client.post, content=content)
        try:
            with _as_httpx_errors(self.sdk):
                response: httpx2.Response = await send(
                    path, cast_to=httpx2.Response, stream=True, options=options
                )
        except self.sdk.APIStatusError as error:
            raise _RefusedError(error.response, error.body or "") from None
        response.stream = _Body(cast(httpx2.AsyncByteStream, response.stream), self.sdk)
        return response


@contextmanager
def _as_httpx_errors(sdk: Any) -> Iterator[None]:
    try:
        yield
    except sdk.APIConnectionError as error:
        cause = error.__cause__ or error
        raise (
            cause if isinstance(cause, httpx2.HTTPError) else httpx2.TransportError(_reason_of(cause))
        ) from None


class _Body(httpx2.AsyncByteStream):
    """A response's body. Anthropic's SDK raises its own errors there too, when a connection breaks in mid-reply."""

    def __init__(self, stream: httpx2.AsyncByteStream, sdk: Any) -> None:
        self._stream, self._sdk = stream, sdk

    async def __aiter__(self) -> AsyncIterator[bytes]:
        with _as_httpx_errors(self._sdk):
            async for block in self._stream:
                yield block

    async def aclose(self) -> None:
        await self._stream.aclose()


@dataclass(frozen=True)
class ClientsOwnEndpoint(Endpoint):
    """The address to which the user's own client has sent a request. That client's SDK wrote the headers."""

    async def _send(self, path: str, content: bytes | None, headers: Mapping[str, str]) -> httpx2.Response:
        request = self.client.build_request("POST", path, content=content, headers=headers)
        response: httpx2.Response = await self.client.send(request, stream=True)
        if response.is_success:
            return response
        await response.aread()
        try:
            raise _RefusedError(response, response.json())
        except ValueError:
            raise _RefusedError(response, response.text) from None


@dataclass
class _RefusedError(Exception):
    response: httpx2.Response
    body: Any


class Endpoints:
    def __init__(self, store_id: str) -> None:
        self.store_id = store_id
        self._clients: dict[tuple[str | None, ...], tuple[Any, Any]] = {}
        self._http = httpx2.AsyncClient(
            timeout=_TIMEOUT,
            limits=_LIMITS,
            transport=transport_unless_proxied(),
            follow_redirects=True,
            event_hooks={"request": [_mark_as_rondels], "response": [_keep_key_from_other_hosts]},
            mounts={DEMO_HOST: httpx2.MockTransport(answer_demo)},
        )
        self._loading = asyncio.Lock()

    async def close(self) -> None:
        await self._http.aclose()

    def of_own_client(self, route: ModelRoute) -> Endpoint:
        return ClientsOwnEndpoint(route, None, self._http, {})

    async def of(self, route: ModelRoute) -> Endpoint:
        sdk = PROTOCOLS[route.protocol].sdk
        if (key := (sdk, route.provider, route.base_url, route.key)) not in self._clients:
            async with self._loading:  # An SDK takes about a second to import.
                self._clients[key] = self._clients.get(key) or await asyncio.to_thread(self._load, sdk, route)
        headers = {STORE_HEADER: self.store_id, PROVIDER_HEADER: route.provider} if route.gateway else {}
        return Endpoint(route, *self._clients[key], headers)

    def _load(self, name: str, route: ModelRoute) -> tuple[Any, Any]:
        sdk = import_module(name)
        given = {
            "base_url": f"{route.gateway}{'/v1' if name == 'openai' else ''}"
            if route.gateway
            else route.base_url,
            "api_key": route.key or "none",
            "timeout": _TIMEOUT,
            "max_retries": 0,
            "http_client": self._http,
        }
        client = (
            sdk.AsyncOpenAI(**given)
            if name == "openai"
            else sdk.AsyncAnthropic(**given, open_telemetry=False)
        )
        if route.provider != name or route.named_by_dotenv:
            # The SDK takes headers and account ids from its maker's environment variables, and sends them to any URL.
            lines = os.environ.get(f"{name.upper()}_CUSTOM_HEADERS", "").split("\n")
            omitted = {line.partition(":")[0].strip(): sdk.omit for line in lines if ":" in line}
            client = client.copy(default_headers=omitted | client.auth_headers) if omitted else client
            client.organization = client.project = None
        return sdk, client


async def _mark_as_rondels(request: httpx2.Request) -> None:
    request.extensions[RONDELS_OWN] = True


async def _keep_key_from_other_hosts(response: httpx2.Response) -> None:
    """Remove the key on a redirect to another host. The HTTP client removes only `Authorization` by itself."""
    if (
        response.has_redirect_location
        and response.url.join(response.headers["location"]).netloc != response.url.netloc
    ):
        for name in KEY_HEADERS:
            response.request.headers.pop(name, None)


def encoded(body: Body) -> bytes:
    try:
        return to_json(body)  # Several times quicker on a long conversation.
    except ValueError:  # A lone surrogate.
        return compact_json(body).encode()


def _reason_of(error: BaseException) -> str:
    return str(error).rstrip(".") or type(error).__name__


def _connection_error(cause: BaseException, route: ModelRoute) -> ProviderError:
    reason = _reason_of(cause)
    if isinstance(cause, _NOT_SENT) and is_out_of_files():
        return ProviderError("TOO_MANY_OPEN_FILES", out_of_files_message(), "temporary")
    if isinstance(cause, _NOT_SENT):
        found = provider_errors.interrupted(
            f"could not connect to {route.server} ({reason})", route, sent=False
        )
        if "CERTIFICATE_VERIFY_FAILED" in reason or "SSL_CERT_FILE" in reason:
            advice = "To trust a private authority, set SSL_CERT_FILE to its certificate."
            return replace(found, message=f"{found.message} {advice}", outlook="doubtful")
        return found
    return provider_errors.interrupted(f"lost its connection ({reason})", route, sent=True)
