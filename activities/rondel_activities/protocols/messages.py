"""Anthropic's Messages."""

from __future__ import annotations

from collections.abc import Set
from dataclasses import dataclass, field, replace
from typing import Any

from rondel_activities.protocols import fields
from rondel_activities.protocols.completion import (
    Chunk,
    Completion,
    count_in,
    joined,
    tool_call,
    worst_reason,
)
from rondel_activities.protocols.fields import Body
from rondel_activities.protocols.request import ModelRequest
from rondel_core.billing.usage import BilledPart, Usage
from rondel_core.config.model_traits import LEAST_THINKING_TOKENS
from rondel_core.languages.schemas import strict_form
from rondel_core.logs import log
from rondel_core.messages.conversation import Message, Piece
from rondel_core.replies.parsing import parse_json

DEFAULT_LIMIT = 64_000
"""The protocol needs a `max_tokens`, and every current model takes this many."""

_LAST_VERSION_WITH_SAMPLING = "2023-06-01"
_FREE_REFUSALS = (None, "cyber", "cryptanalysis", "general_harms")
"""The categories in which Anthropic does not charge for a refusal that comes before any output."""
_ITERATIONS = ("message", "fallback_message", "advisor_message", "compaction")
_ANY_OBJECT = {"type": "object", "properties": {}}
_THINKING_BUDGETS = {"low": 2048, "medium": 8192, "high": 24576}
_THOUGHTS = ("thinking", "redacted_thinking")
_DELTA_KEYS = {
    "text_delta": "text",
    "thinking_delta": "thinking",
    "signature_delta": "signature",
    "input_json_delta": "partial_json",
}


def build_body(request: ModelRequest, quirks: Set[str], own_limit: int | None) -> Body:
    options, limit = request.options, own_limit or request.max_tokens or DEFAULT_LIMIT
    body: Body = {"model": request.route.model, "max_tokens": limit, "stream": True, "messages": []}
    for message in request.messages:
        role, blocks = "user" if message.role == "tool" else message.role, _blocks(message, request, quirks)
        if role == "system":
            body.setdefault("system", []).extend(blocks)
        elif body["messages"] and body["messages"][-1]["role"] == role:
            body["messages"][-1]["content"] += blocks
        elif blocks:
            body["messages"].append({"role": role, "content": blocks})
    body |= _thinking(request, quirks, limit)
    thinks = body.get("thinking", {}).get("type") in ("adaptive", "enabled")
    takes_temperature = request.route.traits.takes_temperature and not thinks and "temperature" not in quirks
    if options.temperature is not None and takes_temperature:
        body["temperature"] = min(options.temperature, 1)
    # A schema outside the strict subset is refused. The system prompt states it in any case.
    if (schema := fields.enforced_schema(request, quirks)) and (strict := strict_form(schema)):
        body.setdefault("output_config", {})["format"] = {"type": "json_schema", "schema": strict}
    if tools := _tools(request):
        body |= {"tools": tools} | ({} if request.may_call_tools else {"tool_choice": {"type": "none"}})
    body = fields.with_params(body, request, own_limit)
    # Any other tier is OpenAI's, on a step that fell back to here.
    if body.get("service_tier") not in ("auto", "standard_only"):
        body.pop("service_tier", None)
    return body


def headers_for(body: Body) -> dict[str, str]:
    """Ask for the earlier API version if the body has sampling settings, which the SDK's own version refuses."""
    has_sampling = body.keys() & {"temperature", "top_p", "top_k"}
    return {"anthropic-version": _LAST_VERSION_WITH_SAMPLING} if has_sampling else {}


def _thinking(request: ModelRequest, quirks: Set[str], limit: int) -> Body:
    effort, traits = fields.effort_for(request, quirks), request.route.traits
    if effort is None:
        return {}
    if effort == "none":
        return {"thinking": {"type": "disabled"}}
    if traits.thinks_adaptively:
        return {
            "thinking": {"type": "adaptive", "display": "summarized"},
            "output_config": {"effort": effort},
        }
    # Thinking stays off during a tool round that began without it, since these models refuse to start midway.
    asked = max(n for n, message in enumerate(request.messages) if message.role == "user")
    first = next((message for message in request.messages[asked:] if message.tool_calls), None)
    if first and not (first.opaque and first.opaque["parts"]):
        return {}
    if limit <= LEAST_THINKING_TOKENS:
        log.warning("the reply's limit leaves no room to think, so `reasoning` is off", max_tokens=limit)
        return {}
    budget = max(LEAST_THINKING_TOKENS, min(_THINKING_BUDGETS.get(effort, 0), limit // 2))
    return {"thinking": {"type": "enabled", "budget_tokens": budget}}


def _tools(request: ModelRequest) -> list[Body]:
    """The tools to declare. If the step offers none, the tools called earlier are declared, as the API
    requires.
    """
    called = dict.fromkeys(
        call["function"]["name"] for message in request.messages for call in message.tool_calls
    )
    functions = [tool["function"] for tool in request.tools] or [{"name": name} for name in called]
    return [
        {"name": each["name"], "input_schema": each.get("parameters") or _ANY_OBJECT}
        | ({"description": each["description"]} if each.get("description") else {})
        for each in functions
    ]


def _blocks(message: Message, request: ModelRequest, quirks: Set[str]) -> list[Body]:
    if message.role == "tool":
        result = {"type": "tool_result", "tool_use_id": message.tool_call_id, "content": message.text}
        return [result | fields.cache_control(message.pieces[-1], quirks)]
    calls = (
        {
            "type": "tool_use",
            "id": call["id"],
            "name": call["function"]["name"],
            "input": parse_json(call["function"]["arguments"]),
        }
        for call in message.tool_calls
    )
    if message.opaque and message.opaque["parts"]:
        return [next(calls) if block["type"] == "tool_use" else block for block in message.opaque["parts"]]
    pieces = (piece for piece in message.pieces if piece.file or piece.text.strip())
    return [*(_block(piece, request) | fields.cache_control(piece, quirks) for piece in pieces), *calls]


def _block(piece: Piece, request: ModelRequest) -> Body:
    if (file := piece.file) is None:
        return {"type": "text", "text": piece.text}
    source = {"type": "base64", "media_type": file["media_type"], "data": request.files[file["key"]]}
    return {"type": "document" if "pages" in file else "image", "source": source}


@dataclass
class MessageReply(Completion):
    blocks: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The reply's content blocks, by index. Each block keeps its streamed fragments under `pieces`."""
    reported: dict[str, Any] = field(default_factory=dict)
    """The last value of each field of the usage. They are totals so far, never to be added up."""
    stop_reason: str | None = None
    refusal_category: str | None = None

    def _count(self, chunk: Chunk) -> None:
        kind = chunk.get("type")
        reported = (chunk["message"] if kind == "message_start" else chunk).get("usage") or {}
        self.reported |= {name: value for name, value in reported.items() if value is not None}
        if reported and kind != "message_start":
            self.usage, self.service_tier = _usage(self.reported), self.reported.get("service_tier")
            self.served_on = {name: self.reported.get(name, "") for name in ("speed", "inference_geo")}
            kinds = (each.get("type") for each in self.reported.get("iterations") or ())
            self.unpriced = next(
                (f"usage of type `{kind}`" for kind in kinds if kind not in _ITERATIONS), None
            )

    def _read(self, chunk: Chunk) -> None:
        match chunk.get("type"):
            case "message_start":
                self._start(chunk["message"])
            case "content_block_start":
                self._open(chunk["index"], chunk["content_block"])
            case "content_block_delta" if key := _DELTA_KEYS.get(chunk["delta"]["type"]):
                self._extend(self.blocks[str(chunk["index"])], key, chunk["delta"][key])
            case "message_delta":
                self._note_stop(chunk["delta"])
            case "message_stop":
                self._stop()
            case "message":
                self._start(chunk)
                self._stop()

    def _start(self, message: dict[str, Any]) -> None:
        self.id, self.model = message.get("id"), message.get("model")
        self._note_stop(message)
        self.began = True
        for index, block in enumerate(message.get("content") or ()):
            self._open(index, block)

    def _note_stop(self, holder: dict[str, Any]) -> None:
        self.stop_reason = worst_reason(self.stop_reason, holder.get("stop_reason"))
        details = holder.get("stop_details") or {}
        if details.get("type") == "refusal":
            self.refusal_category = category = details.get("category")
            said = (category and f"Its category is `{category}`.", details.get("explanation"))
            self._append(self.refusal, " ".join(filter(None, said)))

    def _open(self, index: int, block: dict[str, Any]) -> None:
        opened = self.blocks[str(index)] = {**block, "pieces": {}}
        for key in ("text", "thinking"):
            if block.get(key):
                self._extend(opened, key, block[key])

    def _extend(self, block: dict[str, Any], key: str, text: str) -> None:
        block["pieces"].setdefault(key, []).append(text)
        self._append({"text": self.content, "thinking": self.reasoning}.get(key, []), text)

    def _stop(self) -> None:
        # The arguments stay as they were written, so that JSON which was cut off cannot pass for whole.
        self.tool_calls = [
            tool_call(block.get("id"), block["name"], block.get("partial_json") or block.get("input") or {})
            for block in self._whole_blocks()
            if block["type"] == "tool_use"
        ]
        self.finish_reason, self.is_over = self.stop_reason, True

    def _whole_blocks(self) -> list[dict[str, Any]]:
        return [
            {key: value for key, value in block.items() if key != "pieces" and value is not None}
            | {key: joined(pieces) for key, pieces in block["pieces"].items()}
            for block in self.blocks.values()
        ]

    def billed_parts(self) -> list[BilledPart]:
        """With `iterations` in the usage, the totals describe only the last model's work, so the list is billed.

        A model that refuses before any output is free in some categories. The category of each model that
        handed over to another is in a `fallback` block, and that of the last model in the reply's stop details.
        """
        if self.usage is None:
            return []
        categories = [
            (block.get("trigger") or {}).get("category")
            for block in self.blocks.values()
            if block["type"] == "fallback"
        ]
        if self.stop_reason == "refusal":
            categories.append(self.refusal_category)
        parts, models_tried = [], []
        for entry in self.reported.get("iterations") or [self.reported]:
            usage, model = _usage(entry) or Usage(), entry.get("model")
            if entry.get("type") not in ("compaction", "advisor_message"):
                if model not in models_tried:
                    models_tried.append(model)
                hop = models_tried.index(model)
                if not usage.output_tokens and hop < len(categories) and categories[hop] in _FREE_REFUSALS:
                    continue
            parts.append(BilledPart(replace(usage, web_searches=0), model))
        if self.usage.web_searches:
            parts.append(BilledPart(Usage(web_searches=self.usage.web_searches)))
        return parts

    def opaque_parts(self) -> list[dict[str, Any]]:
        """All the reply's blocks in order, if any of them is thinking, since thinking may come between the
        others.
        """
        blocks = [each for each in self._whole_blocks() if each["type"] != "text" or each["text"].strip()]
        if not any(block["type"] in _THOUGHTS for block in blocks):
            return []
        return [{"type": "tool_use"} if block["type"] == "tool_use" else block for block in blocks]


def _usage(reported: dict[str, Any]) -> Usage | None:
    """Convert Anthropic's counts to a `Usage`. Anthropic's `input_tokens` leaves out cache reads and writes."""
    fresh, written = count_in(reported, "input_tokens"), count_in(reported, "output_tokens")
    cached, newly_cached = (
        count_in(reported, f"cache_{verb}_input_tokens") or 0 for verb in ("read", "creation")
    )
    if fresh is None or written is None or fresh + cached + newly_cached + written == 0:
        return None
    thinking = count_in(reported.get("output_tokens_details"), "thinking_tokens") or 0
    for_an_hour = count_in(reported.get("cache_creation"), "ephemeral_1h_input_tokens") or 0
    return Usage(
        input_tokens=fresh + cached + newly_cached,
        cached_tokens=cached,
        cache_write_tokens=newly_cached,
        hour_write_tokens=min(for_an_hour, newly_cached),
        output_tokens=written,
        reasoning_tokens=min(thinking, written),
        web_searches=count_in(reported.get("server_tool_use"), "web_search_requests") or 0,
    )
