"""The operations that stay with a run as it goes: waiting for its end, and following its events."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncGenerator, Collection
from contextlib import aclosing, suppress
from operator import methodcaller

from rondel_client.models import Event, RunStatus
from rondel_client.queries.operations import Queries
from rondel_client.temporal.link import TemporalLink
from rondel_core.errors import UnavailableError
from rondel_store import Store
from rondel_store.coordination.watching import Watcher
from rondel_store.runs import runs
from rondel_store.runs.runs import RunRow

_LOOK_AGAIN_SECONDS = 2
_TEXT_WANTED_SECONDS = 8
_RECONCILED_A_SECOND = 2


class Following:
    def __init__(self, store: Store, temporal: TemporalLink) -> None:
        self._store, self._temporal, self._queries = store, temporal, Queries(store)
        self.watcher = Watcher(store)
        self.is_stopped = False

    def stop(self) -> None:
        """End every stream of events, because this process is about to exit."""
        self.is_stopped = True
        self.watcher.notify_all()

    async def wait(self, run_id: str, seconds: float | None = None) -> RunStatus:
        """Wait until the run ends or `seconds` have passed, and return its status."""
        checked_at = time.monotonic()
        with suppress(TimeoutError):
            async with (
                asyncio.timeout(seconds),
                aclosing(self.while_live(run_id, _LOOK_AGAIN_SECONDS)) as looks,
            ):
                async for run in looks:
                    # The interval grows with the number of watched runs, so that Temporal gets only a few
                    # requests a second in all.
                    if time.monotonic() - checked_at > max(1, len(self.watcher) / _RECONCILED_A_SECOND):
                        await self._temporal.if_running(methodcaller("reconcile", run))
                        checked_at = time.monotonic()
        return await asyncio.to_thread(self._queries.status, run_id)

    async def events(
        self,
        run_id: str,
        after: int = 0,
        types: Collection[str] | None = None,
        steps: Collection[str] | None = None,
    ) -> AsyncGenerator[Event]:
        # Fail now if the run or the store is missing. A later outage of the store is waited out.
        await self._row(run_id)
        renew_at = 0.0
        with self.watcher.subscribe(run_id, every_event=True) as subscription:
            while not self.is_stopped:
                if (types is None or "text" in types) and time.monotonic() > renew_at:
                    await asyncio.to_thread(self.ask_for_text, run_id)
                    renew_at = time.monotonic() + _TEXT_WANTED_SECONDS / 4
                try:
                    events, over = await asyncio.to_thread(self._queries.events, run_id, after)
                except UnavailableError:
                    events, over = [], False
                for event in events:
                    after = event.seq
                    if (types is None or event.type in types) and (steps is None or event.step in steps):
                        yield event
                if over:
                    return
                if not events:
                    await subscription.wait(_LOOK_AGAIN_SECONDS)

    async def while_live(self, run_id: str, seconds: float) -> AsyncGenerator[RunRow]:
        """Yield the run's row until the run ends: after each notable event, and at least every `seconds`.

        After the first read, an outage of the store is waited out.
        """
        if (run := await self._row(run_id)).ended:
            return
        with self.watcher.subscribe(run_id, every_event=False) as subscription:
            while not run.ended:
                yield run
                await subscription.wait(seconds)
                with suppress(UnavailableError):
                    run = await self._row(run_id)

    def ask_for_text(self, run_id: str) -> None:
        with suppress(UnavailableError), self._store.write(synced=False) as tx:
            runs.follow(tx, run_id, _TEXT_WANTED_SECONDS)

    async def _row(self, run_id: str) -> RunRow:
        if self._store.driver.local:
            return self._queries.row(run_id)
        return await asyncio.to_thread(self._queries.row, run_id)
