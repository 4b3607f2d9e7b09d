"""When to try a provider again."""

from __future__ import annotations

PATIENCE_SECONDS = 15 * 60
_LONGEST_WAIT = 30.0


def next_wait(
    *, failures: int, waited: float, retries: int | None, retry_after: float | None, jitter: float
) -> float | None:
    """Seconds until the next attempt, or None to give up.

    Waits are 1, 2, 4, 8, 16 and then 30 s, each up to a fifth longer as `jitter` goes from 0 to 1, and
    never shorter than the provider's `Retry-After`. Without `retries`, attempts end once they and the
    waits between them have taken 15 minutes. Time with no worker does not count.
    """
    if retries is not None and failures > retries:
        return None
    if retries is None and (waited >= PATIENCE_SECONDS or (retry_after or 0) > PATIENCE_SECONDS):
        return None
    own = min(_LONGEST_WAIT, 2.0 ** min(failures - 1, 10)) * (1 + jitter / 5)
    return max(own, min(retry_after or 0, 86400))
