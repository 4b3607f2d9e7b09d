"""`Agent`: a model with instructions and tools. It is a step of a flow, or runs by itself, alone or in a loop."""

from __future__ import annotations

from collections.abc import Callable, Coroutine, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self, TypedDict, Unpack, overload

from rondel._python import agent_runs
from rondel._python.adapters import Tool, identifier, listed
from rondel._python.agent_compiler import compile_agent
from rondel._python.agent_settings import AgentSettings, AnyTool
from rondel._python.foreign import check_unsupported
from rondel._python.loops import AgentLoopMiddleware, LoopEvaluator
from rondel._python.responses import AgentResponse, ApprovalResponse, Message
from rondel._python.runtime import runtime
from rondel._python.sessions import AgentSession
from rondel._python.streams import ResponseStream
from rondel_client.submit import user_code
from rondel_client.submit.user_code import CompiledFlow
from rondel_core.errors import InputError

_Part = str | Message | Mapping[str, Any] | ApprovalResponse
AgentInput = _Part | Sequence[_Part | Path]
"""What an agent takes. A mapping is a `{role, content}` message. A `Path` attaches an image or a PDF."""


class ForOneRun(TypedDict, total=False):
    """Settings for a single run, which are added to the agent's own settings."""

    options: Mapping[str, Any]
    tools: AnyTool | Sequence[AnyTool]
    middleware: Sequence[AgentLoopMiddleware]


class Agent(AgentSettings):
    @overload
    def run(
        self,
        messages: AgentInput,
        *,
        session: AgentSession | None = None,
        run_id: str | None = None,
        tags: Mapping[str, str] | None = None,
        stream: Literal[False] = False,
        **more: Unpack[ForOneRun],
    ) -> Coroutine[Any, Any, AgentResponse]: ...
    @overload
    def run(
        self,
        messages: AgentInput,
        *,
        session: AgentSession | None = None,
        run_id: str | None = None,
        tags: Mapping[str, str] | None = None,
        stream: Literal[True, "tokens"],
        **more: Unpack[ForOneRun],
    ) -> ResponseStream: ...
    def run(
        self,
        messages: AgentInput,
        *,
        session: AgentSession | None = None,
        run_id: str | None = None,
        tags: Mapping[str, str] | None = None,
        stream: bool | Literal["tokens"] = False,
        **more: Unpack[ForOneRun],
    ) -> Any:
        """Run the agent on `messages`, through all iterations of its loop if it has one.

        Passing the `run_id` of an existing run continues that run. The call returns early if a tool needs
        approval. A failed run raises `RunFailedError`.
        """
        begin = partial(
            agent_runs.agent_run_for, self._for_one_run(dict(more)), listed(messages), session, run_id, tags
        )
        if isinstance(stream, str) and stream != "tokens":
            raise InputError(
                f'`stream` is True for whole messages, or "tokens" for pieces of text, not {stream!r}.'
            )
        if stream:
            return ResponseStream(begin, by_token=stream == "tokens")
        return agent_runs.respond(begin)

    def start(
        self,
        messages: AgentInput,
        *,
        session: AgentSession | None = None,
        run_id: str | None = None,
        tags: Mapping[str, str] | None = None,
        **more: Unpack[ForOneRun],
    ) -> AgentResponse:
        """The blocking form of `run`, for code that does not use `await`."""
        agent = self._for_one_run(dict(more))
        return agent_runs.respond_blocking(
            partial(agent_runs.agent_run_for, agent, listed(messages), session, run_id, tags)
        )

    def chat(self, prompt: str, *, run_id: str | None = None) -> str:
        """Send `prompt` and return the reply's text. The agent remembers earlier chats, as in PraisonAI."""
        session: AgentSession = vars(self).setdefault("_chat_session", AgentSession())
        return self.start(prompt, session=session, run_id=run_id).text

    def as_tool(self, *, name: str | None = None, description: str | None = None) -> Callable[[str], str]:
        """Wrap this agent as a tool for another agent.

        Each call of the tool is a run of its own, which counts towards the calling run's bill and budget.
        """

        def ask(task: str) -> str:
            return self.start(task).text

        return Tool(
            ask, name or identifier(self.name, "agent"), description or self.description or self.instructions
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        """Do nothing, since an agent has no resources to close."""

    def _for_one_run(self, more: dict[str, Any]) -> Self:
        adjusted = self._adjusted(
            more.pop("options", None) or {}, more.pop("tools", None), more.pop("middleware", None)
        )
        check_unsupported("run()", more)
        return adjusted

    def create_session(self, session_id: str | None = None) -> AgentSession:
        """Create a session, or return the existing session if `session_id` is already in use."""
        session = AgentSession(runtime().service.sessions, session_id)
        session._put("created", "", {"agent": self.name})
        return session

    def get_session(self, session_id: str) -> AgentSession:
        (sessions := runtime().service.sessions).require(session_id)
        return AgentSession(sessions, session_id)

    def _compile(self) -> CompiledFlow:
        return compile_agent(self)


class LoopAgent(Agent):
    """An agent that runs again for as long as an evaluator asks for more.

    The evaluators run in order, and the first that asks for another iteration gives the feedback.
    """

    def __init__(
        self,
        agent: Agent,
        evaluator: LoopEvaluator | Sequence[LoopEvaluator],
        max_iterations: int | None = 10,
        *,
        fresh_context_per_iteration: bool = False,
        non_streaming_returns_last_response_only: bool = False,
    ) -> None:
        if not listed(evaluator):
            raise InputError("LoopAgent needs at least one evaluator.")
        vars(self).update(vars(agent), _module=user_code.enclosing_module())
        loop = AgentLoopMiddleware(
            listed(evaluator),
            max_iterations,
            fresh_context=fresh_context_per_iteration,
            return_final_only=non_streaming_returns_last_response_only,
            _logs_feedback=True,
        )
        self.middleware = [loop, *agent.middleware]
