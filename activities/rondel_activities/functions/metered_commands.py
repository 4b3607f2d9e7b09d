"""What is checked before a metered command runs again, and what is kept of it afterwards.

A replay is right only if the command finds the files that it first had. An agent that has appended to a file,
and is given the same reply again, appends twice.
"""

from __future__ import annotations

import asyncio
import base64
import os
import re
import signal
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from rondel_activities.builtin.process_group import killed_at
from rondel_activities.builtin.shell import Command
from rondel_activities.execution.context import WorkerContext
from rondel_activities.execution.stored_run import StoredRun
from rondel_activities.failures import Fault
from rondel_core.functions import Invocation
from rondel_core.messages.refs import NewValues
from rondel_core.messages.tasks import FunctionTask
from rondel_core.redaction import redact_content
from rondel_repositories.changes import files_written, tracked_files_changed
from rondel_store import Transaction
from rondel_store.runs import command_spans, events, exchanges, values
from rondel_store.runs.command_spans import Span
from rondel_store.runs.exchanges import Exchange

_A_LOG = re.compile(r"(?:^|[._-])logs?(?:[._-]|$)|\.(?:out|err)$", re.IGNORECASE)
_SCRIPTS = (".py", ".js", ".mjs", ".cjs", ".ts", ".sh", ".rb")
_MOST_STARTS = 8


class MeteredCommand:
    def __init__(
        self,
        context: WorkerContext,
        task: FunctionTask,
        run: StoredRun,
        command: Command,
        invocation: Invocation,
    ) -> None:
        self._context, self._task, self._run, self._command = context, task, run, command
        self._lock_file = command.lock_file(invocation.key)
        self._span: Span | None = None
        self._new = NewValues()
        self.report: dict[str, Any] = {}

    async def before(self) -> None:
        """Raise if a replay would be wrong and somebody can choose what to do. With nobody there, drop the record."""
        context, task = self._context, self._task
        if task.workbench and task.workbench.checkout:
            return  # Its copy of the repository is put back as it was.

        def read(tx: Transaction) -> tuple[Span | None, list[Exchange], set[str], bool]:
            row = context.run_row(tx, task)
            span = (
                command_spans.get(tx, task.run, task.address)
                if self._run.replays(task.node, row.replay)
                else None
            )
            return span, *exchanges.of_step(tx, task.run, task.address), bool(row.own_queue)

        span, records, unanswered, is_own = await context.read(task, lambda _, stored: read(stored.tx))
        records = [each for each in records if each.state != "dropped"]
        changed = None
        if span and records:
            changed = await asyncio.to_thread(self._what_changed, span, records, unanswered)
        is_a_retry = span and (span.worker_id, span.epoch) == (context.worker_id, task.epoch)
        if changed and is_own and not (context.is_unattended or is_a_retry):
            raise Fault(
                f"{changed} With its recorded replies it would do that work twice. Put the files back and resume; or "
                "resume with --no-replay, to pay for new replies from the files as they are; or with "
                "--allow-changed-files, to replay all the same.",
                "FILES_CHANGED",
                "never",
                of_run=True,
            )
        self._span = Span(
            task.address, _now_by_files(), None, str(self._lock_file), context.worker_id, task.epoch
        )

        def change(tx: Transaction, span: Span = self._span) -> None:
            command_spans.put(tx, task.run, span)
            if changed:
                exchanges.set_state(tx, task.run, records, "dropped")
                message = (
                    f"{changed} So it was started again without replay, and its calls are paid for anew."
                )
                events.warn(tx, task.run, self._command.step.label, task.path, message)

        await context.writer.write(task.run, change)

    async def after(self) -> None:
        """Collect what the command has printed. It has ended, or has been told to."""
        out, err = await asyncio.to_thread(self._command.printed)
        self._span = self._span and replace(self._span, ended_at=time.time())
        self.report = {"exit_code": self._command.exit_code}
        if self._command.terminal is not None:
            self._context.shown_programs.add(self._task.run)
        if self._command.is_users_own:
            self.report["output"] = out.tail() + err.tail()
        if self._command.is_users_own and self._command.exit_code == 0 and not out.dropped:
            # Latin-1 gives each byte a character of its own, so output that is not text is kept as it is.
            kept = redact_content(out.data.decode("latin-1")).encode("latin-1")
            self.report["stdout_key"] = self._new.add(base64.b64encode(kept).decode())

    def should_start_again(self, attempts: int) -> bool:
        """Whether the program was killed, as for lack of memory, with nobody there to start it again."""
        was_killed = self._command.exit_code in (-signal.SIGKILL, 128 + signal.SIGKILL)
        return (
            was_killed
            and self._command.is_users_own
            and self._context.is_unattended
            and attempts < _MOST_STARTS
        )

    def note_end(self, tx: Transaction) -> None:
        values.save(tx, self._task.run, self._new)
        if self._span:
            command_spans.put(tx, self._task.run, self._span)

    def _what_changed(self, span: Span, records: list[Exchange], unanswered: set[str]) -> str | None:
        ended = span.ended_at or killed_at(Path(span.lock_file)) or time.time()
        folder = self._command.folder
        if tracked := self._of_interest(tracked_files_changed(folder, span.began_at, ended)):
            return f"While the program last ran, {tracked} changed, which git tracks."
        digests = [each.slot.digest for each in records]
        in_flight = (slot.partition(".")[0] for slot in unanswered - {str(each.slot) for each in records})
        repeats = len(set(digests)) < len(digests) or not set(digests).isdisjoint(in_flight)
        if repeats and (written := self._of_interest(files_written(folder, span.began_at, ended))):
            return f"The program wrote {written} and sent one request again and again, so it seems to keep its own progress."
        return None

    def _of_interest(self, files: list[Path]) -> str:
        """Name the files that are not logs, the program's script, its redirected output or Rondel's own."""
        home, store = self._context.settings.home.resolve(), self._context.store.driver.place
        outputs = {Path(os.path.realpath(f"/dev/fd/{descriptor}")) for descriptor in (1, 2)}
        names = [
            file.name
            for file in map(Path.resolve, files)
            if not (_A_LOG.search(file.name) or file.parent.name in ("log", "logs") or file in outputs)
            and not (file.is_relative_to(home) or str(file).startswith(store))
            and file.name != self._script()
        ]
        return ", ".join(names[:3]) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")

    def _script(self) -> str | None:
        """The first script that the command names. Later ones are that script's arguments."""
        words = re.findall(r"[\w./-]+", self._command.step.shell)
        return next((Path(word).name for word in words if word.endswith(_SCRIPTS)), None)


def _now_by_files() -> float:
    """The time by the clock that dates files, which can be some milliseconds behind `time.time`."""
    with tempfile.TemporaryFile() as probe:
        return os.fstat(probe.fileno()).st_ctime
