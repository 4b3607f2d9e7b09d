"""Matching a program's requests to its recorded calls. The order of different requests does not matter.

A request is known by its digest, and by how many like it came before it in this pass of the program.
"""

from __future__ import annotations

import asyncio
import itertools
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress

from rondel_store.runs.exchanges import Exchange, Slot

_SECONDS_FOR_STRAGGLERS = 2


class Replays:
    def __init__(self, recorded: Iterable[Exchange], sent_before: set[str], *, replaying: bool) -> None:
        self.recorded = {each.slot: each for each in recorded}
        self.this_pass = max((each.used_in for each in self.recorded.values()), default=0) + 1
        self._sent_before = sent_before
        self._taken: defaultdict[str, set[int]] = defaultdict(set)
        self._lowest_free: dict[str, int] = {}
        self._progress = asyncio.Event()
        # Expect only the records that were used in or after the last pass that paid for a call. Older records
        # belong to an earlier version of the program.
        paying = max((each.made_in for each in self.recorded.values()), default=0)
        self.expected = {slot for slot, each in self.recorded.items() if each.used_in >= paying}
        if not replaying:
            self.pass_over(self.recorded, as_taken=True)

    def take(self, digest: str) -> Slot:
        taken = self._taken[digest]
        occurrence = next(n for n in itertools.count(self._lowest_free.get(digest, 0)) if n not in taken)
        self._lowest_free[digest] = occurrence + 1
        self.pass_over([slot := Slot(digest, occurrence)], as_taken=True)
        return slot

    def give_back(self, slot: Slot) -> None:
        """Free the slot of a failed call, so that the program's next identical request takes the same slot."""
        self._taken[slot.digest].discard(slot.occurrence)
        self._lowest_free[slot.digest] = min(slot.occurrence, self._lowest_free[slot.digest])

    def pass_over(self, slots: Iterable[Slot], *, as_taken: bool) -> None:
        for slot in slots:
            if slot in self.expected:
                self.expected.remove(slot)
                self._progress.set()
            if as_taken:
                self._taken[slot.digest].add(slot.occurrence)

    def has_twins(self, slot: Slot) -> bool:
        return len(self._taken[slot.digest]) > 1

    def may_differ(self, slot: Slot) -> bool:
        """Whether a request with no record may mean that the program has changed.

        A request that was sent before does not: it was in flight at a crash, or was refused.
        """
        return bool(self.expected) and str(slot) not in self._sent_before

    async def left_out(self) -> Exchange | None:
        """The first record that the program has not asked for, once its other threads have had time to."""
        with suppress(TimeoutError):
            while self.expected:
                self._progress.clear()
                await asyncio.wait_for(self._progress.wait(), _SECONDS_FOR_STRAGGLERS)
        return self.first_left_out()

    def first_left_out(self) -> Exchange | None:
        return min(
            (self.recorded[slot] for slot in self.expected), key=lambda each: each.position, default=None
        )
