"""Running a command in a process group of its own.

The group is killed when its step ends, when its worker dies, and before another attempt at the step starts.
"""

from __future__ import annotations

import fcntl
import os
import shutil
import signal
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from rondel_core.private_files import private_folder
from rondel_repositories.sandbox.confining import Wrapper

# This script starts a watchdog in the group, and then runs the command. The watchdog reads a pipe from the
# worker and kills the group when the pipe closes, which happens even if the worker dies by SIGKILL. Only the
# watchdog keeps the step's lock file open, so the lock is held exactly as long as the group lives. The
# newline that it adds to that file records when the group was killed.
_WATCHED = (
    '( (read _ <"/dev/fd/$0"; echo >>"/dev/fd/$1"; kill -s KILL 0) >/dev/null 2>&1 & ); '
    '[ -z "$BASH_VERSION" ] || eval "exec $1>&-"; shift; exec "$@"'
)


class ProcessGroup:
    def __init__(self, process: subprocess.Popen[bytes], lock: Path) -> None:
        self.process, self._lock = process, lock

    def wait(self) -> tuple[int, float]:
        """Wait for the command. Gives its exit status, and the CPU seconds of all the processes that it waited for."""
        _, status, usage = os.wait4(self.process.pid, 0)
        self.process.returncode = os.waitstatus_to_exitcode(status)
        return self.process.returncode, usage.ru_utime + usage.ru_stime

    def end(self) -> None:
        with suppress(OSError):
            os.killpg(self.process.pid, signal.SIGKILL)

    @property
    def was_taken_over(self) -> bool:
        with suppress(OSError):
            return self._lock.read_text() != str(self.process.pid)
        return True


def killed_at(lock: Path) -> float | None:
    """When the watchdog killed the group that held `lock`. None if it did not, as after a power cut."""
    with suppress(OSError):
        return lock.stat().st_mtime if lock.read_text().endswith("\n") else None
    return None


@contextmanager
def in_own_group(command: str, lock: Path, wrapper: Wrapper, **options: Any) -> Iterator[ProcessGroup]:
    """Start the command in a new process group, and kill the group when the block ends.

    `lock` is the same file for every attempt at the step. It holds the group's id, so that a later attempt
    can kill an earlier group that is still running. `options` go to `Popen`.
    """
    shell, (watched, lifeline) = shutil.which("bash") or "/bin/sh", os.pipe()
    private_folder(lock.parent)
    with os.fdopen(watched), os.fdopen(lifeline, "w"):
        with lock.open("a+") as held:
            try:
                fcntl.flock(held, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                # An earlier attempt's group is still running: its worker is frozen but not dead, so the
                # watchdog has not killed the group. Kill it here.
                earlier = lock.read_text()
                held.truncate(0)
                with suppress(OSError, ValueError):
                    os.killpg(int(earlier), signal.SIGKILL)
                fcntl.flock(held, fcntl.LOCK_EX)
            arguments = [
                shell,
                "-c",
                _WATCHED,
                str(watched),
                str(held.fileno()),
                *wrapper.words,
                shell,
                "-c",
                command,
            ]
            process = subprocess.Popen(
                arguments,
                start_new_session=True,
                pass_fds=[watched, held.fileno(), *wrapper.descriptors],
                **options,
            )
            lock.write_text(str(process.pid))
        group = ProcessGroup(process, lock)
        try:
            yield group
        finally:
            group.end()
            if not group.was_taken_over:
                lock.unlink()
