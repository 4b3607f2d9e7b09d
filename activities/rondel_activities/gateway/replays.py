"""Matching a program's calls to its recorded ones, and giving them back in their first order.

A call is known by its digest, and by how many like it came before it. Among equal calls, a task or a thread
gets the record that it made itself. Replies are given back in the order in which they first arrived, so code
that takes whichever reply comes first takes the same one again.
"""

from __future__ import annotations

import asyncio
import itertools
import math
import time
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass

from rondel_core.strands import Strand
from rondel_store.runs.exchanges import EXCUSED, Exchange, Slot

_SECONDS_FOR_STRAGGLERS = 2
_SECONDS_TO_KEEP_THE_ORDER = 10
_SECONDS_BETWEEN_LOOKS = 0.1


@dataclass(frozen=True)
class Origin:
    """Where in a step's code a call comes from."""

    strand: Strand
    within: tuple[str, ...]
    """The ids of the marked functions' calls around it."""
    may_wait: bool
    """False for a blocking call on an event loop. The tasks that it would wait for could not run."""


class Replays:
    def __init__(self, records: Iterable[Exchange], sent_before: set[str]) -> None:
        records = sorted(records, key=lambda each: each.position)
        self.recorded = {each.slot: each for each in records if each.state != "dropped"}
        self.this_pass = max([0, *(each.used_in for each in records)]) + 1
        self.positions = itertools.count(records[-1].position + 1 if records else 1)
        self.latest_heard = 0
        """The highest position among the replies and the results of functions that this pass has been given."""
        self._sent_before = sent_before
        self._used: defaultdict[str, set[int]] = defaultdict(set)
        self._lowest_unused: dict[str, int] = {}
        self._untaken: defaultdict[str, OrderedDict[Slot, Exchange]] = defaultdict(OrderedDict)
        for each in sorted(records, key=lambda each: each.slot):
            self._used[each.slot.digest].add(each.slot.occurrence)
            if each.state != "dropped":
                self._untaken[each.slot.digest][each.slot] = each
        # A reply that was not used in or after the last pass that made a call belongs to an earlier version of
        # the program. A side effect has happened whatever the version, so it is expected until it is excused.
        paying = max((each.made_in for each in self.recorded.values()), default=0)
        self.expected = {
            slot: each
            for slot, each in self.recorded.items()
            if (each.used_in >= paying if each.turn else each.used_in != EXCUSED and each.state != "again")
        }
        """The records that the program should ask for, and has not yet."""
        self._unplayed = OrderedDict((slot, each) for slot, each in self.expected.items() if each.strand)
        self._progress, self._progressed_at = asyncio.Event(), 0.0

    async def take(self, digest: str, origin: Origin | None) -> Slot:
        """Give a call its slot: that of a record which fits it, or else a new one."""
        untaken, name = self._untaken[digest], origin and origin.strand.name
        slot = next((slot for slot, each in untaken.items() if not name or each.strand in (name, None)), None)
        if slot is None and untaken and origin:
            # The equal calls on record were made by other strands, which have the first claim to them.
            await self._wait_for_others(
                origin, lambda: (each for each in untaken.values() if each.slot in self._unplayed)
            )
            slot = next(iter(untaken), None)
        slot = slot or self.new_slot(digest)
        untaken.pop(slot, None)
        self.expected.pop(slot, None)
        self._note_progress()
        return slot

    def new_slot(self, digest: str) -> Slot:
        used = self._used[digest]
        occurrence = next(n for n in itertools.count(self._lowest_unused.get(digest, 0)) if n not in used)
        self._lowest_unused[digest] = occurrence + 1
        used.add(occurrence)
        return Slot(digest, occurrence)

    def give_back(self, slot: Slot) -> None:
        """Free the slot of a failed call, so that the program's next identical request takes the same slot."""
        self._used[slot.digest].discard(slot.occurrence)
        self._lowest_unused[slot.digest] = min(slot.occurrence, self._lowest_unused[slot.digest])

    def pass_over(self, slot: Slot, *, as_taken: bool) -> None:
        """Stop expecting a record. With `as_taken`, no later call can have it either."""
        self.expected.pop(slot, None)
        if as_taken:
            self._untaken[slot.digest].pop(slot, None)
        self.played(slot)

    def played(self, slot: Slot) -> None:
        """Note that the program has been given this record, so that the next one may follow."""
        self._unplayed.pop(slot, None)
        self._note_progress()

    async def turn_of(self, record: Exchange | None, origin: Origin | None) -> None:
        """Wait until the records before this one have been played. A new call comes after them all."""
        position = record.position if record else math.inf
        if origin:
            await self._wait_for_others(
                origin,
                lambda: itertools.takewhile(lambda each: each.position < position, self._unplayed.values()),
            )

    async def hand_over(self, record: Exchange, origin: Origin | None) -> None:
        """Wait for the turn of a reply or a result that the code is about to be given."""
        await self.turn_of(record, origin)
        self.latest_heard = max(self.latest_heard, record.position)

    async def hold_back(self, record: Exchange, given_up: asyncio.Future[None] | None = None) -> None:
        """Keep the code waiting for a call that it gave up before, so that it gives up again and takes the same path.

        If it waits clearly longer this time, its timeout has been changed, and the call may go on.
        """
        self.played(record.slot)
        seconds = (record.gave_up_after or 0) * 1.25 + _SECONDS_FOR_STRAGGLERS
        await (asyncio.wait([given_up], timeout=seconds) if given_up else asyncio.sleep(seconds))

    async def left_behind(self, origin: Origin) -> list[Exchange]:
        """The records of functions and waits that the program has gone past without asking for them."""
        await self.turn_of(None, origin)
        if origin.may_wait and any(each.is_effect and not each.strand for each in self.expected.values()):
            await self.left_out()
        strand = origin.strand
        return [each for each in self.expected.values() if not (each.turn or strand.runs_beside(each.strand))]

    def has_twins(self, slot: Slot) -> bool:
        return len(self._used[slot.digest]) > 1

    def may_differ(self, slot: Slot) -> bool:
        """Whether a request with no record may mean that the program has changed.

        A request that was sent before does not: it was in flight at a crash, or was refused.
        """
        return bool(self.expected) and str(slot) not in self._sent_before

    async def left_out(self) -> Exchange | None:
        """The first record that the program has not asked for, once its other threads have had time to."""
        await self._wait_while(lambda: bool(self.expected), _SECONDS_FOR_STRAGGLERS)
        return self.first_left_out()

    def first_left_out(self) -> Exchange | None:
        return next(iter(self.expected.values()), None)

    async def _wait_for_others(self, origin: Origin, records: Callable[[], Iterable[Exchange]]) -> None:
        """Wait while any of `records` belongs to a strand that may still ask for it.

        If the replay stands still for long, the program no longer does what it did, and the order is given up.
        """

        def is_ahead() -> bool:
            return any(origin.strand.runs_beside(each.strand) for each in records())

        if origin.may_wait and not await self._wait_while(is_ahead, _SECONDS_TO_KEEP_THE_ORDER):
            self._unplayed.clear()

    async def _wait_while(self, holds: Callable[[], bool], patience: float) -> bool:
        """Returns False if `holds` is still true after `patience` seconds in which no record was asked for."""
        began = time.monotonic()
        while holds():
            if time.monotonic() - max(began, self._progressed_at) > patience:
                return False
            self._progress.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(_SECONDS_BETWEEN_LOOKS):
                    await self._progress.wait()
        return True

    def _note_progress(self) -> None:
        self._progressed_at = time.monotonic()
        self._progress.set()
