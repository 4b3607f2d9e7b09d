"""What an agent remembers inside a flow: its own earlier exchanges, in a thread that only it reads."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from rondel._python.builder import Builder, Data
from rondel_core.functions import HIDDEN_PREFIX


@dataclass
class _Memory:
    variable: str
    users: list[Callable[[str], None]] = field(default_factory=list)
    """A callback for each step in which the agent speaks. Given the thread's variable, the step uses it."""
    is_needed: bool = False


class Memories:
    """Decides which agents of a flow need a conversation thread, and gives the thread to their steps.

    An agent that speaks only once needs no thread. That is known only when the whole flow has been compiled,
    so the steps are noted first and get their threads afterwards.
    """

    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._scopes: list[dict[int, _Memory]] = [{}]
        self._repeating = 0

    def note(self, agent: object, step_id: str, use: Callable[[str], None], *, may_repeat: bool) -> None:
        memory = self._scopes[-1].setdefault(id(agent), _Memory(f"{HIDDEN_PREFIX}{step_id}_thread"))
        memory.is_needed |= bool(memory.users) or may_repeat or self._repeating > 0
        memory.users.append(use)

    @contextmanager
    def repeating(self) -> Iterator[None]:
        self._repeating += 1
        yield
        self._repeating -= 1

    @contextmanager
    def for_each_item(self, opening: list[Data]) -> Iterator[None]:
        """Give agents separate memories for each item of the loop whose body is compiled inside this block.

        Each item starts from what the agent knew before the loop. When the block ends, the steps that set up
        those starting threads are appended to `opening`.
        """
        self._scopes.append({})
        repeating, self._repeating = self._repeating, 0
        yield
        self._repeating = repeating
        for agent, memory in self._scopes.pop().items():
            outer = next((scope[agent] for scope in reversed(self._scopes) if agent in scope), None)
            if outer:
                outer.is_needed = memory.is_needed = True
            if memory.is_needed:
                opening.append(
                    self._builder.aside_value(outer.variable if outer else "null", memory.variable)
                )
            self._hand_out(memory)

    def finish(self) -> None:
        for memory in self._scopes[0].values():
            self._hand_out(memory)

    def _hand_out(self, memory: _Memory) -> None:
        for use in memory.users if memory.is_needed else ():
            use(memory.variable)
