"""Running an agent, and reading its response back from the store."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from rondel._python.agent_compiler import REPLY, SESSION, THREAD
from rondel._python.compiled import Compiled
from rondel._python.responses import (
    AgentResponse,
    AgentResponseUpdate,
    ApprovalResponse,
    Message,
    RunFailedError,
    replies_in,
    requests_of,
    text_of,
)
from rondel._python.runtime import Runtime, runtime
from rondel._python.sessions import SESSION_TAG, AgentSession
from rondel_client.control import operations
from rondel_client.control.operations import NewRun
from rondel_core.errors import InputError
from rondel_core.flow.difference import first_difference
from rondel_core.messages import refs
from rondel_core.messages.conversation import append_entry

if TYPE_CHECKING:
    from rondel._python.agents import Agent

_POLL_SECONDS = 0.03


@dataclass
class _Job:
    agent: Agent
    engine: Runtime
    compiled: Compiled
    run_id: str
    new: NewRun | None = None
    answers: Sequence[ApprovalResponse] = ()
    after_turn: int = 0
    """The turns up to here were in an earlier response."""

    async def begin(self) -> None:
        if self.new:
            await self.engine.open(self.compiled, self.new)
        for answer in self.answers:
            asked = await self.engine.session.answer(
                self.run_id, answer.approved, answer.request.id, answer.comment
            )
            self.after_turn = max(self.after_turn, asked)

    async def work(self) -> None:
        await self.engine.work(self.compiled, self.run_id, until_asked=True)

    async def respond(self) -> AgentResponse:
        await self.begin()
        await self.work()
        return self.response()

    def messages(self, after: int) -> list[tuple[int, int | None, Message]]:
        """With their turn's number and iteration. The request itself is not part of the response."""
        exchanges = self.engine.session.reader.exchanges(self.run_id, after)
        return [
            (turn.n, turn.iteration, Message(entry.role, entry.text))
            for turn, entries in exchanges
            for entry in (entries[-1:] if turn.n == 1 else entries)
        ]

    def response(self) -> AgentResponse:
        run = self.engine.session.reader.status(self.run_id, restored=True, hidden=True)
        if run.error:
            raise RunFailedError(run)
        found = self.messages(self.after_turn)
        if found and self.agent.loop and self.agent.loop.return_final_only:
            found = [each for each in found if each[1] == found[-1][1] and each[2].role != "user"]
        messages = [message for _, _, message in found]
        value = run.variables.get(REPLY) if self.agent.output_type else None
        return AgentResponse(
            replies_in(messages),
            messages,
            value,
            requests_of(run.id, run.approvals),
            run.stop_reason,
            run.cost,
            run.id,
        )


def job_for(
    agent: Agent, given: Sequence[Any], session: AgentSession | None, run_id: str | None, **tags: str
) -> _Job:
    engine, compiled = runtime(), agent._compile()
    if answers := [each for each in given if isinstance(each, ApprovalResponse)]:
        waiting_id = answers[0].request.run_id
        if len(answers) < len(given) or any(each.request.run_id != waiting_id for each in answers):
            raise InputError(
                "Pass the approval responses of one run by themselves, and any new message afterwards."
            )
        stored = operations.submission_of(engine.session.store, engine.session.reader.row(waiting_id))
        if change := first_difference(stored.flow, compiled.loaded.flow.to_data()):
            raise InputError(
                f"This is not the agent that asked for the approval: {change}.", code="FLOW_CHANGED"
            )
        return _Job(agent, engine, compiled, waiting_id, answers=answers)
    if not (text := text_of(given)).strip():
        raise InputError("The agent was given no message.")
    if session:
        session._join(run_id or "")
    new = engine.prepare(compiled, text, run_id, tags=tags | ({SESSION_TAG: session.id} if session else {}))
    if session:
        head = None
        for entry in session._entries():
            head = append_entry(new.values, head, entry)
        carried = {SESSION: new.values.add(session.id), THREAD: head and [refs.THREAD, head]}
        new = replace(new, submission=replace(new.submission, carried=carried))
    return _Job(agent, engine, compiled, new.id, new)


async def respond(
    agent: Agent, given: Sequence[Any], session: AgentSession | None, run_id: str | None
) -> AgentResponse:
    job = job_for(agent, given, session, run_id)
    return await job.engine.await_on(job.run_id, job.respond())


def respond_blocking(
    agent: Agent, given: Sequence[Any], session: AgentSession | None, run_id: str | None
) -> AgentResponse:
    job = job_for(agent, given, session, run_id)
    return job.engine.block_on(job.run_id, job.respond())


async def stream(
    agent: Agent, given: Sequence[Any], session: AgentSession | None, run_id: str | None
) -> AsyncIterator[AgentResponseUpdate]:
    """Each message once it is recorded, so nothing that is shown is ever taken back by a retry."""
    job = job_for(agent, given, session, run_id)
    await job.engine.await_on(job.run_id, job.begin())
    working, seen = asyncio.ensure_future(job.engine.await_on(job.run_id, job.work())), job.after_turn
    try:
        while True:
            over = working.done()
            for number, iteration, message in await asyncio.to_thread(job.messages, seen):
                seen = number
                if message.text and message.role != "tool":
                    yield AgentResponseUpdate(message.text, message.role, iteration)
            if over:
                break
            await asyncio.wait([working], timeout=_POLL_SECONDS)
        working.result()
        if requests := job.response().user_input_requests:
            yield AgentResponseUpdate("", user_input_requests=requests)
    finally:
        working.cancel()
        await asyncio.wait([working])
