"""Durations and money."""

from __future__ import annotations

import re
from datetime import UTC, datetime
from decimal import ROUND_HALF_EVEN, Decimal

from rondel_core.errors import InputError

_DURATION = re.compile(r"(\d+(?:\.\d+)?)\s*(ms|s|m|h|d)?")
_SECONDS = {"ms": 0.001, "s": 1, None: 1, "m": 60, "h": 3600, "d": 86400}
_LONGEST = 3650 * 86400
_PICO = 12


def parse_duration(value: object) -> float:
    """Seconds, from a number or from text such as `30s`, `5m` or `2h`."""
    seconds = 0.0
    if isinstance(value, int | float | Decimal) and not isinstance(value, bool):
        seconds = float(min(value, _LONGEST + 1)) if value == value else 0
    elif isinstance(value, str) and (found := _DURATION.fullmatch(value.strip())):
        seconds = float(found[1]) * _SECONDS[found[2]]
    if not 0 < seconds <= _LONGEST:
        raise ValueError(
            "must be a duration above zero and up to ten years: seconds, or text such as 30s, 5m or 2h"
        )
    return float(seconds)


def duration_option(name: str, value: object) -> float:
    try:
        return parse_duration(value)
    except ValueError as error:
        raise InputError(f"`{name}` {error}.") from None


def utc_time(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M:%S} UTC"


def duration_text(seconds: float) -> str:
    """A duration as text such as `1.5h`, in the largest unit that fits. `parse_duration` can read it back."""
    unit = next((unit for unit in "dhm" if seconds >= _SECONDS[unit]), "s")
    return f"{seconds / _SECONDS[unit]:.3g}{unit}"


def to_picodollars(usd: Decimal) -> int:
    """Dollars as a whole number of picodollars, which SQL can add up exactly.

    The unit is small enough to hold one token's price, for a rate per million tokens with six decimals.
    """
    return int(usd.scaleb(_PICO).to_integral_value(ROUND_HALF_EVEN))


def from_picodollars(picodollars: int) -> Decimal:
    return Decimal(format(Decimal(picodollars).scaleb(-_PICO).normalize(), "f"))


def dollars_to_picodollars(usd: float) -> int:
    """A float of dollars as picodollars, by its decimal digits, so that 0.1 has no binary rounding error."""
    return to_picodollars(Decimal(repr(usd)))
