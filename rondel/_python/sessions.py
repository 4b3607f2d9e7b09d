"""An agent's session. It lives in the store, so any process can pick it up by its id."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from rondel._python.responses import ApprovalRequest, Message, messages_of, requests_of
from rondel_client.sessions import Sessions
from rondel_core.errors import InputError
from rondel_core.messages.conversation import Entry


class AgentSession:
    def __init__(self, store: Sessions, session_id: str) -> None:
        self._sessions = store
        self.session_id = self.id = session_id
        self._is_fresh = False
        """Its id was made up, and no run has used it yet."""

    def __repr__(self) -> str:
        return f"AgentSession({self.id!r})"

    @property
    def messages(self) -> list[Message]:
        """Those of its finished runs."""
        return messages_of(self._entries())

    @property
    def user_input_requests(self) -> list[ApprovalRequest]:
        """The approvals that its runs are waiting for."""
        waiting = self._sessions.waiting_runs(self.id)
        return [request for run in waiting for request in requests_of(run.id, run.approvals)]

    @property
    def todos(self) -> list[dict[str, Any]]:
        """Each has `id`, `title` and `done`."""
        return [todo for todo in self._items("todo").values() if not todo.get("removed")]

    def _join(self, run_id: str) -> None:
        """A script that is run again makes a fresh session. Given a run that exists, that becomes the run's own."""
        theirs = self._sessions.of_run(run_id, if_new=self.id)
        if theirs and self._is_fresh:
            self.session_id = self.id = theirs
        self._is_fresh = False
        if theirs != self.id:
            had, fix = (
                (f"the session `{theirs}`", f'Use agent.get_session("{theirs}")')
                if theirs
                else ("no session", "Leave it out")
            )
            raise InputError(
                f"The run `{run_id}` already exists with {had}, not `{self.id}`. {fix}, or pick another run_id.",
                code="RUN_ID_TAKEN",
            )

    def _entries(self) -> list[Entry]:
        """A file's bytes stay with the run that it was given to."""
        return [
            Entry(
                **entry | {"attachments": [file | {"run": run_id} for file in entry.get("attachments", ())]}
            )
            for run_id, entries in self._items("messages").items()
            for entry in entries
        ]

    def _add_entries(self, run_id: str, entries: list[Entry]) -> None:
        self._put("messages", run_id, [asdict(entry) for entry in entries], run_id)

    def _items(self, kind: str) -> dict[str, Any]:
        return self._sessions.items(self.id, kind)

    def _put(self, kind: str, key: str, data: Any, run_id: str | None = None) -> None:
        self._sessions.put(self.id, kind, key, data, run_id)
