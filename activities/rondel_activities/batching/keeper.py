"""Choosing which batches need attention, and giving it to each in a task of its own."""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import cast

from rondel_activities.batching.apis import api_for
from rondel_activities.batching.books import Books, OvertakenError
from rondel_activities.batching.tending import NOT_SENT, Moment, Tending
from rondel_activities.protocols.provider_errors import ProviderError
from rondel_activities.protocols.transport import Endpoints
from rondel_core.billing.economy import Economy
from rondel_core.config.providers import ModelRoute, route_for
from rondel_core.config.settings import ProtocolName, Settings
from rondel_core.errors import StepError, UnavailableError
from rondel_core.logs import log
from rondel_core.redaction import redact
from rondel_store import Store, Transaction
from rondel_store.billing import batches
from rondel_store.billing.batches import BatchRow
from rondel_store.coordination import leases
from rondel_store.runs import runs
from rondel_store.runs.runs import RunRow

SECONDS_BETWEEN_ROUNDS = 0.25
_LONGEST_BETWEEN_LOOKS, _QUIET_SECONDS, _LONGEST_GATHERING = 60, 60, 30 * 60
_LONGEST_TENDING = 3600
_UNSENT = ("gathering", "ready", "closing")


@dataclass(frozen=True)
class _Due:
    batch: BatchRow
    run: RunRow
    moment: Moment
    is_unwanted: bool
    """It has not been sent, and no longer should be."""


class BatchKeeper:
    def __init__(
        self,
        store: Store,
        settings: Settings,
        endpoints: Endpoints,
        worker_id: str,
        wake: Callable[[RunRow], Awaitable[object]],
    ) -> None:
        self._store, self._settings, self._endpoints, self._worker_id, self._wake = (
            store,
            settings,
            endpoints,
            worker_id,
            wake,
        )
        self._tending: dict[str, asyncio.Task[None]] = {}

    async def tend(self, is_mine: Callable[[RunRow], bool]) -> None:
        """Begin whatever is due for the batches of these runs."""
        busy = set(self._tending)
        for due in await asyncio.to_thread(self._due, is_mine):
            if due.batch.id not in busy and due.batch.id not in self._tending:
                self._tending[due.batch.id] = asyncio.create_task(self._tend(due))

    async def settle(self, run_id: str) -> None:
        """Wait until the batches of a run that has ended are billed and removed, or until that cannot be done now."""
        began = await asyncio.to_thread(self._look_at_once, run_id)
        while await asyncio.to_thread(self._can_be_settled, run_id, began):
            await self.tend(lambda run: run.id == run_id)
            await asyncio.sleep(SECONDS_BETWEEN_ROUNDS / 2)

    async def close(self) -> None:
        for task in (tasks := list(self._tending.values())):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _look_at_once(self, run_id: str) -> float:
        with self._store.write() as tx:
            for batch in (each for each in batches.of_run(tx, run_id) if each.state != "ended"):
                batches.change(tx, batch.id, look_at=tx.now, trouble=None)
            return tx.now

    def _can_be_settled(self, run_id: str, began: float) -> bool:
        with self._store.read() as tx:
            run, left = (
                runs.get(tx, run_id),
                [each for each in batches.of_run(tx, run_id) if each.state != "ended"],
            )
        # One that has been looked for in vain may take hours to show.
        stuck = (each.trouble or (each.state == "sending" and each.look_at > began) for each in left)
        return bool(run and run.ended) and not all(stuck)

    def _due(self, is_mine: Callable[[RunRow], bool]) -> list[_Due]:
        by_run = defaultdict(list)
        with self._store.read() as tx:
            for batch in batches.unended(tx):
                by_run[batch.run_id].append(batch)
            others = leases.live_workers(tx) - {self._worker_id} if by_run else set()
            found = (
                due
                for run_id, some in by_run.items()
                if (run := runs.get(tx, run_id)) and is_mine(run)
                for due in _due_of(tx, run, some)
            )
            return [due for due in found if due.batch.worker_id not in others]

    async def _tend(self, due: _Due) -> None:
        books = Books(self._store, due.batch, due.run)
        try:
            with suppress(OvertakenError, UnavailableError):
                await books.move(worker_id=self._take(due.batch))
                try:
                    trouble = await self._advance(books, due)
                finally:
                    await asyncio.to_thread(self._release, books.batch)
                is_moving = (
                    books.batch.state != due.batch.state and books.batch.state != "sending" and not trouble
                )
                pause = 0 if is_moving else _seconds_to_next_look(books.batch, due.moment)
                await books.move(trouble=trouble, look_at=lambda tx: tx.now + pause)
                await self._wake_if_owed(due.run)
        finally:
            del self._tending[due.batch.id]

    def _take(self, batch: BatchRow) -> Callable[[Transaction], str]:
        def unless_taken(tx: Transaction) -> str:
            if batches.get(tx, batch.id).worker_id in leases.live_workers(tx) - {self._worker_id}:
                raise OvertakenError
            return self._worker_id

        return unless_taken

    def _release(self, batch: BatchRow) -> None:
        with self._store.write() as tx:
            batches.release(tx, batch.id, self._worker_id)

    async def _advance(self, books: Books, due: _Due) -> str | None:
        """Gives the reason if the batch could not be dealt with."""
        try:
            if due.is_unwanted:
                await books.close("withdrawn", NOT_SENT)
            elif due.batch.state == "gathering":
                await books.move(state="ready")
            else:
                route = self._route_of(due.batch)
                api = api_for(await self._endpoints.of(route), books)
                async with asyncio.timeout(_LONGEST_TENDING):
                    await Tending(books, api, route, self._settings, due.moment).advance()
        except (ProviderError, StepError) as error:
            return error.message
        except (OvertakenError, UnavailableError):
            raise
        except Exception as error:
            log.error("a batch could not be dealt with", exc_info=True)
            return redact(f"Rondel raised {error!r}.")
        return None

    def _route_of(self, batch: BatchRow) -> ModelRoute:
        route = route_for(batch.model, self._settings)
        route.require_usable()
        if route.server != batch.server:
            raise StepError(
                f"The batch is at {batch.server}, but here `{batch.model}` means {route.server}.",
                code="NO_ENDPOINT",
            )
        return replace(route, protocol=cast(ProtocolName, batch.protocol))

    async def _wake_if_owed(self, seen: RunRow) -> None:
        def read() -> RunRow | None:
            with self._store.read() as tx:
                return runs.get(tx, seen.id)

        # The workflow of a run that a batch has failed is woken too, so that it ends.
        if not seen.ended and (run := await asyncio.to_thread(read)) and (run.unheard_unpauses or run.ended):
            await self._wake(run)


def _due_of(tx: Transaction, run: RunRow, unended: list[BatchRow]) -> list[_Due]:
    economy, waiting = run.economy or Economy(0, 0), [each for each in unended if each.state != "collected"]
    moment = Moment(
        tx.now, economy, run.ended or (bool(waiting) and tx.now >= batches.cutoff_of(economy, waiting))
    )
    found = []
    for batch in unended:
        is_unwanted = batch.state in _UNSENT and (
            moment.is_late or batch.state == "closing" or batches.was_refused(tx, run.id, batch.model)
        )
        must_stop = moment.is_late and batch.state == "running" and not batch.trouble
        if is_unwanted or must_stop or (batch.look_at <= tx.now and _may_go_on(batch, run, waiting, moment)):
            found.append(_Due(batch, run, moment, is_unwanted))
    return found


def _may_go_on(batch: BatchRow, run: RunRow, waiting: list[BatchRow], moment: Moment) -> bool:
    if batch.state == "gathering":
        # The workflow has it sent once every branch waits. This is for a run with a branch that is slow to.
        is_quiet = moment.now - batch.changed_at > moment.economy.allowing(_QUIET_SECONDS, 20)
        return is_quiet or moment.now - batch.created_at > moment.economy.allowing(_LONGEST_GATHERING, 4)
    if batch.state == "ready":
        in_line = [each for each in waiting if each.model == batch.model and each.state != "gathering"]
        is_next = in_line[0] is batch and all(each.state == "ready" for each in in_line)
        return not run.paused and (is_next or not batch.is_split)
    return True


def _seconds_to_next_look(batch: BatchRow, moment: Moment) -> float:
    longest = moment.economy.allowing(_LONGEST_BETWEEN_LOOKS, 100) or _LONGEST_BETWEEN_LOOKS
    # A batch that cannot be sent goes back and forth between two states, so its last change says nothing.
    waited = moment.now - (batch.created_at if batch.state in ("ready", "sending") else batch.changed_at)
    return max(SECONDS_BETWEEN_ROUNDS, min(longest, waited / 5))
