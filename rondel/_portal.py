"""Calling asynchronous code from ordinary code, even from inside a running event loop."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import Future
from typing import TypeVar

Result = TypeVar("Result")
_UNWIND_SECONDS = 10


def at_exit(close: Callable[[], None]) -> None:
    """`atexit` would be too late: by then Python has stopped the thread pools that closing needs."""
    import concurrent.futures.thread  # noqa: F401  # Its own hook must be the older, to run after this one.

    threading._register_atexit(close)  # type: ignore[attr-defined]


class Portal:
    """An event loop on a thread of its own."""

    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self.loop.run_forever, name="rondel-loop", daemon=True)
        self._thread.start()

    def call(self, work: Awaitable[Result]) -> Result:
        """On Ctrl-C the work is cancelled, and given time to put its affairs in order."""
        unwound = threading.Event()

        async def run() -> Result:
            try:
                return await work
            finally:
                unwound.set()

        future = asyncio.run_coroutine_threadsafe(run(), self.loop)
        try:
            return future.result()
        except BaseException:
            if future.cancel():
                unwound.wait(_UNWIND_SECONDS)
            raise

    async def call_async(self, work: Awaitable[Result]) -> Result:
        """As `call`, from another event loop."""
        unwound: Future[None] = Future()

        async def run() -> Result:
            try:
                return await work
            finally:
                unwound.set_result(None)

        try:
            return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(run(), self.loop))
        except asyncio.CancelledError:
            await asyncio.wait([asyncio.wrap_future(unwound)], timeout=_UNWIND_SECONDS)
            raise

    def iterate(self, source: AsyncIterator[Result]) -> Iterator[Result]:
        while True:
            try:
                yield self.call(anext(source))
            except StopAsyncIteration:
                return

    def close(self) -> None:
        self.call(self.loop.shutdown_asyncgens())
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join()
        self.loop.close()
