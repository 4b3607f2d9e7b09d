"""Keeping Temporal in step with the store."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import timedelta

from temporalio.api.enums.v1 import TaskQueueType
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest, DescribeTaskQueueRequest
from temporalio.client import Client, WorkflowExecutionDescription, WorkflowExecutionStatus
from temporalio.common import WorkflowIDReusePolicy
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.service import RPCError, RPCStatusCode

from rondel_client.queries.lookup import submission_of
from rondel_core.errors import UnavailableError
from rondel_core.logs import log
from rondel_core.messages.codec import encode
from rondel_core.messages.endings import Failure
from rondel_core.messages.payloads import as_summary
from rondel_core.messages.refs import word
from rondel_core.messages.sealing import Seal, for_start
from rondel_core.messages.submission import FORMAT
from rondel_core.messages.workflow import WAKE_SIGNAL, WORKFLOW, WorkflowInput
from rondel_store import Store
from rondel_store.billing import batches
from rondel_store.db.transaction import Transaction
from rondel_store.runs import approvals, events, results, runs, sleeps
from rondel_store.runs.runs import RunRow

RPC_TIMEOUT = timedelta(seconds=10)
_LONG_POLL_SECONDS = 75
_MOST_RESTARTS_IN_A_ROW = 10
_LIVE = (WorkflowExecutionStatus.RUNNING, WorkflowExecutionStatus.CONTINUED_AS_NEW)


class Executions:
    def __init__(
        self, store: Store, temporal: Client, seal: Seal, activities_per_history: int | None = None
    ) -> None:
        self._store = store
        self._temporal = temporal
        self.seal = seal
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
                self.seal.close(encode(start), for_start(run.workflow_id)),
                id=run.workflow_id,
                task_queue=run.queue,
                id_reuse_policy=WorkflowIDReusePolicy.REJECT_DUPLICATE,
                static_summary=as_summary(run.flow),
                rpc_timeout=RPC_TIMEOUT,
            )
            # Close the previous epoch's workflow. It may be idle, with a user's workflow waiting for its end.
            if run.epoch > 1:
                await self.close(replace(run, epoch=run.epoch - 1), served=False)
            return True
        return False

    async def reconcile(self, run: RunRow) -> bool:
        """Mend a live run whose workflow was never started, or was ended behind the store's back."""
        if (described := await self._describe(run.workflow_id)) is None:
            return await self._start_missing(run)
        if self.seal.is_in_force and not (_is_live(described) and _is_as_launched(described, run)):
            return await self._start_next_epoch(run, described)
        if not _is_live(described):
            return await asyncio.to_thread(self._end, run, described.status)
        # Another process can take a workflow task from the embedded engine and complete it with no commands.
        # The workflow then stays idle until it is woken.
        raw = described.raw_description
        is_idle = self.seal.is_in_force and not (
            raw.pending_activities or raw.HasField("pending_workflow_task")
        )
        if await asyncio.to_thread(self._needs_waking, run, is_idle=is_idle):
            await self.wake(run)
        return False

    async def _start_missing(self, run: RunRow) -> bool:
        if run.parent and (parent := await self._describe(run.parent)):
            # A live parent workflow is about to start this run. If the parent has ended, cancel the run.
            return not _is_live(parent) and await asyncio.to_thread(
                self._end, run, WorkflowExecutionStatus.CANCELED
            )
        await self.launch(run)
        return True

    async def _start_next_epoch(self, seen: RunRow, described: WorkflowExecutionDescription) -> bool:
        """Go on with a run in a new epoch, after its workflow was ended or replaced behind the store's back.

        Any process on this machine can do that through the embedded engine, so it is no reason to end the
        run. The run fails only after many restarts in a row with no other event.
        """

        def begin() -> RunRow | None:
            with self._store.write() as tx:
                run = runs.get(tx, seen.id, lock=True)
                if run is None or run.ended or run.epoch != seen.epoch:
                    return None
                if set(events.latest_types(tx, run.id, _MOST_RESTARTS_IN_A_ROW)) == {"run_resumed"}:
                    _fail(tx, run, described.status)
                    return None
                runs.begin_epoch(tx, run, run.queue, own=bool(run.own_queue))
                return runs.get(tx, run.id)

        if moved := await asyncio.to_thread(begin):
            log.warning("the run's workflow was disturbed, so the run goes on from the store", run=moved.id)
            await self.launch(moved)
        return True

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

    async def _describe(self, workflow_id: str) -> WorkflowExecutionDescription | None:
        try:
            return await self._temporal.get_workflow_handle(workflow_id).describe(rpc_timeout=RPC_TIMEOUT)
        except RPCError as error:
            if error.status != RPCStatusCode.NOT_FOUND:
                raise _unavailable(error) from None
            return None

    async def wake(self, run: RunRow) -> None:
        with _temporal_errors():
            await self._temporal.get_workflow_handle(run.workflow_id).signal(
                WAKE_SIGNAL, rpc_timeout=RPC_TIMEOUT
            )
        if run.unheard_unpauses:
            await asyncio.to_thread(self._note_woken, run)

    def _note_woken(self, run: RunRow) -> None:
        with self._store.write() as tx:
            runs.note_woken(tx, run)

    def _needs_waking(self, run: RunRow, *, is_idle: bool) -> bool:
        if run.paused:
            return False
        with self._store.read() as tx:
            if run.unheard_unpauses or (
                is_idle
                and not (
                    approvals.pending(tx, run.id)
                    or sleeps.next_end(tx, run.id)
                    or batches.unanswered(tx, run.id)
                )
            ):
                return True
            return approvals.has_unheard_answer(tx, run.id)

    async def close(self, run: RunRow, *, served: bool) -> None:
        """End the workflow of an epoch that is over.

        It is cancelled if a worker serves its queue. Otherwise it is terminated, since a cancel needs a
        worker.
        """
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
        start.format = FORMAT
        start.forked = run.forked_from is not None
        start.local_turns = submission.local_turns
        if seconds := (submission.budget or {}).get("time"):
            start.deadline = run.created_at + seconds
        start.activities_per_history = self._activities_per_history or start.activities_per_history
        return start

    def _end(self, seen: RunRow, status: WorkflowExecutionStatus | None) -> bool:
        with self._store.write() as tx:
            run = runs.get(tx, seen.id, lock=True)
            if run is None or run.workflow_id != seen.workflow_id:
                return False
            if status == WorkflowExecutionStatus.CANCELED:
                return runs.end(tx, run.id, "cancelled", early=True)
            return _fail(tx, run, status)


def _fail(tx: Transaction, run: RunRow, status: WorkflowExecutionStatus | None) -> bool:
    ending = status.name.lower().replace("_", " ") if status else "unknown"
    message = f"The run's workflow ended in Temporal as `{ending}`. Its turns are kept, so it can be resumed as it is."
    return runs.end(tx, run.id, "failed", early=True, failure=Failure("WORKFLOW_ENDED", word(message)))


def _is_live(described: WorkflowExecutionDescription) -> bool:
    return described.status is None or described.status in _LIVE


def _is_as_launched(described: WorkflowExecutionDescription, run: RunRow) -> bool:
    """Whether the workflow has the type and the queue that `launch` gives it, and no start delay.

    If not, someone else started it under the run's workflow id, and Rondel's workers would not run it.
    """
    delay = (described.execution_time or described.start_time) - described.start_time
    return (described.workflow_type, described.task_queue) == (WORKFLOW, run.queue) and delay < RPC_TIMEOUT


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
