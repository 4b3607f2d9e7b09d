"""Calling asynchronous code from ordinary code, even from inside a running event loop."""

from __future__ import annotations

import asyncio
import os
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import wait
from contextlib import ExitStack, suppress
from typing import TypeVar

from anyio.from_thread import start_blocking_portal

from rondel_core.event_loop import new_loop

Result = TypeVar("Result")
_UNWIND_SECONDS = 10


def at_exit(close: Callable[[], None]) -> None:
    """Have `close` called when the program exits, before Python stops its thread pools.

    `atexit` would call it too late, because closing needs those pools.
    """
    # Exit hooks run in reverse order. This import registers the pools' hook first, so it runs after `close`.
    import concurrent.futures.thread  # noqa: F401

    threading._register_atexit(close)  # type: ignore[attr-defined]


class Portal:
    """An event loop on a thread of its own, on which other threads can run coroutines.

    If a caller is interrupted, its coroutine is cancelled, and the caller waits for the clean-up.
    """

    def __init__(self) -> None:
        self._running = ExitStack()
        self._portal = self._running.enter_context(
            start_blocking_portal(name="rondel-loop", backend_options={"loop_factory": new_loop})
        )
        self.loop = self._portal.call(asyncio.get_running_loop)
        _open.add(self)

    def call(self, work: Awaitable[Result]) -> Result:
        interrupted = asyncio.Event()
        done = self._portal.start_task_soon(_await_unless_interrupted, interrupted, work)
        try:
            return done.result()
        finally:
            self.loop.call_soon_threadsafe(interrupted.set)
            wait([done], _UNWIND_SECONDS)

    async def call_async(self, work: Awaitable[Result]) -> Result:
        """As `call`, from another event loop."""
        interrupted = asyncio.Event()
        done = asyncio.wrap_future(self._portal.start_task_soon(_await_unless_interrupted, interrupted, work))
        try:
            return await asyncio.shield(done)
        finally:
            self.loop.call_soon_threadsafe(interrupted.set)
            await asyncio.wait([done], timeout=_UNWIND_SECONDS)

    def iterate(self, source: AsyncIterator[Result]) -> Iterator[Result]:
        with suppress(StopAsyncIteration):
            while True:
                yield self.call(anext(source))

    def close(self) -> None:
        if self in _open:
            _open.remove(self)
            self._portal.call(self._portal.stop, True)
            self._running.close()


_open: set[Portal] = set()


def _close_the_rest() -> None:
    """Close every portal that is still open when the program exits.

    If that were left to the garbage collector, anyio would wait for ever for a thread that Python has already
    stopped.
    """
    for portal in list(_open):
        portal.close()


# Exit hooks run in reverse order. Rondel registers this hook first, so it runs after the hooks that still use
# a portal.
at_exit(_close_the_rest)
# A forked child process has none of the portals' threads, so it must not try to close the portals.
os.register_at_fork(after_in_child=_open.clear)


async def _await_unless_interrupted(interrupted: asyncio.Event, work: Awaitable[Result]) -> Result:
    """Await `work`. If `interrupted` is set first, cancel the work and raise `InterruptedError`.

    The work runs in a plain asyncio task, because anyio's cancellation would also cancel every `await` in the
    work's clean-up.
    """
    task, waiting = asyncio.ensure_future(work), asyncio.create_task(interrupted.wait())
    waiting.add_done_callback(lambda _: task.cancel())
    await asyncio.wait([task])
    if task.cancelled():
        raise InterruptedError
    return task.result()
