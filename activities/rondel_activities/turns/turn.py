"""One model turn: what it asks the executor for, and what follows each outcome."""

from __future__ import annotations

import random
import time
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from rondel_activities.execution import claiming
from rondel_activities.execution.claiming import Wait
from rondel_activities.execution.context import WorkerContext
from rondel_activities.execution.in_flight import RetryAfter, Work
from rondel_activities.execution.stored_run import StoredRun
from rondel_activities.failures import Fault, failed, for_model_of_item, out_of_time
from rondel_activities.paid_calls.description import PaidCall, Wire
from rondel_activities.paid_calls.executor import Conclusion, Executor, OpenCall, OpenRow
from rondel_activities.paid_calls.outcomes import Answered, Closed, Crashed, Outcome, ProviderFailed
from rondel_activities.paid_calls.prompt_size import PromptSize
from rondel_activities.protocols.adapting import Refused, adaptation, left_out
from rondel_activities.protocols.provider_errors import ProviderError, stated_context
from rondel_activities.protocols.registry import PROTOCOLS
from rondel_activities.protocols.request import ModelRequest
from rondel_activities.protocols.transport import Endpoint, Endpoints
from rondel_activities.turns.compacting import after_overflow, make_room, needs_room, rescue_advice
from rondel_activities.turns.giving_up import given_up, provider_fault, transient_failure_of
from rondel_activities.turns.replies import ParsedReply, read_again, read_reply, unread_reply
from rondel_activities.turns.reusing import reused_answer
from rondel_activities.turns.steering import request_for
from rondel_core.compaction.fitting import Fit
from rondel_core.functions import NESTED_RUNS
from rondel_core.logs import log
from rondel_core.messages.refs import NewValues
from rondel_core.messages.results import NoResult, TurnResult
from rondel_core.messages.tasks import TurnTask
from rondel_core.retries.backoff import Pause, RetryLimits, next_pause
from rondel_core.text import excerpt
from rondel_store import Transaction
from rondel_store.billing.ledger import Settlement
from rondel_store.coordination import claims
from rondel_store.coordination.claims import Claim
from rondel_store.runs import events, runs, transcript, values

_DEFAULT_TIMEOUT = 30 * 60
_FLEX_WAIT = 6 * 3600
_SECOND_CHANCES = 2
_QUICK_TO_READ = 50_000

TurnEnding = TurnResult | NoResult | RetryAfter


@dataclass(frozen=True)
class _Unread:
    """The turn has a reply that was paid for, and whose reading raised. It is read again before another is bought."""

    key: str


_Ending = TurnEnding | _Unread


async def take_turn(context: WorkerContext, endpoints: Endpoints, task: TurnTask, work: Work) -> TurnEnding:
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
    return await TurnCaller(context, endpoint, task, await context.run_of(task), request).take(work)


def _decide_on_summary(
    context: WorkerContext, task: TurnTask, request: ModelRequest, fit: Fit, tx: Transaction
) -> TurnResult | NoResult:
    if known := claiming.known_result(tx, context, task, request.key):
        return known
    try:
        return claiming.record(tx, task, make_room(request, fit, request.values), request.values, request.key)
    except Fault as fault:
        return claiming.record_failure(tx, task, request.question.label, fault)


def _is_cut_by_the_crowd(opened: OpenCall) -> bool:
    """Whether a reply was cut at the small share of a budget that each request of a batch gets at first."""
    is_cut = opened.capped_by is not None and opened.completion.ending == "length"
    return is_cut and opened.line is not None and opened.attempt == 1


class TurnCaller:
    """The executor's `Caller` for a turn."""

    def __init__(
        self,
        context: WorkerContext,
        endpoint: Endpoint,
        task: TurnTask,
        run: StoredRun,
        request: ModelRequest,
    ) -> None:
        self._context, self._endpoint, self._task, self._run = context, endpoint, task, run
        self._request, self._step = request, request.question
        self._second_chances = _SECOND_CHANCES if self._step.retries is None else self._step.retries
        self._claim = Claim()
        self._reply: ParsedReply | None = None

    async def take(self, work: Work) -> TurnEnding:
        executor, ended = Executor(self._context, self._run, work), None
        while ended is None:
            made = await executor.make(self) or RetryAfter("CALL_CLOSED", claiming.SOON)
            ended = await self._read_again(made, work) if isinstance(made, _Unread) else made
        if self._reply and ended is self._reply.result:
            self._context.cache.remember(self._task.run, self._reply.values)
            flow, model = self._run.flow.name, self._request.route.name
            self._context.tell_observers(lambda observer: observer.turn_recorded(flow, model))
        return ended

    def describe(self) -> PaidCall:
        task, request, options = self._task, self._request, self._request.options
        protocol = PROTOCOLS[request.route.protocol]
        return PaidCall(
            task=task,
            address=task.address,
            step=self._step.label,
            route=request.route,
            wire=Wire(
                partial(protocol.build_body, request),
                self._endpoint,
                protocol.completion,
                protocol.default_limit,
            ),
            prompt=PromptSize(
                request.messages,
                request.route,
                options.params,
                tools=request.tools,
                schema=self._step.schema,
                reading=(request.may_call_tools, options.reasoning),
            ),
            params=options.params,
            max_tokens=request.max_tokens,
            timeout=self._step.timeout or _DEFAULT_TIMEOUT,
            width=task.width,
            reasoning=options.reasoning,
            purpose="summary" if task.compaction else "judge" if task.role == "judge" else None,
            room=request.room,
            shared_start=request.shared_start,
            has_fallbacks=request.models > 1,
            is_model_of_item=request.model_of_item,
            request_key=request.key,
            has_own_timeout=self._step.timeout is not None,
        )

    def limits(self) -> Sequence[AbstractAsyncContextManager[Any]]:
        return [] if self._task.run in NESTED_RUNS else [self._context.quarantine.for_request()]

    def claim(self, tx: Transaction, open_row: OpenRow) -> OpenCall | Wait | _Ending:
        context, task, request = self._context, self._task, self._request
        if self._run.submission.reuse and (
            known := claiming.known_result(tx, context, task, request.key) or reused_answer(tx, task, request)
        ):
            return known

        def begin(claim: Claim) -> OpenCall | Wait | _Unread:
            self._claim = claim
            if claim.unread_key:
                return _Unread(claim.unread_key)
            if isinstance(opened := open_row(claim.attempts), OpenCall):
                values.save(tx, task.run, request.values)
            return opened

        taken = claiming.try_to_take(tx, context, task, self._step.label, request.key, begin)
        return NoResult(parked=taken.parks) if isinstance(taken, Wait) and taken.parks else taken

    async def conclude(self, opened: OpenCall, outcome: Outcome) -> Conclusion[_Ending]:
        match outcome:
            case Answered() if _is_cut_by_the_crowd(opened):
                return self._try_again(opened)
            case ProviderFailed(error) if error.code == "NO_CAPACITY" and opened.call.way == "flex":
                return self._try_again(opened, pause=opened.attempt**2 / 2)
            case Answered():
                if reply := await self._read(opened):
                    return self._record(opened, reply)
                fault = Fault("The model's reply was empty, each time it was asked.", "EMPTY_REPLY", "outer")
                return replace(self._second_chance(opened, fault), note="empty")
            case ProviderFailed(error):
                return self._after_error(opened, error)
            case Closed(None):
                return self._after_timeout(opened)
            case Closed(reason):
                log.info("call closed", reason=reason)
                return self._try_again(opened)
            case Crashed(fault) if opened.completion.ended or opened.completion.is_finished:
                kept = unread_reply(self._task, self._request, opened.completion, opened.capped_by, fault)
                return self._record(opened, kept)
            case _:
                return self._fail(outcome.fault)

    async def _read(self, opened: OpenCall) -> ParsedReply | None:
        reply = (self._task, self._request, opened.completion, opened.capped_by)
        try:
            if self._step.reads_as == "text" and opened.completion.size < _QUICK_TO_READ:
                return read_reply(*reply)
            return await self._context.off_the_loop(partial(read_reply, *reply))
        except Exception as error:
            log.error("a reply could not be read", exc_info=True)
            message = (
                f"Reading the reply raised {excerpt(repr(error), 300)}. It is in the transcript as it came."
            )
            return unread_reply(*reply, Fault(message, "UNREADABLE_REPLY", "never"))

    async def _read_again(self, unread: _Unread, work: Work) -> TurnEnding | None:
        """None if the stored reply is still of no use, so that the model must be asked again."""
        context, task, request = self._context, self._task, self._request
        reply = await context.read(
            task, lambda _, stored: read_again(task, request, stored.resolve(unread.key))
        )

        def change(tx: Transaction) -> TurnEnding | None:
            if reply is None:
                claims.release(tx, task.run, task.address, context.worker_id)
                return None
            transcript.amend_last(tx, task.run, reply.row(task, request))
            return claiming.conclude(tx, context, task, reply.result, reply.values, request.key)

        return await claiming.write_until_stored(context, work, change)

    def _record(self, opened: OpenCall, reply: ParsedReply) -> Conclusion[_Ending]:
        """The reply becomes the turn's result and joins the transcript, unless another was recorded first."""
        task, request, rest = self._task, self._request, opened.live.take()
        self._reply = reply

        def write(tx: Transaction, settlement: Settlement) -> TurnEnding:
            result = claiming.conclude(tx, self._context, task, reply.result, reply.values, request.key)
            if result is reply.result:
                if rest:
                    opened.live.write(tx, rest)
                row = reply.row(task, request, settlement.usd)
                transcript.add(
                    tx, task.run, replace(row, reused=1) if opened.line and opened.line.is_inherited else row
                )
                for warning in filter(None, (reply.warning, *left_out(request, opened.quirks.known))):
                    events.warn(tx, task.run, self._step.label, task.path, warning)
            return result

        return Conclusion(write, reply.note)

    def _after_timeout(self, opened: OpenCall) -> Conclusion[_Ending]:
        if self._context.seconds_left(self._task) <= 0.01:
            return self._fail(out_of_time(self._task))
        message = f"The call took longer than its timeout of {opened.call.timeout:g} s."
        if self._step.timeout and self._step.retries is None:
            conclusion = self._fail(
                Fault(f"{message} Raise `timeout`, or set `retries`.", "TIMEOUT", "outer")
            )
        else:
            conclusion = self._retry_or_fail(opened, ProviderError("TIMEOUT", message, "temporary"))
        return replace(conclusion, note=message)

    def _after_error(self, opened: OpenCall, error: ProviderError) -> Conclusion[_Ending]:
        task, request = self._task, self._request
        if change := adaptation(error, request, opened.body, opened.quirks.known, opened.own_limit):
            return self._adapt(opened, error, change)
        if error.code != "CONTEXT_OVERFLOW":
            return self._retry_or_fail(opened, error)
        if request.fit is None:
            return self._retry_or_fail(
                opened, replace(error, message=error.message + rescue_advice(task, request))
            )
        new = NewValues()
        try:
            result = after_overflow(task, request, stated_context(error), new)
        except Fault as fault:
            both = f"{fault.message} {error.message.partition(' Send less')[0]}"
            return self._fail(Fault(both, fault.code, "never"))
        return Conclusion(lambda tx, _: claiming.conclude(tx, self._context, task, result, new, request.key))

    def _adapt(
        self, opened: OpenCall, error: ProviderError, change: str | ModelRequest | Refused
    ) -> Conclusion[_Ending]:
        if isinstance(change, Refused):
            message = f"{error.message} Remove or change `{change.setting}` in the flow."
            return self._fail(Fault(message, error.code, "never"))
        log.warning("the endpoint refused a request, so it is adapted", reason=error.message)
        if isinstance(change, ModelRequest):
            self._request = change
        return self._try_again(opened, quirk=change if isinstance(change, str) else None)

    def _retry_or_fail(self, opened: OpenCall, error: ProviderError) -> Conclusion[_Ending]:
        if error.outlook == "temporary":
            return Conclusion(partial(self._wait_or_give_up, opened, error))
        fault = provider_fault(error, self._step.retries)
        fault = for_model_of_item(fault) if self._request.model_of_item else fault
        return self._fail(fault) if error.outlook == "final" else self._second_chance(opened, fault, pause=1)

    def _wait_or_give_up(
        self, opened: OpenCall, error: ProviderError, tx: Transaction, _: Settlement
    ) -> TurnEnding:
        context, task, claim = self._context, self._task, self._claim
        row = runs.get(tx, task.run)
        max_wait = (row and row.max_wait) or self._run.max_wait(task.node)
        max_wait = max_wait or (_FLEX_WAIT if opened.call.is_flex and error.code == "NO_CAPACITY" else None)
        patience = RetryLimits(self._step.retries, max_wait, self._request.models)
        failures = claim.failures + 1
        waited = claim.waited + time.monotonic() - opened.began
        before = Pause(0, waited, claim.waited_as_told, claim.shortest_wait)
        pause = next_pause(transient_failure_of(error), patience, failures, before, random.random())
        if pause is None:
            return self._record_failure(given_up(error, patience, failures, before, tx.now), tx)
        claims.release_to_retry(tx, task.run, task.address, context.worker_id, error.message, pause)
        opened.note_failure(tx, error.message, pause)
        seconds = max(claiming.SOON, min(pause.seconds, context.seconds_left(task)))
        log.info(
            "will retry", run=task.run, step=self._step.label, reason=error.message, seconds=round(seconds, 1)
        )
        return RetryAfter(error.code, seconds)

    def _second_chance(self, opened: OpenCall, fault: Fault, pause: float = 0) -> Conclusion[_Ending]:
        if self._second_chances <= 0:
            return self._fail(fault)
        self._second_chances -= 1
        return self._try_again(opened, pause)

    def _try_again(self, opened: OpenCall, pause: float = 0, quirk: str | None = None) -> Conclusion[_Ending]:
        """Give the address up for another attempt, without counting this one as a failure."""

        def write(tx: Transaction, settlement: Settlement) -> Wait:
            if quirk:
                opened.quirks.add(tx, quirk)
            claims.release(tx, self._task.run, self._task.address, self._context.worker_id)
            opened.note_failure(tx, settlement.note)
            return Wait(pause)

        return Conclusion(write)

    def _fail(self, fault: Fault) -> Conclusion[_Ending]:
        return Conclusion(lambda tx, _: self._record_failure(fault, tx))

    def _record_failure(self, fault: Fault, tx: Transaction) -> TurnEnding:
        new = NewValues()
        return claiming.conclude(
            tx, self._context, self._task, failed(self._task, self._step.label, fault, new), new
        )
