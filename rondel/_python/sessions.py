"""An agent's session. It lives in the store, so any process can pick it up by its id."""

from __future__ import annotations

import secrets
from collections.abc import Mapping
from dataclasses import asdict
from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

from rondel._python.foreign import check_unsupported
from rondel._python.responses import ApprovalRequest, Message, messages_of, requests_of
from rondel._python.runtime import runtime
from rondel_client.sessions import Sessions
from rondel_core.errors import InputError
from rondel_core.functions import Invocation
from rondel_core.messages.conversation import Entry
from rondel_core.messages.python_values import flatten, restore
from rondel_core.messages.submission import SESSION

STATE = "__state"
"""The variable that holds a session's `state` during a run, and is recorded with each callback's result."""
given_to_runs: WeakValueDictionary[str, AgentSession] = WeakValueDictionary()
"""By run id, the session object that the caller passed. In this process, callbacks get that same object."""


class AgentSession:
    def __init__(self, store: Sessions | None = None, session_id: str | None = None, **foreign: Any) -> None:
        """With no `session_id` it is a new session."""
        check_unsupported("AgentSession", foreign)
        self._given_store = store
        self.session_id = self.id = session_id or secrets.token_hex(6)
        self._is_fresh = session_id is None
        """True if the session's id was generated here, and no run has used the session yet."""

    def __repr__(self) -> str:
        return f"AgentSession({self.id!r})"

    @property
    def service_session_id(self) -> str | None:
        """Always None, as in Agent Framework when no provider holds the conversation."""
        return None

    @service_session_id.setter
    def service_session_id(self, value: str | None) -> None:
        check_unsupported("AgentSession", {"service_session_id": value})

    @cached_property
    def state(self) -> dict[str, Any]:
        """Your own values. They are stored after each of a loop's callbacks, and with the session when a run ends."""
        stored = None if self._is_fresh else self._items("state").get("")
        return restore(*stored) if stored else {}

    @property
    def messages(self) -> list[Message]:
        """The messages of the session's finished runs."""
        return messages_of(self._entries())

    @property
    def user_input_requests(self) -> list[ApprovalRequest]:
        """The approvals that the session's runs are waiting for."""
        waiting = self._sessions.waiting_runs(self.id)
        return [request for run in waiting for request in requests_of(run.id, run.approvals)]

    @property
    def todos(self) -> list[dict[str, Any]]:
        """The session's todo items, each with `id`, `title` and `done`."""
        return [todo for todo in self._items("todo").values() if not todo.get("removed")]

    def to_dict(self) -> dict[str, Any]:
        """Save `state`, and return a dict that `from_dict` accepts.

        The dict holds only the session's id, since everything else is in the store.
        """
        self._save_state()
        return {"type": "session", "session_id": self.id}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> AgentSession:
        (session := cls(session_id=data["session_id"]))._sessions.require(session.id)
        return session

    @property
    def _sessions(self) -> Sessions:
        return self._given_store or runtime().service.sessions

    def _join(self, run_id: str) -> None:
        """Check that this session can be used for the run `run_id`, and raise `InputError` if it cannot.

        A script that is run again makes a fresh session with a new id. If the run already exists, a fresh
        session therefore takes the id of the run's session.
        """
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

    def _take_state(self, state: Mapping[str, Any] | None) -> None:
        """Replace the contents of `self.state` in place, since the caller may hold that dict."""
        self.state.clear()
        self.state.update(state or {})

    def _save_state(self) -> None:
        self._put("state", "", flatten(self.state))

    def _entries(self) -> list[Entry]:
        """Return the conversation entries of the session's finished runs.

        Each attachment is marked with the id of the run that it was given to, because that run stores its
        bytes.
        """
        return [
            Entry(
                **entry | {"attachments": [file | {"run": run_id} for file in entry.get("attachments", ())]}
            )
            for run_id, entries in self._items("messages").items()
            for entry in entries
        ]

    def _add_entries(self, run_id: str, entries: list[Entry]) -> None:
        self._put("messages", run_id, [asdict(entry) for entry in entries], run_id)

    def _add_numbered(self, kind: str, key: str, item: dict[str, Any], run_id: str) -> None:
        if key not in (items := self._items(kind)):
            number = max((each["id"] for each in items.values()), default=0) + 1
            self._put(kind, key, {"id": number, **item}, run_id)

    def _items(self, kind: str) -> dict[str, Any]:
        return self._sessions.items(self.id, kind)

    def _put(self, kind: str, key: str, data: Any, run_id: str | None = None) -> None:
        self._sessions.put(self.id, kind, key, data, run_id)


def session_of(invocation: Invocation) -> AgentSession:
    """Return the session of the run that is making this call.

    A run that was given no session gets a session of its own, to hold its todos and background tasks.
    """
    if (callers := given_to_runs.get(invocation.run_id)) is not None:
        return callers
    session = AgentSession(
        Sessions(invocation.store), invocation.names.get(SESSION) or f"run-{invocation.run_id}"
    )
    session.state = invocation.variables.get(STATE, invocation.names.get(STATE) or {})
    return session
