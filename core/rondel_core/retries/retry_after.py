"""How long a server says to wait, in a header or in the words of its error."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime

_LONGEST = 3650 * 86400
_SECONDS = {"ms": 0.001, "m": 60, "h": 3600, "d": 86400, "s": 1}
_AMOUNT = r"(\d+(?:\.\d+)?) ?(ms|d(?:ays?)?|h(?:ours?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?)(?![a-z])"
_SPAN = re.compile(
    rf'(?:(?:try again|retry|resets?) (?:in|after) |"retryDelay": ")((?:{_AMOUNT},? ?)+)', re.IGNORECASE
)
_SECONDS_FIELD = re.compile(r'"resets_in_seconds": (\d+)')
_UNIX_TIME = re.compile(r'"X-RateLimit-Reset": "?(\d{10})(?:\d{3})?\b', re.IGNORECASE)
_DATE = re.compile(r"(\d{4}-\d\d-\d\d) at (\d\d:\d\d) UTC")


def stated_wait(headers: Mapping[str, str], body: str, now: float) -> float | None:
    """How many seconds from `now` the server says to wait, or None if it does not say.

    `body` is the error as `json.dumps` writes it, or as plain text.
    """
    usable = (wait for wait in _candidates(headers, body, now) if wait == wait)
    return next((min(max(0.0, wait), _LONGEST) for wait in usable), None)


def _candidates(headers: Mapping[str, str], body: str, now: float) -> Iterator[float]:
    with suppress(KeyError, ValueError):
        yield float(headers["retry-after-ms"]) / 1000
    with suppress(KeyError, ValueError):
        yield float(headers["retry-after"])
    with suppress(KeyError, ValueError, OverflowError):
        yield parsedate_to_datetime(headers["retry-after"]).timestamp() - now
    if found := _SPAN.search(body):
        parts = re.findall(_AMOUNT, found[1].lower())
        yield sum(float(number) * (_SECONDS.get(unit[:2]) or _SECONDS[unit[0]]) for number, unit in parts)
    if found := _SECONDS_FIELD.search(body):
        yield float(found[1])
    if found := _UNIX_TIME.search(body):
        yield int(found[1]) - now
    if found := _DATE.search(body):
        with suppress(ValueError):
            yield datetime.fromisoformat(f"{found[1]}T{found[2]}").replace(tzinfo=UTC).timestamp() - now
