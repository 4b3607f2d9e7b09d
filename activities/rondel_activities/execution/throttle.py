"""How many calls this worker keeps open to one provider.

With no limit set, it learns one from a 429: as many as the provider was accepting. It tries one more
after each 40 answers, and doubles after each quiet half minute.
"""

from __future__ import annotations

import asyncio
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

_ANSWERS_A_STEP = 40
_QUIET_SECONDS = 30


class Throttle:
    def __init__(self) -> None:
        self._open = 0
        self._sent = 0
        self._learnt: float | None = None
        self._changed_at = 0.0
        self._waiting: deque[asyncio.Future[None]] = deque()
        self.configured: int | None = None

    async def __aenter__(self) -> None:
        """Wait for a free place. Calls get their places in the order of their arrival."""
        turn = asyncio.get_running_loop().create_future()
        self._waiting.append(turn)
        self._admit()
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled():
                self._leave()
            raise

    async def __aexit__(self, *exception: object) -> None:
        self._leave()

    def _leave(self) -> None:
        self._open -= 1
        self._admit()

    @contextmanager
    def sending(self) -> Iterator[None]:
        self._sent += 1
        try:
            yield
        finally:
            self._sent -= 1

    def answered(self) -> None:
        if self._learnt is not None:
            self._learnt += 1 / _ANSWERS_A_STEP

    def refused(self) -> None:
        """After a 429, lower the limit to the number of requests that are still in flight.

        Call this after leaving `sending`, so that the refused request is not counted.
        """
        self._learnt, self._changed_at = max(1, self._sent), time.monotonic()

    def _admit(self) -> None:
        if self._learnt is not None and time.monotonic() - self._changed_at > _QUIET_SECONDS:
            self._learnt, self._changed_at = (
                self._learnt * 2 if self._learnt < 256 else None,
                time.monotonic(),
            )
        limit = min(self.configured or float("inf"), self._learnt or float("inf"))
        while self._waiting and self._open + 1 <= limit:
            if not (turn := self._waiting.popleft()).done():
                self._open += 1
                turn.set_result(None)
