"""When to try a provider again, and when to give up."""

from __future__ import annotations

from dataclasses import dataclass

PATIENCE_SECONDS = 15 * 60
LONGEST_STATED_SECONDS = 24 * 3600
_LONGEST_EARLY_WAIT, _LONGEST_WAIT = 30.0, 300.0


@dataclass(frozen=True)
class TransientFailure:
    """A provider's failure that may be temporary, such as an outage or a rate limit."""

    stated: float | None = None
    """How many seconds the provider said to wait, if it said."""
    is_quota: bool = False


@dataclass(frozen=True)
class RetryLimits:
    retries: int | None = None
    max_wait: float | None = None
    models: int = 1
    """How many models there are to try: the step's model and its fallbacks. A round tries each once."""


@dataclass(frozen=True)
class Pause:
    """The wait before a call's next attempt, with the total time that the call has waited.

    The totals add up only these waits, so time during which no worker was running does not count.
    """

    seconds: float = 0
    waited: float = 0
    waited_as_told: float = 0
    shortest_wait: float | None = None
    """The shortest wait that any model already tried in this round needs before its next attempt."""


def next_pause(
    failure: TransientFailure, patience: RetryLimits, failures: int, before: Pause, jitter: float
) -> Pause | None:
    """The wait before the next attempt, or None to give up.

    `failures` includes the failure that has just happened, and `before` is the previous pause, with its
    totals.

    Each fallback is tried without a wait. After the last, the call waits for the shortest time that any of
    the models needs.
    """
    rounds, position = divmod(failures - 1, patience.models)
    waits = (_wait_for(failure, patience, rounds + 1, before, jitter), before.shortest_wait)
    shortest = min((wait for wait in waits if wait is not None), default=None)
    if position + 1 < patience.models:
        return Pause(0, before.waited, before.waited_as_told, shortest)
    if shortest is None:
        return None
    # Work out how much of the wait a provider asked for. `failure` tells only of the last model tried, but
    # without `max_wait` the backoff never gets this long, so a longer wait must be an earlier model's
    # request.
    as_told = shortest if shortest > 2 * _LONGEST_EARLY_WAIT else min(shortest, failure.stated or 0)
    return Pause(shortest, before.waited + shortest, before.waited_as_told + as_told)


def is_too_far_off(failure: TransientFailure, patience: RetryLimits, before: Pause) -> bool:
    limit = patience.max_wait or LONGEST_STATED_SECONDS
    return failure.stated is not None and before.waited + failure.stated > limit


def _wait_for(
    failure: TransientFailure, patience: RetryLimits, rounds: int, before: Pause, jitter: float
) -> float | None:
    """The seconds to wait before trying the same model again, or None to give up on it.

    Waits are 1, 2, 4, 8, 16 and then 30 s, each up to a fifth longer as `jitter` goes from 0 to 1. With a
    `max_wait`, they start to grow again after 15 minutes, up to 5 minutes. A wait is never shorter than the
    provider asked for.
    """
    if (patience.retries is not None and rounds > patience.retries) or is_too_far_off(
        failure, patience, before
    ):
        return None
    wait = min(_LONGEST_EARLY_WAIT, 2.0 ** min(rounds - 1, 10))
    if patience.max_wait is not None:
        left = patience.max_wait - before.waited
        wait = max(wait, min(_LONGEST_WAIT, before.waited / 30)) * (1 + jitter / 5)
        return max(min(wait, left), failure.stated or 0) if left > 0 else None
    if failure.stated is None:
        out_of_patience = (
            patience.retries is None and before.waited - before.waited_as_told >= PATIENCE_SECONDS
        )
        if failure.is_quota or out_of_patience:
            return None
    return max(wait * (1 + jitter / 5), failure.stated or 0)
