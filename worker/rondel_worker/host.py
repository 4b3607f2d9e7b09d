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
from rondel_activities.observing import Observer
from rondel_activities.services import Services
from rondel_client.executions import Executions
from rondel_core.errors import UnavailableError
from rondel_core.logs import log
from rondel_core.providers import usable_providers
from rondel_core.settings import Settings
from rondel_store import Store, runs
from rondel_store.leases import shell_mark
from rondel_worker.lease import LeaseKeeper
from rondel_worker.notifier import Notifier
from rondel_worker.polling import Polling
from rondel_worker.takeover import take_over_from
from rondel_workflows import RunWorkflow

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
        settings: Callable[[], Settings],
        temporal: Client,
        executions: Executions,
    ) -> None:
        # Temporal shows this, so `doctor` can tell a worker that has another store.
        self.id = f"{os.getpid()}@{platform.node()}.{secrets.token_hex(3)}/{store_id}"
        self._version = version("rondel")
        self._draining = False
        self._store = store
        self._temporal = temporal
        self._executions = executions
        self._services = Services(store, settings, self.id)
        self._activities = Activities(self._services)
        self._cached_workflows = 0 if settings().get("RONDEL_WORKFLOW_CACHE") == "off" else 1000
        self._workers: dict[str, Polling] = {}
        self._leaving: set[asyncio.Task[None]] = set()
        loop, flights = asyncio.get_running_loop(), self._activities.flights
        self._lease = LeaseKeeper(
            store,
            self.id,
            {"version": self._version, "providers": usable_providers(settings())},
            flights.run_ids,
            lambda ended: loop.call_soon_threadsafe(flights.cut, ended, "the run's end"),
            lambda followed: setattr(self._services, "followed", followed),
        )
        if endpoint := settings().traces_endpoint:
            from rondel_worker.tracing import Tracing

            self.observe(Tracing(settings(), endpoint))
        self._lease.start()
        self._chores = [
            asyncio.create_task(self._take_over_from_lost()),
            asyncio.create_task(self._reconcile()),
            asyncio.create_task(Notifier(store, settings()).keep_delivering()),
        ]

    def observe(self, observer: Observer) -> None:
        self._services.observers.append(observer)

    def on_run_ended(self, tell: Callable[[str], None]) -> None:
        class Endings(Observer):
            def run_ended(self, run: runs.RunRow) -> None:
                tell(run.id)

        self.observe(Endings())

    def in_flight(self) -> int:
        return len(self._activities.flights)

    async def troubles(self) -> list[str]:
        """Why this worker cannot take work now. Empty if it can."""
        found = ["It is finishing its calls, to stop."] * self._draining
        if not self._lease.is_current():
            found.append("The store cannot be written.")
        try:
            async with asyncio.timeout(_HEALTH_SECONDS):
                await self._executions.check()
        except (UnavailableError, TimeoutError):
            found.append("Temporal does not answer.")
        return found

    def serves(self, queue: str) -> bool:
        """Raises if the queue's worker has died."""
        if queue in self._workers and not self._draining:
            self._workers[queue].require_alive()
        return queue in self._workers

    async def serve(self, queue: str, concurrency: int | None = None, *, allow_shell: bool) -> None:
        """If the store is away this raises, and it can be called again."""
        if queue not in self._workers:
            self._workers[queue] = Polling(self._temporal, partial(self._worker_for, queue, concurrency))
            if allow_shell:
                self._services.shell_queues.add(queue)
        marked = queue in self._services.shell_queues and queue == self._services.settings.host_queue
        if not self._lease.has_joined(queue):
            await asyncio.to_thread(self._lease.join_queues, [queue, *[shell_mark(queue)] * marked])

    def _worker_for(self, queue: str, concurrency: int | None) -> Worker:
        return Worker(
            self._temporal,
            task_queue=queue,
            identity=self.id,
            # Without one, the SDK spends a quarter of a second hashing every module that is loaded.
            build_id=f"rondel-{self._version}",
            workflows=[RunWorkflow],
            activities=self._activities.definitions(),
            max_concurrent_activities=concurrency or _DEFAULT_CONCURRENCY,
            # Each open poll of a frozen worker swallows a task.
            max_concurrent_activity_task_polls=2,
            max_cached_workflows=self._cached_workflows,
            # The default of 10 s is added to every takeover.
            sticky_queue_schedule_to_start_timeout=timedelta(seconds=1),
            max_heartbeat_throttle_interval=timedelta(seconds=4),
            graceful_shutdown_timeout=_DRAIN,
        )

    async def leave(self, queue: str, run_id: str) -> None:
        """Stop serving one run's own queue, and close any call that it has open."""
        if (serving := self._workers.pop(queue, None)) is not None:
            self._services.shell_queues.discard(queue)
            leaving = asyncio.create_task(serving.stop())
            self._leaving.add(leaving)
            leaving.add_done_callback(self._leaving.discard)
            await asyncio.sleep(0)
            await self._activities.flights.close(run_id)
            await asyncio.to_thread(self._lease.leave_queue, queue)

    async def drain(self) -> None:
        """Take no more work, and wait for the calls in flight."""
        self._draining = True
        self._leaving |= {asyncio.create_task(serving.stop()) for serving in self._workers.values()}
        await asyncio.sleep(0.05)
        while self._activities.flights.run_ids():
            await asyncio.sleep(0.05)

    async def close(self) -> None:
        """Stop now. Calls still in flight are closed and billed as unconfirmed."""
        for chore in self._chores:
            chore.cancel()
        stopping = self._leaving | {asyncio.create_task(serving.stop()) for serving in self._workers.values()}
        self._workers.clear()
        await asyncio.sleep(0)
        await self._activities.close()
        # With Temporal away, a worker would wait for ever to report.
        _, stuck = await asyncio.wait([*stopping, *self._chores], timeout=_GOODBYE_SECONDS)
        await asyncio.to_thread(self._lease.stop, clean=not stuck)
        self._services.writer.close()
        for observer in self._services.observers:
            await asyncio.to_thread(observer.close)

    async def _take_over_from_lost(self) -> None:
        busy: set[str] = set()

        async def take_over(worker_id: str) -> None:
            try:
                await take_over_from(worker_id, self._store, self._temporal)
            except (RPCError, UnavailableError) as error:
                log.debug("takeover must wait", worker=worker_id, reason=str(error))
            await asyncio.sleep(1)
            busy.discard(worker_id)

        async with asyncio.TaskGroup() as takeovers:
            while True:
                for worker_id in set(self._lease.lost_workers) - busy:
                    busy.add(worker_id)
                    takeovers.create_task(take_over(worker_id))
                await asyncio.sleep(0.1)

    async def _reconcile(self) -> None:
        """Go round the live runs of these queues, a few at a time."""
        due: list[runs.RunRow] = []
        while True:
            await asyncio.sleep(_RECONCILE_SECONDS)
            with suppress(UnavailableError):
                due = due or await asyncio.to_thread(self._live_runs, list(self._workers))
                batch, due = due[:_RECONCILED_AT_A_TIME], due[_RECONCILED_AT_A_TIME:]
                for run in batch:
                    await self._executions.reconcile(run)

    def _live_runs(self, queues: list[str]) -> list[runs.RunRow]:
        with self._store.read() as tx:
            return [run for queue in queues for run in runs.running_on(tx, queue)]
