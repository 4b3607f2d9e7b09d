"""Agent Framework's context providers. In Rondel each adds tools to an agent, and guidance on using them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rondel._python.adapters import Tool
from rondel._python.foreign import WrongValueError
from rondel._python.sessions import AgentSession, session_of
from rondel_core.functions import running_call

_TODO_GUIDANCE = "For work of several steps, keep a todo list with the todo tools, and complete each item as you finish it."
_MODES = {
    "plan": "Work out a plan, and agree it with the user before you act.",
    "execute": "Carry out the plan without asking.",
}


@dataclass(frozen=True)
class TodoItem:
    id: int
    title: str
    is_complete: bool
    description: str | None = None


class TodoProvider:
    """Tools for a todo list, which is kept in the session."""

    def __init__(self, source_id: str = "todo", *, instructions: str | None = None) -> None:
        self.source_id, self.instructions = source_id, instructions or _TODO_GUIDANCE
        self.tools: Sequence[Callable[..., Any]] = [
            todos_add,
            todos_complete,
            todos_remove,
            todos_get_remaining,
        ]
        self.store = self  # Agent Framework's programs call `provider.store.load_items`.

    async def load_items(self, session: AgentSession, *, source_id: str | None = None) -> list[TodoItem]:
        return [TodoItem(todo["id"], todo["title"], todo["done"]) for todo in session.todos]


def todos_add(titles: list[str]) -> list[dict[str, Any]]:
    """Add items to your todo list. Returns the whole list, with ids."""
    session = session_of(invocation := running_call())
    for position, title in enumerate(titles):
        session._add_numbered(
            "todo", f"{invocation.key}.{position}", {"title": title, "done": False}, invocation.run_id
        )
    return session.todos


def todos_complete(ids: list[int]) -> list[dict[str, Any]]:
    """Mark todo items as done. Returns those still open."""
    return _change_todos(ids, "done")


def todos_remove(ids: list[int]) -> list[dict[str, Any]]:
    """Drop todo items that are no longer needed. Returns those still open."""
    return _change_todos(ids, "removed")


def todos_get_remaining() -> list[dict[str, Any]]:
    """List the todo items that are still open."""
    return open_todos(session_of(running_call()))


def _change_todos(ids: list[int], flag: str) -> list[dict[str, Any]]:
    session = session_of(running_call())
    todos = session._items("todo")
    if unknown := set(ids) - {todo["id"] for todo in todos.values()}:
        raise ValueError(f"there is no todo with the id {min(unknown)}")
    for key, todo in todos.items():
        if todo["id"] in ids:
            session._put("todo", key, todo | {flag: True})
    return open_todos(session)


def open_todos(session: AgentSession | None) -> list[dict[str, Any]]:
    return [todo for todo in session.todos if not todo["done"]] if session else []


class AgentModeProvider:
    """Modes that the model and your program can switch between. By default they are `plan`, then `execute`."""

    def __init__(
        self, *, default_mode: str | None = None, mode_instructions: Mapping[str, str] | None = None
    ) -> None:
        modes = {mode.strip().lower(): text for mode, text in (mode_instructions or _MODES).items()}
        self.available_modes = tuple(modes)
        self.default_mode = _known_mode(default_mode or self.available_modes[0], self.available_modes)
        listing = "".join(f"\n- {mode}: {text}" for mode, text in modes.items())
        self.instructions = (
            "You work in one of these modes. Call mode_get at the start of each task to learn which, "
            f"and call mode_set only when the user allows a change.{listing}"
        )
        self.tools: Sequence[Callable[..., Any]] = [Tool(self._get, "mode_get"), Tool(self._set, "mode_set")]

    def _get(self) -> str:
        """Tells which mode you are in."""
        return get_agent_mode(session_of(running_call()), default_mode=self.default_mode)

    def _set(self, mode: str) -> str:
        """Changes your mode."""
        return set_agent_mode(session_of(running_call()), mode, available_modes=self.available_modes)


def get_agent_mode(session: AgentSession, *, default_mode: str = "plan") -> str:
    return str(session._items("mode").get("", default_mode))


def set_agent_mode(
    session: AgentSession, mode: str, *, available_modes: Sequence[str] = tuple(_MODES)
) -> str:
    session._put("mode", "", known := _known_mode(mode, available_modes))
    return known


def _known_mode(mode: str, modes: Sequence[str]) -> str:
    if (known := mode.strip().lower()) not in modes:
        raise WrongValueError(f"There is no mode `{mode}`. The modes are: {', '.join(modes)}.")
    return known


ContextProvider = TodoProvider | AgentModeProvider
