"""A script for Linux that runs a command, perhaps under Landlock, and ends every process that it leaves.

    reaper.py RULESET SCRATCH COMMAND...

RULESET is the descriptor of a Landlock ruleset, or -1. SCRATCH is a folder to remove at the end.

There are three processes. The first only stands in for the command: it is the one that the worker waits for
and kills. The second is in a process group of its own, so it outlives that kill. As a subreaper it inherits the
command's orphans, even those that have left their group or session. The third becomes the command.

It starts once for each command, so it imports only what loads quickly.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import ctypes
import os
import select
import sys

_SET_CHILD_SUBREAPER, _SET_NO_NEW_PRIVILEGES, _DROP_CAPABILITY = 36, 38, 24
_RESTRICT_SELF = 446
_CAPABILITIES_TO_SPY = (19, 21, 38)  # With these, root can read another process's environment.
_libc = ctypes.CDLL(None, use_errno=True)


def _become_the_command(ruleset: int, command: list[str]) -> None:
    os.setpgid(0, 0)  # So that its own `kill 0` spares the reaper.
    if ruleset >= 0:
        for capability in _CAPABILITIES_TO_SPY:
            _libc.prctl(_DROP_CAPABILITY, capability, 0, 0, 0)
        if _libc.prctl(_SET_NO_NEW_PRIVILEGES, 1, 0, 0, 0) or _libc.syscall(_RESTRICT_SELF, ruleset, 0):
            raise OSError(f"the sandbox could not be entered: {os.strerror(ctypes.get_errno())}")
        os.close(ruleset)
    for ignored_by_python in (_signal.SIGPIPE, _signal.SIGXFSZ):
        _signal.signal(ignored_by_python, _signal.SIG_DFL)
    os.execvp(command[0], command)


def _reap(ruleset: int, command: list[str], lifeline: int) -> int:
    """Run the command until it ends or `lifeline` closes, then end what is left. Gives a shell's exit status."""
    os.setpgid(0, 0)
    _libc.prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    wakes, waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    _signal.signal(_signal.SIGCHLD, lambda *_: None)
    _signal.set_wakeup_fd(waker)
    if not (child := os.fork()):
        try:
            _become_the_command(ruleset, command)
        except OSError as error:
            print(f"rondel: {error}", file=sys.stderr, flush=True)
        os._exit(126)
    code = None
    while code is None and lifeline not in select.select([lifeline, wakes], [], [])[0]:
        os.read(wakes, 1024)
        while code is None and (ended := os.waitpid(-1, os.WNOHANG))[0]:
            code = os.waitstatus_to_exitcode(ended[1]) if ended[0] == child else None
    _end_descendants()
    return 137 if code is None else code if code >= 0 else 128 - code


def _end_descendants() -> None:
    """Kill this process's children. Their children then become its own, so go on until there is none."""
    while True:
        try:
            os.waitpid(-1, os.WNOHANG)
        except ChildProcessError:
            return
        children = [
            int(name) for name in os.listdir("/proc") if name.isdigit() and _parent_of(name) == os.getpid()
        ]
        for child in children:
            os.kill(child, _signal.SIGKILL)
        for child in children:
            os.waitpid(child, 0)


def _parent_of(process: str) -> int | None:
    try:
        with open(f"/proc/{process}/stat", "rb") as file:
            return int(file.read().rpartition(b")")[2].split()[1])
    except (OSError, IndexError):
        return None


def main(ruleset: int, scratch: str, command: list[str]) -> None:
    lifeline, held = os.pipe()
    if reaper := os.fork():
        code = os.waitstatus_to_exitcode(os.waitpid(reaper, 0)[1])
        os._exit(code if code >= 0 else 128 - code)
    os.close(held)
    code = _reap(ruleset, command, lifeline)
    if select.select([lifeline], [], [], 0)[0]:  # The worker may be dead, and then nobody else would tidy up.
        import shutil

        shutil.rmtree(scratch, ignore_errors=True)
    os._exit(code)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2], sys.argv[3:])
