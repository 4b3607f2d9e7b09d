"""How one flow differs from another, in a phrase."""

from __future__ import annotations

from itertools import zip_longest
from typing import Any

from rondel_core.text import compact_json, excerpt


def first_difference(before: Any, now: Any, place: str = "") -> str | None:
    if before == now:
        return None
    if isinstance(before, dict) and isinstance(now, dict):
        if before.get("id") != now.get("id"):
            return f"the step `{before.get('id')}` is now `{now.get('id')}`"
        owner = (
            f" of the step `{before['id']}`" if "id" in before else place.partition("`")[2].partition("`")[2]
        )
        found = (first_difference(before.get(key), now.get(key), f"`{key}`{owner}") for key in before | now)
        return next(filter(None, found), None)
    if isinstance(before, list) and isinstance(now, list):
        return next(filter(None, (first_difference(*pair, place) for pair in zip_longest(before, now))), None)
    for step, change in ((before, "was removed"), (now, "was added")):
        if None in (before, now) and isinstance(step, dict) and "id" in step:
            return f"the step `{step['id']}` {change}"
    return f"{place} was {_shown(before)} and is now {_shown(now)}"


def _shown(value: Any) -> str:
    return "unset" if value is None else excerpt(compact_json(value), 80)
