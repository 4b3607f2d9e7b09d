"""`Agent`: a model with instructions and tools. It is a step of a flow, or runs by itself, alone or in a loop."""

from __future__ import annotations

import secrets
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, Literal, overload

from rondel._python import agent_runs
from rondel._python.adapters import FunctionCall
from rondel._python.agent_compiler import compile_agent
from rondel._python.compiled import Compiled, listed
from rondel._python.loops import AgentLoopMiddleware, LoopEvaluator
from rondel._python.responses import AgentResponse, AgentResponseUpdate, ApprovalResponse, Message
from rondel._python.runtime import runtime
from rondel._python.sessions import AgentSession
from rondel_client.submit import user_code
from rondel_core.errors import InputError
from rondel_core.languages.templates import literal
from rondel_store.runs import sessions

AgentInput = str | Message | ApprovalResponse | Sequence[str | Message | ApprovalResponse]


@dataclass(frozen=True)
class ChatClient:
    """A model and its settings. The endpoint and the key come from Rondel's own settings."""

    model: str | None = None
    _: KW_ONLY
    temperature: float | None = None
    max_tokens: int | None = None
    params: Mapping[str, Any] = field(default_factory=dict)
    fallback: Sequence[str] | None = None

    def _settings(self) -> dict[str, Any]:
        given = vars(self) | {
            "model": self.model and literal(self.model),
            "params": dict(self.params) or None,
        }
        return {name: value for name, value in given.items() if value is not None}


def as_client(given: ChatClient | str | None) -> ChatClient:
    if not isinstance(given, ChatClient | str | None):
        raise InputError(f"A client is `ChatClient(model)` or a model's name, not a {type(given).__name__}.")
    return given if isinstance(given, ChatClient) else ChatClient(given)


class Agent:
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
        self.background_agents: Sequence[Agent] = ()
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

    @overload
    def run(
        self,
        messages: AgentInput,
        *,
        session: AgentSession | None = None,
        run_id: str | None = None,
        stream: Literal[False] = False,
    ) -> Coroutine[Any, Any, AgentResponse]: ...
    @overload
    def run(
        self,
        messages: AgentInput,
        *,
        session: AgentSession | None = None,
        run_id: str | None = None,
        stream: Literal[True],
    ) -> AsyncIterator[AgentResponseUpdate]: ...
    def run(
        self,
        messages: AgentInput,
        *,
        session: AgentSession | None = None,
        run_id: str | None = None,
        stream: bool = False,
    ) -> Any:
        """Answer, going round the loop if there is one. The same `run_id` goes on with that run.

        It returns early if a tool needs approval. A failed run raises `RunFailedError`.
        """
        return (agent_runs.stream if stream else agent_runs.respond)(self, listed(messages), session, run_id)

    def start(
        self, messages: AgentInput, *, session: AgentSession | None = None, run_id: str | None = None
    ) -> AgentResponse:
        """`run`, for code that does not await."""
        return agent_runs.respond_blocking(self, listed(messages), session, run_id)

    def create_session(self, session_id: str | None = None) -> AgentSession:
        """With an id that exists, this is that session."""
        session = AgentSession(runtime().session.store, session_id or secrets.token_hex(6))
        session._is_fresh = session_id is None
        session._put("created", "", {"agent": self.name})
        return session

    def get_session(self, session_id: str) -> AgentSession:
        store = runtime().session.store
        with store.read() as tx:
            if not sessions.exists(tx, session_id):
                raise InputError(
                    f"There is no session `{session_id}` in {store.driver.place}.", code="SESSION_NOT_FOUND"
                )
        return AgentSession(store, session_id)

    def _compile(self) -> Compiled:
        return replace(compile_agent(self), flow_name=user_code.name_in_module(self, self._module))


class LoopAgent(Agent):
    """An agent in a loop. Evaluators run in order, and the first that wants more gives the feedback."""

    def __init__(
        self,
        agent: Agent,
        evaluator: LoopEvaluator | Sequence[LoopEvaluator],
        max_iterations: int | None = 10,
        *,
        fresh_context_per_iteration: bool = False,
        non_streaming_returns_last_response_only: bool = False,
    ) -> None:
        if agent.loop is not None or not listed(evaluator):
            raise InputError("LoopAgent takes an agent that has no loop yet, and at least one evaluator.")
        vars(self).update(vars(agent), _module=user_code.enclosing_module())
        self.loop = AgentLoopMiddleware(
            listed(evaluator),
            max_iterations,
            fresh_context=fresh_context_per_iteration,
            return_final_only=non_streaming_returns_last_response_only,
            _logs_feedback=True,
        )
