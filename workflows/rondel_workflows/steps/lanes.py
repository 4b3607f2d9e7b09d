"""Running the branches of a fan-out, some at a time.

When one branch fails, no new one starts. Those already started run to their end, so their work is kept
and billed, and then the step fails.

A branch that waits for a provider's batch keeps its lane, unless the branches are free to pass each other. It is
then shelved in the store, and its lane takes the next. Once every branch has ended or waits, so does the fan-out.
If another branch is held up for long, as by an approval, those that wait for batches go on without it.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace

from temporalio import workflow

from rondel_core.limits import LANES_AFTER_A_BATCH
from rondel_workflows.interpreter.interruptions import Failed, Halted, Parked, Suspended
from rondel_workflows.interpreter.place import Place
from rondel_workflows.interpreter.state import Frame, Variables, Waiting
from rondel_workflows.interpreter.walker import Visit

Branch = Callable[[int, Frame, Place], Awaitable[None]]
_STOPS = (Halted, Failed, Suspended)
_MOST_SHELVED = 50_000


async def in_lanes(visit: Visit, count: int, width: int, run: Branch, *, are_free: bool = False) -> None:
    """Run branches `0..count`, at most `width` at once. Only the open ones are in the frame."""
    if are_free and visit.effects.batch_round:
        width = max(width, LANES_AFTER_A_BATCH)
    await _Lanes(visit, count, min(width, count), run, are_free=are_free).run()


class _Lanes:
    def __init__(self, visit: Visit, count: int, lanes: int, run: Branch, *, are_free: bool) -> None:
        self._visit, self._frame, self._effects = visit, visit.frame, visit.effects
        self._count, self._lanes, self._run, self._are_free = count, lanes, run, are_free
        self._reopened = sorted(visit.frame.open)
        self._stops: list[Exception] = []
        self._failed: list[int] = []
        self._holds_a_lane = False
        self._busy = 0
        """How many lanes have not ended, and do not wait for a batch."""
        around = visit.place
        self._place = replace(
            around, abandoned=(*around.abandoned, self._is_abandoned), width=around.width * max(1, lanes)
        )

    async def run(self) -> None:
        frame = self._frame
        if (waiting := frame.waiting) and waiting.batch_round != self._effects.batch_round:
            waiting.due = sorted(waiting.due + waiting.shelved, reverse=True)
            waiting.due_later, waiting.roomless = waiting.due_later + waiting.roomless, []
            waiting.batch_round, waiting.shelved, waiting.has_no_room = self._effects.batch_round, [], False
        if waiting and waiting.due_later:
            # A budget is short, so the branches that have answers take what they need of it first.
            await self._run_lanes()
            if not (waiting.due or self._reopened):
                waiting.due, waiting.due_later = sorted(waiting.due_later, reverse=True), []
        await self._run_lanes()
        ending = await self._ending()
        # A branch's divergence from a fork's original is not passed up while the fan-out will be entered again.
        # The branches that are still to open would inherit it, and reuse nothing.
        if not isinstance(ending, Suspended | Parked):
            self._place.variables.diverged |= frame.diverged
        if ending:
            raise ending

    async def _run_lanes(self) -> None:
        self._busy = self._lanes
        if self._lanes == 1:
            await self._lane()
        elif self._lanes:
            await asyncio.gather(*(self._lane() for _ in range(self._lanes)))

    async def _lane(self) -> None:
        try:
            while (index := await self._next()) is not None and await self._run_branch(index):
                pass
            if self._lanes > 1:
                await self._effects.flush()
        except _STOPS as stop:
            self._stops.append(stop)
        finally:
            self._busy -= 1

    async def _next(self) -> int | None:
        """Open the branch that a free lane should take, if there is one."""
        frame, waiting = self._frame, self._frame.waiting
        if self._reopened:
            return self._reopened.pop(0)
        if waiting and waiting.due and all(map(self._can_wait, self._stops)):
            index, piece = waiting.due.pop()
            frame.open[index] = await self._effects.unshelve(piece)
            return index
        is_full = waiting and (
            waiting.has_no_room
            or waiting.due_later
            or waiting.failure
            or len(waiting.shelved) >= _MOST_SHELVED
        )
        if self._stops or is_full or frame.index >= self._count:
            return None
        frame.open[index := frame.index], frame.index = Frame(), frame.index + 1
        return index

    async def _run_branch(self, index: int) -> bool:
        """Returns whether the lane can take another branch."""
        frame, around, branch = self._frame, self._place.variables, self._frame.open[index]
        branch.variables = branch.variables or Variables(last=around.last, diverged=around.diverged)
        try:
            await self._run(index, branch, self._place.in_branch(branch.variables))
        except Parked as parked:
            if not self._are_free and await self._waits_in_its_lane():
                self._reopened.insert(0, index)
                return True
            waiting = frame.waiting = frame.waiting or Waiting(self._effects.batch_round)
            waiting.has_no_room |= parked.has_no_room
            self._holds_a_lane |= not self._are_free
            if self._are_free:
                await self._shelve(index, waiting.roomless if parked.has_no_room else waiting.shelved)
            return self._are_free
        except _STOPS as stop:
            self._stops.append(stop)
            self._failed += [index] if isinstance(stop, Failed) else []
            return bool(frame.waiting and self._are_free) and self._can_wait(stop)
        frame.diverged |= branch.variables.diverged
        del frame.open[index]
        return True

    async def _waits_in_its_lane(self) -> bool:
        """Wait for the batches here if other lanes are held up. False once they have all ended or wait too."""
        effects, seen = self._effects, self._effects.wakes

        def all_wait() -> bool:
            return not self._busy or self._holds_a_lane

        self._busy -= 1
        try:
            if not all_wait():
                await workflow.wait_condition(
                    lambda: all_wait() or not effects.activities_open or effects.wakes > seen
                )
            if not all_wait():
                await effects.wait_for_batches(unless=all_wait)
            return not all_wait()
        finally:
            self._busy += 1

    async def _shelve(self, index: int, shelf: list[tuple[int, int]]) -> None:
        shelf.append((index, await self._effects.shelve(self._frame.open[index])))
        del self._frame.open[index]

    async def _ending(self) -> Exception | None:
        frame, ending = self._frame, min(self._stops, key=_precedence, default=None)
        if (waiting := frame.waiting) is None:
            return ending
        is_suspended = any(isinstance(stop, Suspended) for stop in self._stops)
        if (ending is None or isinstance(ending, Suspended) or self._can_wait(ending)) and (
            is_suspended or self._holds_a_lane or waiting.shelved or waiting.roomless
        ):
            # The branches that failed are put aside, or each new round would try them again.
            waiting.failure = waiting.failure or (ending.failure if isinstance(ending, Failed) else None)
            for index in self._failed:
                await self._shelve(index, waiting.failed)
            return Suspended() if is_suspended else Parked(has_no_room=waiting.has_no_room)
        failure, waiting.failure = waiting.failure, None
        waiting.due, waiting.failed = waiting.due + waiting.failed, []
        return Failed(failure) if failure and (ending is None or self._can_wait(ending)) else ending

    def _can_wait(self, stop: Exception) -> bool:
        """Whether the branches that are in batches should end before this stop takes effect."""
        return isinstance(stop, Failed) and not (stop.failure.of_run or self._visit.node.loop.fail_fast)

    def _is_abandoned(self) -> bool:
        fails_fast = self._visit.node.loop.fail_fast
        return any(
            isinstance(stop, Halted) or (isinstance(stop, Failed) and fails_fast) for stop in self._stops
        )


def _precedence(stop: Exception) -> tuple[int, bool]:
    """The sort key that picks which branch's exception is raised.

    A failure of the whole run comes before an item's, or an `on_error` around the loop would pass over both.
    """
    return _STOPS.index(type(stop)), not (isinstance(stop, Failed) and stop.failure.of_run)
