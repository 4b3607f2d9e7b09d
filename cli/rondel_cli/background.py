"""`--background`: two processes that see a run through, with no terminal.

The *worker* works on the run. The *guard* starts it, and starts it again if it dies. The worker does the same
for the guard, so one kill ends neither for long. Each holds a lock on a file while it lives, and both end with
the run.
"""

from __future__ import annotations

import asyncio
import fcntl
import os
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from rondel_cli.launching import start_process
from rondel_client.display.terminal import say
from rondel_core.errors import RondelError, UnavailableError
from rondel_formats.settings_files import load_settings
from rondel_worker.runner import Runner

_MOST_QUICK_DEATHS = 5
_QUICK_SECONDS = 60


def _takes_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _guard(run_id: str, log: Path, arguments: Sequence[str]) -> None:
    if not _takes_lock(os.open(log, os.O_RDONLY)):
        return  # The run has a guard.
    settings, workers_lock = load_settings(), log.with_suffix(".lock")
    service = Runner(settings).service
    quick_deaths, turns_before = 0, -1
    while True:
        with workers_lock.open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # A worker that outlived the last guard still holds it.
        try:
            run = service.queries.status(run_id, brief=True)
        except UnavailableError:
            time.sleep(5)
            continue
        if run.ended_at:
            break
        quick_deaths, turns_before = quick_deaths if run.turns == turns_before else 0, run.turns
        if quick_deaths >= _MOST_QUICK_DEATHS:
            message = f"Its process ended {quick_deaths} times in a row, soon after starting. See {log}."
            asyncio.run(service.control.give_up(run_id, "KEEPS_CRASHING", message))
            break
        time.sleep(2**quick_deaths // 2)
        began, code = time.monotonic(), start_process("worker", arguments).wait()
        quick_deaths = quick_deaths + 1 if time.monotonic() - began < _QUICK_SECONDS else 0
        if code < 0:
            say(f"The run's process was killed by signal {-code}.")
    workers_lock.unlink(missing_ok=True)


def _keep_a_guard(log: Path, arguments: Sequence[str]) -> None:
    descriptor = os.open(log, os.O_RDONLY)
    while True:
        time.sleep(0.5)
        if _takes_lock(descriptor):
            fcntl.flock(descriptor, fcntl.LOCK_UN)
            start_process("guard", arguments).wait()


def _work(run_id: str, log: Path, modules: list[str], arguments: Sequence[str]) -> int:
    fcntl.flock(os.open(log.with_suffix(".lock"), os.O_CREAT | os.O_WRONLY, 0o600), fcntl.LOCK_EX)
    threading.Thread(target=_keep_a_guard, args=(log, arguments), daemon=True).start()
    from rondel_cli.foreground import Foreground
    from rondel_cli.options import load_apps

    command = Foreground(json=False)

    async def work() -> None:
        (await command.runner.host()).note_unattended()
        await command.work(run_id)

    try:
        load_apps(modules)
        command.adopt(run_id)
        return command.finish(command.run_until_done_or_signal(work))
    except RondelError as error:
        say(f"error: {error.message}")
        return 1


if __name__ == "__main__":
    _, role, *given = sys.argv
    if role == "guard":
        _guard(given[0], Path(given[1]), given)
    else:
        sys.exit(_work(given[0], Path(given[1]), given[2:], given))
