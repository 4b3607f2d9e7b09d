"""Calling asynchronous code from ordinary code, even from inside a running event loop."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import AsyncIterator, Awaitable, Iterator
from typing import TypeVar

Result = TypeVar("Result")
_UNWIND_SECONDS = 10


class Portal:
    """An event loop on a thread of its own."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="rondel-loop", daemon=True)
        self._thread.start()

    def call(self, work: Awaitable[Result]) -> Result:
        """On Ctrl-C the work is cancelled, and given time to put its affairs in order."""
        unwound = threading.Event()

        async def run() -> Result:
            try:
                return await work
            finally:
                unwound.set()

        future = asyncio.run_coroutine_threadsafe(run(), self._loop)
        try:
            return future.result()
        except BaseException:
            if future.cancel():
                unwound.wait(_UNWIND_SECONDS)
            raise

    def iterate(self, source: AsyncIterator[Result]) -> Iterator[Result]:
        while True:
            try:
                yield self.call(anext(source))
            except StopAsyncIteration:
                return

    def close(self) -> None:
        self.call(self._loop.shutdown_asyncgens())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
