"""One model turn: its attempts, and what follows each way in which one can end."""

from __future__ import annotations

import random
import time
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import count

from structlog.contextvars import bind_contextvars

from rondel_activities.execution import claiming
from rondel_activities.execution.claiming import Wait
from rondel_activities.execution.context import WorkerContext
from rondel_activities.execution.in_flight import RetryAfter, Work
from rondel_activities.execution.stored_run import StoredRun
from rondel_activities.failures import NOT_ERRORS, Fault, as_fault, failed, out_of_time
from rondel_activities.protocols.adapting import Refused, adaptation
from rondel_activities.protocols.provider_errors import ProviderError, stated_context
from rondel_activities.protocols.registry import PROTOCOLS
from rondel_activities.protocols.request import ModelRequest
from rondel_activities.protocols.transport import Endpoint, Endpoints
from rondel_activities.turns.attempt import Attempt
from rondel_activities.turns.compacting import after_overflow, make_room, needs_room, rescue_advice
from rondel_activities.turns.gate import BudgetGate
from rondel_activities.turns.giving_up import given_up, provider_fault, setback_of
from rondel_activities.turns.quirks import Quirks
from rondel_activities.turns.replies import ParsedReply, read_again, read_reply, unread_reply
from rondel_activities.turns.reusing import reused_answer
from rondel_activities.turns.steering import request_for
from rondel_core.compaction.fitting import Fit
from rondel_core.errors import UnavailableError
from rondel_core.functions import FUNCTIONS
from rondel_core.logs import log
from rondel_core.messages.refs import NewValues
from rondel_core.messages.results import NoResult, TurnResult
from rondel_core.messages.tasks import TurnTask
from rondel_core.retries.backoff import Patience, Pause, next_pause
from rondel_core.text import excerpt
from rondel_core.units import from_picodollars
from rondel_store import Transaction
from rondel_store.billing import spending
from rondel_store.billing.ledger import Settlement
from rondel_store.coordination import claims
from rondel_store.coordination.claims import Claim
from rondel_store.runs import runs, transcript

_DEFAULT_TIMEOUT = 30 * 60
_LONGEST_SHARED_WAIT = 60
_FLEX_WAIT = 6 * 3600
_SECOND_CHANCES = 2
_QUICK_TO_READ = 50_000
_AGAIN = Wait(0)

_Ending = TurnResult | NoResult | RetryAfter | Wait


async def take_turn(
    context: WorkerContext, endpoints: Endpoints, task: TurnTask, work: Work
) -> TurnResult | NoResult | RetryAfter:
    step = await context.name_step(task)
    try:
        request = await request_for(context, task, step)
        endpoint = await endpoints.of(request.route)
    except Exception as error:
        return await claiming.fail_unclaimed(context, task, step, error)
    if request.fit and needs_room(task, request):
        return await context.writer.write(
            task.run, partial(_decide_on_summary, context, task, request, request.fit)
        )
    return await TurnRunner(context, endpoint, task, work, await context.run_of(task), request).run()


def _decide_on_summary(
    context: WorkerContext, task: TurnTask, request: ModelRequest, fit: Fit, tx: Transaction
) -> TurnResult | NoResult:
    if known := claiming.known_result(tx, context, task, request.key):
        return known
    try:
        return claiming.record(tx, task, make_room(request, fit, request.values), request.values, request.key)
    except Fault as fault:
        return claiming.record_failure(tx, task, request.question.label, fault)


class TurnRunner:
    def __init__(
        self,
        context: WorkerContext,
        endpoint: Endpoint,
        task: TurnTask,
        work: Work,
        run: StoredRun,
        request: ModelRequest,
    ) -> None:
        self._context = context
        self._endpoint = endpoint
        self._work = work
        self._task = task
        self._run = run
        self._request = request
        self._step = request.question
        self._throttle = context.throttles[request.route.provider]
        self._second_chances = (
            _SECOND_CHANCES if request.question.retries is None else request.question.retries
        )

    async def run(self) -> TurnResult | NoResult | RetryAfter:
        context, task = self._context, self._task
        self._throttle.configured = context.settings.provider(self._request.route.provider).max_concurrent

        def take(tx: Transaction) -> Attempt | Claim | _Ending:
            if self._run.submission.reuse and (
                known := claiming.known_result(tx, context, task, self._request.key)
                or reused_answer(tx, task, self._request)
            ):
                return known
            return claiming.try_to_take(
                tx, context, task, self._step.label, self._request.key, partial(self._open, tx)
            )

        waits = count()
        while True:
            warm = context.warming.in_turn(self._request.shared_start)
            not_quarantined = (
                nullcontext() if task.run in FUNCTIONS.nested_runs else context.quarantine.for_request()
            )
            async with self._work.holding(
                warm, self._throttle, context.connections, not_quarantined
            ) as may_go:
                if not may_go:
                    return RetryAfter("CALL_CLOSED", claiming.SOON)
                ended = await context.writer.write(task.run, take)
                if not isinstance(ended, Wait):  # There may be room for one more, or for none ever.
                    context.budget_waits.wake_next(task.run)
                if isinstance(ended, Attempt):
                    ended = await self._settle_whatever_happens(ended)
                elif isinstance(ended, Claim):
                    ended = await self._read_again(ended)
            if not isinstance(ended, Wait):
                return ended
            await ended.until_over(context, task.run, next(waits))

    def _open(self, tx: Transaction, claim: Claim) -> Attempt | Claim | Wait:
        if claim.unread_key:
            return claim
        context, task, request = self._context, self._task, self._request
        quirks, gate = Quirks(tx, request), BudgetGate(task, self._run, request, context.settings)
        if isinstance(reservation := gate.admit(tx, quirks.served_as), Wait):
            return reservation
        return Attempt(
            tx,
            context,
            task,
            self._work,
            self._run.flow.name,
            request,
            claim,
            reservation,
            quirks,
            PROTOCOLS[request.route.protocol],
        )

    async def _settle_whatever_happens(self, attempt: Attempt) -> _Ending:
        try:
            return await self._send(attempt)
        except (UnavailableError, *NOT_ERRORS):
            raise
        except BaseException as error:
            if attempt.is_settled:
                raise
            return await self._salvage(attempt, as_fault(error, of_run=True))

    async def _salvage(self, attempt: Attempt, fault: Fault) -> _Ending:
        """After an error that nobody foresaw. An answer is billed and kept, even if it cannot be used."""
        completion, attempt.error_code = attempt.completion, fault.code
        if not (completion.ended or completion.finish_reason):
            return await self._fail(attempt, attempt.as_unanswered(fault.message), fault)
        settlement = attempt.as_answered("unread")
        try:
            reply = unread_reply(self._task, self._request, completion, attempt.capped_by, fault)
            return await attempt.record(settlement, reply)
        except Exception:
            await attempt.settle(settlement, lambda tx: None)
            raise

    async def _send(self, attempt: Attempt) -> _Ending:
        bind_contextvars(attempt=attempt.claim.attempts)
        log.debug("request sent", model=self._request.route.name)
        try:
            async with self._work.within(
                min(self._step.timeout or _DEFAULT_TIMEOUT, self._context.seconds_left(self._task))
            ):
                await attempt.send(self._endpoint)
        except TimeoutError:
            attempt.error_code = "CALL_CLOSED" if self._work.cut_by else "TIMEOUT"
            return await self._cut(attempt)
        except ProviderError as error:
            attempt.error_code = error.code
            if change := adaptation(
                error, self._request, attempt.body, attempt.quirks.known, attempt.own_limit
            ):
                return await self._adapt(attempt, error, change)
            if error.code == "CONTEXT_OVERFLOW":
                return await self._overflowed(attempt, error)
            return await self._provider_failed(attempt, error)
        return await self._answered(attempt)

    async def _answered(self, attempt: Attempt) -> _Ending:
        if (reply := await self._read(attempt)) is None:
            fault = Fault("The model's reply was empty, each time it was asked.", "EMPTY_REPLY", "outer")
            return await self._second_chance(attempt, attempt.as_answered("empty"), fault)
        settlement = attempt.as_answered(reply.note)
        log.info(
            "turn answered",
            model=self._request.route.name,
            usd=None if settlement.usd is None else str(from_picodollars(settlement.usd)),
            seconds=round(time.monotonic() - attempt.began, 3),
        )
        return await attempt.record(settlement, reply)

    async def _read(self, attempt: Attempt) -> ParsedReply | None:
        reply = (self._task, self._request, attempt.completion, attempt.capped_by)
        try:
            if self._step.reads_as == "text" and attempt.completion.size < _QUICK_TO_READ:
                return read_reply(*reply)
            return await self._context.off_the_loop(partial(read_reply, *reply))
        except Exception as error:
            log.error("a reply could not be read", exc_info=True)
            message = (
                f"Reading the reply raised {excerpt(repr(error), 300)}. It is in the transcript as it came."
            )
            return unread_reply(*reply, Fault(message, "UNREADABLE_REPLY", "never"))

    async def _read_again(self, claim: Claim) -> _Ending:
        context, task, request = self._context, self._task, self._request
        reply = await context.read(
            task, lambda _, stored: read_again(task, request, stored.resolve(claim.unread_key))
        )

        def change(tx: Transaction) -> _Ending:
            if reply is None:
                claims.release(tx, task.run, task.address, context.worker_id)
                return _AGAIN
            transcript.amend_last(tx, task.run, reply.row(task, request))
            return claiming.conclude(tx, context, task, reply.result, reply.values, request.key)

        return await claiming.write_until_stored(context, self._work, change)

    async def _cut(self, attempt: Attempt) -> _Ending:
        if reason := self._work.cut_by:
            log.info("call closed", reason=reason)
            return await self._try_again(attempt, Settlement("unconfirmed", f"Closed by {reason}."))
        if self._context.seconds_left(self._task) <= 0.01:
            return await self._fail(
                attempt, Settlement("unconfirmed", "Closed by a timeout."), out_of_time(self._task)
            )
        message = f"The call took longer than its timeout of {self._step.timeout or _DEFAULT_TIMEOUT:g} s."
        if self._step.timeout and self._step.retries is None:
            fault = Fault(f"{message} Raise `timeout`, or set `retries`.", "TIMEOUT", "outer")
            return await self._fail(attempt, Settlement("unconfirmed", message), fault)
        return await self._provider_failed(
            attempt, ProviderError("TIMEOUT", message, "temporary", maybe_charged=True)
        )

    async def _adapt(
        self, attempt: Attempt, error: ProviderError, change: str | ModelRequest | Refused
    ) -> _Ending:
        settlement = attempt.as_failed(error)
        if isinstance(change, Refused):
            message = f"{error.message} Remove or change `{change.setting}` in the flow."
            return await self._fail(attempt, settlement, Fault(message, error.code, "never"))
        log.warning("the endpoint refused a request, so it is adapted", reason=error.message)
        if isinstance(change, ModelRequest):
            self._request = change

        def release(tx: Transaction) -> Wait:
            if isinstance(change, str):
                attempt.quirks.add(tx, change)
            attempt.release(tx, settlement.note)
            return _AGAIN

        return await attempt.settle(settlement, release)

    async def _overflowed(self, attempt: Attempt, error: ProviderError) -> _Ending:
        task, request, new = self._task, self._request, NewValues()
        if request.fit is None:
            return await self._provider_failed(
                attempt, replace(error, message=error.message + rescue_advice(task, request))
            )
        try:
            result = after_overflow(task, request, stated_context(error), new)
        except Fault as fault:
            both = Fault(f"{fault.message} {error.message.partition(' Send less')[0]}", fault.code, "never")
            return await self._fail(attempt, attempt.as_failed(error), both)
        return await attempt.settle(
            attempt.as_failed(error),
            lambda tx: claiming.conclude(tx, self._context, task, result, new, request.key),
        )

    async def _provider_failed(self, attempt: Attempt, error: ProviderError) -> _Ending:
        settlement = attempt.as_failed(error)
        fault = self._request.blaming(provider_fault(error, self._step.retries))
        if error.outlook == "final":
            return await self._fail(attempt, settlement, fault)
        if error.outlook == "doubtful":
            return await self._second_chance(attempt, settlement, fault, pause=1)
        if error.code == "RATE_LIMITED":
            self._throttle.refused()
        ended = await attempt.settle(settlement, partial(self._wait_or_give_up, attempt, error))
        if isinstance(ended, RetryAfter):
            log.info("will retry", reason=error.message, seconds=round(ended.seconds, 1))
        return ended

    def _wait_or_give_up(
        self, attempt: Attempt, error: ProviderError, tx: Transaction
    ) -> TurnResult | NoResult | RetryAfter:
        task, request, claim = self._task, self._request, attempt.claim
        row = runs.get(tx, task.run)
        max_wait = (row and row.max_wait) or self._run.max_wait(task.node)
        max_wait = max_wait or (_FLEX_WAIT if request.is_flex and error.code == "NO_CAPACITY" else None)
        patience = Patience(self._step.retries, max_wait, request.models)
        before = Pause(
            0, claim.waited + time.monotonic() - attempt.began, claim.waited_as_told, claim.shortest_wait
        )
        if (
            pause := next_pause(setback_of(error), patience, claim.failures + 1, before, random.random())
        ) is None:
            return self._record_failure(given_up(error, patience, claim.failures + 1, before, tx.now), tx)
        if error.code == "RATE_LIMITED" and error.retry_after and request.models == 1:
            spending.back_off(tx, request.route.provider, min(error.retry_after, _LONGEST_SHARED_WAIT))
        attempt.release(tx, error.message, pause)
        return RetryAfter(
            error.code, max(claiming.SOON, min(pause.seconds, self._context.seconds_left(task)))
        )

    async def _second_chance(
        self, attempt: Attempt, settlement: Settlement, fault: Fault, pause: float = 0
    ) -> _Ending:
        if self._second_chances <= 0:
            return await self._fail(attempt, settlement, fault)
        self._second_chances -= 1
        return await self._try_again(attempt, settlement, pause)

    async def _try_again(self, attempt: Attempt, settlement: Settlement, pause: float = 0) -> Wait:
        await attempt.settle(settlement, lambda tx: attempt.release(tx, settlement.note))
        return Wait(pause)

    async def _fail(
        self, attempt: Attempt, settlement: Settlement, fault: Fault
    ) -> TurnResult | NoResult | RetryAfter:
        return await attempt.settle(settlement, partial(self._record_failure, fault))

    def _record_failure(self, fault: Fault, tx: Transaction) -> TurnResult | NoResult | RetryAfter:
        new = NewValues()
        return claiming.conclude(
            tx, self._context, self._task, failed(self._task, self._step.label, fault, new), new
        )
