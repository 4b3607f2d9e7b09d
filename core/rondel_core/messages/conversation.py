"""Conversations, stored as a chain of entries so that each turn adds one and repeats none."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rondel_core.messages.refs import NewValues

Message = dict[str, Any]


@dataclass(frozen=True)
class Entry:
    role: str
    text: str
    party: int | None = None
    name: str | None = None
    tool_calls: Sequence[dict[str, Any]] = ()
    tool_call_id: str | None = None


def append_entry(values: NewValues, head: str | None, entry: Entry) -> str:
    """The key of a conversation that is `head` and one entry more."""
    link = {
        "before": head,
        **vars(entry),
        "text": values.add(entry.text),
        "tool_calls": entry.tool_calls or None,
    }
    return values.add({key: part for key, part in link.items() if part is not None})


def messages_for(
    system: str, entries: Sequence[Entry], party: int | None, window: int | None = None
) -> list[Message]:
    """What one voice sees: its own turns as `assistant`, the others' as `user` under their names.

    Some endpoints insist that roles alternate from `user` to `user`, so neighbours of one role are joined.
    """
    if window is not None and len(entries) > window + 1:
        start = len(entries) - window
        while entries[start].role == "tool":  # A tool's answer means nothing without the call.
            start -= 1
        entries = [entries[0], *entries[start:]]
    groups: list[tuple[Message, list[str]]] = [({"role": "system"}, [system])] if system else []
    for entry in entries:
        own = entry.party is None or entry.party == party
        message: Message = {"role": entry.role if own else "user"}
        if entry.tool_calls:
            message["tool_calls"] = list(entry.tool_calls)
        if entry.tool_call_id:
            message["tool_call_id"] = entry.tool_call_id
        text = entry.text if own else f"{entry.name}: {entry.text}"
        if groups and groups[-1][0] == message and len(message) == 1:
            groups[-1][1].append(text)
        else:
            groups.append((message, [text]))
    # A party that is chosen twice running still needs something to answer.
    if groups[-1][0]["role"] == "assistant":
        groups.append(({"role": "user"}, ["Continue."]))
    return [
        message | {"content": "\n\n".join(texts) or (None if "tool_calls" in message else "")}
        for message, texts in groups
    ]
