"""What an agent is made of. The compilers read this, and `Agent` adds the ways to run it."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from rondel._python.adapters import FunctionCall, listed
from rondel._python.chat_client import ChatClient, as_client
from rondel._python.context_providers import ContextProvider
from rondel._python.foreign import check_unsupported
from rondel._python.loops import AgentLoopMiddleware
from rondel._python.mcp import MCP
from rondel._python.options import output_type_of, with_options
from rondel_client.submit import user_code
from rondel_core.errors import InputError

AnyTool = Callable[..., Any] | MCP | str
"""A tool for an agent. A string names an MCP server in config.toml, as `mcp:NAME` or `mcp:NAME/TOOL`."""

_USUAL_TOOL_ROUNDS = 40
_ONLY_LOOPS = (
    "`middleware` takes only AgentLoopMiddleware. To end a loop, return False from its `should_continue`. "
    "To act before or after a run, put that code around `agent.run`."
)
_ONLY_OUR_PROVIDERS = (
    "`context_providers` takes only TodoProvider and AgentModeProvider. A session keeps the conversation by itself. "
    "For other context, use `instructions` or a tool."
)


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
        llm: str | Mapping[str, Any] | None = None,
        model: str | None = None,
        tools: AnyTool | Sequence[AnyTool] | None = None,
        approve_tools: Sequence[str] = (),
        max_tool_rounds: int | None = None,
        output_type: Any = None,
        budget: Mapping[str, Any] | None = None,
        max_wait: str | float | None = None,
        window: int | None = None,
        compact: bool | Mapping[str, Any] = False,
        middleware: Sequence[AgentLoopMiddleware] | None = None,
        default_options: Mapping[str, Any] | None = None,
        context_providers: Sequence[ContextProvider] | None = None,
        **foreign: Any,
    ) -> None:
        """`client`, `llm` and `model` are three ways to name the model. `output_type` is a pydantic model."""
        self.id = foreign.pop("id", name)
        options = {"reasoning_effort": foreign.pop("reasoning_effort", None), **(default_options or {})}
        check_unsupported("Agent", foreign)
        if isinstance(llm, Mapping):
            options, llm = {**llm, **options}, None
        self.client = as_client(client or llm or model)
        self.instructions = instructions
        self.name = name or role or "agent"
        self.role, self.goal, self.backstory, self.description = role, goal, backstory, description
        self.tools = list(listed(tools))
        self.max_tool_rounds = _USUAL_TOOL_ROUNDS if max_tool_rounds is None else max_tool_rounds
        self.output_type = output_type
        self.budget = dict(budget) if budget else None
        self.max_wait = max_wait
        self.window = window
        self.compact = (dict(compact) or True) if isinstance(compact, Mapping) else compact
        self.approve_tools = list(listed(approve_tools))
        self._module = user_code.enclosing_module()
        self.auto_approval_rules: Sequence[Callable[[FunctionCall], Any]] = ()
        self.background_agents: Sequence[AgentSettings] = ()
        self.has_harness = False
        self._window_tokens: int | None = None
        self.middleware: list[AgentLoopMiddleware] = []
        """The agent's loops, outermost first."""
        self.context_providers = list(listed(context_providers))
        for provider in self.context_providers:
            if not isinstance(provider, ContextProvider):
                raise InputError(_ONLY_OUR_PROVIDERS, code="NOT_SUPPORTED")
            self._take({"instructions": provider.instructions, "tools": provider.tools}, None)
        self._take(options, middleware)

    def _adjusted(
        self,
        options: Mapping[str, Any],
        tools: Any = None,
        middleware: Sequence[AgentLoopMiddleware] | None = None,
    ) -> Self:
        """Return a copy of the agent with more options, tools or loops, for one run or one task.

        With nothing to add, the agent itself is returned.
        """
        if not (options or tools or middleware):
            return self
        adjusted = copy.copy(self)
        adjusted._take({**options, "tools": [*listed(options.get("tools")), *listed(tools)]}, middleware)
        return adjusted

    def _take(self, options: Mapping[str, Any], middleware: Sequence[AgentLoopMiddleware] | None) -> None:
        self.client = with_options(self.client, options)
        self.tools = [*self.tools, *(each for each in listed(options.get("tools")) if each not in self.tools)]
        self.output_type = output_type_of(options.get("response_format")) or self.output_type
        if more := options.get("instructions"):
            self.instructions = "\n\n".join(filter(None, (self.instructions, more)))
        if not all(isinstance(each, AgentLoopMiddleware) for each in listed(middleware)):
            raise InputError(_ONLY_LOOPS, code="NOT_SUPPORTED")
        self.middleware = [*self.middleware, *listed(middleware)]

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
