"""Conversations, stored as a chain of entries so that each turn adds one and repeats none."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rondel_core.refs import NewValues

Message = dict[str, Any]


@dataclass(frozen=True)
class Entry:
    role: str
    text: str
    party: int | None = None
    name: str | None = None


def append_entry(values: NewValues, head: str | None, entry: Entry) -> str:
    """The key of a conversation that is `head` and one entry more."""
    link = {
        "before": head,
        "role": entry.role,
        "text": values.add(entry.text),
        "party": entry.party,
        "name": entry.name,
    }
    return values.add({key: part for key, part in link.items() if part is not None})


def messages_for(system: str, entries: Sequence[Entry], party: int | None) -> list[Message]:
    """What one voice sees: its own turns as `assistant`, the others' as `user` under their names.

    Some endpoints insist that roles alternate from `user` to `user`, so neighbours of one role are joined.
    """
    runs: list[tuple[str, list[str]]] = []
    for entry in entries:
        own = entry.party is None or entry.party == party
        role, text = (entry.role, entry.text) if own else ("user", f"{entry.name}: {entry.text}")
        if runs and runs[-1][0] == role:
            runs[-1][1].append(text)
        else:
            runs.append((role, [text]))
    messages: list[Message] = [{"role": "system", "content": system}] if system else []
    return messages + [{"role": role, "content": "\n\n".join(texts)} for role, texts in runs]
