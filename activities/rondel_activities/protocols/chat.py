"""Chat Completions: OpenAI's older protocol, which most other servers speak, each in its own way."""

from __future__ import annotations

from collections.abc import Set
from dataclasses import dataclass, field, replace
from typing import Any

from rondel_activities.protocols import fields
from rondel_activities.protocols.chat_calls import add_to_calls
from rondel_activities.protocols.completion import (
    UNSTATED,
    Chunk,
    Completion,
    Ending,
    count_in,
    ending_of,
    joined,
    openai_usage,
    worst_reason,
)
from rondel_activities.protocols.fields import Body
from rondel_activities.protocols.request import ModelRequest
from rondel_core.billing.usage import Usage
from rondel_core.messages.conversation import Message, Piece

# What Gemini's docs say to send with a call that it did not make.
_NO_SIGNATURE = {"extra_content": {"google": {"thought_signature": "skip_thought_signature_validator"}}}


def build_body(request: ModelRequest, quirks: Set[str], own_limit: int | None) -> Body:
    options, route = request.options, request.route
    messages = [_message(message, request, quirks) for message in request.messages]
    body: Body = {"model": route.model, "messages": messages, "stream": True}
    if "stream_options" not in quirks:
        body["stream_options"] = {"include_usage": True}
    if options.temperature is not None and "temperature" not in quirks:
        body["temperature"] = options.temperature
    if (most := own_limit or options.max_tokens) is not None:
        body[fields.limit_name(route, quirks)] = most
    if effort := fields.effort_for(request, quirks):
        body |= {"reasoning": {"effort": effort}} if route.is_openrouter else {"reasoning_effort": effort}
    if options.cache is False and route.traits.takes_cache_options and "cache" not in quirks:
        body["prompt_cache_options"] = {"mode": "explicit"}
    if schema := fields.enforced_schema(request, quirks):
        body["response_format"] = {"type": "json_schema", "json_schema": fields.named_schema(schema)}
    if request.tools:
        body |= {"tools": request.tools} | ({} if request.may_call_tools else {"tool_choice": "none"})
    if route.is_openrouter and not fields.asks_for_cutting(request):
        # On a model with a small context, OpenRouter drops the middle of a long prompt unless it is told not to.
        body["plugins"] = [{"id": fields.COMPRESSION_PLUGIN, "enabled": False}]
    return fields.with_params(body, request, own_limit)


def _message(message: Message, request: ModelRequest, quirks: Set[str]) -> Body:
    written, route = message.as_chat(), request.route
    if message.role != "assistant":
        if fields.marks_cache(route) or (request.files and message.files):
            parts = (_part(piece, request) | fields.cache_control(piece, quirks) for piece in message.pieces)
            written["content"] = list(parts)
        return written
    # Reasoning matters to a provider only where it led to a tool call.
    if request.tools or message.tool_calls:
        if "deepseek" in f"{route.base_url}{route.provider}" or route.model.startswith("deepseek-"):
            written["reasoning_content"] = ""
        for part in message.opaque["parts"] if message.opaque else ():
            written |= part
    if message.tool_calls and route.price_list == "google":
        written["tool_calls"][0] = _NO_SIGNATURE | message.tool_calls[0]
    return written


def _part(piece: Piece, request: ModelRequest) -> Body:
    if (file := piece.file) is None:
        return {"type": "text", "text": piece.text}
    if "pages" in file:
        return {"type": "file", "file": {"filename": file["name"], "file_data": request.data_url(file)}}
    return {"type": "image_url", "image_url": {"url": request.data_url(file)}}


@dataclass
class ChatCompletion(Completion):
    details: list[dict[str, Any]] = field(default_factory=list)
    """OpenRouter's `reasoning_details`."""
    wants_reasoning_back: bool = False
    other_endings: dict[str, str] = field(default_factory=dict)
    """The finish reason of each choice after the first, by its index, for a request with `n`."""

    def _count(self, chunk: Chunk) -> None:
        choice = (chunk.get("choices") or [{}])[0]
        reported = chunk.get("usage") or (chunk.get("x_groq") or {}).get("usage") or choice.get("usage")
        if reported:
            self.usage = _usage(reported) or self.usage
            self.charged_usd = _charge(reported)
        elif self.usage is None and choice.get("finish_reason") and (timings := chunk.get("timings")):
            cached, read, written = (
                count_in(timings, f"{name}_n") or 0 for name in ("cache", "prompt", "predicted")
            )
            self.usage = Usage(cached + read, cached, written, 0) if written else None

    def _read(self, chunk: Chunk) -> None:
        self.id = chunk.get("id") or self.id
        self.model = chunk.get("model") or self.model
        self.is_from_ollama |= chunk.get("system_fingerprint") == "fp_ollama"
        self.service_tier = chunk.get("service_tier") or self.service_tier
        first = []
        for each in chunk.get("choices") or ():
            if not each.get("index"):
                first.append(each)
            elif reason := worst_reason(each.get("finish_reason")):
                self.other_endings[str(each["index"])] = reason
        for choice in first[:1]:
            self.began = True
            delta = choice.get("delta") or choice.get("message") or {}
            content = delta.get("content")
            if isinstance(content, list):
                content = "".join(part.get("text", "") for part in content if part.get("type") == "text")
            details = [dict(each) for each in delta.get("reasoning_details") or ()]
            if pieces := delta.get("tool_calls"):
                calls = [call | {"function": dict(call["function"])} for call in self.tool_calls]
                self.size += sum(add_to_calls(calls, piece) for piece in pieces)
                self.tool_calls = calls
            for detail in details:
                self._add_detail(detail)
            self._append(self.content, content)
            self._append(self.reasoning, delta.get("reasoning_content") or delta.get("reasoning"))
            self._append(self.refusal, delta.get("refusal"))
            self.wants_reasoning_back |= bool(delta.get("reasoning_content"))
            if reason := choice.get("finish_reason"):
                self.finish_reason = worst_reason(self.finish_reason, reason)
            # OpenRouter puts the maker's own reason beside its translation, which may say `stop` for a bad one.
            if (native := choice.get("native_finish_reason")) and ending_of(native) not in (
                "whole",
                "unknown",
            ):
                self.finish_reason = worst_reason(self.finish_reason, native)

    def _add_detail(self, detail: dict[str, Any]) -> None:
        """Add a fragment of `reasoning_details`. The fragments of a block are joined, since its signature
        covers them all.
        """
        last, key = self.details[-1] if self.details else {}, str(detail.get("type")).rpartition(".")[2]
        self.size += len(str(detail.get(key) or detail.get("data") or ""))
        is_same = all(last.get(name) == detail.get(name) for name in ("type", "index"))
        if key in ("text", "summary") and is_same and not last.get("signature"):
            whole = f"{last.get(key) or ''}{detail.get(key) or ''}"
            last |= {name: value for name, value in detail.items() if value} | {key: whole}
        else:
            self.details.append(detail)

    def end(self, *, in_one_piece: bool) -> None:
        self.is_over = True
        # A reply with no finish reason counts as whole only if it came in one piece or with a token count. A
        # proxy may write [DONE] after its upstream broke off, but it then has no count to give.
        if self.finish_reason is None and self.began and (in_one_piece or self.usage):
            self.finish_reason = UNSTATED

    def opaque_parts(self) -> list[dict[str, Any]]:
        if self.details:
            return [{"reasoning_details": self.details}]
        return [{"reasoning_content": joined(self.reasoning)}] if self.wants_reasoning_back else []

    @property
    def is_finished(self) -> bool:
        # A server may ignore `n`. Then the stream's own end says that no other choice is coming.
        has_all = len(self.other_endings) + 1 >= self.copies or self.is_over
        return self.finish_reason is not None and has_all

    @property
    def ending(self) -> Ending:
        return ending_of(worst_reason(self.finish_reason, *self.other_endings.values()))

    @property
    def has_final_count(self) -> bool:
        """Some servers give a running count in every chunk, which is final only once the reply is finished."""
        return self.usage is not None and self.is_finished


def _usage(reported: Any) -> Usage | None:
    read, written = count_in(reported, "prompt_tokens"), count_in(reported, "completion_tokens")
    if read is None or written is None or read + written == 0:
        return None
    # Gemini and xAI leave reasoning out of `completion_tokens`, but count it in the total and bill it.
    hidden = max(0, (count_in(reported, "total_tokens") or 0) - read - written)
    usage = openai_usage(
        read,
        written + hidden,
        reported.get("prompt_tokens_details"),
        reported.get("completion_tokens_details"),
    )
    # DeepSeek and Moonshot have names of their own for what the cache read.
    elsewhere = count_in(reported, "prompt_cache_hit_tokens") or count_in(reported, "cached_tokens") or 0
    return replace(
        usage,
        cached_tokens=usage.cached_tokens or min(elsewhere, read - usage.cache_write_tokens),
        reasoning_tokens=usage.reasoning_tokens or hidden,
    )


def _charge(reported: Any) -> float | None:
    """The dollars that OpenRouter says the call cost.

    If the user brings their own key for the model's maker, `cost` is only OpenRouter's fee, so the maker's
    charge is added.
    """
    if count_in(reported, "cost") is None:
        return None
    details: Any = reported.get("cost_details") if reported.get("is_byok") else None
    if count_in(details, "upstream_inference_cost") is None:
        return float(reported["cost"])
    return float(reported["cost"] + details["upstream_inference_cost"])
