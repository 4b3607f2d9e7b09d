"""The failure of a turn that stops retrying its provider: its message, and whether it fails the step or the
run.
"""

from __future__ import annotations

from rondel_activities.failures import Fault
from rondel_activities.protocols.provider_errors import ProviderError
from rondel_core.retries.backoff import (
    LONGEST_STATED_SECONDS,
    Pause,
    RetryLimits,
    TransientFailure,
    is_too_far_off,
)
from rondel_core.text import counted
from rondel_core.units import duration_text, utc_time

_MAY_BE_THE_REQUEST = ("PROVIDER_UNAVAILABLE", "CONNECTION_LOST", "BAD_RESPONSE", "REPLY_INCOMPLETE")
"""Errors that a particular request can cause on every attempt. If the step sets `retries` and uses them up,
these fail only the step, and not the run.
"""


def transient_failure_of(error: ProviderError) -> TransientFailure:
    return TransientFailure(error.retry_after, is_quota=error.code == "QUOTA_EXHAUSTED")


def given_up(error: ProviderError, patience: RetryLimits, failures: int, before: Pause, now: float) -> Fault:
    failure = transient_failure_of(error)
    if is_too_far_off(failure, patience, before):
        limit = duration_text(patience.max_wait or LONGEST_STATED_SECONDS)
        why = (
            f"It asks for a wait until {utc_time(now + (failure.stated or 0))}, which is past the limit of {limit}. "
            "Resume then, or raise `max_wait`."
        )
    elif failure.is_quota and patience.max_wait is None and failures <= patience.models:
        why = "Add credit or raise the quota. To wait for its reset instead, set `max_wait`."
    else:
        why = f"Gave up after {counted(failures, 'attempt')}."
        if patience.retries is None:
            why += " To wait longer, raise `max_wait`."
    return provider_fault(error, patience.retries, f"{error.message} {why}")


def provider_fault(error: ProviderError, retries: int | None, message: str | None = None) -> Fault:
    is_own = retries is not None and error.code in _MAY_BE_THE_REQUEST
    return Fault(
        message or error.message,
        error.code,
        "never" if error.outlook == "final" else "outer",
        of_run=False if is_own else None,
    )
