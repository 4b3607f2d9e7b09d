"""The process's limit on open files. Each request in flight needs one, and macOS allows 256 by default."""

from __future__ import annotations

import asyncio
import errno
import os
import resource
from contextlib import suppress

from rondel_core.logs import log

_WANTED = 10_240  # The most that macOS grants.
_KEPT_BACK = 160
"""How many open files are reserved for the store, Temporal's connections, imports and idle connections."""


class Connections:
    """Limits the requests in flight, so that the process does not run out of open files. Further requests
    wait.
    """

    def __init__(self) -> None:
        _raise_limit()
        self._most = max(_limit() - _KEPT_BACK, _limit() // 8)
        self._free = asyncio.Semaphore(self._most)
        self._has_warned = False

    async def __aenter__(self) -> None:
        if self._free.locked() and not self._has_warned:
            self._has_warned = True
            log.warning(
                f"Only {self._most:,} requests are sent at once, since this process may have only "
                f"{_limit():,} files open. Raise `ulimit -n` to send more."
            )
        await self._free.acquire()

    async def __aexit__(self, *exception: object) -> None:
        self._free.release()


def _raise_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _WANTED if hard == resource.RLIM_INFINITY else min(_WANTED, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def is_out_of_files() -> bool:
    try:
        os.close(os.open(os.devnull, os.O_RDONLY))
    except OSError as error:
        return error.errno in (errno.EMFILE, errno.ENFILE)
    return False


def out_of_files_message() -> str:
    return f"This process may have only {_limit():,} files open. Raise `ulimit -n`, or lower `concurrency`."


def _limit() -> int:
    soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return _WANTED if soft == resource.RLIM_INFINITY else soft
