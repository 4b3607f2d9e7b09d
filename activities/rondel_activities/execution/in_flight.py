"""Work in flight on this worker, kept apart from Temporal's attempts at it.

Temporal may give up on an attempt that is healthy, after a server outage for one. The work carries on
regardless and the next attempt joins it. Only the store (the run ended) or shutdown can cut it.
"""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from temporalio import activity

from rondel_core.messages.tasks import RecordedTask

Ending = TypeVar("Ending")
_SHARE_OF_TIMEOUT_BETWEEN_BEATS = 0.75
# A local activity holds its workflow's task open, and with it every signal and timer. That task has 10 s.
_LONGEST_LOCAL_SECONDS = 5


@dataclass(frozen=True)
class RetryAfter:
    """Have Temporal start the activity again after a wait."""

    code: str
    seconds: float


class Work:
    """One turn or function that is being worked on, and the means to cut it short."""

    def __init__(self, run_id: str, epoch: int) -> None:
        self.run_id, self.epoch = run_id, epoch
        self.cut_by: str | None = None
        self._limit: asyncio.Timeout | None = None

    def cut(self, reason: str) -> None:
        self.cut_by = self.cut_by or reason
        if self._limit and not self._limit.expired():
            self._limit.reschedule(0)

    @asynccontextmanager
    async def within(self, seconds: float | None) -> AsyncIterator[None]:
        """Raises `TimeoutError` when the time is up or the work is cut."""
        if self.cut_by:
            raise TimeoutError
        try:
            async with asyncio.timeout(seconds) as self._limit:
                yield
        finally:
            self._limit = None

    @asynccontextmanager
    async def holding(self, *places: AbstractAsyncContextManager[Any]) -> AsyncIterator[bool]:
        """Enter each of `places` in order, and hold them all. Yields False if the work is cut meanwhile."""
        async with AsyncExitStack() as held:
            with suppress(TimeoutError):
                async with self.within(None):
                    for place in places:
                        await held.enter_async_context(place)
            yield not self.cut_by


class WorkInFlight:
    def __init__(self) -> None:
        self._open: dict[tuple[str, str], tuple[Work, asyncio.Task[Any]]] = {}
        self._closed = False

    def __len__(self) -> int:
        return len(self._open)

    def run_ids(self) -> set[str]:
        """Safe to call from another thread."""
        return {run_id for run_id, _ in list(self._open)}

    def cut(self, run_ids: set[str], reason: str) -> None:
        for work, _ in self._open.values():
            if work.run_id in run_ids:
                work.cut(reason)

    async def close(self, run_id: str | None = None) -> None:
        """Cut the work of one run, and wait until it has ended and its calls are settled in the ledger.

        With no `run_id`, cut the work of every run, and accept no more.
        """
        self._closed |= run_id is None
        run_ids = self.run_ids() if run_id is None else {run_id}
        self.cut(run_ids, "shutdown")
        await asyncio.gather(
            *(job for key, (_, job) in self._open.items() if key[0] in run_ids), return_exceptions=True
        )

    async def join(self, task: RecordedTask, do: Callable[[Work], Awaitable[Ending]]) -> Ending | RetryAfter:
        key, timeout = (task.run, task.address), activity.info().heartbeat_timeout
        beat = (
            timeout.total_seconds() * _SHARE_OF_TIMEOUT_BETWEEN_BEATS if timeout else _LONGEST_LOCAL_SECONDS
        )
        while True:
            if key not in self._open:
                if self._closed or activity.is_worker_shutdown():
                    return RetryAfter("WORKER_STOPPING", 0.1)
                work = Work(task.run, task.epoch)
                self._open[key] = (work, job := asyncio.ensure_future(do(work)))
                job.add_done_callback(partial(self._open.pop, key))
            work, job = self._open[key]
            while (await asyncio.wait([job], timeout=beat))[1]:
                if activity.info().is_local:
                    return RetryAfter("STILL_WORKING", 0)  # The work goes on, for a regular activity to join.
                activity.heartbeat()
            if work.epoch == task.epoch:
                return job.result()
