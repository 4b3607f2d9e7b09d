"""Waking those who wait on a run, at the cost of one watcher however many they are.

PostgreSQL sends word of each event. SQLite cannot, so one cheap query looks at all the watched runs.
"""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import cast

from rondel_core.errors import RondelError
from rondel_store.db.store import Store
from rondel_store.runs import events

_FOLLOWING_SECONDS, _WAITING_SECONDS = 0.025, 0.1
_RECONNECT_SECONDS = 0.5
_ROUTINE = frozenset(
    {
        "text",
        "turn_started",
        "turn_ended",
        "step_started",
        "step_ended",
        "iteration_started",
        "iteration_ended",
    }
)


class Subscription:
    def __init__(self, every_event: bool) -> None:
        self.every_event = every_event
        self._notified = asyncio.Event()

    def notify(self, event_type: str | None = None) -> None:
        if self.every_event or event_type not in _ROUTINE:
            self._notified.set()

    async def wait(self, seconds: float) -> None:
        """Wait for a notification, or return at once if one has come since the last wait.

        A notification can be lost, so the wait also ends after `seconds`.
        """
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._notified.wait()
        self._notified.clear()


class Watcher:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._subscriptions: dict[str, set[Subscription]] = {}
        self._watching: asyncio.Task[None] | None = None

    @contextmanager
    def subscribe(self, run_id: str, *, every_event: bool) -> Iterator[Subscription]:
        """Subscribe to a run's events for the length of a `with` block.

        Without `every_event`, streamed text and the starts and ends of turns, steps and iterations do not
        wake the subscriber.
        """
        if not self._subscriptions:
            self._watching = asyncio.create_task(self._look() if self._store.driver.local else self._listen())
        self._subscriptions.setdefault(run_id, set()).add(subscription := Subscription(every_event))
        try:
            yield subscription
        finally:
            self._subscriptions[run_id].discard(subscription)
            if not self._subscriptions[run_id]:
                del self._subscriptions[run_id]
            if not self._subscriptions and self._watching:
                self._watching.cancel()

    def __len__(self) -> int:
        return len(self._subscriptions)

    def notify(self, run_id: str, event_type: str | None = None) -> None:
        for subscription in self._subscriptions.get(run_id, ()):
            subscription.notify(event_type)

    def notify_all(self) -> None:
        for run_id in self._subscriptions:
            self.notify(run_id)

    async def _look(self) -> None:
        seen: dict[str, tuple[int, str]] = {}
        while True:
            followed = any(
                subscription.every_event
                for subscriptions in self._subscriptions.values()
                for subscription in subscriptions
            )
            await asyncio.sleep(
                (_FOLLOWING_SECONDS if followed else _WAITING_SECONDS) + len(self._subscriptions) / 500
            )
            # An error of the store is ignored here, since subscribers meet it in their own reads.
            with suppress(RondelError), self._store.read() as tx:
                before, seen = seen, events.latest_of(tx, self._subscriptions)
                for run_id, latest in seen.items() - before.items():
                    self.notify(run_id, latest[1])

    async def _listen(self) -> None:
        from psycopg import AsyncConnection

        from rondel_store.db.postgresql import CHANNEL, PostgreSQL

        driver = cast(PostgreSQL, self._store.driver)
        while True:
            with suppress(*driver.errors):
                async with await AsyncConnection.connect(**driver.options, autocommit=True) as connection:
                    await connection.execute(f"LISTEN {CHANNEL}")
                    self.notify_all()  # Events may have been missed while no connection was listening.
                    async for notice in connection.notifies():
                        event_type, _, run_id = notice.payload.partition(" ")
                        self.notify(run_id, event_type)
            await asyncio.sleep(_RECONNECT_SECONDS)
