"""What the activities of one worker share."""

from __future__ import annotations

import asyncio
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from pathlib import Path
from typing import Any, TypeVar

from rondel_activities import open_files
from rondel_activities.builtin.file_tools import FILE_FUNCTIONS
from rondel_activities.execution.quarantine import Quarantine
from rondel_activities.execution.throttle import Throttle
from rondel_activities.observing import Observer
from rondel_core.config.settings import Settings
from rondel_core.errors import StepError, UnavailableError
from rondel_core.flow.model import Budget, Flow, ModelOptions, PromptStep, Step, TalkStep, ToolOptions
from rondel_core.flow.queries import budget_of, speakers, walk
from rondel_core.functions import FUNCTIONS, Function
from rondel_core.languages.templates import render
from rondel_core.logs import log
from rondel_core.messages.activities import Order, Outcome, Task, from_data
from rondel_core.messages.refs import Ref
from rondel_core.messages.submission import Submission
from rondel_formats.confinement import confined_templates
from rondel_store import Store, Transaction
from rondel_store.db.writer import Writer
from rondel_store.runs import progress, runs
from rondel_store.runs.values import Cache, Values

Result = TypeVar("Result")
_CACHED_FLOWS = 2048
_READING_THREADS = 10


class StoredRun:
    """A run's flow and options, parsed once."""

    def __init__(self, run_id: str, submission: Submission) -> None:
        self.id = run_id
        self.submission = submission
        self.flow = Flow.model_validate(submission.flow)
        self._steps = list(walk(self.flow))
        self._speakers: dict[int, dict[tuple[str, int], ModelOptions]] = {}
        self._flow_hash = self.flow.digest()

    def step(self, index: int) -> Step:
        return self._steps[index][0]

    def budget(self, index: int) -> Budget:
        own = budget_of(self.step(index)) or Budget()
        return own.model_copy(update=self.submission.loop_budgets.get(str(index)))

    def max_wait(self, index: int) -> float | None:
        """That of the innermost flow around the step that sets one."""
        return next((flow.max_wait for flow in reversed(self._steps[index][1]) if flow.max_wait), None)

    def speaker(self, task: Task) -> ModelOptions:
        if task.node not in self._speakers:
            self._speakers[task.node] = speakers(*self._steps[task.node])
        return self._speakers[task.node][
            task.role, task.position if task.role == "judge" else task.party or 0
        ]

    def tool_options(self, index: int, party: int | None) -> ToolOptions:
        step = self.step(index)
        if isinstance(step, TalkStep) and party is not None:
            return step.talk.parties[party]
        return step if isinstance(step, PromptStep) else ToolOptions()

    def tools(self, index: int, party: int | None) -> dict[str, Function]:
        """By the names that the model knows. What comes before a dot only keeps agents' tools apart."""
        return {
            name.rpartition(".")[2]: self.function(name) for name in self.tool_options(index, party).tools
        }

    def function(self, name: str) -> Function:
        if (
            found := FUNCTIONS.find(name, self.id, self._flow_hash, self.submission)
            or FILE_FUNCTIONS.get(name)
        ) is None:
            app = self.submission.app
            of_flow = f" of the flow `{app.flow_name}`" if app and app.flow_name else ""
            raise StepError(
                f"This worker has no function `{name}`{of_flow}. Give it the module that defines it, with --app.",
                code="FUNCTION_NOT_FOUND",
            )
        return found

    def folder(self, template: str | None, names: dict[str, Any]) -> Path:
        return Path(self.submission.folder or "") / Path(render(template or "", names)).expanduser()

    def variables(self, values: Values, names: dict[str, Ref]) -> dict[str, Any]:
        return {"run": {"id": self.id}, **values.resolve(names)}


class Services:
    def __init__(self, store: Store, settings: Settings, worker_id: str) -> None:
        self.store = store
        self.settings = settings
        self.worker_id = worker_id
        self.writer = Writer(store)
        self.shell_queues: set[str] = set()
        """The queues whose runs may run commands and touch files."""
        self.followed: set[str] = set()
        """The runs whose text someone is watching."""
        self.throttles: defaultdict[str, Throttle] = defaultdict(Throttle)
        self.connections = open_files.Connections()
        self.quarantine = Quarantine()
        self.stopping = False
        """The worker has been told to stop, so no function is to blame for its end."""
        self.observers: list[Observer] = []
        self.cache = Cache()
        # Its own threads, so that slow expressions cannot take those that the rest of the process needs.
        self._readers = ThreadPoolExecutor(_READING_THREADS, "rondel-read")
        self._runs: OrderedDict[tuple[str, str], StoredRun] = OrderedDict()
        self._runs_lock = threading.Lock()

    def close(self) -> None:
        self.writer.close()
        self._readers.shutdown(wait=False)

    def tell_observers(self, tell: Callable[[Observer], object]) -> None:
        """A fault in a metric or a trace is no reason to fail a step."""
        for observer in self.observers:
            try:
                tell(observer)
            except Exception:
                log.error("an observer raised", exc_info=True)

    async def read(self, order: Order, use: Callable[[StoredRun, Values], Result]) -> Result:
        def in_transaction() -> Result:
            with self.store.read() as tx:
                values = Values(tx, order.run, self.cache)
                run = self._stored_run(tx, values, order)
                with confined_templates(run.submission.sent):
                    return use(run, values)

        return await self.off_the_loop(in_transaction)

    async def off_the_loop(self, work: Callable[[], Result]) -> Result:
        """For whatever runs a user's expression, template or schema, any of which may take seconds."""
        return await asyncio.get_running_loop().run_in_executor(self._readers, copy_context().run, work)

    async def run_of(self, order: Order) -> StoredRun:
        return self._runs.get((order.run, order.stamp)) or await self.read(order, lambda run, _: run)

    def admit(self, tx: Transaction, order: Order) -> Outcome | None:
        """Lock the run and write the order's notes. Gives the outcome of an order that may not go ahead."""
        if halt := self.halt_for(self.run_row(tx, order, lock=True), order):
            return halt
        progress.apply(tx, order.run, order.epoch, order.notes)
        return None

    def halt_for(self, run: runs.RunRow, order: Order) -> Outcome | None:
        if run.ended or run.epoch != order.epoch:
            return Outcome(halt="cancelled" if run.status == "cancelled" else "stale")
        return None

    def _stored_run(self, tx: Transaction, values: Values, order: Order) -> StoredRun:
        key = (order.run, order.stamp)
        if (run := self._runs.get(key)) is None:
            run = StoredRun(
                order.run, from_data(Submission, values.resolve(self.run_row(tx, order).submission_key))
            )
        with self._runs_lock:
            self._runs[key] = run
            self._runs.move_to_end(key)
            if len(self._runs) > _CACHED_FLOWS:
                self._runs.popitem(last=False)
        return run

    def run_row(self, tx: Transaction, order: Order, lock: bool = False) -> runs.RunRow:
        run = runs.get(tx, order.run, lock=lock)
        if run is None or run.stamp != order.stamp:
            raise UnavailableError(
                f"The run {order.run} is not in this worker's store at {self.store.driver.place}, so it is left "
                "for another worker. Give every worker and client the same RONDEL_DATABASE_URL.",
                code="WRONG_STORE",
            )
        return run
