"""The rules of an `optimize`: when a try is kept, when it is dropped, and when a gain is claimed.

Keeping needs only moderate evidence, since a try that is kept by luck costs little. Many tries are made, so some
are. A gain is therefore claimed only from new measurements, which had no part in choosing the best.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from rondel_core.differences import Estimate, is_yes_or_no, mcnemar, mean_of, paired, spread_of, unpaired
from rondel_core.text import counted, told_apart

Scores = Sequence[float]
RISK_OF_A_CLAIM = 0.05
"""How often the interval of a gain may miss the true gain. Half of those misses claim too much."""
SAMPLES_TO_SEE_NOISE = 3
FEWEST_PAIRS, MOST_PAIRS = 4, 12
FEWEST_LAST_PAIRS, MOST_LAST_PAIRS = 6, 20
_LUCK_ALLOWED_ONCE = 0.05
_LUCK_ALLOWED_AT_EACH_PAIR = 0.005
_ERRORS_AHEAD_TO_KEEP, _ERRORS_AHEAD_TO_KEEP_EARLY = 1, 2
_HOPELESS = 0.7
"""A race ends once reaching the bar would take this many standard errors of luck."""
_SPREADS_OF_NOISE = 4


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

    def gains(self, scores: Scores, over: Scores) -> list[float]:
        return [self.gain(*pair) for pair in zip(scores, over, strict=True)]

    def is_enough(self, score: float, over: float) -> bool:
        """Whether `score` is better than `over` by at least `min_gain`."""
        gain, least = self.gain(score, over), self.min_gain * (abs(over) if self.gain_is_share else 1)
        return gain > 0 and (gain >= least or math.isclose(gain, least))


@dataclass(frozen=True)
class Ruling:
    """What to do with a try. One that is neither kept nor dropped is measured further."""

    keep: bool = False
    drop: str | None = None
    """Why the try is not kept."""

    @property
    def is_open(self) -> bool:
        return not (self.keep or self.drop)


@dataclass(frozen=True)
class Claim:
    """What a last comparison of the best with the start has shown. `low` and `high` bound the gain."""

    start_score: float
    score: float
    low: float
    high: float

    @property
    def is_shown(self) -> bool:
        return self.low > 0


def is_noisy(scores: Scores) -> bool:
    return any(Goal().gains(scores[1:], scores[:-1]))


def is_rivals_turn(ours: int, theirs: int, *, in_fixed_order: bool = False) -> bool:
    """Which of two subjects is sampled next, given how many samples each has.

    They go A B, B A, A B, so that neither gains from always going first, or from a machine that slows down.
    """
    return theirs < ours or (ours == theirs and ours % 2 == 1 and not in_fixed_order)


def rule_on_first_sample(goal: Goal, score: float, bar: float, *, is_the_only_one: bool) -> Ruling:
    """If more samples will follow, the first only has to beat the bar, and not by `min_gain`."""
    if not (goal.is_enough(score, bar) if is_the_only_one else goal.gain(score, bar) > 0):
        return _dropped(goal, [score], [bar])
    return Ruling(keep=is_the_only_one)


def rule_on_samples(goal: Goal, scores: Scores, best: Scores, *, fixed: int | None, noisy: bool) -> Ruling:
    """Rule on a try from its samples and those of the best that were taken beside them.

    `fixed` is the number of samples that the user asked for. Without it, sampling ends as soon as the answer is clear.
    """
    count = len(scores)
    if not (fixed or noisy):
        if count < 2 or not best:
            return Ruling()
        return (
            Ruling(keep=True) if goal.is_enough(scores[0], best[0]) else _dropped(goal, scores[:1], best[:1])
        )
    if count != len(best) or count < (fixed or 2):
        return Ruling()
    is_enough, means = goal.is_enough(mean_of(scores), mean_of(best)), f" (means of {count} samples)"
    if fixed:
        is_clear = unpaired(scores, best).chance_of_luck <= _LUCK_ALLOWED_ONCE
        return Ruling(keep=True) if is_enough and is_clear else _dropped(goal, scores, best, means)
    found = paired(goal.gains(scores, best))
    if is_enough and _stands_out(found, count):
        return Ruling(keep=True)
    is_weak = count >= FEWEST_PAIRS and found.t < (count - 2) / 4
    is_surely_small = not is_enough and _stands_out(found, count)
    if found.mean <= 0 or is_weak or is_surely_small or count >= MOST_PAIRS:
        return _dropped(goal, scores, best, means)
    return Ruling()


def _stands_out(found: Estimate, count: int) -> bool:
    if not found.error:  # All the pairs differ alike, so the t-test says nothing, and only their number can.
        return found.mean > 0 and found.least_chance <= _LUCK_ALLOWED_ONCE
    without_floor = Estimate(found.mean, found.error, found.freedom)
    return count >= FEWEST_PAIRS and without_floor.chance_of_luck <= _LUCK_ALLOWED_AT_EACH_PAIR


def rule_on_cases(goal: Goal, scores: Scores, best: Scores, total: int) -> Ruling:
    """Rule on a try after a block of a race, from its scores and the best's on the same cases, of `total`."""
    count, gains = len(scores), goal.gains(scores, best)
    share, ahead = count / total, _errors_ahead(gains)
    is_enough, means = goal.is_enough(mean_of(scores), mean_of(best)), f" (on {counted(count, 'case')})"
    if is_enough and ahead > (_ERRORS_AHEAD_TO_KEEP if count == total else _ERRORS_AHEAD_TO_KEEP_EARLY):
        return Ruling(keep=True)
    if count < total and not any(gains):
        # A change that matters to few cases has had no chance to show yet.
        return Ruling() if share < 0.5 else _dropped(goal, scores, best, means)
    # The lead that the try is heading for is ahead / √share, give or take √((1 - share) / share).
    if count == total or ahead < _ERRORS_AHEAD_TO_KEEP * math.sqrt(share) - _HOPELESS * math.sqrt(1 - share):
        return _dropped(goal, scores, best, means)
    return Ruling()


def _errors_ahead(gains: Scores) -> float:
    """The lead, in the standard errors that it would have if each gain were as likely to be a loss."""
    return sum(gains) / math.hypot(*gains) if any(gains) else 0


def _dropped(goal: Goal, scores: Scores, best: Scores, basis: str = "") -> Ruling:
    ours, theirs = mean_of(scores), mean_of(best)
    gain = goal.gain(ours, theirs)
    compared = " against ".join(told_apart(ours, theirs if gain else ours)) + basis
    if gain <= 0:
        return Ruling(drop=f"It is {'worse' if gain else 'no better'} than the best: {compared}.")
    if not goal.is_enough(ours, theirs):
        return Ruling(drop=f"Its gain is under `min_gain`: {compared}.")
    return Ruling(drop=f"Its gain does not stand out from the noise: {compared}.")


def has_enough_for_a_claim(
    goal: Goal, best: Scores, start: Scores, *, expected: float, fixed: int | None
) -> bool:
    """Whether the last comparison can end. `expected` is the gain that the search believes it has made.

    That depends only on how wide the interval is. Ending once it happened to clear zero would favour luck.
    """
    if len(best) != len(start) or len(best) < (fixed or FEWEST_LAST_PAIRS):
        return False
    if fixed or len(best) >= MOST_LAST_PAIRS:
        return True
    return paired(goal.gains(best, start)).error <= expected / 6


def claim_from_samples(goal: Goal, best: Scores, start: Scores, *, fixed: int | None) -> Claim:
    sides = (start, best) if goal.minimizes else (best, start)
    found = unpaired(*sides) if fixed else paired(goal.gains(best, start))
    return Claim(mean_of(start), mean_of(best), *found.interval(RISK_OF_A_CLAIM))


def claim_from_cases(goal: Goal, best: Scores, start: Scores) -> Claim:
    gains = goal.gains(best, start)
    if is_yes_or_no(best, start):
        return Claim(mean_of(start), mean_of(best), *mcnemar(gains, RISK_OF_A_CLAIM)[1])
    return Claim(mean_of(start), mean_of(best), *paired(gains).interval(RISK_OF_A_CLAIM))


def is_within_noise(score: float, of: float, samples: Scores) -> bool:
    """Whether `score` could be one more sample of something that scores `of`. `samples` show the noise."""
    return abs(Goal().gain(score, of)) <= _SPREADS_OF_NOISE * (spread_of(samples) if samples[1:] else 0)


def are_within_noise(scores: Scores, of: Scores, *, noisy: bool) -> bool:
    """The same for the scores of some cases."""
    changes = Goal().gains(scores, of)
    return abs(_errors_ahead(changes)) < 1 if noisy else not any(changes)
