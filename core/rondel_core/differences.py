"""How far two sets of scores differ, and how much of that could be chance."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from statistics import NormalDist, fmean

Interval = tuple[float, float]
_HALVINGS = 40


@dataclass(frozen=True)
class Estimate:
    """A mean difference with its standard error, for Student's t-test."""

    mean: float
    error: float
    freedom: int
    least_chance: float = 0
    """A floor under `chance_of_luck`. Without it, a few equal differences would count as proof."""

    @property
    def t(self) -> float:
        """How many standard errors the mean is above zero."""
        return (
            self.mean / self.error if self.error else math.copysign(math.inf, self.mean) if self.mean else 0
        )

    @property
    def chance_of_luck(self) -> float:
        """How often chance alone gives a difference of this size or more, in this direction."""
        return max(self.least_chance, t_tails(abs(self.t), self.freedom) / 2)

    def interval(self, risk: float) -> Interval:
        """The confidence interval that misses the true difference with this `risk`."""
        margin = _critical_t(risk, self.freedom) * self.error
        low, high = self.mean - margin, self.mean + margin
        return (min(low, 0), max(high, 0)) if 2 * self.least_chance > risk else (low, high)


def paired(changes: Sequence[float]) -> Estimate:
    """From two or more differences, each between two scores that belong together.

    Its floor is the chance that coin tosses would move all the scores that changed in one direction.
    """
    by_coins = 2.0 ** -max(1, sum(map(bool, changes)))
    return Estimate(
        mean_of(changes), spread_of(changes) / math.sqrt(len(changes)), len(changes) - 1, by_coins
    )


def unpaired(ours: Sequence[float], theirs: Sequence[float]) -> Estimate:
    """From two sets of two or more scores, both of the same size."""
    error = math.hypot(spread_of(ours), spread_of(theirs)) / math.sqrt(len(ours))
    return Estimate(mean_of(ours) - mean_of(theirs), error, 2 * len(ours) - 2)


def mean_of(scores: Sequence[float]) -> float:
    """If all the scores are equal, this is exactly their value, with no rounding error."""
    return scores[0] if len(set(scores)) == 1 else fmean(scores)


def spread_of(scores: Sequence[float]) -> float:
    """The standard deviation of two or more scores."""
    mean = mean_of(scores)
    return math.hypot(*(score - mean for score in scores)) / math.sqrt(len(scores) - 1)


def is_yes_or_no(*scores: Sequence[float]) -> bool:
    return all(set(some) <= {0, 1} for some in scores)


def mcnemar(changes: Sequence[float], risk: float) -> tuple[float, Interval]:
    """For changes of yes-or-no scores: the p-value of McNemar's exact test, and Agresti and Min's interval (2005)."""
    up, down = changes.count(1), changes.count(-1)
    tail, ways = 0, 1
    for chosen in range(min(up, down) + 1):
        tail, ways = tail + ways, ways * (up + down - chosen) // (chosen + 1)
    count = len(changes) + 2
    centre = (up - down) / count
    margin = NormalDist().inv_cdf(1 - risk / 2) * math.sqrt(up + down + 1 - (up - down) ** 2 / count) / count
    return min(1, 2 * tail / 2 ** (up + down)), (max(-1, centre - margin), min(1, centre + margin))


def t_tails(t: float, freedom: int) -> float:
    """The chance that Student's t lies beyond ±t, by its finite series (Abramowitz and Stegun, 26.7.3 and 26.7.4)."""
    angle, is_odd = math.atan(t / math.sqrt(freedom)), freedom % 2
    cosine = math.cos(angle)
    term, total = cosine if is_odd else 1.0, 0.0
    for power in range(is_odd, freedom - 1, 2):
        total, term = total + term, term * cosine**2 * (power + 1) / (power + 2)
    within = 2 / math.pi * (angle + math.sin(angle) * total) if is_odd else math.sin(angle) * total
    return max(0, 1 - within)


@lru_cache(maxsize=256)
def _critical_t(risk: float, freedom: int) -> float:
    low, high = 0.0, 100.0
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        low, high = (middle, high) if t_tails(middle, freedom) > risk else (low, middle)
    return high
