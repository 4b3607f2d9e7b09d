"""A provider's reply as it arrives, in no protocol in particular."""

from __future__ import annotations

import json
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from rondel_core.billing.usage import BilledPart, Usage
from rondel_core.messages.conversation import ToolCall
from rondel_core.text import encodable

Ending = Literal["whole", "length", "window", "unknown", "dropped", "filtered", "refused"]
"""How a reply ended. The values are ordered from the best ending to the worst."""
Chunk = dict[str, Any]

UNSTATED = "unstated"
"""The finish reason of a reply that came to its end and gave none."""

_REASONS: dict[Ending, str] = {
    "whole": f"stop tool_calls function_call eos eos_token end_turn stop_sequence tool_use complete completed {UNSTATED}",
    "length": "length max_tokens max_output_tokens",
    "window": "model_length model_context_window_exceeded",
    "filtered": "content_filter safety recitation sensitive blocklist prohibited_content spii",
    "refused": "refusal",
    "dropped": "error network_error insufficient_system_resource",
}
_ENDINGS = {reason: ending for ending, reasons in _REASONS.items() for reason in reasons.split()}
# Some servers write one of these words, where others write null, while the reply is still going on.
_NO_REASON_YET = ("null", "none", "unspecified", "finish_reason_unspecified")


def ending_of(reason: str | None) -> Ending:
    """Classify a provider's finish reason. An unfamiliar reason gives `unknown`, never `whole`."""
    return _ENDINGS.get(str(reason).lower().partition(":")[0].strip(), "unknown")


def worst_reason(*reasons: str | None) -> str | None:
    """The finish reason that holds when a reply states several, so that `stop` never undoes a bad ending."""
    stated = [reason for reason in reasons if reason and str(reason).lower() not in _NO_REASON_YET]
    return max(stated, key=lambda reason: get_args(Ending).index(ending_of(reason)), default=None)


def joined(parts: list[str]) -> str:
    return encodable("".join(parts))


def count_in(holder: Any, name: str) -> int | None:
    value = holder.get(name) if isinstance(holder, dict) else None
    return int(value) if isinstance(value, int | float) and 0 <= value < 2**31 else None


def openai_usage(read: int, written: int, input_details: Any, output_details: Any) -> Usage:
    """Build a `Usage` from the counts of Chat Completions or Responses, which name their details alike."""
    cached = min(count_in(input_details, "cached_tokens") or 0, read)
    newly_cached = min(count_in(input_details, "cache_write_tokens") or 0, read - cached)
    lifetimes = input_details.get("cache_write_tokens_details") if newly_cached else None
    return Usage(
        input_tokens=read,
        cached_tokens=cached,
        cache_write_tokens=newly_cached,
        half_day_write_tokens=min(count_in(lifetimes, "ttl_12h_tokens") or 0, newly_cached),
        audio_input_tokens=min(count_in(input_details, "audio_tokens") or 0, read - cached - newly_cached),
        output_tokens=written,
        reasoning_tokens=min(count_in(output_details, "reasoning_tokens") or 0, written),
        audio_output_tokens=min(count_in(output_details, "audio_tokens") or 0, written),
    )


def tool_call(call_id: str | None, name: str, arguments: Any) -> ToolCall:
    written = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": written}}


@dataclass
class Completion:
    """A reply, which each protocol's subclass fills in from its own events.

    The fields are JSON, so that a reply can be stored as it is.
    """

    content: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    refusal: list[str] = field(default_factory=list)
    tool_calls: list[ToolCall] = field(default_factory=list)
    finish_reason: str | None = None
    usage: Usage | None = None
    charged_usd: float | None = None
    """What the provider says that the call cost."""
    id: str | None = None
    model: str | None = None
    service_tier: str | None = None
    served_on: dict[str, str] = field(default_factory=dict)
    """Other terms that the reply states and that affect its price, such as `inference_geo`."""
    unpriced: str | None = None
    """Something in the reply that has a price of its own, which Rondel does not know."""
    failure: Any = None
    """An error that came in the stream."""
    size: int = 0
    sent: bool = False
    was_refused: bool = False
    """The request is known to be free: it never reached the provider, or got an error before any reply."""
    began: bool = False
    """The model has started on a reply, so the call may be billed."""
    is_over: bool = False
    """The stream's final event has come."""
    ended: bool = False
    """The provider's answer was received to its end."""
    unparsed: list[str] = field(default_factory=list)
    """The rest of the stream, from the first chunk whose reading raised."""

    limit: int | None = None
    """The request's limit on the tokens of the reply."""
    copies: int = 1
    """How many replies the request asked for."""
    counted_before: int | None = None
    """The input tokens of the conversation's previous request, if the ledger has the provider's count."""
    is_from_ollama: bool = False

    def add(self, chunk: Chunk) -> None:
        """Read one chunk of the reply.

        If this raises, no text and no tool call has been added, so the chunk can be added again.
        """
        if chunk.get("error") or chunk.get("type") == "error":
            self.failure = chunk
            with suppress(AttributeError, KeyError, TypeError):  # A reply that failed may still be billed.
                self._count(chunk)
        else:
            self._count(chunk)
            self._read(chunk)

    def _count(self, chunk: Chunk) -> None:
        raise NotImplementedError

    def _read(self, chunk: Chunk) -> None:
        raise NotImplementedError

    def end(self, *, in_one_piece: bool) -> None:
        """Called when the response is known to be complete: after `[DONE]`, or after a reply in one piece."""

    def opaque_parts(self) -> list[dict[str, Any]]:
        """The parts, such as signed reasoning, that later requests must send back with this reply."""
        return []

    def billed_parts(self) -> list[BilledPart]:
        """What the provider charges for, once `usage` has come."""
        return [BilledPart(self.usage)] if self.usage else []

    @property
    def may_be_billed(self) -> bool:
        return self.sent and not self.was_refused

    @property
    def is_finished(self) -> bool:
        """Whether the model has said why it stopped, so that at most a token count is still to come."""
        return self.finish_reason is not None

    @property
    def has_final_count(self) -> bool:
        return self.usage is not None

    @property
    def ending(self) -> Ending:
        return ending_of(self.finish_reason)

    def _append(self, parts: list[str], text: Any) -> None:
        if text and isinstance(text, str):
            parts.append(text)
            self.size += len(text)

    def salvaged_usage(self) -> Usage | None:
        """The reply's token counts, which may have to be read from the chunks that were left unparsed."""
        for data in self.unparsed:
            with suppress(ValueError, AttributeError, TypeError, RecursionError):
                self._count(json.loads(data, strict=False))
        return self.usage

    def parse_the_rest(self) -> None:
        while self.unparsed:
            self.add(json.loads(self.unparsed.pop(0), strict=False))
        if self.failure or self.ending in ("dropped", "unknown"):
            raise ValueError("the reply ended before it was complete")
