"""How much of a budget an `optimize` holds back, so that it can pay for its last comparison."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from statistics import fmean

MARGIN = 1.25


@dataclass(frozen=True)
class Cost:
    """What it takes to run `measure` once. Money is in picodollars."""

    usd: float = 0
    tokens: float = 0
    calls: float = 0
    seconds: float = 0


@dataclass(frozen=True)
class HeldBack:
    """What a task must leave of every budget around the `optimize` at the path `loop`."""

    loop: str
    usd: int
    tokens: int
    calls: int


def mean_cost(costs: Sequence[Cost]) -> Cost:
    return Cost(*map(fmean, zip(*map(astuple, costs), strict=True)))


def reserve_for(measurements: int, costs: Sequence[Cost]) -> Cost:
    """Enough for that many measurements of the dearest subject, with a margin."""
    dearest = (max(each) for each in zip(*map(astuple, costs), strict=True))
    return Cost(*(math.ceil(measurements * MARGIN * each) for each in dearest))
