"""A worker: one lease and one set of activities, serving any number of queues."""

from __future__ import annotations

import asyncio
import os
import platform
import secrets
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import partial
from importlib.metadata import version

from temporalio.client import Client
from temporalio.service import RPCError
from temporalio.worker import Worker

from rondel_activities.activities import Activities
from rondel_activities.batching.keeper import SECONDS_BETWEEN_ROUNDS, BatchKeeper
from rondel_activities.execution.context import WorkerContext
from rondel_activities.observing import Observer
from rondel_client.temporal.executions import Executions
from rondel_core.config.providers import usable_providers
from rondel_core.config.settings import Settings
from rondel_core.errors import UnavailableError
from rondel_store import Store
from rondel_store.coordination import claims
from rondel_store.coordination.leases import shell_mark
from rondel_store.runs import runs
from rondel_worker.duties import Duties
from rondel_worker.notifier import Notifier
from rondel_worker.polling import Polling
from rondel_worker.recovery.adoption import adopt_orphans
from rondel_worker.recovery.lease import LeaseKeeper
from rondel_worker.recovery.takeover import take_over_from
from rondel_worker.termination import before_sigterm
from rondel_workflows import GivingSeal, RunWorkflow

_DEFAULT_CONCURRENCY = 1000
_DRAIN = timedelta(hours=1)
_GOODBYE_SECONDS = 5
_HEALTH_SECONDS = 2
_RECONCILE_SECONDS = 3
_RECONCILED_AT_A_TIME = 20


class WorkerHost:
    def __init__(
        self,
        store: Store,
        store_id: str,
        settings: Settings,
        temporal: Client,
        executions: Executions,
    ) -> None:
        # The id ends with the store's id. Temporal lists its workers' ids, so `rondel doctor` can spot a
        # worker that uses a different store.
        self.id = f"{os.getpid()}@{platform.node()}.{secrets.token_hex(3)}/{store_id}"
        self._version = version("rondel")
        self._draining = False
        self._store, self.store_place = store, store.driver.place
        self._temporal = temporal
        self._executions = executions
        self._context = WorkerContext(store, settings, self.id, executions.seal)
        self._activities = Activities(self._context)
        self._cached_workflows = 0 if settings.get("RONDEL_WORKFLOW_CACHE") == "off" else 1000
        self._workers: dict[str, Polling] = {}
        self._leaving: set[asyncio.Task[None]] = set()
        loop, in_flight = asyncio.get_running_loop(), self._activities.in_flight
        self._duties = Duties()
        self._lease = LeaseKeeper(
            store,
            self._duties,
            self.id,
            {"version": self._version, "providers": usable_providers(settings)},
            in_flight.run_ids,
            lambda ended: loop.call_soon_threadsafe(in_flight.cut, ended, "the run's end"),
            lambda followed: setattr(self._context, "followed", followed),
        )
        if endpoint := settings.traces_endpoint:
            from rondel_worker.telemetry.tracing import Tracing

            self.observe(Tracing(settings, endpoint))
        self._lease.start()
        self._takeovers: dict[str, asyncio.Task[None]] = {}
        self._to_reconcile: list[runs.RunRow] = []
        self.notifier = Notifier(store, settings, self._duties)
        self._duties.repeat("takeover", self._take_over_from_lost, 0.1)
        self._duties.repeat("reconciling", self._reconcile, _RECONCILE_SECONDS)
        self._duties.repeat("adopting", self._adopt, _RECONCILE_SECONDS)
        self._duties.repeat("notifying", self.notifier.send_due, 0.25)
        self.batches = BatchKeeper(store, settings, self._activities.endpoints, self.id, executions.wake)
        self._duties.repeat(
            "tending of batches", partial(self.batches.tend, self._tends), SECONDS_BETWEEN_ROUNDS
        )
        before_sigterm(self.mark_planned_stop)

    def mark_planned_stop(self) -> None:
        """Record that this worker was told to stop, so that its running functions are not blamed if it dies.

        Otherwise, a function that is running when its worker dies is suspected of having crashed the worker.
        """
        self._context.stopping = True
        if self.in_flight():
            with suppress(UnavailableError), self._store.write() as tx:
                claims.mark_planned_stop(tx, self.id)

    def observe(self, observer: Observer) -> None:
        self._context.observers.append(observer)

    def on_run_ended(self, tell: Callable[[str], None]) -> None:
        class Endings(Observer):
            def run_ended(self, run: runs.RunRow) -> None:
                tell(run.id)

        self.observe(Endings())

    def lend_terminal(self, run_id: str, stdout: int) -> None:
        self._context.terminals[run_id] = stdout

    def has_shown_program(self, run_id: str) -> bool:
        """Whether the run's program ran here, and so has written to the terminal that was lent to it."""
        return run_id in self._context.shown_programs

    def note_unattended(self) -> None:
        self._context.is_unattended = True

    def in_flight(self) -> int:
        return len(self._activities.in_flight)

    async def troubles(self) -> list[str]:
        """Why this worker cannot take work now. Empty if it can."""
        found = self._duties.troubles()
        if self._draining:
            found.append("It is finishing its calls, to stop.")
        if not self._lease.is_current():
            found.append("The store cannot be written.")
        try:
            async with asyncio.timeout(_HEALTH_SECONDS):
                await self._executions.check()
        except (UnavailableError, TimeoutError):
            found.append("Temporal does not answer.")
        return found

    def serves(self, queue: str) -> bool:
        """Whether this host serves `queue`. Raises if the Temporal worker for that queue has died."""
        if queue in self._workers and not self._draining:
            self._workers[queue].require_alive()
        return queue in self._workers

    async def serve(self, queue: str, concurrency: int | None = None, *, allow_shell: bool) -> None:
        """Start polling `queue`, and record in the store that this worker serves it.

        Raises if the store is unavailable. It is then safe to call this method again.
        """
        if queue not in self._workers:
            self._workers[queue] = Polling(self._temporal, partial(self._worker_for, queue, concurrency))
            if allow_shell:
                self._context.shell_queues.add(queue)
            if concurrency not in (None, _DEFAULT_CONCURRENCY):
                self._context.limited_queues.add(queue)
        marked = queue in self._context.shell_queues and queue in self._context.settings.host_queues
        if not self._lease.has_joined(queue):
            await asyncio.to_thread(
                self._lease.join_queues, [queue, shell_mark(queue)] if marked else [queue]
            )

    def _worker_for(self, queue: str, concurrency: int | None) -> Worker:
        return Worker(
            self._temporal,
            task_queue=queue,
            identity=self.id,
            # Without a build id, the SDK spends a quarter of a second hashing every module that is loaded.
            build_id=f"rondel-{self._version}",
            workflows=[RunWorkflow],
            interceptors=[GivingSeal(self._context.seal)],
            # Fail the workflow on any exception. By default Temporal retries a workflow task that raises for
            # ever, and the run looks alive. A failed run can be resumed from the store, even if the failure
            # is that its history no longer replays.
            workflow_failure_exception_types=[Exception],
            activities=self._activities.definitions(),
            max_concurrent_activities=concurrency or _DEFAULT_CONCURRENCY,
            max_concurrent_local_activities=_DEFAULT_CONCURRENCY,
            # Keep few polls open. If this worker freezes, Temporal can still hand a task to each open poll,
            # and that task is stuck until another worker takes it over.
            max_concurrent_activity_task_polls=2,
            max_cached_workflows=self._cached_workflows,
            # How long a workflow task waits for the worker that has the workflow cached. If that worker is
            # lost, the default of 10 s would delay every takeover by as much.
            sticky_queue_schedule_to_start_timeout=timedelta(seconds=1),
            max_heartbeat_throttle_interval=timedelta(seconds=4),
            graceful_shutdown_timeout=_DRAIN,
            # Debug mode runs workflow code on this event loop, and not in a thread that is watched for
            # deadlocks. That is safe because the interpreter never blocks.
            debug_mode=True,
        )

    async def leave(self, queue: str, run_id: str) -> None:
        """Stop serving one run's own queue, and close any call that it has open."""
        if (serving := self._workers.pop(queue, None)) is not None:
            self._context.shell_queues.discard(queue)
            leaving = asyncio.create_task(serving.stop())
            self._leaving.add(leaving)
            leaving.add_done_callback(self._leaving.discard)
            await asyncio.sleep(0)
            await self._activities.in_flight.close(run_id)
            await asyncio.to_thread(self._lease.leave_queue, queue)

    async def drain(self) -> None:
        """Take no more work, and wait for the calls in flight."""
        self._draining = True
        await asyncio.to_thread(self.mark_planned_stop)
        self._leaving |= {asyncio.create_task(serving.stop()) for serving in self._workers.values()}
        await asyncio.sleep(0.05)
        while self._activities.in_flight.run_ids():
            await asyncio.sleep(0.05)

    async def close(self) -> None:
        """Stop now. Calls still in flight are closed and billed as unconfirmed."""
        duties = [*self._duties.tasks, *self._takeovers.values()]
        for duty in duties:
            duty.cancel()
        stopping = self._leaving | {asyncio.create_task(serving.stop()) for serving in self._workers.values()}
        self._workers.clear()
        await asyncio.sleep(0)
        await self.batches.close()
        await self._activities.close()
        await self.notifier.finish_sending()
        # The wait is limited, because while Temporal is unreachable the SDK's worker would try for ever to
        # report its results.
        _, stuck = await asyncio.wait([*stopping, *duties], timeout=_GOODBYE_SECONDS)
        await asyncio.to_thread(self._lease.stop, clean=not stuck)
        self._context.close()
        for observer in self._context.observers:
            await asyncio.to_thread(observer.close)

    async def _take_over_from_lost(self) -> None:
        async def take_over(worker_id: str) -> None:
            # An RPCError means that Temporal is unavailable. The takeover is tried again later.
            with self._duties.guarding("takeover"), suppress(RPCError):
                await take_over_from(worker_id, self._store, self._temporal)
            await asyncio.sleep(1)
            del self._takeovers[worker_id]

        for worker_id in set(self._lease.lost_workers) - self._takeovers.keys():
            self._takeovers[worker_id] = asyncio.create_task(take_over(worker_id))

    async def _reconcile(self) -> None:
        """Check the next few live runs on this worker's queues against their workflows, and repair them.

        Successive calls go through all the live runs, then start over. A run whose check raises is not
        checked again until the next pass.
        """
        due = self._to_reconcile = self._to_reconcile or await asyncio.to_thread(
            self._live_runs, list(self._workers)
        )
        for _ in range(min(len(due), _RECONCILED_AT_A_TIME)):
            await self._executions.reconcile(due.pop(0))

    async def _adopt(self) -> None:
        context = self._context

        def can_serve(queue: str, needs_files: bool) -> bool:
            return queue in self._workers and (queue in context.shell_queues or not needs_files)

        if context.settings.task_queue in self._workers and not self._draining:
            for run in await asyncio.to_thread(adopt_orphans, self._store, context.settings, can_serve):
                await self._executions.launch(run)

    def _tends(self, run: runs.RunRow) -> bool:
        """A shared worker also bills the batches of runs that have ended, wherever those ran."""
        return run.queue in self._workers or (
            run.ended and self._context.settings.task_queue in self._workers
        )

    def _live_runs(self, queues: list[str]) -> list[runs.RunRow]:
        with self._store.read() as tx:
            return [run for queue in queues for run in runs.running_on(tx, queue)]
