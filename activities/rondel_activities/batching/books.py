"""The store's side of one batch: its state, and the billing of its lines."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from rondel_activities.paid_calls.executor import settle_line
from rondel_core.messages.endings import Failure
from rondel_core.messages.refs import word
from rondel_store import Store, Transaction
from rondel_store.billing import batch_lines, batches
from rondel_store.billing.batch_lines import Line
from rondel_store.billing.batches import BatchRow, Ending
from rondel_store.billing.ledger import Settlement
from rondel_store.coordination import claims
from rondel_store.runs import erasure, events, runs
from rondel_store.runs.runs import RunRow
from rondel_store.runs.values import Values

Result = TypeVar("Result")
LINES_AT_ONCE = 100


class OvertakenError(Exception):
    """Another worker has moved the batch on."""


@dataclass
class Books:
    store: Store
    batch: BatchRow
    run: RunRow

    async def move(self, also: Callable[[Transaction], object] = lambda tx: None, **columns: Any) -> None:
        """Change the batch, and do `also` in the same commit. Raises an `OvertakenError` if it is not as last seen."""

        def change(tx: Transaction) -> BatchRow:
            found = batches.get(tx, self.batch.id)
            if (found.state, found.submitted_at) != (self.batch.state, self.batch.submitted_at):
                raise OvertakenError
            batches.change(
                tx,
                found.id,
                **{name: value(tx) if callable(value) else value for name, value in columns.items()},
            )
            also(tx)
            return batches.get(tx, found.id)

        self.batch = await self._write(change)

    async def begin_sending(self) -> None:
        def unless_stopped(tx: Transaction) -> None:
            if (run := runs.get(tx, self.run.id)) is None or run.ended or run.paused:
                raise OvertakenError

        await self.move(unless_stopped, state="sending", submitted_at=lambda tx: tx.now)

    async def note_created(self, remote_id: str) -> None:
        about = {"id": remote_id, "provider": self.batch.provider, "requests": self.batch.requests}
        await self.move(
            lambda tx: self._tell(tx, "batch_submitted", **about), state="running", remote_id=remote_id
        )

    async def note_cancelled(self) -> None:
        await self.move(state="cancelling")

    def requests(self) -> Iterator[tuple[str, str]]:
        """Each line's `custom_id` and body."""
        after = 0
        while True:
            with self.store.read() as tx:
                page = batch_lines.bodies(tx, self.batch.id, after, LINES_AT_ONCE)
            if not page:
                return
            for after, body in page:
                if body is None:
                    raise OvertakenError
                yield f"{self.batch.id}-{after}", body

    def call_named(self, custom_id: object) -> int | None:
        batch_id, _, number = str(custom_id).partition("-")
        return int(number) if batch_id == self.batch.id and number.isdecimal() else None

    def unanswered(self, among: list[int]) -> list[Line]:
        with self.store.read() as tx:
            return batch_lines.unanswered(tx, self.batch.id, among=among)

    async def settle(self, results: Mapping[int, tuple[Settlement, str | None]]) -> None:
        """Bill these calls and keep their answers. One that was settled before is left alone."""

        def change(tx: Transaction) -> None:
            for line in batch_lines.unanswered(tx, self.batch.id, among=list(results)):
                self._settle(tx, line, *results[line.call_id])

        if results:
            await self._write(change)

    async def close(self, ending: Ending, rest: Settlement, warning: str | None = None) -> None:
        """Settle the lines that have no answer as `rest`, and let the run go on."""

        def settle_some(tx: Transaction) -> bool:
            if batches.get(tx, self.batch.id).state != self.batch.state:
                raise OvertakenError
            for line in (lines := batch_lines.unanswered(tx, self.batch.id, most=LINES_AT_ONCE)):
                self._settle(tx, line, rest, None)
            return bool(lines)

        def announce(tx: Transaction) -> None:
            if self.batch.remote_id:
                self._tell(
                    tx, "batch_ended", id=self.batch.remote_id, provider=self.batch.provider, state=ending
                )
            if warning and not runs.lock_and_see_if_deleted(tx, self.run.id):
                events.warn(tx, self.run.id, None, None, warning)
            if not batches.unanswered(tx, self.run.id):
                runs.owe_a_wake(tx, self.run.id)

        # From here on it can no longer be sent, even if this worker dies half-way.
        await self.move(state="closing" if self.batch.state in ("gathering", "ready") else self.batch.state)
        while await self._write(settle_some):
            pass
        await self.move(announce, state="collected" if self.batch.submitted_at else "ended", ending=ending)

    async def fail_run(self, code: str, message: str) -> None:
        def change(tx: Transaction) -> None:
            if (run := runs.get(tx, self.run.id)) and run.epoch == self.run.epoch:
                runs.end(tx, run.id, "failed", early=True, failure=Failure(code, word(message), of_run=True))

        await self._write(change)

    def waits_for_a_quota(self) -> bool:
        with self.store.read() as tx:
            flow = (
                {} if self.run.deleted else Values(tx, self.run.id).resolve(self.run.submission_key)["flow"]
            )
        return bool(self.run.max_wait or flow.get("max_wait"))

    def is_taken(self, remote_id: str) -> bool:
        with self.store.read() as tx:
            return batches.is_ours(tx, remote_id)

    def _settle(self, tx: Transaction, line: Line, settlement: Settlement, answer: str | None) -> None:
        settle_line(tx, self.run.id, line, settlement, answer)
        if answer is None and not self.run.ended:
            claims.count_attempt(tx, self.run.id, line.address)

    def _tell(self, tx: Transaction, kind: str, **data: Any) -> None:
        # The event that ends a run stays its last.
        if (run := runs.get(tx, self.run.id)) and not run.ended:
            events.add(tx, run.id, kind, **data)

    async def _write(self, change: Callable[[Transaction], Result]) -> Result:
        def commit() -> Result:
            with self.store.write() as tx:
                is_deleted, result = runs.lock_and_see_if_deleted(tx, self.run.id), change(tx)
                if is_deleted:
                    erasure.erase(tx, self.run.id)
                return result

        return await asyncio.to_thread(commit)
