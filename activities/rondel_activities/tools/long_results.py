"""The `read_result` tool, with which a model reads more of a long tool result that was cut short."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from rondel_core.compaction.view import LONGEST_RESULT, READ_RESULT
from rondel_core.messages.conversation import Entry

READER = {
    "type": "function",
    "function": {
        "name": READ_RESULT,
        "description": "Read part of a tool's result that was too long to show whole.",
        "parameters": {
            "type": "object",
            "properties": {
                "result": {"type": "integer", "description": "Its number, from the note at its end."},
                "start": {"type": "integer", "description": "The first character, from 0."},
                "length": {"type": "integer"},
                "find": {"type": "string", "description": "Begin where this text next occurs."},
            },
            "required": ["result"],
        },
    },
}
_USUAL_LENGTH = 2000
_BEFORE_A_FIND = 100


def read_result(entries: Sequence[Entry], arguments: dict[str, Any]) -> str:
    results = [entry.text for entry in entries if entry.role == "tool"]
    if not 1 <= (number := int(arguments.get("result") or 0)) <= len(results):
        raise ValueError(f"`result` is a number from 1 to {len(results)}")
    text, start = results[number - 1], max(0, int(arguments.get("start") or 0))
    length = min(max(1, int(arguments.get("length") or _USUAL_LENGTH)), LONGEST_RESULT // 2)
    if wanted := str(arguments.get("find") or ""):
        if (found := text.find(wanted, start)) < 0:
            return f"That text does not occur from character {start} on. Case matters."
        start = max(start, found - min(_BEFORE_A_FIND, length // 4))
    end = min(start + length, len(text))
    return f"{text[start:end]}\n[Characters {min(start, end)} to {end} of {len(text)}.]"
