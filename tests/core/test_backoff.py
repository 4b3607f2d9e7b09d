"""How long a call waits for its provider, and when it gives up."""

import pytest

from rondel_core.retries.backoff import Pause, RetryLimits, TransientFailure, next_pause
from rondel_core.retries.retry_after import stated_wait

HOUR = 3600


def waits(setback, patience, jitter=0):
    found, pause = [], Pause()
    while pause := next_pause(setback, patience, len(found) + 1, pause, jitter):
        found.append(pause.seconds)
    return found


def test_an_outage_is_waited_out_for_15_minutes_with_waits_that_double():
    found = waits(TransientFailure(), RetryLimits())
    assert found[:7] == [1, 2, 4, 8, 16, 30, 30]
    assert sum(found) == pytest.approx(15 * 60, abs=30)


def test_a_spent_quota_is_not_waited_for_unless_asked():
    assert waits(TransientFailure(is_quota=True), RetryLimits()) == []


@pytest.mark.parametrize("jitter", [0, 1])
def test_max_wait_is_used_up_exactly_and_no_wait_passes_six_minutes(jitter):
    found = waits(TransientFailure(is_quota=True), RetryLimits(max_wait=8 * HOUR), jitter)
    assert sum(found) == pytest.approx(8 * HOUR)
    assert max(found) <= 360


def test_stated_times_are_waited_for_up_to_a_day_in_all():
    assert waits(TransientFailure(stated=10 * HOUR), RetryLimits()) == [10 * HOUR] * 2


def test_retries_bounds_the_attempts_whatever_max_wait_is():
    assert waits(TransientFailure(), RetryLimits(retries=2, max_wait=HOUR)) == [1, 2]


def test_each_fallback_is_tried_at_once():
    assert waits(TransientFailure(), RetryLimits(retries=1, models=3)) == [0, 0, 1, 0, 0]


@pytest.mark.parametrize(
    ("headers", "body", "seconds"),
    [
        ({"retry-after": "3600"}, "", 3600),
        ({"retry-after-ms": "1500"}, "", 1.5),
        ({"retry-after": "Thu, 01 Jan 1970 00:02:00 GMT"}, "", 120),
        ({}, "Please try again in 1h2m3s.", 3723),
        ({"retry-after": "soon"}, "", None),
    ],
)
def test_a_reset_time_is_read_wherever_the_provider_states_it(headers, body, seconds):
    assert stated_wait(headers, body, 0) == seconds
