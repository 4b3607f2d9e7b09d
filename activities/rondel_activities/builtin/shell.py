"""Running a command."""

from __future__ import annotations

import os
import subprocess
import tempfile
import time
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from rondel_activities.builtin.command_output import STDERR, TAIL_BYTES, PipeReader, Printed, passing_through
from rondel_activities.builtin.command_value import Ended, failure_of, value_of
from rondel_activities.builtin.confinement import REFUSAL_HINT, Confinement
from rondel_activities.builtin.environment import inherited_by, through_gateway
from rondel_activities.builtin.own_addresses import sign_of_own_address
from rondel_activities.builtin.process_group import ProcessGroup, in_own_group
from rondel_activities.failures import Fault
from rondel_core import limits
from rondel_core.config.secrets import holds_a_models_key
from rondel_core.config.settings import Settings
from rondel_core.flow.model import ShellStep
from rondel_core.functions import Invocation, Returned
from rondel_core.planning.commands import CommandUse
from rondel_repositories.sandbox.confining import Wrapper

_LOG_BYTES = 2 * TAIL_BYTES
"""How much of a log is buffered: twice what is kept, so that a secret across the cut is still redacted."""
_LARGEST_OUTPUT = limits.VALUE_BYTES // 8
"""Of a program's output as a value. In JSON, one byte may take six."""
_LARGEST_VARIABLE = 120_000  # Linux allows 128 KiB.


@dataclass
class Command:
    step: ShellStep
    env: Mapping[str, str]
    stdin: bytes | None
    """The command's standard input. With None, a watched command reads the user's terminal, if there is one."""
    folder: Path
    settings: Settings
    is_users_own: bool
    """Whether the command is a program that the user started with `rondel exec`."""
    terminal: int | None
    """The file descriptor that gets a copy of the command's standard output, if the user is watching."""
    use: CommandUse
    confinement: Confinement | None = None
    exit_code: int | None = None
    _readers: list[PipeReader | None] = field(default_factory=lambda: [None, None])

    def lock_file(self, key: str) -> Path:
        return self.settings.home / "commands" / key

    def run(self, invocation: Invocation) -> Returned:
        ended = self.execute(self._environment(invocation), invocation.key, invocation.abandoned)
        if ended.code and REFUSAL_HINT.encode() in ended.stderr.data:
            invocation.warnings.append(REFUSAL_HINT)
        return Returned(self.value_of(ended, invocation))

    def value_of(self, ended: Ended, invocation: Invocation) -> Any:
        if not self.is_users_own:
            return value_of(self.step, self.use, ended, invocation.warnings)
        if ended.code:
            raise failure_of(ended if self.terminal is None else Ended(ended.code, Printed(), Printed()))
        out = ended.stdout
        is_too_long = out.dropped or len(out.data) > _LARGEST_OUTPUT
        return (out.tail() if is_too_long else out.data.decode(errors="replace")).rstrip("\n")

    def execute(self, env: dict[str, str], key: str, abandoned: Future[None]) -> Ended:
        """Run the command to its end, or until it is `abandoned`. `key` is the same for each attempt at it."""
        with ExitStack() as held:
            wrapper, scratch = (
                held.enter_context(self.confinement.around(key)) if self.confinement else (Wrapper(), None)
            )
            env = env | dict.fromkeys(("TMPDIR", "TMP", "TEMP") if scratch else (), str(scratch))
            began = time.perf_counter()
            group = self._start(key, env, wrapper, scratch, held)
            abandoned.add_done_callback(lambda _: group.end())
            code, cpu_seconds = group.wait()
            seconds = time.perf_counter() - began
            self.exit_code = None if abandoned.done() else code
            if group.was_taken_over:
                raise Fault("Another worker took the command over.", "COMMAND_FAILED")
        ended = Ended(code, *self.printed(), seconds, cpu_seconds)
        return self.confinement.explaining_refusals(ended) if self.confinement else ended

    def inherited(self) -> dict[str, str]:
        secrets = self.confinement.pass_env if self.confinement else None
        return inherited_by(self.step, self.settings, is_users_own=self.is_users_own, only_secrets=secrets)

    def printed(self) -> tuple[Printed, Printed]:
        """What the command has printed to its standard output and its standard error. This may block."""
        out, err = (reader.printed() if reader else Printed() for reader in self._readers)
        return out, err

    def printed_so_far(self) -> list[Printed]:
        return [reader.latest() if reader else Printed() for reader in self._readers]

    def _start(
        self, key: str, env: dict[str, str], wrapper: Wrapper, scratch: Path | None, held: ExitStack
    ) -> ProcessGroup:
        is_watched = self.terminal is not None
        with tempfile.TemporaryFile(dir=scratch) as given, ExitStack() as until_started:
            given.write(self.stdin or b"")
            given.seek(0)
            stdout = stderr = subprocess.PIPE
            terminals: list[IO[bytes] | None] = [None, None]
            if self.terminal is not None:
                (stdout, stderr), terminals = passing_through(self.terminal, until_started)
            try:
                group = held.enter_context(
                    in_own_group(
                        self.step.shell,
                        self.lock_file(key),
                        wrapper,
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
        self._readers = [
            PipeReader(pipe, most, copy_to if is_watched else None) if pipe else None
            for pipe, most, copy_to in (
                (terminals[0] or group.process.stdout, limits.VALUE_BYTES, self.terminal),
                (terminals[1] or group.process.stderr, _LOG_BYTES, STDERR),
            )
        ]
        return group

    def _environment(self, invocation: Invocation) -> dict[str, str]:
        for name, value in self.env.items():
            if len(value.encode()) > _LARGEST_VARIABLE or "\0" in value:
                message = f"`{name}` is too long for the environment, or holds a NUL. Pass it as `stdin`."
                raise Fault(message, "COMMAND_FAILED", "never")
        settings, meter = self.settings, invocation.meter
        env = self.inherited()
        env |= {"RONDEL_IDEMPOTENCY_KEY": invocation.key, **self.env}
        own_key = settings.get("RONDEL_GATEWAY_KEY")
        if self.step.metered:
            url, own_key = meter.access()
            env = through_gateway(env, url, own_key, settings)
            if sign := sign_of_own_address(self.step.shell, self.folder, settings):
                meter.flag_bill(f"{sign} Calls that go there are not on the bill or under the budget.")
        keys = (
            name
            for name, value in env.items()
            if value != own_key and holds_a_models_key(name, value, settings)
        )
        if key := next(keys, None):
            meter.flag_bill(
                f"`{self.step.label}` was given a provider's key in {key}, and any call made with it is not on the bill."
            )
        return env
