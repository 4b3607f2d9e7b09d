"""OpenAI's Responses. Nothing is stored there, since Rondel's store holds the conversation."""

from __future__ import annotations

from collections.abc import Iterator, Set
from dataclasses import dataclass, field, replace
from typing import Any

from rondel_activities.protocols import fields
from rondel_activities.protocols.completion import (
    Chunk,
    Completion,
    count_in,
    joined,
    openai_usage,
    tool_call,
    worst_reason,
)
from rondel_activities.protocols.fields import Body
from rondel_activities.protocols.request import ModelRequest
from rondel_core.billing.usage import BilledPart, Usage
from rondel_core.messages.conversation import Message, Piece

_FINAL_EVENTS = ("response.completed", "response.incomplete", "response.failed")
_ITEMS_WITH_OWN_FEES = ("code_interpreter_call", "file_search_call", "image_generation_call")


def build_body(request: ModelRequest, quirks: Set[str], own_limit: int | None) -> Body:
    options = request.options
    marks = fields.marks_cache(request.route) and "cache" not in quirks
    items = [item for message in request.messages for item in _items(message, request, marks)]
    body: Body = {"model": request.route.model, "input": items, "stream": True, "store": False}
    if request.route.traits.nearest_effort("low") and "include" not in quirks:
        body["include"] = ["reasoning.encrypted_content"]
    if options.temperature is not None and "temperature" not in quirks:
        body["temperature"] = options.temperature
    if most := own_limit or options.max_tokens:
        body["max_output_tokens"] = most
    if effort := fields.effort_for(request, quirks):
        summary = {} if effort == "none" or "summary" in quirks else {"summary": "auto"}
        body["reasoning"] = {"effort": effort, **summary}
    if marks:  # Otherwise every prompt is written to the cache, at a higher price.
        body["prompt_cache_options"] = {"mode": "explicit"}
    if schema := fields.enforced_schema(request, quirks):
        body["text"] = {"format": {"type": "json_schema", **fields.named_schema(schema)}}
    if request.tools:
        # A strict tool has no optional parameters, so the model would make up values for them.
        body["tools"] = [
            {
                "type": "function",
                "parameters": {"type": "object", "properties": {}},
                **tool["function"],
                "strict": False,
            }
            for tool in request.tools
        ]
        body |= {} if request.may_call_tools else {"tool_choice": "none"}
    return fields.with_params(body, request, own_limit)


def _items(message: Message, request: ModelRequest, marks: bool) -> Iterator[Body]:
    if message.role == "assistant":
        yield from _own_items(message)
        return
    parts = [_part(piece, request, marks) for piece in message.pieces]
    if message.role == "tool":
        output = parts if marks else message.text
        yield {"type": "function_call_output", "call_id": message.tool_call_id, "output": output}
    else:
        yield {"type": "message", "role": message.role, "content": parts}


def _own_items(message: Message) -> Iterator[Body]:
    calls = (
        {"type": "function_call", "call_id": call["id"], **call["function"]} for call in message.tool_calls
    )
    if message.opaque and message.opaque["parts"]:
        for item in message.opaque["parts"]:
            yield item | next(calls, {}) if item["type"] == "function_call" else item
    elif message.text:
        yield {"type": "message", "role": "assistant", "content": message.text}
    yield from calls


def _part(piece: Piece, request: ModelRequest, marks: bool) -> Body:
    mark = {"prompt_cache_breakpoint": {"mode": "explicit"}} if marks and piece.cached else {}
    if (file := piece.file) is None:
        return {"type": "input_text", "text": piece.text, **mark}
    if "pages" in file:
        return {"type": "input_file", "filename": file["name"], "file_data": request.data_url(file), **mark}
    return {"type": "input_image", "image_url": request.data_url(file), "detail": "auto", **mark}


@dataclass
class Response(Completion):
    items: list[dict[str, Any]] = field(default_factory=list)
    """The output items that are done. A reasoning item is complete only then."""
    in_commentary: bool = False

    def _count(self, chunk: Chunk) -> None:
        if response := _final_response(chunk):
            self.usage = _usage(response.get("usage")) or self.usage

    def _read(self, chunk: Chunk) -> None:
        match chunk.get("type"):
            case "response.output_text.delta" if not self.in_commentary:
                self.began = True
                self._append(self.content, chunk["delta"])
            case "response.output_item.added":
                self.began, self.in_commentary = True, chunk["item"].get("phase") == "commentary"
            case "response.output_item.done":
                self.items.append(chunk["item"])
            case str(kind) if kind.endswith(".delta"):
                self.size += len(str(chunk.get("delta")))
        if response := _final_response(chunk):
            self._finish(response)

    def _finish(self, response: dict[str, Any]) -> None:
        listed = response.get("output") or []
        items = self.items if len(self.items) >= len(listed) else listed
        calls = [
            tool_call(item.get("call_id"), item["name"], item.get("arguments") or "")
            for item in items
            if item["type"] == "function_call"
        ]
        messages = [item for item in items if item["type"] == "message"]
        answers = [item for item in messages if item.get("phase") != "commentary" or calls]
        remarks = [item for item in items if item["type"] in ("message", "reasoning") and item not in answers]
        text, thoughts, refusal = _text(answers, "text"), _text(remarks, "text"), _text(messages, "refusal")
        if messages and text != joined(self.content):
            self.content = [text] if text else []
        self.items, self.tool_calls, self.began = items, calls, self.began or bool(items)
        self.unpriced = next(
            (f"`{item['type']}`" for item in items if item["type"] in _ITEMS_WITH_OWN_FEES), None
        )
        self._append(self.reasoning, thoughts)
        self._append(self.refusal, refusal)
        self.id, self.model, self.service_tier = map(response.get, ("id", "model", "service_tier"))
        self.failure, self.is_over = self.failure or response.get("error"), True
        why_cut = (response.get("incomplete_details") or {}).get("reason")
        self.finish_reason = worst_reason(
            self.finish_reason, why_cut or response.get("status") or "completed"
        )
        if self.ending == "whole" and any(item.get("status") == "incomplete" for item in answers):
            self.finish_reason = "incomplete"

    def billed_parts(self) -> list[BilledPart]:
        """The reply's usage, with its web searches counted from the output items, since `usage` omits them.

        Opening a page or finding text in a page is also a `web_search_call` item, but has no fee.
        """
        searches = sum(
            item["type"] == "web_search_call" and (item.get("action") or {}).get("type", "search") == "search"
            for item in self.items
        )
        return [BilledPart(replace(self.usage, web_searches=searches))] if self.usage else []

    def opaque_parts(self) -> list[dict[str, Any]]:
        thoughts = [item for item in self.items if item["type"] == "reasoning"]
        if thoughts and all(item.get("encrypted_content") or item.get("content") for item in thoughts):
            return self.items
        # With its id, an item is refused unless the reasoning that led to it is there too.
        others = [item for item in self.items if item["type"] != "reasoning"]
        without_ids = [{key: value for key, value in item.items() if key != "id"} for item in others]
        return without_ids if any(item.get("phase") for item in others) else []


def _final_response(chunk: Chunk) -> dict[str, Any] | None:
    if chunk.get("type") in _FINAL_EVENTS:
        return {"status": chunk["type"].partition(".")[2], **chunk["response"]}
    return chunk if "type" not in chunk and "output" in chunk else None


def _text(items: list[dict[str, Any]], key: str) -> str:
    texts = (
        ("\n\n" if item.get("summary") else "").join(
            part.get(key) or "" for part in item.get("summary") or item.get("content") or ()
        )
        for item in items
    )
    return "\n\n".join(filter(None, texts))


def _usage(reported: Any) -> Usage | None:
    read, written = count_in(reported, "input_tokens"), count_in(reported, "output_tokens")
    if read is None or written is None or read + written == 0:
        return None
    return openai_usage(
        read, written, reported.get("input_tokens_details"), reported.get("output_tokens_details")
    )
