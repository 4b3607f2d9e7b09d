"""Running a command in a process group of its own, which ends with the step, whatever ends that."""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
import tempfile
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO

from rondel_activities.failures import Fault
from rondel_core.config.secrets import withheld_from_commands
from rondel_core.config.settings import Settings
from rondel_core.flow.model import ShellStep
from rondel_core.functions import Invocation, Returned
from rondel_core.redaction import redact_content

_TAIL_BYTES = 64 * 1024
_LARGEST_VARIABLE = 120_000  # Linux allows 128 KiB.
# A watchdog joins the group before the command starts. Its pipe closes when this process ends, even by
# SIGKILL, so a retry never runs beside the first attempt.
_WATCHED = '( (read _ <"/dev/fd/$0"; kill -s KILL 0) >/dev/null 2>&1 & ); exec "$@"'


def run_command(
    step: ShellStep,
    env: Mapping[str, str],
    stdin: str,
    folder: Path,
    settings: Settings,
    invocation: Invocation,
) -> Returned:
    for name, value in env.items():
        if len(value.encode()) > _LARGEST_VARIABLE or "\0" in value:
            raise Fault(
                f"`{name}` is too long for the environment, or holds a NUL. Pass it as `stdin`.",
                "COMMAND_FAILED",
                "never",
            )
    inherited = {
        name: value for name, value in os.environ.items() if not withheld_from_commands(name, settings)
    }
    shell, (watched, lifeline) = shutil.which("bash") or "/bin/sh", os.pipe()
    with tempfile.TemporaryFile() as given, os.fdopen(watched), os.fdopen(lifeline, "w"):
        given.write(stdin.encode())
        given.seek(0)
        try:
            process = subprocess.Popen(
                [shell, "-c", _WATCHED, str(watched), shell, "-c", step.shell],
                stdin=given,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                cwd=folder,
                env=inherited | {"RONDEL_IDEMPOTENCY_KEY": invocation.key, **env},
                start_new_session=True,
                pass_fds=[watched],
            )
        except (OSError, ValueError) as error:
            raise Fault(f"The command could not start in {folder}: {error}.", "COMMAND_FAILED") from None

        def end_group() -> None:
            with suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)

        invocation.on_abandon.append(end_group)
        tails = [_Tail(process.stdout), _Tail(process.stderr)]
        code = process.wait()
        end_group()
    stdout, stderr = (tail.text() for tail in tails)
    if not step.as_text:
        return Returned({"ok": code == 0, "exit_code": code, "stdout": stdout, "stderr": stderr})
    if code:
        raise Fault(
            f"The command exited with status {code}: {(stderr or stdout)[-2000:].strip()}", "COMMAND_FAILED"
        )
    return Returned(stdout.rstrip("\n"))


class _Tail:
    """Reads a pipe to its end, and keeps the last of it."""

    def __init__(self, pipe: IO[bytes] | None) -> None:
        self._kept, self._dropped = b"", 0
        self._thread = threading.Thread(target=self._read, args=(pipe,), daemon=True)
        self._thread.start()

    def text(self) -> str:
        self._thread.join(2)  # A daemon that left the group may hold the pipe open.
        notice = f"[{self._dropped:,} earlier bytes were left out]\n" if self._dropped else ""
        return notice + redact_content(self._kept.decode(errors="replace"))

    def _read(self, pipe: IO[bytes]) -> None:
        with pipe:
            while block := os.read(pipe.fileno(), _TAIL_BYTES):
                self._dropped += max(0, len(self._kept) + len(block) - _TAIL_BYTES)
                self._kept = (self._kept + block)[-_TAIL_BYTES:]
