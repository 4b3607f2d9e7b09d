"""One pass of a step's own code: what its calls of models, its functions and its waits have in common."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

from rondel_activities.execution import claiming
from rondel_activities.execution.context import WorkerContext
from rondel_activities.execution.in_flight import Work
from rondel_activities.execution.stored_run import StoredRun
from rondel_activities.failures import Fault
from rondel_activities.gateway.replays import Origin, Replays
from rondel_core.messages.refs import Ref
from rondel_core.messages.tasks import FunctionTask
from rondel_store.coordination import claims
from rondel_store.db.transaction import Transaction
from rondel_store.runs import events, exchanges, results
from rondel_store.runs.exchanges import Exchange, Slot

Result = TypeVar("Result")
_SECONDS_BETWEEN_LOOKS_AT_A_PAUSE = 0.25


class InterruptedPassError(Exception):
    """The pass ends, and the step has not failed. Its code will be started again from the top."""


class ParkedError(InterruptedPassError):
    """The code was only waiting, and its worker is needed for something else. The workflow waits instead."""

    def __init__(self, seconds_left: float | None) -> None:
        self.seconds_left = seconds_left


@dataclass(kw_only=True)
class Recorder:
    context: WorkerContext
    task: FunctionTask
    run: StoredRun
    replays: Replays
    stop: Callable[[Fault | InterruptedPassError], None]
    is_over: Callable[[], bool]
    on_progress: Callable[[], Coroutine[Any, Any, object]]
    """Called when the code first gets further than it has been, or begins to wait."""
    cut_by: str | None = None
    _has_progressed: bool = False
    _pending: set[asyncio.Task[Any]] = field(default_factory=set)

    @property
    def step(self) -> str:
        return self.run.step(self.task.node).label

    def new_exchange(self, slot: Slot, origin: Origin | None) -> Exchange:
        this_pass = self.replays.this_pass
        return Exchange(
            address=self.task.address,
            slot=slot,
            position=next(self.replays.positions),
            made_in=this_pass,
            used_in=this_pass,
            strand=origin.strand.name if origin else None,
        )

    def note_replay(self, recorded: Exchange) -> bool:
        """Note that this pass has used a record. Returns False if it had done so before.

        The write to the store runs in the background, since losing it would only make a statistic wrong.
        """
        this_pass = self.replays.this_pass
        if recorded.used_in == this_pass:
            return False
        self.replays.recorded[recorded.slot] = replace(recorded, used_in=this_pass)
        note = partial(exchanges.note_use, run_id=self.task.run, exchange=recorded, this_pass=this_pass)
        self.in_background(self.write(note))
        return True

    def note_progress(self) -> None:
        """Clear the code of the suspicion that it kills its workers.

        Its deaths are forgotten only if it has done all that it did before. Code whose requests differ in each
        pass would otherwise crash and pay for ever.
        """
        if not self._has_progressed:
            self._has_progressed = True
            self.in_background(self._clear_of_suspicion())

    async def _clear_of_suspicion(self) -> None:
        await self.on_progress()
        if self.replays.this_pass > 1 and not self.replays.expected:
            await self.write(lambda tx: claims.forget_deaths(tx, self.task.run, self.task.address))

    async def restore(self, ref: Ref) -> Any:
        return await self.context.read(self.task, lambda _, stored: stored.restored(ref))

    async def write(self, change: Callable[[Transaction], Result]) -> Result:
        work = Work(self.task.run, self.task.epoch)
        work.cut_by = self.cut_by
        return await claiming.write_until_stored(self.context, work, change)

    async def write_if_wanted(self, change: Callable[[Transaction], object]) -> None:
        """Commit `change` once the run is not paused. End the pass if the run has ended or has another worker."""
        context, task = self.context, self.task

        def guarded(tx: Transaction) -> str:
            row, holder = (
                context.run_row(tx, task, lock=True),
                claims.get(tx, task.run, task.address).worker_id,
            )
            result = results.get(tx, task.run, task.address, task.result_type)
            is_taken = holder not in (None, context.worker_id) or result is not None
            if context.halt_for(row, task) or is_taken or self.is_over():
                return "unwanted"
            if row.paused:
                return "paused"
            change(tx)
            return "written"

        while (state := await self.write(guarded)) == "paused":
            await asyncio.sleep(_SECONDS_BETWEEN_LOOKS_AT_A_PAUSE)
        if state == "unwanted":
            raise InterruptedPassError

    def warn(self, tx: Transaction, message: str) -> None:
        events.warn(tx, self.task.run, self.step, self.task.path, message)

    def in_background(self, work: Coroutine[Any, Any, Result]) -> asyncio.Task[Result]:
        self._pending.add(job := asyncio.create_task(work))
        job.add_done_callback(self._pending.discard)
        return job

    @property
    def is_busy(self) -> bool:
        return bool(self._pending)

    async def drain(self) -> None:
        """Wait for all pending calls and writes. A paid reply is read to its end, even if the program is gone."""
        while self._pending:
            await asyncio.wait(self._pending)
