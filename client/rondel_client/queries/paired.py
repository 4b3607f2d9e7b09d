"""Whether two measures of the same items differ by more than chance."""

from __future__ import annotations

from collections.abc import Sequence
from statistics import fmean

from rondel_client.models import Difference
from rondel_core.differences import Interval, is_yes_or_no, mcnemar, paired

# A comparison tests the pass rate and the score. Each gets half of its 5% risk of a false alarm.
RISK = 0.025


def difference(pairs: Sequence[tuple[float, float]]) -> Difference:
    changes = [second - first for first, second in pairs]
    p_value, interval = mcnemar(changes, RISK) if is_yes_or_no(*pairs) else _paired_t(changes)
    first, second = (fmean(side) for side in zip(*pairs, strict=True))
    return Difference(
        items=len(pairs),
        first=first,
        second=second,
        interval=interval,
        p_value=p_value,
        beyond_chance=p_value <= RISK,
    )


def _paired_t(changes: list[float]) -> tuple[float, Interval | None]:
    if len(changes) < 2:
        return 1, None
    found = paired(changes)
    p_value = 2 * found.chance_of_luck
    return p_value, found.interval(RISK) if found.error or p_value <= RISK else None
