"""Making a paid call: admit it, open its ledger row, send it, and settle the row.

This is the only module that opens or settles a row. There are two commits. The first comes before the request,
so that no request is ever missing from the ledger. The second holds the price together with whatever the caller
keeps of the reply, so that no reply is recorded without being billed.

A call in a provider's batch has its row settled when the batch is collected, in the commit that keeps the answer.
Its turn then makes the call again, and is given that answer.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import Any, Generic, Protocol, TypeVar

from structlog.contextvars import bind_contextvars

from rondel_activities.execution import claiming
from rondel_activities.execution.claiming import Wait
from rondel_activities.execution.context import WorkerContext
from rondel_activities.execution.in_flight import Work
from rondel_activities.execution.stored_run import StoredRun
from rondel_activities.failures import NOT_ERRORS, as_fault
from rondel_activities.observing import RequestReport
from rondel_activities.paid_calls.admission import Admission, with_price_limit
from rondel_activities.paid_calls.description import PaidCall
from rondel_activities.paid_calls.economy import Choice, choose_way
from rondel_activities.paid_calls.lines import Facts, add_to_a_batch
from rondel_activities.paid_calls.live_text import LiveText
from rondel_activities.paid_calls.outcomes import (
    Answered,
    Closed,
    Crashed,
    Outcome,
    ProviderFailed,
    error_code_of,
    settlement_of,
)
from rondel_activities.paid_calls.quirks import Quirks
from rondel_activities.protocols.adapting import own_limit
from rondel_activities.protocols.completion import UNSTATED, Completion
from rondel_activities.protocols.fields import Body
from rondel_activities.protocols.provider_errors import ProviderError
from rondel_activities.protocols.stored_reply import StoredReply
from rondel_core.billing.pricing import TERMS_OF, terms_of
from rondel_core.errors import UnavailableError
from rondel_core.logs import log
from rondel_core.messages.results import NoResult
from rondel_core.retries.backoff import Pause
from rondel_core.units import from_picodollars
from rondel_store import Transaction
from rondel_store.billing import batch_lines, ledger, spending
from rondel_store.billing.batch_lines import Line
from rondel_store.billing.ledger import Settlement
from rondel_store.runs import bill_notes, events, runs

Ending = TypeVar("Ending")

_MAX_SILENCE, _NOTED_SILENCE = 600, 15
_UNWATCHED_SECONDS = 0.02
_LONGEST_SHARED_WAIT = 60


@dataclass(kw_only=True)
class OpenCall:
    """A call whose ledger row is open."""

    call: PaidCall
    row_id: int
    attempt: int
    body: Body
    completion: Completion
    quirks: Quirks
    live: LiveText
    own_limit: int | None
    """A limit on the reply that Rondel set, and the user did not."""
    capped_by: str | None
    """If a budget set `own_limit`: the path of the loop that has the budget, or "" for the run's budget."""
    began: float
    heard_at: float
    line: Line | None = None
    """The answer from a batch, if the call has one. Its row is then settled already."""
    tried_shape: str | None = None

    def note_failure(self, tx: Transaction, reason: str | None, pause: Pause | None = None) -> None:
        """Tell the run's followers that this attempt gave no result."""
        data: dict[str, Any] = {
            "attempt": self.attempt,
            "reason": reason,
            "retry_in": pause and pause.seconds,
            **events.of_call(self.call.address),
        }
        events.add(tx, self.call.task.run, "attempt_failed", self.call.step, self.call.task.path, **data)


@dataclass(frozen=True)
class Conclusion(Generic[Ending]):
    """What the caller makes of an outcome."""

    write: Callable[[Transaction, Settlement], Ending | Wait]
    """Runs in the commit that settles the row. If it gives a `Wait`, the call is made again after that."""
    note: str | None = None
    """A note for the ledger row, which replaces the note that the outcome would give it."""


OpenRow = Callable[[int], OpenCall | Wait]
"""Admits an attempt, given its number, and opens its ledger row. Raises a `Fault` if a budget has run out."""


class Caller(Protocol[Ending]):
    """Whoever wants the call made: a turn, or a request of the user's own code."""

    def describe(self) -> PaidCall:
        """Describe the call to make. The executor asks again before each attempt."""

    def limits(self) -> Sequence[AbstractAsyncContextManager[Any]]:
        """The caller's own locks or semaphores. The executor acquires them before an attempt, and holds them
        to its end.
        """

    def claim(self, tx: Transaction, open_row: OpenRow) -> OpenCall | Wait | Ending:
        """Decide whether the call is still wanted, and call `open_row` if it is. Runs in the first commit."""

    async def conclude(self, opened: OpenCall, outcome: Outcome) -> Conclusion[Ending]:
        """Decide what to store for the outcome. No transaction is open meanwhile, so this may take its time."""


class Executor:
    def __init__(self, context: WorkerContext, run: StoredRun, work: Work) -> None:
        self._context, self._run, self._work = context, run, work

    async def make(self, caller: Caller[Ending]) -> Ending | None:
        """Makes attempts until the caller has an ending. None if the work is cut while no attempt is open."""
        context, run_id, waits = self._context, self._run.id, count()
        while True:
            call = caller.describe()
            throttle = context.throttles[call.route.provider]
            throttle.configured = context.settings.provider(call.route.provider).max_concurrent
            warm = context.warming.in_turn(call.shared_start)
            async with self._work.holding(warm, throttle, context.connections, *caller.limits()) as may_go:
                if not may_go:
                    return None
                ended = await context.writer.write(run_id, partial(self._claim, caller, call))
                # From here the row is settled whatever goes wrong, unless the store is away or the worker stops.
                try:
                    if not isinstance(ended, Wait):
                        # Wake the next call that waits for budget, so that it can start or give up.
                        context.budget_waits.wake_next(run_id)
                    if isinstance(ended, OpenCall):
                        outcome = await self._send(ended)
                        ended = await self._settle(ended, outcome, await caller.conclude(ended, outcome))
                except (UnavailableError, *NOT_ERRORS):
                    raise
                except BaseException as error:  # A panic in a Rust library is no `Exception`.
                    if not isinstance(ended, OpenCall):
                        raise
                    ended = await self._settle_crash(caller, ended, Crashed(as_fault(error, of_run=True)))
            if not isinstance(ended, Wait):
                return ended
            await ended.until_over(context, run_id, next(waits))

    def _claim(self, caller: Caller[Ending], call: PaidCall, tx: Transaction) -> OpenCall | Wait | Ending:
        return caller.claim(tx, partial(self._admit_and_open, tx, call))

    def _admit_and_open(self, tx: Transaction, call: PaidCall, attempt: int) -> OpenCall | Wait:
        context, task, route, quirks = self._context, call.task, call.route, Quirks(tx, call)
        choice: Choice | Wait = Choice(call)
        economy, reuses = (
            runs.economy_of(tx, task.run) if call.request_key else None,
            bool(self._run.submission.reuse),
        )
        if call.request_key and (economy or reuses) and (line := _line_for(tx, call, reuses=reuses)):
            return (
                Wait(0, parks="in_batch")
                if line.answer is None
                else self._reopen(tx, call, attempt, quirks, line)
            )
        if economy:
            choice = choose_way(tx, self._run, context.settings, economy, call, attempt, quirks)
        if isinstance(choice, Wait):
            return choice
        call, is_batched = choice.call, choice.call.way == "batch"
        reservation = Admission(tx, call, self._run, context.settings).reserve(quirks.served_as)
        if isinstance(reservation, Wait):
            return reservation
        row = ledger.NewCall(
            run_id=task.run,
            address=call.address,
            step=call.step,
            path=task.path,
            iteration=task.iteration,
            attempt=attempt,
            model=route.name,
            provider=route.provider,
            server=route.server,
            worker_id=ledger.NO_WORKER if is_batched else context.worker_id,
            scopes=reservation.scopes,
            billed_to=reservation.billed_to,
            reserved_usd=reservation.usd,
            reserved_tokens=reservation.tokens,
            prompt_digest=reservation.prompt_digest,
        )
        row_id, limit = ledger.open_call(tx, row, is_batched=is_batched), reservation.cap
        if not call.max_tokens:
            limit = own_limit(limit or call.wire.default_limit, call.room, quirks.known)
        body = with_price_limit(call.wire.build_body(quirks.known, limit), reservation)
        facts = Facts(
            model=route.name,
            terms=dict(terms_of(call.params)),
            limit=limit or call.max_tokens,
            copies=call.copies,
            counted_before=reservation.counted_before,
            own_limit=limit,
            capped_by=reservation.owner if reservation.cap and reservation.cap == limit else None,
        )
        if is_batched:
            add_to_a_batch(tx, choice, row_id, body, facts)
            return Wait(0, parks="in_batch")
        opened = self._begin(
            tx, call, row_id, attempt, quirks, body | (TERMS_OF[call.way] if call.way else {}), facts
        )
        return replace(opened, tried_shape=choice.tried_shape) if choice.tried_shape else opened

    def _reopen(self, tx: Transaction, call: PaidCall, attempt: int, quirks: Quirks, line: Line) -> OpenCall:
        facts = Facts(**line.facts)
        call = replace(
            call, way="batch", wire=replace(call.wire, sender=StoredReply(line.answer or "", call.route))
        )
        body = call.wire.build_body(quirks.known, facts.own_limit)
        return replace(self._begin(tx, call, line.call_id, attempt, quirks, body, facts), line=line)

    def _begin(
        self,
        tx: Transaction,
        call: PaidCall,
        row_id: int,
        attempt: int,
        quirks: Quirks,
        body: Body,
        facts: Facts,
    ) -> OpenCall:
        task, completion = call.task, facts.new_completion(call.wire.completion)
        tell = partial(
            events.add, tx, task.run, step=call.step, path=task.path, **events.of_call(call.address)
        )
        if attempt > 1:
            tell(type="text_withdrawn", attempt=attempt - 1)
        tell(type="turn_started", attempt=attempt, model=call.route.name)
        return OpenCall(
            call=call,
            row_id=row_id,
            attempt=attempt,
            body=body,
            completion=completion,
            quirks=quirks,
            live=LiveText(tx, self._context, call, attempt, completion),
            own_limit=facts.own_limit,
            capped_by=facts.capped_by,
            began=time.monotonic(),
            heard_at=time.monotonic(),
        )

    async def _settle_crash(self, caller: Caller[Ending], opened: OpenCall, crash: Crashed) -> Ending | Wait:
        try:
            return await self._settle(opened, crash, await caller.conclude(opened, crash))
        except Exception:
            await self._settle(opened, crash, Conclusion(lambda tx, settlement: None))
            raise

    async def _send(self, opened: OpenCall) -> Outcome:
        call, completion = opened.call, opened.completion
        throttle = self._context.throttles[call.route.provider]
        # On the flex tier, a reply that has begun may still wait long for its turn.
        max_silence = self._context.settings.provider(call.route.provider).max_silence
        max_silence = max_silence or (None if call.is_flex else _MAX_SILENCE)
        watchers: list[asyncio.Task[None]] = []

        def watch() -> None:
            watchers.append(asyncio.create_task(opened.live.keep_up()))
            watchers.append(asyncio.create_task(self._note_silence(opened, max_silence)))

        def heard() -> None:
            opened.heard_at = time.monotonic()
            if completion.began:
                self._context.warming.reply_began(call.shared_start)

        bind_contextvars(attempt=opened.attempt)
        log.debug("request sent", model=call.route.name)
        watching = asyncio.get_running_loop().call_later(_UNWATCHED_SECONDS, watch)
        try:
            async with self._work.within(min(call.timeout, self._context.seconds_left(call.task))):
                with throttle.sending():
                    await call.wire.sender.request(opened.body, completion, max_silence, heard)
        except TimeoutError:
            return Closed(self._work.cut_by)
        except ProviderError as error:
            if error.code == "RATE_LIMITED" and not opened.line:
                throttle.refused()
            return ProviderFailed(error)
        finally:
            watching.cancel()
            for watcher in watchers:
                watcher.cancel()
        throttle.answered()
        limit, usage = completion.limit, completion.usage
        if completion.finish_reason == UNSTATED and limit and usage and usage.output_tokens >= limit:
            completion.finish_reason = "length"
        return Answered()

    async def _settle(
        self, opened: OpenCall, outcome: Outcome, conclusion: Conclusion[Ending]
    ) -> Ending | Wait:
        context, call, completion = self._context, opened.call, opened.completion
        terms = call.terms({"service_tier": completion.service_tier, **completion.served_on})
        settlement = settlement_of(outcome, completion, call.route, terms, context.settings)
        if conclusion.note:
            settlement = replace(settlement, note=conclusion.note)
        if line := opened.line:
            settlement = replace(settlement, usd=0 if line.is_inherited else line.usd)

        def change(tx: Transaction) -> Ending | Wait:
            if line is None:
                ledger.settle(tx, opened.row_id, settlement)
            # A turn that was cut short has not taken the answer, which stays for its next attempt or a fork.
            elif not isinstance(outcome, Closed):
                batch_lines.remove(tx, call.task.run, call.address)
                bill_notes.note_reuse(
                    tx, call.task.run, call.route.name, line.usd if line.is_inherited else 0
                )
            if opened.tried_shape and isinstance(outcome, Answered):
                opened.quirks.add(tx, opened.tried_shape)
            if call.route.provider == "azure":
                opened.quirks.note_served(tx, completion.model)
            ending = conclusion.write(tx, settlement)
            # A turn that has given up holds no other call back, so that a resume is tried at once.
            if not isinstance(ending, NoResult) and (seconds := _seconds_to_hold_back(outcome, call)):
                spending.back_off(tx, call.route.provider, seconds)
            return ending

        ending = await claiming.write_until_stored(context, self._work, change)
        try:
            self._announce(opened, outcome, settlement)
        except Exception:
            log.error("a settled call could not be announced", exc_info=True)
        return ending

    def _announce(self, opened: OpenCall, outcome: Outcome, settlement: Settlement) -> None:
        call, seconds = opened.call, time.monotonic() - opened.began
        if isinstance(outcome, Answered):
            usd = None if settlement.usd is None else str(from_picodollars(settlement.usd))
            log.info("turn answered", model=call.route.name, usd=usd, seconds=round(seconds, 3))
        report = RequestReport(
            task=call.task,
            flow=self._run.flow.name,
            step=call.step,
            attempt=opened.attempt,
            route=call.route,
            body=opened.body,
            completion=opened.completion,
            settlement=settlement,
            error=error_code_of(outcome),
            seconds=seconds,
        )
        self._context.tell_observers(lambda observer: observer.request_ended(report))
        self._context.budget_waits.wake_next(call.task.run)

    async def _note_silence(self, opened: OpenCall, max_silence: float | None) -> None:
        """Note in the ledger how long the provider has sent nothing, so that `status` can tell a stall from a long reply."""
        period, was_silent = min(_NOTED_SILENCE, (max_silence or _MAX_SILENCE) / 4), False
        while True:
            await asyncio.sleep(period)
            seconds = time.monotonic() - opened.heard_at
            if (is_silent := seconds >= period) or was_silent:
                note = partial(
                    ledger.note_silence, call_id=opened.row_id, seconds=seconds if is_silent else None
                )
                with suppress(UnavailableError):
                    await self._context.writer.write(self._run.id, note)
            was_silent = is_silent


def _line_for(tx: Transaction, call: PaidCall, *, reuses: bool) -> Line | None:
    """The call's line in a batch. An answer to another request, such as a fork may have inherited, is dropped."""
    line = batch_lines.at(tx, call.task.run, call.address)
    if line is None and reuses:
        line = batch_lines.take_offered(tx, call.task.run, call.address, call.request_key or "")
    if line is None or line.answer is None:
        return line
    if line.facts["model"] == call.route.name and (
        not line.is_inherited or line.request_key == call.request_key
    ):
        return line
    batch_lines.remove(tx, call.task.run, call.address)
    return None


def settle_line(tx: Transaction, run_id: str, line: Line, settlement: Settlement, answer: str | None) -> None:
    """Settle the row of a call in a batch, and keep its answer. With none, its turn will make the call anew."""
    ledger.settle(tx, line.call_id, settlement)
    if answer is None:
        batch_lines.remove_unrun(tx, run_id, line)
    else:
        batch_lines.answer(tx, run_id, line, answer, settlement.usd)


def _seconds_to_hold_back(outcome: Outcome, call: PaidCall) -> float:
    """How long all workers should hold back their calls to a provider that has answered with a rate limit."""
    if (
        not isinstance(outcome, ProviderFailed)
        or outcome.error.code != "RATE_LIMITED"
        or call.has_fallbacks
        or call.way
    ):
        return 0
    return min(outcome.error.retry_after or 0, _LONGEST_SHARED_WAIT)
