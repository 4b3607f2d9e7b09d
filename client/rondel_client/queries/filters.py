"""Checking the filters with which users choose runs and events."""

from __future__ import annotations

import re
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from datetime import UTC, date, datetime
from itertools import chain
from typing import TypedDict, get_args

from rondel_client.models import EventType, Status
from rondel_core.errors import InputError, did_you_mean
from rondel_core.messages.endings import StopReason
from rondel_core.messages.verdict import Standing
from rondel_core.text import excerpt
from rondel_core.units import parse_duration
from rondel_store.runs.runs import Filter


class RunFilter(TypedDict, total=False):
    status: str | None
    verdict: str | None
    stop_reason: str | None
    flow: str | None
    search: str | None
    """Part of the flow's name or of the run's id, in any case."""
    tags: Mapping[str, str] | None
    since: str | date | None
    until: str | date | None
    """Like `since`: a date (all of that UTC day is included), a time, or a span before now such as `7d`."""


def store_filter(given: RunFilter) -> Filter:
    """Check a user's filter, and convert it to the store's `Filter`.

    The store has no status `waiting`, so that becomes `running`. The caller must then tell the waiting runs
    from the running ones.
    """
    if unknown := given.keys() - RunFilter.__annotations__.keys():
        raise InputError(f"`{min(unknown)}` is not a filter. Use: {', '.join(RunFilter.__annotations__)}.")
    status, verdict, stop_reason = given.get("status"), given.get("verdict"), given.get("stop_reason")
    choices = (
        ("status", status, Status),
        ("verdict", verdict, Standing),
        ("stop reason", stop_reason, StopReason),
    )
    for name, chosen, known in choices:
        if chosen is not None and chosen not in get_args(known):
            raise InputError(f"`{chosen}` is not a {name}. Use one of: {', '.join(get_args(known))}.")
    flow, search, tags = given.get("flow"), given.get("search"), given.get("tags") or {}
    if not all(map(str.isprintable, [flow or "", search or "", *chain(*tags.items())])):
        raise InputError("A flow's name and a tag are each one line of text, so no run can fit this filter.")
    since, until = _seconds(given.get("since"), day_end=False), _seconds(given.get("until"), day_end=True)
    return Filter(
        "running" if status == "waiting" else status, flow, tags, since, until, search, verdict, stop_reason
    )


def _seconds(written: str | date | None, *, day_end: bool) -> float | None:
    if written is None:
        return None
    text = written.strip() if isinstance(written, str) else written.isoformat()
    with suppress(ValueError, OverflowError):
        if text[-1:] in "smhd":
            return time.time() - parse_duration(text)
        moment = datetime.fromisoformat(text)
        whole_day = day_end and re.fullmatch(r"[\d-]+", text) is not None
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() + (86400 if whole_day else 0)
    raise InputError(
        f"`{text}` is not a time. Write 2026-01-31, 2026-01-31T09:00+01:00, or a span such as 7d."
    )


def event_types(wanted: Collection[str] | None) -> Collection[str] | None:
    known = get_args(EventType)
    for name in set(wanted or ()) - set(known):
        raise InputError(
            f"There is no event `{excerpt(name)}`.{did_you_mean(name, known)} The types are: {', '.join(known)}."
        )
    return wanted
