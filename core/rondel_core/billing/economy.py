"""Paying less by waiting: until when a run may wait, and which cheaper way a model has."""

from __future__ import annotations

import re
from dataclasses import dataclass
from datetime import datetime, time, timedelta
from typing import Literal

from rondel_core.errors import InputError
from rondel_core.units import parse_duration

Way = Literal["batch", "flex"]
_TIME_OF_DAY = re.compile(r"([01]?\d|2[0-3]):([0-5]\d)")
_OFF = "off"
_SECONDS_TO_CANCEL = 15 * 60
"""OpenAI takes up to ten minutes to cancel a batch, and then its results must be fetched."""


@dataclass(frozen=True)
class Economy:
    until: float
    seconds: float
    """How long the run was given. Each allowance below is a smaller part of a short time."""

    def cutoff(self, seconds_needed: float, deadline: float | None = None) -> float:
        """When to stop waiting, for a run that needs that long at the usual pace. `deadline` is a step's own."""
        return min(self.until, deadline or self.until) - seconds_needed - self.allowing(_SECONDS_TO_CANCEL, 5)

    def is_worth_waiting(self, seconds: float) -> bool:
        return seconds > self.allowing(10 * 60, 20)

    def allowing(self, seconds: float, parts: int) -> float:
        return min(seconds, self.seconds / parts)


@dataclass(frozen=True)
class Asked:
    """An `economy` that a run is about to get."""

    given: str
    seconds: float
    seconds_left: float


def economy_option(written: object) -> Asked | None:
    if written is None:
        return None
    try:
        economy = as_economy(written)
    except ValueError as error:
        raise InputError(f"`economy` {error}.") from None
    seconds = 0 if economy == _OFF else seconds_of(economy, datetime.now())
    return Asked(str(economy), seconds, seconds)


def as_economy(written: object) -> float | str:
    """A duration in seconds, or else `off` or a time of day as it was written."""
    if written is False or written == _OFF:
        return _OFF
    if isinstance(written, str) and _TIME_OF_DAY.fullmatch(written.strip()):
        return written.strip()
    try:
        if not isinstance(written, str) or written.strip()[-1:].isalpha():
            return parse_duration(written)
    except ValueError:
        pass
    raise ValueError("must be a duration with its unit, such as 8h, or a time of day, such as 07:00, or off")


def seconds_of(economy: float | str, now: datetime) -> float:
    """How long from `now`, a local time with no zone. A time of day is the next such time."""
    if not isinstance(economy, str):
        return economy
    then = datetime.combine(now.date(), time.fromisoformat(economy.zfill(5)))
    return (then if then > now else then + timedelta(days=1)).timestamp() - now.timestamp()
