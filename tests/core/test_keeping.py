"""The rule by which `optimize` keeps a try."""

import random

import pytest

from rondel_core.languages.expressions import evaluate
from rondel_core.optimizing.keeping import Goal, chance_of_luck


@pytest.mark.parametrize(("count", "t"), [(2, 2.920), (3, 2.132), (5, 1.860), (16, 1.697)])
def test_the_chance_of_luck_agrees_with_the_t_table(count, t):
    theirs = [float(number) for number in range(count)]
    error = (2 * (count * (count + 1) / 12) / count) ** 0.5
    assert chance_of_luck([each + t * error for each in theirs], theirs) == pytest.approx(0.05, abs=2e-4)


@pytest.mark.parametrize(
    ("goal", "scores", "best", "reason"),
    [
        (Goal(), [2], [1], None),
        (Goal(minimizes=True), [2], [1], "worse"),
        (Goal(), [0.1 + 0.2], [0.3], "no better"),
        (Goal(min_gain=0.1), [0.3], [0.2], None),
        (Goal(True, 0.03, gain_is_share=True), [98], [100], "min_gain"),
        (Goal(False, 0.03, gain_is_share=True), [-97], [-100], None),
        (Goal(), [2, 2], [1, 1], None),
        (Goal(), [1, 9], [2, 6], "noise"),
    ],
)
def test_why_a_try_is_not_kept(goal, scores, best, reason):
    found = goal.why_not(scores, best)
    assert found is None if reason is None else reason in found


@pytest.mark.parametrize("minimizes", [True, False])
def test_noise_rarely_passes_for_a_gain_and_a_real_gain_mostly_passes(minimizes):
    chance, goal, rates = random.Random(1), Goal(minimizes), {}

    def samples(score):
        return [chance.gauss(score, 0.05 * score) for _ in range(5)]

    for gain in (0, 10):
        kept = naive = 0
        for _ in range(2000):
            earlier, ours, beside = (
                samples(100),
                samples(100 - gain if minimizes else 100 + gain),
                samples(100),
            )
            looks_better = goal.why_not(ours[:1], [sum(earlier) / 5]) is None
            kept += looks_better and goal.why_not(ours, beside) is None
            naive += goal.why_not(ours[:1], earlier[:1]) is None
        rates[gain] = kept / 2000
        print(f"true gain {gain}%: kept {kept / 2000:.1%}, by 'keep if better' {naive / 2000:.1%}")
    assert rates[0] <= 0.05
    assert rates[10] >= 0.8


@pytest.mark.parametrize(
    ("items", "total", "mean"),
    [
        ([1, 2], 3, 1.5),
        ([True, False], 1, 0.5),
        ([1, None], None, None),
        ([1, ""], None, None),
        ([], 0, None),
    ],
)
def test_sum_and_mean_give_null_for_a_missing_element(items, total, mean):
    assert evaluate("[sum(sum), mean(sum)]", {"sum": items}) == [total, mean]
