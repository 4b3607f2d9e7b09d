"""What a running command has printed, for whoever follows the run. Nothing is written while nobody does."""

from __future__ import annotations

import asyncio
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial

from rondel_activities.agents.running import AgentCommand
from rondel_activities.builtin.command_output import Printed
from rondel_activities.builtin.shell import Command
from rondel_activities.execution.context import WorkerContext
from rondel_core.errors import UnavailableError
from rondel_core.messages.tasks import FunctionTask
from rondel_core.redaction import redact
from rondel_store.coordination import claims

_SECONDS_BETWEEN_LOOKS = 1
_SHOWN = 8000
# A secret is recognised only when it is whole, so a word that may be unfinished waits for the next look.
_LAST_WORD = re.compile(r"[\w+/=-]{1,200}\Z")


@asynccontextmanager
async def showing_output(
    context: WorkerContext, task: FunctionTask, step: str, command: Command | None
) -> AsyncIterator[None]:
    showing = asyncio.create_task(_keep_up(context, task, step, command)) if command else None
    try:
        yield
    finally:
        if showing:
            showing.cancel()


async def _keep_up(context: WorkerContext, task: FunctionTask, step: str, command: Command) -> None:
    stored = None
    while True:
        await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)
        if task.run in context.followed and (shown := {"step": step, **_state_of(command)}) != stored:
            note = partial(
                claims.note_output,
                run_id=task.run,
                address=task.address,
                worker_id=context.worker_id,
                shown=shown,
            )
            with suppress(UnavailableError):
                await context.writer.write(task.run, note)
                stored = shown


def _state_of(command: Command) -> dict[str, str]:
    if isinstance(command, AgentCommand):  # It prints events, which are read when it ends.
        return {"command": command.maker.name, "stdout": "", "stderr": ""}
    stdout, stderr = map(_end_of, command.printed_so_far())
    return {"command": redact(command.step.shell), "stdout": stdout, "stderr": stderr}


def _end_of(printed: Printed) -> str:
    text = _LAST_WORD.sub("", printed.tail())
    return text if len(text) <= _SHOWN else f"[Only the end is shown while it runs.]\n{text[-_SHOWN:]}"
