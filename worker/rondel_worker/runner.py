"""Working on runs in this process: on one run alone, or on the shared queue.

The worker, with Temporal and the providers' SDKs, is imported only when there is work.
"""

from __future__ import annotations

import asyncio
import gc
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import aclosing, suppress
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any, TypeVar

from rondel_client.control.operations import ResumeOptions
from rondel_client.service import Service
from rondel_client.submit.new_run import NewRun, create, existing
from rondel_client.submit.readiness import RemoteCallers, require_ready
from rondel_core.config.loopback import keep_off_proxies
from rondel_core.config.providers import ModelRoute, route_for
from rondel_core.config.settings import Settings
from rondel_core.config.webhooks import receiver_for
from rondel_core.errors import UnavailableError, WrongSettingError
from rondel_core.flow.model import Flow
from rondel_core.logs import log
from rondel_core.messages.submission import Submission
from rondel_core.registry import REGISTRY
from rondel_store import Store
from rondel_store.runs.runs import RunRow
from rondel_worker.termination import watch_for_sigterm

if TYPE_CHECKING:
    from temporalio.client import Client

    from rondel_worker.host import WorkerHost

Result = TypeVar("Result")
_NOTIFY_SECONDS = 4
_USUAL_START_SECONDS = 120


class Runner:
    def __init__(
        self, settings: Settings, temporal: Client | None = None, remote: RemoteCallers | None = None
    ) -> None:
        """`settings`, `temporal` and `remote` are passed on to the `Service` that the runner makes."""
        watch_for_sigterm()
        keep_off_proxies(settings.urls)
        self._settings, self._store = settings, Store(settings.database_url)
        self.service = Service(settings, self._store, temporal, remote)
        self._queries = self.service.queries
        self._host: WorkerHost | None = None
        self._starting_host = asyncio.Lock()
        self._just_checked: set[str] = set()
        self._working: Counter[str] = Counter()
        """How many callers are working on each run that this process has taken."""
        self._background: dict[str, asyncio.Task[None]] = {}

    async def start(self, new: NewRun) -> bool:
        """Store a run for this process to `work` on. False if it was there already."""
        found = await asyncio.to_thread(existing, self._store, new)
        if new.program:
            REGISTRY.remember(new.id, new.flow, new.program)
        if found:
            return False
        for name in new.notify:
            receiver_for(name, self._settings)
        await self._get_ready(new.id, new.flow, new.submission)
        await asyncio.to_thread(create, self._store, new, None)
        return True

    async def resume(self, run_id: str, options: ResumeOptions | None = None) -> None:
        """Make a paused or failed run ready for this process to `work` on. Other runs keep their status."""
        run = await self.service.control.prepare_to_resume(run_id, options or ResumeOptions())
        if run.status == "failed":
            await self._get_ready(run_id, *await asyncio.to_thread(self._queries.submitted, run_id))
            await self.service.control.move(run)

    async def work(self, run_id: str, *, until_asked: bool = False) -> None:
        """Work on a run in this process until the run ends.

        With `until_asked`, also return when the run is waiting for an approval. While another live worker
        serves the run, this method only waits.
        """
        queue = None
        try:
            async with aclosing(
                self.service.following.while_live(run_id, 0.05 if until_asked else 0.5)
            ) as looks:
                async for run in looks:
                    try:
                        if until_asked and await asyncio.to_thread(self._queries.is_blocked, run_id):
                            return
                        is_served = queue == run.queue and self._host and self._host.serves(run.queue)
                        if not is_served and (taken := await self._take(run)):
                            if queue is None:
                                self._working[run_id] += 1
                            queue = taken.queue
                            await self._launch(taken)
                    except UnavailableError as error:
                        if not self._store.will_recover_from(error):
                            raise
            await self.settle_batches(run_id)
            await self._notify_before_leaving(run_id)
        finally:
            self._just_checked.discard(run_id)
            if queue is not None:
                self._working -= Counter([run_id])
                if run_id not in self._working and self._host:
                    await self._host.leave(queue, run_id)

    async def settle_batches(self, run_id: str) -> None:
        """For a run that has ended: cancel what it and its children have at providers, bill what finished, and remove
        the files. There may be no other worker to do so.
        """
        for each in await asyncio.to_thread(self._queries.with_open_batches, run_id):
            if self._host:
                await self._host.batches.settle(each)
            else:
                from rondel_worker.settling import settle_alone

                await settle_alone(self._store, self._settings, each)

    def work_in_background(
        self, run_id: str, work: Callable[[str], Coroutine[Any, Any, None]] | None = None
    ) -> None:
        if run_id not in self._background:
            self._background[run_id] = asyncio.create_task((work or self.work)(run_id))
            self._background[run_id].add_done_callback(partial(self._left_background, run_id))

    async def serve(self, concurrency: int | None = None, *, allow_shell: bool = False) -> WorkerHost:
        """Serve the shared queue until this runner closes."""
        host = await self.host([route_for(self._settings.default_model, self._settings)])
        for queue in (self._settings.task_queue, *self._settings.host_queues):
            await host.serve(queue, concurrency, allow_shell=allow_shell)
        return host

    async def retry_while_unavailable(self, start: Callable[[], Awaitable[Result]]) -> Result:
        """Call `start`, and retry it while Temporal or the store is unavailable.

        A worker may be started while one of those servers is restarting. A wrong port gives the same error,
        so the retries end after `RONDEL_START_SECONDS`.
        """
        patience = self._settings.number("RONDEL_START_SECONDS", _USUAL_START_SECONDS)
        give_up, told = time.monotonic() + patience, None
        while True:
            try:
                return await start()
            except UnavailableError as error:
                passing = error.code == "TEMPORAL_UNAVAILABLE" or self._store.will_recover_from(error)
                if not passing or isinstance(error, WrongSettingError) or time.monotonic() >= give_up:
                    raise
                if error.code != told:
                    log.warning(f"{error.message} Trying again for up to {patience:g} s.")
                told = error.code
            await asyncio.sleep(0.5)

    async def host(self, routes: Sequence[ModelRoute] = ()) -> WorkerHost:
        """Return this process's `WorkerHost`, which the first call creates.

        That call imports the providers' SDKs for `routes` while it connects to Temporal. Any other SDK is
        imported at its first request.
        """
        async with self._starting_host:
            if self._host is None:
                # Import Temporal's client here, before the thread below imports the worker. Temporal's
                # modules import each other, so two threads must not load them at once.
                connection = self.service.temporal.connection()
                connecting = asyncio.create_task(self.service.temporal.executions())
                try:
                    host_class = await asyncio.to_thread(_import_host, routes)
                    executions = await connecting
                finally:
                    connecting.cancel()
                identity = await asyncio.to_thread(self._store.identity)
                self._host = host_class(
                    self._store, identity, self._settings, await connection.client(), executions
                )
                self._host.on_run_ended(self.service.following.watcher.notify)
            return self._host

    async def drain(self) -> None:
        if self._host:
            await self._host.drain()

    async def close(self) -> None:
        for task in self._background.values():
            task.cancel()
        await asyncio.gather(*self._background.values(), return_exceptions=True)
        host, self._host = self._host, None
        if host:
            await host.close()
        await self.service.close()

    async def _get_ready(self, run_id: str, flow: Flow, submission: Submission) -> None:
        await self.host(await asyncio.to_thread(require_ready, run_id, flow, submission, self._settings))
        self._just_checked.add(run_id)

    async def _take(self, run: RunRow) -> RunRow | None:
        """Take a run for this process, moving it to a queue of its own if it is on a shared queue.

        Returns the run's current row, or None if another worker has the run.
        """
        if run.id not in self._working and await asyncio.to_thread(self._queries.has_a_worker, run):
            return None
        if run.id not in self._just_checked:
            await self._get_ready(run.id, *await asyncio.to_thread(self._queries.submitted, run.id))
        return run if run.own_queue else await self.service.control.move(run)

    async def _launch(self, run: RunRow) -> None:
        await (await self.host()).serve(run.queue, allow_shell=True)
        # If Temporal is unavailable, the host's periodic reconciling starts the workflow later.
        with suppress(UnavailableError):
            executions = await self.service.temporal.executions()
            if not await executions.launch(run):
                await executions.reconcile(run)

    async def _notify_before_leaving(self, run_id: str) -> None:
        """Try for a few seconds to deliver the run's pending notifications.

        There may be no other worker to deliver them once this process exits. A notification that cannot be
        delivered in that time stays pending in the store.
        """
        owed = partial(self._queries.notifications_owed, run_id)
        if len(self._settings.config.notify) > 0 and await asyncio.to_thread(owed) > 0:
            from rondel_worker.duties import Duties
            from rondel_worker.notifier import Notifier

            notifier = self._host.notifier if self._host else Notifier(self._store, self._settings, Duties())
            give_up = time.monotonic() + _NOTIFY_SECONDS
            with suppress(UnavailableError):
                while time.monotonic() < give_up and await asyncio.to_thread(owed) > 0:
                    await notifier.send_due(run_id)
                    await asyncio.sleep(0.05)
                    await notifier.finish_sending()

    def _left_background(self, run_id: str, task: asyncio.Task[None]) -> None:
        del self._background[run_id]
        if not task.cancelled() and (error := task.exception()):
            log.error(
                "this process has stopped working on a run, which can be resumed",
                run=run_id,
                reason=str(error),
            )


def _import_host(routes: Sequence[ModelRoute]) -> type[WorkerHost]:
    """Import `WorkerHost` and the providers' SDKs for `routes`, with the garbage collector off.

    The imports create thousands of classes and no garbage, and collecting would take a fifth of their time.
    """
    collecting = gc.isenabled()
    gc.disable()
    try:
        from rondel_activities.protocols.registry import PROTOCOLS
        from rondel_worker.host import WorkerHost

        for route in routes:
            import_module(PROTOCOLS[route.protocol].sdk)
    finally:
        if collecting:
            gc.enable()
    return WorkerHost
