"""Finding the function that kills its worker, and sparing the work beside it.

A function that was in flight when a worker died is a suspect. Suspects run one at a time, and other work
gives way to them, so that the next death points at one alone:

- after one death, which was most likely no function's doing, other functions give way for 30 s at most;
- after more, they give way until the suspect ends, and so for 30 s do model calls, which a death would waste.
"""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

DEATHS_TO_BLAME = 3
_GIVE_WAY_SECONDS = 30


class _SharedPass:
    """A lock that any number of tasks may share. While it is closed, no new task can take it."""

    def __init__(self) -> None:
        self._holders = 0
        self._open, self._may_proceed = asyncio.Event(), asyncio.Event()
        self._open.set()

    @asynccontextmanager
    async def shared(self) -> AsyncIterator[None]:
        while not self._open.is_set():
            await self._open.wait()
        self._holders += 1
        try:
            yield
        finally:
            self._holders -= 1
            if not self._holders:
                self._may_proceed.set()

    @asynccontextmanager
    async def closed(self, seconds: float | None) -> AsyncIterator[None]:
        """Close the pass to new holders, and wait for the present holders to leave.

        After `seconds` the pass opens again and the wait ends, even if some holders remain.
        """
        self._open.clear()
        timer = asyncio.get_running_loop().call_later(seconds, self._reopen) if seconds else None
        try:
            if self._holders:
                self._may_proceed.clear()
                await self._may_proceed.wait()
            yield
        finally:
            if timer:
                timer.cancel()
            self._reopen()

    def _reopen(self) -> None:
        self._open.set()
        self._may_proceed.set()


class Quarantine:
    def __init__(self) -> None:
        self._functions, self._requests, self._suspect = _SharedPass(), _SharedPass(), asyncio.Lock()
        self.for_request = self._requests.shared

    @asynccontextmanager
    async def for_function(self, deaths: int) -> AsyncIterator[None]:
        async with AsyncExitStack() as held:
            if deaths == 0:
                await held.enter_async_context(self._functions.shared())
            else:
                await held.enter_async_context(self._suspect)
                await held.enter_async_context(
                    self._functions.closed(_GIVE_WAY_SECONDS if deaths == 1 else None)
                )
            if deaths > 1:
                await held.enter_async_context(self._requests.closed(_GIVE_WAY_SECONDS))
            yield
