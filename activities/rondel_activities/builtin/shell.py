"""Running a command."""

from __future__ import annotations

import os
import subprocess
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from rondel_activities.builtin.command_output import STDERR, TAIL_BYTES, PipeReader, Printed, passing_through
from rondel_activities.builtin.command_value import Ended, failure_of, value_of
from rondel_activities.builtin.environment import inherited_by, through_gateway
from rondel_activities.builtin.process_group import in_own_group
from rondel_activities.failures import Fault
from rondel_core import limits
from rondel_core.config.secrets import holds_a_models_key
from rondel_core.config.settings import Settings
from rondel_core.flow.model import ShellStep
from rondel_core.functions import Invocation, Returned
from rondel_core.planning.commands import CommandUse

_LOG_BYTES = 2 * TAIL_BYTES
"""How much of a log is buffered: twice what is kept, so that a secret across the cut is still redacted."""
_LARGEST_VARIABLE = 120_000  # Linux allows 128 KiB.


@dataclass(frozen=True)
class Command:
    step: ShellStep
    env: Mapping[str, str]
    stdin: bytes | None
    """The command's standard input. With None, a watched command reads the user's terminal, if there is one.
    """
    folder: Path
    settings: Settings
    is_users_own: bool
    """Whether the command is a program that the user started with `rondel exec`."""
    terminal: int | None
    """The file descriptor that gets the command's standard output, if the user is watching.

    Output that goes there is not part of the step's value.
    """
    use: CommandUse

    def run(self, invocation: Invocation) -> Returned:
        env = self._environment(invocation)
        with ExitStack() as held:
            given = held.enter_context(tempfile.TemporaryFile())
            given.write(self.stdin or b"")
            given.seek(0)
            is_watched = self.terminal is not None
            stdout, stderr = (
                (subprocess.PIPE,) * 2 if self.terminal is None else passing_through(self.terminal)
            )
            try:
                group = held.enter_context(
                    in_own_group(
                        self.step.shell,
                        self.settings.home / "commands" / invocation.key,
                        stdin=None if is_watched and self.stdin is None and os.isatty(0) else given,
                        stdout=stdout,
                        stderr=stderr,
                        cwd=self.folder,
                        env=env,
                    )
                )
            except (OSError, ValueError) as error:
                raise Fault(
                    f"The command could not start in {self.folder}: {error}.", "COMMAND_FAILED"
                ) from None
            invocation.when_abandoned(group.end)
            readers = [
                pipe and PipeReader(pipe, most, copy_to if is_watched else None)
                for pipe, most, copy_to in (
                    (group.process.stdout, _LOG_BYTES if is_watched else limits.VALUE_BYTES, self.terminal),
                    (group.process.stderr, _LOG_BYTES, STDERR),
                )
            ]
            code = invocation.meter.exit_code = group.process.wait()
            if group.was_taken_over:
                raise Fault("Another worker took the command over.", "COMMAND_FAILED")
        out, err = (reader.printed() if reader else Printed() for reader in readers)
        if not self.is_users_own:
            return Returned(value_of(self.step, self.use, Ended(code, out, err), invocation.warnings))
        if is_watched and any(readers):
            invocation.meter.output = out.tail() + err.tail()
        if code:
            raise failure_of(Ended(code, Printed(), Printed()) if is_watched else Ended(code, out, err))
        if is_watched:
            return Returned(None)
        return Returned((out.tail() if out.dropped else out.data.decode(errors="replace")).rstrip("\n"))

    def _environment(self, invocation: Invocation) -> dict[str, str]:
        for name, value in self.env.items():
            if len(value.encode()) > _LARGEST_VARIABLE or "\0" in value:
                message = f"`{name}` is too long for the environment, or holds a NUL. Pass it as `stdin`."
                raise Fault(message, "COMMAND_FAILED", "never")
        settings, meter = self.settings, invocation.meter
        env = inherited_by(self.step, settings, is_users_own=self.is_users_own)
        env |= {"RONDEL_IDEMPOTENCY_KEY": invocation.key, **self.env}
        own_key = settings.get("RONDEL_GATEWAY_KEY")
        if self.step.metered:
            url, own_key = meter.access()
            env = through_gateway(env, url, own_key, settings)
        meter.has_unmetered_key = any(
            value != own_key and holds_a_models_key(name, value, settings) for name, value in env.items()
        )
        return env
