"""Calls that wait for others to give back what they reserved from a budget."""

from __future__ import annotations

import asyncio
from contextlib import suppress

_SHORTEST_SECONDS, _LONGEST_SECONDS = 0.05, 2


class BudgetWaits:
    """The calls on this worker that wait for budget, in one queue for each run.

    When a call ends on this worker, it wakes the next waiting call of its run. Calls of other runs or workers
    wake nobody, so a waiting call also checks the budget again by itself, at growing intervals.
    """

    def __init__(self) -> None:
        self._waiting: dict[str, dict[asyncio.Event, None]] = {}

    async def wait(self, run_id: str, times_before: int) -> None:
        line = self._waiting.setdefault(run_id, {})
        line[woken := asyncio.Event()] = None
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(
                    min(_SHORTEST_SECONDS * 2 ** min(times_before, 10), _LONGEST_SECONDS)
                ):
                    await woken.wait()
        finally:
            del line[woken]
            if not line:
                del self._waiting[run_id]

    def wake_next(self, run_id: str) -> None:
        if asleep := next((each for each in self._waiting.get(run_id, ()) if not each.is_set()), None):
            asleep.set()
