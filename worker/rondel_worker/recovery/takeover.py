"""Freeing a lost worker's activities, long before Temporal's heartbeat timeout would."""

from __future__ import annotations

import asyncio
from contextlib import suppress
from datetime import timedelta

from temporalio.api.enums.v1 import PendingActivityState
from temporalio.client import Client
from temporalio.exceptions import ApplicationError
from temporalio.service import RPCError, RPCStatusCode

from rondel_client.temporal.executions import RPC_TIMEOUT
from rondel_core.logs import log
from rondel_store import Store
from rondel_store.billing import ledger
from rondel_store.coordination import claims, leases
from rondel_store.runs import runs
from rondel_store.runs.runs import RunRow

_MOST_UNCLAIMED_RUNS = 500
_AT_ONCE = 16
# A frozen worker's open polls can receive the retries of the activities that were just freed. So its runs are
# checked repeatedly, until several checks in a row find nothing to free.
_QUIET_LOOKS = 4
_LOOK_SECONDS = 0.5


async def take_over_from(worker_id: str, store: Store, temporal: Client) -> None:
    suspects = await asyncio.to_thread(_record_loss, worker_id, store)
    turns = asyncio.Semaphore(_AT_ONCE)

    async def free(run: RunRow) -> int:
        async with turns:
            return await _free_activities(run, worker_id, temporal)

    quiet = 0
    while suspects and quiet < _QUIET_LOOKS and await asyncio.to_thread(_still_lost, worker_id, store):
        freed = await asyncio.gather(*map(free, suspects))
        if any(freed):
            suspects, quiet = (
                [run for run, count in zip(suspects, freed, strict=True) if count or len(suspects) < 20],
                0,
            )
        quiet += 1
        await asyncio.sleep(_LOOK_SECONDS)
    await asyncio.to_thread(_forget, worker_id, store)


def _still_lost(worker_id: str, store: Store) -> bool:
    with store.read() as tx:
        return worker_id not in leases.live_workers(tx)


def _record_loss(worker_id: str, store: Store) -> list[RunRow]:
    """Record a worker's loss in the ledger and its claims, and return the runs whose activities it may hold.

    The runs in which the worker has a claim come first. Other live runs on its queues follow, because a
    worker that is killed just before or just after an activity's commits holds the activity but has no claim.
    If the worker turns out to be alive, nothing is recorded and no run is returned.
    """
    with store.write() as tx:
        if worker_id in leases.live_workers(tx):
            return []
        ledger.orphan_calls(tx, worker_id)
        claims.count_death(tx, worker_id)
        claimed = leases.claimed_runs(tx, worker_id)
        served = [run for queue in leases.queues_of(tx, worker_id) for run in runs.running_on(tx, queue)]
    return sorted(served, key=lambda run: run.id not in claimed)[: len(claimed) + _MOST_UNCLAIMED_RUNS]


def _forget(worker_id: str, store: Store) -> None:
    with store.write(synced=False) as tx:
        if worker_id not in leases.live_workers(tx):
            leases.remove(tx, worker_id)


async def _free_activities(run: RunRow, worker_id: str, temporal: Client) -> int:
    try:
        described = await temporal.get_workflow_handle(run.workflow_id).describe(rpc_timeout=RPC_TIMEOUT)
    except RPCError as error:
        if error.status == RPCStatusCode.NOT_FOUND:
            return 0
        raise
    held = [
        pending.activity_id
        for pending in described.raw_description.pending_activities
        if pending.last_worker_identity == worker_id
        and pending.state == PendingActivityState.PENDING_ACTIVITY_STATE_STARTED
    ]
    for activity_id in held:
        handle = temporal.get_async_activity_handle(
            workflow_id=run.workflow_id, run_id=described.run_id, activity_id=activity_id
        )
        with suppress(RPCError):  # Another worker may have freed this activity first.
            lost = ApplicationError(
                "WORKER_LOST", type="WORKER_LOST", next_retry_delay=timedelta(milliseconds=10)
            )
            await handle.fail(lost, rpc_timeout=RPC_TIMEOUT)
    if held:
        log.info("took over from a lost worker", run=run.id, worker=worker_id, calls=len(held))
    return len(held)
