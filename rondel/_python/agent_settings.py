"""What an agent is made of. The compilers read this, and `Agent` adds the ways to run it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rondel._python.adapters import FunctionCall, listed
from rondel._python.chat_client import ChatClient, as_client
from rondel._python.loops import AgentLoopMiddleware
from rondel_client.submit import user_code
from rondel_core.errors import InputError


class AgentSettings:
    def __init__(
        self,
        client: ChatClient | str | None = None,
        instructions: str | None = None,
        *,
        name: str | None = None,
        role: str | None = None,
        goal: str | None = None,
        backstory: str | None = None,
        description: str | None = None,
        llm: str | None = None,
        model: str | None = None,
        tools: Callable[..., Any] | Sequence[Callable[..., Any]] | None = None,
        max_tool_rounds: int = 10,
        output_type: Any = None,
        budget: Mapping[str, Any] | None = None,
        max_wait: str | float | None = None,
        window: int | None = None,
        middleware: Sequence[AgentLoopMiddleware] | None = None,
    ) -> None:
        """`client`, `llm` and `model` are three spellings of one thing. `output_type` is a pydantic model."""
        self.client = as_client(client or llm or model)
        self.instructions = instructions
        self.name = name or role or "agent"
        self.role, self.goal, self.backstory, self.description = role, goal, backstory, description
        self.tools = list(listed(tools))
        self.max_tool_rounds = max_tool_rounds
        self.output_type = output_type
        self.budget = dict(budget) if budget else None
        self.max_wait = max_wait
        self.window = window
        self._module = user_code.enclosing_module()
        self.auto_approval_rules: Sequence[Callable[[FunctionCall], Any]] = ()
        self.background_agents: Sequence[AgentSettings] = ()
        self.has_harness = False
        loops = listed(middleware)
        if len(loops) > 1 or not all(isinstance(each, AgentLoopMiddleware) for each in loops):
            raise InputError(
                "`middleware` takes one AgentLoopMiddleware. For several conditions, use LoopAgent."
            )
        self.loop: AgentLoopMiddleware | None = loops[0] if loops else None

    def __repr__(self) -> str:
        return f"Agent(name={self.name!r})"

    @property
    def _system_prompt(self) -> str:
        parts = (
            self.backstory,
            self.role and f"Your role: {self.role}",
            self.goal and f"Your goal: {self.goal}",
            self.instructions,
        )
        return "\n\n".join(part for part in parts if part)
