"""Whether two measures of the same items differ by more than chance."""

from __future__ import annotations

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, stdev

from rondel_client.models import Difference

# A comparison tests the pass rate and the score. Each gets half of its 5% risk of a false alarm.
RISK = 0.025
_HALVINGS = 40
_Test = tuple[float, tuple[float, float] | None]


def difference(pairs: Sequence[tuple[float, float]]) -> Difference:
    changes = [second - first for first, second in pairs]
    is_yes_or_no = {value for pair in pairs for value in pair} <= {0, 1}
    p_value, interval = _mcnemar(changes) if is_yes_or_no else _paired_t(changes)
    first, second = (fmean(side) for side in zip(*pairs, strict=True))
    return Difference(
        items=len(pairs),
        first=first,
        second=second,
        interval=interval,
        p_value=p_value,
        beyond_chance=p_value <= RISK,
    )


def _mcnemar(changes: list[float]) -> _Test:
    """Return the p-value of McNemar's exact test, and the confidence interval of Agresti and Min (2005)."""
    up, down = changes.count(1), changes.count(-1)
    tail, ways = 0, 1
    for chosen in range(min(up, down) + 1):
        tail, ways = tail + ways, ways * (up + down - chosen) // (chosen + 1)
    count = len(changes) + 2
    centre = (up - down) / count
    margin = NormalDist().inv_cdf(1 - RISK / 2) * math.sqrt(up + down + 1 - (up - down) ** 2 / count) / count
    return min(1, 2 * tail / 2 ** (up + down)), (max(-1, centre - margin), min(1, centre + margin))


def _paired_t(changes: list[float]) -> _Test:
    # The p-value is never allowed below this: the chance that coin tosses would move all changed items in the
    # same direction. Otherwise a few items that all change by the same amount would make t infinite.
    by_coins = min(1, 2.0 ** (1 - sum(map(bool, changes))))
    if len(changes) < 2:
        return 1, None
    mean, freedom = fmean(changes), len(changes) - 1
    if not (error := stdev(changes) / math.sqrt(len(changes))):
        return by_coins, (mean, mean) if by_coins <= RISK else None
    low, high = 0.0, 100.0
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        low, high = (middle, high) if t_tails(middle, freedom) > RISK else (low, middle)
    return max(by_coins, t_tails(abs(mean) / error, freedom)), (mean - high * error, mean + high * error)


def t_tails(t: float, freedom: int) -> float:
    """The chance that Student's t lies beyond ±t, by its finite series (Abramowitz and Stegun, 26.7.3 and 26.7.4)."""
    angle, is_odd = math.atan(t / math.sqrt(freedom)), freedom % 2
    cosine = math.cos(angle)
    term, total = cosine if is_odd else 1.0, 0.0
    for power in range(is_odd, freedom - 1, 2):
        total, term = total + term, term * cosine**2 * (power + 1) / (power + 2)
    within = 2 / math.pi * (angle + math.sin(angle) * total) if is_odd else math.sin(angle) * total
    return max(0, 1 - within)
