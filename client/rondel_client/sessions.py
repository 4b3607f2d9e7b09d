"""The operations on agents' sessions."""

from __future__ import annotations

from typing import Any

from rondel_client.models import RunSummary
from rondel_client.queries.operations import Queries
from rondel_core.errors import InputError
from rondel_store import Store
from rondel_store.runs import runs, sessions

SESSION_TAG = "session"


class Sessions:
    def __init__(self, store: Store) -> None:
        self._store = store

    def require(self, session_id: str) -> None:
        with self._store.read() as tx:
            if not sessions.exists(tx, session_id):
                raise InputError(
                    f"There is no session `{session_id}` in {tx.driver.place}.", code="SESSION_NOT_FOUND"
                )

    def items(self, session_id: str, kind: str) -> dict[str, Any]:
        with self._store.read() as tx:
            return sessions.items(tx, session_id, kind)

    def put(self, session_id: str, kind: str, key: str, data: Any, run_id: str | None) -> None:
        with self._store.write() as tx:
            sessions.put(tx, session_id, kind, key, data, run_id)

    def of_run(self, run_id: str, if_new: str) -> str | None:
        with self._store.read() as tx:
            return runs.tags_of(tx, run_id).get(SESSION_TAG) if runs.get(tx, run_id) else if_new

    def waiting_runs(self, session_id: str) -> list[RunSummary]:
        return Queries(self._store).runs(status="waiting", tags={SESSION_TAG: session_id})
