"""`create_harness_agent`: an agent with a todo list, background tasks, and a loop outside its approvals."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rondel._python.adapters import FunctionCall, Tool, listed
from rondel._python.agent_compiler import session_of
from rondel._python.agent_runs import agent_run_for
from rondel._python.agent_settings import AgentSettings
from rondel._python.agents import Agent, LoopAgent
from rondel._python.chat_client import ChatClient
from rondel._python.loops import AgentLoopMiddleware, Callback, LoopEvaluator
from rondel._python.runtime import runtime
from rondel._python.sessions import AgentSession
from rondel_core.errors import InputError
from rondel_core.functions import CURRENT
from rondel_core.text import as_text

_LONGEST_WAIT = 300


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
) -> Agent:
    """With neither `loop_should_continue` nor `loop_evaluators`, the agent answers once.

    A tool that needs approval runs without asking if any of `auto_approval_rules` returns True for the call.
    """
    if loop_should_continue and loop_evaluators:
        raise InputError("Give `loop_should_continue` or `loop_evaluators`, not both.")
    own_tools: list[Callable[..., Any]] = [
        todos_add,
        todos_complete,
        todos_remove,
        todos_get_remaining,
        *_background_tools(background_agents),
    ]
    guidance = "For work of several steps, keep a todo list with the todo tools, and complete each item as you finish it."
    told = "\n\n".join(filter(None, (instructions, agent_instructions, guidance)))
    agent = Agent(
        client,
        told,
        name=name,
        tools=[*listed(tools), *own_tools],
        max_tool_rounds=40,
        budget=budget,
        max_wait=max_wait,
    )
    agent.auto_approval_rules, agent.has_harness, agent.background_agents = (
        auto_approval_rules,
        True,
        background_agents,
    )
    if loop_evaluators:
        return LoopAgent(agent, loop_evaluators, loop_max_iterations)
    if loop_should_continue:
        agent.loop = AgentLoopMiddleware(
            loop_should_continue, loop_max_iterations, next_message=loop_next_message
        )
    return agent


def todos_remaining() -> Callback:
    """A `should_continue` that holds while the session has open todos."""
    return lambda *, session: bool(_open_todos(session))


def todos_remaining_message(*, session: AgentSession | None, **_: Any) -> str | None:
    """A `next_message` that lists the open todos."""
    lines = [f"- {todo['id']}: {todo['title']}" for todo in _open_todos(session)]
    return (
        "\n".join(["These todos are still open. Finish them, and mark each complete:", *lines])
        if lines
        else None
    )


def background_tasks_running() -> Callback:
    """A `should_continue` that holds while the session has background tasks that have not ended."""
    return lambda *, session, agent: bool(_running_tasks(session, agent))


def background_tasks_running_message(*, session: AgentSession | None, agent: Agent, **_: Any) -> str | None:
    """A `next_message` that lists the running background tasks."""
    lines = [f"- {task['id']} ({task['agent']}): {task['input']}" for task in _running_tasks(session, agent)]
    return (
        "\n".join(["These background tasks are still running. Wait for them and use their results:", *lines])
        if lines
        else None
    )


def todos_add(titles: list[str]) -> list[dict[str, Any]]:
    """Add items to your todo list. Returns the whole list, with ids."""
    session = session_of(CURRENT.get())
    for position, title in enumerate(titles):
        _add_numbered(session, "todo", f"{CURRENT.get().key}.{position}", {"title": title, "done": False})
    return session.todos


def _add_numbered(session: AgentSession, kind: str, key: str, item: dict[str, Any]) -> None:
    if key not in (items := session._items(kind)):
        number = max((each["id"] for each in items.values()), default=0) + 1
        session._put(kind, key, {"id": number, **item}, CURRENT.get().run_id)


def todos_complete(ids: list[int]) -> list[dict[str, Any]]:
    """Mark todo items as done. Returns those still open."""
    return _change_todos(ids, "done")


def todos_remove(ids: list[int]) -> list[dict[str, Any]]:
    """Drop todo items that are no longer needed. Returns those still open."""
    return _change_todos(ids, "removed")


def todos_get_remaining() -> list[dict[str, Any]]:
    """List the todo items that are still open."""
    return _open_todos(session_of(CURRENT.get()))


def _change_todos(ids: list[int], flag: str) -> list[dict[str, Any]]:
    session = session_of(CURRENT.get())
    todos = session._items("todo")
    if unknown := set(ids) - {todo["id"] for todo in todos.values()}:
        raise ValueError(f"there is no todo with the id {min(unknown)}")
    for key, todo in todos.items():
        if todo["id"] in ids:
            session._put("todo", key, todo | {flag: True})
    return _open_todos(session)


def _open_todos(session: AgentSession | None) -> list[dict[str, Any]]:
    return [todo for todo in session.todos if not todo["done"]] if session else []


def _running_tasks(session: AgentSession | None, agent: Agent) -> list[dict[str, Any]]:
    return (
        [task for task in _tasks(session, agent.background_agents) if task["status"] == "running"]
        if session
        else []
    )


def _tasks(session: AgentSession, agents: Sequence[AgentSettings]) -> list[dict[str, Any]]:
    """Each task is a run of its own. Looking at one also sets it going, which is how it survives a crash."""
    engine, found = runtime(), []
    for run_id, task in session._items("task").items():
        helper = next(agent for agent in agents if agent.name == task["agent"])
        agent_run = agent_run_for(helper, [task["input"]], None, run_id, parent=task["parent"])
        assert agent_run.new is not None
        engine.portal.call(engine.runner.start(engine.service.submit.paid_by(agent_run.new, task["parent"])))
        if not engine.service.queries.has_ended(run_id):
            engine.portal.call(engine.work_in_background(agent_run.compiled, run_id))
        run = engine.service.queries.status(run_id)
        result = run.error.message if run.error else as_text(run.output) if run.ended_at else None
        found.append(task | {"status": run.status if run.ended_at else "running", "result": result})
    return found


def _background_tools(agents: Sequence[Agent]) -> list[Tool[..., Any]]:
    def start_task(agent_name: str, input: str) -> dict[str, Any]:
        invocation = CURRENT.get()
        session, run_id = session_of(invocation), f"task-{invocation.key[:12]}"
        if agent_name not in names:
            raise ValueError(f"there is no background agent `{agent_name}`; there are: {', '.join(names)}")
        _add_numbered(
            session, "task", run_id, {"agent": agent_name, "input": input, "parent": invocation.run_id}
        )
        return _tasks(session, agents)[list(session._items("task")).index(run_id)]

    def get_tasks() -> list[dict[str, Any]]:
        """List your background tasks, with the results of those that have ended."""
        return _tasks(session_of(CURRENT.get()), agents)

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
