"""Running an agent, and reading its response back from the store."""

from __future__ import annotations

import asyncio
import os
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rondel._python.agent_compiler import REPLY, THREAD, compile_agent
from rondel._python.agent_settings import AgentSettings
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
from rondel._python.sessions import AgentSession
from rondel_client.sessions import SESSION_TAG
from rondel_client.submit.new_run import NewRun
from rondel_client.submit.user_code import CompiledFlow
from rondel_core.errors import InputError
from rondel_core.flow.difference import first_difference
from rondel_core.messages import refs
from rondel_core.messages.conversation import Entry, append_entry
from rondel_core.messages.submission import SESSION
from rondel_formats.attachments import read_attachment

_POLL_SECONDS = 0.03


@dataclass
class AgentRun:
    agent: AgentSettings
    engine: Runtime
    compiled: CompiledFlow
    run_id: str
    new: NewRun | None = None
    answers: Sequence[ApprovalResponse] = ()
    after_turn: int = 0
    """The turns up to here were in an earlier response."""

    async def begin(self) -> None:
        if self.new:
            await self.engine.start_or_resume(self.new)
        for answer in self.answers:
            await self.engine.service.control.answer(
                self.run_id, answer.approved, answer.request.id, answer.comment
            )
            asked = self.engine.service.queries.turn_before_approval(self.run_id, answer.request.id)
            self.after_turn = max(self.after_turn, asked)

    async def work(self) -> None:
        await self.engine.work(self.compiled, self.run_id, until_asked=True)

    async def respond(self) -> AgentResponse:
        await self.begin()
        await self.work()
        return self.response()

    def messages(self, after: int) -> list[tuple[int, int | None, Message]]:
        """With their turn's number and iteration. The request itself is not part of the response."""
        exchanges = self.engine.service.queries.exchanges(self.run_id, after)
        return [
            (turn.n, turn.iteration, Message(entry.role, entry.text))
            for turn, entries in exchanges
            for entry in (entries[-1:] if turn.n == 1 else entries)
            if not entry.is_files_alone
        ]

    def response(self) -> AgentResponse:
        run = self.engine.service.queries.status(self.run_id, restored=True, hidden=True)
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


def agent_run_for(
    agent: AgentSettings, given: Sequence[Any], session: AgentSession | None, run_id: str | None, **tags: str
) -> AgentRun:
    engine, compiled = runtime(), compile_agent(agent)
    if answers := [each for each in given if isinstance(each, ApprovalResponse)]:
        waiting_id = answers[0].request.run_id
        if len(answers) < len(given) or any(each.request.run_id != waiting_id for each in answers):
            raise InputError(
                "Pass the approval responses of one run by themselves, and any new message afterwards."
            )
        stored = engine.service.queries.submission(waiting_id)
        if change := first_difference(stored.flow, compiled.checked.flow.to_data()):
            raise InputError(
                f"This is not the agent that asked for the approval: {change}.", code="FLOW_CHANGED"
            )
        return AgentRun(agent, engine, compiled, waiting_id, answers=answers)
    paths = [Path(part) for part in given if isinstance(part, os.PathLike)]
    if not (text := text_of([part for part in given if not isinstance(part, os.PathLike)])).strip():
        raise InputError(f"The agent was given {'files, but no text about them' if paths else 'no message'}.")
    if session:
        session._join(run_id or "")
    new = engine.prepare(compiled, text, run_id, tags | ({SESSION_TAG: session.id} if session else {}))
    files = [read_attachment(path.expanduser(), new.values) for path in paths]
    head = None
    # The files are an entry of their own, so that a loop which starts afresh each time keeps them.
    for entry in (session._entries() if session else []) + (
        [Entry("user", "", attachments=files)] if files else []
    ):
        head = append_entry(new.values, head, entry)
    if session or files:
        carried = {THREAD: head and [refs.THREAD, head]} | (
            {SESSION: new.values.add(session.id)} if session else {}
        )
        attached = {"message": new.values.add(files)} if files else {}
        new = replace(new, submission=replace(new.submission, carried=carried, attached=attached))
    return AgentRun(agent, engine, compiled, new.id, new)


async def respond(
    agent: AgentSettings, given: Sequence[Any], session: AgentSession | None, run_id: str | None
) -> AgentResponse:
    agent_run = agent_run_for(agent, given, session, run_id)
    return await agent_run.engine.await_on(agent_run.run_id, agent_run.respond())


def respond_blocking(
    agent: AgentSettings, given: Sequence[Any], session: AgentSession | None, run_id: str | None
) -> AgentResponse:
    agent_run = agent_run_for(agent, given, session, run_id)
    return agent_run.engine.block_on(agent_run.run_id, agent_run.respond())


async def stream(
    agent: AgentSettings, given: Sequence[Any], session: AgentSession | None, run_id: str | None
) -> AsyncIterator[AgentResponseUpdate]:
    """Each message once it is recorded, so nothing that is shown is ever taken back by a retry."""
    agent_run = agent_run_for(agent, given, session, run_id)
    await agent_run.engine.await_on(agent_run.run_id, agent_run.begin())
    working, seen = (
        asyncio.ensure_future(agent_run.engine.await_on(agent_run.run_id, agent_run.work())),
        agent_run.after_turn,
    )
    try:
        while True:
            over = working.done()
            for number, iteration, message in await asyncio.to_thread(agent_run.messages, seen):
                seen = number
                if message.text and message.role != "tool":
                    yield AgentResponseUpdate(message.text, message.role, iteration)
            if over:
                break
            await asyncio.wait([working], timeout=_POLL_SECONDS)
        working.result()
        if requests := agent_run.response().user_input_requests:
            yield AgentResponseUpdate("", user_input_requests=requests)
    finally:
        working.cancel()
        await asyncio.wait([working])
