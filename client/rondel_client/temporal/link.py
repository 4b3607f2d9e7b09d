"""The service's way to Temporal. Nothing is imported, started or connected until it is needed."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from rondel_core.config.settings import Settings
from rondel_core.errors import UnavailableError
from rondel_store import Store

if TYPE_CHECKING:
    from temporalio.client import Client

    from rondel_client.temporal.connection import Connection
    from rondel_client.temporal.executions import Executions


class TemporalLink:
    def __init__(self, settings: Settings, store: Store, given: Client | None) -> None:
        self._settings, self._store, self._given = settings, store, given
        self._connection: Connection | None = None

    def connection(self) -> Connection:
        from rondel_client.temporal.connection import Connection

        self._connection = self._connection or Connection(self._settings, self._given)
        return self._connection

    async def executions(self) -> Executions:
        """Connect to Temporal, starting the embedded engine if need be, and return the `Executions`
        for it.
        """
        from rondel_client.temporal.executions import Executions

        per_history = self._settings.number("RONDEL_ACTIVITIES_PER_HISTORY", 0)
        client = await self.connection().client()
        return Executions(self._store, client, self.connection().seal, int(per_history))

    @property
    def is_stopped(self) -> bool:
        from rondel_client.temporal.embedded.engine import EmbeddedEngine

        return self._settings.embedded and not self._given and EmbeddedEngine(self._settings).address is None

    async def if_running(self, tell: Callable[[Executions], Awaitable[object]]) -> None:
        """Call `tell`, unless the embedded engine is stopped. An outage of Temporal is ignored.

        This is for news that the store already has, which is worth neither starting the engine nor an error.
        """
        with suppress(UnavailableError):
            if not self.is_stopped:
                await tell(await self.executions())

    async def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            await connection.close()
