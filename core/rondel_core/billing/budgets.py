"""What a call may reserve under a budget. Money is in picodollars.

A call reserves the most that it can cost: a token for every byte sent, and the `max_tokens` that it is
then sent with. So the total cannot pass the limit, however many calls are in flight.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

BUDGET = "BUDGET"
"""The code of the failure by which a budget ends its run or its loop."""

ASSUMED_MAX_TOKENS = 16_384
USEFUL_TOKENS = 100
_FAIR_TOKENS = 1024
_FAIR_TOKENS_TO_REASON = 8192


@dataclass(frozen=True)
class Meter:
    """One limit, in its own unit, and what this call would take of it."""

    limit: int
    spent: int
    """The amount that is spent. A call whose cost is unconfirmed counts at its full reservation."""
    held: int
    """Reserved by calls in flight."""
    fixed: int
    per_token: float

    def tokens_for(self, room: float) -> float:
        if room < self.fixed:
            return -1
        return (room - self.fixed) // self.per_token if self.per_token else float("inf")


def allowance(
    meters: Sequence[Meter], max_tokens: int | None, width: int, *, reasons: bool = False
) -> int | Meter | Literal["wait"]:
    """The `max_tokens` to send, `wait` if only others' reservations are in the way, or the meter that has run out.

    With no `max_tokens` of its own, the `width` calls share half of what is left, so that one crash
    cannot take it all, but each gets 1,024 tokens while the budget has them, or 8,192 if it `reasons`.
    It is not sent for fewer than 100.
    """
    wanted: float = max_tokens or ASSUMED_MAX_TOKENS
    fair = fair_length(reasons=reasons)
    for meter in meters:
        left = meter.limit - meter.spent
        if meter.tokens_for(left) < min(max_tokens or USEFUL_TOKENS, USEFUL_TOKENS):
            return meter
        share = float("inf") if max_tokens else max(fair, meter.tokens_for(left / width / 2))
        wanted = min(wanted, meter.tokens_for(left), share)
    fits = all(meter.tokens_for(meter.limit - meter.spent - meter.held) >= wanted for meter in meters)
    return int(wanted) if fits else "wait"


def fair_length(*, reasons: bool) -> int:
    """The tokens that a reply is given, while the budget has them, if its step sets no `max_tokens`."""
    return _FAIR_TOKENS_TO_REASON if reasons else _FAIR_TOKENS


def reservation_for(meter: Meter, reply_tokens: int) -> int:
    return meter.fixed + math.ceil(meter.per_token * reply_tokens)
