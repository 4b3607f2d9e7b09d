"""How far a `for_each` has got."""

from __future__ import annotations

from datetime import timedelta

from rondel_client.models import Event, Items
from rondel_core.messages.endings import SHORTFALLS

_LINE_SECONDS = 2


class BatchProgress:
    def __init__(self, path: str, total: int, so_far: Items | None, began: float) -> None:
        self.path, self.total = path, total
        self._passed, self._failed = (so_far.passed, so_far.failed) if so_far else (0, 0)
        self._began = self._now = self._said_at = began
        self._done_here = 0

    def count(self, event: Event) -> bool:
        """Whether it is time for another line."""
        if event.data["stop_reason"] in SHORTFALLS:
            self._failed += 1
        else:
            self._passed += 1
        self._done_here += 1
        self._now = event.at.timestamp()
        if due := self._now - self._said_at >= _LINE_SECONDS or not self._left:
            self._said_at = self._now
        return due

    def __str__(self) -> str:
        counts = f"{self.path}: {self._passed:,} passed, {self._failed:,} failed, {self._left:,} left"
        if not (self._done_here and self._left):
            return counts
        return f"{counts} · about {timedelta(seconds=round((self._now - self._began) / self._done_here * self._left))} to go"

    @property
    def _left(self) -> int:
        return max(0, self.total - self._passed - self._failed)
