"""How long a reply a budget allows."""

import pytest

from rondel_core.billing.budgets import Meter, allowance
from rondel_core.config.model_traits import traits_of


def tokens(limit, spent=0, held=0, prompt=1000):
    return Meter(limit=limit, spent=spent, held=held, fixed=prompt, per_token=1)


def calls(limit, spent):
    return Meter(limit=limit, spent=spent, held=0, fixed=1, per_token=0)


# The meters, the step's `max_tokens`, the calls in flight together, whether the model reasons, and the result.
CASES = {
    "plenty": ([tokens(1_000_000)], None, 1, False, 16_384),
    "half of what is left": ([tokens(20_000)], None, 1, False, 9000),
    "shared between calls": ([tokens(80_000)], None, 10, False, 3000),
    "never under a fair length": ([tokens(20_000)], None, 20, False, 1024),
    "more for a model that reasons": ([tokens(20_000)], None, 20, True, 8192),
    "all that is left": ([tokens(20_000, spent=18_500)], None, 1, False, 500),
    "the step's own limit": ([tokens(20_000)], 50, 20, False, 50),
    "the step's own limit, lowered": ([tokens(3000)], 5000, 1, False, 2000),
    "a short limit of the step's still fits": ([tokens(1050)], 50, 1, False, 50),
    "the tighter of two": ([tokens(1_000_000), tokens(3000)], 5000, 1, False, 2000),
    "only reservations are in the way": ([tokens(20_000, held=19_000)], 500, 1, False, "wait"),
    "the last call": ([calls(3, spent=2)], 70, 1, False, 70),
}


@pytest.mark.parametrize("case", CASES)
def test_the_allowance(case):
    meters, max_tokens, width, reasons, expected = CASES[case]
    assert allowance(meters, max_tokens, width, reasons=reasons) == expected


@pytest.mark.parametrize("spent", [tokens(1099), tokens(20_000, spent=19_500), calls(3, spent=3)])
def test_the_meter_that_has_run_out_is_named(spent):
    assert allowance([tokens(1_000_000), spent], None, 1) is spent


def test_which_models_reason_when_no_effort_is_named():
    reasoning = (
        "gpt-5 gpt-5.5 gpt-6-luna gpt-5.2-pro o3 claude-opus-5-5 gemini-2.5-flash deepseek-reasoner grok-4"
    )
    plain = "gpt-4o gpt-5.1 gpt-5.4-mini claude-sonnet-4-6 gemini-2.5-flash-lite deepseek-chat grok-4-fast-non-reasoning"
    assert [
        name for name in f"{reasoning} {plain}".split() if traits_of(name).reasons_unasked
    ] == reasoning.split()
