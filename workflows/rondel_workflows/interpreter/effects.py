"""Everything that the interpreter asks of the outside world.

Notes wait here for the next activity. A branch never yields between writing a note and starting its
own next activity or flush, so its notes are in the store before it goes on.
"""

from __future__ import annotations

import asyncio
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from typing import Any

from temporalio import workflow
from temporalio.common import RawValue, RetryPolicy

from rondel_core.logs import log
from rondel_core.messages import activities
from rondel_core.messages.activities import Finish, Notes, Order, Outcome, Record, Start, Task
from rondel_core.messages.payloads import as_summary, pack, unpack
from rondel_core.messages.refs import Ref
from rondel_core.messages.skeleton import Node
from rondel_workflows.interpreter.interruptions import Failed, Halted, Suspended
from rondel_workflows.interpreter.place import Place

# Activities count their own attempts and name their own waits, so a crash is never backed off.
_UNTIL_IT_WORKS = RetryPolicy(initial_interval=timedelta(seconds=1), backoff_coefficient=1)
# Long, so that a busy worker or a server outage repeats no call. The lease makes takeover quick.
_HEARTBEAT_TIMEOUT = timedelta(seconds=20)
# Temporal takes a workflow's heartbeats one at a time. Past this width they are spaced out, or they would choke it.
_WIDTH_AT_FULL_BEAT = 200
_NO_LIMIT = timedelta(days=3650)
_LOCAL_TIMEOUT = timedelta(minutes=10)
_LARGEST_HISTORY_BYTES = 16 * 1024 * 1024
_NARROW = 100
_MISSES_THAT_END_A_WALK = 64


class Effects:
    def __init__(self, start: Start, version: int) -> None:
        self._start = start
        self.version = version
        self.notes = Notes()
        self.recorded = start.recorded
        self.running: dict[str, str] = {}
        self._misses = 0
        self._activities = 0
        self._widest = 0
        self._draining = False
        self.advanced = False
        """Whether anything has been finished in this history. Until then, a new one would get no further."""
        self.wakes = 0

    def checkpoint(self) -> None:
        """Called before each step, which is where a branch can stop and be picked up again."""
        # A cancel is not delivered if the activity that it races completes first.
        if workflow.cancellation_reason() is not None:
            raise asyncio.CancelledError
        info = workflow.info()
        # Draining stalls a wide fan-out, so it gets a longer history.
        allowed = self._start.activities_per_history * max(1, self._widest / _NARROW)
        long = info.is_continue_as_new_suggested() and self._widest <= _NARROW
        full = self._activities >= allowed or long
        if (full and self.advanced) or info.get_current_history_size() > _LARGEST_HISTORY_BYTES:
            self._draining = True
            raise Suspended

    async def wait_for_wake(self, path: str, seen: int, seconds: float | None = None) -> None:
        """Wait for a person's answer. `seen` is `wakes` from before the store was last asked."""
        await self.record(waiting=path)
        with suppress(TimeoutError):
            await workflow.wait_condition(lambda: self.wakes > seen or self._draining, timeout=seconds)
        if self._draining:
            raise Suspended

    async def turn(self, node: Node, place: Place, voice: str, reads: list[str], **details: Any) -> Outcome:
        return await self._reusing(
            place, activities.TURN, self._task(node, place, reads, **details), f"{place.label}{voice}"
        )

    async def call(self, node: Node, place: Place, role: str, reads: list[str], **details: Any) -> Outcome:
        summary = f"{place.label}{node.label}" + (f" ({role})" if role != "step" else "")
        return await self._reusing(
            place, activities.CALL, self._task(node, place, reads, role=role, **details), summary
        )

    async def _reusing(self, place: Place, activity: str, task: Task, summary: str) -> Outcome:
        variables = place.variables
        task.may_reuse = self._start.forked and not variables.diverged
        variables.diverged = self._start.forked  # It stays so if this fails.
        outcome = await self._recorded(activity, task, summary)
        variables.diverged = self._start.forked and not outcome.reused
        return outcome

    async def _recorded(self, activity: str, task: Task, summary: str) -> Outcome:
        if self.recorded > 0 and self._misses < _MISSES_THAT_END_A_WALK:
            outcome = await self._local(activities.RECALL, task)
            if not outcome.missing:
                self.recorded -= 1
                self._misses = 0
                return _checked(outcome)
            self._misses += 1
        self.running[task.path] = summary
        self._widest = max(self._widest, len(self.running))
        try:
            return _checked(await _queued(activity, self._with_notes(task), as_summary(summary), task.width))
        finally:
            del self.running[task.path]

    async def evaluate(
        self, node: Node, place: Place, part: str, reads: list[str], **details: Any
    ) -> Outcome:
        return _checked(
            await self._local(activities.EVALUATE, self._task(node, place, reads, part=part, **details))
        )

    async def record(self, **details: Any) -> Outcome:
        return _checked(await self._local(activities.RECORD, Record(*self._run, **details)))

    async def flush(self) -> None:
        if self.notes:
            await self.record()

    async def finish(self, **details: Any) -> None:
        await self._local(activities.FINISH, Finish(*self._run, **details))

    def log(self, event: str, step: str | None = None, iteration: int | None = None, **fields: Any) -> None:
        if not workflow.unsafe.is_replaying():
            log.info(event, run=self._start.run, step=step, iteration=iteration, attempt=None, **fields)

    @property
    def _run(self) -> tuple[str, str, int]:
        return self._start.run, self._start.stamp, self._start.epoch

    def _task(
        self,
        node: Node,
        place: Place,
        reads: list[str],
        part: str = "",
        given: dict[str, Ref] | None = None,
        **details: Any,
    ) -> Task:
        return Task(
            *self._run,
            node=node.index,
            path=place.path,
            part=".".join(filter(None, (place.attempt, part))),
            iteration=place.iteration,
            names=place.read(reads) | (given or {}),
            deadline=place.deadline,
            budgets=list(place.budgets),
            width=place.width,
            **details,
        )

    def _with_notes(self, order: Order) -> RawValue:
        self._activities += 1
        if self.notes:
            self.version += 1
            order, self.notes = replace(order, notes=replace(self.notes, version=self.version)), Notes()
        return pack(order)

    async def _local(self, name: str, order: Order) -> Outcome:
        packed = self._with_notes(order)
        reply = await workflow.execute_local_activity(
            name,
            packed,
            result_type=RawValue,
            start_to_close_timeout=_LOCAL_TIMEOUT,
            retry_policy=_UNTIL_IT_WORKS,
        )
        outcome = unpack(Outcome, reply)
        return await _queued(name, packed) if outcome.elsewhere else outcome


async def _queued(activity: str, order: RawValue, summary: str | None = None, width: int = 1) -> Outcome:
    reply = await workflow.execute_activity(
        activity,
        order,
        result_type=RawValue,
        summary=summary,
        start_to_close_timeout=_NO_LIMIT,
        heartbeat_timeout=_HEARTBEAT_TIMEOUT * max(1, width / _WIDTH_AT_FULL_BEAT),
        retry_policy=_UNTIL_IT_WORKS,
    )
    return unpack(Outcome, reply)


def _checked(outcome: Outcome) -> Outcome:
    if outcome.halt:
        raise Halted(outcome.halt)
    if outcome.failure:
        raise Failed(outcome.failure)
    return outcome
