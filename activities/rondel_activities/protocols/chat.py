"""One streamed request through the `openai` client, which never retries by itself."""

from __future__ import annotations

import json
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any
from urllib.parse import urlsplit

import httpx2
import openai
from pydantic_core import to_json

from rondel_activities.open_files import is_out_of_files, out_of_files_message
from rondel_activities.protocols import provider_errors
from rondel_activities.protocols.completion import Completion
from rondel_activities.protocols.demo import answer_demo
from rondel_activities.protocols.provider_errors import ProviderError
from rondel_core import limits
from rondel_core.config.providers import DEMO_HOST, ModelRoute
from rondel_core.text import compact_json

_NOT_SENT = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError, httpx2.PoolTimeout)
# The turn has its own deadline. The client's timeout is for each read, which bounds nothing.
_TIMEOUT = httpx2.Timeout(None, connect=10)
_EVENTS = "text/event-stream"
_AS_JSON: openai.RequestOptions = {"headers": {"Content-Type": "application/json"}}
_LIMITS = httpx2.Limits(max_connections=None, max_keepalive_connections=64)


class ChatCompletions:
    def __init__(self) -> None:
        self._clients: dict[tuple[str | None, str | None], openai.AsyncOpenAI] = {}
        self._http = openai.DefaultAsyncHttpxClient(
            timeout=_TIMEOUT, limits=_LIMITS, mounts={DEMO_HOST: httpx2.MockTransport(answer_demo)}
        )

    async def close(self) -> None:
        await self._http.aclose()

    async def request(self, route: ModelRoute, body: dict[str, Any], completion: Completion) -> None:
        """Fills in `completion` as the reply arrives."""
        client, content = self._client(route), _encoded(body)
        completion.sent = True
        try:
            # Posted as bytes: `chat.completions.create` would walk every message to check its type.
            response = await client.post(
                "/chat/completions", cast_to=httpx2.Response, content=content, stream=True, options=_AS_JSON
            )
            async with aclosing(response):
                await _read(response, completion, route)
        except openai.APIStatusError as error:
            raise provider_errors.from_response(
                error.status_code, error.body or "", error.response.headers, route
            ) from None
        except (openai.APIConnectionError, httpx2.HTTPError) as error:
            if completion.finish_reason is None:
                raise _connection_error(error, route) from None
        except ProviderError as error:
            error.maybe_charged |= completion.has_choices or completion.usage is not None
            raise
        completion.ended = True

    def _client(self, route: ModelRoute) -> openai.AsyncOpenAI:
        key = (route.base_url, route.key)
        if key not in self._clients:
            self._clients[key] = openai.AsyncOpenAI(
                base_url=route.base_url,
                api_key=route.key or "none",
                max_retries=0,
                timeout=_TIMEOUT,
                http_client=self._http,
            )
        return self._clients[key]


def _encoded(body: dict[str, Any]) -> bytes:
    try:
        return to_json(body)  # Several times quicker on a long conversation.
    except ValueError:  # A lone surrogate.
        return compact_json(body).encode()


async def _read(response: httpx2.Response, completion: Completion, route: ModelRoute) -> None:
    unforeseen: Exception | None = None
    async for text in _chunks(response, completion):
        if unforeseen is None:
            try:
                _add(completion, text, route)
            except ProviderError:
                raise
            except Exception as error:
                unforeseen = error
        if (
            unforeseen
        ):  # The reply is being paid for, and its usage comes last, so the rest is received first.
            completion.unparsed.append(text)
            completion.size += len(text)
        _require_within_limit(completion.size)
    if unforeseen:
        completion.ended = True
        raise unforeseen
    if not completion.has_choices and (completion.id or completion.usage or completion.finish_reason):
        raise provider_errors.not_a_completion("no choices", route)
    if completion.finish_reason in (None, "error"):
        raise provider_errors.interrupted("ended before its reply was complete", route, sent=True)


async def _chunks(response: httpx2.Response, completion: Completion) -> AsyncIterator[str]:
    """Some servers answer a request for a stream in one piece, which is then the only chunk."""
    blocks = response.aiter_bytes()
    body = bytearray(await anext(blocks, b""))

    async def stream() -> AsyncIterator[bytes]:
        yield bytes(body)
        async for block in blocks:
            yield block

    # Told by its start, since servers mislabel both kinds.
    if not body.lstrip().startswith((b"{", b"<")) and (
        b"data:" in body or _EVENTS in response.headers.get("content-type", "")
    ):
        events = httpx2.Response(
            200, headers={"content-type": _EVENTS}, content=stream(), request=response.request
        )
        async for event in httpx2.EventSource(events, max_event_size=limits.VALUE_BYTES):
            if event.data.strip() not in ("", "[DONE]"):
                yield event.data
        return
    async for block in blocks:
        body += block
        _require_within_limit(len(body))
    yield body.decode(errors="replace")
    completion.finish_reason = completion.finish_reason or "stop"


def _require_within_limit(size: int) -> None:
    if size > limits.VALUE_BYTES:
        message = (
            f"The reply is over the limit of {limits.VALUE_BYTES // limits.MEGABYTE} MB. Set `max_tokens`."
        )
        raise ProviderError("LIMIT_EXCEEDED", message, "final", maybe_charged=True)


def _add(completion: Completion, text: str, route: ModelRoute) -> None:
    try:
        chunk = json.loads(text, strict=False)
        if chunk.get("error"):
            raise provider_errors.from_response(200, chunk, {}, route)
        completion.add(chunk)
    except (ValueError, AttributeError, TypeError, KeyError, RecursionError):
        if completion.has_choices or completion.usage:  # It is a reply after all, and will be billed.
            raise
        raise provider_errors.not_a_completion(text, route) from None


def _connection_error(error: Exception, route: ModelRoute) -> ProviderError:
    cause = error.__cause__ if isinstance(error, openai.APIConnectionError) and error.__cause__ else error
    reason = str(cause).rstrip(".") or type(cause).__name__
    if isinstance(cause, _NOT_SENT) and is_out_of_files():
        return ProviderError("TOO_MANY_OPEN_FILES", out_of_files_message(), "temporary")
    if isinstance(cause, _NOT_SENT):
        host = urlsplit(route.base_url or "").netloc.rpartition("@")[2]
        return provider_errors.interrupted(f"could not connect to {host} ({reason})", route, sent=False)
    return provider_errors.interrupted(f"lost its connection ({reason})", route, sent=True)
