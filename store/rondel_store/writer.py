"""Writing from an event loop: one thread, and one commit for all the writes that are waiting."""

from __future__ import annotations

import asyncio
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from rondel_store.store import Store
from rondel_store.transaction import Transaction

Result = TypeVar("Result")
_Job = tuple[Callable[[Transaction], Any], Future[Any]]
_LARGEST_GROUP = 64


class Writer:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="rondel-writer", daemon=True)
        self._thread.start()

    async def write(self, change: Callable[[Transaction], Result]) -> Result:
        """Returns once the change is on disk. `change` may be run again, so it touches only the store."""
        done: Future[Result] = Future()
        done.set_running_or_notify_cancel()
        self._jobs.put((change, done))
        return await asyncio.wrap_future(done)

    def close(self) -> None:
        self._jobs.put(None)
        self._thread.join(timeout=5)

    def _serve(self) -> None:
        while True:
            group = [self._jobs.get()]
            while len(group) < _LARGEST_GROUP and not self._jobs.empty():
                group.append(self._jobs.get())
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
                jobs[0][1].set_exception(error)
            else:
                for job in jobs:  # Alone, so that one bad change fails no other.
                    self._commit([job])
            return
        for (_, done), result in zip(jobs, results, strict=True):
            done.set_result(result)
