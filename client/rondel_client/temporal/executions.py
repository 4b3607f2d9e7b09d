"""Keeping Temporal in step with the store."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

from temporalio.api.enums.v1 import TaskQueueType
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest, DescribeTaskQueueRequest
from temporalio.client import Client, WorkflowExecutionStatus
from temporalio.common import WorkflowIDReusePolicy
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.service import RPCError, RPCStatusCode

from rondel_client.queries.lookup import submission_of
from rondel_core.errors import UnavailableError
from rondel_core.messages.endings import Failure
from rondel_core.messages.payloads import as_summary, pack
from rondel_core.messages.refs import word
from rondel_core.messages.workflow import WAKE_SIGNAL, WORKFLOW, WorkflowInput
from rondel_store import Store
from rondel_store.runs import approvals, results, runs
from rondel_store.runs.runs import RunRow

RPC_TIMEOUT = timedelta(seconds=10)
_LONG_POLL_SECONDS = 75
_LIVE = (WorkflowExecutionStatus.RUNNING, WorkflowExecutionStatus.CONTINUED_AS_NEW)


class Executions:
    def __init__(self, store: Store, temporal: Client, activities_per_history: int | None = None) -> None:
        self._store = store
        self._temporal = temporal
        self._activities_per_history = activities_per_history

    async def check(self) -> None:
        """Raises unless the server answers for the namespace."""
        request = DescribeNamespaceRequest(namespace=self._temporal.namespace)
        with _temporal_errors():
            await self._temporal.workflow_service.describe_namespace(request, timeout=RPC_TIMEOUT)

    async def launch(self, run: RunRow) -> bool:
        """Start the run's current epoch. False if it was started before."""
        start = await asyncio.to_thread(self.start_of, run)
        with _temporal_errors(), suppress(WorkflowAlreadyStartedError):
            await self._temporal.start_workflow(
                WORKFLOW,
                pack(start),
                id=run.workflow_id,
                task_queue=run.queue,
                id_reuse_policy=WorkflowIDReusePolicy.REJECT_DUPLICATE,
                static_summary=as_summary(run.flow),
                rpc_timeout=RPC_TIMEOUT,
            )
            return True
        return False

    async def reconcile(self, run: RunRow) -> bool:
        """Mend a live run whose workflow was never started, or was ended behind the store's back."""
        status = await self._status_of(run.workflow_id)
        if status is None:
            parent = await self._status_of(run.parent) if run.parent else None
            if parent is None:
                await self.launch(run)
                return True
            # A parent that lives is about to start its child. One that has ended no longer wants it.
            return parent not in _LIVE and await asyncio.to_thread(
                self._end, run, WorkflowExecutionStatus.CANCELED
            )
        if status not in _LIVE:
            return await asyncio.to_thread(self._end, run, status)
        if await asyncio.to_thread(self._has_news, run):
            await self.wake(run)
        return False

    async def pollers(self, queue: str) -> set[str]:
        """The workers that have lately asked Temporal for this queue's activities."""
        request = DescribeTaskQueueRequest(
            namespace=self._temporal.namespace,
            task_queue=TaskQueue(name=queue),
            task_queue_type=TaskQueueType.TASK_QUEUE_TYPE_ACTIVITY,
        )
        with _temporal_errors():
            described = await self._temporal.workflow_service.describe_task_queue(
                request, timeout=RPC_TIMEOUT
            )
        since = time.time() - _LONG_POLL_SECONDS
        return {each.identity for each in described.pollers if each.last_access_time.ToSeconds() > since}

    async def _status_of(self, workflow_id: str) -> WorkflowExecutionStatus | None:
        try:
            described = await self._temporal.get_workflow_handle(workflow_id).describe(
                rpc_timeout=RPC_TIMEOUT
            )
        except RPCError as error:
            if error.status != RPCStatusCode.NOT_FOUND:
                raise _unavailable(error) from None
            return None
        return described.status or WorkflowExecutionStatus.RUNNING

    async def wake(self, run: RunRow) -> None:
        with _temporal_errors():
            await self._temporal.get_workflow_handle(run.workflow_id).signal(
                WAKE_SIGNAL, rpc_timeout=RPC_TIMEOUT
            )

    def _has_news(self, run: RunRow) -> bool:
        with self._store.read() as tx:
            return not run.paused and approvals.has_unheard_answer(tx, run.id)

    async def close(self, run: RunRow, *, served: bool) -> None:
        """End the workflow of an epoch that is over. A cancel needs a worker to take effect."""
        handle = self._temporal.get_workflow_handle(run.workflow_id)
        # The store already refuses this epoch, so a failure here only leaves an idle workflow.
        with suppress(RPCError):
            if served:
                await handle.cancel(rpc_timeout=timedelta(seconds=2))
            else:
                await handle.terminate(reason="Ended in Rondel's store.", rpc_timeout=timedelta(seconds=2))

    def start_of(self, run: RunRow) -> WorkflowInput:
        submission = submission_of(self._store, run)
        with self._store.read() as tx:
            recorded = results.count(tx, run.id)
        start = WorkflowInput(
            run.id,
            run.stamp,
            run.epoch,
            submission.plan,
            submission.inputs | submission.carried,
            submission.input,
            recorded,
        )
        start.forked = run.forked_from is not None
        start.local_turns = submission.local_turns
        if seconds := (submission.budget or {}).get("time"):
            start.deadline = run.created_at + seconds
        start.activities_per_history = self._activities_per_history or start.activities_per_history
        return start

    def _end(self, seen: RunRow, status: WorkflowExecutionStatus) -> bool:
        with self._store.write() as tx:
            run = runs.get(tx, seen.id, lock=True)
            if run is None or run.workflow_id != seen.workflow_id:
                return False
            if status == WorkflowExecutionStatus.CANCELED:
                return runs.end(tx, run.id, "cancelled", early=True)
            ending = status.name.lower().replace("_", " ")
            failure = Failure(
                "WORKFLOW_ENDED",
                word(
                    f"The run's workflow ended in Temporal as `{ending}`. Its turns are kept, so it can be resumed as it is."
                ),
            )
            return runs.end(tx, run.id, "failed", early=True, failure=failure)


def _unavailable(error: RPCError) -> UnavailableError:
    return UnavailableError(
        f"Temporal cannot be used: {error.message.rstrip('.')}. Try `rondel doctor`.",
        code="TEMPORAL_UNAVAILABLE",
    )


@contextmanager
def _temporal_errors() -> Iterator[None]:
    try:
        yield
    except RPCError as error:
        raise _unavailable(error) from None
