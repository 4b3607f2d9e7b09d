"""What the activities of one worker share."""

from __future__ import annotations

import asyncio
import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import TypeVar

from cachetools import LRUCache, cachedmethod
from structlog.contextvars import bind_contextvars

from rondel_activities import open_files
from rondel_activities.execution.budget_waits import BudgetWaits
from rondel_activities.execution.cache_warming import CacheWarming
from rondel_activities.execution.quarantine import Quarantine
from rondel_activities.execution.stored_run import StoredRun
from rondel_activities.execution.throttle import Throttle
from rondel_activities.observing import Observer
from rondel_core.config.settings import Settings
from rondel_core.errors import UnavailableError
from rondel_core.logs import log
from rondel_core.messages.codec import from_data
from rondel_core.messages.results import NoResult
from rondel_core.messages.sealing import Seal
from rondel_core.messages.skeleton import ROOT
from rondel_core.messages.submission import Submission
from rondel_core.messages.tasks import ActivityTask, StepTask
from rondel_formats.confinement import confined_templates
from rondel_store import Store, Transaction
from rondel_store.db.writer import Writer
from rondel_store.runs import progress, runs
from rondel_store.runs.values import Cache, Values

Result = TypeVar("Result")
_CACHED_FLOWS = 2048
_READING_THREADS = 10


class WorkerContext:
    def __init__(self, store: Store, settings: Settings, worker_id: str, seal: Seal) -> None:
        self.store = store
        self.settings = settings
        self.worker_id = worker_id
        self.seal = seal
        self._store_ahead_by = time.time() - time.monotonic()
        self.writer = Writer(store)
        self.shell_queues: set[str] = set()
        """The queues whose runs may run commands and touch files."""
        self.limited_queues: set[str] = set()
        """The queues with a limit on concurrent activities. A local activity would bypass that limit."""
        self.followed: set[str] = set()
        """The runs whose text someone is watching."""
        self.terminals: dict[str, int] = {}
        """For each program that the user is watching in this process: the descriptor for its standard output."""
        self.shown_programs: set[str] = set()
        self.throttles: defaultdict[str, Throttle] = defaultdict(Throttle)
        self.connections = open_files.Connections()
        self.quarantine = Quarantine()
        self.warming = CacheWarming()
        self.budget_waits = BudgetWaits()
        self.stopping = False
        """The worker has been told to stop, so no function is to blame for its end."""
        self.is_unattended = False
        """The process runs in the background, so nobody is there to make a choice."""
        self.waiting_functions = 0
        """How many approvals and sleeps durable functions are waiting for on this worker."""
        self.observers: list[Observer] = []
        self.cache = Cache()
        # A separate pool, so that slow expressions cannot use up the threads that the rest of the process
        # needs.
        self._readers = ThreadPoolExecutor(_READING_THREADS, "rondel-read")
        self._runs: LRUCache[tuple[str, str], StoredRun] = LRUCache(_CACHED_FLOWS)
        self._runs_lock = threading.Lock()

    def close(self) -> None:
        self.writer.close()
        self._readers.shutdown(wait=False)

    def tell_observers(self, tell: Callable[[Observer], object]) -> None:
        """Call `tell` with each observer. An error is only logged, so that telemetry cannot fail a step."""
        for observer in self.observers:
            try:
                tell(observer)
            except Exception:
                log.error("an observer raised", exc_info=True)

    async def read(self, task: ActivityTask, use: Callable[[StoredRun, Values], Result]) -> Result:
        def in_transaction() -> Result:
            with self.store.read() as tx:
                values = Values(tx, task.run, self.cache)
                run = self._stored_run(values, task)
                with confined_templates(run.submission.sent):
                    return use(run, values)

        return await self.off_the_loop(in_transaction)

    async def off_the_loop(self, work: Callable[[], Result]) -> Result:
        """Run `work` on a thread, since a user's expression, template or schema may take seconds."""
        return await asyncio.get_running_loop().run_in_executor(self._readers, copy_context().run, work)

    async def run_of(self, task: ActivityTask) -> StoredRun:
        with self._runs_lock:
            cached = self._runs.get((task.run, task.stamp))
        return cached or await self.read(task, lambda run, _: run)

    async def name_step(self, task: StepTask) -> str | None:
        """The step's name, which every log line of this activity then carries."""
        step = None if task.node == ROOT else (await self.run_of(task)).step(task.node).label
        bind_contextvars(step=step, iteration=task.iteration)
        return step

    def admit(self, tx: Transaction, task: ActivityTask) -> NoResult | None:
        """Lock the run and write the task's notes. Gives a halt if the task may not go ahead."""
        return self.admit_and_see_if_new(tx, task)[0]

    def admit_and_see_if_new(self, tx: Transaction, task: ActivityTask) -> tuple[NoResult | None, bool]:
        """As `admit`. Also gives whether the task's notes took the run further than any epoch has been."""
        if halt := self.halt_for(self.run_row(tx, task, lock=True), task):
            return halt, False
        return None, progress.apply(tx, task.run, task.epoch, task.notes)

    def seconds_left(self, task: StepTask, tx: Transaction | None = None) -> float:
        """The seconds until the task's deadline, by the store's clock.

        With no `tx`, the store's time is estimated from its last reading and this process's monotonic clock.
        """
        if task.deadline is None:
            return math.inf
        if tx:
            self._store_ahead_by = tx.now - time.monotonic()
        return task.deadline.at - (time.monotonic() + self._store_ahead_by)

    def halt_for(self, run: runs.RunRow, task: ActivityTask) -> NoResult | None:
        if run.ended or run.epoch != task.epoch:
            return NoResult(halt="cancelled" if run.status == "cancelled" else "stale")
        return None

    @cachedmethod(
        lambda self: self._runs,
        key=lambda _, values, task: (task.run, task.stamp),
        lock=lambda self: self._runs_lock,
    )
    def _stored_run(self, values: Values, task: ActivityTask) -> StoredRun:
        return StoredRun(
            task.run, from_data(Submission, values.resolve(self.run_row(values.tx, task).submission_key))
        )

    def run_row(self, tx: Transaction, task: ActivityTask, lock: bool = False) -> runs.RunRow:
        run = runs.get(tx, task.run, lock=lock)
        if run is None or run.stamp != task.stamp:
            raise UnavailableError(
                f"The run {task.run} is not in this worker's store at {self.store.driver.place}, so it is left "
                "for another worker. Give every worker and client the same RONDEL_DATABASE_URL.",
                code="WRONG_STORE",
            )
        return run
