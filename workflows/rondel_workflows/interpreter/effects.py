"""Everything that the interpreter asks of the outside world.

Notes wait here for the next activity. A branch never yields between writing a note and starting its
own next activity or flush, so its notes are in the store before it goes on.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from typing import Any, TypedDict

from temporalio import workflow
from temporalio.common import RawValue, RetryPolicy

from rondel_core.address import Address
from rondel_core.logs import log
from rondel_core.messages.codec import decode, encode
from rondel_core.messages.endings import Failure, StopReason
from rondel_core.messages.payloads import as_summary
from rondel_core.messages.progress import ProgressNotes
from rondel_core.messages.refs import Ref
from rondel_core.messages.results import (
    EvaluateResult,
    FunctionResult,
    NoResult,
    Recorded,
    RecordResult,
    decode_result,
)
from rondel_core.messages.sealing import Seal, for_result, for_task
from rondel_core.messages.skeleton import Node
from rondel_core.messages.tasks import (
    ActivityTask,
    Check,
    Deadline,
    EvaluateTask,
    FinishTask,
    FunctionTask,
    RecallTask,
    RecordedTask,
    RecordTask,
    Result,
    TurnTask,
)
from rondel_core.messages.verdict import Verdict
from rondel_core.messages.workflow import WorkflowInput
from rondel_workflows.interpreter.interruptions import Failed, Halted, Parked, Suspended
from rondel_workflows.interpreter.place import Place
from rondel_workflows.interpreter.state import Frame

# Activities count their own attempts and name their own waits, so a crash is never backed off.
_UNTIL_IT_WORKS = RetryPolicy(initial_interval=timedelta(seconds=1), backoff_coefficient=1)
# The timeout is long, since Temporal Cloud bills each heartbeat. It is needed only to find a lost task,
# because a dead worker is found sooner by its lease.
_HEARTBEAT_TIMEOUT = timedelta(seconds=40)
# Temporal takes a workflow's heartbeats one at a time. Past this width they are spaced out, or they would choke it.
_WIDTH_AT_FULL_BEAT = 200
_NO_LIMIT = timedelta(days=3650)
_LOCAL_TIMEOUT = timedelta(minutes=10)
_LARGEST_HISTORY_BYTES = 16 * 1024 * 1024
"""The history size at which the workflow continues as new. A position loaded from the store does not count."""
_NARROW = 100
_PIECES_AN_EPOCH = 2**40
_SECONDS_FOR_OTHER_RUNS_BATCHES = 2
_MISSES_THAT_END_A_WALK = 64


class RunFields(TypedDict):
    run: str
    stamp: str
    epoch: int


class StepFields(RunFields):
    node: int
    path: Address
    part: str
    iteration: int | None
    names: dict[str, Ref]
    deadline: Deadline | None


class Effects:
    def __init__(self, start: WorkflowInput, seal: Seal) -> None:
        self._start = start
        self._run = RunFields(run=start.run, stamp=start.stamp, epoch=start.epoch)
        self._seal = seal
        self.tasks = start.tasks
        self.notes = ProgressNotes()
        self.recorded = start.recorded
        self.running: dict[str, str] = {}
        self._misses = 0
        self._activities = 0
        self._widest = 0
        self._loaded_bytes = 0
        self._draining = False
        self.advanced = False
        """Whether any work has finished in this history. Until some has, continuing as new would make no
        progress.
        """
        self.wakes = 0
        self.batch_round = start.batch_round
        self.activities_open = 0

    def checkpoint(self) -> None:
        """Raise if the run is cancelled, or if the history is full and the workflow must continue as new.

        Called before each step, which is where a branch can stop and be picked up again.
        """
        # A cancel is not delivered if the activity that it races completes first.
        if workflow.cancellation_reason() is not None:
            raise asyncio.CancelledError
        if self._is_history_full():
            self._draining = True
            raise Suspended

    def _is_history_full(self) -> bool:
        info = workflow.info()
        # Continuing as new waits for every branch to stop. That stalls a wide fan-out, which therefore gets a
        # longer history.
        allowed = self._start.activities_per_history * max(1, self._widest / _NARROW)
        long = info.is_continue_as_new_suggested() and self._widest <= _NARROW
        full = (self._activities >= allowed or long) and self.advanced
        return full or info.get_current_history_size() > _LARGEST_HISTORY_BYTES + self._loaded_bytes

    async def wait_for_wake(self, path: str, seen: int, seconds: float | None = None) -> None:
        """Wait for a person's answer, or for `seconds`. `seen` is `wakes` from before the store was last asked."""
        await self._record(RecordTask(**self._run, waiting=path))
        with suppress(TimeoutError):
            await workflow.wait_condition(lambda: self.wakes > seen or self._draining, timeout=seconds)
        if self._draining:
            raise Suspended

    def step_fields(
        self, node: Node, place: Place, reads: list[str], part: str = "", given: dict[str, Ref] | None = None
    ) -> StepFields:
        """What every task about a step is told. `given` are names beside those that it `reads`."""
        return StepFields(
            **self._run,
            node=node.index,
            path=place.path,
            part=".".join(filter(None, (place.attempt, part))),
            iteration=place.iteration,
            names=place.read(reads) | (given or {}),
            deadline=place.deadline,
        )

    async def run(self, task: RecordedTask[Recorded], place: Place, label: str) -> Recorded:
        """Get the result of a turn or a function: recall it from an earlier epoch, reuse it in a fork, or run
        it.
        """
        variables = place.variables
        task = replace(task, may_reuse=self._start.forked and not variables.diverged, width=place.width)
        task.budgets, task.held_back = list(place.budgets), place.held_back
        variables.diverged = self._start.forked
        try:
            result = await self._recall(task) or await self._schedule(task, f"{place.label}{label}")
        except Failed as failed:
            variables.diverged &= not failed.failure.inherited
            raise
        variables.diverged = self._start.forked and not result.reused
        return result

    async def call(self, task: FunctionTask, place: Place, node: Node) -> FunctionResult:
        label = node.label if task.role == "step" else f"{node.label} ({task.role})"
        if (bench := place.workbench) is None:
            return await self.run(task, place, label)
        result = await self.run(replace(task, workbench=replace(bench)), place, label)
        bench.files, bench.slowest = result.files or bench.files, max(bench.slowest, result.seconds)
        bench.seconds += result.seconds
        return result

    async def _recall(self, task: RecordedTask[Recorded]) -> Recorded | None:
        if self.recorded <= 0 or self._misses >= _MISSES_THAT_END_A_WALK:
            return None
        recall = RecallTask(**self._run, node=task.node, path=task.path, part=task.part)
        recall.check = task.check if isinstance(task, TurnTask) else None
        found = await self._local(recall, task.result_type)
        if isinstance(found, NoResult) and found.missing:
            self._misses += 1
            return None
        self.recorded -= 1
        self._misses = 0
        return _or_raise(found)

    async def _schedule(self, task: RecordedTask[Recorded], summary: str) -> Recorded:
        self.running[task.path] = summary
        self._widest = max(self._widest, len(self.running))
        try:
            while True:
                wakes_before = self.wakes
                result = await self._send(task, as_summary(summary))
                if isinstance(result, NoResult) and result.parked:
                    self.batch_round = self.batch_round or 1
                    raise Parked(has_no_room=result.parked == "no_room")
                if not (isinstance(result, NoResult) and result.paused):
                    return _or_raise(result)
                await self._until_woken(wakes_before)
        finally:
            del self.running[task.path]

    async def _send(self, task: RecordedTask[Recorded], summary: str) -> Recorded | NoResult:
        # With batches, most turns only store a request or read an answer, which a local activity does for less.
        if (self._start.local_turns or self.batch_round) and isinstance(task, TurnTask):
            return await self._local(task, task.result_type, summary, task.width)
        reply = await self._queued(task.activity, self._with_notes(task), summary, task.width)
        return decode_result(task.result_type, reply)

    async def _until_woken(self, wakes_before: int, unless: Callable[[], bool] = lambda: False) -> None:
        """Wait for the next wake signal. No timer or activity is used, so a paused run's history does not
        grow.
        """
        await workflow.wait_condition(lambda: self.wakes > wakes_before or unless())

    async def wait_for_batches(self, unless: Callable[[], bool] = lambda: False) -> None:
        """Have the run's gathered requests sent, and wait until all its batches have ended, or `unless` holds."""
        seen, has_waited = self.wakes, False
        while (await self._record(RecordTask(**self._run, send_batches=True))).awaits_batches:
            await self._until_woken(seen, unless)
            if unless():
                return
            seen, has_waited = self.wakes, True
        if not has_waited:  # Another run's batches may hold a budget that this run shares.
            await workflow.sleep(_SECONDS_FOR_OTHER_RUNS_BATCHES)
        self.batch_round, self.advanced = self.batch_round + 1, True

    async def shelve(self, frame: Frame) -> int:
        """Put a waiting branch's frame in the store, so that it takes no memory. Gives the number of that piece."""
        number = self._start.epoch * _PIECES_AN_EPOCH + self.tasks
        await self.save_piece(number, encode(frame).decode())
        self.advanced = True
        return number

    async def unshelve(self, number: int) -> Frame:
        return decode(Frame, (await self._record(RecordTask(**self._run, load_piece=number))).piece)

    async def evaluate(
        self, node: Node, place: Place, part: str, reads: list[str], check: Check | None = None
    ) -> EvaluateResult:
        task = EvaluateTask(**self.step_fields(node, place, reads, part), check=check)
        return _or_raise(await self._local(task, EvaluateResult))

    async def keep_failures(self, path: str) -> None:
        await self._record(RecordTask(**self._run, keep_failures=path))

    async def forget_failures(self, path: str) -> None:
        await self._record(RecordTask(**self._run, forget_failures=path))

    async def collect(self, loop: str, length: int) -> Ref:
        return (await self._record(RecordTask(**self._run, collect=(loop, length)))).value

    async def clock(self, path: str, *, is_budget: bool) -> float:
        """The time at which the step's timeout or time budget began.

        The store keeps that time, so a new epoch does not restart the clock.
        """
        return (await self._record(RecordTask(**self._run, clock=(path, is_budget)))).began_at

    async def save_piece(self, number: int, piece: str) -> None:
        await self._record(RecordTask(**self._run, save_piece=(number, piece)))

    async def load_piece(self, number: int) -> str:
        """Load one piece of the interpreter's position from the store.

        This is a regular activity. Local activities report their results in one message, which all the pieces
        would not fit.
        """
        task = RecordTask(**self._run, load_piece=number)
        reply = await self._queued(task.activity, self._with_notes(task))
        self._loaded_bytes += len(reply)
        return _or_raise(decode_result(RecordResult, reply)).piece

    async def flush(self) -> None:
        if self.notes:
            await self._record(RecordTask(**self._run))

    async def finish(self, reason: StopReason, output: Ref, verdict: Verdict) -> None:
        task = FinishTask(**self._run, stop_reason=reason, output=output, verdict=verdict)
        await self._local(task, RecordResult)

    async def finish_early(
        self, reason: StopReason, verdict: Verdict, failure: Failure | None = None
    ) -> None:
        """End the run before its last step. The run keeps its best output so far."""
        task = FinishTask(**self._run, stop_reason=reason, early=True, failure=failure, verdict=verdict)
        await self._local(task, RecordResult)

    def log(self, event: str, step: str | None = None, iteration: int | None = None, **fields: Any) -> None:
        if not workflow.unsafe.is_replaying():
            log.info(event, run=self._start.run, step=step, iteration=iteration, attempt=None, **fields)

    async def _record(self, task: RecordTask) -> RecordResult:
        return _or_raise(await self._local(task, RecordResult))

    def _with_notes(self, task: ActivityTask) -> bytes:
        self._activities += 1
        self.tasks += 1
        task = replace(task, number=self.tasks)
        if self.notes:
            task.notes, self.notes = replace(self.notes, version=self.tasks), ProgressNotes()
        return encode(task)

    async def _local(
        self, task: ActivityTask, kind: type[Result], summary: str | None = None, width: int = 1
    ) -> Result | NoResult:
        """Run the task as a local activity. If this worker cannot finish it soon, send it through the task
        queue.
        """
        message = self._with_notes(task)
        reply = await self._counted(
            workflow.execute_local_activity(
                task.activity,
                self._sealed(task.activity, message),
                result_type=RawValue,
                start_to_close_timeout=_LOCAL_TIMEOUT,
                retry_policy=_UNTIL_IT_WORKS,
            )
        )
        result = decode_result(kind, self._seal.open(reply, for_result(message)))
        if isinstance(result, NoResult) and result.elsewhere:
            return decode_result(kind, await self._queued(task.activity, message, summary, width))
        return result

    async def _queued(
        self, activity: str, message: bytes, summary: str | None = None, width: int = 1
    ) -> bytes:
        reply = await self._counted(
            workflow.execute_activity(
                activity,
                self._sealed(activity, message),
                result_type=RawValue,
                summary=summary,
                start_to_close_timeout=_NO_LIMIT,
                heartbeat_timeout=_HEARTBEAT_TIMEOUT * max(1, width / _WIDTH_AT_FULL_BEAT),
                retry_policy=_UNTIL_IT_WORKS,
            )
        )
        return self._seal.open(reply, for_result(message))

    async def _counted(self, activity: Awaitable[RawValue]) -> RawValue:
        self.activities_open += 1
        try:
            return await activity
        finally:
            self.activities_open -= 1

    def _sealed(self, activity: str, message: bytes) -> RawValue:
        return self._seal.close(message, for_task(workflow.info().workflow_id, activity))


def _or_raise(result: Result | NoResult) -> Result:
    if not isinstance(result, NoResult):
        return result
    raise Failed(result.failure) if result.failure else Halted(result.halt or "stale")
