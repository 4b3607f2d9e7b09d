"""One process's use of Rondel. The clients and the CLI are thin layers over this.

Temporal, the worker and `openai` are imported only when something needs them.
"""

from __future__ import annotations

import asyncio
import gc
import getpass
import time
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Collection, Coroutine, Iterator, Mapping
from contextlib import aclosing, contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from rondel_client.control import operations
from rondel_client.control.operations import NewRun
from rondel_client.models import Event
from rondel_client.queries.operations import Reader
from rondel_core.config.settings import Settings
from rondel_core.config.webhooks import receiver_for
from rondel_core.errors import InputError, UnavailableError
from rondel_core.functions import FUNCTIONS, Function
from rondel_core.logs import log
from rondel_core.messages.submission import Submission
from rondel_store import Store
from rondel_store.coordination.watching import Watcher
from rondel_store.runs import runs
from rondel_store.runs.runs import RunRow
from rondel_worker.termination import watch_for_sigterm

if TYPE_CHECKING:
    from temporalio.client import Client

    from rondel_client.temporal.connection import Connection
    from rondel_client.temporal.executions import Executions
    from rondel_worker.host import WorkerHost

_LOOK_AGAIN_SECONDS = 2
_NOTIFY_SECONDS = 4
_FOLLOW_SECONDS = 8
_RECONCILED_A_SECOND = 2


class Session:
    def __init__(self, settings: Settings, temporal: Client | None = None) -> None:
        """`temporal` is a connection that the program already has."""
        self.settings = settings
        watch_for_sigterm()
        self._given_client = temporal
        self.store = Store(settings.database_url)
        self.reader = Reader(self.store)
        self.watcher = Watcher(self.store)
        self._connection: Connection | None = None
        self._host: WorkerHost | None = None
        self._starting_host = asyncio.Lock()
        self._working: Counter[str] = Counter()
        self._background: dict[str, asyncio.Task[None]] = {}

    async def close(self) -> None:
        for task in self._background.values():
            task.cancel()
        await asyncio.gather(*self._background.values(), return_exceptions=True)
        host, connection, self._host, self._connection = self._host, self._connection, None, None
        if host:
            await host.close()
        if connection:
            await connection.close()
        self.store.close()

    async def submit(self, new: NewRun) -> RunRow:
        """Hand a run to the workers of the shared queue."""
        if (run := await asyncio.to_thread(operations.existing, self.store, new)) and run.ended:
            return run
        executions = await self.executions()
        run = await asyncio.to_thread(
            operations.submit, self.store, new, self.settings.queue_for(new.submission.host)
        )
        # The run exists now. If Temporal did not hear of it, a worker or `wait` will tell it.
        with suppress(UnavailableError):
            await executions.launch(run)
        return run

    async def open(self, new: NewRun, functions: Mapping[str, Function] | None = None) -> RunRow:
        """Create a run for this process to `work` on, unless it exists. `functions` are the run's own."""
        run = await asyncio.to_thread(operations.existing, self.store, new)
        if functions is not None:
            FUNCTIONS.of_run.setdefault(new.id, functions)
        if run:
            return run
        for name in new.notify:
            receiver_for(name, self.settings)
        await self._ready_for(new.id, new.submission)
        return await asyncio.to_thread(operations.submit, self.store, new, None)

    async def requeue(self, run_id: str) -> None:
        """As `revive`, for the workers of the shared queue. They also get a run whose own process is gone."""
        before = await self._row(run_id)
        if before.paused:
            await asyncio.to_thread(operations.set_paused, self.store, run_id, False)
        if before.status not in ("running", "failed"):
            return
        submission = await asyncio.to_thread(operations.submission_of, self.store, before)
        executions, queue = await self.executions(), self.settings.queue_for(submission.host)
        run = await asyncio.to_thread(operations.take_over, self.store, before, queue)
        if run.epoch != before.epoch:
            await executions.close(before, served=False)
            with suppress(UnavailableError):
                await executions.launch(run)

    async def revive(self, run_id: str) -> RunRow:
        """Let a paused run go on, or a failed one from the step that failed. Any other run stays as it is."""
        run = await self._row(run_id)
        if run.paused:
            await asyncio.to_thread(operations.set_paused, self.store, run_id, False)
        if run.status != "failed":
            return run
        await self._ready_for(run.id, await asyncio.to_thread(operations.submission_of, self.store, run))
        return await asyncio.to_thread(operations.take_over, self.store, run)

    async def work(self, run_id: str, *, until_asked: bool = False) -> None:
        """Work on one run until it ends, or until it needs an approval. While another live worker has it, just wait."""
        queue = None
        try:
            async with aclosing(self._until_ended(run_id, 0.05 if until_asked else 0.5)) as looks:
                async for run in looks:
                    with self._outlasting_the_store():
                        if until_asked and await asyncio.to_thread(self.reader.is_blocked, run_id):
                            return
                        serving = queue == run.queue and self._host and self._host.serves(run.queue)
                        if not serving and (taken := await self._take(run)):
                            self._working[taken.queue] += queue is None
                            queue = taken.queue
                            await self._serve_alone(taken)
            await self._notify_before_leaving(run_id)
        finally:
            if queue is not None:
                self._working[queue] -= 1
                if not self._working[queue]:
                    del self._working[queue]
                    if self._host:
                        await self._host.leave(queue, run_id)

    @contextmanager
    def _outlasting_the_store(self) -> Iterator[None]:
        try:
            yield
        except UnavailableError as error:
            if not self.store.will_recover_from(error):
                raise

    async def _notify_before_leaving(self, run_id: str) -> None:
        """This process may be the last one. What it cannot deliver in a few tries stays owed."""
        owed = partial(self.reader.notifications_owed, run_id)
        if len(self.settings.config.notify) > 0 and await asyncio.to_thread(owed) > 0:
            from rondel_worker.duties import Duties
            from rondel_worker.notifier import Notifier

            notifier = self._host.notifier if self._host else Notifier(self.store, self.settings, Duties())
            give_up = time.monotonic() + _NOTIFY_SECONDS
            with suppress(UnavailableError):
                while time.monotonic() < give_up and await asyncio.to_thread(owed) > 0:
                    await notifier.send_due(run_id)
                    await asyncio.sleep(0.05)
                    await notifier.finish_sending()

    def work_in_background(
        self, run_id: str, work: Callable[[], Coroutine[Any, Any, None]] | None = None
    ) -> None:
        if run_id not in self._background:
            self._background[run_id] = asyncio.create_task(work() if work else self.work(run_id))
            self._background[run_id].add_done_callback(partial(self._left_background, run_id))

    def _left_background(self, run_id: str, task: asyncio.Task[None]) -> None:
        del self._background[run_id]
        if not task.cancelled() and (error := task.exception()):
            log.error(
                "this process has stopped working on a run, which can be resumed",
                run=run_id,
                reason=str(error),
            )

    async def wait(self, run_id: str) -> None:
        checked_at = time.monotonic()
        async with aclosing(self._until_ended(run_id, _LOOK_AGAIN_SECONDS)) as looks:
            async for run in looks:
                # However many runs are waited for, Temporal is asked about a few a second.
                if time.monotonic() - checked_at > max(1, len(self.watcher) / _RECONCILED_A_SECOND):
                    with suppress(UnavailableError):
                        if executions := await self.running_executions():
                            await executions.reconcile(run)
                    checked_at = time.monotonic()

    async def follow(
        self,
        run_id: str,
        after: int = 0,
        types: Collection[str] | None = None,
        steps: Collection[str] | None = None,
    ) -> AsyncGenerator[Event]:
        await self._row(run_id)  # From here on, a store that goes away is waited for.
        renew_at = 0.0
        with self.watcher.bell(run_id, every_event=True) as bell:
            while True:
                if (types is None or "text" in types) and time.monotonic() > renew_at:
                    await asyncio.to_thread(self._ask_for_text, run_id)
                    renew_at = time.monotonic() + _FOLLOW_SECONDS / 4
                try:
                    events, over = await asyncio.to_thread(self.reader.events, run_id, after)
                except UnavailableError:
                    events, over = [], False
                for event in events:
                    after = event.seq
                    if (types is None or event.type in types) and (steps is None or event.step in steps):
                        yield event
                if over:
                    return
                if not events:
                    await bell.wait(_LOOK_AGAIN_SECONDS)

    def _ask_for_text(self, run_id: str) -> None:
        with suppress(UnavailableError), self.store.write(synced=False) as tx:
            runs.follow(tx, run_id, _FOLLOW_SECONDS)

    async def cancel(self, run_id: str) -> None:
        run = await asyncio.to_thread(operations.cancel, self.store, run_id)
        with suppress(UnavailableError):
            if run.status == "cancelled" and (executions := await self.running_executions()):
                await executions.close(run, served=await asyncio.to_thread(self.reader.is_served, run.queue))

    async def answer(
        self,
        run_id: str,
        approved: bool,
        request: str | None = None,
        comment: str | None = None,
        by: str | None = None,
    ) -> int:
        """Answer an approval. Gives the number of the turn that came before it."""
        with suppress(OSError, KeyError):
            by = by or getpass.getuser()
        asked = await asyncio.to_thread(operations.answer, self.store, run_id, approved, request, comment, by)
        # If this is lost, whoever next works on the run finds the answer in the store.
        with suppress(UnavailableError):
            if executions := await self.running_executions():
                await executions.wake(await self._row(run_id))
        return asked.after_turn

    async def serve(self, concurrency: int | None = None, *, allow_shell: bool = False) -> WorkerHost:
        """Serve the shared queue from this process until it closes."""
        host = await self.host()
        for queue in (self.settings.task_queue, *self.settings.host_queues):
            await host.serve(queue, concurrency, allow_shell=allow_shell)
        return host

    async def drain(self) -> None:
        if self._host:
            await self._host.drain()

    def connection(self) -> Connection:
        from rondel_client.temporal.connection import Connection

        self._connection = self._connection or Connection(self.settings, self._given_client)
        return self._connection

    async def executions(self) -> Executions:
        from rondel_client.temporal.executions import Executions

        per_history = self.settings.number("RONDEL_ACTIVITIES_PER_HISTORY", 0)
        return Executions(self.store, await self.connection().client(), int(per_history))

    async def running_executions(self) -> Executions | None:
        """None rather than start the embedded engine, for jobs that the store alone can do."""
        from rondel_client.temporal.embedded.engine import EmbeddedEngine

        if (
            self.settings.embedded
            and not self._given_client
            and EmbeddedEngine(self.settings).address is None
        ):
            return None
        return await self.executions()

    async def host(self) -> WorkerHost:
        async with self._starting_host:
            if self._host is None:
                # The engine starts while `openai` loads. Temporal's modules import each other, so two
                # threads must not load them at once: they come first.
                self.connection()
                connecting = asyncio.create_task(self.executions())
                try:
                    host_class = await asyncio.to_thread(_import_host)
                    executions = await connecting
                finally:
                    connecting.cancel()
                identity, temporal = (
                    await asyncio.to_thread(self.store.identity),
                    await self.connection().client(),
                )
                self._host = host_class(self.store, identity, self.settings, temporal, executions)
                self._host.on_run_ended(self.watcher.ring)
            return self._host

    async def _ready_for(self, run_id: str, submission: Submission) -> WorkerHost:
        from rondel_client.submit.preparing import require_functions, require_providers

        if submission.host and not self.settings.is_this_host(submission.host):
            raise InputError(
                f"The run `{run_id}` works on files of the host {submission.host}. Go on with it there.",
                code="WRONG_HOST",
            )
        require_providers(submission, self.settings)
        await asyncio.to_thread(require_functions, run_id, submission)
        return await self.host()

    async def _take(self, run: RunRow) -> RunRow | None:
        """The run, on a queue of its own. None if it is another's."""
        ours = run.queue in self._working
        if not ours and await asyncio.to_thread(self.reader.is_served, run.queue):
            return None
        await self._ready_for(run.id, await asyncio.to_thread(operations.submission_of, self.store, run))
        executions, before = await self.executions(), run
        if not run.own_queue:
            run = await asyncio.to_thread(operations.take_over, self.store, run)
            if run.epoch == before.epoch:
                return None
            await executions.close(before, served=False)
        return run

    async def _serve_alone(self, run: RunRow) -> None:
        await (await self.host()).serve(run.queue, allow_shell=True)
        with suppress(UnavailableError):  # The worker's own rounds try again.
            await (await self.executions()).reconcile(run)

    async def _row(self, run_id: str) -> RunRow:
        return (
            self.reader.row(run_id)
            if self.store.driver.local
            else await asyncio.to_thread(self.reader.row, run_id)
        )

    async def _until_ended(self, run_id: str, seconds: float) -> AsyncGenerator[RunRow]:
        """The run's row while it is live: at any news, and at least this often. A store that goes away is waited for."""
        run = await self._row(run_id)
        if run.ended:
            return
        with self.watcher.bell(run_id, every_event=False) as bell:
            while not run.ended:
                yield run
                await bell.wait(seconds)
                with suppress(UnavailableError):
                    run = await self._row(run_id)


def _import_host() -> type[WorkerHost]:
    """Thousands of classes are made here, none of them garbage. Looking for some would take a fifth of the time."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        from rondel_worker.host import WorkerHost
    finally:
        if collecting:
            gc.enable()
    return WorkerHost
