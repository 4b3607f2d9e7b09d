"""A request body of any protocol, as Chat Completions' messages."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

Data = dict[str, Any]


def as_chat(protocol: str, body: Data) -> list[Data]:
    if protocol == "chat":
        messages = body.get("messages", [])
        return [
            each | {"content": text_of(each["content"])} if each.get("content") else each for each in messages
        ]
    system = text_of(body.get("system") or body.get("instructions") or "")
    read = _of_messages if protocol == "messages" else _of_responses
    found: list[Data] = [{"role": "system", "content": system}] if system else []
    for message in read(body):
        if "tool_calls" in message and found and found[-1]["role"] == "assistant":
            found[-1].setdefault("tool_calls", []).extend(message["tool_calls"])
        else:
            found.append(message)
    return found


def _of_messages(body: Data) -> Iterator[Data]:
    for message in body.get("messages", []):
        blocks = [] if isinstance(message["content"], str) else message["content"]
        for block in blocks:
            if block["type"] == "tool_result":
                yield _result(block["tool_use_id"], block.get("content", ""))
        if text := text_of(message["content"]):
            yield {"role": message["role"], "content": text}
        for block in blocks:
            if block["type"] == "tool_use":
                yield _call(block["id"], block["name"], json.dumps(block["input"]))


def _of_responses(body: Data) -> Iterator[Data]:
    given = body.get("input", [])
    for item in [{"role": "user", "content": given}] if isinstance(given, str) else given:
        if "role" in item and "content" in item:
            yield {"role": item["role"], "content": text_of(item["content"])}
        elif item["type"] in ("function_call", "custom_tool_call"):
            yield _call(item["call_id"], item["name"], item.get("arguments") or item.get("input", ""))
        elif item["type"] in ("function_call_output", "custom_tool_call_output"):
            yield _result(item["call_id"], item["output"])


def text_of(content: str | list[Data]) -> str:
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def _call(call_id: str, name: str, arguments: str) -> Data:
    call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


def _result(call_id: str, content: str | list[Data]) -> Data:
    return {"role": "tool", "tool_call_id": call_id, "content": text_of(content)}
