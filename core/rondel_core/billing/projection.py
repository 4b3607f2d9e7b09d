"""How far the cost of all the items may be from what a trial on a few suggests."""

from __future__ import annotations

import math
from collections.abc import Sequence

from rondel_core.differences import Estimate, mean_of, spread_of

_FEWEST_ITEMS = 5
"""With fewer, the interval can span many powers of ten, and says nothing."""
_RISK = 0.01
"""Lower than the one miss in ten that is aimed at, since a few items rarely show how uneven costs are."""


def projected_range(costs: Sequence[int], total: int) -> tuple[int, int] | None:
    """Bound the cost of `total` items, of which some had these `costs`.

    This is Student's prediction interval for the mean of the rest, on a log scale. A cost cannot go below zero and
    has a long tail above, so the interval reaches further up than down.
    """
    done, rest = len(costs), total - len(costs)
    if done < _FEWEST_ITEMS or rest < 1 or not (mean := mean_of(costs)):
        return None
    error = spread_of(costs) / mean * math.sqrt(1 / done + 1 / rest)
    low, high = (
        sum(costs) + rest * mean * math.exp(end) for end in Estimate(0, error, done - 1).interval(_RISK)
    )
    return math.floor(low), math.ceil(high)
