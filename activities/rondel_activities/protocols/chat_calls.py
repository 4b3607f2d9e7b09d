"""Putting tool calls together from a Chat Completions stream.

Servers disagree on what tells one call from the next: some give every call the same index or the same id,
and some give each piece of one call a new id. The arguments tell, since a whole call's are whole JSON.
"""

from __future__ import annotations

import json
from typing import Any

from rondel_activities.protocols.completion import tool_call
from rondel_core.messages.conversation import ToolCall
from rondel_core.replies.parsing import is_json_object


def add_to_calls(calls: list[ToolCall], piece: dict[str, Any]) -> int:
    """Add a streamed piece of a tool call to `calls`, and give the length of the piece's arguments.

    Unknown fields are kept, since Gemini wants its own fields sent back.
    """
    index, function = piece.get("index"), piece.get("function") or {}
    name, arguments = str(function.get("name") or ""), function.get("arguments") or ""
    arguments = arguments if isinstance(arguments, str) else json.dumps(arguments)
    call = next((each for each in reversed(calls) if index in (None, each["index"])), None)
    if call and _replaces(call, piece.get("id"), name, arguments):
        call["function"]["arguments"] = ""
    if call is None or _starts_another(call, piece.get("id"), name, arguments):
        call = {"index": index, **tool_call(None, call["function"]["name"] if call else "", "")}
        calls.append(call)
    call |= {key: value for key, value in piece.items() if value and key not in ("function", "id")}
    call["id"] = call["id"] or piece.get("id")
    call["function"]["name"] = name or call["function"]["name"]
    call["function"]["arguments"] += arguments
    return len(arguments)


def _replaces(call: ToolCall, call_id: str | None, name: str, arguments: str) -> bool:
    """Whether the piece's arguments replace the call's arguments so far, instead of continuing them.

    Some servers send `{}` before the real arguments, and some send the whole call again at its end.
    """
    so_far = call["function"]["arguments"]
    if so_far == "{}" and not name:
        return arguments.lstrip().startswith("{")
    is_same = call_id and call_id == call["id"] and name == call["function"]["name"]
    return bool(is_same) and arguments == so_far and is_json_object(so_far)


def _starts_another(call: ToolCall, call_id: str | None, name: str, arguments: str) -> bool:
    so_far, own_name = call["function"]["arguments"], call["function"]["name"]
    if name and own_name and name != own_name:
        return True
    if arguments.lstrip().startswith("{") and is_json_object(so_far):
        return True
    has_own_head = name and own_name and call_id and call["id"] and call_id != call["id"]
    return bool(has_own_head) and (not arguments or bool(so_far and is_json_object(arguments)))
