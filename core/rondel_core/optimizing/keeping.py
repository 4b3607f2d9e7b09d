"""Deciding whether a try scores better than the best try so far."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, variance

_LUCK_ALLOWED = 0.05


@dataclass(frozen=True)
class Goal:
    minimizes: bool = False
    min_gain: float = 0
    gain_is_share: bool = False

    def gain(self, score: float, over: float) -> float:
        """How much better `score` is than `over`: negative if it is worse, and 0 if only rounding differs."""
        if math.isclose(score, over, rel_tol=1e-12):
            return 0
        return over - score if self.minimizes else score - over

    def is_enough(self, score: float, over: float) -> bool:
        """Whether `score` is better than `over` by at least `min_gain`."""
        gain, least = self.gain(score, over), self.min_gain * (abs(over) if self.gain_is_share else 1)
        return gain > 0 and (gain >= least or math.isclose(gain, least))

    def why_not(self, scores: Sequence[float], best: Sequence[float]) -> str | None:
        """The reason not to keep a try with these `scores`, or None if it should be kept.

        `best` holds the scores of the best try so far, and must have as many samples as `scores`.
        """
        ours, theirs = mean_of(scores), mean_of(best)
        gain = self.gain(ours, theirs)
        means = f" (means of {len(scores)} samples)" if len(scores) > 1 else ""
        compared = f"{ours:g} against {theirs:g}{means}"
        if gain <= 0:
            return f"It is {'worse' if gain else 'no better'} than the best: {compared}."
        if not self.is_enough(ours, theirs):
            return f"Its gain is under `min_gain`: {compared}."
        if len(scores) > 1 and chance_of_luck(scores, best) > _LUCK_ALLOWED:
            return f"Its gain does not stand out from the noise: {compared}."
        return None


def mean_of(scores: Sequence[float]) -> float:
    """The mean of the scores. If all are equal it is exactly that value, with no rounding error."""
    return scores[0] if len(set(scores)) == 1 else fmean(scores)


def chance_of_luck(ours: Sequence[float], theirs: Sequence[float]) -> float:
    """How often noise alone puts one mean this far ahead of the other: Student's t-test, one-sided.

    Equal numbers of samples give even degrees of freedom, for which the distribution is a finite sum.
    """
    count, gap = len(ours), abs(fmean(ours) - fmean(theirs))
    if not (error := math.sqrt((variance(ours) + variance(theirs)) / count)):
        return 0 if gap else 0.5
    sine = gap / math.hypot(gap, error * math.sqrt(2 * count - 2))
    return (1 - sine * sum(math.comb(2 * n, n) * ((1 - sine**2) / 4) ** n for n in range(count - 1))) / 2
