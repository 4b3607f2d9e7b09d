"""How often `compare` is wrong, in seeded simulations."""

import random

import pytest

from rondel_client.queries.comparison import verdict_on
from rondel_client.queries.paired import difference
from rondel_core.differences import t_tails

TRIALS = 600


def verdicts(items, first_rate, second_rate, *, scored):
    chance, found = random.Random(items), []
    for _ in range(TRIALS):
        passes = [(chance.random() < first_rate, chance.random() < second_rate) for _ in range(items)]
        scores = (
            difference([(chance.randint(1, 5), chance.randint(1, 5)) for _ in range(items)])
            if scored
            else None
        )
        found.append(verdict_on(difference(passes), scores))
    return found


@pytest.mark.parametrize("items", [3, 20, 200])
def test_equal_prompts_are_seldom_called_different(items):
    found = verdicts(items, 0.7, 0.7, scored=True)
    wrong = sum(each in ("better", "worse", "mixed") for each in found) / TRIALS
    print(f"{items} items: called different {wrong:.1%} of the time")
    assert wrong <= 0.05
    assert ("too_few_items" in found) == (items < 30)


def test_a_rise_from_70_to_85_percent_on_200_items_is_found():
    found = verdicts(200, 0.7, 0.85, scored=False).count("better") / TRIALS
    print(f"found {found:.1%} of the time")
    assert found >= 0.8


@pytest.mark.parametrize(("t", "freedom"), [(12.706, 1), (4.303, 2), (2.571, 5), (2.228, 10), (1.962, 1000)])
def test_t_agrees_with_its_tables(t, freedom):
    assert t_tails(t, freedom) == pytest.approx(0.05, abs=1e-4)


def test_known_cases():
    assert difference([(0, 1)] * 9 + [(1, 0)] + [(1, 1)] * 5).p_value == 22 / 1024
    assert not difference([(3, 4)] * 3).beyond_chance
    low, high = difference([(2, 3), (2, 4), (2, 5), (2, 6)]).interval
    assert (low, high) == pytest.approx((2.5 - 4.177 * 0.6455, 2.5 + 4.177 * 0.6455), abs=0.01)
