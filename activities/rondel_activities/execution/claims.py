"""Taking an address, so that one worker at a time works on it, and recording what came of it."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeVar

from rondel_activities.execution.context import Services
from rondel_activities.execution.in_flight import Flight, Later
from rondel_activities.execution.quarantine import DEATHS_TO_BLAME
from rondel_activities.failures import Fault, failed, out_of_time, seconds_left, warn_of_outage
from rondel_core.billing.budgets import BUDGET
from rondel_core.errors import UnavailableError
from rondel_core.messages.activities import Outcome, Task
from rondel_core.messages.refs import NewValues
from rondel_store import Transaction
from rondel_store.billing import ledger
from rondel_store.coordination import leases
from rondel_store.runs import erasure, events, forks, results, runs, values
from rondel_store.runs.results import Claim

Result = TypeVar("Result")
_POLL_SECONDS = 0.2
SOON = 0.01


@dataclass(frozen=True)
class Wait:
    """Not yet. Ask again after this long."""

    seconds: float


def known_outcome(tx: Transaction, services: Services, task: Task, request_key: str) -> Outcome | None:
    """What makes work needless: a halt, a recorded result, or one that a fork can reuse."""
    found = services.admit(tx, task) or results.get(tx, task.run, task.address)
    return found or (forks.reuse(tx, task.run, task.address, request_key) if task.may_reuse else None)


def current_claim(tx: Transaction, services: Services, task: Task) -> Claim:
    """Its `worker_id` is set only if another live worker has it. What a lost one left is put in order."""
    claim = results.claim_of(tx, task.run, task.address)
    if claim.worker_id is None:
        return claim
    if claim.worker_id != services.worker_id:
        if claim.worker_id in leases.live_workers(tx):
            return claim
        results.count_death(tx, claim.worker_id)
    ledger.orphan_calls(tx, claim.worker_id, (task.run, task.address))
    return replace(results.claim_of(tx, task.run, task.address), worker_id=None)


def try_to_take(
    tx: Transaction,
    services: Services,
    task: Task,
    step: str,
    request_key: str,
    opened: Callable[[Claim], Result | Wait | Later],
    *,
    runs_code: bool = False,
) -> Result | Outcome | Later | Wait:
    """Claim the address if it has no outcome yet and `opened` agrees. While another live worker has it, wait."""
    if known := known_outcome(tx, services, task, request_key):
        return known
    if (claim := current_claim(tx, services, task)).worker_id is not None:
        return Wait(_POLL_SECONDS)
    if (run := runs.get(tx, task.run)) and run.paused:
        return Later("PAUSED", 1)
    try:
        if seconds_left(task) <= 0:
            raise out_of_time(task)
        # Temporal keeps the wait, but a new epoch or a takeover knows nothing of it.
        if claim.retry_at and claim.retry_at > tx.now:
            return Later("WAITING_TO_RETRY", max(SOON, min(claim.retry_at - tx.now, seconds_left(task))))
        result = opened(replace(claim, attempts=claim.attempts + 1))
    except Fault as fault:
        return record_failure(tx, task, step, fault)
    if not isinstance(result, Wait | Later):
        results.claim(tx, task.run, task.address, services.worker_id, runs_code=runs_code)
    return result


def record_failure(tx: Transaction, task: Task, step: str | None, error: BaseException) -> Outcome:
    new = NewValues()
    return record(tx, task, failed(task, step, error, new), new)


async def take_for_function(
    services: Services, flight: Flight, step: str, request_key: str, deaths: int, *, runs_code: bool
) -> Claim | Outcome | Later:
    """`deaths` is the count for which the quarantine made room."""

    def unless_blamed(claim: Claim) -> Claim | Later:
        if claim.deaths_alone >= DEATHS_TO_BLAME:
            raise Fault(
                f"The worker's process died {claim.deaths_alone} times while it ran `{step}` and no other function. "
                "Look there for a crash, an exit or a lack of memory.",
                "STEP_CRASHED_WORKER",
                "never",
            )
        return claim if claim.deaths == deaths else Later("NEW_SUSPECT", SOON)

    def attempt(tx: Transaction) -> Claim | Outcome | Later | Wait:
        suspected = runs_code and not services.stopping
        return try_to_take(tx, services, flight.task, step, request_key, unless_blamed, runs_code=suspected)

    while flight.cut_by != "shutdown":
        if not isinstance(taken := await services.writer.write(flight.task.run, attempt), Wait):
            return taken
        await asyncio.sleep(taken.seconds)
    return Later("WORKER_STOPPING", SOON)


def record(
    tx: Transaction, task: Task, outcome: Outcome, new: NewValues, request_key: str | None = None
) -> Outcome:
    """The outcome that holds: this one, unless another was recorded first."""
    if results.record(tx, task.run, task.address, outcome, request_key):
        values.save(tx, task.run, new)
        if (failure := outcome.failure) and failure.code == BUDGET:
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
        return outcome
    return results.get(tx, task.run, task.address) or outcome


def conclude(
    tx: Transaction,
    services: Services,
    task: Task,
    outcome: Outcome,
    new: NewValues,
    request_key: str | None = None,
) -> Outcome | Later:
    """As `record`, for a worker that may have lost its claim: its answer still counts, its failure does not."""
    if outcome.failure and results.claim_of(tx, task.run, task.address).worker_id != services.worker_id:
        return Later("CLAIM_LOST", SOON)
    return record(tx, task, outcome, new, request_key)


async def insist(services: Services, flight: Flight, change: Callable[[Transaction], Result]) -> Result:
    """Write something that has been paid for. It is held in memory for as long as the store is away."""

    def locked(tx: Transaction) -> Result:
        run, result = runs.get(tx, flight.task.run, lock=True), change(tx)
        if run and run.deleted:  # It was cancelled and deleted while this was in flight.
            erasure.erase(tx, run.id)
        return result

    while True:
        try:
            return await services.writer.write(flight.task.run, locked)
        except UnavailableError as error:
            if flight.cut_by == "shutdown":
                raise
            warn_of_outage(error)
            await asyncio.sleep(1)
