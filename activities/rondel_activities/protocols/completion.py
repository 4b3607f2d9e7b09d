"""A provider's reply, as it arrives."""

from __future__ import annotations

import json
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from rondel_core.billing.usage import Usage
from rondel_core.text import encodable


def joined(parts: list[str]) -> str:
    return encodable("".join(parts))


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
