"""Warming a provider's prompt cache.

Requests whose prompts start alike wait until the reply to the first request begins, since a cache can be read
only once it is written.
"""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from cachetools import TTLCache

_CACHED_SECONDS = 240
_LONGEST_WAIT = 30


class CacheWarming:
    def __init__(self) -> None:
        self._written: TTLCache[str, asyncio.Event] = TTLCache(4096, _CACHED_SECONDS)

    @asynccontextmanager
    async def in_turn(self, start: str | None) -> AsyncIterator[None]:
        if start is None:
            yield
            return
        is_first = start not in self._written
        written = self._written[start] = self._written.get(start) or asyncio.Event()
        try:
            if not is_first:
                with suppress(TimeoutError):
                    await asyncio.wait_for(written.wait(), _LONGEST_WAIT)
            yield
        finally:
            if is_first:
                written.set()

    def reply_began(self, start: str | None) -> None:
        if start and (written := self._written.get(start)):
            written.set()
