"""Taking an address, so that one worker at a time works on it, and recording what came of it."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeVar

from rondel_activities.failures import Fault, failed, out_of_time, seconds_left
from rondel_activities.flights import Flight, Later
from rondel_activities.services import Services
from rondel_core.budgets import BUDGET
from rondel_core.errors import UnavailableError
from rondel_core.logs import log
from rondel_core.messages import Outcome, Task
from rondel_core.refs import NewValues
from rondel_store import Transaction, events, forks, leases, ledger, results, runs, values
from rondel_store.results import Claim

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


def try_to_take(
    tx: Transaction,
    services: Services,
    task: Task,
    step: str,
    request_key: str,
    opened: Callable[[Claim], Result | Wait],
) -> Result | Outcome | Later | Wait:
    """Claim the address if it has no outcome yet and `opened` agrees. While another live worker has it, wait."""
    if known := known_outcome(tx, services, task, request_key):
        return known
    claim = results.claim_of(tx, task.run, task.address)
    if claim.worker_id is not None:
        if claim.worker_id != services.worker_id and claim.worker_id in leases.live_workers(tx):
            return Wait(_POLL_SECONDS)
        ledger.orphan_calls(tx, claim.worker_id, (task.run, task.address))
    if (run := runs.get(tx, task.run)) and run.paused:
        return Later("PAUSED", 1)
    try:
        if seconds_left(task) <= 0:
            raise out_of_time(task)
        result = opened(replace(claim, attempts=claim.attempts + 1))
    except Fault as fault:
        new = NewValues()
        if fault.code == BUDGET:
            events.add(tx, task.run, "budget_spent", step, task.path, reason=fault.message)
        return record(tx, task, failed(task, step, fault, new), new)
    if not isinstance(result, Wait):
        results.claim(tx, task.run, task.address, services.worker_id)
    return result


async def take(services: Services, flight: Flight, step: str, request_key: str) -> Claim | Outcome | Later:
    def attempt(tx: Transaction) -> Claim | Outcome | Later | Wait:
        return try_to_take(tx, services, flight.task, step, request_key, lambda claim: claim)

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
        runs.get(tx, flight.task.run, lock=True)
        return change(tx)

    while True:
        try:
            return await services.writer.write(flight.task.run, locked)
        except UnavailableError as error:
            if flight.cut_by == "shutdown":
                raise
            log.warning("waiting for the store", reason=error.message)
            await asyncio.sleep(1)
