"""Taking an address, so that one worker at a time works on it, and recording what came of it."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, TypeVar

from rondel_activities.execution.context import WorkerContext
from rondel_activities.execution.in_flight import RetryAfter, Work
from rondel_activities.execution.quarantine import DEATHS_TO_BLAME
from rondel_activities.failures import Fault, as_fault, failed, out_of_time, warn_of_outage
from rondel_core.billing.budgets import BUDGET
from rondel_core.errors import UnavailableError
from rondel_core.messages.refs import NewValues
from rondel_core.messages.results import FunctionResult, NoResult, Recorded
from rondel_core.messages.tasks import FunctionTask, RecordedTask, StepTask
from rondel_store import Transaction
from rondel_store.billing import ledger
from rondel_store.coordination import claims, leases
from rondel_store.coordination.claims import Claim
from rondel_store.runs import erasure, events, forks, results, runs, values

Result = TypeVar("Result")
_POLL_SECONDS = 0.2
_WORKER_LOST = "Its worker was lost, so it begins again."
SOON = 0.01


@dataclass(frozen=True)
class Wait:
    """The work cannot start yet. Try again after `seconds`."""

    seconds: float
    is_for_budget: bool = False
    """The wait is for budget. `seconds` is ignored, and `BudgetWaits` decides when to try again."""
    parks: Literal["in_batch", "no_room"] | None = None
    """The wait is for a provider's batch, so a turn gives its worker up meanwhile."""

    async def until_over(self, context: WorkerContext, run_id: str, times_before: int) -> None:
        await (
            context.budget_waits.wait(run_id, times_before)
            if self.is_for_budget
            else asyncio.sleep(self.seconds)
        )


def known_result(
    tx: Transaction, context: WorkerContext, task: RecordedTask[Recorded], request_key: str
) -> Recorded | NoResult | None:
    """Give a halt, a recorded result or a result that a fork can reuse. None if the work must be done."""
    if halt := context.admit(tx, task):
        return halt
    found = results.get(tx, task.run, task.address, task.result_type)
    if found is None and task.may_reuse:
        return forks.reuse(tx, task.run, task.address, request_key, task.result_type)
    return found


def current_claim(tx: Transaction, context: WorkerContext, task: RecordedTask, step: str) -> Claim:
    """Read the claim on the task's address. Its `worker_id` is set only if another live worker holds it.

    If a dead worker held the claim, that death is counted and told of. Any ledger rows that the last holder left open at
    this address are marked as orphaned.
    """
    claim = claims.get(tx, task.run, task.address)
    if claim.worker_id is None:
        return claim
    if claim.worker_id != context.worker_id:
        if claim.worker_id in leases.live_workers(tx):
            return claim
        claims.count_death(tx, claim.worker_id)
        claims.release(tx, task.run, task.address, claim.worker_id)
        data = {"attempt": claim.attempts, "reason": _WORKER_LOST, "retry_in": None}
        events.add(tx, task.run, "attempt_failed", step, task.path, **data)
    ledger.orphan_calls(tx, claim.worker_id, (task.run, task.address))
    return replace(claims.get(tx, task.run, task.address), worker_id=None)


def try_to_take(
    tx: Transaction,
    context: WorkerContext,
    task: RecordedTask[Recorded],
    step: str,
    request_key: str,
    opened: Callable[[Claim], Result | Wait | RetryAfter],
    *,
    runs_code: bool = False,
) -> Result | Recorded | NoResult | RetryAfter | Wait:
    """Claim the address if it has no result yet and `opened` agrees. While another live worker has it, wait."""
    if known := known_result(tx, context, task, request_key):
        return known
    if (claim := current_claim(tx, context, task, step)).worker_id is not None:
        return Wait(_POLL_SECONDS)
    if runs.is_paused(tx, task.run):
        return NoResult(paused=True)
    try:
        if context.seconds_left(task, tx) <= 0:
            raise out_of_time(task)
        # Wait out the rest of the pause before a retry. Temporal normally does so, but a new epoch or a
        # takeover can start the activity early.
        if claim.retry_at and claim.retry_at > tx.now:
            return RetryAfter(
                "WAITING_TO_RETRY", max(SOON, min(claim.retry_at - tx.now, context.seconds_left(task, tx)))
            )
        result = opened(replace(claim, attempts=claim.attempts + 1))
    except Fault as fault:
        return record_failure(tx, task, step, fault)
    if not isinstance(result, Wait | RetryAfter):
        claims.take(tx, task.run, task.address, context.worker_id, runs_code=runs_code)
    return result


def record_failure(
    tx: Transaction, task: StepTask[Result], step: str | None, error: BaseException
) -> Result | NoResult:
    new = NewValues()
    return record(tx, task, failed(task, step, error, new), new)


async def fail_unclaimed(
    context: WorkerContext, task: StepTask[Result], step: str | None, error: Exception
) -> Result | NoResult:
    """Record a failure that came before any claim was taken. An outage is no failure, and is raised again."""
    if isinstance(error, UnavailableError):
        raise error
    fault = as_fault(error)
    return await context.writer.write(
        task.run, lambda tx: context.admit(tx, task) or record_failure(tx, task, step, fault)
    )


async def take_for_function(
    context: WorkerContext,
    task: FunctionTask,
    work: Work,
    step: str,
    request_key: str,
    deaths: int,
    *,
    runs_code: bool,
) -> Claim | FunctionResult | NoResult | RetryAfter:
    """Claim the address of a function's call, waiting while another live worker holds it.

    `deaths` is the number of worker deaths that the caller knew of when it entered the quarantine. If the
    claim shows another number, the activity starts again, so that the function is isolated as it should be.
    """

    def unless_blamed(claim: Claim) -> Claim | RetryAfter:
        if claim.deaths_alone >= DEATHS_TO_BLAME:
            raise Fault(
                f"The worker's process died {claim.deaths_alone} times while it ran `{step}` and no other function. "
                "Look there for a crash, an exit or a lack of memory.",
                "STEP_CRASHED_WORKER",
                "never",
            )
        return claim if claim.deaths == deaths else RetryAfter("NEW_SUSPECT", SOON)

    def attempt(tx: Transaction) -> Claim | FunctionResult | NoResult | RetryAfter | Wait:
        suspected = runs_code and not context.stopping
        return try_to_take(tx, context, task, step, request_key, unless_blamed, runs_code=suspected)

    while work.cut_by != "shutdown":
        if not isinstance(taken := await context.writer.write(work.run_id, attempt), Wait):
            return taken
        await asyncio.sleep(taken.seconds)
    return RetryAfter("WORKER_STOPPING", SOON)


def record(
    tx: Transaction,
    task: StepTask[Result],
    result: Result | NoResult,
    new: NewValues,
    request_key: str | None = None,
) -> Result | NoResult:
    """Record the result at the task's address, and return it. If a result is there already, return that."""
    if results.record(tx, task.run, task.address, result, request_key):
        values.save(tx, task.run, new)
        if isinstance(result, NoResult) and (failure := result.failure) and failure.code == BUDGET:
            reason = values.Values(tx, task.run).resolve(failure.message)
            events.add(
                tx,
                task.run,
                "budget_spent",
                failure.step,
                task.path,
                reason=reason,
                loop=failure.owner or None,
            )
        return result
    return results.get(tx, task.run, task.address, task.result_type) or result


def conclude(
    tx: Transaction,
    context: WorkerContext,
    task: RecordedTask[Result],
    result: Result | NoResult,
    new: NewValues,
    request_key: str | None = None,
) -> Result | NoResult | RetryAfter:
    """Record a result like `record`, for a worker that may have lost its claim meanwhile.

    An answer is recorded in any case. A failure is recorded only if this worker still holds the claim.
    """
    if isinstance(result, NoResult) and claims.get(tx, task.run, task.address).worker_id != context.worker_id:
        return RetryAfter("CLAIM_LOST", SOON)
    return record(tx, task, result, new, request_key)


async def write_until_stored(
    context: WorkerContext, work: Work, change: Callable[[Transaction], Result]
) -> Result:
    """Commit a change that holds paid work, retrying until the store is back or the worker shuts down."""

    def locked(tx: Transaction) -> Result:
        is_deleted, result = runs.lock_and_see_if_deleted(tx, work.run_id), change(tx)
        if is_deleted:  # It was cancelled and deleted while this was in flight.
            erasure.erase(tx, work.run_id)
        return result

    while True:
        try:
            return await context.writer.write(work.run_id, locked)
        except UnavailableError as error:
            if work.cut_by == "shutdown":
                raise
            warn_of_outage(error)
            await asyncio.sleep(1)
