"""What the activities of one worker share."""

from __future__ import annotations

import asyncio
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, TypeVar

from rondel_core.errors import UnavailableError
from rondel_core.flow import Flow, ModelOptions, Step, speakers, walk
from rondel_core.messages import Order, Outcome, from_data
from rondel_core.refs import Ref
from rondel_core.settings import Settings
from rondel_core.submission import Submission
from rondel_store import Store, Transaction, progress, runs
from rondel_store.values import Cache, Values
from rondel_store.writer import Writer

Result = TypeVar("Result")
_CACHED_FLOWS = 2048


class StoredRun:
    """A run's flow and options, parsed once."""

    def __init__(self, run_id: str, submission: Submission) -> None:
        self.id = run_id
        self.submission = submission
        self.flow = Flow.model_validate(submission.flow)
        self._steps = list(walk(self.flow))
        self._speakers: dict[int, list[ModelOptions]] = {}

    def step(self, index: int) -> Step:
        return self._steps[index][0]

    def speaker(self, index: int, party: int | None) -> ModelOptions:
        if index not in self._speakers:
            self._speakers[index] = speakers(*self._steps[index])
        return self._speakers[index][party or 0]

    def variables(self, values: Values, names: dict[str, Ref]) -> dict[str, Any]:
        return {"run": {"id": self.id}, **values.resolve(names)}


class Services:
    def __init__(self, store: Store, settings: Callable[[], Settings], worker_id: str) -> None:
        self.store = store
        self._settings = settings
        self.worker_id = worker_id
        self.writer = Writer(store)
        self._cache = Cache()
        self._runs: OrderedDict[tuple[str, str], StoredRun] = OrderedDict()

    @property
    def settings(self) -> Settings:
        return self._settings()

    async def read(self, order: Order, use: Callable[[StoredRun, Values], Result]) -> Result:
        def in_transaction() -> Result:
            with self.store.read() as tx:
                values = Values(tx, order.run, self._cache)
                return use(self._stored_run(tx, values, order), values)

        return in_transaction() if self.store.driver.local else await asyncio.to_thread(in_transaction)

    def admit(self, tx: Transaction, order: Order) -> Outcome | None:
        """Lock the run and write the order's notes. Gives the outcome of an order that may not go ahead."""
        run = self._row(tx, order, lock=True)
        if run.ended or run.epoch != order.epoch:
            return Outcome(halt="cancelled" if run.status == "cancelled" else "stale")
        progress.apply(tx, order.run, order.epoch, order.notes)
        return None

    def _stored_run(self, tx: Transaction, values: Values, order: Order) -> StoredRun:
        key = (order.run, order.stamp)
        if (run := self._runs.pop(key, None)) is None:
            run = StoredRun(
                order.run, from_data(Submission, values.resolve(self._row(tx, order).submission_key))
            )
        self._runs[key] = run
        if len(self._runs) > _CACHED_FLOWS:
            self._runs.popitem(last=False)
        return run

    def _row(self, tx: Transaction, order: Order, lock: bool = False) -> runs.RunRow:
        run = runs.get(tx, order.run, lock=lock)
        if run is None or run.stamp != order.stamp:
            raise UnavailableError(
                f"The run {order.run} is not in this worker's store at {self.store.driver.place}, so it is left "
                "for another worker. Give every worker and client the same RONDEL_DATABASE_URL.",
                code="WRONG_STORE",
            )
        return run
