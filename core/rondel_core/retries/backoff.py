"""When to try a provider again, and when to give up."""

from __future__ import annotations

from dataclasses import dataclass

PATIENCE_SECONDS = 15 * 60
LONGEST_STATED_SECONDS = 24 * 3600
_LONGEST_EARLY_WAIT, _LONGEST_WAIT = 30.0, 300.0


@dataclass(frozen=True)
class Setback:
    """A failure that may pass."""

    stated: float | None = None
    """The seconds until it passes, if the provider said."""
    is_quota: bool = False


@dataclass(frozen=True)
class Patience:
    retries: int | None = None
    max_wait: float | None = None
    models: int = 1
    """The step's model and its fallbacks. A round tries each once."""


@dataclass(frozen=True)
class Pause:
    """The wait before a call's next attempt, with the totals to carry on from. Time with no worker is in none."""

    seconds: float = 0
    waited: float = 0
    waited_as_told: float = 0
    shortest_wait: float | None = None
    """The least that a model already tried in this round needs."""


def next_pause(
    setback: Setback, patience: Patience, failures: int, before: Pause, jitter: float
) -> Pause | None:
    """None to give up. `failures` counts this one, and `before` has the totals so far.

    Each fallback is tried at once. After the last, the call waits for the model that is worth asking soonest.
    """
    rounds, position = divmod(failures - 1, patience.models)
    waits = (_wait_for(setback, patience, rounds + 1, before, jitter), before.shortest_wait)
    shortest = min((wait for wait in waits if wait is not None), default=None)
    if position + 1 < patience.models:
        return Pause(0, before.waited, before.waited_as_told, shortest)
    if shortest is None:
        return None
    # With no `max_wait`, only a provider asks for so long a wait, though it may not be the last one tried.
    as_told = shortest if shortest > 2 * _LONGEST_EARLY_WAIT else min(shortest, setback.stated or 0)
    return Pause(shortest, before.waited + shortest, before.waited_as_told + as_told)


def is_too_far_off(setback: Setback, patience: Patience, before: Pause) -> bool:
    limit = patience.max_wait or LONGEST_STATED_SECONDS
    return setback.stated is not None and before.waited + setback.stated > limit


def _wait_for(
    setback: Setback, patience: Patience, rounds: int, before: Pause, jitter: float
) -> float | None:
    """Waits are 1, 2, 4, 8, 16 and then 30 s, each up to a fifth longer as `jitter` goes from 0 to 1.

    Under a `max_wait`, they grow again after 15 minutes, to 5 minutes. None is shorter than a stated time.
    """
    if (patience.retries is not None and rounds > patience.retries) or is_too_far_off(
        setback, patience, before
    ):
        return None
    wait = min(_LONGEST_EARLY_WAIT, 2.0 ** min(rounds - 1, 10))
    if patience.max_wait is not None:
        left = patience.max_wait - before.waited
        wait = max(wait, min(_LONGEST_WAIT, before.waited / 30)) * (1 + jitter / 5)
        return max(min(wait, left), setback.stated or 0) if left > 0 else None
    if setback.stated is None:
        out_of_patience = (
            patience.retries is None and before.waited - before.waited_as_told >= PATIENCE_SECONDS
        )
        if setback.is_quota or out_of_patience:
            return None
    return max(wait * (1 + jitter / 5), setback.stated or 0)
