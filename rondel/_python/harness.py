"""`create_harness_agent`: an agent with a todo list, background tasks, approval rules and a loop."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rondel._python.adapters import FunctionCall, Tool, listed
from rondel._python.agent_runs import agent_run_for
from rondel._python.agent_settings import AgentSettings
from rondel._python.agents import Agent, LoopAgent
from rondel._python.chat_client import ChatClient
from rondel._python.context_providers import (
    AgentModeProvider,
    ContextProvider,
    TodoProvider,
    get_agent_mode,
    open_todos,
)
from rondel._python.foreign import WrongValueError
from rondel._python.loops import AgentLoopMiddleware, Callback, LoopEvaluator
from rondel._python.runtime import runtime
from rondel._python.sessions import AgentSession, session_of
from rondel_core.errors import InputError
from rondel_core.functions import running_call
from rondel_core.text import as_text

_LONGEST_WAIT = 300
_FULL_ENOUGH = 0.8
_NEVER_THERE = ("disable_web_search", "disable_file_memory", "disable_tool_auto_approval")


def create_harness_agent(
    client: ChatClient | str | None = None,
    *,
    name: str | None = None,
    instructions: str | None = None,
    agent_instructions: str | None = None,
    tools: Sequence[Callable[..., Any]] | None = None,
    background_agents: Sequence[Agent] = (),
    auto_approval_rules: Sequence[Callable[[FunctionCall], Any]] = (),
    loop_should_continue: Callback | None = None,
    loop_next_message: Callback | None = None,
    loop_evaluators: Sequence[LoopEvaluator] | None = None,
    loop_max_iterations: int | None = 10,
    budget: Mapping[str, Any] | None = None,
    max_wait: str | float | None = None,
    loop_return_final_only: bool = False,
    max_context_window_tokens: int | None = None,
    max_output_tokens: int | None = None,
    **more: Any,
) -> Agent:
    """Create an agent with a todo list and, optionally, background agents and a loop.

    With neither `loop_should_continue` nor `loop_evaluators`, the agent answers once. A tool that needs
    approval runs without asking if any of `auto_approval_rules` returns True for the call. As a conversation
    nears `max_context_window_tokens`, its oldest messages are left out. Other keywords are passed to `Agent`.
    """
    if loop_should_continue and loop_evaluators:
        raise InputError("Give `loop_should_continue` or `loop_evaluators`, not both.")
    todos, modes = more.pop("todo_provider", None), more.pop("mode_provider", None)
    providers: list[ContextProvider] = [] if more.pop("disable_todo", False) else [todos or TodoProvider()]
    if not more.pop("disable_mode", False) and (
        modes or getattr(loop_should_continue, "looping_modes", None)
    ):
        providers.append(modes or AgentModeProvider())
    keeps_all = more.pop("disable_compaction", False)
    for switch in _NEVER_THERE:
        more.pop(switch, None)
    told = (more.pop("harness_instructions", None), instructions, agent_instructions)
    agent = Agent(
        client,
        "\n\n".join(filter(None, told)),
        name=name,
        tools=tools,
        max_tool_rounds=40,
        budget=budget,
        max_wait=max_wait,
        context_providers=[*providers, *listed(more.pop("context_providers", None))],
        **more,
    )
    agent._take({"tools": _background_tools(background_agents or ()), "max_tokens": max_output_tokens}, None)
    agent.auto_approval_rules, agent.background_agents = auto_approval_rules or (), background_agents or ()
    agent.has_harness = True
    if max_context_window_tokens and not keeps_all:
        agent._window_tokens = int(_FULL_ENOUGH * (max_context_window_tokens - (max_output_tokens or 0)))
    if loop_evaluators:
        return LoopAgent(
            agent,
            loop_evaluators,
            loop_max_iterations,
            non_streaming_returns_last_response_only=loop_return_final_only,
        )
    if loop_should_continue:
        loop = AgentLoopMiddleware(
            loop_should_continue,
            loop_max_iterations,
            next_message=loop_next_message,
            return_final_only=loop_return_final_only,
        )
        agent.middleware = [loop, *agent.middleware]
    return agent


@dataclass(frozen=True)
class _TodosRemaining:
    looping_modes: frozenset[str] | None

    def __call__(self, *, session: AgentSession | None, agent: Agent, **_: Any) -> bool:
        if session and self.looping_modes:
            providers = (each for each in agent.context_providers if isinstance(each, AgentModeProvider))
            default = next(providers, AgentModeProvider()).default_mode
            if get_agent_mode(session, default_mode=default) not in self.looping_modes:
                return False
        return bool(open_todos(session))


def todos_remaining(*, looping_modes: Sequence[str] | None = None) -> Callback:
    """Return a `should_continue` callback that is true while the session has open todos.

    If `looping_modes` is given, the session must also be in one of those modes.
    """
    if looping_modes is not None and not looping_modes:
        raise WrongValueError("`looping_modes` needs at least one mode. For every mode, leave it out.")
    return _TodosRemaining(frozenset(mode.strip().lower() for mode in listed(looping_modes)) or None)


def todos_remaining_message(*, session: AgentSession | None, **_: Any) -> str | None:
    """A `next_message` that lists the open todos."""
    lines = [f"- {todo['id']}: {todo['title']}" for todo in open_todos(session)]
    return _listing("These todos are still open. Finish them, and mark each complete:", lines)


def background_tasks_running() -> Callback:
    """A `should_continue` that holds while the session has background tasks that have not ended."""
    return lambda *, session, agent, **_: bool(_running_tasks(session, agent))


def background_tasks_running_message(*, session: AgentSession | None, agent: Agent, **_: Any) -> str | None:
    """A `next_message` that lists the running background tasks."""
    lines = [f"- {task['id']} ({task['agent']}): {task['input']}" for task in _running_tasks(session, agent)]
    return _listing("These background tasks are still running. Wait for them and use their results:", lines)


def _listing(heading: str, lines: list[str]) -> str | None:
    return "\n".join([heading, *lines]) if lines else None


def _running_tasks(session: AgentSession | None, agent: Agent) -> list[dict[str, Any]]:
    tasks = _tasks(session, agent.background_agents) if session else []
    return [task for task in tasks if task["status"] == "running"]


def _tasks(session: AgentSession, agents: Sequence[AgentSettings]) -> list[dict[str, Any]]:
    """Return the session's background tasks, each with its status and result.

    Each task is a run of its own. This function also starts or continues every unfinished task, which is how
    the tasks go on after a crash.
    """
    engine, found = runtime(), []
    for run_id, task in session._items("task").items():
        helper = next(agent for agent in agents if agent.name == task["agent"])
        agent_run = agent_run_for(helper, [task["input"]], None, run_id, {"parent": task["parent"]})
        assert agent_run.new is not None
        engine.portal.call(engine.runner.start(agent_run.new))
        if not engine.service.queries.has_ended(run_id):
            engine.portal.call(engine.work_in_background(agent_run.compiled, run_id))
        run = engine.service.queries.status(run_id)
        result = run.error.message if run.error else as_text(run.output) if run.ended_at else None
        found.append(task | {"status": run.status if run.ended_at else "running", "result": result})
    return found


def _background_tools(agents: Sequence[Agent]) -> list[Tool[..., Any]]:
    def start_task(agent_name: str, input: str) -> dict[str, Any]:
        invocation = running_call()
        session, run_id = session_of(invocation), f"task-{invocation.key[:12]}"
        if agent_name not in names:
            raise ValueError(f"there is no background agent `{agent_name}`; there are: {', '.join(names)}")
        task = {"agent": agent_name, "input": input, "parent": invocation.run_id}
        session._add_numbered("task", run_id, task, invocation.run_id)
        return _tasks(session, agents)[list(session._items("task")).index(run_id)]

    def get_tasks() -> list[dict[str, Any]]:
        """List your background tasks, with the results of those that have ended."""
        return _tasks(session_of(running_call()), agents)

    def wait() -> list[dict[str, Any]]:
        """Wait until one more of your background tasks ends, then list them all with their results."""

        def running(tasks: list[dict[str, Any]]) -> int:
            return sum(task["status"] == "running" for task in tasks)

        tasks, give_up = get_tasks(), time.monotonic() + _LONGEST_WAIT
        at_first = running(tasks)
        while at_first and running(tasks) == at_first and time.monotonic() < give_up:
            time.sleep(0.25)
            tasks = get_tasks()
        return tasks

    names = [agent.name for agent in agents]
    roster = "; ".join(f"{agent.name}: {agent.description or agent.instructions or ''}" for agent in agents)
    start = Tool(
        start_task,
        "background_start_task",
        f"Give a task to another agent, and go on without waiting. The agents are {roster}",
    )
    return [start, Tool(get_tasks, "background_get_tasks"), Tool(wait, "background_wait")] if agents else []
