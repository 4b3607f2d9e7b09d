"""Naming the first field in which a request differs from the one on record."""

from __future__ import annotations

from collections.abc import Sequence
from os.path import commonprefix
from typing import Any

from rondel_activities.gateway.requests import ProgramRequest
from rondel_core.messages.conversation import Entry
from rondel_core.text import as_text, excerpt
from rondel_store.runs.values import Values

_SHOWN_BEFORE = 20


def difference(number: int, request: ProgramRequest, recorded_key: str | None, stored: Values) -> str:
    if (recipe := stored.resolve(recorded_key)) is None:
        return f"Call {number:,} is not on record. A call of a recorded function came next."
    before = stored.resolve(recipe["settings"]) | _as_data(stored.conversation(recipe["thread"]))
    found = _first(before, request.settings | _as_data(request.entries), "")
    return f"Call {number:,} differs from the record {found or 'in a part that is not text, such as a file'}."


def _as_data(entries: Sequence[Entry]) -> dict[str, Any]:
    return {
        "messages": [
            {"role": each.role, "content": each.text, "tool_calls": list(each.tool_calls)} for each in entries
        ]
    }


def _first(was: Any, now: Any, at: str) -> str | None:
    if was == now:
        return None
    if isinstance(was, dict) and isinstance(now, dict):
        inner = (_first(was.get(key), now.get(key), f"{at}.{key}".lstrip(".")) for key in was | now)
        return next(filter(None, inner), None)
    if isinstance(was, list) and isinstance(now, list):
        inner = (_first(*pair, f"{at}[{n}]") for n, pair in enumerate(zip(was, now, strict=False)))
        return next(filter(None, inner), f"at `{at}`: it had {len(was):,}, and now has {len(now):,}")
    texts = ["(none)" if each is None else as_text(each) for each in (was, now)]
    start = max(0, len(commonprefix(texts)) - _SHOWN_BEFORE)  # noqa: RUF071
    old, new = (("…" if start else "") + excerpt(text[start:], 70) for text in texts)
    return f'at `{at}`: it was "{old}", and is now "{new}"'
