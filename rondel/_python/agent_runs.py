"""Running an agent, and reading its response back from the store."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rondel._python.agent_compiler import EARLIER, FIRST_STATE, REPLY, THREAD, compile_agent
from rondel._python.agent_inputs import Inputs, inputs_of, text_of
from rondel._python.agent_settings import AgentSettings
from rondel._python.iterations import last_iterations
from rondel._python.responses import (
    AgentResponse,
    ApprovalResponse,
    Message,
    RunFailedError,
    replies_in,
    requests_of,
    usage_of,
)
from rondel._python.runtime import Runtime, runtime
from rondel._python.sessions import STATE, AgentSession, given_to_runs
from rondel_client.sessions import SESSION_TAG
from rondel_client.submit.binding import store_value
from rondel_client.submit.new_run import NewRun
from rondel_client.submit.user_code import CompiledFlow
from rondel_core.errors import InputError
from rondel_core.flow.difference import first_difference
from rondel_core.home_paths import expand_home
from rondel_core.messages import refs
from rondel_core.messages.conversation import Entry, append_entry
from rondel_core.messages.submission import SESSION
from rondel_formats.attachments import read_attachment


@dataclass
class AgentRun:
    agent: AgentSettings
    engine: Runtime
    compiled: CompiledFlow
    run_id: str
    new: NewRun | None = None
    answers: Sequence[ApprovalResponse] = ()
    session: AgentSession | None = None
    after_turn: int = 0
    """The number of the last turn that an earlier response held. This response starts after that turn."""

    async def begin(self) -> None:
        if self.new:
            await self.engine.start_or_resume(self.new)
        if self.session and given_to_runs.get(self.run_id) is not self.session:
            # The run's stored state may be newer than the session object's, as when a script is run again
            # after a crash. So the session takes its state from the run.
            run = self.engine.service.queries.status(self.run_id, restored=True, hidden=True)
            if run.turns:
                self.session._take_state(run.variables.get(STATE))
            given_to_runs[self.run_id] = self.session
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
        """Return the messages after turn number `after`, each as (turn number, iteration, message).

        The run's own request is left out, since it is not part of the response.
        """
        exchanges = self.engine.service.queries.exchanges(self.run_id, after)
        return [
            (turn.n, turn.iteration, Message(entry.role, entry.text))
            for turn, entries in exchanges
            for entry in entries
        ]

    def response(self, *, final_only: bool = False) -> AgentResponse:
        run = self.engine.service.queries.status(self.run_id, restored=True, hidden=True)
        if run.error:
            raise RunFailedError(run)
        loops, after = self.agent.middleware, self.after_turn
        exchanges = self.engine.service.queries.exchanges(self.run_id, after)
        depths = [depth for depth, loop in enumerate(loops) if final_only or loop.return_final_only]
        kept = {turn.n for turn in last_iterations([turn for turn, _ in exchanges], depths)}
        messages = [
            Message(entry.role, entry.text)
            for turn, entries in exchanges
            if turn.n in kept
            for entry in entries
        ]
        if kept and 0 in depths:
            after = min(kept) - 1
            messages = [message for message in messages if message.role in ("assistant", "tool")]
        value = run.variables.get(REPLY) if self.agent.output_type else None
        return AgentResponse(
            replies_in(messages),
            messages,
            value,
            requests_of(run.id, run.approvals),
            run.stop_reason,
            run.cost,
            run.id,
            usage_of(*self.engine.service.queries.step_tokens(run.id, None, after)),
        )


def agent_run_for(
    agent: AgentSettings,
    given: Sequence[Any],
    session: AgentSession | None,
    run_id: str | None,
    tags: Mapping[str, str] | None = None,
) -> AgentRun:
    engine, inputs = runtime(), inputs_of(given)
    if inputs.answers:
        return _answering(engine, agent, inputs, session)
    compiled, stored = engine.as_begun(compile_agent(agent), run_id), engine.stored(run_id)
    # 0.1.0 joined all the messages, whatever their roles.
    earlier, request = ([], text_of(given)) if stored and stored.format == 1 else inputs.earlier_and_request()
    if earlier:
        as_data = [{"role": entry.role, "text": entry.text} for entry in earlier]
        compiled = replace(compiled, variables=compiled.variables | {EARLIER: as_data})
    if session:
        session._join(run_id or "")
        session._put("created", "", {"agent": agent.name})
    new = engine.prepare(
        compiled, request, run_id, dict(tags or {}) | ({SESSION_TAG: session.id} if session else {})
    )
    return AgentRun(
        agent,
        engine,
        compiled,
        new.id,
        _with_history_and_state(new, session, earlier, inputs.paths),
        session=session,
    )


def _with_history_and_state(
    new: NewRun, session: AgentSession | None, earlier: list[Entry], paths: list[Path]
) -> NewRun:
    """Return `new` with what its run starts from: the earlier messages, the files and the session's state."""
    files = [read_attachment(expand_home(path), new.values) for path in paths]
    # The files are an entry of their own, so that a loop which starts afresh each time keeps them.
    entries = [*(session._entries() if session else []), *earlier]
    entries += [Entry("user", "", attachments=files)] if files else []
    head = None
    for entry in entries:
        head = append_entry(new.values, head, entry)
    carried: dict[str, refs.Ref] = {THREAD: [refs.THREAD, head]} if head else {}
    if session:
        state = store_value(new.values, session.state, "The session's `state`")
        carried |= {SESSION: new.values.add(session.id), STATE: state, FIRST_STATE: state}
    attached = {"message": new.values.add(files)} if files else {}
    return replace(new, submission=replace(new.submission, carried=carried, attached=attached))


def _answering(
    engine: Runtime, agent: AgentSettings, inputs: Inputs, session: AgentSession | None
) -> AgentRun:
    """Return an `AgentRun` that continues an existing run with the user's answers to its approvals.

    The inputs may repeat messages that the run already has, because Agent Framework requires callers to send
    them again. New messages and files are refused.
    """
    run_id, queries = inputs.answers[0].request.run_id, engine.service.queries
    heard = "\n\n".join(
        message["content"] or ""
        for turn in queries.transcript(run_id, prompts=True)[-1:]
        for message in turn.prompt or ()
    )
    is_new = (entry.role == "user" and entry.text not in heard for entry in inputs.entries)
    if any(is_new) or inputs.paths or any(each.request.run_id != run_id for each in inputs.answers):
        raise InputError(
            "Pass the approval responses of one run by themselves, and any new message afterwards."
        )
    compiled = engine.as_begun(compile_agent(agent), run_id)
    # The agent that a module holds under the same name is the same agent, even if a deploy has changed it.
    stored = queries.submission(run_id)
    is_namesake = stored.app and compiled.name and stored.app.flow_name == compiled.name.full
    if not is_namesake and (change := first_difference(stored.flow, compiled.flow.to_data())):
        raise InputError(
            f"This is not the agent that asked for the approval, or its options differ: {change}.",
            code="FLOW_CHANGED",
        )
    return AgentRun(agent, engine, compiled, run_id, answers=inputs.answers, session=session)


async def respond(begin: Callable[[], AgentRun]) -> AgentResponse:
    agent_run = begin()
    return await agent_run.engine.await_on(agent_run.run_id, agent_run.respond())


def respond_blocking(begin: Callable[[], AgentRun]) -> AgentResponse:
    agent_run = begin()
    return agent_run.engine.block_on(agent_run.run_id, agent_run.respond())
