"""One request through its maker's SDK, which never retries by itself."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import dataclass
from importlib import import_module
from typing import Any
from urllib.parse import urlsplit

import httpx2
from pydantic_core import to_json

from rondel_activities.open_files import is_out_of_files, out_of_files_message
from rondel_activities.protocols import provider_errors
from rondel_activities.protocols.completion import Completion
from rondel_activities.protocols.demo import answer_demo
from rondel_activities.protocols.fields import Body
from rondel_activities.protocols.provider_errors import ProviderError
from rondel_activities.protocols.registry import PROTOCOLS
from rondel_activities.protocols.stream import ReplyStream
from rondel_core.config.providers import DEMO_HOST, ModelRoute
from rondel_core.text import compact_json

_NOT_SENT = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError, httpx2.PoolTimeout)
# The turn has its own deadline. The client's timeout is for each read, which bounds nothing.
_TIMEOUT = httpx2.Timeout(None, connect=10)
_AS_JSON = {"headers": {"Content-Type": "application/json"}}
_LIMITS = httpx2.Limits(max_connections=None, max_keepalive_connections=64)


@dataclass(frozen=True)
class Endpoint:
    route: ModelRoute
    sdk: Any
    client: Any

    async def request(
        self, body: Body, completion: Completion, max_silence: float | None, on_data: Callable[[], None]
    ) -> None:
        """Fills in `completion` as the reply arrives."""
        route, content = self.route, _encoded(body)
        completion.sent = True
        try:
            # Posted as bytes: the SDKs' `create` would walk every message to check its type.
            response = await self.client.post(
                PROTOCOLS[route.protocol].path,
                cast_to=httpx2.Response,
                content=content,
                stream=True,
                options=_AS_JSON,
            )
            async with aclosing(response):
                await ReplyStream(response, completion, route, max_silence, on_data).read()
        except self.sdk.APIStatusError as error:
            raise provider_errors.from_response(
                error.status_code, error.body or "", error.response.headers, route
            ) from None
        except (self.sdk.APIConnectionError, httpx2.HTTPError) as error:
            raise _connection_error(error, route) from None
        except ProviderError as error:
            error.maybe_charged |= completion.began or completion.usage is not None
            raise
        completion.ended = True


class Endpoints:
    def __init__(self) -> None:
        self._clients: dict[tuple[str | None, ...], tuple[Any, Any]] = {}
        self._http = httpx2.AsyncClient(
            timeout=_TIMEOUT,
            limits=_LIMITS,
            follow_redirects=True,
            mounts={DEMO_HOST: httpx2.MockTransport(answer_demo)},
        )
        self._loading = asyncio.Lock()

    async def close(self) -> None:
        await self._http.aclose()

    async def of(self, route: ModelRoute) -> Endpoint:
        sdk = PROTOCOLS[route.protocol].sdk
        if (key := (sdk, route.provider, route.base_url, route.key)) not in self._clients:
            async with self._loading:  # An SDK takes about a second to import.
                self._clients[key] = self._clients.get(key) or await asyncio.to_thread(self._load, sdk, route)
        return Endpoint(route, *self._clients[key])

    def _load(self, name: str, route: ModelRoute) -> tuple[Any, Any]:
        sdk = import_module(name)
        given = {
            "base_url": route.base_url,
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
        if route.provider != name:
            # An SDK takes these from its maker's variables whatever the URL, and has no argument against it.
            client._custom_headers = {}
            client.organization = client.project = None
        return sdk, client


def _encoded(body: Body) -> bytes:
    try:
        return to_json(body)  # Several times quicker on a long conversation.
    except ValueError:  # A lone surrogate.
        return compact_json(body).encode()


def _connection_error(error: Exception, route: ModelRoute) -> ProviderError:
    cause = error if isinstance(error, httpx2.HTTPError) else error.__cause__ or error
    reason = str(cause).rstrip(".") or type(cause).__name__
    if isinstance(cause, _NOT_SENT) and is_out_of_files():
        return ProviderError("TOO_MANY_OPEN_FILES", out_of_files_message(), "temporary")
    if isinstance(cause, _NOT_SENT):
        host = urlsplit(route.base_url or "").netloc.rpartition("@")[2]
        return provider_errors.interrupted(f"could not connect to {host} ({reason})", route, sent=False)
    return provider_errors.interrupted(f"lost its connection ({reason})", route, sent=True)
