"""Waiting when a coding agent has met a usage limit or an outage. The step has not failed, and starts again."""

from __future__ import annotations

import random
from collections.abc import Callable

from rondel_activities.execution import claiming
from rondel_activities.execution.context import WorkerContext
from rondel_activities.execution.in_flight import RetryAfter
from rondel_activities.execution.stored_run import StoredRun
from rondel_activities.failures import Fault
from rondel_core.messages.results import FunctionResult, NoResult
from rondel_core.messages.tasks import FunctionTask
from rondel_core.redaction import redact
from rondel_core.retries.backoff import Pause, RetryLimits, TransientFailure, next_pause
from rondel_store import Transaction
from rondel_store.coordination import claims
from rondel_store.coordination.claims import Claim
from rondel_store.runs import events


class UsageLimitError(Fault):
    def __init__(self, message: str, resets_at: float | None, *, is_quota: bool) -> None:
        super().__init__(message, "QUOTA_EXHAUSTED" if is_quota else "PROVIDER_UNAVAILABLE")
        self.resets_at, self.is_quota = resets_at, is_quota


def wait_out(
    tx: Transaction,
    *,
    context: WorkerContext,
    task: FunctionTask,
    run: StoredRun,
    claim: Claim,
    limit: UsageLimitError,
    before: Callable[[Transaction], None],
) -> FunctionResult | NoResult | RetryAfter:
    before(tx)
    patience = RetryLimits(max_wait=context.run_row(tx, task).max_wait or run.max_wait(task.node))
    failure = TransientFailure(limit.resets_at and max(1, limit.resets_at - tx.now), limit.is_quota)
    pause = next_pause(
        failure, patience, claim.failures + 1, Pause(0, claim.waited, claim.waited_as_told), random.random()
    )
    if pause is None:
        fault = Fault(f"{limit.message} Resume later. To wait longer instead, raise `max_wait`.", limit.code)
        return claiming.record_failure(tx, task, run.step(task.node).label, fault)
    claims.release_to_retry(tx, task.run, task.address, context.worker_id, redact(limit.message), pause)
    events.add(
        tx,
        task.run,
        "attempt_failed",
        run.step(task.node).label,
        task.path,
        attempt=claim.attempts,
        reason=redact(limit.message),
        retry_in=pause.seconds,
    )
    return RetryAfter(limit.code, max(claiming.SOON, min(pause.seconds, context.seconds_left(task, tx))))
