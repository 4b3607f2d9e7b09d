"""A request of the user's own code that has no record yet: it is paid for, passed on and recorded."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field, replace
from typing import Any

from rondel_activities.execution.claiming import Wait
from rondel_activities.execution.context import WorkerContext
from rondel_activities.execution.in_flight import Work
from rondel_activities.execution.stored_run import StoredRun
from rondel_activities.failures import Fault, out_of_time
from rondel_activities.gateway.relay import Relay, pass_error_on
from rondel_activities.gateway.request_size import RequestSize
from rondel_activities.gateway.requests import ProgramRequest
from rondel_activities.gateway.server import Responder
from rondel_activities.paid_calls.description import PaidCall, Wire
from rondel_activities.paid_calls.executor import Conclusion, Executor, OpenCall, OpenRow
from rondel_activities.paid_calls.outcomes import Crashed, Outcome, ProviderFailed
from rondel_activities.protocols.adapting import refused_addition
from rondel_activities.protocols.completion import joined
from rondel_activities.protocols.provider_errors import ProviderError
from rondel_activities.protocols.request import stated_limit
from rondel_activities.protocols.transport import Endpoint
from rondel_core.billing.budgets import BUDGET
from rondel_core.messages.refs import NewValues
from rondel_core.messages.tasks import FunctionTask
from rondel_store.billing import ledger
from rondel_store.billing.ledger import Settlement
from rondel_store.db.transaction import Transaction
from rondel_store.runs import exchanges, transcript, values
from rondel_store.runs.exchanges import Exchange
from rondel_store.runs.transcript import TurnRow

_LONGEST_CALL = 3600
_SECONDS_BETWEEN_LOOKS_AT_A_PAUSE = 0.25
_NOTES = {"length": "truncated", "window": "truncated", "filtered": "filtered", "refused": "refusal"}

_Ending = Exchange | ProviderError | Fault | None


@dataclass
class StepMemory:
    """What one step's calls learn from each other."""

    stored_keys: set[str] = field(default_factory=set)
    """The keys of the values that its earlier calls have stored, which need not be written again."""
    tokens_of_reply: dict[str, int] = field(default_factory=dict)
    """The tokens of each reply together with its prompt, by the reply's id."""


@dataclass(kw_only=True)
class ProgramCall:
    """The executor's `Caller` for a program's request."""

    context: WorkerContext
    run: StoredRun
    task: FunctionTask
    width: int
    endpoint: Endpoint
    request: ProgramRequest
    size: RequestSize
    responder: Responder
    new_exchange: Callable[[], Exchange]
    """Gives the call's record, with no reply yet, and with the next position in the order."""
    memory: StepMemory

    def __post_init__(self) -> None:
        self._address = self.new_exchange().call_address
        self._new_keys: set[str] = set()

    async def make(self, work: Work) -> Exchange | None:
        """Send the request, pass all but the end of the reply on to the program, and give the call's record.

        None if there is no reply to record. Raises a `Fault` if the step must end.
        """
        match await Executor(self.context, self.run, work).make(self):
            case Fault() as fault:
                raise fault
            case ProviderError() as error:
                await pass_error_on(error, self.responder)
            case Exchange() as recorded:
                self.memory.stored_keys |= self._new_keys
                flow, model = self.run.flow.name, self.endpoint.route.name
                self.context.tell_observers(lambda observer: observer.turn_recorded(flow, model))
                return recorded
        return None

    async def finish(self) -> None:
        """Pass the end of a recorded reply on to the program."""
        await self._relay.finish()

    def describe(self) -> PaidCall:
        request, route = self.request, self.endpoint.route
        self._relay = Relay(self.endpoint, request.incoming, self.responder, hides_count=request.lacks_usage)
        return PaidCall(
            task=self.task,
            address=self._address,
            step=self.run.step(self.task.node).label,
            route=route,
            wire=Wire(
                lambda quirks, limit: request.body_to_send(route, quirks, limit),
                self._relay,
                request.completion,
            ),
            prompt=self.size.prompt,
            params=self.size.params,
            max_tokens=1 if request.is_embedding else stated_limit(request.body),
            timeout=_LONGEST_CALL,
            width=self.width,
            unbounded=self.size.unbounded,
        )

    def limits(self) -> Sequence[AbstractAsyncContextManager[Any]]:
        return []

    def claim(self, tx: Transaction, open_row: OpenRow) -> OpenCall | Wait | _Ending:
        context, task = self.context, self.task
        row = context.run_row(tx, task, lock=True)
        if self.responder.is_gone or context.halt_for(row, task):
            return None
        if row.paused:
            return Wait(_SECONDS_BETWEEN_LOOKS_AT_A_PAUSE)
        if context.seconds_left(task, tx) <= 0:
            return out_of_time(task)
        try:
            return open_row(ledger.attempts_at(tx, task.run, self._address) + 1)
        except Fault as fault:
            return fault

    async def conclude(self, opened: OpenCall, outcome: Outcome) -> Conclusion[_Ending]:
        completion = opened.completion
        if isinstance(outcome, ProviderFailed):
            # A reply with an unknown finish reason is recorded and passed on, for the program to interpret.
            if outcome.error.code != "REPLY_INCOMPLETE" or completion.ending != "unknown":
                return self._after_error(opened, outcome.error)
        elif not completion.ended:
            is_late = not isinstance(outcome, Crashed) and self.context.seconds_left(self.task) <= 0.01
            return _unrecorded(opened, out_of_time(self.task) if is_late else None)
        if completion.ending == "length" and opened.capped_by is not None:
            return replace(_unrecorded(opened, _too_long(opened)), note="truncated")
        return self._record(opened)

    def _after_error(self, opened: OpenCall, error: ProviderError) -> Conclusion[_Ending]:
        quirk = refused_addition(error, opened.body, self.request.body, opened.quirks.known, opened.own_limit)
        if quirk and not self.responder.has_begun:
            return _unrecorded(opened, Wait(0), quirk)
        if opened.capped_by is not None and opened.call.max_tokens and "budget_tokens" in error.message:
            return _unrecorded(opened, _too_long(opened))
        return _unrecorded(opened, error)

    def _record(self, opened: OpenCall) -> Conclusion[_Ending]:
        task, completion, new = self.task, opened.completion, NewValues()
        usage, note = completion.salvaged_usage(), _NOTES.get(completion.ending)
        tokens = usage.input_tokens + usage.output_tokens if usage else 0
        self.memory.tokens_of_reply[str(completion.id)] = tokens
        reasoning, calls = joined(completion.reasoning), completion.tool_calls
        unpriced_turn = TurnRow(
            address=self._address,
            step=opened.call.step,
            path=task.path,
            iteration=task.iteration,
            text_key=new.add(joined(completion.content or completion.refusal)),
            model=self.endpoint.route.name,
            reasoning_key=new.add(reasoning) if reasoning else None,
            request_key=self.request.store(new),
            tool_calls_key=new.add(calls) if calls else None,
            note=note,
        )
        reply_key = new.add(self._relay.packed() | {"id": completion.id, "tokens": tokens})
        unstored = {key: body for key, body in new.items() if key not in self.memory.stored_keys}
        rest = opened.live.take()

        def write(tx: Transaction, settlement: Settlement) -> Exchange:
            turn = replace(unpriced_turn, usd=settlement.usd)
            exchange = replace(self.new_exchange(), reply_key=reply_key, turn=turn)
            if exchanges.add(tx, task.run, exchange):
                values.save(tx, task.run, unstored)
                opened.live.write(tx, rest)
                transcript.add(tx, task.run, turn)
                self._new_keys = set(unstored)
            return exchange

        return Conclusion(write, note)


def _unrecorded(opened: OpenCall, ending: _Ending | Wait, quirk: str | None = None) -> Conclusion[_Ending]:
    def write(tx: Transaction, settlement: Settlement) -> _Ending | Wait:
        if quirk:
            opened.quirks.add(tx, quirk)
        opened.note_failure(tx, settlement.note)
        return ending

    return Conclusion(write)


def _too_long(opened: OpenCall) -> Fault:
    message = (
        f"The budget limited a reply to {opened.own_limit:,} tokens, which was too few. "
        "Raise the budget, or have the request set a higher limit of its own."
    )
    return Fault(message, BUDGET, "never", opened.capped_by)
