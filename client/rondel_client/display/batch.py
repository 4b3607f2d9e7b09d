"""The progress line of a `for_each`: how many items have ended, and about how long the rest will take."""

from __future__ import annotations

from collections import Counter
from datetime import timedelta

from rondel_client.models import Event, Items
from rondel_client.queries.phrases import tally

_LINE_SECONDS = 2


class BatchProgress:
    def __init__(self, path: str, total: int, so_far: Items | None, began: float) -> None:
        self.path, self.total = path, total
        self._ended = Counter[str]()
        if so_far:
            self._ended.update(
                passed=so_far.passed - so_far.unchecked, done=so_far.unchecked, failed=so_far.failed
            )
        self._began = self._now = self._said_at = began
        self._done_here = 0

    def count(self, event: Event) -> bool:
        """Count an item that has ended, and return whether another progress line is due."""
        self._ended[event.data["verdict"]] += 1
        self._done_here += 1
        self._now = event.at.timestamp()
        if due := self._now - self._said_at >= _LINE_SECONDS or not self._left:
            self._said_at = self._now
        return due

    def __str__(self) -> str:
        ended = tally(
            self._ended["passed"], self._ended["done"], self._ended["failed"] + self._ended["not_passed"]
        )
        counts = f"{self.path}: {ended}, {self._left:,} left"
        if not (self._done_here and self._left):
            return counts
        return f"{counts} · about {timedelta(seconds=round((self._now - self._began) / self._done_here * self._left))} to go"

    @property
    def _left(self) -> int:
        return max(0, self.total - self._ended.total())
