"""A `coding_agent` step as a command, whose ending is judged from its events."""

from __future__ import annotations

import shlex
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

from rondel_activities.agents import claude, codex
from rondel_activities.agents.events import Report, events_in
from rondel_activities.agents.usage_limits import UsageLimitError
from rondel_activities.builtin.command_value import COULD_NOT_RUN, Ended
from rondel_activities.builtin.shell import Command
from rondel_activities.failures import Fault
from rondel_activities.repository.commands import Commands, is_sandboxed
from rondel_activities.repository.imports import environment_for
from rondel_core.flow.model import CodingAgentStep, ShellStep
from rondel_core.flow.parts import CODING_AGENTS, AgentProgram
from rondel_core.functions import Invocation
from rondel_core.languages.templates import render
from rondel_core.messages.refs import NewValues
from rondel_core.messages.tasks import FunctionTask
from rondel_core.planning.commands import CommandUse
from rondel_core.redaction import redact, redact_data
from rondel_repositories.mirroring import remove
from rondel_store import Transaction
from rondel_store.runs import bill_notes, events, transcript, values
from rondel_store.runs.transcript import TurnRow

_PROGRAMS = {"claude": claude, "codex": codex}
_CODES = {"sign_in": "AUTHENTICATION_FAILED", "model": "MODEL_NOT_FOUND", "other": "AGENT_FAILED"}
_LEAD_AROUND_THE_GATEWAY = ("CLAUDE_CODE_USE_", "CLAUDE_CODE_OAUTH_", "CODEX_ACCESS_")
_UNREPORTED = "A coding agent was stopped before it reported what it had used, so that is not in `reported`."


@dataclass(kw_only=True)
class AgentCommand(Command):
    maker: AgentProgram
    program: ModuleType
    scratch_home: Path | None
    """None if the agent uses its own sign-in and state."""
    report: Report = field(default_factory=Report)

    def inherited(self) -> dict[str, str]:
        found = super().inherited()
        return {
            name: value
            for name, value in found.items()
            if not (self.step.metered and name.startswith(_LEAD_AROUND_THE_GATEWAY))
        }

    def execute(self, env: dict[str, str], key: str, abandoned: Future[None]) -> Ended:
        if self.scratch_home:
            remove(self.scratch_home)
            self.scratch_home.mkdir()
        return super().execute(env, key, abandoned)

    def value_of(self, ended: Ended, invocation: Invocation) -> Any:
        name, install = self.maker.name, self.maker.install
        said = ended.stderr.tail().strip()[-1000:]
        try:
            self.report = report = self.program.read(events_in(ended.stdout.data))
        except (KeyError, TypeError, AttributeError):
            report = Report()
        if not report.has_ended and ended.signal:
            raise Fault(
                f"{name} was ended by {ended.signal} before it had finished. {said}".strip(), "AGENT_FAILED"
            )
        if not report.has_ended and ended.code in COULD_NOT_RUN:
            raise Fault(
                f"{name} could not be started: {said} Install it with `{install}`.",
                "AGENT_NOT_FOUND",
                of_run=True,
            )
        if not report.has_ended:
            message = (
                f"{name} exited with status {ended.code}, and Rondel could not read from its events how it ended. "
                f"Check the step's `args`, and update it with `{install}`, or update Rondel. {said}"
            )
            raise Fault(message.strip(), "AGENT_UNREADABLE", of_run=True)
        if report.error is None:
            return report.message
        message = f"{name} stopped: {report.error}"
        if report.trouble in ("usage_limit", "outage"):
            raise UsageLimitError(message, report.resets_at, is_quota=report.trouble == "usage_limit")
        raise Fault(message, _CODES[report.trouble])

    def note_end(self, tx: Transaction, task: FunctionTask, label: str, *, was_cut_before: bool) -> None:
        """For an agent with its own sign-in, whose calls Rondel has not seen: store its turns and what it says it used."""
        if self.step.metered:
            return
        report, new = self.report, NewValues()
        for number, turn in enumerate(report.turns, 1):
            row = TurnRow(
                address=task.path.with_part(f"{task.part}.reported.{number}".lstrip(".")),
                step=label,
                path=task.path,
                iteration=task.iteration,
                text_key=new.add(redact(turn.text)),
                model=report.model or self.maker.name,
                tool_calls_key=new.add(redact_data(turn.tool_calls)) if turn.tool_calls else None,
                note="reported",
            )
            transcript.add(tx, task.run, row)
        values.save(tx, task.run, new)
        bill_notes.note_reported(
            tx, task.run, report.model, report.usd, report.input_tokens, report.output_tokens
        )
        if was_cut_before or not report.has_ended:
            events.warn(tx, task.run, label, task.path, _UNREPORTED)


def agent_command(
    step: CodingAgentStep, names: dict[str, Any], model: str | None, commands: Commands, key: str
) -> AgentCommand:
    """`model` is the run's choice in place of every model in the flow."""
    agent, copy = step.coding_agent, commands.copy
    program, home = _PROGRAMS[agent.use], None if agent.login else copy.scratch_home
    confined = is_sandboxed(commands.rules)
    model = model or render(agent.model or "", names).strip()
    words = [agent.use, *program.arguments(key, is_metered=not agent.login, is_confined=confined)]
    words += [*([f"--model={model}"] if model else []), *agent.args]
    line = "exec " + shlex.join(words).replace(codex.GATEWAY, """'"$OPENAI_BASE_URL"'""")
    return AgentCommand(
        ShellStep.model_validate({"id": step.id, "shell": line, "metered": not agent.login}),
        environment_for(copy, program.variables(home, is_confined=confined), line),
        render(agent.prompt, names).encode(),
        copy.folder,
        commands.settings,
        is_users_own=False,
        terminal=None,
        use=CommandUse(),
        confinement=commands.confinement(line, [home] if home else program.state_files()),
        maker=CODING_AGENTS[agent.use],
        program=program,
        scratch_home=home,
    )
