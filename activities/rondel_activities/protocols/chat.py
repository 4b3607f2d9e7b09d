"""One streamed request through the `openai` client, which never retries by itself."""

from __future__ import annotations

import json
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

import httpx2
import openai
from pydantic_core import to_json

from rondel_activities.open_files import is_out_of_files, out_of_files_message
from rondel_activities.protocols import provider_errors
from rondel_activities.protocols.demo import answer_demo
from rondel_activities.protocols.provider_errors import ProviderError
from rondel_core import limits
from rondel_core.billing.usage import Usage
from rondel_core.config.providers import DEMO_HOST, ModelRoute
from rondel_core.text import compact_json

_NOT_SENT = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError, httpx2.PoolTimeout)
# The turn has its own deadline. The client's timeout is for each read, which bounds nothing.
_TIMEOUT = httpx2.Timeout(None, connect=10)
_AS_JSON: openai.RequestOptions = {"headers": {"Content-Type": "application/json"}}
_LIMITS = httpx2.Limits(max_connections=None, max_keepalive_connections=64)


@dataclass
class Completion:
    content: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    refusal: list[str] = field(default_factory=list)
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    finish_reason: str | None = None
    usage: Usage | None = None
    id: str | None = None
    model: str | None = None
    service_tier: str | None = None
    has_choices: bool = False
    size: int = 0
    sent: bool = False
    ended: bool = False
    """The provider's answer was received to its end."""
    unparsed: list[str] = field(default_factory=list)
    """The rest of the stream, from the first chunk whose reading raised."""

    def add(self, chunk: dict[str, Any]) -> None:
        """If this raises, it has added no text and no tool call, so the chunk can be added again."""
        self.id = chunk.get("id") or self.id
        self.model = chunk.get("model") or self.model
        self.service_tier = chunk.get("service_tier") or self.service_tier
        self.usage = _usage(chunk.get("usage")) or self.usage
        for choice in (chunk.get("choices") or [])[:1]:
            self.has_choices = True
            delta = choice.get("delta") or choice.get("message") or {}
            content = delta.get("content")
            if isinstance(content, list):
                content = "".join(part.get("text", "") for part in content if part.get("type") == "text")
            thought = delta.get("reasoning_content") or delta.get("reasoning")
            if pieces := delta.get("tool_calls"):
                calls = [call | {"function": dict(call["function"])} for call in self.tool_calls]
                self.size += sum(_add_to_tool_call(calls, piece) for piece in pieces)
                self.tool_calls = calls
            for parts, part in (
                (self.content, content),
                (self.reasoning, thought),
                (self.refusal, delta.get("refusal")),
            ):
                if part and isinstance(part, str):
                    parts.append(part)
                    self.size += len(part)
            self.finish_reason = choice.get("finish_reason") or self.finish_reason

    def salvaged_usage(self) -> Usage | None:
        """Also looks in the chunks that were not parsed."""
        for data in self.unparsed:
            with suppress(ValueError, AttributeError, RecursionError):
                self.usage = _usage(json.loads(data, strict=False).get("usage")) or self.usage
        return self.usage

    def parse_the_rest(self) -> None:
        while self.unparsed:
            self.add(json.loads(self.unparsed.pop(0), strict=False))
        if self.finish_reason in (None, "error"):
            raise ValueError("the reply ended before it was complete")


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


def _add_to_tool_call(calls: list[dict[str, Any]], piece: dict[str, Any]) -> int:
    """Gives the size of the piece.

    Unknown fields are kept, since Gemini wants its own back. It also gives every call the same index.
    """
    index, function = piece.get("index"), piece.get("function") or {}
    call = next((each for each in reversed(calls) if index in (None, each["index"])), None)
    is_another = call and (
        piece["id"] != call["id"] if piece.get("id") else index is None and function.get("name")
    )
    if call is None or is_another:
        call = {"index": index, "id": None, "type": "function", "function": {"name": "", "arguments": ""}}
        calls.append(call)
    arguments = function.get("arguments") or ""
    call |= {key: value for key, value in piece.items() if value and key != "function"}
    call["function"]["name"] = str(function.get("name") or call["function"]["name"])
    call["function"]["arguments"] += arguments if isinstance(arguments, str) else json.dumps(arguments)
    return len(arguments)


async def _read(response: httpx2.Response, completion: Completion, route: ModelRoute) -> None:
    """Lines are split here, as bytes: the client's own splitter also breaks at U+2028 inside JSON."""
    pending, other, streamed = bytearray(), bytearray(), False
    unforeseen: Exception | None = None

    def add(data: bytes | bytearray) -> None:
        nonlocal unforeseen
        text = data.decode(errors="replace")
        if unforeseen is None:
            try:
                _add(completion, text, route)
                return
            except ProviderError:
                raise
            except Exception as error:
                unforeseen = error
        # The reply is being paid for, and its usage comes last, so the rest is received first.
        completion.unparsed.append(text)
        completion.size += len(text)

    def take(line: bytes | bytearray) -> None:
        nonlocal streamed
        if not line.startswith(b"data:"):
            other.extend(line)
        elif (data := line[5:].strip()) and data != b"[DONE]":
            streamed = True
            add(data)

    async for block in response.aiter_bytes():
        pending += block
        if b"\n" in block:
            *lines, pending = pending.split(b"\n")
            for line in filter(None, lines):
                take(line)
        if max(completion.size, len(pending), len(other)) > limits.VALUE_BYTES:
            message = f"The reply is over the limit of {limits.VALUE_BYTES // limits.MEGABYTE} MB. Set `max_tokens`."
            raise ProviderError("LIMIT_EXCEEDED", message, "final", maybe_charged=True)

    # A stream cut in mid-line leaves a fragment, which is no reason to doubt the endpoint.
    if not pending.startswith(b"data:") or _is_json(pending[5:]):
        take(pending)
    is_stream = streamed or "event-stream" in response.headers.get("content-type", "")
    if not streamed and (not is_stream or other.lstrip().startswith((b"{", b"<"))):
        add(other)  # Some servers answer a stream request in one piece.
        completion.finish_reason = completion.finish_reason or "stop"
    if unforeseen:
        completion.ended = True
        raise unforeseen
    if completion.finish_reason in (None, "error") and (completion.has_choices or not streamed):
        raise provider_errors.interrupted("ended before its reply was complete", route, sent=True)
    if not completion.has_choices:
        raise provider_errors.not_a_completion("no choices", route)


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


def _is_json(data: bytearray) -> bool:
    try:
        json.loads(data)
    except ValueError:
        return False
    return True


def _connection_error(error: Exception, route: ModelRoute) -> ProviderError:
    cause = error.__cause__ if isinstance(error, openai.APIConnectionError) and error.__cause__ else error
    reason = str(cause).rstrip(".") or type(cause).__name__
    if isinstance(cause, _NOT_SENT) and is_out_of_files():
        return ProviderError("TOO_MANY_OPEN_FILES", out_of_files_message(), "temporary")
    if isinstance(cause, _NOT_SENT):
        host = urlsplit(route.base_url or "").netloc.rpartition("@")[2]
        return provider_errors.interrupted(f"could not connect to {host} ({reason})", route, sent=False)
    return provider_errors.interrupted(f"lost its connection ({reason})", route, sent=True)


def _usage(reported: Any) -> Usage | None:
    if not isinstance(reported, dict):
        return None
    read, written = _count(reported, "prompt_tokens"), _count(reported, "completion_tokens")
    if read is None or written is None or read + written == 0:
        return None
    details = reported.get("prompt_tokens_details")
    cached = min(_count(details, "cached_tokens") or _count(reported, "prompt_cache_hit_tokens") or 0, read)
    newly_cached = min(_count(details, "cache_write_tokens") or 0, read - cached)
    reasoning = _count(reported.get("completion_tokens_details"), "reasoning_tokens")
    # Gemini and xAI leave reasoning out of `completion_tokens`, but count it in the total and bill it.
    hidden = max(0, (_count(reported, "total_tokens") or 0) - read - written)
    return Usage(read, cached, written + hidden, min(reasoning or hidden, written + hidden), newly_cached)


def _count(holder: Any, name: str) -> int | None:
    value = holder.get(name) if isinstance(holder, dict) else None
    return int(value) if isinstance(value, int | float) and 0 <= value < 2**31 else None
