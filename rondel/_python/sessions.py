"""An agent's session. It lives in the store, so any process can pick it up by its id."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from rondel._python.responses import ApprovalRequest, Message, messages_of, requests_of
from rondel_client.reader import Reader
from rondel_core.conversation import Entry
from rondel_store import Store, sessions

SESSION_TAG = "session"


class AgentSession:
    def __init__(self, store: Store, session_id: str) -> None:
        self._store = store
        self.session_id = self.id = session_id

    def __repr__(self) -> str:
        return f"AgentSession({self.id!r})"

    @property
    def messages(self) -> list[Message]:
        """Those of its finished runs."""
        return messages_of(self._entries())

    @property
    def user_input_requests(self) -> list[ApprovalRequest]:
        """The approvals that its runs are waiting for."""
        waiting = Reader(self._store).runs(status="waiting", tags={SESSION_TAG: self.id})
        return [request for run in waiting for request in requests_of(run.id, run.approvals)]

    @property
    def todos(self) -> list[dict[str, Any]]:
        """Each has `id`, `title` and `done`."""
        return [todo for todo in self._items("todo").values() if not todo.get("removed")]

    def _entries(self) -> list[Entry]:
        return [Entry(**entry) for entries in self._items("messages").values() for entry in entries]

    def _add_entries(self, run_id: str, entries: list[Entry]) -> None:
        self._put("messages", run_id, [asdict(entry) for entry in entries])

    def _items(self, kind: str) -> dict[str, Any]:
        with self._store.read() as tx:
            return sessions.items(tx, self.id, kind)

    def _put(self, kind: str, key: str, data: Any) -> None:
        with self._store.write() as tx:
            sessions.put(tx, self.id, kind, key, data)
