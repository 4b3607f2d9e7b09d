"""The one way in to runs."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING

from rondel_client.queries.operations import Queries
from rondel_client.sessions import Sessions
from rondel_core.config.settings import Settings
from rondel_core.private_files import make_private
from rondel_store import Store

if TYPE_CHECKING:
    from temporalio.client import Client

    from rondel_client.control.operations import Control
    from rondel_client.diagnosis import Diagnosis
    from rondel_client.following import Following
    from rondel_client.submit.operations import Submit
    from rondel_client.submit.readiness import RemoteCallers
    from rondel_client.temporal.link import TemporalLink


class Service:
    """Every operation, in groups. What needs only the store is a plain call, and the rest are coroutines.

    A group is imported on first use, so that `rondel status` does not wait for what only `rondel run` needs.
    """

    def __init__(
        self,
        settings: Settings,
        store: Store | None = None,
        temporal: Client | None = None,
        remote: RemoteCallers | None = None,
    ) -> None:
        """`temporal` is a Temporal client to use in place of a new connection.

        With `remote`, every caller is treated as one who came over HTTP or MCP, and is restricted as it says.
        """
        self.settings = settings
        # This folder may hold old clones of users' repositories, which other users must not read.
        make_private(settings.home / "repositories")
        self._store, self._given_client, self._remote = (
            store or Store(settings.database_url),
            temporal,
            remote,
        )
        self.queries = Queries(self._store)
        self.sessions = Sessions(self._store)

    @cached_property
    def submit(self) -> Submit:
        from rondel_client.submit.operations import Submit

        return Submit(self.settings, self._store, self.temporal, self._remote)

    @cached_property
    def control(self) -> Control:
        from rondel_client.control.operations import Control

        return Control(self.settings, self._store, self.temporal, self._remote)

    @cached_property
    def following(self) -> Following:
        from rondel_client.following import Following

        return Following(self._store, self.temporal)

    @cached_property
    def diagnosis(self) -> Diagnosis:
        from rondel_client.diagnosis import Diagnosis

        return Diagnosis(self.settings, self._store, self.temporal)

    @cached_property
    def temporal(self) -> TemporalLink:
        from rondel_client.temporal.link import TemporalLink

        return TemporalLink(self.settings, self._store, self._given_client)

    async def close(self) -> None:
        await self.temporal.close()
        self._store.close()
