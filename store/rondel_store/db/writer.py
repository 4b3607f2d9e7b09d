"""Writing from one event loop. One run's writes keep their order.

SQLite has one writer at a time, so one thread makes one commit of all the writes that are waiting.
PostgreSQL groups commits by itself, and a transaction that locked several runs could deadlock with
another worker's. So there each write is alone, and a few threads share out the runs.
"""

from __future__ import annotations

import asyncio
import queue
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from rondel_store.db.store import Store
from rondel_store.db.transaction import Transaction

Result = TypeVar("Result")
_Job = tuple[Callable[[Transaction], Any], asyncio.Future[Any]]
_LARGEST_GROUP = 64
_LANES = 4


class Writer:
    def __init__(self, store: Store) -> None:
        self._store = store
        lanes, self._largest_group = (1, _LARGEST_GROUP) if store.driver.local else (_LANES, 1)
        self._lanes = [queue.SimpleQueue[_Job | None]() for _ in range(lanes)]
        self._threads = [
            threading.Thread(target=self._serve, args=(lane,), name="rondel-writer", daemon=True)
            for lane in self._lanes
        ]
        for thread in self._threads:
            thread.start()

    async def write(self, run_id: str, change: Callable[[Transaction], Result]) -> Result:
        """Run `change` in a transaction, and return its result once the commit is on disk.

        `change` is run again if its group's commit fails, so it must have no effect outside the store.
        """
        done: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        self._lanes[hash(run_id) % len(self._lanes)].put((change, done))
        return await done

    def close(self) -> None:
        for lane in self._lanes:
            lane.put(None)
        for thread in self._threads:
            thread.join(timeout=5)

    def _serve(self, lane: queue.SimpleQueue[_Job | None]) -> None:
        while True:
            group = [lane.get()]
            while len(group) < self._largest_group and not lane.empty():
                group.append(lane.get())
            if jobs := [job for job in group if job]:
                self._commit(jobs)
            if None in group:
                return

    def _commit(self, jobs: list[_Job]) -> None:
        try:
            with self._store.write() as tx:
                results = [change(tx) for change, _ in jobs]
        except Exception as error:
            if len(jobs) == 1:
                _tell(jobs, [error], asyncio.Future.set_exception)
            else:
                for job in jobs:  # Retry each change alone, so that a bad change fails no other.
                    self._commit([job])
            return
        _tell(jobs, results, asyncio.Future.set_result)


def _tell(jobs: list[_Job], outcomes: list[Any], settle: Callable[[Any, Any], None]) -> None:
    """Settle each job's future with its outcome, waking the event loop only once for all of them."""

    def on_the_loop() -> None:
        for (_, done), outcome in zip(jobs, outcomes, strict=True):
            if not done.cancelled():
                settle(done, outcome)

    with suppress(RuntimeError):  # The loop has closed.
        jobs[0][1].get_loop().call_soon_threadsafe(on_the_loop)
