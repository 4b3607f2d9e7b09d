"""Letting one timing run at a time on a host, across the runs and the workers that share a home."""

from __future__ import annotations

import asyncio
import fcntl
import hashlib
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import IO

from rondel_core.private_files import private_folder

INSIDE_A_TIMING = "RONDEL_INSIDE_A_TIMING"
"""Set for a command that has the turn. A run that it starts must not wait for that turn."""
_POLL_SECONDS = 0.03


@asynccontextmanager
async def turn_to_time(home: Path, owner: str) -> AsyncIterator[None]:
    """Wait until nobody but `owner` is being timed, and hold the turn.

    The steps of one sample have one owner, so they can run together, as a server and its client must. Each owner
    has a file, which its steps lock. The kernel frees the lock of a process that dies.
    """
    if INSIDE_A_TIMING in os.environ:
        yield
        return
    private_folder(folder := home / "timings")
    while (held := _take(folder, hashlib.sha256(owner.encode()).hexdigest()[:16])) is None:
        await asyncio.sleep(_POLL_SECONDS)
    with held:
        yield


def _take(folder: Path, name: str) -> IO[str] | None:
    with (folder / "gate").open("w") as gate:
        if not _try_to_lock(gate):
            return None
        for other in folder.glob("*.turn"):
            if other.stem != name:
                with other.open() as file:
                    if not _try_to_lock(file):
                        return None
                other.unlink()
        held = (folder / f"{name}.turn").open("w")
        fcntl.flock(held, fcntl.LOCK_SH)
        return held


def _try_to_lock(file: IO[str]) -> bool:
    """Lock the file, unless somebody else has it."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
