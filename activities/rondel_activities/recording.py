"""The activities that write a run's progress and its end."""

from __future__ import annotations

import asyncio

from rondel_activities.execution.context import WorkerContext
from rondel_core.billing.budgets import BUDGET
from rondel_core.messages import refs
from rondel_core.messages.refs import NewValues
from rondel_core.messages.results import NoResult, RecordResult
from rondel_core.messages.tasks import FinishTask, RecordTask
from rondel_core.optimizing.paths import is_in
from rondel_repositories.tidying import remove_copies
from rondel_store import Transaction
from rondel_store.billing import batch_lines, batches
from rondel_store.runs import approvals, clocks, events, exchanges, parked, results, runs, values


async def record(context: WorkerContext, task: RecordTask) -> RecordResult | NoResult:
    def change(tx: Transaction) -> RecordResult | NoResult:
        if halt := context.admit(tx, task):
            return halt
        if task.keep_failures is not None:
            for failure in results.keep_failures(tx, task.run, task.keep_failures):
                if failure.code != BUDGET and not is_in("probe", failure.path or ""):
                    error = values.Values(tx, task.run).resolve(failure.message)
                    events.add(
                        tx,
                        task.run,
                        "failure_passed_over",
                        failure.step,
                        failure.path,
                        code=failure.code,
                        error=error,
                    )
        if task.forget_failures is not None:
            for address in results.forget_failures(tx, task.run, task.forget_failures):
                exchanges.drop_reply_that_came_last(tx, task.run, address)
            clocks.reset_for_retry(tx, task.run, task.forget_failures)
        if task.clock is not None:
            path, is_budget = task.clock
            return RecordResult(began_at=clocks.start(tx, task.run, path, is_budget=is_budget))
        if task.save_piece is not None:
            parked.save(tx, task.run, *task.save_piece)
        if task.load_piece is not None:
            return RecordResult(piece=parked.load(tx, task.run, task.load_piece))
        if task.send_batches:
            return RecordResult(awaits_batches=batches.send_gathered(tx, task.run))
        if task.waiting is not None:
            approvals.mark_awaited(tx, task.run, task.waiting)
        if task.collect is None:
            return RecordResult()
        new = NewValues()
        key = new.add(values.iteration_refs(tx, task.run, *task.collect))
        values.save(tx, task.run, new)
        return RecordResult(value=[refs.LIST, key])

    return await context.writer.write(task.run, change)


async def finish(context: WorkerContext, task: FinishTask) -> RecordResult:
    def change(tx: Transaction) -> runs.RunRow | None:
        if halt := context.admit(tx, task):
            return runs.get(tx, task.run) if halt.halt == "cancelled" else None
        if task.stop_reason == "cancelled" and context.seal.is_in_force:
            return None  # The owner's cancel is in the store before Temporal hears of it, so this is a stranger's.
        if not task.early:
            runs.set_output(tx, task.run, task.output)
            batch_lines.drop_offered(tx, task.run)
        runs.end(tx, task.run, task.stop_reason, early=task.early, failure=task.failure, verdict=task.verdict)
        return runs.get(tx, task.run)

    if ended := await context.writer.write(task.run, change):
        context.tell_observers(lambda observer: observer.run_ended(ended))
        if ended.status != "failed":
            await asyncio.to_thread(remove_copies, context.settings.home, ended)
    return RecordResult()
