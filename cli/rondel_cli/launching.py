"""Starting the processes of `background.py`."""

from __future__ import annotations

import asyncio
import subprocess
import sys
import time
from collections.abc import Sequence

from rondel_client.service import Service
from rondel_core.private_files import private_folder

_SECONDS_TO_START = 30


async def send_to_background(service: Service, run_id: str, modules: Sequence[str]) -> None:
    """Start a guard for the run, and return once its worker has the run."""
    run = service.queries.row(run_id)
    if run.ended:
        return
    log = service.settings.home / "logs" / f"{run.id}.{run.stamp}.log"
    private_folder(log.parent)
    await service.control.note_log(run_id, log)
    with log.open("ab") as output:
        start_process("guard", [run_id, str(log), *modules], output.fileno())
    give_up = time.monotonic() + _SECONDS_TO_START
    while time.monotonic() < give_up and not (run.ended or service.queries.has_a_worker(run)):
        await asyncio.sleep(0.05)
        run = service.queries.row(run_id)


def start_process(role: str, arguments: Sequence[str], output: int = 1) -> subprocess.Popen[bytes]:
    # `-P` keeps a file in the user's folder from being imported in place of one of Python's own.
    command = [sys.executable, "-P", "-m", "rondel_cli.background", role, *arguments]
    return subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
    )
